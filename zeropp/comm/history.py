"""The calls that a set of ranks have made, and from them a guess at the next.

Ranks that have made the same calls make the same guess, which Note [Agree once] relies on.
"""

from typing import NamedTuple

from zeropp.comm.collective import Collective
from zeropp.plan.grid import Ranks

_REMEMBERED = 1 << 16  # calls; a longer step is guessed by micro-batches, with a few misses


class Call(NamedTuple):
    what: Collective
    mesh_number: int
    routine: bool  # whether it may be made without agreement, where it is expected


class History:
    """Guesses the next call by assuming that calls repeat with some period.

    After an unexpected call, the period becomes the distance back to that call's last occurrence.
    The optimizer's update comes once in each step, so from there on every call is guessed right,
    however many micro-batches the step has and however often they run a unit.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.length = 0
        self.agreed = 0  # the length after the last call that the ranks agreed on
        self._recent: dict[int, tuple[Call, bool]] = {}
        self._latest: dict[Call, int] = {}
        self._period = 0  # 0 while there is no guess

    def routine_call(self) -> Call | None:
        """Return the call that the ranks may make next without agreement, if there is one."""
        if not self._period:
            return None
        call, in_full = self._recent[(self.length - self._period) % _REMEMBERED]
        return call if call.routine and in_full else None

    def add(self, call: Call, in_full: bool = True) -> None:
        """Record `call`. If part of it was skipped (not `in_full`), its repeat needs agreement."""
        position = self.length
        if not self._period or self._recent[(position - self._period) % _REMEMBERED][0] != call:
            self._period = position - self._latest.get(call, position)
        if position % _REMEMBERED == 0:
            self._latest.clear()
        self._recent[position % _REMEMBERED], self._latest[call] = (call, in_full), position
        self.length += 1

    def at(self, position: int) -> Call | None:
        known = max(0, self.length - _REMEMBERED) <= position < self.length
        return self._recent[position % _REMEMBERED][0] if known else None

    def forget(self) -> None:
        """Make no guess until calls repeat again."""
        self._period = 0
        self._latest.clear()
