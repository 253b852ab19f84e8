"""`engine.named_weights`: the plain model's state dict, one whole tensor at a time.

Neighbouring entries of one unit travel together, as a batch. Each tensor has memory of its own,
so it is freed when the caller drops it, and one that the caller keeps holds nothing else. The next
batch starts early if it fits in twice the largest unit, beside the rest of this batch and the
tensor that the caller's loop variable still holds.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.comm.collective import Action
from zeropp.errors import UsageError
from zeropp.plan import packed
from zeropp.plan.layout import Slot, full_shape
from zeropp.state.parameter import is_absent, is_released
from zeropp.training.copies import Copies, describe, pull_copies, shaped
from zeropp.training.model import Home, ShardedModel
from zeropp.training.runtime import Runtime
from zeropp.training.unit import Unit

_COMPILED = "_orig_mod."  # what a wrapper of `torch.compile` adds to the names inside it


@dataclass
class _Entry:
    names: list[str]  # several, if the tensor is tied
    tensor: Tensor  # as the model has it
    dtype: torch.dtype  # of the copy that is yielded
    homes: list[Home]  # of the tensor, or of its parts if it is a wrapper
    nbytes: int  # of the copy that is yielded


def named_weights(
    runtime: Runtime, dtype: torch.dtype | None, exclude_frozen: bool
) -> Iterator[tuple[str, Tensor]]:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(
            f"named_weights got dtype={dtype!r}. Give a floating-point torch.dtype, such as "
            "torch.bfloat16, or None to keep each tensor's own."
        )
    return _stream(runtime, dtype, exclude_frozen)


def _stream(
    runtime: Runtime, dtype: torch.dtype | None, exclude_frozen: bool
) -> Iterator[tuple[str, Tensor]]:
    united = runtime.model.step_mesh.together(Action.ITERATE(str(dtype), bool(exclude_frozen)))
    model = runtime.settled(collective=united is not None, masters=[])
    batches, budget = _plan(model, _list_entries(model, dtype, exclude_frozen), dtype)
    generations = [bucket.generation for bucket in model.buckets]
    last_nbytes = 0
    try:
        while batches:
            batch = batches.popleft()
            while batch.entries:
                if generations != [bucket.generation for bucket in model.buckets]:
                    raise UsageError(
                        "The weights were stepped or loaded in the middle of named_weights, which "
                        "would mix two versions of the model. Finish or leave the loop first."
                    )
                runtime.restore_parked()
                in_use = last_nbytes + batch.nbytes
                entry, tensor = batch.take()
                if batches and in_use + batches[0].nbytes <= budget:
                    batches[0].start()
                last_nbytes = entry.nbytes
                for name in entry.names:
                    yield name, tensor
                del tensor
    finally:  # if the caller has stopped early, a batch is still being written
        model.mesh.world.queue.fence()


def _list_entries(
    model: ShardedModel, dtype: torch.dtype | None, exclude_frozen: bool
) -> list[_Entry]:
    state: dict[str, Any] = model.module.state_dict(keep_vars=True)
    parts = packed.packed_names(state)
    entries: dict[int, _Entry] = {}
    for name, tensor in state.items():
        if not torch.is_tensor(tensor):  # a module's extra state
            continue
        tensor = _source_of(tensor)
        home = model.homes.get(cast(torch.nn.Parameter, tensor))
        trained = tensor.requires_grad or (home is not None and home.bucket.trainable)
        frozen = name in parts or (isinstance(tensor, torch.nn.Parameter) and not trained)
        if exclude_frozen and frozen:
            continue
        if id(tensor) not in entries:
            is_cast = dtype is not None and packed.is_plain(tensor) and name not in parts
            entries[id(tensor)] = _entry_for(model, tensor, dtype if is_cast else None)
        entries[id(tensor)].names.append(name.replace(_COMPILED, ""))
    return list(entries.values())


def _source_of(tensor: Any) -> Any:
    """The parameter itself, where a state dict has the `.data` of a released one."""
    return tensor.source if is_absent(tensor) else tensor


def _entry_for(model: ShardedModel, tensor: Tensor, dtype: torch.dtype | None) -> _Entry:
    is_wrapper = torch_private.is_wrapper(tensor)
    leaves: list[Any] = [part.tensor for part in packed.parts(tensor)] if is_wrapper else [tensor]
    homes = [model.homes[leaf] for leaf in leaves if leaf in model.homes]
    nbytes = sum(full_shape(leaf).numel() * (dtype or leaf.dtype).itemsize for leaf in leaves)
    return _Entry([], tensor, dtype or tensor.dtype, homes, nbytes)


def _plan(
    model: ShardedModel, entries: list[_Entry], dtype: torch.dtype | None
) -> tuple[deque["_Batch"], int]:
    """Return the batches, and the memory budget: twice the bytes of the largest unit."""
    batches: deque[_Batch] = deque()
    sizes: Counter[Unit | None] = Counter()
    for entry in entries:
        unit = entry.homes[0].unit if entry.homes else None
        if not batches or unit not in (None, batches[-1].unit):
            batches.append(_Batch(model, unit, dtype))
        batches[-1].entries.append(entry)
        batches[-1].nbytes += entry.nbytes
        sizes[batches[-1].unit] += entry.nbytes
    return batches, 2 * max(sizes.values(), default=0)


class _Batch:
    def __init__(self, model: ShardedModel, unit: Unit | None, dtype: torch.dtype | None) -> None:
        self._model, self.unit, self._dtype = model, unit, dtype
        self.entries: deque[_Entry] = deque()  # not yet taken
        self.nbytes = 0  # of the entries not yet taken
        self._wanted: list[Home] | None = None  # the parameters to gather; None before `start`
        self._copies: Copies | None = None  # set while the gather is in flight
        self._flats: dict[Slot, Tensor] = {}

    def start(self) -> None:
        """Start gathering the batch's released parameters, unless that has been done.

        Parameters that are whole need no communication: `take` copies them.
        """
        if self._wanted is None:
            homes = (home for entry in self.entries for home in entry.homes)
            self._wanted = [home for home in homes if is_released(home.slot.param)]
            if self._wanted:
                what = Action.IN_DTYPE(describe(self._wanted), str(self._dtype))
                self._model.step_mesh.read(what, self._gather, self._pull)

    def _gather(self) -> None:
        self._copies = Copies(self._model, self._wanted or [], self._dtype)

    def _pull(self) -> None:
        homes = self._wanted or []
        flats = pull_copies(homes, self._dtype)
        self._flats = dict(zip((home.slot for home in homes), flats, strict=True))

    def take(self) -> tuple[_Entry, Tensor]:
        self.start()
        if self._copies is not None and self._wanted:
            slots = [home.slot for home in self._wanted]
            self._flats, self._copies = dict(zip(slots, self._copies.wait(), strict=True)), None
        entry = self.entries.popleft()
        self.nbytes -= entry.nbytes
        with torch.no_grad():
            return entry, self._copy_of(entry.tensor, entry.dtype)

    def _copy_of(self, tensor: Any, dtype: torch.dtype | None = None) -> Tensor:
        if torch_private.is_wrapper(tensor):
            wrapper: Tensor = torch_private.map_inner(self._copy_of, tensor)
            return wrapper
        home = self._model.homes.get(tensor)
        if home is not None and home.slot in self._flats:
            return shaped(home.slot, self._flats.pop(home.slot)).to(dtype or tensor.dtype)
        copy: Tensor = tensor.data.to(dtype or tensor.dtype, copy=True)
        return copy
