"""Dividing a rank's time between its own work and its waits, without ever blocking the host.

Note [Whose time]
A GPU works through a backlog, so the host's clock does not show what held training up: the host may
wait a second for a batch while the GPU stays busy. A `Stopwatch` therefore records an event on the
compute stream whenever the rank turns to something else. The time between two events belongs to
what the rank did in between, and a wait counts only for as long as the stream stood idle. Events
are read later, once the device has passed them. On CPU they are readings of the host's clock.

A link's calls are timed too, on the stream or the thread that makes them. Such a call lasts until
its slowest member has come, so only the rank that came last sees the link's own time.
"""

import contextlib
import os
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from zeropp import torch_private

COMMUNICATION = "communication"
_READ_EVERY = 512  # intervals, so that a long evaluation piles up no events
_MOST_CALLS = 100_000  # a channel in one lap, which never ends for an engine that stops training
_UNTIMED = contextlib.nullcontext()

Cargo = Literal["state", "experts", "sequences", "tensors", "local steps"]


class Channel(NamedTuple):
    """What a link carries, and where."""

    cargo: Cargo
    crosses_nodes: bool


class Doing(NamedTuple):
    phase: str | None = None  # None outside the engine's calls
    waiting_for: Hashable = None


class Lap:
    """The seconds of one optimizer step. They fill in as the device passes the events."""

    def __init__(self) -> None:
        self.seconds: dict[Doing, float] = defaultdict(float)
        self.calls: dict[Channel, list[float]] = defaultdict(list)  # in one order on all ranks


class _HostEvent:
    """The part of `torch.Event` that times, for a device that queues no work."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._time - self._time)


class Stopwatch:
    """One engine's. See Note [Whose time]."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._process = device, os.getpid()
        self._lap, self._doing = Lap(), Doing()
        self._follow_caller()
        self._since = self._event(self._compute)
        # Each is two events, and the container and key that the time between them is added to.
        self._unread: deque[tuple[Any, Any, Any, Any]] = deque()
        self._read_at = _READ_EVERY

    def _follow_caller(self) -> None:
        self._thread = threading.get_ident()
        on_host = self._device.type == "cpu"
        self._compute = None if on_host else torch_private.current_stream(self._device)

    def _event(self, stream: torch.Stream | None = None) -> Any:
        if self._device.type == "cpu":
            return _HostEvent()
        event = torch.Event(self._device, enable_timing=True)
        event.record(stream or torch_private.current_stream(self._device))
        return event

    def _turn_to(self, doing: Doing) -> None:
        now = self._event(self._compute)
        self._unread.append((self._since, now, self._lap.seconds, self._doing))
        self._since, self._doing = now, doing
        if len(self._unread) >= self._read_at:
            self.read()

    @contextlib.contextmanager
    def _while(self, doing: Doing) -> Iterator[None]:
        before = self._doing
        self._turn_to(doing)
        try:
            yield
        finally:
            self._turn_to(before)

    def phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        self._follow_caller()
        return self._while(Doing(name))

    def waiting(self, cause: Hashable) -> contextlib.AbstractContextManager[None]:
        """A wait inside another belongs to the outer one. Other threads hold up no training."""
        trains = threading.get_ident() == self._thread or torch_private.autograd_is_running()
        if self._doing.waiting_for is not None or not trains or os.getpid() != self._process:
            return _UNTIMED
        return self._while(Doing(self._doing.phase, cause))

    @contextlib.contextmanager
    def sending(self, channel: Channel) -> Iterator[None]:
        calls, start = self._lap.calls[channel], self._event()
        yield
        if len(calls) < _MOST_CALLS:
            calls.append(0.0)
            self._unread.append((start, self._event(), calls, len(calls) - 1))

    def end_lap(self) -> Lap:
        self._turn_to(self._doing)
        ended, self._lap = self._lap, Lap()
        return ended

    def read(self) -> None:
        """Add up the intervals that the device has finished."""
        unread = self._unread
        while unread and unread[0][1].query() and unread[0][0].query():
            start, end, totals, key = unread.popleft()
            totals[key] += max(start.elapsed_time(end), 0.0) / 1000  # a script may change streams
        self._read_at = len(unread) + _READ_EVERY


# Those that also time waits and links: one for each engine with `wall_clock_breakdown`.
detailed = weakref.WeakSet[Stopwatch]()


def waiting(cause: Hashable = COMMUNICATION) -> contextlib.AbstractContextManager[None]:
    """In this block compute may stand idle for `cause`."""
    return _on_each(lambda watch: watch.waiting(cause)) if detailed else _UNTIMED


def sending(channel: Channel) -> contextlib.AbstractContextManager[None]:
    """This block is one call of a link, which all of its members make."""
    return _on_each(lambda watch: watch.sending(channel)) if detailed else _UNTIMED


@contextlib.contextmanager
def awaiting(channel: Channel) -> Iterator[None]:
    """This block waits for a transfer that no link makes, and stands for it on every member."""
    with waiting(), sending(channel):
        yield


@contextlib.contextmanager
def _on_each(
    timing: Callable[[Stopwatch], contextlib.AbstractContextManager[None]],
) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for watch in list(detailed):
            stack.enter_context(timing(watch))
        yield
