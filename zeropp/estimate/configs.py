"""The user's config with other settings in it, and whether `initialize` would accept that."""

import contextlib
import json
import math
from collections.abc import Iterable
from typing import Any

from zeropp.config import Config
from zeropp.config.keys import RENAMED, ZERO
from zeropp.config.review import BATCH_KEYS, review
from zeropp.config.values import is_auto, number_if_written_as_one
from zeropp.errors import ConfigError, UntestedOptimizerError, ZeRORuntimeException
from zeropp.estimate.activations import Way
from zeropp.estimate.optimizers import optimizer_of, traits
from zeropp.plan.optimizers import check_settings

Settings = dict[str, Any]

# The starts of the keys that a recommendation decides, in each block.
_DECIDED = {
    "zero_optimization": "offload cpu_off zero_quantized_g zero_quantized_w zeropp zero_hpz mics",
    "zeropp": "gradient_bits intra_node weight_delta cross_node shard_size local_steps",
}
_OFFLOADS = ("offload_optimizer", "offload_param")
# Two of DeepSpeed's refusals only ask for the user's consent, which these keys give.
CONSENTS = {
    ZeRORuntimeException: {"zero_force_ds_cpu_optimizer": False},
    UntestedOptimizerError: {"zero_allow_untested_optimizer": True},
}


def parse(settings: Settings, ranks: int) -> Config:
    """As `initialize` does, batch sizes included, but a framework may yet fill in "auto"."""
    return review(settings, ranks, allow_auto=True)[0]


def runnable(settings: Settings, ranks: int, optimizer: str) -> Settings:
    """`settings` with the consents that they need. Raises whatever else `initialize` would.

    The script may pass `optimizer` or leave it to the config, so both must be accepted.
    """
    config = parse(settings, ranks)
    try:
        for name in (optimizer, optimizer_of(config)):
            check_settings(config, traits(name, config))
    except (ZeRORuntimeException, UntestedOptimizerError) as error:
        return runnable(settings | CONSENTS[type(error)], ranks, optimizer)
    return settings


def merged(own: Settings, recommended: Settings) -> Settings:
    config = {key: value for key, value in own.items() if key not in _DECIDED}
    for name, decided in _DECIDED.items():
        theirs, starts = _block(own, name), tuple(decided.split())
        kept = {key: value for key, value in theirs.items() if not key.startswith(starts)}
        ours = _block(recommended, name)
        offloads = {key: _block(theirs, key) | ours[key] for key in _OFFLOADS if key in ours}
        if block := kept | ours | offloads:
            config[name] = block
    return config


