"""Check a config's settings against each other and against the number of ranks."""

import functools
from typing import Any

from zeropp import log
from zeropp.config.findings import Findings, printable
from zeropp.config.keys import ACTIVATIONS, EXPERTS, TENSORS, ZERO
from zeropp.config.reader import ConfigSource, read_config
from zeropp.config.schema import Config, Offload, Zero
from zeropp.config.values import is_off, number_if_written_as_one
from zeropp.config.walk import settings_of
from zeropp.errors import ConfigError
from zeropp.formats import FP32

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_STAGE = ZERO + "stage"
_QUANTIZED_GRADIENTS = ZERO + "zero_quantized_gradients"
_MICS = ZERO + "mics_shard_size"
_TENSOR_SIZE = TENSORS + "autotp_size"
_FROM_OPTIMIZER = ("scheduler.params.warmup_min_lr", "scheduler.params.warmup_max_lr")
_MAX_LISTED = 30


def load_config(
    source: ConfigSource, world_size: int, *, allow_auto: bool = False, model_size: int = 1
) -> Config:
    """Validate a config for `world_size` data-parallel ranks, or raise with all its faults.

    `allow_auto` is for callers that run before Trainer or accelerate has filled in the
    "auto" values, and need no batch size, optimizer or scheduler.
    """
    if allow_auto:  # accelerate puts placeholders here, which need not multiply
        source = {key: value for key, value in read_config(source).items() if key not in BATCH_KEYS}
    config, found = review(source, world_size, allow_auto=allow_auto, model_size=model_size)
    for warning in found.warnings:
        log.warn_once(printable(warning))
    return config


