"""Stage 3: making moves, which gather, prefetch, release and reduce units.

Which units are `gathered` follows from the moves alone, so it is the same on every rank, and so are
the collectives. Which are `held` is this rank's own affair: see Note [Ranks that differ].
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import nn

from zeropp import log
from zeropp.comm.collective import Action
from zeropp.config import Config
from zeropp.plan.units import DEFAULT_LIVE_PARAMETERS
from zeropp.state.bucket import Bucket
from zeropp.torch_private import backward_reaches_all_leaves, storage_id
from zeropp.training.model import ShardedModel
from zeropp.training.moves import Kind, Move, Moves
from zeropp.training.passes import Passes
from zeropp.training.prefetch import Direction, Path
from zeropp.training.reductions import Reductions
from zeropp.training.routine import Pass, Routines
from zeropp.training.unit import Unit, UnitState

_PULLED_PER_SECOND = 5e8  # parameters: a rough figure for the host network
_LEAST_PATIENCE = 2.0  # seconds


class Place(NamedTuple):
    """Where some memory lies in a bucket."""

    bucket: Bucket
    start: int  # in bytes; 0 except for a pinned parameter, which has memory of its own


def _mask(units: Iterable[Unit]) -> int:
    mask = 0
    for unit in units:
        mask |= unit.bit
    return mask


class Mover:
    def __init__(
        self, model: ShardedModel, reductions: Reductions, pins: Iterable[Unit], config: Config
    ) -> None:
        """`pins` is a live collection of the units that have any pinned parameter."""
        self.reductions, zero = reductions, config.zero_optimization
        self._most_waiting = zero.max_live_parameters or DEFAULT_LIVE_PARAMETERS
        self._model, self._mesh, self._units = model, model.step_mesh, model.units
        self._routines, self._passes = Routines(self._mesh, len(model.units)), Passes(model)
        self._path = Path(zero.prefetch_bucket_size)
        # A rank waits for a late peer for about as long as going alone would take.
        pulling = sum(unit.numel for unit in model.units) / _PULLED_PER_SECOND
        self._patience = max(pulling, _LEAST_PATIENCE)
        self._gathered: dict[Unit, None] = {}
        self.held: dict[Unit, None] = {}  # the units that this rank has not released
        self.places_by_storage: dict[int, Place] = {}  # the bound units' buffers
        self._storages: dict[Unit, list[int]] = {}

        self._direction: Direction | None = None  # of the open pass; None between passes
        self._pass: Pass | None = None  # None also if this rank is alone in it
        self._pins, self._pinned = pins, 0  # the mask is of the wholly pinned, at the pass's start
        self._needed: set[Unit] = set()  # what this rank keeps, whatever the moves release
        self._followed_backward = False  # whether it has made the moves of the open backward

    # Passes

    @property
    def in_backward(self) -> bool:
        return self._direction is Direction.BACKWARD

    @property
    def _in_forward(self) -> bool:
        return self._direction is Direction.FORWARD

    @property
    def is_alone(self) -> bool:
        return self._pass is None

    @property
    def _trains(self) -> bool:
        return any(bucket.gradients for bucket in self._model.buckets)

    def start_forward(self, module: nn.Module, unit: Unit) -> None:
        self._begin(Direction.FORWARD)
        records = torch.is_grad_enabled()
        pinned = self._pinned
        if pinned and not _mask((unit, *self._passes.units_under(module))) & ~pinned:
            return  # it needs nothing from other ranks
        name, order = self._passes.forward(module, unit, records)
        # Pulls are slow, so a forward that may train waits for a late rank.
        if self._meet(name, order, patient=records and self._trains):
            self._join(name, functools.partial(self._passes.guess_forward, module))
            assert self._pass is not None
            self._pass.first_is_agreed = True
            if records:
                self._passes.note_forward(module, unit, self._pass)

    def _start_backward(self, trains: bool) -> None:
        """Every rank runs a backward that `trains`. Any other may be one rank's own."""
        self._begin(Direction.BACKWARD)
        name, order = self._passes.backward(trains)
        if trains or self._meet(name, order, patient=False):
            self._join(name, self._passes.take_backward_guess())
            self._followed_backward = True

    def _begin(self, direction: Direction) -> None:
        self._direction = direction
        self._pinned = _mask(unit for unit in self._pins if unit.state is UnitState.PINNED)
        if self._pinned:
            self._pinned |= _mask(unit for unit in self._units if not unit.buckets)

    def _meet(self, name: str, order: int, patient: bool) -> bool:
        self.reductions.take_turn()
        patience = patient or self._patience
        lost = self._routines.meet(name, order, patience, self._pinned, bool(self._lost()))
        if lost:
            self._gathered = {}
        return lost is not None

    def _join(self, name: str, guess: Callable[[list[Move]], Moves]) -> None:
        self._pass = self._routines.start(name, guess)
        self._path.restart()
        self._mesh.world.agreement.take_guessed()  # only this pass's guesses matter at its end

    def end_forward(self) -> None:
        if self._in_forward:  # and not a recompute that was interrupted
            self._end_pass()

    def _end_pass(self) -> None:
        self._direction, self._followed_backward = None, False
        self._finish_routine()

    def _finish_routine(self) -> None:
        """Make the moves of the routine that are left, which other ranks may need."""
        ended, self._pass = self._pass, None
        if ended is not None and not self._mesh.world.queue.failure:  # the next wait raises that
            try:
                self.reductions.take_turn()
                ended.finish(self._make)
            finally:
                self.reductions.end_turn()
                self._routines.record(ended)

    def finish_backward(self, has_gradients: bool) -> None:
        """Reduce and release every unit, and end the pass unless it is a forward."""
        try:
            is_owed = has_gradients and not (self._in_forward or self._followed_backward)
            if is_owed and not self._model.policy.resident:
                self._start_backward(trains=True)
            if self._direction is not None:
                self._follow(Move(Kind.FLUSH), set())
            if self._in_forward and has_gradients:  # the ranks are about to finish the reductions
                self.give_way()
        finally:
            if not self._in_forward:
                self._end_pass()

    def _bound_waiting_gradients(self) -> None:
        """If too many gradients have missed the routine, have them reduced before going on."""
        left = (unit for unit in self._units if unit not in self.held)
        sums = (bucket.gradients for unit in left for bucket in unit.buckets)
        if sum(each.numel for each in sums if each and each.arrived) <= self._most_waiting:
            return
        log.warn_once(
            f"Rank {self._mesh.rank} made more gradients on a path of its own than "
            f"stage3_max_live_parameters ({self._most_waiting:,}) lets it keep, so this backward "
            "reduces them in several rounds, and is slower. Raise that setting if memory allows."
        )
        if not self._followed_backward:
            self._start_backward(trains=True)
        self._finish_routine()  # the other ranks then wait at the end of the backward
        self.reductions.finish_early()

    def await_guesses(self, backward_may_follow: bool) -> None:
        """After a forward: raise if a gather has been aborted, and so has left garbage.

        In training, the meeting that ends the backward does so: see Note [Agree once].
        """
        world = self._mesh.world
        guessed = world.agreement.take_guessed() and not world.queue.failure
        if guessed and not (backward_may_follow and self._trains):
            self._mesh.drain(host=True)

    # What this rank wants

    def move_to(self, kind: Kind, units: list[Unit], kept: set[Unit]) -> None:
        """Bind `units`, and release all others but their ancestors, `kept` and the prefetched."""
        unit = units[0]
        self._open()
        kept.difference_update(units, unit.ancestors)
        masks = _mask(units[1:]), _mask(kept), self._lost(), self._pinned
        self._follow(Move(kind, unit.number, *masks), {*units, *unit.ancestors, *kept})
        self._release_unneeded()
        is_served = self._in_forward or (self._pass is not None and not self._pass.unserved)
        if not is_served and kind is Kind.BACKWARD:
            self._bound_waiting_gradients()
        for each in units:
            self._bind(each)

    def borrow(self, unit: Unit) -> None:
        if unit not in self.held:
            self._open()
            move = Move(Kind.BORROW, unit.number, lost=self._lost(), pinned=self._pinned)
            self._follow(move, {unit, *self._needed})
        self._needed.add(unit)
        self._bind(unit)

    def give_way(self) -> None:
        """Catch up with the other ranks, since collectives that are not this model's follow."""
        if self._pass is not None and not self.is_in_job:
            self._pass.follow(Move(Kind.TURN), self._make)

    @property
    def is_in_job(self) -> bool:
        """Whether this thread is running a job of the queue, whose collectives are our own."""
        queue = self._mesh.world.queue
        return queue.has_jobs() and not queue.has_own_thread

    def _open(self) -> None:
        if self._direction is None:
            self._start_backward(self._trains and backward_reaches_all_leaves())

    def _follow(self, wanted: Move, needed: set[Unit]) -> None:
        self._needed = needed
        if self._pass is not None:
            self.reductions.take_turn(self.give_way)
            self._pass.follow(wanted, self._make)

    def _lost(self) -> int:
        return _mask(self._gathered.keys() - self.held.keys())

    # What all ranks do

    def _make(self, move: Move, agreed: bool) -> None:
        kind = move.kind
        if move.lost:
            self._gathered = {unit: None for unit in self._gathered if not unit.bit & move.lost}
        if kind is Kind.FLUSH:
            finished, self._gathered = list(self._gathered), {}
            self._reduce(finished)
            self._release_unneeded()
            self._path.restart()
        elif kind is not Kind.TURN:
            with self._mesh.agreed() if agreed else contextlib.nullcontext():
                finished = self._gather(move)
            if kind is Kind.BACKWARD:  # after the gathers, which compute will need sooner
                self._reduce(finished)

    def _gather(self, move: Move) -> list[Unit]:
        """Queue the gathers of `move`, and return the units that it leaves behind."""
        unit = self._units[move.unit]
        if move.kind is Kind.BORROW:
            self._fetch(unit, move, Action.GATHER, unit.name)
            return []
        direction = Direction.FORWARD if move.kind is Kind.FORWARD else Direction.BACKWARD
        ahead = self._path.arrive(direction, unit)
        staying = move.borrowed | move.kept | _mask((unit, *ahead, *unit.ancestors))
        finished = [each for each in self._gathered if not each.bit & staying]
        for each in finished:
            del self._gathered[each]
        self._release_unneeded()
        way = direction.value
        self._fetch(unit, move, Action.GATHER_FOR, unit.name, way)
        for each in self._units if move.borrowed else ():
            if each.bit & move.borrowed:
                self._fetch(each, move, Action.GATHER_FOR, each.name, way)
        for each in ahead:
            self._fetch(each, move, Action.PREFETCH, each.name, way, unit.name)
        return finished

    def _fetch(self, unit: Unit, move: Move, action: Action, *subjects: str) -> None:
        if unit not in self._gathered:
            if not unit.bit & move.pinned:
                unit.fetch(action(*subjects))
            self._gathered[unit] = self.held[unit] = None

    def _reduce(self, units: list[Unit]) -> None:
        self.reductions.reduce(bucket for unit in units for bucket in unit.buckets)

    # This rank's memory

    def _bind(self, unit: Unit) -> None:
        self.held[unit] = None
        unit.bind()
        places = {}
        for bucket in unit.buckets:
            if bucket.whole is not None:
                places[storage_id(bucket.whole)] = Place(bucket, 0)
            for slot, flat in () if bucket.holds_parts else bucket.pinned.items():
                start = (slot.offset - int(flat.storage_offset())) * flat.itemsize
                places[storage_id(flat)] = Place(bucket, start)
        self._forget_places(unit)
        self.places_by_storage |= places
        self._storages[unit] = list(places)

    def _forget_places(self, unit: Unit) -> None:
        for storage in self._storages.pop(unit, ()):
            self.places_by_storage.pop(storage, None)

    def _release_unneeded(self) -> None:
        for unit in [u for u in self.held if u not in self._gathered and u not in self._needed]:
            self.release(unit)

    def unbind_all(self) -> None:
        for unit in self.held:
            self._forget_places(unit)
            unit.unbind()

    def release(self, unit: Unit) -> None:
        self.held.pop(unit, None)
        self._forget_places(unit)
        unit.release()
