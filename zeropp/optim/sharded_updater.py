"""Running an optimizer that we know nothing about, on sharded tensors.

For the length of its step each parameter is a sharded tensor of its true shape, over this rank's
piece of the master. So is its gradient, and any state that the optimizer makes from either. Every
rank runs the same code, and Note [Sharded tensors] gives it the results of one process. At stage 0
nothing is sharded, and they are all plain tensors.
"""

import contextlib
import functools
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeropp import log, torch_private
from zeropp.errors import CheckpointError, UsageError
from zeropp.optim import nesting
from zeropp.optim.client_updater import COUNTER, SHARED, ClientUpdater, adopt, swapped
from zeropp.optim.nesting import StateTable
from zeropp.optim.updaters import (
    ALREADY_FLAT,
    State,
    as_whole,
    elementwise_key,
    from_whole,
    is_elementwise,
    map_tensors,
)
from zeropp.plan.layout import Piece, Slot
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.sharded import ShardedTensor, from_piece, own_piece, unsharded
from zeropp.state.shards import Cell, InMemory, Layout, ShardGroup
from zeropp.state.store import MovableStore, Store

# A sharded tensor inside a container is saved under a key of its own. A placeholder string, with
# that key and the shape, takes its place in the container.
_PLACEHOLDER = re.compile(r"sharded tensor (.*#\d+) of shape \[(.*)\]")
_INNER_KEY = re.compile(r".*#\d+")


