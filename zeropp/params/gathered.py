"""`GatheredParameters`: whole parameters on every rank, for reading or editing."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from zeropp.comm.collective import Action
from zeropp.comm.mesh import Mesh
from zeropp.errors import UsageError
from zeropp.plan.packed import with_parts
from zeropp.state.managers import Manager, manager_of
from zeropp.state.parameter import params_by_id

_open: list["GatheredParameters"] = []  # the `with` blocks that this code is inside
# A request to average the shard groups of local steps. Any other request is a parameter's id.
_AVERAGE = "average"


class GatheredParameters:
    """Gather sharded parameters inside a `with` block.

    Any rank may enter it alone to read. To edit, all must enter, and all then get the edits: those
    of `modifier_rank` if it is given.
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
        kept = filter(manager_of, with_parts(tensors))
        self._params: list[Any] = sorted({id(param): param for param in kept}.values(), key=_id_of)
        self._modifier_rank = modifier_rank
        self._pinned: dict[Manager, list[nn.Parameter]] = {}

    def __enter__(self) -> None:
        if not self._params:
            return
        size = self._mesh.size
        if self._modifier_rank is not None and not 0 <= self._modifier_rank < size:
            raise UsageError(f"modifier_rank is {self._modifier_rank}, of {size} ranks.")
        self._pin(self._params)
        _open.append(self)

    def __exit__(self, *exception: object) -> None:
        if self not in _open:
            return
        try:
            # A rank that is still inside the block may need a collective, so serve its requests.
            while (self._modifier_rank is not None or self._groups_apart()) and self._serve(set()):
                pass
        finally:
            _open.remove(self)
        self._unpin()

    def _unpin(self) -> list[nn.Parameter]:
        pinned, self._pinned = self._pinned, {}
        for manager, params in pinned.items():
            manager.unpin(params, self._modifier_rank)
        return [param for params in pinned.values() for param in params]

    def _groups_apart(self) -> list[Any]:
        """Return the `OneModel` of each engine here whose shard groups can be averaged now."""
        models = (getattr(manager, "one_model", None) for manager in self._pinned)
        return [model for model in models if model and model.can_average]

    @property
    def _mesh(self) -> Mesh:
        manager = manager_of(self._params[0])
        assert manager is not None
        return manager.mesh

    def _pin(self, params: list[nn.Parameter]) -> None:
        by_manager: dict[Any, list[nn.Parameter]] = {}
        # A list that was built from a set has a different order on each rank. Ids are the same.
        for param in sorted(params, key=_id_of):
            by_manager.setdefault(manager_of(param), []).append(param)
        for manager, own in by_manager.items():
            manager.pin(own, self._modifier_rank)
            self._pinned.setdefault(manager, []).extend(own)

    def _serve(self, requests: set[int | str]) -> bool:
        """Carry out all ranks' `requests`, or return False if no rank has any. Collective."""
        what = Action.LEAVE_GATHERED()
        if has_modifier():
            wanted = self._mesh.any(what, bool(requests))
        else:
            wanted = bool(self._mesh.together(what, 1, bool(requests), patient=True))
        if not wanted:
            return False
        requests = self._mesh.all_reduce_object(what, requests, set.union)
        if _AVERAGE in requests:
            models, pinned = self._groups_apart(), [block._unpin() for block in reversed(_open)]
            for model in models:
                model.synchronize()
            for block, params in zip(_open, reversed(pinned), strict=True):
                block._pin(params)
        origin = _id_of(self._params[0])
        self._pin([params_by_id[origin + each] for each in requests if isinstance(each, int)])
        return True


def _id_of(param: Tensor) -> int:
    return getattr(param, "ds_id", -1)


def has_modifier() -> bool:
    """Whether one rank may be editing in an open block, while the rest wait at its end."""
    return any(block._modifier_rank is not None for block in _open)


def pin_for_modifier(param: nn.Parameter) -> bool:
    """Add `param` to the open block, if one rank is editing there and the rest wait at its end.

    Initialisers that run on one rank often reach for more than was gathered for them.
    """
    if not has_modifier():
        return False
    block = next(block for block in reversed(_open) if block._modifier_rank is not None)
    # After a build that failed part of the way, ranks' ids differ by an offset: send a difference.
    return block._serve({_id_of(param) - _id_of(block._params[0])})


def average_in_block(one_model: object) -> bool:
    """Average the shard groups from inside an open block, and return whether that was possible.

    The ranks that are waiting at the block's end join in.
    """
    return bool(_open) and one_model in _open[-1]._groups_apart() and _open[-1]._serve({_AVERAGE})


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Accepted for DeepSpeed scripts: a weight used outside its module is gathered on access."""
