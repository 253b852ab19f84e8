"""What each group has of its own under local steps, which only the same layout can resume from.

The rest of such a checkpoint is an ordinary one: the groups' mean weights, and the optimizer's
state of the first group. Small things are in a record, and large ones under "local/", so that they
pass through memory a part at a time.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeropp.checkpoint.state import Inventory, TrainingState
from zeropp.checkpoint.stored import Checkpoint, Stored, reading, within
from zeropp.optim.local_steps import Exchanger
from zeropp.optim.updaters import State, is_elementwise
from zeropp.plan.layout import Piece
from zeropp.state.bucket import Bucket
from zeropp.state.store import MemoryStore, Store


class Vector(NamedTuple):
    """A large part of a rank's own state."""

    dtype: torch.dtype
    length: int
    read: Callable[[int, int], Tensor]  # from where, and how many


def record_of(rank: int) -> str:
    return f"group/{rank}"


def exchanger_of(state: TrainingState) -> Exchanger | None:
    return state.runtime.exchanger


def are_saved(state: TrainingState, differing: list[Bucket]) -> bool:
    """The groups of an engine that trains nothing differ only after an edit."""
    return bool(_layout(state) and (state.stepper or differing))


def _pieces(state: TrainingState) -> Sequence[Piece]:
    return state.stepper.pieces if state.stepper else []


def _layout(state: TrainingState) -> Any:
    """None without local steps, or without the optimizer that takes them."""
    exchanger, model = exchanger_of(state), state.model
    if exchanger is None or model.policy.local_steps is None:
        return None
    if exchanger.anchors and state.stepper is None:
        return None
    buckets = [
        (b.slots[0].name, b.numel, *(repr(slot.split) for slot in b.slots if slot.split))
        for b in exchanger.anchors
    ]
    pieces = [(piece.slot.name, piece.start, piece.length) for piece in _pieces(state)]
    ranks = model.mesh.size, model.step_mesh.shards
    return [
        ranks,
        model.policy.sharding.shard_depth,
        model.policy.local_steps.model_dump(),
        buckets,
        pieces,
    ]


def _weights(exchanger: Exchanger) -> Iterator[tuple[str, Store]]:
    for index, (bucket, anchor) in enumerate(exchanger.anchors.items()):
        yield from ((f"master/{index}", bucket.master), (f"anchor/{index}", anchor))


def _is_vector(key: Any, value: Any, piece: Piece) -> bool:
    return isinstance(key, str) and is_elementwise(value) and value.shape == (piece.length,)


def own_state(
    state: TrainingState, inventory: Inventory, differing: list[Bucket], run: Any
) -> tuple[dict[str, Any], dict[str, Vector]]:
    """This rank's record, and its vectors by their names."""
    exchanger = exchanger_of(state)
    assert exchanger is not None

    def read(store: Store, start: int, length: int) -> Tensor:
        return store.window(start, start + length).read()

    vectors = {
        name: Vector(store.dtype, store.numel, functools.partial(read, store))
        for name, store in _weights(exchanger)
    }
    frozen = {}  # the pieces that a script has edited apart, as it does a teacher's
    for bucket in (bucket for bucket in differing if not bucket.trainable):
        for slot in (slot for slot in bucket.slots if slot in inventory.sharded):
            piece = bucket.piece_of(slot)
            frozen[slot.name] = piece.start, piece.length
            own_values = MemoryStore(bucket.values_of(piece))
            source = functools.partial(read, own_values)
            vectors[f"frozen/{slot.name}"] = Vector(own_values.dtype, piece.length, source)
    updater_of, optimizer = state.stepper.updater_of if state.stepper else {}, []
    for index, piece in enumerate(_pieces(state)):
        own = updater_of[piece.slot].outline_state(piece)
        keys = [key for key, value in own.items() if _is_vector(key, value, piece)]
        optimizer.append((keys, {key: value for key, value in own.items() if key not in keys}))
        for key in keys:
            source = functools.partial(updater_of[piece.slot].read_elements, piece, key)
            vectors[f"optimizer/{index}/{key}"] = Vector(own[key].dtype, piece.length, source)
    record = {"layout": _layout(state), "run": run, "optimizer": optimizer, "frozen": frozen}
    record["sharded"] = any(updater_of[piece.slot].replicates for piece in _pieces(state))
    return record | {"exchanger": exchanger.state_dict()}, vectors


def pieces_of_other_stepping(checkpoint: Checkpoint, state: TrainingState) -> Any:
    """This rank's, if it was saved with the present groups but not from sharded tensors."""
    layout, found = _layout(state), checkpoint.records.get(record_of(state.model.mesh.rank))
    with reading(checkpoint.folder):
        if not (layout and found) or (record := found()).get("sharded"):
            return None
        return set(record["layout"][-1]) if record["layout"][:-1] == layout[:-1] else None


@dataclasses.dataclass
class SavedGroup:
    """What a rank saved with the present layout. It may be used only if every rank has one."""

    run: dict[str, Any]
    exchanger: dict[str, Any]
    weights: dict[str, Stored]
    frozen: dict[Bucket, dict[Piece, Stored]]
    optimizer: dict[Piece, tuple[dict[str, Stored], State]]  # the vectors, and the rest

    @staticmethod
    def read(checkpoint: Checkpoint, state: TrainingState) -> "SavedGroup | None":
        """Checks every byte, and changes nothing."""
        rank, layout, exchanger = state.model.mesh.rank, _layout(state), exchanger_of(state)
        with reading(checkpoint.folder):
            found = checkpoint.records.get(record_of(rank))
            if not (layout and found) or (record := found())["layout"] != layout:
                return None
            assert exchanger is not None
            exchanger.check_state_dict(record["exchanger"])
            saved = within(checkpoint.local(rank), "group/")

            def vector(name: str, length: int) -> Stored:
                if saved[name].shape != (length,):
                    raise ValueError(f"{name} has another size")
                saved[name].verify(0, length)
                return saved[name]

            weights = {name: vector(name, each.numel) for name, each in _weights(exchanger)}
            frozen: dict[Bucket, dict[Piece, Stored]] = defaultdict(dict)
            for _, bucket, slot in state.model.homes.values():
                if place := record.get("frozen", {}).get(slot.name):
                    piece = bucket.piece_of(slot)
                    if place != (piece.start, piece.length):
                        return None
                    frozen[bucket][piece] = vector(f"frozen/{slot.name}", piece.length)
            optimizer = {}
            pairs = zip(_pieces(state), record["optimizer"], strict=True)
            for index, (piece, (keys, rest)) in enumerate(pairs):
                vectors = {key: vector(f"optimizer/{index}/{key}", piece.length) for key in keys}
                optimizer[piece] = vectors, dict(rest)
            return SavedGroup(dict(record["run"]), record["exchanger"], weights, frozen, optimizer)

    def restore_weights(self, exchanger: Exchanger) -> None:
        """Collective."""
        for index, (bucket, anchor) in enumerate(exchanger.anchors.items()):
            anchor.write(self.weights[f"anchor/{index}"].whole())
            with bucket.assigning() as shard:
                shard.copy_(self.weights[f"master/{index}"].whole())
        for bucket, pieces in self.frozen.items():
            with bucket.assigning() as shard:
                for piece, stored in pieces.items():
                    piece.of_shard(shard).copy_(stored.whole())
        exchanger.load_state_dict(self.exchanger)
