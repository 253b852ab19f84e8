"""The pieces of sharded tensors, as this rank's server hands them to a rank that reads alone.

Note [Edits that overtake a read]
Ranks edit a gradient or an optimizer's state piece by piece, with no message. So a peer may scale
its gradients while rank 0 is still logging them, or may not yet have made an edit that rank 0 has.
Each rank therefore counts the edits of each tensor in this step, a pull names its count, and a rank
keeps the pieces that it overwrites. When those would take too much memory, the ranks meet instead.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from zeropp.comm.pulls import Answer, Source
from zeropp.comm.world import World
from zeropp.errors import UsageError

_EDITED_ALONE = (
    "{} was not edited there as it was on the reader. Edit gradients and optimizer state alike on "
    "every rank."
)
_NOT_THERE = (
    "there is no such tensor. It was computed from {}, which has changed since, so each rank would "
    "have to hold a piece of it. To keep a copy on one rank, take it with .full_tensor()."
)


def to_host(piece: Tensor) -> Tensor:
    return piece.detach().reshape(-1).to("cpu", copy=True)


class Served:
    """It refers to no tensor of the script's or the engine's: see Note [Dropped too early]."""

    def __init__(self, world: World) -> None:
        self._world = world
        # Each has a test of whether the device is done with it.
        self.edits: dict[str, tuple[int, Callable[[], bool]]] = {}
        self.overwritten: dict[tuple[str, int], tuple[Tensor, Callable[[], bool]]] = {}
        self.cells = weakref.WeakValueDictionary[int, Any]()  # those that have a key, by their ids
        self.name_state: Callable[[], Callable[[], None] | None] = lambda: None  # a weak method

    def edits_of(self, name: str) -> int:
        return self.edits[name][0] if name in self.edits else 0

    def as_of_edit(self, source: Source) -> Source:
        """Serve the piece from `source` as it was after so many edits of the tensor `name`.

        The facts are "overwritten" if it is a copy that was kept, as the tensor showed it.
        """

        async def answer(name: str, count: int, *arguments: Any) -> Answer:
            def has_come() -> bool:
                made, is_done = self.edits.get(name, (0, bool))
                return not count or made > count or (made == count and is_done())

            assert self._world.pulls is not None
            if not await self._world.pulls.unless_stuck(has_come):
                raise UsageError(_EDITED_ALONE.format(name))
            found = await source(*arguments)
            # Looked for afterwards, as the script may have begun an edit in the meantime.
            piece, is_copied = self.overwritten.get((name, count), (None, bool))
            if piece is not None and is_copied():
                return Answer("overwritten", [to_host(piece)])
            if piece is None and self.edits_of(name) != count:
                raise UsageError(_EDITED_ALONE.format(name))
            return found

        return answer

    def give_keys_to_state(self) -> None:
        """Give a key to each tensor that an optimizer has made in its step: see `Cell.key`."""
        if name_state := self.name_state():
            name_state()

    async def by_key(self, key: int, name: str) -> Answer:
        """Serve the piece of a tensor that all ranks have computed."""
        found: list[Tensor] = []

        def look() -> bool:
            self.give_keys_to_state()
            for reference in self.cells.valuerefs():
                if (cell := reference()) is not None and cell.key == key and cell.is_written():
                    piece = to_host(cell.values.read())
                    found.extend([piece] * (cell.key == key))  # not if an edit has begun
                    return True
            return False

        assert self._world.pulls is not None
        await self._world.pulls.unless_stuck(look)
        if not found:
            raise UsageError(_NOT_THERE.format(name))
        return Answer(None, found)
