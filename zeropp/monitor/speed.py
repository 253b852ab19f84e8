"""The report of `wall_clock_breakdown`: throughput, waits, and what holds the run up.

A report is one exchange between the hosts, in log2(ranks) rounds, which no device waits for. Each
rank sends about 1 kB. The times of the links' calls are merged on the way, by their minimum.
"""

import contextlib
import functools
import itertools
import math
import socket
import statistics
from collections import defaultdict, deque
from typing import Any, NamedTuple

import torch

from zeropp import log, torch_private
from zeropp.comm import stopwatch
from zeropp.comm.collective import Action
from zeropp.comm.stopwatch import COMMUNICATION, Channel
from zeropp.config import Config
from zeropp.estimate.configs import Settings
from zeropp.estimate.experts import expert_layers
from zeropp.estimate.outline import ELEMENTWISE, Outline
from zeropp.monitor import link_advice
from zeropp.monitor.steps import PARTS, Step
from zeropp.monitor.verdicts import Finding, RankTimes, judge, steady_mean
from zeropp.optim.factory import is_tested
from zeropp.optim.stepper import Stepper
from zeropp.training.runtime import Runtime

_WARM_UP = 2  # steps that compile, connect and learn what to prefetch
_FEWEST, _MOST = 4, 48  # steps between two verdicts; steps that a verdict looks back on
_MOST_FOR_LINKS = 8  # of those, as each has a time for every call
_LOCAL_STEPS_PERIOD = 20  # a report makes the shard groups wait for each other
_REPEAT_AFTER = 100  # steps, for an unchanged verdict if there is no `steps_per_print`
_DEVICE_SHARE = 0.9  # the rest is for CUDA, NCCL and the gaps in torch's allocator
_DTENSORS = Channel("tensors", False)  # every engine hears of these, and knows where they run

_Calls = dict[tuple[int, Channel], list[float]]  # by the step too, counted back from the latest


class _Said(NamedTuple):
    """What one rank tells the others."""

    tokens: float
    seconds: float
    times: RankTimes | None  # only if a verdict is due


class _Message(NamedTuple):
    said: dict[int, _Said]  # by rank
    calls: _Calls  # the least that any of those ranks spent in each
    loaders: list[float]  # the most that any waited for its loader, in each recent step

    def merge(self, other: "_Message") -> "_Message":
        calls = self.calls | other.calls
        for key in self.calls.keys() & other.calls.keys():
            pairs = itertools.zip_longest(self.calls[key], other.calls[key], fillvalue=0.0)
            calls[key] = list(map(min, pairs))
        return _Message(self.said | other.said, calls, list(map(max, self.loaders, other.loaders)))


