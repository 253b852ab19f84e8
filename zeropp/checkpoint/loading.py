"""Loads a checkpoint of any world size and stage: first every check, then every change."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zeropp import log
from zeropp.checkpoint import groups, manifest, packed_state
from zeropp.checkpoint.commit import together
from zeropp.checkpoint.consolidation import lazy_state_dict, materialize
from zeropp.checkpoint.files import Location, locate
from zeropp.checkpoint.folder import find_tag, open_rows, read_manifest, tag_folder
from zeropp.checkpoint.groups import SavedGroup
from zeropp.checkpoint.local_state import (
    intact_buckets,
    local_signature,
    local_state,
    restore_replicas,
)
from zeropp.checkpoint.optimizer_state import is_of_slices, on_device, read_unsliced
from zeropp.checkpoint.parts import as_split
from zeropp.checkpoint.run import SavedRun
from zeropp.checkpoint.state import Inventory, TrainingState
from zeropp.checkpoint.stored import CHUNK, Checkpoint, Stored, within
from zeropp.comm import heap
from zeropp.comm.collective import Action
from zeropp.errors import CheckpointError
from zeropp.optim.updaters import State
from zeropp.plan.grid import Grid
from zeropp.plan.layout import Piece, Slot
from zeropp.plan.packed import BYTES
from zeropp.state.store import Access


def load(
    state: TrainingState,
    directory: str | os.PathLike[str],
    tag: object = None,
    *,
    strict: bool = True,
    load_optimizer: bool = True,
    load_scheduler: bool = True,
    module_only: bool = False,
    custom_load_fn: Callable[..., Any] | None = None,
) -> tuple[str | None, dict[str, Any] | None]:
    """Collective. Returns the tag's folder and the client state, or None twice if there is none."""
    model, share = state.model, state.model.meshes.job.all_gather_object
    model.mesh.barrier(Action.LOAD())  # if only some ranks call, the error names this call
    if not any(together(share, Action.LOAD(), lambda: find_tag(locate(directory), tag))):
        place = locate(directory)  # which prints without credentials
        log.warn(f"{place} has no file 'latest' and no tag was given, so nothing was loaded.")
        return None, None
    state.runtime.settled()
    optimizer = load_optimizer and not module_only and state.stepper is not None
    scheduler = load_scheduler and not module_only
    open_all = _choose(state, locate(directory), tag)
    open_it = functools.cache(lambda: _own_row(open_all(), model.mesh.grid))
    exchanger = groups.exchanger_of(state)
    loader: _Loader
    group: SavedGroup | None = None

    def find_group() -> bool:
        nonlocal group
        group = SavedGroup.read(open_it(), state)
        return group is not None

    if optimizer:
        _step_as_saved(state, open_it)
    wants_group = exchanger and (optimizer or not exchanger.anchors) and not custom_load_fn
    if wants_group and not all(together(share, Action.VERIFY_GROUPS(), find_group)):
        group = None

    def verify() -> tuple[str, bool]:
        nonlocal loader
        checkpoint = open_it()
        run = SavedRun(checkpoint, state, optimizer, scheduler, group.run if group else None)
        loader = _Loader(checkpoint, state, run, group)
        loader.compare(strict, custom=custom_load_fn is not None)
        loader.verify(all_weights=custom_load_fn is not None)
        return f"{checkpoint.folder.name} ({checkpoint.identity})", bool(loader.client_state)

    seen, have_client_state = zip(*together(share, Action.VERIFY(), verify))
    if len(set(seen)) > 1:
        raise CheckpointError(
            f"Ranks see different checkpoints: {list(dict.fromkeys(seen))[:8]}. "
            "Give them all a tag that was saved whole on every node."
        )
    client_state = loader.client_state
    if not all(have_client_state):  # rank 0's file may be on another node's disk
        offered = client_state if model.mesh.rank == 0 else None
        of_rank_0 = model.mesh.all_gather_object(Action.SHARE_CLIENT_STATE(), offered)[0]
        client_state = client_state or of_rank_0 or {}
    if exchanger and (custom_load_fn or not loader.has_all_weights):
        exchanger.synchronize()  # the weights that are not loaded must be alike too
    if custom_load_fn is None or optimizer:
        loader.load_weights()
    if custom_load_fn is not None:
        dtype = None if _keeps_fp32_weights(state) else state.config.dtype
        weights = lazy_state_dict(loader.checkpoint, dtype or torch.float32)
        custom_load_fn(src=materialize(weights), dst=model.module)
        state.runtime.settled()
    if exchanger:
        exchanger.restart()
        if group:
            group.restore_weights(exchanger)
    if loader.merges_groups:
        log.warn(
            "This checkpoint is of local steps, and is loaded with another layout or without "
            "its optimizer. Every rank starts from the mean of its groups' weights."
        )

    def finish() -> None:
        loader.load_rest(buffers=custom_load_fn is None)
        loader.run.restore(counters=not module_only)

    together(share, Action.FINISH_LOAD(), finish)
    with model.step_mesh.writing():
        restore_replicas(model)
    heap.trim()
    return str(loader.checkpoint.folder), client_state


