"""`GatheredParameters`: whole parameters on every rank, for reading or editing."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from zeropp.comm.mesh import Mesh
from zeropp.errors import UsageError
from zeropp.plan.packed import with_parts
from zeropp.state.keepers import Keeper, keeper_of
from zeropp.state.parameter import params_by_id

_open_for_modifier: list["GatheredParameters"] = []  # the `with` blocks that this code is inside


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
        tensors = [param for param in given if enabled and param is not None]
        kept = filter(keeper_of, with_parts(tensors))
        self._params: list[Any] = sorted({id(param): param for param in kept}.values(), key=_id_of)
        self._modifier_rank = modifier_rank
        self._pinned: dict[Keeper, list[nn.Parameter]] = {}

    def __enter__(self) -> None:
        if not self._params:
            return
        size = self._mesh.world.size
        if self._modifier_rank is not None and not 0 <= self._modifier_rank < size:
            raise UsageError(f"modifier_rank is {self._modifier_rank}, of {size} ranks.")
        self._pin(self._params)
        if self._modifier_rank is not None:
            _open_for_modifier.append(self)

    def __exit__(self, *exception: object) -> None:
        if self in _open_for_modifier:
            _open_for_modifier.remove(self)
            while self._pin_wanted(None):  # serve the modifier until it leaves the block too
                pass
        pinned, self._pinned = self._pinned, {}
        for keeper, params in pinned.items():
            keeper.unpin(params, self._modifier_rank)

    @property
    def _mesh(self) -> Mesh:
        keeper = keeper_of(self._params[0])
        assert keeper is not None
        return keeper.mesh

    def _pin(self, params: list[nn.Parameter]) -> None:
        groups: dict[Any, list[nn.Parameter]] = {}
        # A list that was built from a set has a different order on each rank. Ids are the same.
        for param in sorted(params, key=_id_of):
            groups.setdefault(keeper_of(param), []).append(param)
        for keeper, group in groups.items():
            keeper.pin(group, self._modifier_rank)
            self._pinned.setdefault(keeper, []).extend(group)

    def _pin_wanted(self, wanted: int | None) -> bool:
        """Pin the parameter, given by its id, that any rank wants. False if none wants any."""
        what = "leave GatheredParameters"
        if not self._mesh.any(what, wanted is not None):
            return False
        # After a build that failed part of the way, ranks count ids from different numbers.
        origin = _id_of(self._params[0])
        own = set() if wanted is None else {wanted - origin}
        offsets = self._mesh.all_reduce_object(what, own, set.union)
        self._pin([params_by_id[origin + offset] for offset in offsets])
        return True


def _id_of(param: Tensor) -> int:
    return getattr(param, "ds_id", -1)


def has_modifier() -> bool:
    """Whether one rank may be editing in an open block, while the rest wait at its end."""
    return bool(_open_for_modifier)


def pin_for_modifier(param: nn.Parameter) -> bool:
    """Add `param` to the open block, if one rank is editing there and the rest wait at its end.

    Initialisers that run on one rank often reach for more than was gathered for them.
    """
    return has_modifier() and _open_for_modifier[-1]._pin_wanted(_id_of(param))


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Accepted for DeepSpeed scripts: a weight used outside its module is gathered on access."""