class SpeedReport:
    def __init__(self, runtime: Runtime, stepper: Stepper, config: Config) -> None:
        self._runtime, self._model, self._config = runtime, runtime.model, config
        self._is_tested = all(map(is_tested, stepper.parts))
        if config.tensor_size > 1:
            torch_private.around_dtensor_waits(_in_tensor_group)
        period = config.steps_per_print or 1
        fewest = _LOCAL_STEPS_PERIOD if self._model.policy.local_steps else 1
        self._period = period * math.ceil(fewest / period)
        self._steps = self._unreported = self._unjudged = 0
        self._sums: dict[str, float] = defaultdict(float)  # of the unreported steps
        self._recent: deque[Step] = deque(maxlen=_MOST)
        self._calls: deque[dict[Channel, list[float]]] = deque(maxlen=_MOST_FOR_LINKS)
        self._advice: dict[Any, tuple[str, tuple[Settings, ...]]] = {}
        self._said_at: dict[tuple[str, frozenset[int]], int] = {}  # each finding's step
        self.figures: dict[str, float] = {}
        self.findings: list[Finding] = []

    def add(self, step: Step) -> None:
        if self._steps == _WARM_UP:  # a first report leaves them out if it can
            self._sums.clear()
            self._unreported = 0
        self._steps, self._unreported = self._steps + 1, self._unreported + 1
        for key, value in (step.seconds | step.counts).items():
            self._sums[key] += value
        if self._steps > _WARM_UP:
            self._recent.append(step._replace(calls={}))
            self._calls.append(step.calls)
            self._unjudged += 1

    def is_due(self, number: int) -> bool:
        return number % self._period == 0

    def report(self, number: int, memory: dict[str, int]) -> dict[str, float]:
        """Log the steps since the last report, and return the job's metrics. Collective."""
        mean = {key: total / self._unreported for key, total in self._sums.items()}
        judging = self._unjudged >= _FEWEST
        calls = self._take_calls() if judging else {}
        own = _Said(mean["tokens"], mean["total"], self._own_times(calls) if judging else None)
        job = self._model.meshes.job
        message = _Message({job.rank: own}, calls, self._series("loader"))
        heard = job.all_reduce_object(Action.COMPARE_TIMES(), message, _Message.merge)
        said = [heard.said[rank] for rank in range(job.size)]
        self._sums.clear()
        self._unreported = 0

        rates = {"samples_per_second": mean["samples"] / said[0].seconds}
        grid = self._model.mesh.grid
        copies = grid.size // (grid.batches * grid.sequence_size)  # ranks with the same tokens
        if tokens := sum(each.tokens for each in said) / copies:
            rates["tokens_per_second"] = tokens / said[0].seconds
        self.figures = rates | {f"{k}_seconds": mean[k] for k in ("total", *PARTS, COMMUNICATION)}
        log.info(f"step {number}: {_line(rates, mean, memory)}")
        if not judging:
            return rates
        ranks = [each.times for each in said if each.times]
        advise = functools.partial(self._advise, ranks)
        self.findings = judge(ranks, _per_step(heard.calls), steady_mean(heard.loaders), advise)
        self._unjudged = 0
        self._say_findings(number)
        return rates | _metrics(self.findings)

    def _take_calls(self) -> _Calls:
        mesh, size, calls = self._model.mesh, self._config.tensor_size, {}
        for age, channels in enumerate(reversed(self._calls)):
            for timed, seconds in list(channels.items()):
                channel = timed
                if timed == _DTENSORS:
                    channel = timed._replace(crosses_nodes=size > mesh.ranks_per_node)
                # CPU ranks of one node copy through shared memory, with the cores that compute.
                is_link = channel.crosses_nodes or mesh.world.device.type != "cpu"
                if is_link and (timed != _DTENSORS or size > 1):
                    calls[age, channel] = list(seconds)
        self._calls.clear()
        return calls

    def _series(self, part: str) -> list[float]:
        return [step.seconds[part] for step in self._recent]

    def _own_times(self, calls: _Calls) -> RankTimes:
        batches = [tokens for step in self._recent for tokens in step.batches]
        experts, device = self._model.meshes.experts, self._model.mesh.world.device
        spare = math.inf
        if device.type == "cuda":
            size = torch.cuda.get_device_properties(device).total_memory
            spare = _DEVICE_SHARE * size - torch.cuda.max_memory_allocated(device)
        return RankTimes(
            host=socket.gethostname(),
            compute=self._series("compute"),
            script=self._series("script"),
            loader=steady_mean(self._series("loader")),
            communication=steady_mean(self._series(COMMUNICATION)),
            in_links=sum(_per_step(calls).values()),
            workers=max(self._recent, key=lambda step: step.seconds["loader"]).workers,
            tokens=sum(batches) / len(self._recent),
            longest_batch=max(batches) / statistics.fmean(batches) if any(batches) else 1,
            expert_imbalance=statistics.fmean((experts and experts.imbalance().values()) or [1]),
            spare_bytes=spare,
        )

    def _advise(
        self, ranks: list[RankTimes], channel: Channel, seconds: float
    ) -> tuple[str, tuple[Settings, ...]]:
        micro_batches = self._runtime.accumulation.micro_batches
        if (key := (channel, micro_batches)) not in self._advice:  # planning takes a while
            self._advice[key] = link_advice.advise(self._run(ranks, micro_batches), channel)
        text, settings = self._advice[key]
        if channel.crosses_nodes and channel.cargo in ("state", "experts"):
            sent, tokens = (
                statistics.fmean(step.counts.get(name, 0) for step in self._recent)
                for name in ("bytes_across_nodes", "token_bytes_across_nodes")
            )
            sent = tokens if channel.cargo == "experts" else sent - tokens
            per_node = self._config.zeropp.ranks_per_node or self._model.mesh.world.ranks_per_node
            rate = float(f"{8 * per_node * sent / seconds / 1e9:.2g}")
            text = f" A node sends at about {rate:,g} Gbit/s.{text}"
        return text, settings

    def _run(self, ranks: list[RankTimes], micro_batches: int) -> link_advice.Run:
        model, mesh = self._model, self._model.mesh
        # Which optimizer steps a bucket changes nothing that these settings change.
        units = [
            [
                b.plan.contents._replace(optimizer=ELEMENTWISE if b.trainable else None, params=())
                for b in unit.buckets
            ]
            for unit in model.units
        ]
        last = model.units[-1]
        kept = {model.units.index(unit) for unit in (last, *last.ancestors)}
        layers = tuple(expert_layers(model.module)) if model.meshes.experts else ()
        tokens = statistics.fmean(each.tokens for each in ranks) * mesh.grid.sequence_size
        return link_advice.Run(
            Outline(units, kept, model.whole_bytes, layers),
            self._config,
            nodes=mesh.size // mesh.ranks_per_node,
            ranks_per_node=mesh.ranks_per_node,
            rows=mesh.grid.model_size,
            micro_batches=micro_batches,
            tokens=round(tokens / micro_batches),
            spare_bytes=min(each.spare_bytes for each in ranks),
            consents={} if self._is_tested else {"zero_allow_untested_optimizer": True},
        )

    def _say_findings(self, number: int) -> None:
        before, self._said_at = self._said_at, {}
        for finding in self.findings:
            key = finding.cause, frozenset(finding.ranks)
            said_at = before.get(key, -math.inf)
            if abs(number - said_at) >= (self._config.steps_per_print or _REPEAT_AFTER):
                log.warn(f"step {number}: {finding.text}")
                said_at = number
            self._said_at[key] = int(said_at)

    def stats(self) -> dict[str, Any]:
        return self.figures | {"findings": [each._asdict() for each in self.findings]}