def review(
    source: ConfigSource, world_size: int, *, allow_auto: bool, model_size: int = 1
) -> tuple[Config, Findings]:
    found = Findings()
    raw = read_config(source)
    if is_off(raw.get("sequence_parallel_size")):
        raw.pop("sequence_parallel_size", None)
    settings = settings_of(raw, found)
    sharing = settings.get("sequence_parallel_size", 1)
    sharing *= _review_tensors(raw, settings, world_size, model_size, found)
    _resolve_batch(settings, max(world_size // sharing, 1), allow_auto, found)
    if not allow_auto:
        _check_auto(found)
    _review_experts(settings, model_size, found)
    _drop_idle_settings(settings.get("zero_optimization", {}), found)
    config = Config.model_validate(settings)
    _check_precision(config, found)
    _check_quantization(config, found)
    _check_offload(config, found)
    _check_local_steps(config, found)
    _check_groups(config, world_size, model_size, found)
    _note_unused(config, found)
    if found.errors:
        problems = list(found.errors.values())
        title = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
        lines = "".join(f"\n  - {problem}" for problem in problems[:_MAX_LISTED])
        more = "\n  - and more" if len(problems) > _MAX_LISTED else ""
        raise ConfigError(printable(f"The config has {title}:{lines}{more}"))
    return config, found


def asks_to_split_experts(raw: dict[str, Any]) -> bool:
    """For code that runs before `initialize`, which will report any mistake in the block."""
    if "expert_parallel" not in raw:  # some models ask in every forward, even a compiled one
        return False
    block = {"expert_parallel": raw["expert_parallel"]}
    return Config.model_validate(settings_of(block, Findings())).expert_size > 1


def _resolve_batch(settings: dict[str, Any], ranks: int, allow_auto: bool, found: Findings) -> None:
    total, micro, steps = (settings.get(key) for key in BATCH_KEYS)
    total_key, micro_key, steps_key = BATCH_KEYS
    if total is None and micro is None:
        if not allow_auto and not {total_key, micro_key} & set(found.auto):
            message = f"The batch size is missing. Set {micro_key} or {total_key}."
            found.refuse(total_key, message, given=BATCH_KEYS)
        return
    steps = steps or (total // (micro * ranks) if total and micro else 1) or 1
    micro = micro or (total or 0) // (steps * ranks) or 1
    product = micro * steps * ranks
    if product >= 2**63:
        found.refuse(total_key, f"{total_key} would be {product}, which is too large.")
        return
    if total not in (None, product):
        found.refuse(
            total_key,
            f"{total_key} is {total}, but {micro_key} ({micro}) x {steps_key} ({steps}) x "
            f"ranks ({ranks}) is {product}. Change one of them, or leave {total_key} out.",
            given=BATCH_KEYS,
        )
    settings.update(zip(BATCH_KEYS, (product, micro, steps), strict=True))
    found.auto = [key for key in found.auto if key not in BATCH_KEYS]


def _check_auto(found: Findings) -> None:
    defaulted = []
    for key in found.auto:
        is_param = key.startswith(("optimizer.", "scheduler.")) and key not in _FROM_OPTIMIZER
        if key in BATCH_KEYS[:2] or is_param:
            advice = "Only Trainer and accelerate fill that in: give it a value."
            found.refuse(key, f'{key} is "auto", and has no default. {advice}')
        else:
            defaulted.append(key)
    if defaulted:
        found.warnings.append(f'Left as "auto", so at the default: {", ".join(defaulted)}.')


def _review_experts(settings: dict[str, Any], model_size: int, found: Findings) -> None:
    block, key = settings.get("expert_parallel", {}), EXPERTS + "autoep_size"
    if block.get("autoep_size", 1) == 1:
        if block.get("enabled") and key not in found.errors:
            found.ignore(EXPERTS + "enabled", f"it needs {key} above 1", warn=True)
    elif not block.get("enabled"):
        found.ignore(key, f"it needs {EXPERTS}enabled", warn="enabled" not in block)
    elif model_size > 1:
        found.refuse(key, f"{key} does not combine with a model-parallel mpu. Leave one out.")
    elif not (zero := settings.setdefault("zero_optimization", {})).get("stage"):
        zero["stage"] = 1
        found.warnings.append(f"Splitting experts shards the optimizer, so {_STAGE} is 1, not 0.")


def _review_tensors(
    raw: dict[str, Any], settings: dict[str, Any], ranks: int, model_size: int, found: Findings
) -> int:
    """Return the size of a tensor group."""
    size = max(settings.get("tensor_parallel", {}).get("autotp_size", 1), 1)
    inner = raw["tensor_parallel"].get("tp") if "tensor_parallel" in settings else None
    other = number_if_written_as_one(inner.get("tp_size")) if isinstance(inner, dict) else None
    if isinstance(other, int) and other > 1 and other != size:
        key = TENSORS + "tp.tp_size"
        found.refuse(key, f"{key} is {other}, but it is for inference. Set {_TENSOR_SIZE} to that.")
    if size == 1:
        return size
    for rival, is_on in [
        ("a model-parallel mpu", model_size > 1),
        ("sequence_parallel_size", settings.get("sequence_parallel_size", 1) > 1),
    ]:
        if is_on:
            message = f"{_TENSOR_SIZE} does not combine with {rival}. Leave one out."
            found.refuse(_TENSOR_SIZE, message)
    # DeepSpeed, Trainer and accelerate count a group's batch once for each of its ranks.
    total, micro, steps = map(settings.get, BATCH_KEYS)
    if micro and steps and total == micro * steps * ranks:
        del settings[BATCH_KEYS[0]]
    return size


def _drop_idle_settings(zero: dict[str, Any], found: Findings) -> None:
    """DeepSpeed trains without a setting that lacks the stage or the codec that it needs."""
    if zero.get("zero_hpz_partition_size") == 0:
        del zero["zero_hpz_partition_size"]
    if _STAGE in found.errors:
        return
    given = Zero.model_validate(zero)
    lowest_stages = {
        "offload_param": 3 * (given.offload_param.device != "none"),
        "zero_hpz_partition_size": 3 * (given.zero_hpz_partition_size > 1),
        "zero_quantized_nontrainable_weights": 3 * given.zero_quantized_nontrainable_weights,
        "zero_quantized_weights": int(given.zero_quantized_weights),
        "zero_quantized_gradients": int(given.zero_quantized_gradients),
    }
    for name, lowest in lowest_stages.items():
        if given.stage < lowest:
            del zero[name]
            stages = "3" if lowest == 3 else "1, 2 or 3"
            found.ignore(ZERO + name, f"it needs stage {stages}, not {given.stage}", warn=True)
    if "zeropp_loco_param" in zero and not zero.get("zero_quantized_gradients"):
        del zero["zeropp_loco_param"]
        why, told = f"it needs {_QUANTIZED_GRADIENTS}", given.zero_quantized_gradients
        found.ignore(ZERO + "zeropp_loco_param", why, warn=not told)


def _check_precision(config: Config, found: Findings) -> None:
    if config.fp16.enabled and config.bf16.enabled:
        found.refuse("bf16.enabled", "fp16.enabled and bf16.enabled are both true. Keep one.")
    wanted, key = config.data_types.param_dtype, "data_types.param_dtype"
    if wanted not in (
        None,
        "fp16" if config.fp16.enabled else "bf16" if config.element else "fp32",
    ):
        message = f"{key} is {wanted}, but fp16.enabled and bf16.enabled decide that. Remove it."
        found.refuse(key, message, given=["fp16.enabled", "bf16.enabled"])
    if config.gradient_allreduce_op == "sum" and config.zero_optimization.stage == 3:
        message = 'gradient_allreduce_op "sum" needs stage 2 or lower. Use "mean".'
        found.refuse("gradient_allreduce_op", message)


def _check_quantization(config: Config, found: Findings) -> None:
    zero, ours = config.zero_optimization, config.zeropp
    if ours.weight_delta_bits and zero.stage == 0:
        key = "zeropp.weight_delta_bits"
        found.refuse(key, f"{key} needs {_STAGE} 1, 2 or 3, and it is 0.", given=[_STAGE])
    if not zero.zero_quantized_gradients:
        for name in sorted(ours.model_fields_set & {"gradient_bits", "intra_node_bits"}):
            found.ignore(f"zeropp.{name}", f"it needs {_QUANTIZED_GRADIENTS}", warn=True)
    if ours.cross_node_every == "step" and zero.stage < 2:
        found.ignore("zeropp.cross_node_every", "stages 0 and 1 reduce once a step anyway")


def _offloads(config: Config) -> dict[str, Offload]:
    return {
        ZERO + "offload_optimizer": config.zero_optimization.offload_optimizer,
        ZERO + "offload_param": config.zero_optimization.offload_param,
        ACTIVATIONS: config.zeropp.offload_activations,
    }


def _check_offload(config: Config, found: Findings) -> None:
    zero, ours = config.zero_optimization, config.zeropp
    for block, offload in _offloads(config).items():
        key = f"{block}.nvme_path"
        # accelerate writes "none" for a path that was not given.
        if offload.device == "nvme" and offload.nvme_path in (None, "none"):
            found.refuse(key, f"{key} is missing. Name a folder on each node's NVMe drive.")
    if ours.overlap_step and zero.offload_optimizer.device == "none":
        found.ignore("zeropp.overlap_step", f"it needs {ZERO}offload_optimizer", warn=True)
    if ours.optimizer_state_bits == 8 and config.bf16.bf16_optimizer_states:
        why = "zeropp.optimizer_state_bits takes its place"
        found.ignore("bf16.bf16_optimizer_states", why, warn=True)


def _check_local_steps(config: Config, found: Findings) -> None:
    zero, ours, key = config.zero_optimization, config.zeropp, "zeropp.local_steps"
    if ours.shard_size and zero.mics_shard_size > 0 and ours.shard_size != zero.mics_shard_size:
        found.refuse(_MICS, f"zeropp.shard_size and {_MICS} are the same setting. Keep one.")
    if (local := ours.local_steps) is None:
        if zero.stage == 0 and config.shard_size(1):
            asked = "zeropp.shard_size" if ours.shard_size else _MICS
            found.ignore(asked, f"it needs {_STAGE} 1, 2 or 3", warn=True)
    elif local.delay > local.every:
        message = f"{key}.delay is {local.delay}, but a message must land before the next is made."
        found.refuse(key, f"{message} Use {local.every} or less.")
    elif config.master_element != FP32:
        found.refuse(key, f"{key} needs fp32 masters. Remove bf16.bf16_master_weights_and_grads.")


def _note_unused(config: Config, found: Findings) -> None:
    """Settings that need another. Configs carry many as boilerplate, so few are warned of."""

    def need(what: str, met: bool, prefix: str, names: str, warn: bool = False) -> None:
        """Nothing is known yet if a key in `what` is "auto"."""
        block = functools.reduce(getattr, prefix.split(".")[:-1], config)
        if not met and not set(what.split()) & set(found.auto):
            for name in block.model_fields_set & set(names.split()):
                found.ignore(prefix + name, f"it needs {what}", warn=warn)

    zero, fp16 = config.zero_optimization, config.fp16
    dynamic = "initial_scale_power loss_scale_window hysteresis consecutive_hysteresis"
    dynamic += " min_loss_scale"
    need("fp16.loss_scale to be 0", not fp16.loss_scale, "fp16.", dynamic)
    need("fp16.enabled", config.computes_in_fp16, "fp16.", f"loss_scale {dynamic}")
    need("fp16.enabled", fp16.enabled, "fp16.", "auto_cast")
    need("torch_autocast.enabled", config.torch_autocast.enabled, "torch_autocast.", "dtype")
    need("compile.enabled", config.compile.enabled, "compile.", "backend kwargs")
    in_bf16 = [name for name, value in config.bf16 if name.startswith("bf16_") and value]
    need("bf16.enabled", config.bf16.enabled, "bf16.", " ".join(in_bf16), warn=True)
    narrow = config.element is not None
    need("bf16.enabled or fp16.enabled", narrow, "data_types.", "keep_in_fp32_modules")
    gathering = "gather_16bit_weights_on_model_save prefetch_bucket_size"
    need(f"{_STAGE} 3", zero.stage == 3, ZERO, gathering)
    loco = zero.zeropp_loco_param is not None
    need(ZERO + "zeropp_loco_param", loco, "zeropp.", "save_loco_errors")
    for block, offload in _offloads(config).items():
        need(f'{block}.device "cpu" or "nvme"', offload.device != "none", f"{block}.", "pin_memory")
    if config.gradient_predivide_factor != 1:
        unscaled = not config.prescale_gradients
        need("prescale_gradients to be false", unscaled, "", "gradient_predivide_factor", warn=True)


def _check_groups(config: Config, data_size: int, model_size: int, found: Findings) -> None:
    sizes = {
        ZERO + "zero_hpz_partition_size": config.zero_optimization.zero_hpz_partition_size,
        "zeropp.ranks_per_node": config.zeropp.ranks_per_node,
        "zeropp.shard_size": config.zeropp.shard_size,
        _MICS: config.zero_optimization.mics_shard_size,
        "sequence_parallel_size": config.sequence_parallel_size,
        EXPERTS + "autoep_size": config.expert_size,
        _TENSOR_SIZE: config.tensor_size,
    }
    for key, size in sizes.items():
        ranks = data_size * model_size if key == "zeropp.ranks_per_node" else data_size
        if isinstance(size, int) and size > 0 and ranks % size:
            fits = [n for n in range(1, ranks + 1) if ranks % n == 0]
            found.refuse(
                key,
                f"{key} is {size}, but {ranks} ranks do not split into groups of that size. "
                f"Use one of {fits}: usually the number of GPUs in a node.",
            )
