"""`GatheredParameters`: whole parameters on every rank, for reading or editing."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from zeropp.comm.world import current_world
from zeropp.errors import UsageError
from zeropp.sharding.parameter import Keeper, keeper_of, params_by_id

_editing: list["GatheredParameters"] = []


class GatheredParameters:
    """Gather sharded parameters inside a `with` block, which every rank must enter.

    Edits are kept: those of `modifier_rank` if it is given, and every rank gets them.
    Anything in `params` that is not sharded is left alone.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        given = [params] if isinstance(params, Tensor) or params is None else list(params)
        kept = [param for param in given if enabled and param is not None and keeper_of(param)]
        self._params: list[Any] = list({id(param): param for param in kept}.values())
        self._modifier_rank = modifier_rank
        self._held: dict[Keeper, list[nn.Parameter]] = {}

    def __enter__(self) -> None:
        if not self._params:
            return
        if self._modifier_rank is not None:
            size = current_world().size
            if not 0 <= self._modifier_rank < size:
                raise UsageError(f"modifier_rank is {self._modifier_rank}, of {size} ranks.")
        self._hold(self._params)
        if self._modifier_rank is not None:
            _editing.append(self)

    def __exit__(self, *exception: object) -> None:
        if self in _editing:
            _editing.remove(self)
            while self._gather_wanted(None):
                pass
        held, self._held = self._held, {}
        for keeper, params in held.items():
            keeper.let_go(params, self._modifier_rank)

    def _hold(self, params: list[nn.Parameter]) -> None:
        groups: dict[Any, list[nn.Parameter]] = {}
        # Lists built from sets differ between ranks, and ids do not.
        for param in sorted(params, key=lambda param: getattr(param, "ds_id", -1)):
            groups.setdefault(keeper_of(param), []).append(param)
        for keeper, group in groups.items():
            keeper.hold(group)
            self._held.setdefault(keeper, []).extend(group)

    def _gather_wanted(self, wanted: int | None) -> bool:
        world, what = current_world(), "leave GatheredParameters"
        if not world.any(what, wanted is not None):
            return False
        ids = {each for each in world.share(what, wanted) if each is not None}
        self._hold([params_by_id[each] for each in ids])
        return True


def gather_for_modifier(param: nn.Parameter) -> bool:
    """Add `param` to the open block, if one rank is editing there and the rest wait at its end.

    Initialisers that run on one rank often reach for more than was gathered for them.
    """
    return bool(_editing) and _editing[-1]._gather_wanted(vars(param)["ds_id"])


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Accepted for DeepSpeed scripts: a weight used outside its module is gathered on access."""
