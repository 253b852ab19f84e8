"""Stage 3: this rank's path, which says when it needs each unit and when it is done with it.

Note [Backward retraces forward]
The schedule only ever *moves* to a unit: it gathers that one and the next ones seen last time,
and releases the rest. Forward moves as modules are called. Backward retraces those calls in
reverse, and passes through every one even where this rank's graph skips it. So ranks that call
the same units want the same moves, however they branch inside them. A unit that a call
*borrows*, by reading its weights from outside, stays gathered from the read to the call's end,
and in backward over the same stretch: whether autograd asks for it can differ between ranks.

Note [A recompute across units]
Non-reentrant checkpointing runs a forward again from inside the hook that unpacks a saved tensor.
It first unpacks that forward's inputs, which would look as if backward had already come to its
start, and so gather each of its units once for nothing. So while such a hook runs, backward stays
at one call: the last of the recomputed ones, whichever tensor each rank asked for first. That
call's unit stays gathered meanwhile, as backward needs it next.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from zeropp import log
from zeropp.state.bucket import Bucket
from zeropp.torch_private import (
    CollectiveHook,
    SavedTensorHooks,
    autograd_is_running,
    outside_transforms,
    storage_id,
)
from zeropp.training.mover import Mover, Place
from zeropp.training.moves import Kind
from zeropp.training.unit import Unit, UnitState

_MOST_BORROWED_QUIETLY = 4


@dataclass(eq=False)
class Trace:
    """The calls of one outermost forward that its backward must retrace.

    Its autograd graph keeps it alive, so several forwards may await their backwards at once.
    """

    recomputed: bool  # whether it ran inside a backward, as activation checkpointing does
    is_alone: bool  # whether this rank made it, or the forward that it recomputes, by itself
    # The units of each call, in the order that the calls returned.
    calls: list[list[Unit]] = field(default_factory=list)
    saved_replaced_data: bool = False  # whether it saved a weight after `param.data = values`
    number: int = field(default_factory=itertools.count().__next__)  # larger for later forwards


@dataclass(eq=False)
class Call:
    """A call of one of a unit's modules that has not returned yet."""

    module: nn.Module
    is_outer: bool  # whether other units run in the middle of this call's unit
    # The module's unit, then the borrowed ones. Empty if an enclosing call has the same unit.
    units: list[Unit]
    trace: Trace
    hooks: SavedTensorHooks | None = None  # set if autograd is recording
    in_graph: bool = False  # whether it saved a tensor, or took one that requires a gradient


