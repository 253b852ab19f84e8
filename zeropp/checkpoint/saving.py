"""Turns this rank's share of the training state into the slices of a checkpoint."""

import dataclasses
import functools
import math
import os
import zlib
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeropp import log
from zeropp.checkpoint import background, files, groups, optimizer_state, values
from zeropp.checkpoint.background import PendingSave
from zeropp.checkpoint.commit import Plan, carry_out, new_save_id, together
from zeropp.checkpoint.data_file import DataFile, Slice
from zeropp.checkpoint.folder import tag_folder
from zeropp.checkpoint.local_state import intact_buckets, local_signature, local_state
from zeropp.checkpoint.optimizer_state import Outline, Sorted
from zeropp.checkpoint.scheduler_state import with_state_dict
from zeropp.checkpoint.state import Inventory, TrainingState
from zeropp.checkpoint.stored import CHUNK, raw
from zeropp.comm.collective import Action
from zeropp.errors import CheckpointError
from zeropp.optim.updaters import State
from zeropp.plan.layout import Piece
from zeropp.plan.topology import fan_out
from zeropp.state.bucket import Bucket
from zeropp.state.store import Store
from zeropp.training.model import ShardedModel

_Record = tuple[bytes, list[Tensor]]
_Source = Callable[[int, int], Tensor]  # gives the values from an index on, so many of them


class _Offer(NamedTuple):
    """What the other ranks must know of one rank before any of them writes."""

    tag: str
    save_id: str  # from rank 0
    buffer_checksums: dict[str, int]
    optimizer_outlines: dict[str, dict[Any, Outline]]
    optimizer_scalars: dict[str, State]  # of the parameters whose first piece this rank has
    records: dict[str, _Record]  # from rank 0
    client_digests: Sequence[bytes] = ()  # from rank 0, of the tensors in its client state


