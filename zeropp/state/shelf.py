"""One bucket's weights, as this rank's server hands them to a rank that reads alone.

The server only copies: whatever needs a kernel is left to the puller, in `pulls.py`.
"""

import asyncio
import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from zeropp.comm.pulls import Answer, until
from zeropp.formats import QUANT_GROUP
from zeropp.state.store import Store

_SETTLING_SECONDS = 0.02  # far longer than a kernel that is under way takes to change a buffer


class Edit(Protocol):
    """An edit that all ranks have made, but that a peer may not have written back yet."""

    def lay_over(self, values: Tensor, start: int) -> None:
        """Copy it into `values`, which are the bucket's from element `start` on."""


class Shelf:
    """It refers to the bucket's stores, and not to the bucket: see Note [Dropped too early]."""

    def __init__(self, working: Store, shard: range) -> None:
        """`shard` is where this rank's own shard lies in the `working` weights."""
        self._working, self._shard = working, shard
        self.master: Store | None = None  # None if it is the working shard
        self.source: Store | None = None  # what is published, likewise
        self.hashes: Tensor | None = None  # of the working shard, before any edit
        self.edits = weakref.WeakSet[Edit]()
        self._published: tuple[int, Callable[[], bool]] = 0, lambda: True

    def note_published(self, generation: int, is_done: Callable[[], bool]) -> None:
        """The working weights are those of `generation`, once the device `is_done`."""
        self._published = generation, is_done

    def _has_published(self, generation: int) -> bool:
        published, is_done = self._published
        return published >= generation and is_done()

    def _peek(self, store: Store | None, start: int, stop: int) -> Tensor:
        """Copy a range of this rank's shard from `store`, or else from the working weights."""
        if store is not None:
            return store.peek(start, stop)
        return self._working.peek(self._shard.start + start, self._shard.start + stop)

    async def answer(
        self, kind: str, generation: int, must_be_published: bool, *rest: int
    ) -> Answer:
        """The facts say whether this rank has published `generation`."""
        if must_be_published:
            await until(lambda: self._has_published(generation))
        is_published = self._has_published(generation)
        if kind == "working":
            return Answer(True, [self._working.peek(0, self._working.numel)])
        if kind == "master":
            return Answer(is_published, self._master(is_published, *rest))
        start, stop = rest or (0, len(self._shard))
        if is_published:
            return Answer(True, [self._peek(None, start, stop)])
        source = self._peek(self.source, start, stop)
        if kind == "shard":
            return Answer(False, [source])
        # A delta needs the replica as it was. A publish that this rank has launched on a guess is
        # waiting for the puller, or else is about to end.
        base = self._peek(None, start, stop)
        if self._published[0] >= generation:
            await asyncio.sleep(_SETTLING_SECONDS)
            again = self._peek(None, start, stop)
            is_same = torch.equal(base.view(torch.uint8), again.view(torch.uint8))
            if not is_same or self._has_published(generation):
                return await self.answer(kind, generation, True)
        return Answer(False, [source, base])

    def _master(self, is_published: bool, start: int, stop: int) -> list[Tensor]:
        """Return the master, and what the puller needs to find the edits that it lacks."""
        if not is_published or self.master is None:
            return [self._peek(self.master, start, stop)]
        # The hashes come first, since a rank that absorbs an edit renews them last.
        groups = slice(start // QUANT_GROUP, stop // QUANT_GROUP)
        hashes = [] if self.hashes is None else [self.hashes[groups].to("cpu", copy=True)]
        return [self.master.peek(start, stop), self._peek(None, start, stop), *hashes]
