"""Reading and writing the learning rates of an optimizer's parameter groups, for the schedules."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from zeropp.config.precedence import same
from zeropp.optim.combined import parts_of

# For each parameter group: the rate that a schedule last wrote, and its rate before any schedule.
_scheduled = weakref.WeakKeyDictionary[Optimizer, list[tuple[float, float]]]()


def unscheduled_rates(optimizer: Optimizer) -> list[float]:
    """Return each parameter group's rate as the script set it, before any schedule moved it."""
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    for number, (written, before) in enumerate(_scheduled.get(optimizer, [])[: len(rates)]):
        if same(rates[number], written):
            rates[number] = before
    return rates


def set_rates(rates: Iterable[tuple[dict[str, Any], Any]]) -> None:
    """Set each parameter group's rate. A tensor is filled in place, for a captured step's sake."""
    filled: dict[int, float] = {}
    for group, rate in rates:
        if not torch.is_tensor(tensor := group.get("lr")):
            group["lr"] = rate
        elif filled.setdefault(id(tensor), float(rate)) == float(rate):
            tensor.fill_(float(rate))
        else:  # groups that inherit the optimizer's tensor share it, but now need different rates
            group["lr"] = torch.full_like(tensor, float(rate))


def write_rates(optimizer: Optimizer, rates: Sequence[float], unscheduled: list[float]) -> None:
    """Set a schedule's `rates`, and remember the `unscheduled` rates that it began from."""
    set_rates(zip(optimizer.param_groups, rates, strict=True))
    _scheduled[optimizer] = list(zip(rates, unscheduled, strict=False))


def common_rate(optimizer: Optimizer) -> float | None:
    """Return the rate of the parameter groups that set none, or None if each sets its own."""
    rates = unscheduled_rates(optimizer)
    if any("use_muon" in group for group in optimizer.param_groups):
        return None  # Muon's rate and Adam's are on different scales
    if all(same(rate, rates[0]) for rate in rates):
        return rates[0]
    inner = getattr(optimizer, "optimizer", optimizer)  # an engine's optimizer wraps the script's
    defaults = {float(getattr(part, "defaults", {}).get("lr") or 0) for part in parts_of(inner)}
    return next((r for r in rates if len(defaults) == 1 and same(r, *defaults)), None)


def peaks(optimizer: Optimizer, peak: float) -> list[float]:
    """Return each parameter group's highest rate, under a schedule given one `peak` for all."""
    rates, common = unscheduled_rates(optimizer), common_rate(optimizer)
    if any(same(rate, peak) for rate in rates):  # then `peak` is meant for the groups at that rate
        common = peak
    return [peak if same(rate, common) else rate for rate in rates]
