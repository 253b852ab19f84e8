"""A parameter's whole gradient, for a rank that reads it alone: see Note [Pulls].

Before a step's last micro-batch, some of the sum may not have left the rank or its node. The other
ranks are free to go on adding to theirs, so no rank alone can find the mean over all of them. It
takes the mean over the ranks that have pooled theirs, as DDP shows the rank's own under `no_sync`.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from zeropp.comm.gradient_codecs import headroom
from zeropp.comm.pulls import Answer
from zeropp.state.gradients import Gradients, Sums
from zeropp.state.shards import Layout
from zeropp.training.model import ShardedModel


class _Shelf:
    """The server's side. `Gradients` lead to the offer, so they are held weakly."""

    def __init__(self, all_gradients: list[Gradients]) -> None:
        self._totals = [gradients.total for gradients in all_gradients]
        self._gradients: list[Callable[[], Gradients | None]] = list(
            map(weakref.ref, all_gradients)
        )

    async def total(self, bucket: int, start: int, stop: int) -> Answer:
        return Answer(None, [self._totals[bucket].peek(start, stop)])

    async def partial(self, bucket: int, start: int, stop: int) -> Answer:
        store = getattr(self._gradients[bucket](), "partial", None)
        return Answer(None, [] if store is None else [store.peek(start, stop)])


class GradientOffer:
    def __init__(self, model: ShardedModel) -> None:
        self._mesh = model.step_mesh
        self._numbers = {gradients: number for number, gradients in enumerate(model.gradients)}
        self._offer, shelf = self._mesh.offer("gradients"), _Shelf(model.gradients)
        self._totals = self._offer.add(model.shards.served.as_of_edit(shelf.total))
        self._partials = self._offer.add(shelf.partial)

    def pull(self, gradients: Gradients, layout: Layout, is_settled: bool) -> Tensor:
        """Return the flat gradient, as `Gradients.read` gives a piece of it."""
        number, factor = self._numbers[gradients], gradients.factor

        def place(elements: range) -> tuple[int, int, int]:
            return number, elements.start, elements.stop

        def unscaled(_: object, found: list[Tensor]) -> Tensor:
            return found[0] if factor == 1 else found[0].float() * factor

        if is_settled or Sums.TOTAL in gradients.state:
            whole = layout.pull_as_edited(self._offer, self._totals, place, unscaled)
            assert whole is not None
        else:
            whole = torch.zeros(layout.numel, device=self._mesh.world.device)
        if is_settled or Sums.PARTIAL not in gradients.state:
            return whole
        pooling = gradients.partial_mesh
        partial = layout.pull(self._offer, self._partials, place, mesh=pooling)
        assert partial is not None
        scale = gradients.sharding.scale_after_sum * self._mesh.shards / pooling.shards
        return whole + partial.float() * (factor * scale * headroom(partial.dtype, pooling.shards))
