"""Where each optimizer step's time went on this rank."""

from collections import defaultdict, deque
from typing import NamedTuple

import torch

from zeropp.comm import stopwatch
from zeropp.comm.stopwatch import COMMUNICATION, Channel, Lap, Stopwatch
from zeropp.monitor import loaders

PHASES = ("forward", "backward", "step")
PARTS = *PHASES, "loader", "elsewhere"
SAVING = "checkpoint"  # a phase too, whose waits are for other ranks' disks


class Step(NamedTuple):
    counts: dict[str, float]  # the job's samples, and this rank's tokens and bytes
    batches: list[int]  # the tokens of each forward
    # The `PARTS` add up to "total". "communication" overlaps them, and
    # "compute" and "script" are what is left inside and outside the phases without any wait.
    seconds: dict[str, float]
    calls: dict[Channel, list[float]]
    workers: int


class _Ended(NamedTuple):
    step: Step  # with no seconds yet
    lap: Lap
    feeding: set[loaders.Pass]


class StepTimer:
    def __init__(self, device: torch.device, detailed: bool) -> None:
        """Unless it is `detailed`, only the phases are timed."""
        self.watch = Stopwatch(device)
        # A GPU has yet to finish a step when the host leaves it. It has by the end of the next,
        # whose gradient norm the host waits for anyway.
        self._lag = int(device.type != "cpu")
        self._ended: deque[_Ended] = deque()
        self._batches: dict[bool, list[int]] = defaultdict(list)  # by the module's `training`
        self._under_way: set[loaders.Pass] = set()
        if detailed:
            stopwatch.detailed.add(self.watch)
            loaders.start_timing()

    def note_batch(self, tokens: int, in_training_mode: bool) -> None:
        self._batches[in_training_mode].append(tokens)

    def end_step(self, counts: dict[str, float]) -> Step | None:
        """Return the latest step whose times are known, which is the same one on every rank."""
        # A script may evaluate without `no_grad`, or else train without `train()`.
        batches = self._batches[True] or self._batches[False]
        self._batches.clear()
        before, self._under_way = self._under_way, loaders.under_way()
        step = Step(counts | {"tokens": sum(batches)}, batches, {}, {}, 0)
        self._ended.append(_Ended(step, self.watch.end_lap(), before | self._under_way))
        self.watch.read()
        return _timed(*self._ended.popleft()) if len(self._ended) > self._lag else None

    def stop(self) -> None:
        stopwatch.detailed.discard(self.watch)


def _timed(step: Step, lap: Lap, feeding: set[loaders.Pass]) -> Step:
    parts = *PARTS, COMMUNICATION, "compute", "script", "total"
    seconds, waits = dict.fromkeys(parts, 0.0), defaultdict[int, float](float)
    for (phase, cause), spent in lap.seconds.items():
        seconds["total"] += spent
        if isinstance(cause, loaders.Pass) and cause in feeding:
            seconds["loader"] += spent
            waits[cause.workers] += spent
            continue
        seconds[phase if phase in PHASES else "elsewhere"] += spent
        if phase != SAVING:
            own = "compute" if phase else "script"
            seconds[COMMUNICATION if cause == COMMUNICATION else own] += spent
    workers = max(waits, key=waits.__getitem__, default=0)
    return step._replace(seconds=seconds, calls=lap.calls, workers=workers)
