"""Sort every key of a config into settings, hints and mistakes, one key at a time."""

import functools
import typing
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from zeropp.config import keys, optimizer_names
from zeropp.config.findings import Findings, nearest, show
from zeropp.config.params import OPTIMIZERS, SCHEDULERS
from zeropp.config.schema import Block, Config, Fp16, Named, Zero, Zeropp
from zeropp.config.values import Flag

_INVALID = object()
# An unknown key inside a block is an error anyway, so a loose guess costs nothing. At the
# top level people keep keys of their own, such as "eval_batch_size".
_CLOSE_IN_BLOCK, _CLOSE_AT_TOP = 0.6, 0.82


@functools.cache
def kinds_of(block: type[Block]) -> dict[str, Any]:
    """The type of each of a block's keys, with its constraints."""
    return {name: info.rebuild_annotation() for name, info in block.model_fields.items()}


def block_of(kind: Any) -> type[Block] | None:
    """The block in `kind`, which may be optional."""
    if typing.get_origin(kind) is Annotated:
        return None
    options = typing.get_args(kind) or (kind,)
    return next((o for o in options if type(o) is type(Block)), None)


def settings_of(raw: dict[str, Any], found: Findings) -> dict[str, Any]:
    """The valid settings of `raw`, under the schema's names. The rest goes to `found`."""
    return _walk(raw, kinds_of(Config), "", found)


def _walk(
    raw: dict[str, Any], kinds: dict[str, Any], prefix: str, found: Findings
) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    spelling: dict[str, str] = {}
    for written, value in raw.items():
        name = keys.RENAMED.get(prefix + written, written)
        key, shown = prefix + name, prefix + written[:100]
        if "." in written or not (name in kinds or key in keys.HINTS or key in keys.UNSUPPORTED):
            _unknown(written[:100], kinds, prefix, found)
            continue
        if spelling.setdefault(name, shown) != shown:
            found.refuse(key, f"{spelling[name]} and {shown} are the same setting. Keep one.")
        elif value is None:
            continue
        elif key in keys.FOR_NVME and not _asks_for_nvme(raw):
            found.ignore(shown, 'it needs "device": "nvme"')
        elif isinstance(value, str) and value.strip().lower() == "auto":
            if name in kinds and key not in keys.TAKE_AUTO:
                found.auto.append(key)
        elif key in keys.HINTS:
            _hint(keys.HINTS[key], value, key, shown, found)
        elif key in keys.UNSUPPORTED:
            fix, harmless = keys.UNSUPPORTED[key]
            if keys.is_off(value) or value in harmless:
                found.ignore(shown, "it is not supported, and is turned off")
            else:
                found.refuse(key, f"{shown} is not supported. {fix}.")
        elif (setting := _setting(kinds[name], value, key, shown, found)) is not _INVALID:
            settings[name] = setting
    return settings


def _asks_for_nvme(raw: Any) -> bool:
    """Whether this offload block does, or one inside this config."""
    if not isinstance(raw, dict):
        return False
    inner = (raw.get(name) for name in ("zero_optimization", "offload_optimizer", "offload_param"))
    return str(raw.get("device")).strip().lower() == "nvme" or any(map(_asks_for_nvme, inner))


def _setting(kind: Any, value: Any, key: str, shown: str, found: Findings) -> Any:
    block = block_of(kind)
    if block is None:
        return _validate(kind, value, key, shown, found)
    # Old configs switch these blocks on with `true`.
    if isinstance(value, bool) and key == "zero_optimization":
        value = {"stage": int(value)}
    elif shown.startswith(keys.ZERO + "cpu_offload"):
        value = {"device": "cpu" if _validate(Flag, value, key, shown, found) is True else "none"}
    if not isinstance(value, dict):
        names = ", ".join(list(block.model_fields)[:3])
        found.refuse(key, f"{shown} is {show(value)}, but it should be a block {{{names}}}.")
        return _INVALID
    settings = _walk(value, kinds_of(block), f"{key}.", found)
    return _named(settings, key, found) if block is Named else settings


def _named(settings: dict[str, Any], key: str, found: Findings) -> Any:
    """Check an optimizer's or a scheduler's `params` against what its `type` takes."""
    known = OPTIMIZERS if key == "optimizer" else SCHEDULERS
    written = settings.get("type", "").strip()
    name = next((name for name in known if name.lower() == written.lower()), None)
    if name is None:
        guess = nearest(written, known, _CLOSE_IN_BLOCK)
        advice = f"Did you mean {guess}? " if guess else ""
        advice += f"Use one of {', '.join(known)}, or pass your own to initialize()."
        stated = show(written) if written else "missing"
        advice = optimizer_names.refusal(written) or advice
        found.refuse(f"{key}.type", f"{key}.type is {stated}. {advice}")
        return _INVALID
    prefix = f"{key}.params."
    params = _walk(settings.get("params", {}), known[name].kinds, prefix, found)
    for param in known[name].required:
        if param not in params and prefix + param not in found.auto:
            found.refuse(prefix + param, f"{prefix}{param} is missing, and {name} needs it.")
    return {"type": name, "params": params}


def _hint(hint: keys.Hint, value: Any, key: str, shown: str, found: Findings) -> None:
    value = _validate(hint.kind, value, key, shown, found)
    if value is not _INVALID:
        quiet = hint.warn_unless is None or keys.is_off(value) or value in hint.warn_unless
        found.ignore(shown, hint.why, warn=not quiet)


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _validate(kind: Any, value: Any, key: str, shown: str, found: Findings) -> Any:
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        why = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input", "it")
    found.refuse(key, f"{shown} is {show(value)}, but {why}.")
    return _INVALID


def _unknown(name: str, kinds: dict[str, Any], prefix: str, found: Findings) -> None:
    key = prefix + name
    if not prefix and name in keys.STRAY:
        found.ignore(f'"{name}"', "a dotted name at the top level reaches no block")
        return
    guess = _elsewhere(name, prefix) or nearest(
        name, _names_in(prefix, kinds), _CLOSE_IN_BLOCK if prefix else _CLOSE_AT_TOP
    )
    if guess:
        found.refuse(key, f"{key} is not a known key. Did you mean {guess}?")
    elif prefix:
        found.refuse(key, f"{key} is not a known key. This block takes {', '.join(kinds)}.")
    else:
        found.ignore(key, "zeropp does not know this key", warn=True)


def _names_in(prefix: str, kinds: dict[str, Any]) -> list[str]:
    others = (*keys.RENAMED, *keys.HINTS, *keys.UNSUPPORTED)
    inside = [key.removeprefix(prefix) for key in others if key.startswith(prefix)]
    return [*kinds, *(name for name in inside if "." not in name)]


def _elsewhere(name: str, prefix: str) -> str | None:
    """Where a key that is spelt right, but sits in the wrong block, belongs."""
    outer, dot, inner = name.partition(".")
    if dot and not prefix and outer in kinds_of(Config):
        return f'"{outer}": {{"{inner}": ...}}'
    if prefix and name in kinds_of(Config):
        return f"{name}, at the top level"
    for home, block in ((keys.ZERO, Zero), ("zeropp.", Zeropp), ("fp16.", Fp16)):
        if name != "enabled" and home != prefix and name in _names_in(home, kinds_of(block)):
            return home + name
    return None