def save(
    state: TrainingState,
    directory: str | os.PathLike[str],
    tag: object = None,
    client_state: dict[str, Any] | None = None,
    *,
    save_latest: bool = True,
    exclude_frozen: bool = False,
    asynchronous: bool = False,
) -> PendingSave:
    """Collective. Whatever cannot be saved is refused on every rank before a file is touched."""
    mesh, job = state.model.mesh, state.model.meshes.job
    mesh.barrier(Action.SAVE())  # if only some ranks call, the error names this call
    model = state.runtime.settled()
    inventory = Inventory(model, exclude_frozen)
    name = f"global_step{state.progress.global_steps}" if tag is None else str(tag)
    client: list[_Record] = []
    digests: list[bytes] = []
    node_local = state.config.checkpoint.use_node_local_storage
    locate = functools.cache(lambda: files.locate(directory))

    def offer() -> _Offer:
        tag_folder(locate(), name)
        if not isinstance(client_state, dict | None):
            raise CheckpointError(f"client_state must be a dict, not {type(client_state)}.")
        client.append(values.encode(client_state or {}, "client_state"))
        if mesh.size > 1 and not node_local:
            digests.extend(map(values.digest, client[0][1]))
        own = _offer(state, inventory, name, "" if job.rank else new_save_id(locate(), name))
        return own if mesh.rank else own._replace(client_digests=digests)

    all_offers = together(job.all_gather_object, Action.PREPARE_SAVE(), offer)
    _check_tags(state, [offer.tag for offer in all_offers])
    # Each row of the grid saves its part of the model as if it were the whole job.
    first, offers = all_offers[0], [all_offers[rank] for rank in mesh.grid.row]
    if any(gradients.active for gradients in model.gradients):
        log.warn(
            "Saving in the middle of gradient accumulation: the gradients summed since the last "
            "optimizer step are not saved, and a resumed run starts that step again."
        )

    # The ranks that share a file system write one copy of whatever they all hold.
    per_node = math.gcd(mesh.world.ranks_per_node, state.config.zeropp.ranks_per_node or 0)
    sharers = mesh.grid.row_per_node(per_node) if node_local else mesh.size
    # Client state may hold a copy of the model, which must not be written once for each rank.
    pairs = zip(digests, offers[0].client_digests) if mesh.rank else ()
    copies = {index for index, (own, first) in enumerate(pairs) if own == first}
    slices = [*_record(f"client/{mesh.rank}", client[0], copies), *_own(state, inventory, offers)]
    keys = optimizer_state.sort_keys(offer.optimizer_outlines for offer in offers)
    unsharded = _rank_0s(state, inventory, offers) if sharers < mesh.size else inventory.unsharded
    everyones = (
        list(_common(inventory, unsharded, offers, keys)) if mesh.rank % sharers == 0 else []
    )
    exchanger = groups.exchanger_of(state)
    differing = exchanger.differing_buckets() if exchanger else []
    shards = _own_turns(list(_shards(state, inventory, keys, differing)), model, sharers)
    slices += _of_group(state, inventory, differing) if groups.are_saved(state, differing) else ()
    description = {
        "world_size": mesh.size,
        "stage": state.config.zero_optimization.stage,
        "frozen_excluded": bool(exclude_frozen),  # MMEngine passes None
        "local_signature": local_signature(model),
        "kinds": inventory.kinds,
        "aliases": inventory.aliases,
        "splits": dict(_splits(state, inventory, keys)),
    }
    plan = Plan(
        directory=place.absolute() if isinstance(place := locate(), Path) else place,
        tag=first.tag,
        save_id=first.save_id,
        data=DataFile(first.save_id, mesh.grid, shards + everyones + slices, description),
        first_on_disk=job.rank % (per_node if node_local else job.size) == 0,
        node_local=node_local,
        save_latest=save_latest,
        keep=state.config.zeropp.keep_checkpoints,
    )
    if asynchronous and (model.policy.optimizer_place.disk or model.policy.weights_place.disk):
        asynchronous = False
        log.warn_once("async_save would copy the state from NVMe into memory, so saves now wait.")
    if not asynchronous:
        carry_out(plan, job.all_gather_object)
        return PendingSave()
    together(job.all_gather_object, Action.COPY_STATE(), plan.data.copy_values)
    return background.start(plan, job)


