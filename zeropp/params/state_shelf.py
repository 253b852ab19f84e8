"""An optimizer's state, as this rank's server hands it to a rank that reads alone."""

import operator
import pickle
import weakref
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.comm.collective import Action
from zeropp.comm.pulls import Answer, until
from zeropp.formats import QUANT_GROUP
from zeropp.optim.fused_updater import FusedUpdater
from zeropp.optim.moments import Moment
from zeropp.optim.sharded_updater import ShardedUpdater
from zeropp.optim.stepper import Stepper
from zeropp.optim.updaters import is_elementwise, plain_tensors
from zeropp.plan.layout import Slot
from zeropp.state.recipes import key_of
from zeropp.state.served import to_host
from zeropp.state.sharded import ShardedTensor
from zeropp.state.shards import Layout
from zeropp.state.store import MemoryStore

Outline = Callable[[Stepper, int], dict[str, Any]]  # of this rank's share of one table's state


class _Shelf:
    """The server's side. The stepper leads to the offer, so it is held weakly until that dies."""

    def __init__(self, stepper: Stepper, outline: Outline) -> None:
        self.stepper: Callable[[], Stepper | None] = weakref.ref(stepper)
        self._outline = outline
        # The collector gives their room on the disk back before the stepper can be saved from it.
        self._on_disk = [store for store in stepper.state_stores() if store.disk]

    async def _living_stepper(self) -> Stepper:
        await until(self.stepper)
        stepper = self.stepper()
        assert stepper is not None
        return stepper

    async def outline(self, table: int) -> Answer:
        message = bytearray(pickle.dumps(self._outline(await self._living_stepper(), table)))
        return Answer(None, [torch.frombuffer(message, dtype=torch.uint8)])

    async def piece(self, name: str, label: str, index: int | None) -> Answer:
        """Serve element-wise state, or else the `index`th tensor inside the entry `label`."""
        stepper = await self._living_stepper()
        piece = next(piece for piece in stepper.pieces if piece.slot.name == name)
        updater = stepper.updater_of[piece.slot]
        if isinstance(updater, FusedUpdater):
            if (moment := updater.moments_of(piece.slot).get(label)) is None:
                return Answer(None)
            stop = piece.offset + piece.length
            first, last = piece.offset // QUANT_GROUP, -(-stop // QUANT_GROUP)
            stored = [moment.values.peek(first * QUANT_GROUP, last * QUANT_GROUP)]
            stored += [moment.scales.peek(first, last)] if moment.scales else []
            return Answer([piece.offset % QUANT_GROUP, piece.length, moment.squares], stored)
        if isinstance(updater, ShardedUpdater):  # whose `read_state` may be collective
            value = _live_entry(stepper, piece.slot, label)
            layout = stepper.editor.layout_of(label, piece.slot)
            if isinstance(value, ShardedTensor):
                value = value.cell.values.read() if value.lies_as(layout) else None
            elif isinstance(value, Tensor) and value.numel() == piece.slot.numel:
                value = layout.cut(value)
        else:
            value = updater.read_state(piece).get(label)
        if index is not None:
            value = [tensor for tensor in plain_tensors(value) if tensor.dim()][index]
        elif not (is_elementwise(value) and value.shape == (piece.length,)):
            return Answer(None)
        return Answer(None, [to_host(value)])

    def name_state(self) -> None:
        """Key each sharded tensor of an optimizer's own by its place in the optimizer's state."""
        stepper = self.stepper()
        for number, table in enumerate(stepper.tables if stepper else ()):
            for param, entry in list(table.live.items()):
                home = stepper.editor.homes.get(param)  # type: ignore[union-attr]
                owner = home[0].name if home else param if isinstance(param, str) else None
                for key, value in list(entry.items()) if home else [(None, entry)]:
                    for at, leaf in enumerate(torch_private.tree_flatten(value)[0]):
                        if isinstance(leaf, ShardedTensor):
                            leaf.cell.take_place(key_of(number, owner, str(key), at))


def _live_entry(stepper: Stepper, slot: Slot, label: str) -> Any:
    tables = (each for each in stepper.tables if each.owns(label) and slot.param in each.params)
    return next((each.live.get(slot.param, {}).get(each.key_of(label)) for each in tables), None)


class StateOffer:
    """The reader's side, which the script's optimizer keeps alive."""

    def __init__(self, stepper: Stepper, outline: Outline) -> None:
        self._stepper, self._shards = stepper, stepper.shards
        self._offer, self._shelf = self._shards.mesh.offer("state"), _Shelf(stepper, outline)
        self._outlines = self._offer.add(self._shelf.outline)
        self._pieces = self._offer.add(self._shards.served.as_of_edit(self._shelf.piece))
        self._shards.served.name_state = weakref.WeakMethod(self._shelf.name_state)

    def __del__(self) -> None:
        """Save the stepper from the collector, if a peer may yet read: Note [Dropped too early]."""
        pulls, stepper = self._shards.mesh.world.pulls, self._stepper
        if pulls and pulls.is_served(self._offer):
            self._shelf.stepper = lambda: stepper

    def pull_outline(self, table: int) -> dict[str, Any]:
        """Return the union of all shards' outlines of the stepper's `table`th table."""
        mesh = self._shards.mesh
        requests = [(shard, [table]) for shard in range(mesh.shards)]
        answers = mesh.pull(Action.READ_STATE(), self._offer, self._outlines, requests)
        outlines = (pickle.loads(answer.tensors[0].numpy().data) for answer in answers)
        return reduce(operator.or_, outlines)

    def pull(self, layout: Layout, slot: Slot, label: Any, index: int | None) -> Tensor | None:
        """Return all the elements of one tensor of state, or None if there is no such tensor."""

        def decode(facts: Any, tensors: list[Tensor]) -> Tensor:
            if facts is None:
                return tensors[0]
            start, length, squares = facts
            scales = MemoryStore(tensors[1]) if tensors[1:] else None
            return Moment(MemoryStore(tensors[0]), scales, squares).read(start, length)

        arguments = slot.name, str(label), index
        return layout.pull_as_edited(self._offer, self._pieces, lambda _: arguments, decode)
