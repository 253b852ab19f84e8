"""Giving up on a call into torch that may never return.

Starting a backend, connecting and asking the job's store all keep to torch's timeouts at best. If
the store's host is frozen, or a rank stalls while NCCL makes a communicator, they keep to none.
Such a call cannot be interrupted, so a daemon thread makes it, and is left behind if it is late.
"""

import atexit
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch
import torch.distributed as dist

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
    outcome: Future[Value] = Future()
    # CUDA keeps the current device and stream for each thread. Setting a stream sets both.
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def make_the_call() -> None:
        try:
            if stream is not None:
                torch.cuda.set_stream(stream)
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=make_the_call, name="zeropp-deadline", daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        _left_behind.append(thread)
        raise dist.DistError(f"no answer in {seconds:g} s")
    return outcome.result()


def first_line(error: Exception) -> str:
    """Return the message without the C++ stack trace that torch appends to its errors."""
    return str(error).partition("\n")[0]


def if_only_slow(seconds: float) -> str:
    return f"If a rank is only slow, raise zeropp.timeout_seconds in the config (now {seconds:g})."
