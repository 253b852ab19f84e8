"""The updater that steps in one pass of our own kernel, wherever and however the state is kept."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeropp.errors import UsageError
from zeropp.ops.step import (
    Buffers,
    Coefficients,
    Rule,
    Segment,
    fused_step,
    step_buffers,
    unsupported_options,
)
from zeropp.optim.moments import Moment
from zeropp.optim.updaters import Groups, State, Updater
from zeropp.plan.layout import Piece, Slot
from zeropp.state import file_store
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.store import Access, Store, reading_ahead

_Lookup = Callable[[int, int], Coefficients]  # takes a parameter group's index and a step count


class _Work(NamedTuple):
    """The stores and segments for the step of one bucket, or of a window of it on NVMe."""

    bucket: Bucket
    master: Store
    grad: Store
    moments: list[Moment]
    copy: Store | None
    segments: list[Segment]
    ends_bucket: bool = True

    def stores(self) -> list[Store]:
        state = [store for moment in self.moments for store in moment.stores()]
        return [*filter(None, (self.master, self.grad, self.copy)), *state]

    def prefetch(self) -> None:
        for store in self.stores():
            store.prefetch()

    def give_to_step(self, until: Future[None]) -> "_Work":
        master, copy = self.bucket.give_masters_to_step(until)
        moments = [moment.map(lambda store: store.give_to_step(until)) for moment in self.moments]
        return _Work(
            self.bucket, master, self.grad.give_to_step(until), moments, copy, self.segments
        )

    def windows(self) -> Iterator["_Work"]:
        if not any(store.disk for store in self.stores()):
            yield self
            return
        for start in range(0, self.master.numel, file_store.WINDOW):
            stop = min(start + file_store.WINDOW, self.master.numel)
            yield _Work(
                self.bucket,
                self.master.window(start, stop),
                self.grad.window(start, stop),
                [moment.window(start, stop) for moment in self.moments],
                self.copy and self.copy.window(start, stop),
                list(_within(self.segments, start, stop)),
                ends_bucket=stop == self.master.numel,
            )


def _within(segments: list[Segment], start: int, stop: int) -> Iterator[Segment]:
    for offset, length, coefficients, seed in segments:
        first, last = max(offset, start), min(offset + length, stop)
        if first < last:
            later_seed = None if seed is None else (seed + first - offset) % 2**32
            yield Segment(first - start, last - first, coefficients, later_seed)


class FusedUpdater(Updater):
    def __init__(
        self,
        client: Optimizer,
        rule: Rule,
        buckets: list[Bucket],
        groups: Groups,
        threads: int | None,
    ) -> None:
        self._client, self._rule = client, rule
        self.state_keys, self._threads = rule.state_keys, threads
        self.pieces = [piece for bucket in buckets for piece in bucket.pieces]
        self._group_of = {
            slot: groups[slot.param] for slot, *_ in self.pieces if slot.param in groups
        }
        self._steps: dict[Slot, int] = {}  # the step count of each slot that has state
        self._stores: list[Store] = []
        self._state: dict[Slot, dict[str, Moment]] = {}  # a bucket's slots share one dict
        for bucket in buckets:
            assert bucket.plan.training is not None
            state = {key: Moment.zeros(key, bucket.plan.training) for key in rule.state_keys}
            self._state |= dict.fromkeys(bucket.slots, state)
            self._stores += [store for moment in state.values() for store in moment.stores()]
        overlaps = any(bucket.plan.policy.overlaps_step for bucket in buckets)
        self._worker = ThreadPoolExecutor(1, "zeropp-step") if overlaps else None
        # On a GPU each call costs the host a launch. So one call steps all buckets, unless a
        # finished one can be on its way to the peers while the next is stepped.
        self._at_once = all(
            bucket.steps_in_place and bucket.plan.policy.optimizer_place.device.type == "cuda"
            for bucket in buckets
        )

    def check_usage(self) -> None:
        if options := unsupported_options(self._client.param_groups):
            raise UsageError(
                f"The optimizer's {', '.join(options)} was set after zeropp.initialize, which "
                "chose a fused step that does not have it. Set it before."
            )

    def update(
        self, sums: dict[Bucket, Gradients], active: set[Slot], grad_scale: float
    ) -> Iterator[Bucket]:
        # The settings are read now, as a scheduler may change them while a worker still steps.
        groups, rule = self._client.param_groups, self._rule
        coefficients = functools.cache(lambda group, step: rule.coefficients(groups[group], step))
        works = [self._plan(bucket, each, active, coefficients) for bucket, each in sums.items()]
        if self._worker is None:
            step = self._step_at_once if self._at_once and works else self._step
            return step(works, grad_scale)
        # See Note [An overlapped step].
        done: dict[Bucket, Future[None]] = {bucket: Future() for bucket in sums}
        try:
            given = [work.give_to_step(done[work.bucket]) for work in works]
        except BaseException:  # as on Ctrl-C: no step will run, so release the stores' waiters
            _resolve_futures(iter(sums), done)
            raise
        self._worker.submit(_resolve_futures, self._step(given, grad_scale), done)
        return iter(sums)

    def _plan(
        self, bucket: Bucket, gradients: Gradients, active: set[Slot], coefficients: _Lookup
    ) -> _Work:
        moments = list(self._state[bucket.slots[0]].values())
        narrow = {bucket.master.dtype, moments[0].values.dtype} != {torch.float32}
        segments = []
        for slot, start, offset, length in bucket.pieces:
            if slot in active:
                step = self._steps[slot] = self._steps.get(slot, 0) + 1
                # Stochastic rounding is seeded by name, step and element, never by rank or stage,
                # so a run gives the same bits however it is sharded.
                seed = (_seed(slot, step) + start) % 2**32 if narrow else None
                own = coefficients(self._group_of[slot], step)
                segments.append(Segment(offset, length, own, seed))
        return _Work(bucket, bucket.master, gradients.total, moments, bucket.step_copy, segments)

    def _step_at_once(self, works: list[_Work], grad_scale: float) -> Iterator[Bucket]:
        buffers = [
            Buffers(
                master.resident(),
                grad.resident(),
                [moment.resident() for moment in moments],
                copy.resident() if copy else None,
                segments,
            )
            for _, master, grad, moments, copy, segments, _ in works
        ]
        step_buffers(self._rule, buffers, grad_scale, self._threads)
        return (work.bucket for work in works)

    def _step(self, works: list[_Work], grad_scale: float) -> Iterator[Bucket]:
        disks = {store.disk for work in works for store in work.stores() if store.disk}
        ahead = max((disk.settings.buffer_count - 1 for disk in disks), default=0)
        windows = itertools.chain.from_iterable(work.windows() for work in works)
        for work in reading_ahead(windows, ahead):
            with contextlib.ExitStack() as stack:
                fused_step(
                    self._rule,
                    work.segments,
                    stack.enter_context(work.master.open(Access.UPDATE)),
                    work.grad.read(),
                    [moment.open(stack, Access.UPDATE) for moment in work.moments],
                    grad_scale=grad_scale,
                    copy=stack.enter_context(work.copy.open(Access.UPDATE)) if work.copy else None,
                    threads=self._threads,
                )
            if work.ends_bucket and work.bucket is works[-1].bucket:
                for disk in disks:  # so that a write that fails is this step's error
                    disk.flush()
            if work.ends_bucket:
                yield work.bucket

    def stores(self) -> list[Store]:
        return self._stores

    def moments_of(self, slot: Slot) -> dict[str, Moment]:
        """Return the stored state of the slot's whole bucket."""
        return self._state[slot]

    def has_state(self, piece: Piece) -> bool:
        return piece.slot in self._steps

    def outline_state(self, piece: Piece) -> State:
        blank = torch.zeros(1, device="cpu").expand(piece.length)
        return {"step": self._steps.get(piece.slot, 0)} | dict.fromkeys(
            self._state[piece.slot], blank
        )

    def read_state(self, piece: Piece) -> State:
        keys = self._state[piece.slot]
        tensors = {key: self.read_elements(piece, key, 0, piece.length) for key in keys}
        return {"step": self._steps.get(piece.slot, 0)} | tensors

    def read_elements(self, piece: Piece, key: str, start: int, length: int) -> Tensor:
        return self._state[piece.slot][key].read(piece.offset + start, length)

    def write_state(self, piece: Piece, state: State) -> None:
        self._steps[piece.slot] = int(state.get("step", 0))
        if not state:
            del self._steps[piece.slot]
        zeros = torch.zeros(1, device="cpu").expand(piece.length)
        for key in self._state[piece.slot]:
            self.write_elements(piece, key, 0, state.get(key, zeros))

    def write_elements(self, piece: Piece, key: str, start: int, values: Tensor) -> None:
        self._state[piece.slot][key].write(piece.offset + start, values)


def _seed(slot: Slot, step: int) -> int:
    return zlib.crc32(f"{step} {slot.name}".encode())


def _resolve_futures(stepped: Iterator[Bucket], done: dict[Bucket, Future[None]]) -> None:
    """Drive the step, and resolve each bucket's future when it is done or the step has failed."""
    try:
        for bucket in stepped:
            done.pop(bucket).set_result(None)
    except BaseException as error:
        for future in done.values():
            future.set_exception(error)
