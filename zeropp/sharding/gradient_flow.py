"""Catching gradients as autograd makes them, and deciding when each bucket's are reduced.

Note [Reduction order]
All ranks must reduce buckets in one order, though their gradients arrive in different orders or
not at all. Below stage 3 the order is a fixed list, and only the timing is a rank's own; at
stage 3 the schedule calls `reduce` at points that all ranks pass. Either may come too early for
a gradient. It then waits for the last round of the backward, which the ranks settle together.
So a wrong guess costs time, never correctness.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from zeropp.comm.lane import Ticket
from zeropp.comm.world import World
from zeropp.sharding.bucket import Bucket
from zeropp.sharding.gradient_sum import GradientSum
from zeropp.sharding.layout import Slot
from zeropp.sharding.policy import Policy

_MOST_IN_FLIGHT = 2  # bounds the whole gradients that are alive at once


class GradientFlow:
    def __init__(
        self,
        world: World,
        policy: Policy,
        before_backward: Callable[[], None],
        finish_backward: Callable[[], None],
    ) -> None:
        self._world, self._before_backward = world, before_backward
        self._finish_backward = finish_backward
        self._end_unwatched = False  # whether autograd has yet to be asked to report the end
        self._self_timed = not policy.releases
        self._holds_alone = policy.held_depth == 0
        self.sums: dict[Bucket, GradientSum] = {}
        self.boundary = True  # whether the next backward is the last of its step
        self.loss_scale = self.micro_batch_share = 1.0  # for a backward that others start
        self.saw_direct_backward = False
        self.in_backward = False
        self.backwards = 0
        self._scale = 1.0
        self._unfinished = False  # whether some gradients are still held
        self._by_index: list[GradientSum] = []
        self._order: list[GradientSum] = []
        self._places: dict[GradientSum, int] = {}
        self._sent = 0  # how much of the order this backward has reduced
        self._arrivals: dict[GradientSum, None] | None = {}  # noted until the order is learnt
        self._in_flight: deque[Ticket] = deque()
        self.sole_use_count = _sole_use_count()
        self._hooks: list[tuple[Any, Any]] = []

    def track(self, gradients: GradientSum, encloses_others: bool) -> None:
        """Call in the order of definition, while the parameters have their full shapes."""
        self.sums[gradients.bucket] = gradients
        self._order.insert(0, gradients)
        if not encloses_others:  # when the root is complete says nothing about its children
            self._places[gradients] = 0
        for slot in gradients.bucket.slots:
            self._intercept(slot, functools.partial(_catch, weakref.ref(self), len(self.sums) - 1))

    def discard(self, slot: Slot) -> None:
        """Drop the gradients of a released parameter that nothing trains."""
        self._intercept(slot, lambda _index, _grads: (None,))

    def _intercept(self, slot: Slot, hook: Any) -> None:
        # The hook takes the gradient before autograd can fit it to the parameter, which may be
        # empty by then. Holding the node keeps the full shape that it was made with.
        with torch.inference_mode(False), torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(slot.param).node
        handle = node.register_prehook(functools.partial(hook, weakref.ref(slot)))
        self._hooks.append((node, handle))

    def start(self) -> None:
        """Call once every bucket is tracked."""
        self._by_index = list(self.sums.values())
        self._set_order(self._order)

    def stop(self) -> None:
        """Drop the gradients that there are, and all that come."""
        self.clear()
        self.sums, self._by_index, self._places, self._order = {}, [], {}, []
        self.in_backward, self._arrivals = False, None

    def detach(self) -> None:
        for _, handle in self._hooks:
            handle.remove()
        self._hooks.clear()

    def begin_backward(self, scale: float = 1.0) -> None:
        self._before_backward()
        self.backwards += 1
        self._end_unwatched = False
        self.in_backward, self._scale, self._sent = True, scale, 0

    def _join_backward(self) -> None:
        """Gradients are coming from `loss.backward()`, or from another engine's backward."""
        applied = self._world.loss_scaling
        self.saw_direct_backward |= applied is None
        factor, per_micro_batch = applied or (1.0, True)
        share = self.micro_batch_share if per_micro_batch else 1.0
        self.begin_backward(self.loss_scale * share / factor)
        self._end_unwatched = True

    def _graph_ended(self) -> None:
        # Reentrant recompute runs graphs of its own, inside a node of the one that matters.
        self._end_unwatched = torch._C._current_autograd_node() is not None
        if not self._end_unwatched:
            self._finish_backward()

    def receive(self, index: int, slot: Slot, grad: Tensor) -> None:
        if not self.sums:
            return
        if not self.in_backward:
            self._join_backward()
        if self._end_unwatched:
            self._end_unwatched = False
            torch.autograd.Variable._execution_engine.queue_callback(self._graph_ended)
        gradients = self._by_index[index]
        gradients.add(slot, grad)
        if self._arrivals is not None:
            self._arrivals.pop(gradients, None)
            self._arrivals[gradients] = None
        if self._self_timed and gradients.complete and gradients in self._places:
            self._advance(self._places[gradients] + 1)

    def reduce(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            if bucket in self.sums:
                self._submit(self.sums[bucket])

    def end_backward(self) -> None:
        """Reduce whatever is left, and wait for all of it."""
        if not self.in_backward and not (self.boundary and self._unfinished):
            return
        self.in_backward, self._unfinished = False, not self.boundary
        if self._self_timed:
            self._advance(len(self._order))
        self._wait_until_in_flight(0)
        left = [
            index
            for index, gradients in enumerate(self._by_index)
            if gradients.arrived or (self.boundary and gradients.holding)
        ]
        if self.boundary or not self._holds_alone:
            what = "finish the step's last backward" if self.boundary else "finish a backward"
            if self._world.any(what, bool(left)):
                left = sorted(set().union(*self._world.share(what, left)))
            self._learn_order()
        for index in reversed(left):
            self._submit(self._by_index[index])
        self._wait_until_in_flight(0)
        for gradients in self._by_index:
            gradients.show()

    def clear(self) -> None:
        for gradients in self.sums.values():
            gradients.clear()
        self.saw_direct_backward = self._unfinished = False

    def _advance(self, count: int) -> None:
        while self._sent < count:
            self._sent += 1
            self._submit(self._order[self._sent - 1])

    def _submit(self, gradients: GradientSum) -> None:
        grads, gradients.arrived = gradients.arrived, {}
        scale, boundary = self._scale, self.boundary

        def job() -> None:
            with torch.profiler.record_function("zeropp::reduce"):
                gradients.reduce(grads, scale, boundary)

        self._in_flight.append(self._world.lane.submit(job))
        self._wait_until_in_flight(_MOST_IN_FLIGHT)

    def _wait_until_in_flight(self, most: int) -> None:
        while len(self._in_flight) > most:
            self._world.lane.wait(self._in_flight.popleft())

    def _learn_order(self) -> None:
        """From now on, follow the order in which rank 0's first backward finished the buckets."""
        if self._arrivals is None:
            return
        indices = {gradients: index for index, gradients in enumerate(self._by_index)}
        seen = [*self._arrivals, *(each for each in self._order if each not in self._arrivals)]
        agreed = self._world.share("order the reductions", [indices[each] for each in seen])[0]
        self._arrivals = None
        self._places = dict.fromkeys(self._by_index, 0)
        self._set_order([self._by_index[index] for index in agreed])

    def _set_order(self, order: list[GradientSum]) -> None:
        self._order = order
        self._places = {each: place for place, each in enumerate(order) if each in self._places}


@functools.cache
def _sole_use_count() -> int:
    """What a hook sees of a gradient that only autograd holds. It varies with torch's version."""
    counts = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones(1, device="cpu", requires_grad=True)
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        node.register_prehook(lambda grads: counts.append(grads[0]._use_count()))
        (2 * leaf).sum().backward()
    return int(counts[0])


def _catch(
    flow_ref: weakref.ref[GradientFlow],
    index: int,
    slot_ref: weakref.ref[Slot],
    grads: tuple[Any, ...],
) -> tuple[None] | None:
    # Weak references only: the garbage collector cannot see through autograd's nodes.
    flow, slot = flow_ref(), slot_ref()
    if flow is None or slot is None or grads[0] is None:
        return None
    # Whoever else holds the gradient may yet change it in place.
    shared = grads[0]._use_count() > flow.sole_use_count
    flow.receive(index, slot, grads[0].clone() if shared else grads[0])
    return (None,)
