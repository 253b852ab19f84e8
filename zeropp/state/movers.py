"""Copying a buffer of bytes between the device and room in an arena, beside compute.

Copies run one at a time, in the order given, each after the compute that was queued before it. They
have a stream of their own, since on the job queue they would hold up the gathers.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.plan.policy import Place
from zeropp.state.arena import Room
from zeropp.state.store import Access, Store, reading_ahead


class Copy:
    """A copy under way. Its buffer may be freed, by dropping this object, at any time."""

    def __init__(self, memory: Tensor, finish: Callable[[], object], fence: Callable[[], None]):
        self.memory, self._finish, self._fence = memory, finish, fence

    def wait(self) -> Tensor:
        """Order later compute after the copy, and return its buffer on the device."""
        self._finish()
        return self.memory

    def __del__(self) -> None:
        self._fence()


class Mover:
    """To host memory the caller's thread only queues the copies, and never waits.

    To NVMe a thread does the work, as it must wait for the device to reuse its few staging buffers.
    """

    def __init__(self, device: torch.device, place: Place) -> None:
        self._device = device
        self._stream = None if device.type == "cpu" else torch.Stream(device)
        self._thread = ThreadPoolExecutor(1, "zeropp-activations") if place.disk else None
        self._reads_ahead = place.disk.buffer_count if place.disk else 0

    def current_streams(self) -> set[torch.Stream]:
        return set() if self._stream is None else {torch_private.current_stream(self._device)}

    def send(self, memory: Tensor, room: Room, users: set[torch.Stream]) -> Copy:
        """Copy `memory` into `room`. `users` are other streams that may have been writing it."""

        def write() -> None:
            for piece, part in _parts(room.pieces, memory):
                with piece.open(Access.WRITE) as staged:
                    staged[: len(part)].copy_(part, non_blocking=self._thread is None)

        return self._start(write, memory, users | self.current_streams())

    def fetch(self, room: Room, size: int) -> Copy:
        memory = torch.empty(size, dtype=torch.uint8, device=self._device)

        def read() -> None:
            for piece, part in _parts(reading_ahead(room.pieces, self._reads_ahead), memory):
                part.copy_(piece.read()[: len(part)], non_blocking=self._thread is None)

        return self._start(read, memory, self.current_streams())

    def _start(self, job: Callable[[], None], memory: Tensor, users: set[torch.Stream]) -> Copy:
        side, device = self._stream, self._device
        queued = [stream.record_event() for stream in users]

        def run() -> None:
            with contextlib.nullcontext() if side is None else side:
                for event in queued:
                    event.wait(side)
                job()

        if self._thread is not None:  # the job blocks until its copies are done, and holds `memory`
            return Copy(memory, self._thread.submit(run).result, lambda: None)
        run()
        if side is None:
            return Copy(memory, lambda: None, lambda: None)
        done = side.record_event()

        def finish() -> None:
            stream = torch_private.current_stream(device)
            stream.wait_event(done)
            if stream not in users:
                memory.record_stream(stream)

        def fence() -> None:  # torch gives freed memory to later work of its stream at once
            for stream in users:
                stream.wait_event(done)

        return Copy(memory, finish, fence)


def _parts(pieces: Iterable[Store], memory: Tensor) -> Iterator[tuple[Store, Tensor]]:
    start = 0
    for piece in pieces:
        yield piece, memory[start : start + piece.numel]
        start += piece.numel