class Schedule:
    def __init__(self, units: list[Unit], mover: Mover) -> None:
        self.mover = mover
        self._unit_of = {bucket: unit for unit in units for bucket in unit.buckets}
        self.stack: list[Call] = []
        self._hook: CollectiveHook | None = None  # during a forward
        self._at: tuple[Unit, bool] | None = None  # of the last move, and if it was in a backward
        # For each trace, the index of the earliest call that backward has reached.
        self._cursors: dict[Trace, int] = {}
        self._retracing: Trace | None = None
        self._borrowed: list[Unit] = []  # units borrowed by the call that backward has reached
        # For each trace, the call that backward may not pass yet: Note [A recompute across units].
        self._floors: dict[Trace, int] = {}
        self._calls_borrow = False
        self.backward_is_over = False  # though autograd has yet to return
        self.backward_is_alone = False  # the `is_alone` of the trace that backward has come to
        self.saw_collective = False  # of the script's, in any forward

    @property
    def running(self) -> bool:
        """Whether the model's forward, or any backward, is under way on this thread."""
        return bool(self.stack) or (autograd_is_running() and not self.backward_is_over)

    @property
    def is_alone(self) -> bool:
        """Whether the running code is of a forward that this rank made without its peers."""
        return self.stack[0].trace.is_alone if self.stack else self.backward_is_alone

    # Forward

    def enter(self, module: nn.Module, unit: Unit) -> Call:
        in_backward, starts = autograd_is_running() and not self.backward_is_over, not self.running
        trace = self.stack[-1].trace if self.stack else Trace(in_backward, self.is_alone)
        inside_itself = any(call.units[:1] == [unit] for call in self.stack)
        if self._calls_borrow and self.running and not inside_itself:
            self.borrow(unit)
            inside_itself = True
        call = Call(module, unit.is_outer, [] if inside_itself else [unit], trace)
        self.stack.append(call)
        if starts:
            self._at, self._borrowed = None, []
            self.mover.start_forward(module, unit)
            trace.is_alone = self.mover.is_alone
            self._hook = CollectiveHook(self._before_collective)
        if call.units:
            # A non-reentrant recompute leaves units before they get gradients, so it reduces none.
            backward = Kind.RECOMPUTE if self._floors else Kind.BACKWARD
            self._move_to(call.units, backward if in_backward else Kind.FORWARD)
        return call

    def _before_collective(self) -> None:
        """The script makes a collective. Between units, peers may need the skipped ones first."""
        if self.mover.is_in_job or autograd_is_running():
            return
        self.saw_collective = True
        if self.stack[-1].is_outer:
            self.mover.give_way()

    def leave(self) -> None:
        call = self.stack.pop()
        traced = self._trace(call)
        if call.units and not traced and self.stack and self.stack[-1].hooks is not None:
            self._unbind_unused()  # as backward will not stop at this call
        if self.running:
            return
        self._cursors.pop(call.trace, None)  # from a `torch.autograd.grad` inside this forward
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
        try:
            self.mover.end_forward()
        finally:
            if call.trace.calls:  # what is still gathered is what backward needs first
                self.mover.unbind_all()
            else:
                self.release_all()
        self.mover.await_guesses(backward_may_follow=bool(call.trace.calls))

    def _unbind_unused(self) -> None:
        """Unbind the units that no open call uses, so that a later read of one must borrow it."""
        in_use = self._units_in_use()
        for unit in self.mover.held:
            if unit not in in_use:
                unit.unbind()

    def _trace(self, call: Call) -> bool:
        """Add a returned call to its trace, and return True, if gradients may pass through it."""
        if call.hooks is None:
            return False
        call.hooks.remove()
        if self.stack:
            self.stack[-1].in_graph |= call.in_graph
        traced = call.in_graph or any(unit.trainable for unit in call.units)
        if call.units and traced:
            borrowed = [unit for outer in self.stack for unit in outer.units[1:]]
            call.trace.calls.append([*call.units, *borrowed])
        return traced

    def borrow(self, unit: Unit) -> None:
        """Gather a unit whose weights are read from outside it, for the rest of this call."""
        call = next((call for call in reversed(self.stack) if call.units), None)
        if call is not None and unit not in call.units:
            call.units.append(unit)
            if not autograd_is_running():  # a later read must not take backward past this one
                self._unbind_unused()
            if len(call.units) == _MOST_BORROWED_QUIETLY + 2:
                log.warn_once(
                    f"{type(call.module).__name__} reads the weights of many units ({unit.name}, "
                    "...) without calling them, so they all stay gathered until it returns. To "
                    "save that memory, call those modules rather than their methods or children."
                )
        self.mover.borrow(unit)

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        """Calls in here borrow their units and move nothing, so any number of them cost as one."""
        before, self._calls_borrow = self._calls_borrow, True
        try:
            yield
        finally:
            self._calls_borrow = before

    def place_of(self, tensor: Tensor) -> Place | None:
        """Return where the storage of `tensor` lies in a bucket, if it holds bound weights."""
        return self.mover.places_by_storage.get(storage_id(tensor))

    def in_use(self, bucket: Bucket) -> bool:
        """Whether the unit of `bucket` belongs to an open call, or is borrowed by one."""
        unit = self._unit_of[bucket]
        for call in reversed(self.stack):  # noqa: SIM110 (`any` is slower, and this runs often)
            if unit in call.units:
                return True
        return False

    def _units_in_use(self) -> set[Unit]:
        return {unit for call in self.stack for unit in call.units}

    # Backward

    def has_reached(self, trace: Trace, index: int) -> bool:
        """Whether `retrace` would have nothing to do."""
        return trace is self._retracing and self._cursors.get(trace, index + 1) <= index

    @outside_transforms
    def retrace(self, trace: Trace, index: int) -> None:
        """Autograd wants a tensor that was saved when only `index` of the calls had returned.

        So it has finished with all later calls, and is inside the call at `index` or before it.
        """
        if trace is not self._retracing:  # it has also finished with every later forward
            self._retracing = trace
            for later in [other for other in self._cursors if other.number > trace.number]:
                self._walk_back(later, 0)
        self._walk_back(trace, max(index, self._floors.get(trace, 0)))

    def run_unpack_hook(self, call: Call, index: int, hook: Callable[[], Tensor]) -> Tensor:
        """Run an unpack `hook`, which may recompute, while backward stays at one call.

        The tensor was saved by `call`, at `index` as in `retrace`. See Note [A recompute across
        units].
        """
        trace = call.trace
        if trace in self._floors:
            return hook()
        if call.is_outer:  # go on to the last inner unit that had returned
            earlier = reversed(range(index))
            index = next((each for each in earlier if not trace.calls[each][0].is_outer), 0)
        self._floors[trace] = index
        try:
            return hook()
        finally:
            del self._floors[trace]

    def _walk_back(self, trace: Trace, index: int) -> None:
        self._cursors.setdefault(trace, len(trace.calls))
        for position in reversed(range(index, self._cursors[trace])):
            self._cursors[trace] = position
            if not trace.recomputed:
                self._borrowed = trace.calls[position][1:]
            self._move_to(trace.calls[position], Kind.BACKWARD)

    @outside_transforms
    def borrow_weights(self, bucket: Bucket) -> Tensor:
        self.borrow(self._unit_of[bucket])
        assert bucket.whole is not None
        return bucket.whole

    @property
    def is_retracing(self) -> bool:
        return bool(self._cursors) or self.mover.in_backward

    def finish_retracing(self, has_gradients: bool = False) -> None:
        """Pass through the calls that autograd has not reached, then reduce and release all."""
        for trace in list(self._cursors):
            self._walk_back(trace, 0)
        self._cursors, self._retracing = {}, None
        try:
            self.mover.finish_backward(has_gradients)
        finally:
            self.release_all()

    # Moving

    def _move_to(self, units: list[Unit], kind: Kind) -> None:
        """Bind `units`, prefetch the next ones, and release those that are no longer needed."""
        unit, backward = units[0], kind is not Kind.FORWARD
        if self._is_at(unit, backward) and all(
            each.state is UnitState.BOUND or not each.buckets for each in units
        ):
            return
        self._at = unit, backward
        kept = {*self._borrowed, *self._units_in_use()}
        if kind is not Kind.BACKWARD and self._floors:
            kept.update(*(trace.calls[self._cursors[trace]] for trace in self._waiting_traces()))
        self.mover.move_to(kind, units, kept)

    def _waiting_traces(self) -> list[Trace]:
        """Return the traces whose backward has stopped at a call to wait for a recompute."""
        return [t for t in self._floors if self._cursors.get(t, len(t.calls)) < len(t.calls)]

    def _is_at(self, unit: Unit, backward: bool) -> bool:
        """Whether the schedule is at `unit` already.

        In backward an enclosing unit comes up between its children, which does not count as a move.
        """
        if self._at is None or self._at[1] is not backward:
            return False
        return unit is self._at[0] or (backward and unit in self._at[0].ancestors)

    def release_all(self) -> None:
        self._at, self._borrowed = None, []
        for unit in list(self.mover.held):
            self.mover.release(unit)
