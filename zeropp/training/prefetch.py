"""Guessing which units come next, from the path that the last forward or backward took."""

import enum
from typing import NamedTuple

from zeropp.training.unit import Unit

_MOST_UNITS_AHEAD = 2


class Direction(str, enum.Enum):  # a string, which is quick to hash
    FORWARD = "forward"
    BACKWARD = "backward"


class Stop(NamedTuple):
    direction: Direction
    unit: Unit
    visit: int  # a unit that is called twice has a different successor each time


class Path:
    """The stops of the current pass, and for each stop the one that followed it last time."""

    def __init__(self, budget: int) -> None:
        self._budget = budget  # how many elements may be gathered ahead
        self.current: Stop | None = None
        self._visits: dict[tuple[Direction, Unit], int] = {}
        self._successors: dict[Stop, Stop] = {}

    def restart(self) -> None:
        if self.current is not None:  # a longer pass may once have gone on from there
            self._successors.pop(self.current, None)
        self.current = None
        self._visits.clear()

    def arrive(self, direction: Direction, unit: Unit) -> list[Unit]:
        """Note a stop at `unit`. Returns the units worth prefetching from there."""
        self._visits[direction, unit] = visit = self._visits.get((direction, unit), 0) + 1
        stop = Stop(direction, unit, visit)
        if self.current is not None and self.current.direction is direction:
            self._successors[self.current] = stop
        self.current = stop

        ahead: list[Unit] = []
        left = self._budget
        while left > 0 and len(ahead) < _MOST_UNITS_AHEAD and stop in self._successors:
            stop = self._successors[stop]
            left -= stop.unit.numel
            if left >= 0 or not ahead:  # the very next unit is fetched however large it is
                ahead.append(stop.unit)
        return ahead
