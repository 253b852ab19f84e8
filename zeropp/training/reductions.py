"""Deciding when each bucket's gradients are reduced.

Note [Reduction order]
All ranks must reduce buckets in one order, though their gradients arrive in different orders or
not at all. Below stage 3 the order is a fixed list, and only the timing is a rank's own; at
stage 3 the schedule calls `reduce` at points that all ranks pass. Either may come too early for
a gradient. It then waits for the last round of the backward, which the ranks agree on together.
So a wrong guess costs time, never correctness.

One backward may run through the models of several engines, which share a queue. As the timing is a
rank's own, an engine sends the rest of its list before another starts on its collectives. At stage
3 it makes the moves that its routine has up to there.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from zeropp.comm.collective import Action, Collective
from zeropp.comm.job_queue import Ticket
from zeropp.plan.layout import Slot
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients, Sums, flag_bits, flagged, reduce, unite
from zeropp.training.accumulation import Accumulation
from zeropp.training.batcher import Batcher
from zeropp.training.model import ShardedModel

_MOST_IN_FLIGHT = 2  # bounds the whole gradients that are alive at once
_PATIENCE = 2  # how many of the latest buckets are assumed to be still receiving gradients


class _Order:
    """The list that all ranks follow below stage 3, and how far this backward is along it.

    It starts as the reverse of the order of definition. After the first backward it becomes the
    order in which that finished the buckets on rank 0.
    """

    def __init__(self, model: ShardedModel) -> None:
        self._list = model.gradients[::-1]
        self.sent = 0
        # The buckets in the order of their last gradients, or None once the order is learnt.
        self.arrivals: dict[Gradients, None] | None = {}
        # An outer unit, such as the root with the model's head, may be complete long before the
        # units that come ahead of it in this first list. So its turn comes only at the end.
        self._outer = outer = {
            b.gradients for unit in model.units if unit.is_outer for b in unit.buckets
        }
        self._places = {each: place for place, each in enumerate(self._list) if each not in outer}

    def note_arrival(self, gradients: Gradients) -> None:
        if self.arrivals is not None:
            self.arrivals.pop(gradients, None)
            self.arrivals[gradients] = None

    def take_due(self, receiving: Gradients) -> Iterable[Gradients]:
        """Return the buckets to reduce, now that a gradient has arrived for `receiving`."""
        place = self._places.get(receiving, -1)
        # A bucket with an idle parameter, such as an expert that got no token, never fills. We
        # take it for done once backward is at work well beyond it.
        patient_end = 0 if receiving in self._outer else place + 1 - _PATIENCE
        end = place + 1 if receiving.all_arrived else patient_end
        return self._take(end) if end > self.sent else ()

    def take_before(self, receiving: Iterable[Gradients]) -> Iterable[Gradients]:
        return self._take(min((self._places.get(each, 0) for each in receiving), default=0))

    def take_rest(self) -> Iterable[Gradients]:
        return self._take(len(self._list))

    def _take(self, end: int) -> Iterable[Gradients]:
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
        self._mesh, self._policy, self._accumulation = model.step_mesh, model.policy, accumulation
        self._all = model.gradients  # ranks name them to each other by their index in this
        self._slots = [slot for gradients in self._all for slot in gradients.slots]
        self._order = _Order(model)
        self._batcher: Batcher[Gradients] = Batcher(model)
        self._scale, self._resident = 1.0, model.policy.resident
        self._in_flight: deque[Ticket] = deque()
        self._give_way: Callable[[], None] | None = None  # see `take_turn`
        self.left_partial = False  # whether the last backward stopped short of the totals

    def begin(self, scale: float) -> None:
        """A backward starts, whose gradients are to be multiplied by `scale`."""
        self._scale, self._order.sent = scale, 0
        for gradients in self._all:
            gradients.fresh, gradients.agreed = set(), False

    def receive(self, gradients: Gradients, slot: Slot, grad: Tensor) -> None:
        gradients.add(slot, grad)
        if self._resident:
            self._order.note_arrival(gradients)
            self.take_turn(self._catch_up)
            if self._mesh.grid.sequence_size == 1 and (due := self._order.take_due(gradients)):
                self._submit(self._batcher.full(due), self._accumulation.at_boundary)

    def reach(self, buckets: Iterable[Bucket]) -> None:
        """Reduce what backward has passed on its way to `buckets`, in place of `receive`.

        See Note [Exchanges among reductions].
        """
        self.take_turn()
        if self._resident:
            due = self._order.take_before(each.gradients for each in buckets if each.gradients)
            self._submit(self._batcher.full(due), self._accumulation.at_boundary)

    def take_turn(self, give_way: Callable[[], None] | None = None) -> None:
        """Have any other engine catch up with its peers: see Note [Reduction order].

        Call it before each collective of a forward or backward. Another engine will in turn call
        `give_way`, if it comes before `end_turn`.
        """
        world = self._mesh.world
        if world.flush_reductions is not None and world.flush_reductions is not self._give_way:
            catch_up, world.flush_reductions = world.flush_reductions, None
            catch_up()
        if give_way is not None:
            world.flush_reductions = self._give_way = give_way

    def end_turn(self) -> None:
        if self._mesh.world.flush_reductions is self._give_way:
            self._mesh.world.flush_reductions = None
        self._give_way = None

    def _catch_up(self) -> None:
        self._submit(self._batcher.all(self._order.take_rest()), self._accumulation.at_boundary)

    def reduce(self, buckets: Iterable[Bucket]) -> None:
        """At stage 3: reduce `buckets`, which backward has finished with on every rank."""
        self.take_turn()
        trained = (bucket.gradients for bucket in buckets if bucket.gradients)
        self._submit(self._batcher.full(trained), self._accumulation.at_boundary)

    def finish(self, boundary: bool) -> None:
        """Reduce whatever is left of this backward, and wait for all of it."""
        self.take_turn()
        self.left_partial = not boundary
        if self._resident:
            self.end_turn()
        rest = self._order.take_rest() if self._resident else ()
        self._submit(self._batcher.all(rest), boundary)
        # Before `writing`, which holds back pulls: a peer may need one to come to these reductions.
        self._wait_until_in_flight(0)
        with self._mesh.writing():
            while self._reduce_late(boundary, goes_on=False):
                pass

    def finish_early(self) -> None:
        """Have the ranks that are in `finish` reduce what has arrived here, and wait for more."""
        boundary = self._accumulation.at_boundary
        self._submit(self._batcher.all(()), boundary)
        self._reduce_late(boundary, goes_on=True)
        for gradients in self._all:
            gradients.agreed = False

    def _reduce_late(self, boundary: bool, goes_on: bool) -> bool:
        """Reduce the gradients that missed their turn. Return whether any rank `goes_on`."""
        self._wait_until_in_flight(0)
        left = {
            index
            for index, gradients in enumerate(self._all)
            if gradients.arrived or (boundary and Sums.PARTIAL in gradients.state)
        }
        # Experts' gradients that must first be split are named by the complement of their index.
        left |= {~index for index, each in enumerate(self._all) if each.unsplit is not None}
        for gradients in self._all:
            gradients.active |= gradients.fresh
        policy = self._policy
        depths = policy.sharding.partial_depth, policy.expert_depth, policy.tensor_depth
        if boundary or any(depths):  # else nothing is sent
            what = Action.FINISH_LAST_BACKWARD() if boundary else Action.FINISH_BACKWARD()
            left, goes_on = self._agree(what, left, goes_on)
            self._learn_order()  # here, since the ranks are exchanging messages anyway
        for index in sorted(~each for each in left if each < 0):
            self._all[index].split()
        late = (self._all[index] for index in sorted({max(i, ~i) for i in left}, reverse=True))
        self._submit(self._batcher.all(late), boundary)
        self._wait_until_in_flight(0)
        return goes_on

    def _agree(self, what: Collective, left: set[int], goes_on: bool) -> tuple[set[int], bool]:
        """Return the buckets that any rank has `left` to reduce, and if any `goes_on`. Collective.

        Ranks also learn which parameters got a gradient on any of them.
        """
        unused = any(len(each.fresh) < len(each.slots) for each in self._all)
        if self._mesh.any(what, bool(left) or unused or goes_on):
            kinds = (each.fresh for each in self._all), (each.active for each in self._all)
            slots = (flag_bits(self._slots, set().union(*sets)) for sets in kinds)
            own: Any = left, goes_on, *slots
            left, goes_on, *united = self._mesh.all_reduce_object(what, own, unite)
            fresh, active = (flagged(self._slots, bits) for bits in united)
            for each in self._all:
                each.fresh, each.active = fresh & set(each.slots), active & set(each.slots)
        for each in self._all:
            each.agreed = True
        return left, goes_on

    def clear(self) -> None:
        for gradients in self._all:
            gradients.clear()
        self._batcher.take_held()
        self.left_partial = False
        self.end_turn()  # a backward may have been interrupted

    def _submit(self, batches: Iterable[list[Gradients]], boundary: bool) -> None:
        for batch in batches:
            self._in_flight.append(reduce(batch, self._scale, boundary))
            self._wait_until_in_flight(_MOST_IN_FLIGHT)

    def _wait_until_in_flight(self, most: int) -> None:
        while len(self._in_flight) > most:
            self._mesh.wait(self._in_flight.popleft())

    def _learn_order(self) -> None:
        if self._order.arrivals is None:
            return
        indices = {gradients: index for index, gradients in enumerate(self._all)}
        observed = [indices[gradients] for gradients in self._order.observed()]
        proposal = observed if self._mesh.rank == 0 else []
        agreed = self._mesh.all_gather_object(Action.ORDER_REDUCTIONS(), proposal)[0]
        self._order.follow([self._all[index] for index in agreed])
