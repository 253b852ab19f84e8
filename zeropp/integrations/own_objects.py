"""An optimizer or scheduler that the script built, under a framework whose config names one too.

Frameworks then refuse both, or use the config's. Here the script's is used, since only it knows
its groups, provided that the config says nothing else. See Note [Who decides].
"""

import inspect
import itertools
from typing import Any

import torch
from torch.optim import Optimizer

from zeropp import log
from zeropp.config.kinds import value_at
from zeropp.config.precedence import (
    Statement,
    choose,
    disagreement,
    peak_key,
    same,
    stated,
    type_of,
)
from zeropp.optim.combined import parts_of
from zeropp.optim.group_rates import common_rate, set_rates


def prefer_optimizer(config: dict[str, Any], optimizer: Optimizer, source: str) -> None:
    """Take the config's optimizer out of it, and give `optimizer` what it left at its defaults."""
    parts, peak = parts_of(optimizer), peak_key(config)
    if peak and (rate := common_rate(optimizer)) is not None:
        theirs = Statement(f"the lr of {source}", rate, _default(parts[0], "lr"))
        choose(stated(config, peak), theirs)
    if (kind := type_of(config, "optimizer")) is None:
        return
    fix, names = _fix("optimizer"), [type(part).__name__ for part in parts]
    # The config's Adam and AdamW are one optimizer, of which there are many classes.
    if kind.lower().replace("adamw", "adam") not in " ".join(names).lower():
        raise disagreement(
            stated(config, "optimizer.type"), Statement(source, " and ".join(names)), fix
        )
    for name in value_at(config, "optimizer.params") or ():
        ours = stated(config, f"optimizer.params.{name}")
        owners = [part for part in parts if name in part.defaults]
        if not ours.is_given or (name == "lr" and peak):
            continue
        if not owners:
            log.warn_once(f"optimizer.params.{name} has no effect: {source} takes its place.")
        elif not any(same(_plain(group[name]), ours.value) for group in _groups(owners, name)):
            for part in owners:
                _adopt(part, name, ours, source)
    del config["optimizer"]


def _adopt(optimizer: Optimizer, name: str, ours: Statement, source: str) -> None:
    """Give the config's value to the groups that have the default of the optimizer's class."""
    default, values = _default(optimizer, name), [group[name] for group in optimizer.param_groups]
    if name == "lr" and "initial_lr" in optimizer.param_groups[0]:  # a scheduler has taken it
        default, values = None, [group["initial_lr"] for group in optimizer.param_groups]
    inherits = [same(_plain(value), default) for value in values]
    if not any(inherits):
        choose(ours, Statement(f"the {name} of {source}", _plain(values[0])), _fix("optimizer"))
    elif name == "lr":
        set_rates((g, ours.value) for g in itertools.compress(optimizer.param_groups, inherits))
    else:
        for group in itertools.compress(optimizer.param_groups, inherits):
            group[name] = ours.value


def prefer_scheduler(config: dict[str, Any], scheduler: Any, source: str) -> None:
    """Take the config's scheduler out of it, unless that is another schedule."""
    if (kind := type_of(config, "scheduler")) is None:
        return
    fix, name = _fix("scheduler"), type(scheduler).__name__
    if kind != name:
        raise disagreement(stated(config, "scheduler.type"), Statement(source, name), fix)
    for param in value_at(config, "scheduler.params") or ():
        ours = stated(config, f"scheduler.params.{param}")
        if ours.is_given and hasattr(scheduler, param):
            choose(ours, Statement(f"the {param} of {source}", getattr(scheduler, param)), fix)
        elif ours.is_given:
            log.warn_once(f"scheduler.params.{param} has no effect: {source} takes its place.")
    del config["scheduler"]


def _fix(block: str) -> str:
    return f"Remove the config's \"{block}\" block, or the script's own {block}"


def _groups(optimizers: list[Optimizer], name: str) -> list[dict[str, Any]]:
    return [group for each in optimizers for group in each.param_groups if name in group]


def _default(optimizer: Optimizer, name: str) -> Any:
    parameter = inspect.signature(type(optimizer)).parameters.get(name)
    return None if parameter is None else parameter.default


def _plain(value: Any) -> Any:
    return value.tolist() if torch.is_tensor(value) else value
