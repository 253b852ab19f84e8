"""Keeping stage 3's collectives the same however many tiles a rank has.

Note [Tiles are one call]
Each call of a unit's module moves the schedule, which may gather and release. A function that
calls such modules once for each tile would gather them that often, and ranks with different numbers
of tiles would disagree. So all tiles run inside one call, which borrows the units that they use.
"""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from zeropp.params.engine_manager import GatheringManager
from zeropp.state.managers import manager_of
from zeropp.training import hooks


class OneCall:
    """For the tiles of a function that uses `weights`. Below stage 3 it does nothing."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        managers = {each: manager_of(each) for each in weights if isinstance(each, nn.Parameter)}
        sharded = {p: each for p, each in managers.items() if isinstance(each, GatheringManager)}
        self._runtime = next((manager.runtime for manager in sharded.values()), None)
        self._params = [p for p, manager in sharded.items() if manager.runtime is self._runtime]

    @property
    def parts(self) -> list[Tensor]:
        """What split layers compute with in place of their weights, and so what gets gradients."""
        homes = self._runtime.model.homes if self._runtime else {}
        return [
            homes[p].slot.bound for p in self._params if homes[p].slot.split and p.requires_grad
        ]

    @property
    def spans_units(self) -> bool:
        homes = self._runtime.model.homes if self._runtime else {}
        return len({homes[param].unit for param in self._params}) > 1

    @contextlib.contextmanager
    def forward(self, inputs: Sequence[object]) -> Iterator[None]:
        if self._runtime is None:
            yield
            return
        model = self._runtime.model
        unit = model.homes[self._params[0]].unit
        # A call from outside any other starts a pass, which the ranks know by its module's name.
        is_inner = self._runtime.schedule.running
        holder = nn.Module() if is_inner else _smallest_owner(model.module, set(self._params))
        with hooks.calling(self._runtime, holder, unit, [], inputs), self.recompute():
            yield

    def recompute(self) -> contextlib.AbstractContextManager[None]:
        """For a tile that runs again in backward, which has retraced to the call by then."""
        return self._runtime.schedule.borrowing() if self._runtime else contextlib.nullcontext()


def _smallest_owner(module: nn.Module, params: set[nn.Parameter]) -> nn.Module:
    owners = (child for child in module.children() if params.issubset(child.parameters()))
    inner = next(owners, None)
    return module if inner is None else _smallest_owner(inner, params)