def _own_turns(shards: list[Slice], model: ShardedModel, sharers: int) -> list[Slice]:
    """Ranks that hold the same shard, and share a file system, write it once between them."""
    apart = fan_out(model.policy.sharding.hops[: model.policy.sharding.shard_depth])
    if sharers % apart:
        return shards
    copy = model.mesh.rank % sharers // apart
    if model.policy.local_steps:  # only the first group has all that is to be written
        return [] if copy else shards
    return shards[copy :: sharers // apart]


def _offer(state: TrainingState, inventory: Inventory, tag: str, save_id: str) -> _Offer:
    inventory.check_readable()
    for updater in state.stepper.updaters.values() if state.stepper else ():
        updater.check_saveable()
    checksums = {}
    for name, tensor in inventory.unsharded.items():
        values.check_tensor(tensor, name)
        checksums[name] = zlib.crc32(raw(tensor))
    outlines, scalars = {}, {}
    for piece, name, own in _optimizer_states(state, inventory):
        outlines[name] = optimizer_state.outline(own, piece, name)
        if piece.start == 0:
            scalars[name] = {
                key: values.copy_to_host(own[key])
                for key, outline in outlines[name].items()
                if outline.digest
            }
    records = {}
    if state.model.mesh.rank == 0:
        for key, record in {"run": _run(state), "extra_state": inventory.extra_state}.items():
            text, tensors = values.encode(record, key)
            records[key] = text, [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    return _Offer(tag, save_id, checksums, outlines, scalars, records)


def _run(state: TrainingState) -> dict[str, Any]:
    run = {"progress": dataclasses.asdict(state.progress)}
    if state.scheduler is not None:
        run["scheduler"] = with_state_dict(state.scheduler).state_dict()
    if state.stepper is not None:
        param_groups = state.stepper.client.param_groups
        run["optimizer"] = {
            "groups": [group | {"params": len(group["params"])} for group in param_groups],
            "scaler": state.stepper.scaler.state_dict(),
        }
    return run


def _check_tags(state: TrainingState, tags: list[str]) -> None:
    if len(set(tags)) > 1:
        message = f"Ranks gave save_checkpoint different tags: {list(dict.fromkeys(tags))[:8]}."
        strictness = state.config.checkpoint.tag_validation.lower()
        if strictness == "fail":
            raise CheckpointError(f"{message} Give them all the same one.")
        if strictness == "warn":
            log.warn(f"{message} All of them use rank 0's.")


def _optimizer_states(
    state: TrainingState, inventory: Inventory
) -> Iterator[tuple[Piece, str, State]]:
    # With local steps the groups' optimizers differ, and must not be mixed: the first one counts.
    if (stepper := state.stepper) and state.model.mesh.rank < state.model.step_mesh.shards:
        for piece in stepper.pieces:
            if name := inventory.sharded.get(piece.slot):
                updater = stepper.updater_of[piece.slot]
                # This may need the ranks that have no piece.
                own = updater.outline_state(piece) if updater.has_state(piece) else {}
                if piece.length:
                    yield piece, name, own


def _pieces(state: TrainingState, inventory: Inventory) -> Iterator[tuple[Bucket, Piece, str]]:
    for bucket in state.model.buckets:
        for piece in bucket.pieces:
            if name := inventory.sharded.get(piece.slot):
                yield bucket, piece, name


def _shards(
    state: TrainingState, inventory: Inventory, keys: dict[str, Sorted], differing: list[Bucket]
) -> Iterator[Slice]:
    # Values that are on NVMe or in 8 bits are fetched as they are written, a bucket at a time.
    exchanger = groups.exchanger_of(state)
    means = {bucket: exchanger.mean(bucket) for bucket in differing} if exchanger else {}

    @functools.lru_cache(maxsize=1)
    def shard_of(bucket: Bucket) -> Tensor:
        return means[bucket].read() if bucket in means else bucket.shard()

    def weights(bucket: Bucket, piece: Piece, dtype: torch.dtype) -> _Source:
        return lambda first, size: piece.of_shard(shard_of(bucket))[first:][:size].to(dtype)

    for bucket, piece, name in _pieces(state, inventory):
        dtype = torch.float32 if bucket.trainable else piece.slot.dtype or bucket.dtype
        place = tuple(piece.slot.shape), piece.start, piece.length
        yield from _cut(f"weights/{name}", dtype, *place, weights(bucket, piece, dtype))
    for piece, name, own in _optimizer_states(state, inventory):
        assert state.stepper is not None
        updater = state.stepper.updater_of[piece.slot]
        place = tuple(piece.slot.shape), piece.start, piece.length
        for key in keys[name].elementwise:
            source = functools.partial(updater.read_elements, piece, key)
            yield from _cut(f"optimizer/{key}/{name}", own[key].dtype, *place, source)
        if keys[name].uneven and not (updater.replicates and piece.start):
            uneven = {key: own[key] for key in keys[name].uneven if key in own}
            record = optimizer_state.record_of(piece, name, whole=updater.replicates)
            yield from _record(record, values.encode(uneven, name))


def _splits(
    state: TrainingState, inventory: Inventory, keys: dict[str, Sorted]
) -> Iterator[tuple[str, tuple[int, int]]]:
    """The key of each tensor whose elements are not in the plain order, and how it is split."""
    for slot, name in inventory.sharded.items():
        if (split := slot.split) and split.rows > 1 and slot.numel:
            yield f"weights/{name}", (split.dim, split.parts)
            if name in keys and state.stepper and state.stepper.updater_of[slot].split_of(slot):
                for key in keys[name].elementwise:
                    yield f"optimizer/{key}/{name}", (split.dim, split.parts)


def _differs(name: str, offers: list[_Offer]) -> bool:
    return len({offer.buffer_checksums.get(name) for offer in offers}) > 1


def _rank_0s(state: TrainingState, inventory: Inventory, offers: list[_Offer]) -> dict[str, Tensor]:
    """Collective. Rank 0's unsharded tensors, so that every node's copy of them is the same."""
    mesh, own, names = state.model.mesh, inventory.unsharded, offers[0].buffer_checksums
    sent = [name for name in names if _differs(name, offers)] if mesh.rank == 0 else []
    copies = {name: own[name].to("cpu", copy=True) for name in sent}
    received = mesh.all_gather_object(Action.SHARE_BUFFERS(), copies)[0]
    return {name: received[name] if name in received else own[name] for name in names}


def _common(
    inventory: Inventory,
    unsharded: dict[str, Tensor],
    offers: list[_Offer],
    keys: dict[str, Sorted],
) -> Iterator[Slice]:
    empty = {name: torch.empty(s.shape) for s, name in inventory.sharded.items() if not s.numel}
    for name, tensor in (unsharded | empty).items():
        yield from _whole(f"weights/{name}", tensor)
    scalars = {
        name: {key: own[key] for key in keys[name].scalars}
        for offer in reversed(offers)  # of several ranks with the same piece, the first counts
        for name, own in offer.optimizer_scalars.items()
        if own
    }
    records = offers[0].records | {"optimizer_scalars": values.encode(scalars, "")}
    if uneven := {name: own.uneven for name, own in keys.items() if own.uneven}:
        records[optimizer_state.UNEVEN] = values.encode(uneven, "")
    for name, record in records.items():
        yield from _record(name, record)


def _own(state: TrainingState, inventory: Inventory, offers: list[_Offer]) -> Iterator[Slice]:
    """What only this rank of this topology can use."""
    prefix = f"local/{state.model.mesh.rank}"
    buckets = intact_buckets(state.model, inventory.sharded)
    for key, store in local_state(buckets, errors=state.config.zeropp.save_loco_errors).items():
        yield from _stored(f"{prefix}/engine/{key}", store)
    for name, tensor in inventory.unsharded.items():
        if _differs(name, offers):
            yield from _whole(f"{prefix}/buffers/{name}", tensor)


def _of_group(
    state: TrainingState, inventory: Inventory, differing: list[Bucket]
) -> Iterator[Slice]:
    rank = state.model.mesh.rank
    record, vectors = groups.own_state(state, inventory, differing, _run(state))
    yield from _record(groups.record_of(rank), values.encode(record, "The group's state"))
    for name, (dtype, length, source) in vectors.items():
        yield from _cut(f"local/{rank}/group/{name}", dtype, (length,), 0, length, source)


def _record(name: str, record: _Record, left_out: Container[int] = ()) -> Iterator[Slice]:
    text, tensors = record
    yield from _whole(f"records/{name}/json", torch.frombuffer(bytearray(text), dtype=torch.uint8))
    for index, tensor in enumerate(tensors):
        if index not in left_out:
            yield from _whole(f"records/{name}/{index}", tensor)


def _whole(key: str, tensor: Tensor) -> Iterator[Slice]:
    flat = tensor.detach().reshape(-1)
    shape = tuple(tensor.shape)
    return _cut(key, flat.dtype, shape, 0, len(flat), lambda first, size: flat[first:][:size])


def _stored(key: str, store: Store) -> Iterator[Slice]:
    def source(first: int, size: int) -> Tensor:
        return store.window(first, first + size).read()

    if store.disk is None:
        return _whole(key, store.read())
    return _cut(key, store.dtype, store.shape, 0, store.numel, source)


def _cut(
    key: str, dtype: torch.dtype, shape: tuple[int, ...], start: int, length: int, source: _Source
) -> Iterator[Slice]:
    for first in range(0, max(length, 1), CHUNK):
        size = min(CHUNK, length - first)
        yield Slice(key, dtype, shape, start + first, size, functools.partial(source, first, size))
