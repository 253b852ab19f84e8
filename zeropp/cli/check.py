"""`zeropp check`: say what a config does, what it ignores and why, with no GPU."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

import torch

from zeropp.config import Config, read_config
from zeropp.config.findings import Findings
from zeropp.config.review import BATCH_KEYS, review
from zeropp.errors import ConfigError, ZeroppError
from zeropp.estimate.configs import smaller_batch_advice
from zeropp.optim.factory import build_optimizer, check_optimizer
from zeropp.optim.schedules import build_scheduler
from zeropp.plan.idle import idle_settings
from zeropp.plan.policy import choose_policy, hops_for, hpz_size

_LARGEST_NODE = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a DeepSpeed config file")
    parser.add_argument("--ranks", type=int, default=1, help="ranks in all (default: 1)")
    parser.add_argument("--ranks-per-node", type=int, help="(default: as many as fit, up to 8)")
    parser.add_argument("--all", action="store_true", help="list the defaults in effect too")


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.ranks <= 2**20:
        print(f"--ranks is {args.ranks}, but it should be from 1 to {2**20}.", file=sys.stderr)
        return 2
    per_node = args.ranks_per_node
    if per_node is not None and (per_node < 1 or args.ranks % per_node):
        print(f"--ranks-per-node is {per_node}, but it should divide --ranks.", file=sys.stderr)
        return 2
    try:
        config, found = _review(args.config, args.ranks, per_node or _LARGEST_NODE)
        per_node = config.zeropp.ranks_per_node or per_node or _usual_node(config, args.ranks)
        hops = hops_for(config, 0, args.ranks, per_node)
        policy = choose_policy(config, hops, per_node, "cpu")
        found.ignored |= idle_settings(config, policy)
        if not any(key.startswith(("optimizer.", "scheduler.")) for key in found.auto):
            _try_building(config)
        batch_is_known = "train_batch_size" in config.model_fields_set
        if not batch_is_known and set(BATCH_KEYS).isdisjoint(found.auto):
            review(args.config, args.ranks, allow_auto=False)
    except ZeroppError as error:
        print(error, file=sys.stderr)
        return 1
    settings = dict(_flatten(config.model_dump(exclude_unset=not args.all)))
    # The two settings whose defaults surprise people most are always shown.
    settings.setdefault("gradient_clipping", config.gradient_clipping)
    settings.setdefault("zero_optimization.stage", config.zero_optimization.stage)
    if loco := config.zero_optimization.zeropp_loco_param:  # an empty block turns it on
        settings.update(_flatten(loco.model_dump(), "zero_optimization.zeropp_loco_param."))
    unknown = {*found.ignored, *found.auto, *([] if batch_is_known else BATCH_KEYS[:2])}
    _section(
        f"In effect on {args.ranks} ranks, {per_node} a node" if hops else "In effect on 1 rank",
        {key: json.dumps(value) for key, value in settings.items() if key not in unknown},
    )
    _section('Left as "auto", for Trainer or accelerate to fill in', dict.fromkeys(found.auto, ""))
    limits = _limits(config, args.ranks, per_node)
    _section("Limits", {key: why for key, why in limits if key not in found.ignored})
    _section("Ignored", found.ignored)
    return 0


def _review(path: str, ranks: int, per_node: int) -> tuple[Config, Findings]:
    given = read_config(path)
    try:
        return review(given, ranks, allow_auto=True)
    except ConfigError as error:
        advice = smaller_batch_advice(given, ranks, range(2, per_node + 1))
        raise ConfigError(f"{error}{advice}") from None


def _limits(config: Config, ranks: int, per_node: int) -> Iterator[tuple[str, str]]:
    """What a setting changes without any sign at run time, or needs of the model."""
    if (size := config.tensor_size) > 1:
        yield (
            "tensor_parallel",
            f"the model needs a plan, and heads that {size} divides: zeropp estimate checks both",
        )
        batches = f"{size} ranks share a micro-batch, so the job works on {ranks // size} at once"
        slow = f". Every layer waits for the network: use at most {per_node}, a node's ranks"
        yield "tensor_parallel.autotp_size", batches + slow * (size > per_node)
    for name in ("gradient_bits", "weight_delta_bits"):
        if getattr(config.zeropp, name) in (2, 3):
            yield (
                f"zeropp.{name}",
                "exact zeros become noise, so masked weights drift: 4 keeps them",
            )


def _usual_node(config: Config, ranks: int) -> int:
    """The largest node of up to 8 ranks whose edge cuts no group unevenly."""
    groups = hpz_size(config), config.shard_size(1) or 1, config.expert_size, config.tensor_size
    sizes = (n for n in range(1, _LARGEST_NODE + 1) if ranks % n == 0)
    return max(n for n in sizes if all(0 in (n % g, g % n) for g in groups))


def _try_building(config: Config) -> None:
    """The optimizer and the scheduler check their own arguments best."""
    if config.optimizer is None:
        return
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    optimizer = build_optimizer(config, model.parameters(), model)
    check_optimizer(config, optimizer, from_client=False)
    # A list has a value for each of the model's groups, which are not known here.
    if config.scheduler and not any(isinstance(v, list) for v in config.scheduler.params.values()):
        build_scheduler(config.scheduler.type, config.scheduler.params, optimizer)


def _flatten(block: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in block.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _section(title: str, rows: dict[str, str]) -> None:
    if rows:
        width = max(map(len, rows))
        print(f"{title}:")
        for key in sorted(rows):
            print(f"  {key:<{width}}  {rows[key]}".rstrip())
