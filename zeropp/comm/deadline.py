"""Giving up on a call into torch that may never return.

Starting a backend, connecting and asking the job's store all keep to torch's timeouts at best. If
the store's host is frozen, or a rank stalls while NCCL makes a communicator, they keep to none.
Such a call cannot be interrupted, so a daemon thread makes it, and is left behind if it is late.
"""

import atexit
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import torch
import torch.distributed as dist

from zeropp.errors import RankError

Value = TypeVar("Value")

_EXIT_SECONDS = 10
_left_behind: list[threading.Thread] = []


@atexit.register
def _limit_the_exit() -> None:
    """As a process exits, torch joins NCCL's monitor, which may be waiting for a frozen store.

    No Python runs by then, so only a signal can end the process.
    """
    if any(thread.is_alive() for thread in _left_behind):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_SECONDS)


def within(seconds: float, call: Callable[[], Value]) -> Value:
    """Return the result of `call`, or raise `DistError` after `seconds`.

    This starts a thread, so it is too slow to use in every step.
    """
    return all_within(seconds, [call])[0]


def all_within(seconds: float, calls: Sequence[Callable[[], Value]]) -> list[Value]:
    """As `within`, with a thread for each call. All get their time, even if one raises."""
    # CUDA keeps the current device and stream for each thread. Setting a stream sets both.
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def make(call: Callable[[], Value], outcome: Future[Value]) -> None:
        try:
            if stream is not None:
                torch.cuda.set_stream(stream)
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    outcomes: list[Future[Value]] = [Future() for _ in calls]
    threads = [
        threading.Thread(target=make, args=each, name="zeropp-deadline", daemon=True)
        for each in zip(calls, outcomes, strict=True)
    ]
    for thread in threads:
        thread.start()
    end = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0, end - time.monotonic()))
    if not all(outcome.done() for outcome in outcomes):
        _left_behind.extend(threads)
        raise dist.DistError(f"no answer in {seconds:g} s")
    return [outcome.result() for outcome in outcomes]


def connect_nccl_within(seconds: float, call: Callable[[], Value]) -> Value:
    """Make a `call` that connects NCCL, or raise `RankError` after `seconds`.

    NCCL blocks the host while it connects, and torch's watchdog sees only queued collectives.
    """
    try:
        return within(seconds, call)
    except dist.DistError as error:
        raise RankError(
            f"NCCL could not connect the ranks: {first_line(error)}\nSet NCCL_DEBUG=WARN to see "
            f"why, and let each rank see all the GPUs of its node. {if_only_slow(seconds)}"
        ) from error


def first_line(error: Exception) -> str:
    """Return the message without the C++ stack trace that torch appends to its errors."""
    return str(error).partition("\n")[0]


def if_only_slow(seconds: float) -> str:
    return f"If a rank is only slow, raise zeropp.timeout_seconds in the config (now {seconds:g})."
