"""The live model's whole weights in their working dtype, gathered a bucket at a time."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from zeropp.checkpoint.commit import together
from zeropp.checkpoint.consolidation import storable
from zeropp.checkpoint.folder import replacing
from zeropp.checkpoint.state import Inventory, TrainingState
from zeropp.checkpoint.stored import Spec
from zeropp.checkpoint.writers import write_safetensors, write_torch
from zeropp.training.model import ShardedModel


def gather_state_dict(
    state: TrainingState, *, exclude_frozen: bool = False
) -> dict[str, Any] | None:
    """Collective. Rank 0 gets the state dict, on the CPU; the others get None."""
    inventory = _prepare(state, exclude_frozen, "gather the model's weights")
    first = state.model.mesh.world.rank == 0
    gathered = _gather(state.model, inventory)
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in gathered if first}
    return _state_dict(inventory, tensors) if first else None


def save_weights(
    state: TrainingState, path: str | os.PathLike[str], *, exclude_frozen: bool = False
) -> None:
    """Collective. Rank 0 writes one file: safetensors if it is so named, else `torch.save`'s."""
    model, path = state.model, Path(path)
    inventory = _prepare(state, exclude_frozen, "save the model's weights")
    specs = {name: Spec(t.dtype, tuple(t.shape)) for name, t in inventory.unsharded.items()}
    for slot, name in inventory.sharded.items():
        specs[name] = Spec(slot.dtype or model.homes[slot.param].bucket.dtype, tuple(slot.shape))
    gathered = _gather(model, inventory)

    def write() -> None:
        try:
            if model.mesh.world.rank == 0:
                whole = _state_dict(inventory, specs)
                contents = ((specs[name], [tensor]) for name, tensor in gathered)
                with replacing(path) as file:
                    if path.suffix == ".safetensors":
                        write_safetensors(file, storable(whole), contents)
                    else:
                        write_torch(file, whole, contents)
        finally:
            for _ in gathered:  # every rank takes part to the end, also if the disk is full
                pass

    together(model.mesh.all_gather_object, "finish saving the model's weights", write)


def _prepare(state: TrainingState, exclude_frozen: bool, what: str) -> Inventory:
    state.model.mesh.barrier(what)  # if only some ranks call, the error names this call
    inventory = Inventory(state.runtime.settled(masters=[]), exclude_frozen)
    inventory.check_readable()
    return inventory


def _gather(model: ShardedModel, inventory: Inventory) -> Iterator[tuple[str, Tensor]]:
    yield from inventory.unsharded.items()
    for bucket in model.buckets:
        if slots := [slot for slot in bucket.slots if slot in inventory.sharded]:
            whole = bucket.read()
            yield from ((inventory.sharded[slot], slot.view(whole)) for slot in slots)


def _state_dict(inventory: Inventory, tensors: dict[str, Any]) -> dict[str, Any]:
    names = {name: name for name in inventory.kinds} | inventory.aliases
    return {name: tensors[source] for name, source in names.items()} | inventory.extra_state