def _step_as_saved(state: TrainingState, open_it: Callable[[], Checkpoint]) -> None:
    """Collective. An optimizer that gets sharded tensors here may have been given others there."""
    stepper, share = state.stepper, state.model.mesh.all_gather_object
    assert stepper is not None
    replicated = [piece for piece in stepper.pieces if stepper.updater_of[piece.slot].replicates]
    if not replicated:
        return
    pieces = None

    def look() -> tuple[bool, bool]:
        nonlocal pieces
        pieces, names = (
            groups.pieces_of_other_stepping(open_it(), state),
            Inventory(state.model).sharded,
        )
        named = {piece: names[piece.slot] for piece in replicated if piece.slot in names}
        return pieces is not None, is_of_slices(open_it(), named)

    of_groups, of_slices = zip(*together(share, Action.LOOK_AT_OPTIMIZER(), look))
    if all(of_groups) or any(of_slices):
        stepper.step_as_saved(pieces if all(of_groups) else None)


def _choose(
    state: TrainingState, directory: Location, tag: object
) -> Callable[[], list[Checkpoint]]:
    """Collective. Every node follows rank 0's manifest: see Note [One commit] in `commit.py`."""
    mesh = state.model.meshes.job

    def choose() -> tuple[str, bytes] | None:
        found = find_tag(directory, tag) if mesh.rank == 0 else None
        if found is None or (ours := read_manifest(directory / found)) is None:
            return None
        return found, ours[0]

    if state.config.checkpoint.use_node_local_storage and (
        chosen := together(mesh.all_gather_object, Action.CHOOSE_CHECKPOINT(), choose)[0]
    ):
        folder, text = directory / chosen[0], chosen[1]
        if tag is None or folder == tag_folder(directory, str(tag)):
            return functools.partial(manifest.read, folder, text)
    return functools.partial(open_rows, directory, tag)


def _own_row(rows: list[Checkpoint], grid: Grid) -> Checkpoint:
    if len(rows) != grid.model_size:
        raise CheckpointError(
            f"{rows[0].folder} was saved with {len(rows)} model-parallel ranks, and this job has "
            f"{grid.model_size}. Only the number of data-parallel ranks may change."
        )
    return rows[grid.model_rank]


def _keeps_fp32_weights(state: TrainingState) -> bool:
    dtype = state.config.dtype
    return dtype is not None and any(b.dtype not in (dtype, BYTES) for b in state.model.buckets)


