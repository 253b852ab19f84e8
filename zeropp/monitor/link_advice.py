"""The settings that would spare a slow link, from the same plans as `zeropp estimate`."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from zeropp.comm.stopwatch import Channel
from zeropp.config import Config
from zeropp.config.review import BATCH_KEYS, review
from zeropp.errors import ConfigError
from zeropp.estimate import expert_sizes, tally
from zeropp.estimate.advice import LOCO, at_stage
from zeropp.estimate.configs import Settings
from zeropp.estimate.outline import Outline

_WORTHWHILE = 0.8  # the most that a setting may leave of the bytes
_NOT_ABOUT_BYTES = {"optimizer", "scheduler", "compile", "tensorboard", "csv_monitor", "wandb"}


class Run(NamedTuple):
    """What the advice must fit."""

    outline: Outline
    config: Config
    nodes: int
    ranks_per_node: int  # of one row of the grid
    rows: int
    micro_batches: int
    tokens: int  # of a micro-batch; 0 if unknown
    spare_bytes: float  # on the fullest device
    consents: Settings  # the keys without which its optimizer would be refused above stage 0


class _Option(NamedTuple):
    change: Settings
    share: float  # of the bytes that the link carries now
    more_on_device: int = 0
    more_on_host: int = 0


def advise(run: Run, channel: Channel) -> tuple[str, tuple[Settings, ...]]:
    """Return what to say, and the settings that it names. Exact ones come first."""
    if channel.cargo in ("sequences", "tensors"):
        return _for_groups(run, channel), ()
    if channel.cargo == "local steps":
        return _for_local_steps(run)
    planner = _Planner(run, channel.crosses_nodes)
    exact = planner.best(_exact_changes(run, channel.crosses_nodes), 1.0)
    named = [(exact, "It adds no error.")] if exact else []
    if channel.crosses_nodes:  # codecs gain nothing inside a node
        bases = [exact.change, {}] if exact else [{}]
        for kind in _lossy_changes(run):
            changes = (_merged(base, change) for change in kind for base in bases)
            if lossy := planner.best(changes, exact.share if exact else 1.0):
                named.append((lossy, _LOSSY))
                break
    lines = [f"{_describe(option)} {caveat}" for option, caveat in named]
    if not exact:
        lines.append(planner.larger_batches())
    return "".join(f"\n  {line}" for line in lines), tuple(option.change for option, _ in named)


_LOSSY = "It is lossy: compare a short run's loss with this one's."


def _describe(option: _Option) -> str:
    more = {"a rank": option.more_on_device, "of the host for each rank": option.more_on_host}
    costs = [f"{size / 1e6:,.0f} MB more {where}" for where, size in more.items() if size >= 1e6]
    memory = f", for {' and '.join(costs)}" if costs else ""
    return f"With {_as_text(option.change)} it would carry {option.share:.0%} of the bytes{memory}."


def _as_text(change: Settings) -> str:
    return json.dumps(change)[1:-1]


def _exact_changes(run: Run, across_nodes: bool) -> Iterator[Settings]:
    """The least intrusive first."""
    zero, per_node = run.config.zero_optimization, run.ranks_per_node
    if across_nodes and per_node > 1:
        once = {"zeropp": {"cross_node_every": "step"}}
        hpz = {"zero_optimization": {"zero_hpz_partition_size": per_node}}
        yield from (once, hpz, hpz | once, {"zeropp": {"shard_size": "node"}})
    if zero.offload_param.device == "none":  # which needs stage 3
        yield from (at_stage(stage) for stage in (2, 1) if stage < zero.stage)
        if across_nodes and zero.stage == 3:
            yield at_stage(2, cross_node_every="step")
    layers = run.outline.expert_layers
    if layers and run.tokens and run.config.expert_size > 1:
        common = math.gcd(run.nodes * per_node, *(layer.experts for layer in layers))
        yield from (expert_sizes.in_groups(n) for n in range(1, common + 1) if common % n == 0)


def _lossy_changes(run: Run) -> Iterator[list[Settings]]:
    """Kinds of change, the mildest first. Only the first kind that helps is named."""
    zero = run.config.zero_optimization
    sharded = {} if zero.stage else at_stage(1) | run.consents
    loco = {"zero_optimization": {} if zero.zeropp_loco_param else LOCO}
    deltas = {"zeropp": {"weight_delta_bits": run.config.zeropp.weight_delta_bits or 4}}
    # Deltas need a replica in each node, for which there may be no room.
    no_replica = {"zero_optimization": {"zero_quantized_weights": True}}
    plain = _merged(no_replica, {"zero_optimization": {"zero_quantized_gradients": True}})
    if not run.config.zeropp.local_steps:
        yield [_merged(sharded, _merged(loco, deltas))]
        yield [_merged(sharded, each) for each in (_merged(loco, no_replica), plain)]
        if run.nodes == 2:  # more groups cost more loss
            yield [{"zeropp": {"local_steps": {"every": 2, "bits": 1}}}]
        yield [{"zeropp": {"gradient_bits": 2}}]


def _merged(first: Settings, second: Settings) -> Settings:
    both = (key for key in first.keys() & second.keys() if isinstance(first[key], dict))
    return first | second | {key: _merged(first[key], second[key]) for key in both}


def _not_yet_in(change: Settings, current: Settings) -> Settings:
    """The part of `change` that `current` does not have already."""
    news: Settings = {}
    for key, value in change.items():
        if isinstance(value, dict) and isinstance(current.get(key), dict):
            if inner := _not_yet_in(value, current[key]):
                news[key] = inner
        elif value != current.get(key):
            news[key] = value
    return news


class _Planner:
    def __init__(self, run: Run, across_nodes: bool) -> None:
        self._run, self._across_nodes = run, across_nodes
        skipped: Any = _NOT_ABOUT_BYTES | {*BATCH_KEYS}
        self._settings = run.config.model_dump(exclude_unset=True, exclude=skipped)
        self._settings.get("zeropp", {}).pop("ranks_per_node", None)  # the row's takes its place
        self._now = self._estimate({})

    def _estimate(self, change: Settings, **differences: Any) -> tally.Estimate:
        """Plan the run with `differences`. Raises for settings that `initialize` would refuse."""
        run, (_, micro_batch, steps) = self._run._replace(**differences), BATCH_KEYS
        settings = _merged(self._settings, change) | {micro_batch: 1, steps: run.micro_batches}
        ranks = run.nodes * run.ranks_per_node
        config, _ = review(settings, ranks, allow_auto=True, model_size=run.rows)
        return tally.estimate(run.outline, config, run.nodes, run.ranks_per_node, tokens=run.tokens)

    def _share(self, found: tally.Estimate) -> float:
        before, after = (
            each.bytes_across_nodes if self._across_nodes else each.bytes_inside_node
            for each in (self._now, found)
        )
        return after / before if before else 1.0

    def best(self, changes: Iterator[Settings], to_beat: float) -> _Option | None:
        """Of the `changes` that fit, a later one wins only if it sends clearly less."""
        best, current = None, self._run.config.model_dump()
        for change in (_not_yet_in(each, current) for each in changes):
            try:
                found = self._estimate(change)
            except ConfigError:
                continue
            share, more = self._share(found), found.peak_on_device - self._now.peak_on_device
            if share < _WORTHWHILE * to_beat and more <= max(self._run.spare_bytes, 0):
                on_host = found.peak_on_host - self._now.peak_on_host
                best, to_beat = _Option(change, share, more, on_host), share
        return best

    def larger_batches(self) -> str:
        """Say which kind of larger batch sends less for each sample. Experts' tokens never do."""
        run = self._run
        doubled = {
            "gradient_accumulation_steps": self._estimate({}, micro_batches=2 * run.micro_batches),
            "micro-batch, if that fits,": self._estimate({}, tokens=2 * run.tokens),
        }
        for what, found in doubled.items():
            if (share := self._share(found) / 2) < _WORTHWHILE:
                return (
                    f"With twice the {what} it would carry {share:.0%} of the bytes for each "
                    "sample. That doubles the batch."
                )
        return "No exact setting that fits would help much, and neither would a larger batch."


def _for_groups(run: Run, channel: Channel) -> str:
    if channel.cargo == "sequences":
        key, size = "sequence_parallel_size", run.config.sequence_parallel_size
    else:
        key, size = "tensor_parallel.autotp_size", run.config.tensor_size
    return (
        f"\n  It carries the activations that a group exchanges. Lower {key} from {size}; "
        "recompute, zeropp.tile_tokens and zeropp.offload_activations make room for that."
        + f" A size that divides {run.ranks_per_node} stays inside a node."
        * channel.crosses_nodes
    )


def _for_local_steps(run: Run) -> tuple[str, tuple[Settings, ...]]:
    local = run.config.zeropp.local_steps
    assert local is not None
    every = 2 * local.every
    # A message must arrive within `delay` steps, however seldom one is sent.
    change = {
        "zeropp": {"local_steps": {"every": every, "delay": min(2 * local.delay or 1, every)}}
    }
    return f"\n  {_describe(_Option(change, 0.5))} {_LOSSY}", (change,)
