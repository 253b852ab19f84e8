"""`zeropp check`: say what a config does, what it ignores and why, with no GPU."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

import torch

from zeropp.config import Config
from zeropp.config.review import BATCH_KEYS, review
from zeropp.errors import ZeroppError
from zeropp.optim.factory import build_optimizer, check_optimizer
from zeropp.optim.schedules import build_scheduler


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a DeepSpeed config file")
    parser.add_argument("--ranks", type=int, default=1, help="ranks in all (default: 1)")
    parser.add_argument("--all", action="store_true", help="list the defaults in effect too")


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.ranks <= 2**20:
        print(f"--ranks is {args.ranks}, but it should be from 1 to {2**20}.", file=sys.stderr)
        return 2
    try:
        config, found = review(args.config, args.ranks, allow_auto=True)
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
        f"In effect on {args.ranks} rank{'s' * (args.ranks > 1)}",
        {key: json.dumps(value) for key, value in settings.items() if key not in unknown},
    )
    _section('Left as "auto", for Trainer or accelerate to fill in', dict.fromkeys(found.auto, ""))
    _section("Ignored", found.ignored)
    return 0


def _try_building(config: Config) -> None:
    """The optimizer and the scheduler check their own arguments best."""
    if config.optimizer is None:
        return
    optimizer = build_optimizer(config, [torch.nn.Parameter(torch.zeros(1))])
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