class ShardedUpdater(ClientUpdater):
    def __init__(
        self,
        nest: list[Optimizer],
        tables: list[StateTable],
        buckets: list[Bucket],
        shards: ShardGroup,
        threads: int | None,
    ) -> None:
        self._buckets, self._shards, self.replicates = buckets, shards, bool(shards.mesh.links)
        self._homes = {slot: bucket for bucket in buckets for slot in bucket.slots if slot.numel}
        self._layouts = {s: shards.layout("tensor", s, b.numel) for s, b in self._homes.items()}
        self._pieces = {slot: bucket.piece_of(slot) for slot, bucket in self._homes.items()}
        masters = {
            piece: piece.of_shard(self._homes[slot].master.resident())
            for slot, piece in self._pieces.items()
        }
        if not shards.mesh.links:
            masters = {piece: master.view(piece.slot.shape) for piece, master in masters.items()}
        super().__init__(nest, tables, buckets, masters, threads)
        # Parameters with no elements get stand-ins too. If one stayed released during the step, a
        # use of it would summon its whole bucket, with the weights from before the step.
        self._empty = {
            slot: torch.empty(slot.shape, device=bucket.master.resident().device)
            for bucket in buckets
            for slot in bucket.slots
            if not slot.numel
        }
        self._gradient_cells: list[weakref.ref[Cell]] = []
        self._has_gathered = False
        # Vectors that `_import` made, by saved key, which a load may yet fill through `_vector`.
        self._blanks: dict[tuple[Slot, Optimizer, str], Tensor] = {}

    def _shaped(self, slot: Slot, piece: Tensor) -> Tensor:
        layout = self._layouts[slot]
        if not layout.is_sharded:
            return piece.view(slot.shape)
        cell = Cell(layout, InMemory(piece), piece.dtype, piece.device, in_engine=True)
        return ShardedTensor.of(cell, slot.shape)

    def _gradient(self, slot: Slot, flat: Tensor) -> Tensor:
        grad = self._shaped(slot, flat)
        if isinstance(grad, ShardedTensor):
            self._gradient_cells.append(weakref.ref(grad.cell))
        return grad

    def _seen_as(self, slot: Slot) -> Tensor:
        return slot.param

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        with swapped(self._stand_ins | self._empty), contextlib.ExitStack() as undo:
            for table in self._tables:
                undo.enter_context(table.going_live())
            self._shards.stepping = True
            try:
                yield
            except RuntimeError as error:
                if "Cannot access data pointer" not in str(error):
                    raise
                raise UsageError(
                    f"{type(self._nest[0]).__name__} gave a sharded tensor to a native kernel. Set "
                    'zeropp.optimizer_steps to "slices" if it updates each element alone, or to '
                    '"whole_tensors" if it updates each tensor alone.'
                ) from error
            finally:
                self._shards.reshard()
                self._shards.stepping = False

    # The step

    def update(
        self, sums: dict[Bucket, Gradients], active: set[Slot], grad_scale: float
    ) -> Iterator[Bucket]:
        grads, scale = self._own_gradients(sums, active, grad_scale)
        gathered, self._blanks = self._shards.bytes_gathered, {}
        try:
            self._step(grads, scale)
        finally:
            self._keep_gradients_in_state(sums)
        self._shard_plain_state()
        if (gathered := self._shards.bytes_gathered - gathered) and not self._has_gathered:
            self._has_gathered = True
            log.warn(
                f"{type(self._nest[0]).__name__} needs whole tensors, so every rank gathers "
                f"{gathered:,} bytes in a step. If it updates each tensor without looking at the "
                'others, "zeropp": {"optimizer_steps": "whole_tensors"} gives each to one rank.'
            )
        # An optimizer may also move a tensor that got no gradient, as Lookahead does.
        yield from map(self._finish, self._buckets)

    def _keep_gradients_in_state(self, sums: dict[Bucket, Gradients]) -> None:
        """Copy any `param.grad` that the optimizer kept, as the next sums would overwrite it."""
        cells, self._gradient_cells = self._gradient_cells, []
        for cell in filter(None, (reference() for reference in cells)):
            cell.leave_engine()
        totals = {torch_private.storage_id(each.total.resident()) for each in sums.values()}
        for tensor in () if self._shards.mesh.links else self._state_tensors():
            if torch_private.has_storage(tensor) and torch_private.storage_id(tensor) in totals:
                tensor.data = tensor.clone()

    def _shard_plain_state(self) -> None:
        """Shard state that the optimizer made whole, as with `torch.zeros(param.shape)`.

        A tensor that anything else refers to stays whole, since that alias would go stale.
        """
        for table in self._tables if self._shards.mesh.links else ():
            for slot, layout in self._layouts.items():
                own = table.live.get(slot.param, {})
                for key in [
                    k for k in own if type(own[k]) is Tensor and own[k].shape == slot.shape
                ]:
                    alone = sys.getrefcount(own[key]) == 2 and torch_private.holders(own[key]) == 1
                    if alone and slot.numel > 1:
                        piece = own_piece(own[key].detach(), layout).clone()
                        own[key] = from_piece(piece, layout, slot.shape, piece.dtype, piece.device)

    def run_on_masters(self, call: Callable[[], Any]) -> Any:
        """Call an optimizer's method that rewrites the weights, then publish them. Collective."""
        with contextlib.ExitStack() as stack:
            for bucket in self._buckets:
                stack.enter_context(bucket.assigning())
            with self._running():
                return call()

    # The state

    def stores(self) -> list[Store]:
        held = (
            tensor.cell.values.read() if isinstance(tensor, ShardedTensor) else tensor
            for tensor in self._state_tensors()
        )
        return [MovableStore(tensor) for tensor in dict.fromkeys(held) if tensor.dim()]

    def check_saveable(self) -> None:
        for optimizer in self._nest:
            for where, tensors in nesting.held_tensors(optimizer).items():
                if any(isinstance(tensor, ShardedTensor) for tensor in tensors):
                    raise CheckpointError(
                        f"{where} holds state outside the optimizer's `state`, which a checkpoint "
                        "would lose. Keep it in state[param], or save optimizer.state_dict()."
                    )

    def cut_state(self, slot: Slot, layout: Layout, state: State) -> State:
        if not slot.numel:
            return {}
        cut: State = {}
        for key, value in state.items():
            cut |= self._export(self._pieces[slot], key, value)
        return {
            key: value.float() if is_elementwise(value) and value.is_floating_point() else value
            for key, value in cut.items()
        }

    def _export(self, piece: Piece, key: Any, value: Any) -> State:
        """Convert one entry of the optimizer's own state to entries of a `State`.

        Collective only if a tensor is sharded unlike its parameter, as a transposed one is.
        """
        layout = self._layouts[piece.slot]
        in_place = not isinstance(value, ShardedTensor) or value.lies_as(layout)
        if in_place and (name := elementwise_key(piece.slot, key, value)) is not None:
            return {name: own_piece(value.detach(), layout)}
        inner: State = {}

        def set_apart(tensor: ShardedTensor) -> Any:
            if not tensor.lies_as(layout):
                return tensor.full_tensor()
            inner[name := f"{key}#{len(inner)}"] = tensor.cell.values.read()
            return f"sharded tensor {name} of shape {list(tensor.shape)}"

        rest = torch_private.tree_map_only(ShardedTensor, set_apart, value)
        rest = map_tensors(unsharded, rest)
        return inner | {key: as_whole(rest) if layout.is_sharded else rest}

    def _vector(self, piece: Piece, label: str) -> Tensor:
        """Return one element-wise entry of `read_state`, which as a whole may be collective."""
        table = next(
            each for each in self._tables if each.owns(label) and piece.slot.param in each.params
        )
        name = table.key_of(label)
        if name.startswith((COUNTER, SHARED)):  # saved as if it were the parameter's own
            shared: Tensor = from_whole(self.read_state(piece)[label])
            return shared
        if (piece.slot, table.owner, name) in self._blanks:
            return self._blanks[piece.slot, table.owner, name]
        key = (
            name.rpartition("#")[0]
            if _INNER_KEY.fullmatch(name)
            else name.removesuffix(ALREADY_FLAT)
        )
        vector: Tensor = self._export(piece, key, table.live[piece.slot.param][key])[name]
        return vector

    def read_elements(self, piece: Piece, key: str, start: int, length: int) -> Tensor:
        return self._vector(piece, key)[start : start + length]

    def write_elements(self, piece: Piece, key: str, start: int, values: Tensor) -> None:
        self._vector(piece, key)[start : start + len(values)].copy_(values)

    def _import(self, piece: Piece, state: State, owner: Optimizer) -> State:
        slot, device = piece.slot, self._masters[piece.slot].device

        def sharded(key: Any, shape: Any) -> Tensor:
            vector = adopt("", state[key], device, owner)
            if _INNER_KEY.fullmatch(str(key)) and not self.replicates:
                # It becomes a plain tensor, which `_export` would not find under this key.
                self._blanks[slot, owner, key] = vector
            return from_piece(vector, self._layouts[slot], shape, vector.dtype, device)

        def restore(key: Any, leaf: Any) -> Any:
            if isinstance(leaf, str) and (found := _PLACEHOLDER.fullmatch(leaf)):
                return sharded(found[1], [int(size) for size in re.findall(r"\d+", found[2])])
            return adopt(key, leaf, device, owner)

        own = {}
        for key, value in state.items():
            if not (is_elementwise(value) and value.shape == (piece.length,)):
                own[key] = torch_private.tree_map(
                    functools.partial(restore, key), from_whole(value)
                )
            elif str(key).endswith(ALREADY_FLAT):
                own[key.removesuffix(ALREADY_FLAT)] = sharded(key, [slot.numel])
            elif not _INNER_KEY.fullmatch(str(key)):
                own[key] = sharded(key, slot.shape)
        return own
