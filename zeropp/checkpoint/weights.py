"""The live model's whole weights in their working dtype, gathered a bucket at a time."""

import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from zeropp.checkpoint.commit import together
from zeropp.checkpoint.consolidation import storable
from zeropp.checkpoint.files import locate, replacing
from zeropp.checkpoint.state import Inventory, TrainingState
from zeropp.checkpoint.stored import Spec
from zeropp.checkpoint.writers import in_file_order, write_safetensors, write_torch
from zeropp.comm.collective import Action
from zeropp.state.bucket import Bucket
from zeropp.state.pulls import pull_masters
from zeropp.training.model import ShardedModel


def gather_state_dict(
    state: TrainingState, *, exclude_frozen: bool = False
) -> dict[str, Any] | None:
    """Rank 0 gets the state dict, on the CPU, even if it calls alone. The others get None."""
    mesh = state.model.mesh
    is_alone, first = mesh.together(Action.GATHER_MODEL()) is None, mesh.rank == 0
    inventory = _prepare(state, exclude_frozen, is_alone)
    if is_alone and not first:
        return None
    gathered = _gather(state.model, inventory, _specs(state.model, inventory), is_alone)
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in gathered if first}
    return _state_dict(inventory, tensors) if first else None


def save_weights(
    state: TrainingState,
    directory: str | os.PathLike[str],
    filename: str,
    *,
    exclude_frozen: bool = False,
) -> None:
    """Collective. Rank 0 writes one file: safetensors if it is so named, else `torch.save`'s.

    With an `mpu`, each row of the grid writes its own, under DeepSpeed's prefix for that row.
    """
    model, grid = state.model, state.model.mesh.grid
    if grid.model_size > 1:
        folder, name = os.path.split(filename)
        filename = os.path.join(folder, f"mp_rank_{grid.model_rank:02}_{name}")
    model.mesh.barrier(Action.EXPORT())  # if only some ranks call, the error names this call
    inventory = _prepare(state, exclude_frozen)
    specs = _specs(model, inventory)
    names = {spec: name for name, spec in specs.items()}
    gathered = _gather(model, inventory, [names[spec] for spec in in_file_order(names)])

    def write() -> None:
        try:
            if model.mesh.rank == 0:
                whole = _state_dict(inventory, specs)
                contents = ((specs[name], [tensor].copy) for name, tensor in gathered)
                with replacing(path := locate(directory) / filename) as file:
                    if path.name.endswith(".safetensors"):
                        write_safetensors(file, specs | storable(whole), contents)
                    else:
                        write_torch(file, whole, contents)
        finally:
            for _ in gathered:  # every rank takes part to the end, also if the disk is full
                pass

    together(model.meshes.job.all_gather_object, Action.FINISH_EXPORT(), write)


def _prepare(state: TrainingState, exclude_frozen: bool, is_alone: bool = False) -> Inventory:
    model = state.runtime.settled(collective=not is_alone, masters=[])
    inventory = Inventory(model, exclude_frozen)
    inventory.check_readable()
    return inventory


def _specs(model: ShardedModel, inventory: Inventory) -> dict[str, Spec]:
    """Bucket by bucket."""
    specs = {name: Spec(t.dtype, tuple(t.shape)) for name, t in inventory.unsharded.items()}
    for bucket in model.buckets:
        for slot in bucket.slots:
            if name := inventory.sharded.get(slot):
                specs[name] = Spec(slot.dtype or bucket.dtype, tuple(slot.shape))
    return specs


def _gather(
    model: ShardedModel, inventory: Inventory, names: Iterable[str], is_alone: bool = False
) -> Iterator[tuple[str, Tensor]]:
    slots = {name: slot for slot, name in inventory.sharded.items()}
    buckets = {slot: bucket for bucket in model.buckets for slot in bucket.slots}

    @functools.lru_cache(maxsize=1)
    def whole(bucket: Bucket) -> Tensor:
        return (
            pull_masters(bucket, range(bucket.numel), bucket.dtype) if is_alone else bucket.read()
        )

    for name in names:
        slot = slots.get(name)
        yield name, slot.values_in(whole(buckets[slot])) if slot else inventory.unsharded[name]


def _state_dict(inventory: Inventory, tensors: dict[str, Any]) -> dict[str, Any]:
    names = {name: name for name in inventory.kinds} | inventory.aliases
    return {name: tensors[source] for name, source in names.items()} | inventory.extra_state
