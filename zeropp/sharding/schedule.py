"""Stage 3: when units are gathered, prefetched, released and reduced.

Note [One path for all ranks]
The schedule only ever *moves* to a unit: it gathers that one and the next ones seen last time,
and releases the rest. Forward moves as modules are called. Backward retraces those calls in
reverse, and passes through every one even where this rank's graph skips it. So ranks that call
the same units issue the same collectives, however they branch inside them. A unit that a call
*borrows*, by reading its weights from outside, stays gathered from the read to the call's end,
and in backward over the same stretch: whether autograd asks for it can differ between ranks.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from zeropp import log
from zeropp.comm.pool import storage_id
from zeropp.sharding.bucket import Bucket
from zeropp.sharding.gradient_flow import GradientFlow
from zeropp.sharding.saved_tensors import Saver
from zeropp.sharding.unit import Unit

_MOST_UNITS_AHEAD = 2
_MOST_BORROWED_QUIETLY = 4

_Stop = tuple[str, Unit, int]  # the phase, the unit, and how often the phase has moved to it


@dataclass(eq=False)
class _Pass:
    """One outermost forward. Its graph keeps it alive."""

    recomputed: bool  # whether it ran inside a backward
    calls: list[list[Unit]] = field(default_factory=list)  # in the order that they returned
    number: int = field(default_factory=itertools.count().__next__)


@dataclass(eq=False)
class _Call:
    module: nn.Module
    units: list[Unit]  # its own, then those whose weights it read from outside
    within: _Pass
    saver: Saver | None = None
    takes_grad: bool = False


def _autograd_is_running() -> bool:
    return torch._C._current_graph_task_id() != -1


class Schedule:
    def __init__(
        self, units: list[Unit], flow: GradientFlow, budget: int, before_forward: Callable[[], None]
    ) -> None:
        self._flow, self._budget, self._before_forward = flow, budget, before_forward
        self._unit_of = {bucket: unit for unit in units for bucket in unit.buckets}
        self._stack: list[_Call] = []
        self._live: dict[Unit, None] = {}  # requested or bound, in a rank-independent order
        self._storages: dict[int, Bucket] = {}
        self._cursors: dict[_Pass, int] = {}  # the earliest call that backward has reached
        self._retracing: _Pass | None = None
        self._borrowed: list[Unit] = []  # at the call that backward has reached
        self._current: Unit | None = None
        self._stop: _Stop | None = None
        self._visits: Counter[tuple[str, Unit]] = Counter()
        self._successors: dict[_Stop, _Stop] = {}
        self._hooks: list[Any] = []

    def attach(self, module: nn.Module, unit: Unit) -> None:
        # Plain functions, which a deep copy of the model shares; they ignore the copy's modules.
        @torch.compiler.disable
        def enter(called: nn.Module, args: Any, kwargs: Any) -> None:
            if called is module:
                self._enter(module, unit, [*args, *kwargs.values()])

        @torch.compiler.disable
        def leave(called: nn.Module, args: Any, output: Any) -> None:
            if self._stack and self._stack[-1].module is called:
                self._leave()

        self._hooks.append(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
        self._hooks.append(module.register_forward_hook(leave, always_call=True))

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @property
    def running(self) -> bool:
        return bool(self._stack) or _autograd_is_running()

    # Forward

    def _enter(self, module: nn.Module, unit: Unit, inputs: list[Any]) -> None:
        if not self.running:
            self._before_forward()
            self._restart_path()
        within = self._stack[-1].within if self._stack else _Pass(_autograd_is_running())
        inside_itself = any(call.units[:1] == [unit] for call in self._stack)
        call = _Call(module, [] if inside_itself else [unit], within)
        self._stack.append(call)
        if call.units:
            self._move_to(call.units, "backward" if _autograd_is_running() else "forward")
        if torch.is_grad_enabled():
            call.takes_grad = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
            call.saver = Saver(self, within.calls, functools.partial(self._retrace, within))

    def _leave(self) -> None:
        call, retraced = self._stack.pop(), False
        if call.saver is not None:
            call.saver.close()
            in_graph = call.saver.used or call.takes_grad
            retraced = in_graph or any(unit.trainable for unit in call.units)
            if call.units and retraced:
                borrowed = [unit for outer in self._stack for unit in outer.units[1:]]
                call.within.calls.append([*call.units, *borrowed])
            if self._stack:
                self._stack[-1].takes_grad |= in_graph
        if call.units and not retraced and self._stack and self._stack[-1].saver is not None:
            # Backward will not stop here, so whoever reads these weights next must borrow them.
            in_use = self._units_in_use()
            for unit in self._live:
                if unit not in in_use:
                    unit.suspend()
        if self.running:
            return
        if call.within.calls:  # what is still gathered is what backward needs first
            self._storages.clear()
            for unit in self._live:
                unit.suspend()
        else:
            self.release_all()

    def borrow(self, unit: Unit) -> None:
        """Gather a unit whose weights are read from outside it, for the rest of this call."""
        call = next((call for call in reversed(self._stack) if call.units), None)
        if call is not None and unit not in call.units:
            call.units.append(unit)
            if len(call.units) == _MOST_BORROWED_QUIETLY + 2:
                log.warn_once(
                    f"{type(call.module).__name__} reads the weights of many units ({unit.name}, "
                    "...) without calling them, so they all stay gathered until it returns. To "
                    "save that memory, call those modules rather than their methods or children."
                )
        self._request(unit, "")
        self._bind(unit)

    # Backward

    def _retrace(self, within: _Pass, index: int) -> None:
        """Backward has come to before the call at `index` returned."""
        if within is not self._retracing:  # autograd is done with every later forward
            self._retracing = within
            for later in [other for other in self._cursors if other.number > within.number]:
                self._walk_back(later, 0)
        self._walk_back(within, index)

    def _walk_back(self, within: _Pass, index: int) -> None:
        self._cursors.setdefault(within, len(within.calls))
        for position in reversed(range(index, self._cursors[within])):
            self._cursors[within] = position
            if not within.recomputed:
                self._borrowed = within.calls[position][1:]
            self._move_to(within.calls[position], "backward")

    def end_backward(self) -> None:
        if self._cursors or self._flow.in_backward:
            for within in list(self._cursors):
                self._walk_back(within, 0)
            self._cursors, self._retracing = {}, None
            self._flow.reduce(bucket for unit in self._live for bucket in unit.buckets)
            self.release_all()

    def bucket_at(self, storage: int) -> Bucket | None:
        return self._storages.get(storage)

    def in_use(self, bucket: Bucket) -> bool:
        return self._unit_of[bucket] in self._units_in_use()

    def _units_in_use(self) -> set[Unit]:
        return {unit for call in self._stack for unit in call.units}

    def flat_of(self, bucket: Bucket) -> Tensor:
        if bucket.flat is None:
            self.borrow(self._unit_of[bucket])
        assert bucket.flat is not None
        return bucket.flat

    # Moving

    def _move_to(self, units: list[Unit], phase: str) -> None:
        unit, current = units[0], self._current
        if current is not None and self._stop is not None and self._stop[0] == phase:
            staying = unit is current or (phase == "backward" and unit in current.ancestors)
            if staying and all(each.bound or not each.buckets for each in units):
                return
        self._current = unit
        ahead = self._units_ahead(self._record(phase, unit))
        needed = {*units, *ahead, *unit.ancestors, *self._borrowed, *self._units_in_use()}
        finished = [each for each in self._live if each not in needed]
        for each in finished:
            self.release(each)
        for each in units:
            self._request(each, f" for {phase}")
        for each in ahead:
            self._request(each, f", ahead of the {phase} of {unit.name}")
        if phase == "backward":  # after the gathers, which compute will need sooner
            self._flow.reduce(bucket for each in finished for bucket in each.buckets)
        for each in units:
            self._bind(each)

    def _record(self, phase: str, unit: Unit) -> _Stop:
        self._visits[phase, unit] += 1
        previous, self._stop = self._stop, (phase, unit, self._visits[phase, unit])
        if previous is not None and previous[0] == phase:
            self._successors[previous] = self._stop
        return self._stop

    def _units_ahead(self, stop: _Stop) -> list[Unit]:
        ahead: list[Unit] = []
        left = self._budget
        while left > 0 and len(ahead) < _MOST_UNITS_AHEAD and stop in self._successors:
            stop = self._successors[stop]
            left -= stop[1].numel
            if left >= 0 or not ahead:
                ahead.append(stop[1])
        return ahead

    def _restart_path(self) -> None:
        self._current = self._stop = None
        self._borrowed = []
        self._visits.clear()

    def _request(self, unit: Unit, occasion: str) -> None:
        unit.request(occasion)
        self._live[unit] = None

    def _bind(self, unit: Unit) -> None:
        unit.bind()
        for bucket in unit.buckets:
            assert bucket.flat is not None
            self._storages[storage_id(bucket.flat)] = bucket

    def release(self, unit: Unit) -> None:
        self._live.pop(unit, None)
        self._storages = {
            address: bucket
            for address, bucket in self._storages.items()
            if self._unit_of[bucket] is not unit
        }
        unit.release()

    def release_all(self) -> None:
        for unit in list(self._live):
            self.release(unit)
        self._restart_path()

    def unwind(self) -> None:
        """Close the calls that an interrupt left open."""
        while self._stack:
            self._leave()
