"""Sort every key of a config into settings, hints and mistakes, one key at a time."""

from typing import Any

from zeropp.config import keys, optimizer_names, strays
from zeropp.config.findings import Findings, Stray, nearest, show
from zeropp.config.kinds import block_of, kinds_of, validated
from zeropp.config.params import OPTIMIZERS, SCHEDULERS
from zeropp.config.schema import Config, Named
from zeropp.config.values import Flag, is_auto, is_off

_INVALID = object()


def settings_of(raw: dict[str, Any], found: Findings) -> dict[str, Any]:
    """The valid settings of `raw`, under the schema's names. The rest goes to `found`."""
    settings = _walk(raw, kinds_of(Config), "", found)
    _take_cpu_checkpointing(raw.get("activation_checkpointing"), settings, found)
    _excuse_blocks_that_are_off(settings, found)
    for stray in found.strays:
        strays.judge(stray, settings, found)
    return settings


def _take_cpu_checkpointing(block: Any, settings: dict[str, Any], found: Findings) -> None:
    """It is DeepSpeed's name for offloading activations to the host. Ours takes precedence."""
    key = "activation_checkpointing.cpu_checkpointing"
    value = block.get("cpu_checkpointing") if isinstance(block, dict) else None
    if not (is_off(value) or is_auto(value)) and _validate(Flag, value, key, key, found) is True:
        offload = settings.setdefault("zeropp", {}).setdefault("offload_activations", {})
        offload.setdefault("device", "cpu")
        del found.ignored["activation_checkpointing"]


def _excuse_blocks_that_are_off(settings: dict[str, Any], found: Findings) -> None:
    for block, switch in keys.SWITCHES.items():
        if strays.is_idle(block, settings, found):
            for key in [key for key in found.errors if key.startswith(f"{block}.")]:
                if key != f"{block}.{switch}":
                    del found.errors[key]
                    found.ignore(key, f"{block} is off")


def _walk(
    raw: dict[str, Any], kinds: dict[str, Any], prefix: str, found: Findings
) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    spelling: dict[str, str] = {}
    for written, value in raw.items():
        name = keys.RENAMED.get(prefix + written, written)
        key, shown = prefix + name, prefix + written[:100]
        if "." in written or not (name in kinds or key in keys.HINTS or key in keys.UNSUPPORTED):
            found.strays.append(Stray(prefix, written[:100], value, kinds))
        elif value is None or (written == "bfloat16" and "bf16" in raw and is_off(value)):
            continue
        elif (first := spelling.setdefault(name, written)) != written:
            if raw[first] != value and key not in keys.HINTS:
                found.refuse(key, f"{prefix}{first} and {shown} are the same setting. Keep one.")
        elif key in keys.FOR_NVME and not _asks_for_nvme(raw):
            found.ignore(shown, 'it needs "device": "nvme"')
        elif is_auto(value):
            if name in kinds and key not in keys.TAKE_AUTO:
                found.auto.append(key)
        elif key in keys.HINTS:
            _hint(keys.HINTS[key], value, shown, found)
        elif keys.asks_for_unsupported(key, value):
            found.refuse(key, f"{shown} is not supported. {keys.UNSUPPORTED[key].fix}.")
        elif key in keys.UNSUPPORTED:
            found.ignore(shown, "it is not supported, and is turned off")
        elif (setting := _setting(kinds[name], value, key, shown, found)) is not _INVALID:
            settings[name] = setting
    return settings


def _asks_for_nvme(raw: Any) -> bool:
    """Whether this offload block does, or one inside this config."""
    if not isinstance(raw, dict):
        return False
    blocks = "zero_optimization offload_optimizer offload_param zeropp offload_activations"
    inner = map(raw.get, blocks.split())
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
    elif value is False or (block is Named and value == {}):
        return _INVALID  # as if it were left out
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
        guess = nearest(written, known, 0.6)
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


def _hint(hint: keys.Hint, value: Any, shown: str, found: Findings) -> None:
    try:
        value = validated(hint.kind, value)
        quiet = hint.warn_unless is None or is_off(value) or value in hint.warn_unless
    except ValueError:
        quiet = False
    found.ignore(shown, hint.why, warn=not quiet)


def _validate(kind: Any, value: Any, key: str, shown: str, found: Findings) -> Any:
    try:
        return validated(kind, value)
    except ValueError as error:
        found.refuse(key, f"{shown} is {show(value)}, but {error}.")
    return _INVALID
