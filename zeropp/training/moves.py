"""Stage 3: a pass over the model as a list of moves, and how the ranks' lists are united.

A move names units by their numbers, and sets of units by bits, so that ranks can exchange it.
"""

import difflib
import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Kind(enum.IntEnum):
    FORWARD = enum.auto()  # gather a unit, prefetch the next ones, and release the rest
    RECOMPUTE = enum.auto()  # the same in a backward, before the released units have gradients
    BACKWARD = enum.auto()  # the same, and reduce the released units' gradients
    BORROW = enum.auto()  # only gather a unit
    FLUSH = enum.auto()  # reduce and release every unit
    TURN = enum.auto()  # do nothing: another engine, or the script, makes collectives here


class Move(NamedTuple):
    kind: Kind
    unit: int = 0
    borrowed: int = 0  # units to gather with it
    kept: int = 0  # units not to release, beside its ancestors
    lost: int = 0  # units that the script has had released since they were gathered
    pinned: int = 0  # units that need no gather: see Note [Pinned parameters]

    def united(self, other: "Move") -> "Move":
        """Return a move to the same place that serves the ranks who want either."""
        return self._replace(
            borrowed=self.borrowed | other.borrowed,
            kept=self.kept | other.kept,
            lost=self.lost | other.lost,
            pinned=self.pinned & other.pinned,
        )


Moves = tuple[Move, ...]


def find(wanted: Move, moves: Sequence[Move], start: int, past_turns: bool = False) -> int | None:
    """Return the index of the first move from `start` on that goes where `wanted` does.

    A rank must not skip a turn by itself: its peers may be blocked there until it comes.
    """
    for index in range(start, len(moves)):
        if moves[index][:2] == wanted[:2]:
            return index
        if moves[index].kind is Kind.TURN and not past_turns:
            break
    return None


def unite(routine: Moves, path: Moves) -> Moves:
    """Return `routine` with few moves added, so that a rank can take `path` by skipping some."""
    united: list[Move] = []
    for ours, theirs in itertools.zip_longest(_stretches(routine), _stretches(path), fillvalue=()):
        stretch = _widened(ours, theirs) or _widened(_interleaved(ours, theirs), theirs) or ours
        united += [*stretch, Move(Kind.TURN)]
    return tuple(united[:-1])


def _stretches(moves: Moves) -> list[Moves]:
    """Split `moves` at their turns."""
    turns = [index for index, move in enumerate(moves) if move.kind is Kind.TURN]
    return [moves[last + 1 : end] for last, end in itertools.pairwise([-1, *turns, len(moves)])]


def _widened(routine: Moves, path: Moves) -> Moves | None:
    """Unite each move of `path` with the one that a rank would find. None if one is missing."""
    moves, start = list(routine), 0
    for move in path:
        if (index := find(move, moves, start)) is None:
            return None
        moves[index], start = moves[index].united(move), index + 1
    return tuple(moves)


def _interleaved(routine: Moves, path: Moves) -> Moves:
    ours, theirs = ([move[:2] for move in each] for each in (routine, path))
    matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=False)
    moves: list[Move] = []
    for change, start, stop, path_start, path_stop in matcher.get_opcodes():
        moves += routine[start:stop]
        if change != "equal":
            moves += path[path_start:path_stop]
    return tuple(moves)
