"""Deciding when each bucket's gradients are reduced.

Note [Reduction order]
All ranks must reduce buckets in one order, though their gradients arrive in different orders or
not at all. Below stage 3 the order is a fixed list, and only the timing is a rank's own; at
stage 3 the schedule calls `reduce` at points that all ranks pass. Either may come too early for
a gradient. It then waits for the last round of the backward, which the ranks agree on together.
So a wrong guess costs time, never correctness.
"""

from collections import deque
from collections.abc import Iterable

from torch import Tensor

from zeropp.comm.lane import Ticket
from zeropp.plan.layout import Slot
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients, Sums
from zeropp.training.accumulation import Accumulation
from zeropp.training.model import ShardedModel

_MOST_IN_FLIGHT = 2  # bounds the whole gradients that are alive at once


class _Order:
    """The list that all ranks follow below stage 3, and how far this backward is along it.

    It starts as the reverse of the order of definition. After the first backward it becomes the
    order in which that finished the buckets on rank 0.
    """

    def __init__(self, model: ShardedModel) -> None:
        self._list = model.gradients[::-1]
        self.sent = 0
        self.arrivals: dict[Gradients, None] | None = {}  # latest last; None once it is learnt
        # An outer unit, such as the root with the model's head, may be complete long before the
        # units that come ahead of it in this first list. So its turn comes only at the end.
        outer = {b.gradients for unit in model.units if unit.is_outer for b in unit.buckets}
        self._places = {each: place for place, each in enumerate(self._list) if each not in outer}

    def note_arrival(self, gradients: Gradients) -> None:
        if self.arrivals is not None:
            self.arrivals.pop(gradients, None)
            self.arrivals[gradients] = None

    def take_through(self, last: Gradients | None) -> Iterable[Gradients]:
        """Those not yet sent, as far as `last` or else to the end."""
        end = len(self._list) if last is None else self._places.get(last, -1) + 1
        while self.sent < end:
            self.sent += 1
            yield self._list[self.sent - 1]

    def observed(self) -> list[Gradients]:
        arrivals = self.arrivals or {}
        return [*arrivals, *(each for each in self._list if each not in arrivals)]

    def follow(self, order: list[Gradients]) -> None:
        self._list, self.arrivals = order, None
        self._places = {each: place for place, each in enumerate(order)}


class Reductions:
    def __init__(self, model: ShardedModel, accumulation: Accumulation) -> None:
        self._mesh, self._policy, self._accumulation = model.mesh, model.policy, accumulation
        self._all = model.gradients  # ranks name them to each other by their index in this
        self._order = _Order(model)
        self._scale = 1.0
        self._in_flight: deque[Ticket] = deque()
        self.left_partial = False  # whether the last backward stopped short of the totals

    def begin(self, scale: float) -> None:
        """A backward starts, whose gradients are to be multiplied by `scale`."""
        self._scale, self._order.sent = scale, 0

    def receive(self, gradients: Gradients, slot: Slot, grad: Tensor) -> None:
        gradients.add(slot, grad)
        self._order.note_arrival(gradients)
        if self._policy.resident and gradients.all_arrived:
            self._submit(self._order.take_through(gradients), self._accumulation.at_boundary)

    def reduce(self, buckets: Iterable[Bucket]) -> None:
        """At stage 3: backward has left these buckets behind, on every rank."""
        trained = (bucket.gradients for bucket in buckets if bucket.gradients)
        self._submit(trained, self._accumulation.at_boundary)

    def finish(self, boundary: bool) -> None:
        """Reduce whatever is left of this backward, and wait for all of it."""
        self.left_partial = not boundary
        if self._policy.resident:
            self._submit(self._order.take_through(None), boundary)
        self._wait_until_in_flight(0)
        left = {
            index
            for index, gradients in enumerate(self._all)
            if gradients.arrived or (boundary and Sums.PARTIAL in gradients.state)
        }
        if boundary or self._policy.partial_depth:  # otherwise nothing leaves this rank
            what = "finish the step's last backward" if boundary else "finish a backward"
            if self._mesh.any(what, bool(left)):
                left = self._mesh.all_reduce_object(what, left, set.union)
            self._learn_order()
        self._submit((self._all[index] for index in sorted(left, reverse=True)), boundary)
        self._wait_until_in_flight(0)
        for gradients in self._all:
            gradients.show()

    def clear(self) -> None:
        for gradients in self._all:
            gradients.clear()
        self.left_partial = False

    def _submit(self, due: Iterable[Gradients], boundary: bool) -> None:
        for gradients in due:
            self._in_flight.append(gradients.reduce(self._scale, boundary))
            self._wait_until_in_flight(_MOST_IN_FLIGHT)

    def _wait_until_in_flight(self, most: int) -> None:
        while len(self._in_flight) > most:
            self._mesh.wait(self._in_flight.popleft())

    def _learn_order(self) -> None:
        if self._order.arrivals is None:
            return
        indices = {gradients: index for index, gradients in enumerate(self._all)}
        observed = [indices[gradients] for gradients in self._order.observed()]
        proposal = observed if self._mesh.world.rank == 0 else []
        agreed = self._mesh.all_gather_object("order the reductions", proposal)[0]
        self._order.follow([self._all[index] for index in agreed])
