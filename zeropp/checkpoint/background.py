"""The thread that finishes asynchronous saves, and its own link to the other ranks."""

import atexit
import logging
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from zeropp.checkpoint.commit import Plan, carry_out
from zeropp.comm.control import Control
from zeropp.comm.mesh import Mesh
from zeropp.log import logger

# One thread, so that all ranks finish saves in one order. Python joins it before it exits.
_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="zeropp-save")
_unawaited: "set[Future[None]]" = set()


@atexit.register
def _fail_if_a_save_did() -> None:
    """A job that ends without its checkpoint must not look like a success to its scheduler."""
    if any(save.exception() for save in _unawaited):
        logging.shutdown()
        sys.stdout.flush()
        os._exit(1)  # the only way left to set the status


class PendingSave:
    def __init__(self, future: "Future[None] | None" = None) -> None:
        self._future = future
        if future is not None:
            _unawaited.add(future)

    def wait(self) -> None:
        """Blocks until the checkpoint is committed. Raises, once, what kept it from that."""
        if self._future is not None:
            error = self._future.exception()
            _unawaited.discard(self._future)
            self._future = None
            if error is not None:
                raise error


def start(plan: Plan, mesh: Mesh) -> PendingSave:
    """Collective. The ranks commit as soon as all have written, whatever training is doing."""
    ours = mesh.control
    control = Control(mesh.world.background_group, ours.ranks_per_node, ours.timeout_seconds)
    return PendingSave(_thread.submit(_finish, plan, control))


def _finish(plan: Plan, control: Control) -> None:
    def share(what: str, value: Any) -> list[Any]:
        control.agree(what)
        return control.all_gather_object(value)

    try:
        carry_out(plan, share)
    except Exception as error:  # nobody may ever wait for it
        logger.error(f"Saving {plan.folder} in the background failed: {error}")
        raise
    finally:
        plan.slices.clear()
