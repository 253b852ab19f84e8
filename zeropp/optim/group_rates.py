"""Reading and writing the learning rates of an optimizer's groups, for the schedules."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from zeropp.config.precedence import same
from zeropp.optim.combined import parts_of

# For each group, the rate that a schedule last wrote, and the rate that it had before any did.
_scheduled = weakref.WeakKeyDictionary[Optimizer, list[tuple[float, float]]]()


def unscheduled_rates(optimizer: Optimizer) -> list[float]:
    """Each group's rate as the script set it, which an earlier schedule may have moved since."""
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    for number, (written, before) in enumerate(_scheduled.get(optimizer, [])[: len(rates)]):
        if same(rates[number], written):
            rates[number] = before
    return rates


def set_rates(rates: Iterable[tuple[dict[str, Any], Any]]) -> None:
    """Give each group its rate. A tensor is filled in place: a captured step holds on to it."""
    filled: dict[int, float] = {}
    for group, rate in rates:
        if not torch.is_tensor(tensor := group.get("lr")):
            group["lr"] = rate
        elif filled.setdefault(id(tensor), float(rate)) == float(rate):
            tensor.fill_(float(rate))
        else:  # groups that inherit the optimizer's tensor share it, and their rates have parted
            group["lr"] = torch.full_like(tensor, float(rate))


def write_rates(optimizer: Optimizer, rates: Sequence[float], unscheduled: list[float]) -> None:
    """Set the rates of a schedule that began from the `unscheduled` ones."""
    set_rates(zip(optimizer.param_groups, rates, strict=True))
    _scheduled[optimizer] = list(zip(rates, unscheduled, strict=False))


def common_rate(optimizer: Optimizer) -> float | None:
    """The rate of the groups that have none of their own. None if each has its own."""
    rates = unscheduled_rates(optimizer)
    if any("use_muon" in group for group in optimizer.param_groups):
        return None  # Muon's rate and Adam's are on different scales
    if all(same(rate, rates[0]) for rate in rates):
        return rates[0]
    inner = getattr(optimizer, "optimizer", optimizer)  # an engine's optimizer wraps the script's
    defaults = {float(getattr(part, "defaults", {}).get("lr") or 0) for part in parts_of(inner)}
    return next((r for r in rates if len(defaults) == 1 and same(r, *defaults)), None)


def peaks(optimizer: Optimizer, peak: float) -> list[float]:
    """Each group's highest rate under a schedule that was given one `peak` for all."""
    rates, common = unscheduled_rates(optimizer), common_rate(optimizer)
    if any(same(rate, peak) for rate in rates):  # then it names the rate of those groups
        common = peak
    return [peak if same(rate, common) else rate for rate in rates]
