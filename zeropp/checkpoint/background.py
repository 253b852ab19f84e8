"""The thread that finishes asynchronous saves, and its own link to the other ranks."""

import atexit
import logging
import os
import sys
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from zeropp.checkpoint.commit import Plan, carry_out
from zeropp.comm.world import World
from zeropp.errors import RankError
from zeropp.log import logger

# One thread, so that all ranks finish saves in one order. Python joins it before it exits.
_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="zeropp-save")
_groups: "weakref.WeakKeyDictionary[World, Any]" = weakref.WeakKeyDictionary()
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


def start(plan: Plan, world: World) -> PendingSave:
    """Collective. The ranks commit as soon as all have written, whatever training is doing."""
    if world.size > 1 and world not in _groups:
        timeout = timedelta(seconds=world.control.timeout_seconds)
        _groups[world] = dist.new_group(backend="gloo", timeout=timeout)
    return PendingSave(_thread.submit(_finish, plan, _groups.get(world)))


def _finish(plan: Plan, group: Any) -> None:
    def share(what: str, value: Any) -> list[Any]:
        if group is None:
            return [value]
        values = [None] * group.size()
        try:
            dist.all_gather_object(values, value, group=group)
        except RuntimeError as error:
            raise RankError(f"A rank stopped answering while waiting to {what}.") from error
        return values

    try:
        carry_out(plan, share)
    except Exception as error:  # nobody may ever wait for it
        logger.error(f"Saving {plan.folder} in the background failed: {error}")
        raise
    finally:
        plan.slices.clear()
