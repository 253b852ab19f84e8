"""Keys that their block does not have: refused if they would change the training, else ignored.

Public configs are full of keys that DeepSpeed never reads. So a stray key is an error only if it
is a setting that is misspelt or in the wrong block, and putting it right would make a difference.
"""

from typing import Any, NamedTuple

from zeropp.config import keys
from zeropp.config.findings import Findings, Stray, nearest
from zeropp.config.kinds import block_of, default_of, kinds_of, validated, value_at
from zeropp.config.params import OPTIMIZERS, SCHEDULERS
from zeropp.config.schema import Config, Zero
from zeropp.config.values import is_auto, is_off

# No config of DeepSpeed's has a spare key in these blocks, so any stray there is a mistake.
_CLOSED = ("zeropp.", "optimizer.params.", "scheduler.params.", keys.ZERO + "zeropp_loco_param.")
# How alike a misspelling and its key are at least. Outside `zero_optimization` and the closed
# blocks people keep keys of their own, such as "eval_batch_size".
_LOOSE, _STRICT = 0.6, 0.82
# These decide where state is kept and when it travels. The model that is trained is the same.
_PLACEMENT = {
    keys.ZERO + name for name in kinds_of(Zero) if name != "stage" and "quantized" not in name
}


class _Meant(NamedTuple):
    """The known key that a stray one stands for. `kind` is None unless that is a setting."""

    key: str
    kind: Any
    advice: str


def judge(stray: Stray, settings: dict[str, Any], found: Findings) -> None:
    key, closed = stray.prefix + stray.name, stray.prefix.startswith(_CLOSED)
    if not stray.prefix and key in keys.STRAY:
        found.ignore(f'"{key}"', "a dotted name at the top level reaches no block")
        return
    moved = _in_wrong_block(stray, settings)
    meant = moved or _misspelt(stray, closed)
    if meant is None and closed:
        found.refuse(key, f"{key} is not a known key. This block takes {', '.join(stray.kinds)}.")
    elif meant is None:
        block_is_off = is_idle(stray.prefix.removesuffix("."), settings, found)
        found.ignore(key, "zeropp does not know this key", warn=not block_is_off)
    else:
        matters = _would_change(meant, stray, settings, found)
        if closed or (matters and not (moved and meant.key in _PLACEMENT)):
            found.refuse(key, f"{key} is not a known key. Did you mean {meant.advice}?")
        else:
            why = f"it is not read, unlike {meant.advice}"
            found.ignore(key, why, warn=matters or not is_off(stray.value))


def is_idle(block: str, settings: dict[str, Any], found: Findings) -> bool:
    """Whether `block` has a switch, and that is off."""
    if block not in keys.SWITCHES:
        return False
    switch = f"{block}.{keys.SWITCHES[block]}"
    autocast = settings.get("torch_autocast", {})
    if block == "fp16" and autocast.get("enabled") and autocast.get("dtype") == "fp16":
        return False  # its loss scale is in use all the same
    return switch not in found.auto and is_off(value_at(settings, switch))


def _would_change(meant: _Meant, stray: Stray, settings: dict[str, Any], found: Findings) -> bool:
    """Whether training would differ if the stray's value stood under the key that was meant."""
    value, (home, _, name) = stray.value, meant.key.rpartition(".")
    if value is None or meant.key.partition(".")[0] in keys.REPORTS:
        return False
    if is_idle(home, settings, found) and name != keys.SWITCHES[home]:
        return False
    if meant.kind is None:
        return keys.asks_for_unsupported(meant.key, value)
    if block := block_of(meant.kind):
        if not isinstance(value, dict):
            return value is True
        has_settings = any(nearest(inner, kinds_of(block), _STRICT) for inner in value)
        return has_settings and not is_off(value) and not is_off(value.get("device", True))
    current = value_at(settings, meant.key)
    try:
        return bool(
            validated(meant.kind, value) != (default_of(meant.key) if current is None else current)
        )
    except ValueError:  # at the top level it is a key of the script's own, as in "stage": "sft"
        return bool(stray.prefix) or is_auto(value)


def _meaning(prefix: str, name: str, kinds: dict[str, Any], advice: str) -> _Meant:
    name = keys.RENAMED.get(prefix + name, name)
    return _Meant(prefix + name, kinds.get(name), advice)


def _misspelt(stray: Stray, closed: bool) -> _Meant | None:
    cutoff = _LOOSE if closed or stray.prefix.startswith(keys.ZERO) else _STRICT
    guess = nearest(stray.name, _names_in(stray.prefix, stray.kinds), cutoff)
    guess = guess or _block_like(stray)
    return _meaning(stray.prefix, guess, stray.kinds, guess) if guess else None


def _block_like(stray: Stray) -> str | None:
    """The block that a stray one is by its contents, whatever it is called."""
    if not (isinstance(stray.value, dict) and stray.value):
        return None
    if stray.prefix in ("optimizer.", "scheduler."):
        return "params"
    is_zeros = {"stage"} <= stray.value.keys() <= set(_names_in(keys.ZERO, kinds_of(Zero)))
    return "zero_optimization" if is_zeros and not stray.prefix else None


def _names_in(prefix: str, kinds: dict[str, Any]) -> list[str]:
    others = (*keys.RENAMED, *keys.HINTS, *keys.UNSUPPORTED)
    inside = [key.removeprefix(prefix) for key in others if key.startswith(prefix)]
    return [*kinds, *(name for name in inside if "." not in name)]


def _in_wrong_block(stray: Stray, settings: dict[str, Any]) -> _Meant | None:
    """Where a key that is spelt right belongs."""
    prefix, name, top = stray.prefix, stray.name, kinds_of(Config)
    outer, dot, inner = name.partition(".")
    if dot and not prefix and (block := block_of(top.get(outer))):
        return _meaning(f"{outer}.", inner, kinds_of(block), f'"{outer}": {{"{inner}": ...}}')
    homes = {"": top}
    for outer in ("zero_optimization", "zeropp", "fp16"):
        homes[f"{outer}."] = kinds_of(block_of(top[outer]))
    if prefix in ("optimizer.", "scheduler."):
        known = (OPTIMIZERS | SCHEDULERS).get(value_at(settings, prefix + "type"))
        homes = {f"{prefix}params.": known.kinds if known else {}} | homes
    for home, kinds in homes.items():
        if home != prefix and name != "enabled" and name in _names_in(home, kinds):
            return _meaning(home, name, kinds, home + name if home else f"{name}, at the top level")
    return None
