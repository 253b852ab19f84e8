"""DeepSpeed's learning-rate schedules, with its arguments and its curves."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from zeropp import log
from zeropp.config.params import PEAK_RATES
from zeropp.config.precedence import same
from zeropp.errors import ConfigError
from zeropp.optim import group_rates

Rates = float | Sequence[float]
_USUAL_RATE = 1e-3  # the default of nearly every optimizer


class _Schedule:
    """A rate for each parameter group, as a function of `last_batch_iteration`.

    That counter is -1 for the first update, and `step()` follows each update.
    """

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        self._unscheduled = group_rates.unscheduled_rates(optimizer)
        self.step(last_batch_iteration)

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return self._last_lr

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        self._last_lr = self.get_lr()
        group_rates.write_rates(self.optimizer, self._last_lr, self._unscheduled)

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, int]) -> None:
        self.step(sd["last_batch_iteration"])


def _per_group(optimizer: Optimizer, name: str, rates: Rates) -> list[float]:
    groups = optimizer.param_groups
    if not isinstance(rates, Sequence):
        return [float(rates)] * len(groups)
    if len(rates) != len(groups):
        raise ConfigError(
            f"{name} has {len(rates)} values, but the optimizer has {len(groups)} groups. "
            "Give one value, or one for each group."
        )
    return [float(rate) for rate in rates]


def _peaks(optimizer: Optimizer, name: str, peak: Rates | None) -> list[float]:
    """Return each parameter group's highest rate.

    With no `peak`, that is the rate that the script set. A single number applies only to the
    parameter groups that have no rate of their own.
    """
    if peak is None:
        return group_rates.unscheduled_rates(optimizer)
    if isinstance(peak, Sequence):
        return _per_group(optimizer, name, peak)
    peaks = group_rates.peaks(optimizer, float(peak))
    if float(peak) not in peaks:
        log.warn_once(
            f"{name} has no effect: each group has a rate of its own, and peaks at that. To "
            f"replace them, give {name} a list."
        )
    return peaks


def _floors(lows: list[float], peaks: list[float], peak: Rates | None) -> list[float]:
    """Return `lows`, capped so that a parameter group with its own peak never starts above it."""
    if peak is None or isinstance(peak, Sequence):
        return lows
    pairs = zip(lows, peaks, strict=True)
    return [low if same(high, float(peak)) else min(low, high) for low, high in pairs]


def _require_at_least(lowest: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if size < lowest:
            raise ConfigError(f"{name} is {size}, but it should be at least {lowest}.")


class WarmupLR(_Schedule):
    """Rise from `warmup_min_lr` to `warmup_max_lr`, and stay there."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        if warmup_type not in ("log", "linear"):
            raise ConfigError(f'warmup_type is {warmup_type!r}. Use "log" or "linear".')
        _require_at_least(0, warmup_num_steps=warmup_num_steps)
        lows = _per_group(optimizer, "warmup_min_lr", warmup_min_lr)
        self.max_lrs = _peaks(optimizer, "warmup_max_lr", warmup_max_lr)
        self.min_lrs = _floors(lows, self.max_lrs, warmup_max_lr)
        self.warmup_num_steps = max(2, warmup_num_steps)
        self.warmup_type = warmup_type
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        height = self._height(self.last_batch_iteration)
        pairs = zip(self.min_lrs, self.max_lrs, strict=True)
        return [low + (high - low) * height for low, high in pairs]

    def _height(self, i: int) -> float:
        """How far the rate is on its way from the lowest to the highest."""
        if i < 0:
            return 0.0
        if i >= self.warmup_num_steps:
            return 1.0
        if self.warmup_type == "linear":
            return i / self.warmup_num_steps
        return math.log(i + 1) / math.log(self.warmup_num_steps)


class WarmupDecayLR(WarmupLR):
    """Warm up, then fall in a straight line to `warmup_min_lr` at `total_num_steps`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        _require_at_least(0, total_num_steps=total_num_steps)
        self.total_num_steps = total_num_steps
        super().__init__(
            optimizer,
            warmup_min_lr,
            warmup_max_lr,
            warmup_num_steps,
            warmup_type,
            last_batch_iteration,
        )

    def _height(self, i: int) -> float:
        if i < self.warmup_num_steps:
            return super()._height(i)
        span = max(1, self.total_num_steps - self.warmup_num_steps)
        return max(0.0, (self.total_num_steps - i) / span)


class WarmupCosineLR(WarmupLR):
    """Warm up to the optimizer's own rates, then follow half a cosine down."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: Rates = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 1e-4,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        _require_at_least(0, total_num_steps=total_num_steps)
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio = warmup_min_ratio
        self.cos_min_ratio = cos_min_ratio
        super().__init__(optimizer, 0.0, None, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float]:
        starts = _per_group(self.optimizer, "warmup_min_ratio", self.warmup_min_ratio)
        return [high * self._ratio(start) for high, start in zip(self.max_lrs, starts, strict=True)]

    def _ratio(self, start: float) -> float:
        """Return the present rate as a fraction of the peak, if warm-up began at `start` of it."""
        i = self.last_batch_iteration
        if i < 0:
            return 0.0
        if i < self.warmup_num_steps:
            return start + (1 - start) * self._height(i)
        span = max(1, self.total_num_steps - self.warmup_num_steps)
        progress = min(1.0, (i - self.warmup_num_steps + 1) / span)
        wave = (1 + math.cos(math.pi * progress)) / 2
        return self.cos_min_ratio + (1 - self.cos_min_ratio) * wave


