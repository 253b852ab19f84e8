"""The thread that finishes asynchronous saves, and its own link to the other ranks."""

import atexit
import logging
import os
import sys
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from zeropp.checkpoint import sigterm
from zeropp.checkpoint.commit import Plan, carry_out
from zeropp.comm.collective import Collective
from zeropp.comm.control import Control
from zeropp.comm.deadline import within
from zeropp.comm.mesh import Mesh
from zeropp.comm.world import World
from zeropp.errors import RankError
from zeropp.log import logger

# One thread, so that all ranks finish saves in one order. Python joins it before it exits.
_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="zeropp-save")
_unawaited: "set[Future[None]]" = set()
_connected: "weakref.WeakSet[World]" = weakref.WeakSet()

# A store's client looks up host names in a thread pool, and those refuse work once Python begins to
# exit. `atexit` comes too late for that; this hook runs before the pools' own.
threading._register_atexit(_thread.shutdown)  # type: ignore[attr-defined]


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
            sigterm.outlast(future)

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
    world, timeout_seconds = mesh.world, mesh.control.timeout_seconds
    if world not in _connected:
        _connect(world, timeout_seconds)
        _connected.add(world)
    return PendingSave(_thread.submit(_finish, plan, _control(world, timeout_seconds)))


def _control(world: World, timeout_seconds: float) -> Control:
    # By the world's nodes, not an engine's, so that all saves use the same sockets.
    return Control(world.background_group, world.ranks_per_node, timeout_seconds)


def _connect(world: World, timeout_seconds: float) -> None:
    """Opens every socket that saves will use, while the script and the job's store are there."""
    try:
        within(timeout_seconds, lambda: _control(world, timeout_seconds).connect())
    except Exception as cause:
        raise RankError(
            "A rank stopped answering while the ranks connected for an asynchronous save, and "
            "nothing was written. Either it died (see its log), or it is slow: then raise "
            f"zeropp.timeout_seconds in the config (now {timeout_seconds:g})."
        ) from cause


def _finish(plan: Plan, control: Control) -> None:
    def share(what: Collective, value: Any) -> list[Any]:
        control.agree(what)
        return control.all_gather_object(value)

    try:
        carry_out(plan, share)
    except Exception as error:  # nobody may ever wait for it
        logger.error(f"Saving {plan.folder} in the background failed: {error}")
        raise
    finally:
        plan.data.forget_values()
