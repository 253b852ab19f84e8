"""What a script finds in `param.grad`, and what it does there.

Note [The grad attribute]
Between backwards, each parameter that has a gradient has a sharded tensor in its `.grad`, which
reads and writes the engine's sums. That is torch's own attribute, so an assignment to it tells us
nothing. Instead `take_edits` compares it with what we put there, before the sums are next used.
During a backward it is None, since the sums are on their way between ranks.

The tensors are made once and shown in every step, so a script that never looks pays for no more
than a few passes over the parameters. One that the script still holds when its gradient is cleared
keeps a copy of the values, as it would in PyTorch, and a new one takes its place.
"""

import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from itertools import chain, compress, count, repeat
from typing import Any

import torch
from torch import Tensor, nn

from zeropp import torch_private
from zeropp.comm.collective import Action
from zeropp.errors import UsageError
from zeropp.optim.stepper import ScriptEdits
from zeropp.plan.layout import Slot
from zeropp.state import parameter
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.sharded import ShardedTensor, own_piece
from zeropp.state.shards import Cell, Layout
from zeropp.training.grad_pulls import GradientOffer
from zeropp.training.model import Home, ShardedModel
from zeropp.training.untrained import unreduced_gradients


class _Sum:
    """Reads and writes one gradient in the engine's sums, as the `Values` of a sharded tensor.

    The garbage collector cannot see a cycle through `.grad`, so this must hold no strong reference
    that leads to the parameter.
    """

    def __init__(self, views: "GradViews", index: int, name: str) -> None:
        self._views, self._index, self._name = weakref.ref(views), index, name

    def _living_views(self) -> "GradViews":
        if (views := self._views()) is None:
            raise UsageError("This gradient has outlived its model. Clone it while that exists.")
        return views

    def read(self) -> Tensor:
        views = self._living_views()
        if views.lost_graph and torch.is_grad_enabled():
            raise UsageError(
                "A sharded gradient does not keep the graph of backward(create_graph=True). For a "
                "penalty use torch.autograd.grad(..., create_graph=True). To read only its values, "
                "do so under torch.no_grad()."
            )
        return views.read(self._index)

    def comes_in_pieces(self) -> bool:
        return self._living_views().settle(may_go_alone=True)

    def stamp(self) -> tuple[int, float]:
        gradients = self._living_views()._gradients(self._index)
        return gradients.version, gradients.factor

    def pull(self, layout: Layout) -> Tensor:
        return self._living_views().pull(self._index, layout)

    def write(self, piece: Tensor) -> None:
        if torch_private.inside_autograd_node():  # it would add one rank's term to its own piece
            raise UsageError(
                f"A backward wrote to the gradient of {self._name} behind the engine's back, as it "
                "does if the model was cast or moved since zeropp.initialize. Call "
                "engine.backward, or initialize again."
            )
        self._living_views().write(self._index, piece)


def _references(views: Collection[ShardedTensor]) -> int:
    """Return the highest reference count of any view, counting references to its cell too.

    It exceeds `GradViews._unheld` if the script holds one of the views.
    """
    to_cells = map(sys.getrefcount, map(operator.attrgetter("cell"), views))
    return max(map(operator.add, map(sys.getrefcount, views), to_cells), default=0)