def _in_tensor_group() -> contextlib.AbstractContextManager[None]:
    return stopwatch.awaiting(_DTENSORS)


def _per_step(calls: _Calls) -> dict[Channel, float]:
    seconds: dict[Channel, float] = defaultdict(float)
    steps = 1 + max((age for age, _ in calls), default=0)
    for (_, channel), each in sorted(calls.items()):  # so that all ranks round alike
        seconds[channel] += sum(each) / steps
    return seconds


def _metrics(findings: list[Finding]) -> dict[str, float]:
    late = next((each.ranks[0] for each in findings if each.ranks), -1)
    link = sum(each.seconds for each in findings if each.cause == "link")
    return {"slow_rank": late, "slow_link_ms": 1000 * link}


def _line(rates: dict[str, float], mean: dict[str, float], memory: dict[str, int]) -> str:
    speed = ", ".join(
        f"{rate:,.{0 if rate >= 100 else 2}f} {key.removesuffix('_per_second')}/s"
        for key, rate in rates.items()
    )
    times = ", ".join(f"{part} {1000 * mean[part]:.1f} ms" for part in PARTS)
    held = ", ".join(f"{kind} {size / 1e6:.1f}" for kind, size in memory.items() if size)
    return (
        f"{speed}; {times}; waited {1000 * mean[COMMUNICATION]:.1f} ms for communication; "
        f"sent {mean['bytes_inside_node'] / 1e6:.1f} MB inside the node, "
        f"{mean['bytes_across_nodes'] / 1e6:.1f} MB across nodes; MB held: {held}"
    )
