"""Room on the host or on NVMe for short-lived buffers of any size.

torch keeps every page-locked buffer that it has made, rounded up to a power of two, so sequences of
varying length would pin several times what they use. An arena instead cuts room for a buffer out of
a few lasting stores, in as many pieces as it takes. It grows only when it is full, so it is never
much larger than the most that was in it at once.
"""

import weakref
from collections import deque
from typing import NamedTuple

import torch

from zeropp.formats import BYTE
from zeropp.plan.bucket import Buffer
from zeropp.plan.policy import Place
from zeropp.state import file_store
from zeropp.state.disk import whole_pages
from zeropp.state.store import MemoryStore, Store

_FIRST_SLAB = 1 << 20  # each later one doubles the arena, up to the largest
_LARGEST_SLAB = 1 << 26
_LARGEST_ON_DISK = 1 << 23  # of a piece, which passes through a staging buffer whole


class _Span(NamedTuple):
    slab: int
    start: int
    stop: int


class Room:
    """Stores of bytes that together hold one buffer. They return to the arena with this object."""

    def __init__(self, pieces: list[Store]) -> None:
        self.pieces = pieces


class Arena:
    """A returned room is reused at once, so all reads and writes must be queued in one order."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._slabs: list[Store] = []
        self._free: list[_Span] = []  # sorted, with the lowest last
        self._returned: deque[_Span] = deque()  # by finalizers, which run on any thread

    @property
    def nbytes(self) -> int:
        return sum(slab.nbytes for slab in self._slabs)

    def take(self, size: int) -> Room:
        """Return room for `size` bytes, rounded up to whole pages."""
        self._take_back()
        spans: list[_Span] = []
        room, missing = Room([]), whole_pages(size)
        weakref.finalize(room, self._returned.extend, spans).atexit = False
        while missing:
            slab, start, stop = self._free.pop() if self._free else self._grow()
            end = start + min(missing, stop - start, _LARGEST_ON_DISK if self._place.disk else stop)
            if end < stop:
                self._free.append(_Span(slab, end, stop))
            spans.append(_Span(slab, start, end))
            room.pieces.append(self._slabs[slab].window(start, end))
            missing -= end - start
        return room

    def _take_back(self) -> None:
        if not self._returned:
            return
        returned = [self._returned.popleft() for _ in range(len(self._returned))]
        spans, self._free = sorted(self._free + returned, reverse=True), []
        for span in spans:
            if self._free and self._free[-1][:2] == (span.slab, span.stop):  # they are neighbours
                self._free[-1] = self._free[-1]._replace(start=span.start)
            else:
                self._free.append(span)

    def _grow(self) -> _Span:
        size, place = min(max(self.nbytes, _FIRST_SLAB), _LARGEST_SLAB), self._place
        if place.disk:
            self._slabs.append(file_store.zeros(Buffer(size, BYTE, place)))
        else:  # zeroing it would only hold the host up
            memory = torch.empty(
                size, dtype=torch.uint8, device="cpu", pin_memory=place.page_locked
            )
            self._slabs.append(MemoryStore(memory, offloaded=True))
        return _Span(len(self._slabs) - 1, 0, size)