class _Loader:
    def __init__(
        self, checkpoint: Checkpoint, state: TrainingState, run: SavedRun, group: SavedGroup | None
    ) -> None:
        self.checkpoint, self.run, self._state, self._model = checkpoint, run, state, state.model
        self._group = group
        self.merges_groups = group is None and groups.record_of(0) in checkpoint.records
        self._inventory = inventory = Inventory(state.model)
        self._extra_state = checkpoint.records["extra_state"]()
        # A tied tensor can be found under any of its names, here or there.
        self._found: dict[str, str] = {}
        for name in [*inventory.kinds, *inventory.aliases]:
            if (theirs := checkpoint.aliases.get(name, name)) in checkpoint.kinds:
                self._found.setdefault(inventory.aliases.get(name, name), theirs)
        self._slots = {s: self._found[n] for s, n in inventory.sharded.items() if n in self._found}
        self.has_all_weights = all(slot in self._slots for slot in self._model.slot_homes)
        self._moments = checkpoint.moments() if run.optimizer else {}
        self._unsliced: dict[Piece, State] = {}

        rank = self._model.mesh.rank
        same_ranks = checkpoint.world_size == self._model.mesh.size
        local = checkpoint.local(rank) if same_ranks else {}
        own = within(local, "buffers/")
        self._buffers = {
            name: own.get(theirs) or checkpoint.weight(theirs)
            for name, theirs in self._found.items()
            if name in inventory.unsharded
        }
        self._local = self._usable_local_state(within(local, "engine/"))
        readable = same_ranks or rank == 0 or not state.config.checkpoint.use_node_local_storage
        record = f"client/{rank if same_ranks else 0}"
        own_record = checkpoint.records.get(record) if readable else None
        self.client_state = own_record() if own_record else {}

    def _weight(self, slot: Slot) -> Stored:
        return as_split(self.checkpoint.weight(self._slots[slot]), slot.split)

    def _moments_of(self, slot: Slot) -> dict[str, Stored]:
        moments = self._moments.get(self._slots.get(slot, ""), {})
        assert self._state.stepper is not None
        split = self._state.stepper.updater_of[slot].split_of(slot)
        return {key: as_split(stored, split) for key, stored in moments.items()}

    def _usable_local_state(self, saved: dict[str, Stored]) -> dict[str, Stored]:
        checkpoint, model = self.checkpoint, self._model
        if self.merges_groups or checkpoint.local_signature != local_signature(model):
            any_saved = checkpoint.indexes or any(
                "/engine/" in k for k in checkpoint.section("local/")
            )
            if self.run.optimizer and (any_saved or local_state(model.buckets)):
                log.info(
                    f"{checkpoint.folder} was saved with other ranks or settings, so LoCo's errors "
                    "restart from zero and quantized copies are made afresh from the weights."
                )
                if _keeps_fp32_weights(self._state):
                    log.info(
                        "If that run kept no weights in fp32, set "
                        "data_types.keep_in_fp32_modules to [] to resume it with both."
                    )
            return {}
        intact = intact_buckets(model, self._slots)
        wanted = [bucket for bucket in intact if self.run.optimizer or not bucket.trainable]
        live = local_state(wanted)
        if live.keys() - local_state(wanted, errors=False).keys() - saved.keys():
            log.info(
                f"{checkpoint.folder} was saved without LoCo's errors: they restart from zero."
            )
        usable = {key: saved[key] for key in live.keys() & saved}
        for key, stored in usable.items():
            if (stored.dtype, stored.shape) != (live[key].dtype, live[key].shape):
                raise CheckpointError(f"{stored.name} in {checkpoint.folder} has the wrong shape.")
        return usable

    def compare(self, strict: bool, custom: bool) -> None:
        checkpoint, inventory = self.checkpoint, self._inventory
        shapes = {name: slot.shape for slot, name in inventory.sharded.items()}
        shapes |= {n: t.shape for n, t in inventory.unsharded.items() if "_extra_state" not in n}
        stored = {name: checkpoint.weight(theirs) for name, theirs in self._found.items()}
        resized = [
            f"{name} is {list(shapes[name])} here and {list(saved.shape)} there"
            for name, saved in (stored | self._buffers).items()
            if saved.shape != shapes.get(name, saved.shape) and packed_state.SETTINGS not in name
        ]
        packed_state.check_storage(self._model.module, stored)
        if resized and (self.run.optimizer or not custom):
            raise CheckpointError(f"{checkpoint.folder} is of another model: {_some(resized)}.")
        ours = [*inventory.kinds, *inventory.extra_state]
        missing = [n for n in ours if n not in self._found and n not in self._extra_state]
        taken = {*self._found.values(), *inventory.extra_state}
        unexpected = [n for n in [*checkpoint.kinds, *self._extra_state] if n not in taken]
        if checkpoint.frozen_excluded and not strict:
            missing = [name for name in missing if inventory.kinds.get(name) != "frozen"]
        if custom or not (missing or unexpected):
            return
        message = f"{checkpoint.folder} does not match the model."
        message += f" It lacks {_some(missing)}." * bool(missing)
        message += f" The model has no place for {_some(unexpected)}." * bool(unexpected)
        if not strict:
            log.warn(message)
            return
        message += " It was saved without frozen parameters." * checkpoint.frozen_excluded
        raise CheckpointError(f"{message} To load the rest, pass load_module_strict=False.")

    def verify(self, all_weights: bool) -> None:
        """Checks every byte that this rank is going to read."""
        for stored in self.checkpoint.section("weights/").values() if all_weights else ():
            stored.verify(0, stored.numel)
        for bucket in self._model.buckets:
            for piece in bucket.pieces:
                if piece.slot in self._slots:
                    self._weight(piece.slot).verify(piece.start, piece.length)
        for stored in [*self._buffers.values(), *self._local.values()]:
            stored.verify(0, stored.numel)
        if self.run.optimizer and not self._group and (stepper := self._state.stepper):
            names = {p: self._slots[p.slot] for p in stepper.pieces if p.slot in self._slots}
            for piece, name in names.items():
                moments = self._moments_of(piece.slot)
                keys = stepper.updater_of[piece.slot].state_keys
                if keys and moments and moments.keys() != {*keys}:
                    raise CheckpointError(
                        f"In {self.checkpoint.folder} another optimizer stepped {name}: it holds "
                        f"{sorted(moments)}, not {sorted(keys)}. Pass load_optimizer_states=False."
                    )
                for stored in moments.values():
                    stored.verify(piece.start, piece.length)
            self._unsliced = read_unsliced(self.checkpoint, names, stepper.updater_of)

    def load_weights(self) -> None:
        for bucket in self._model.buckets:
            if self._slots.keys() & {*bucket.slots}:
                with bucket.assigning() as shard:
                    for piece in bucket.pieces:
                        if piece.slot in self._slots:
                            _fill(piece.of_shard(shard), self._weight(piece.slot), piece.start)

    def load_rest(self, buffers: bool) -> None:
        model, stepper = self._model, self._state.stepper
        if buffers:
            unsharded = {name: stored.whole() for name, stored in self._buffers.items()}
            model.module.load_state_dict(unsharded | self._extra_state, strict=False)
            packed_state.load_attached(model.module, unsharded)
        for gradients in model.gradients:
            gradients.reducer.forget_errors()
        live = local_state(model.buckets)
        for key, stored in self._local.items():
            with live[key].open(Access.WRITE) as target:
                _fill(target.view(-1), stored, 0)
        if stepper is None or not self.run.optimizer:
            return
        for piece in stepper.pieces:
            if self._group:
                (moments, rest), start = self._group.optimizer[piece], 0
            else:
                moments = self._moments_of(piece.slot)
                rest, start = self._unsliced.get(piece, {}), piece.start
            # Blanks, which take no memory, make the optimizer set aside the places to be filled.
            zeros = {key: torch.zeros(1, dtype=stored.dtype) for key, stored in moments.items()}
            blanks = {key: zero.expand(piece.length) for key, zero in zeros.items()}
            device = model.homes[piece.slot.param].bucket.master.device
            stepper.updater_of[piece.slot].write_state(piece, on_device(rest, device) | blanks)
            for key, stored in moments.items():
                write = functools.partial(stepper.updater_of[piece.slot].write_elements, piece, key)
                _stream(stored, start, piece.length, write)


def _fill(target: Tensor, stored: Stored, start: int) -> None:
    _stream(stored, start, len(target), lambda at, part: target[at : at + len(part)].copy_(part))


def _stream(stored: Stored, start: int, length: int, write: Callable[[int, Tensor], Any]) -> None:
    """Hands over a range of `stored`, with one part in memory at a time, and that part's place."""
    for first in range(0, length, CHUNK):
        heap.limit_growth()
        write(first, stored.read(start + first, min(CHUNK, length - first)))


def _some(items: list[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most} more" * (len(items) > most)