class GradViews:
    """See Note [The grad attribute]."""

    def __init__(
        self, model: ShardedModel, settle: Callable[[bool], bool], scales_loss: bool
    ) -> None:
        """`settle` is called before each read: see the method of that name."""
        self._offer = GradientOffer(model) if model.gradients else None
        self._is_settled = True  # as of the latest read
        self._model, self._weak_settle = model, weakref.WeakMethod(settle)
        self._homes: list[Home] = []
        self._ranges: dict[Bucket, range] = {}  # each bucket's indices in `_homes`
        for bucket in (bucket for bucket in model.buckets if bucket.gradients):
            self._ranges[bucket] = range(len(self._homes), len(self._homes) + len(bucket.slots))
            self._homes += [model.slot_homes[slot] for slot in bucket.slots]
        self._params = [home.slot.param for home in self._homes]
        self._pieces = [home.bucket.piece_of(home.slot) for home in self._homes]
        self._indices = {home.slot: index for index, home in enumerate(self._homes)}
        self._views: dict[int, ShardedTensor] = {}
        self._unheld = 0  # what `_references` gives for a view that the script does not hold
        self._shown: list[Tensor | None] = [None] * len(self._homes)  # what we put in each `.grad`
        self._hooks: dict[int, dict[int, Any]] = {}  # post-accumulate hooks, held back in backward
        self._unreduced = unreduced_gradients(model, scales_loss)
        self.reached: set[nn.Parameter] = set()  # untrained parameters that got a gradient
        self.lost_graph = False  # whether a gradient came with a graph, which the sums lack
        self._any_shown = False
        self._written, self._checksum = False, 0.0
        self.spent = False  # whether a step has used the gradients that are shown

    def __del__(self) -> None:
        for param, shown in chain(zip(self._params, self._shown), self._unreduced.items()):
            if shown is not None and param.grad is shown:
                parameter.set_grad(param, None)

    # The values

    def settle(self, may_go_alone: bool = False) -> bool:
        """Bring all gradients so far into the totals, unless the other ranks do not come to it."""
        settle = self._weak_settle()
        self._is_settled = settle is None or settle(may_go_alone)
        return self._is_settled

    def pull(self, index: int, layout: Layout) -> Tensor:
        assert self._offer is not None
        return self._offer.pull(self._gradients(index), layout, self._is_settled)

    def pull_of(self, home: Home) -> Tensor | None:
        """A parameter's whole flat gradient, if it has one, for a rank that reads it alone."""
        if (index := self._indices.get(home.slot)) is None:
            return None
        self.settle(may_go_alone=True)
        is_active = home.slot in self._gradients(index).active
        if not (self._shown[index] is not None if self.spent else is_active):
            return None
        return self.pull(index, self._model.shards.layout("gradient", home.slot, home.bucket.numel))

    def read(self, index: int) -> Tensor:
        self.settle()
        return self._gradients(index).read(self._pieces[index])

    def write(self, index: int, piece: Tensor) -> None:
        gradients = self._gradients(index)
        if not self.spent:
            gradients.start_total()
            self._written = True
        gradients.write(self._pieces[index], piece)

    def _gradients(self, index: int) -> Gradients:
        gradients = self._homes[index].bucket.gradients
        assert gradients is not None
        return gradients

    def piece_of(self, home: Home) -> Tensor | None:
        """This rank's piece of a parameter's gradient, if it has one."""
        index = self._indices.get(home.slot)
        if index is None:
            return None
        if self.spent:  # a step has used the gradients, but those shown can still be read
            return None if self._shown[index] is None else self.read(index)
        self.settle()
        return self.read(index) if home.slot in self._gradients(index).active else None

    def set_piece(self, home: Home, piece: Tensor, factor: float) -> None:
        if self.spent:
            self.clear()
        for gradients in self._model.gradients:
            gradients.change_factor(factor)
        index = self._indices[home.slot]
        self.write(index, piece)
        self._gradients(index).active.add(home.slot)
        self._gradients(index).agreed = False  # this rank may be the only one to set it
        self.show()

    # Showing and hiding

    def show(self) -> None:
        """Fill each `.grad` that the script has not touched since it was last hidden."""
        shown, found = self._shown, self._found()
        with torch_private.plain_tensor_behaviour():
            for bucket, indices in self._ranges.items():
                assert bucket.gradients is not None
                active, views = bucket.gradients.active, self._views
                due: list[Tensor | None] = []
                for index, slot in zip(indices, bucket.slots):
                    grad = None
                    if found[index] is shown[index] is None and slot in active:
                        shown[index] = grad = (
                            views[index] if index in views else self._make_view(index)
                        )
                    due.append(grad)
                bucket.set_grads(due)
        for param, unreduced in self._unreduced.items():
            if param in self.reached or param.grad is not None:
                self.reached.add(param)
                parameter.set_grad(param, unreduced)
        self._any_shown = True

    def _make_view(self, index: int) -> ShardedTensor:
        _, bucket, slot = self._homes[index]
        layout = self._model.shards.layout("gradient", slot, bucket.numel)
        device = self._model.mesh.world.device
        cell = Cell(layout, _Sum(self, index, slot.name), bucket.dtype, device, in_engine=True)
        alone = [ShardedTensor.of(cell, slot.shape)]
        del cell
        self._unheld = _references(alone)
        return self._views.setdefault(index, alone[0])

    def _found(self) -> list[Tensor | None]:
        with torch_private.plain_tensor_behaviour():
            return list(map(torch_private.get_grad, self._params))

    def _hide(self) -> None:
        if self._any_shown:
            self._empty_all()

    def _empty_all(self) -> None:
        with torch_private.plain_tensor_behaviour():
            params = chain(self._params, self._unreduced)
            deque(map(torch_private.set_grad, params, repeat(None)), maxlen=0)
        self._shown, self._any_shown = [None] * len(self._params), False

    def _let_go(self, indices: Iterable[int]) -> None:
        """The sums at `indices` are about to change: give each view that the script holds a copy.

        The views must be out of `.grad` already, or they would all count as held.
        """
        for index in filter(self._views.__contains__, indices):
            alone = [self._views.pop(index)]
            if _references(alone) <= self._unheld:
                self._views[index] = alone.pop()
            elif alone[0].cell.in_engine:
                alone[0].cell.leave_engine()

    def clear(self) -> None:
        """Set every `.grad` to None. Call it before the sums are cleared: held views copy them."""
        self._restore_hooks()
        self._empty_all()
        if _references(self._views.values()) > self._unheld:
            self._let_go(list(self._views))
        self.spent = self.lost_graph = False
        self.reached.clear()
        self.take_script_edits()

    def shown_slots(self) -> list[Slot]:
        return [home.slot for home, grad in zip(self._homes, self._found()) if grad is not None]

    def show_zeros(self, slots: list[Slot], factor: float) -> None:
        """Give each of `slots` a gradient of zeros, as `zero_grad(set_to_none=False)` does."""
        with self._model.shards.meeting_to_edit("the gradients"):
            for slot in slots:
                gradients = self._gradients(self._indices[slot])
                gradients.change_factor(factor)
                gradients.start_total()
                gradients.active.add(slot)
        self.show()

    def hidden(self, call: Callable[[], None]) -> None:
        """Run `call` with every `.grad` set to None, so that it leaves these gradients alone."""
        grads = [pair for pair in zip(self._params, self._found()) if pair[1] is not None]
        try:
            with torch_private.plain_tensor_behaviour():
                for param, _ in grads:
                    torch_private.set_grad(param, None)
                call()
        finally:
            for param, grad in grads:
                parameter.set_grad(param, grad)

    # What the script has done

    def take_edits(self, factor: float) -> bool:
        """Apply the script's assignments to `.grad` to the sums. Return whether any was a tensor.

        If so, the sums are rescaled to `factor`: see `Gradients.factor`.
        """
        self._model.shards.reshard()
        found = self._found()
        if all(map(operator.is_, found, self._shown)):
            return False
        changed = [at for at, grad in enumerate(found) if grad is not self._shown[at]]
        assigned = {at: grad for at in changed if (grad := found[at]) is not None}
        del found
        if self.spent:
            self.clear()
            changed = list(assigned)
        for index in changed:
            self._shown[index] = None
            parameter.set_grad(self._params[index], None)
        self._let_go(changed)
        pieces = {index: self._piece_of_assigned(index, grad) for index, grad in assigned.items()}
        if changed:
            with self._model.shards.meeting_to_edit("the gradients"):
                self._drop(changed)
                for gradients in self._model.gradients if pieces else ():
                    gradients.change_factor(factor)
                for index, piece in pieces.items():
                    self.write(index, piece)
                    self._gradients(index).active.add(self._homes[index].slot)
        self.show()
        return bool(pieces)

    def _piece_of_assigned(self, index: int, grad: Tensor) -> Tensor:
        _, bucket, slot = self._homes[index]
        grad = (grad.to_dense() if grad.is_sparse else grad).detach()
        self._model.shards.note_edit(Action.TENSOR_OF("gradient", slot.name))
        # Each rank keeps one piece of a plain tensor, so the step checks that all had the same.
        if not isinstance(grad, ShardedTensor):
            self._checksum += float(torch.linalg.vector_norm(grad, dtype=torch.float64))
        piece = own_piece(grad, self._model.shards.layout("gradient", slot, bucket.numel))
        is_live = isinstance(grad, ShardedTensor) and grad.cell.in_engine
        return piece.clone() if is_live else piece

    def _drop(self, indices: list[int]) -> None:
        by_bucket: dict[Gradients, list[Any]] = {}
        for index in indices:
            by_bucket.setdefault(self._gradients(index), []).append(self._homes[index].slot)
        for gradients, slots in by_bucket.items():
            # Until ranks have agreed, each shows only the gradients that it has made itself.
            for slot in slots if gradients.agreed else ():
                self._model.shards.note_edit(Action.DROP(slot.name))
            gradients.drop(slots)

    def take_script_edits(self) -> ScriptEdits:
        """Return and reset the record of the script's edits, which ranks compare in the step."""
        edits = ScriptEdits(self._written, self._model.shards.edits, self._checksum)
        self._written, self._model.shards.edits, self._checksum = False, 0, 0.0
        return edits

    # Around a backward

    def begin_backward(self, factor: float) -> None:
        self.take_edits(factor)
        if self.spent:
            self.clear()
        self._hide()
        for gradients in self._model.gradients:
            gradients.change_factor(factor)
        # torch would call post-accumulate hooks before the gradient is reduced, when `.grad` is
        # None. So they are taken out until the backward ends.
        with torch_private.plain_tensor_behaviour():
            tables = list(map(torch_private.post_accumulate_hooks, self._params))
        for index, table in enumerate(tables) if any(tables) else ():
            if table:
                self._hooks[index] = dict(table)
                table.clear()

    def collect(self) -> None:
        """Take the gradients that a backward has put straight into `.grad`, as a kernel may."""
        found = self._found()
        for index in compress(count(), map(operator.is_not, found, repeat(None))):
            self._gradients(index).add(self._homes[index].slot, found[index])  # type: ignore[arg-type]
            parameter.set_grad(self._params[index], None)

    def due_hooks(self) -> list[tuple[Callable[..., Any], nn.Parameter]]:
        """After a backward: the post-accumulate hooks to call, in one order on all ranks."""
        hooks = self._restore_hooks()
        return [
            (hook, self._params[index])
            for index in reversed(hooks)
            if self._homes[index].slot in self._gradients(index).fresh
            for hook in hooks[index].values()
        ]

    def _restore_hooks(self) -> dict[int, dict[int, Any]]:
        hooks, self._hooks = self._hooks, {}
        with torch_private.plain_tensor_behaviour():
            for index, table in hooks.items():
                torch_private.post_accumulate_hooks(self._params[index]).update(table)
        return hooks