def with_way(own: Settings, way: Way, nvme_path: str | None, config: Config) -> Settings:
    """`own`, which parses as `config`, with the keys of `way`. A step keeps its sequences."""
    ours, settings = _block(own, "zeropp").copy(), dict(own)
    if way.tile_tokens:
        ours["tile_tokens"] = way.tile_tokens
    if way.offload != config.zeropp.offload_activations.device:
        folder = {"nvme_path": nvme_path} if way.offload == "nvme" else {}
        place = {"device": way.offload} | folder
        ours["offload_activations"] = _block(ours, "offload_activations") | place
    if (growth := way.group // config.sequence_parallel_size) > 1:
        settings |= {"sequence_parallel_size": way.group} | _same_batch(own, growth, config)
    return settings | ({"zeropp": ours} if ours else {})


def with_tensor_size(own: Settings, size: int, config: Config) -> Settings:
    """`own`, which parses as `config`, in larger tensor groups. A step keeps its sequences."""
    if size == config.tensor_size:
        return own
    return own | _splitting(own, size) | _same_batch(own, size // config.tensor_size, config)


def _splitting(own: Settings, size: int) -> Settings:
    return {"tensor_parallel": _block(own, "tensor_parallel") | {"autotp_size": size}}


def _same_batch(own: Settings, growth: int, config: Config) -> Settings:
    """The keys that keep a step's batch, if `growth` times as many ranks share a micro-batch."""
    total, _, steps = BATCH_KEYS
    if is_auto(own.get(steps)):
        return {}
    # The user's total may count a tensor group's batch once for each rank, as DeepSpeed's does.
    counted = {} if is_auto(own.get(total, "auto")) else {total: config.train_batch_size}
    return counted | {steps: config.gradient_accumulation_steps * growth}


def smaller_batch_advice(own: Settings, ranks: int, tensor_sizes: Iterable[int]) -> str:
    """For a config that is refused: a line, if that is only because its batch is too small."""
    total, micro, steps = (number_if_written_as_one(own.get(key)) for key in BATCH_KEYS)
    least = math.prod(n for n in (micro, steps, ranks) if isinstance(n, int | float))
    for size in tensor_sizes if isinstance(total, int | float) and total < least else ():
        with contextlib.suppress(ConfigError):
            if parse(own | _splitting(own, size), ranks).train_batch_size == total:
                return (
                    f"\nTo keep so small a batch, set {json.dumps(_splitting({}, size))[1:-1]}: "
                    f"{size} ranks then share each micro-batch. See docs/tensor-parallel.md."
                )
    return ""


def left_out(own: Settings, config: Settings) -> list[str]:
    """The keys of the user's that a recommended `config` lacks. A renamed key is not lacking."""
    return sorted(
        key
        for name in _DECIDED
        for key in _block(own, name).keys() - _block(config, name).keys()
        if RENAMED.get(ZERO + key) not in _block(config, name)
    )


def consents(own: Settings, config: Settings) -> Settings:
    """What `runnable` has added to a recommended `config`."""
    keys = (key for consent in CONSENTS.values() for key in consent)
    return {key: config[key] for key in keys if config.get(key) != own.get(key)}


def nvme_path_of(own: Settings) -> str | None:
    offloads = [_block(_block(own, "zero_optimization"), key) for key in _OFFLOADS]
    offloads.append(_block(_block(own, "zeropp"), "offload_activations"))
    on_nvme = (each for each in offloads if str(each.get("device")).strip().lower() == "nvme")
    return next((each.get("nvme_path") for each in on_nvme), None)


def dtype_of(own: Settings, ranks: int) -> str:
    """Raises for a mistake in the config, unless another cluster or other advice would mend it."""
    lasting = merged(own, {"zero_optimization": {"stage": 1}})
    lasting = {key: value for key, value in lasting.items() if key not in BATCH_KEYS}
    config, found = review(lasting, ranks, allow_auto=True)
    in_bf16 = config.bf16.enabled or {"bf16.enabled", "fp16.enabled"} & {*found.auto}
    return "fp16" if config.fp16.enabled else "bf16" if in_bf16 else "fp32"


def in_dtype(settings: Settings, dtype: str) -> Settings:
    spellings = {"bf16": ("bf16", "bfloat16"), "fp16": ("fp16",)}
    others = {k: v for k, v in settings.items() if not any(k in s for s in spellings.values())}
    if dtype not in spellings:
        return others
    block = next(filter(None, (_block(settings, key) for key in spellings[dtype])), {})
    return others | {dtype: block | {"enabled": True}}


def micro_batches_of(own: Settings, ranks: int) -> int:
    total, micro, steps = (number_if_written_as_one(own.get(key)) for key in BATCH_KEYS)
    if not isinstance(steps, int | float) and all(type(n) in (int, float) for n in (total, micro)):
        sizes = own.get("sequence_parallel_size"), _block(own, "tensor_parallel").get("autotp_size")
        sharing = (n for n in map(number_if_written_as_one, sizes) if type(n) is int and n > 0)
        steps = total // (micro * max(ranks // math.prod(sharing), 1)) if micro else 1
    return int(steps) if isinstance(steps, int | float) and 1 <= steps < 2**63 else 1


def with_micro_batches(own: Settings, count: int | None) -> Settings:
    """`own` with a batch size if it has none, and with `count` micro-batches if that is given."""
    total, micro, steps = BATCH_KEYS
    own = {key: value for key, value in own.items() if key not in BATCH_KEYS or value is not None}
    if not own.keys() & {total, micro}:
        own = {micro: 1} | own
    if count is None:
        return own
    is_implied = own.get(micro, "auto") != "auto" and own.get(total) != "auto"
    return {key: own[key] for key in own if key != total or not is_implied} | {steps: count}


def with_micro_batch_size(own: Settings, size: int | None) -> Settings:
    """A batch size that `own` has stays, and decides the micro-batches, unless it has those too."""
    total, micro, steps = BATCH_KEYS
    if size is None:
        return own
    is_implied = not (own.get(steps) is None or is_auto(own[steps]) or is_auto(own.get(total)))
    return {key: own[key] for key in own if key != total or not is_implied} | {micro: size}


def _block(config: Settings, name: str) -> Settings:
    return block if isinstance(block := config.get(name), dict) else {}
