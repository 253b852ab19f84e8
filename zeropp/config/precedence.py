"""One value for a setting that both the config and a framework state.

Note [Who decides]
Trainer, accelerate and Lightning have arguments for things that a config can set too. Each side
makes a `Statement`. One that is absent, "auto" or at its default yields to the other. Two that
were both given must agree, unless the script made one after set-up, and then that one wins.
"""

import math
from collections.abc import Container
from typing import Any, NamedTuple

from zeropp.config.findings import show
from zeropp.config.kinds import default_of, value_at
from zeropp.config.params import OPTIMIZERS, PEAK_RATES, SCHEDULERS
from zeropp.config.review import BATCH_KEYS
from zeropp.config.values import is_auto, number_if_written_as_one, zero_if_unlimited
from zeropp.errors import ConfigError

TOTAL_BATCH, MICRO_BATCH, ACCUMULATION = BATCH_KEYS
CLIPPING = "gradient_clipping"


class Statement(NamedTuple):
    """What one side says of a setting. A `value` of None says nothing."""

    name: str
    value: Any
    default: Any = None
    later: bool = False

    @property
    def is_silent(self) -> bool:
        return self.value is None or is_auto(self.value)

    @property
    def is_given(self) -> bool:
        return not self.is_silent and (self.later or not same(self.value, self.default))


def same(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    first, second = number_if_written_as_one(first), number_if_written_as_one(second)
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-6)  # a rate may have been an fp32 tensor
    return str(first).strip().lower() == str(second).strip().lower()


def stated(config: dict[str, Any], key: str) -> Statement:
    """What an unvalidated config says under a dotted key."""
    value = number_if_written_as_one(value_at(config, key))
    value = zero_if_unlimited(value) if key == CLIPPING else value
    return Statement(f"the config's {key}", value, default_of(key))


def choose(ours: Statement, theirs: Statement, fix: str = "") -> Statement:
    """The config's statement or the framework's. See Note [Who decides]."""
    are_equals = ours.is_given and theirs.is_given and ours.later == theirs.later
    if are_equals and not same(ours.value, theirs.value):
        raise disagreement(ours, theirs, fix)
    if theirs.is_silent:
        return ours
    return max(ours, theirs, key=lambda each: (not each.is_silent, each.later, each.is_given))


def disagreement(ours: Statement, theirs: Statement, fix: str = "") -> ConfigError:
    fix = fix or 'Remove one of them, or set the config\'s to "auto"'
    first, second = (f"{each.name} is {show(each.value)}" for each in (ours, theirs))
    return ConfigError(f"Two settings disagree: {first}, but {second}. {fix}.")


def settle(config: dict[str, Any], key: str, theirs: Statement) -> Any:
    """Write the value that holds under `key`, and return it.

    A key that is left out stays so if the framework is at its default too.
    """
    ours = stated(config, key)
    if ours.value is None and not theirs.is_given:
        return theirs.value
    value = choose(ours, theirs).value
    put(config, key, value)
    return value


def put(config: dict[str, Any], key: str, value: Any) -> None:
    *outer, name = key.split(".")
    for each in outer:
        if not isinstance(config.get(each), dict):
            config[each] = {}
        config = config[each]
    config[name] = value


def settle_batch(
    config: dict[str, Any], micro: Statement, steps: Statement, ranks: int
) -> tuple[Any, int]:
    """Return the micro-batch size, if either side knows it, and the accumulation steps.

    If the config gives the total batch, whichever of the two nobody gave makes up that total.
    """
    micro = choose(stated(config, MICRO_BATCH), micro)
    steps = choose(stated(config, ACCUMULATION), steps)
    total = stated(config, TOTAL_BATCH)
    config[ACCUMULATION] = count = _whole(steps)
    if micro.is_silent:
        return None, count
    size = _whole(micro)
    if total.is_given and not (micro.later or steps.later):
        wanted = _whole(total)
        if not steps.is_given and wanted % (size * ranks) == 0:
            count = wanted // (size * ranks)
        elif not micro.is_given and wanted % (count * ranks) == 0:
            size = wanted // (count * ranks)
        elif wanted != size * count * ranks:
            name = f"{micro.name} ({size}) x {steps.name} ({count}) x ranks ({ranks})"
            raise disagreement(total, Statement(name, size * count * ranks))
    config.update(zip(BATCH_KEYS, (size * count * ranks, size, count), strict=True))
    return size, count


def _whole(size: Statement) -> int:
    if not isinstance(size.value, int | float) or size.value < 1 or size.value % 1:
        raise ConfigError(f"A batch needs whole numbers from 1, but {size.name} is {size.value!r}.")
    return int(size.value)


def type_of(config: dict[str, Any], block: str) -> str | None:
    """The config's optimizer or scheduler, spelt as its class is if zeropp has it."""
    if (written := value_at(config, f"{block}.type")) is None:
        return None
    known = OPTIMIZERS if block == "optimizer" else SCHEDULERS
    return next((name for name in known if same(name, written)), str(written))


def takes(config: dict[str, Any], key: str) -> bool:
    """Whether the config's optimizer or scheduler has an argument such as "optimizer.params.lr"."""
    block, _, param = key.split(".")
    signature = (OPTIMIZERS | SCHEDULERS).get(type_of(config, block) or "")
    return signature is not None and param in signature.kinds


def peak_key(config: dict[str, Any]) -> str | None:
    """The key under which the config's schedule gives one highest rate, if it does."""
    key = f"scheduler.params.{PEAK_RATES.get(type_of(config, 'scheduler') or '')}"
    return key if isinstance(stated(config, key).value, int | float) else None


def settle_rate(config: dict[str, Any], theirs: Statement) -> Any:
    """The config has two places for the rate, of which the schedule's peak decides."""
    key, peak = "optimizer.params.lr", peak_key(config)
    if peak:
        theirs = theirs._replace(value=settle(config, peak, theirs), default=None, later=True)
    if not takes(config, key):
        return theirs.value
    # A framework's default rate may be just what the user typed, so it fills a gap too. Muon is
    # the exception: its defaults are two rates, of which a framework's suits only Adam's.
    if stated(config, key).value is None and type_of(config, "optimizer") != "Muon":
        put(config, key, "auto")
    return settle(config, key, theirs)


def drop_autos(config: dict[str, Any], rate: Any, but: Container[str] = ()) -> None:
    """Leave the arguments that are still "auto" to their defaults, except the keys in `but`.

    A warm-up's default is each group's own peak, which one number from a framework would erase.
    """
    peak = PEAK_RATES.get(type_of(config, "scheduler") or "")
    for block in ("optimizer", "scheduler"):
        if not isinstance(params := value_at(config, f"{block}.params"), dict):
            continue
        for name in [name for name in params if is_auto(params[name])]:
            if name == peak != "warmup_max_lr":  # the other schedules require a peak
                params[name] = rate
            elif f"{block}.params.{name}" not in but:
                del params[name]