class LRRangeTest(_Schedule):
    """Raise the rate without end, to find where training diverges."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: Rates = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        _require_at_least(1, lr_range_test_step_size=lr_range_test_step_size)
        self.min_lrs = _per_group(optimizer, "lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size = lr_range_test_step_size
        self.step_rate = lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        if self.staircase:
            intervals = math.floor(intervals)
        return [rate * (1 + self.step_rate * intervals) for rate in self.min_lrs]


class OneCycle(_Schedule):
    """Take the rate up and down once, and momentum down and up; then decay."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: Rates,
        cycle_max_lr: Rates,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: Rates = 0.8,
        cycle_max_mom: Rates = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        if cycle_second_step_size is None:
            cycle_second_step_size = cycle_first_step_size
        if cycle_second_stair_count is None:
            cycle_second_stair_count = cycle_first_stair_count
        _require_at_least(1, cycle_first_step_size=cycle_first_step_size)
        _require_at_least(
            0,
            cycle_second_step_size=cycle_second_step_size,
            cycle_first_stair_count=cycle_first_stair_count,
            cycle_second_stair_count=cycle_second_stair_count,
            decay_step_size=decay_step_size,
        )
        if (decay_lr_rate or decay_mom_rate) and not decay_step_size:
            log.warn_once("OneCycle's decay rates have no effect until decay_step_size is set.")
        self.cycle_momentum = cycle_momentum and any("betas" in g for g in optimizer.param_groups)
        if cycle_momentum and not self.cycle_momentum:
            log.warn_once(
                "OneCycle leaves this optimizer's momentum alone: as in DeepSpeed, it cycles only "
                "`betas`. Set cycle_momentum to false, or use torch's OneCycleLR."
            )
        self._up = (cycle_first_step_size, cycle_first_stair_count)
        self._down = (cycle_second_step_size, cycle_second_stair_count)
        peaks = _peaks(optimizer, "cycle_max_lr", cycle_max_lr)
        lows = _floors(_per_group(optimizer, "cycle_min_lr", cycle_min_lr), peaks, cycle_max_lr)
        self._lr: dict[str, Rates] = {"cycle_min_lr": lows, "cycle_max_lr": peaks}
        self._momentum = {"cycle_min_mom": cycle_min_mom, "cycle_max_mom": cycle_max_mom}
        self.decay_lr_rate, self.decay_mom_rate = decay_lr_rate, decay_mom_rate
        self.decay_step_size = decay_step_size
        super().__init__(optimizer, last_batch_iteration)

    def _position(self) -> tuple[float, float]:
        """The height within the cycle, and the decay intervals since its end."""
        done = self.last_batch_iteration + 1
        left = self._up[0] + self._down[0] - done
        if left <= 0:
            return 0.0, -left / self.decay_step_size if self.decay_step_size else 0.0
        steps, (size, stairs) = (done, self._up) if done <= self._up[0] else (left, self._down)
        return (steps * stairs // size / stairs if stairs else steps / size), 0.0

    def _bounds(self, given: dict[str, Rates]) -> Iterator[tuple[float, ...]]:
        """Return the lowest and the highest value for each parameter group."""
        return zip(*(_per_group(self.optimizer, *each) for each in given.items()), strict=True)

    def get_lr(self) -> list[float]:
        height, intervals = self._position()
        decay = 1 + self.decay_lr_rate * intervals
        return [(low + (high - low) * height) / decay for low, high in self._bounds(self._lr)]

    def get_mom(self) -> list[tuple[float, ...]] | None:
        """Return each parameter group's betas, or None if they are not cycled."""
        if not self.cycle_momentum:
            return None
        groups = self.optimizer.param_groups
        height, intervals = self._position()
        growth = 1 + self.decay_mom_rate * intervals
        return [
            ((high - (high - low) * height) * growth, *group.get("betas", ())[1:])
            for group, (low, high) in zip(groups, self._bounds(self._momentum), strict=True)
        ]

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        for group, betas in zip(self.optimizer.param_groups, self.get_mom() or (), strict=False):
            if "betas" in group:
                group["betas"] = betas


_SCHEDULES = {
    cls.__name__: cls for cls in (LRRangeTest, OneCycle, WarmupLR, WarmupDecayLR, WarmupCosineLR)
}
VALID_LR_SCHEDULES = list(_SCHEDULES)


def build_scheduler(type: str, params: dict[str, Any], optimizer: Optimizer) -> Any:
    """Build the schedule that a validated config names: one of this file's, or one of torch's."""
    schedule: Any = _SCHEDULES.get(type) or getattr(torch.optim.lr_scheduler, type)
    key = PEAK_RATES.get(type, "")
    if isinstance(params.get(key), int | float):
        _warn_of_replaced_rate(optimizer, key, params[key])
    try:
        if key and type not in _SCHEDULES:
            params = params | {key: _peaks(optimizer, key, params[key])}
        return schedule(optimizer, **params)
    except (TypeError, ValueError, KeyError) as error:
        raise ConfigError(f"scheduler.params do not suit {type}: {error}") from error


def _warn_of_replaced_rate(optimizer: Optimizer, key: str, peak: float) -> None:
    rate = group_rates.common_rate(optimizer)
    is_known = any(same(peak, each) for each in group_rates.unscheduled_rates(optimizer))
    if not is_known and rate not in (None, _USUAL_RATE):
        log.warn_once(f"scheduler.params.{key}, {peak:g}, replaces the optimizer's lr of {rate:g}.")
