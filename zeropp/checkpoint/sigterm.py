"""Keeping SIGTERM from cutting a save short. It takes effect, as it would have, afterwards.

A scheduler sends it before it takes a machine away. By default it ends the process at once, and a
script's own handler may exit or save again. Python lets only the main thread set handlers.
"""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any

_lock = threading.RLock()
_in_flight: "set[Future[Any]]" = set()  # asynchronous saves
_owed = False  # a SIGTERM has come that nobody handles, so the process ends with those saves
# What SIGTERM does where Python knows of no handler, as a `struct sigaction`: the default, or a
# handler of a C library's. Unlike `signal.signal`, the C call restores either, on any thread.
_default = ctypes.create_string_buffer(256)
_sigaction = ctypes.PyDLL(None).sigaction


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """For a save that the calling thread makes."""
    if _owed:  # a script that is always saving must still end
        wait(list(_in_flight))
        _die()
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    came: list[int] = []
    process = os.getpid()

    def note(number: int, _: object) -> None:
        if os.getpid() != process and number == signal.SIGTERM:  # in a child forked meanwhile
            _die()
        came.append(number)

    # If the scheduler signals a DataLoader's workers too, torch raises from its SIGCHLD handler.
    handlers: dict[int, Any] = {
        n: h for n in [signal.SIGCHLD] if callable(h := signal.getsignal(n))
    }
    if (handler := signal.getsignal(signal.SIGTERM)) not in (None, signal.SIG_IGN):
        handlers = {signal.SIGTERM: handler, **handlers}
    with _lock:
        if handler == signal.SIG_DFL:
            _sigaction(int(signal.SIGTERM), None, _default)
        for number in handlers:
            signal.signal(number, note)
    try:
        yield
    finally:
        with _lock:
            for number, handler in handlers.items():
                _put_back(number, handler)
        for number in handlers:
            if number in came:
                signal.raise_signal(number)


def outlast(save: "Future[Any]") -> None:
    """For a save that another thread finishes. Call it inside `deferred`.

    A script's own handler is not held up: as Python exits, it waits for that thread.
    """
    _in_flight.add(save)
    save.add_done_callback(_on_saved)


def _put_back(number: int, handler: Any) -> None:
    if handler not in (signal.SIG_DFL, _end_after_saves):
        signal.signal(number, handler)
    elif _in_flight:
        signal.signal(number, _end_after_saves)
    else:
        signal.signal(number, signal.SIG_DFL)
        _restore_default()


def _end_after_saves(*_: object) -> None:
    """Training goes on meanwhile, or the other ranks would be left waiting in a collective."""
    global _owed  # noqa: PLW0603
    if signal.getsignal(signal.SIGTERM) is _end_after_saves:  # not if a newer handler calls us
        _owed = True
        if not _in_flight:
            _die()


def _on_saved(save: "Future[Any]") -> None:
    with _lock:
        _in_flight.discard(save)
        if not _in_flight and _owed:
            _die()
        # Python runs no handler while the main thread hangs in C++, where the default still acts.
        if not _in_flight and signal.getsignal(signal.SIGTERM) is _end_after_saves:
            _restore_default()


def _restore_default() -> None:
    _sigaction(int(signal.SIGTERM), _default, None)


def _die() -> None:
    global _owed  # noqa: PLW0603
    _owed = False  # a container's first process survives the default
    _restore_default()
    signal.raise_signal(signal.SIGTERM)


def _forget_saves() -> None:
    global _lock, _owed
    _in_flight.clear()
    _lock, _owed = threading.RLock(), False


os.register_at_fork(after_in_child=_forget_saves)
