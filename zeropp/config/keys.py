"""DeepSpeed's keys that are not in the schema: renamed, accepted as hints, or refused."""

from collections.abc import Callable
from typing import Any, NamedTuple

from zeropp.config.findings import nearest
from zeropp.config.values import Flag, Real, Size, is_auto, is_off, number_if_written_as_one

ZERO = "zero_optimization."
ACTIVATIONS = "zeropp.offload_activations"
EXPERTS = "expert_parallel."
TENSORS = "tensor_parallel."
_OFFLOADS = (ZERO + "offload_optimizer.", ZERO + "offload_param.")


class Hint(NamedTuple):
    """A key that cannot change what is trained, and has no effect here."""

    why: str
    kind: Any = Any
    # Set where the user asked for something visible and will not get it.
    warn_unless: tuple[Any, ...] | None = None


class Unsupported(NamedTuple):
    """A key that is refused if it turns its feature on."""

    fix: str
    # Tells that for a value that is not plainly off.
    is_on: Callable[[Any], bool] = bool
    can_be_off: bool = True  # if not, false and 0 ask for something too


def _enabled(value: Any) -> bool:
    """For a block that is off until its `enabled`, however that is spelt, says otherwise."""
    if not isinstance(value, dict):
        return True
    switches = (item for name, item in value.items() if nearest(name, ["enabled"], 0.8))
    return any(not is_off(item) and not is_auto(item) for item in switches)


def _enabled_inside(value: Any) -> bool:
    """For a block of several features, each with an `enabled` of its own."""
    blocks = value.values() if isinstance(value, dict) else ()
    return _enabled(value) or any(_enabled_inside(b) for b in blocks if isinstance(b, dict))


def _splits(*sizes: str) -> Callable[[Any], bool]:
    """For a kind of parallelism: a number of ranks, or a block with one among its `sizes`."""

    def is_on(value: Any) -> bool:
        if not isinstance(value, dict):
            return value is True or number_if_written_as_one(value) not in (None, 0, 1, "auto")
        inner = (item for name, item in value.items() if name in sizes)
        return _enabled(value) or any(map(is_on, inner))

    return is_on


def _each(entry: Any, names: str, prefixes: tuple[str, ...] = ("",)) -> dict[str, Any]:
    return {prefix + name: entry for prefix in prefixes for name in names.split()}


# Another spelling -> the key of the same block that it stands for.
RENAMED = {
    "bfloat16": "bf16",
    ZERO + "cpu_offload": "offload_optimizer",
    ZERO + "cpu_offload_param": "offload_param",
    ZERO + "cpu_offload_params": "offload_param",
    ZERO + "stage3_gather_fp16_weights_on_model_save": "gather_16bit_weights_on_model_save",
} | {
    f"{ZERO}stage3_{name}": name
    for name in (
        "gather_16bit_weights_on_model_save",
        "prefetch_bucket_size",
        "param_persistence_threshold",
        "max_live_parameters",
        "model_persistence_threshold",
        "max_reuse_distance",
        "module_granularity_threshold",
        "use_all_reduce_for_fetch_params",
        "allgather_sequential",
    )
}

_UNITS = "parameters travel and are kept a block at a time, in flat buffers"
_ONE_WAY = "there is one way to communicate, and it overlaps with compute"
_NVME = "on NVMe, reads and writes always overlap, through a few small buffers"
_PORTABLE = "every checkpoint restores fp32 weights, on any number of ranks"

HINTS: dict[str, Hint] = {
    **_each(
        Hint(_UNITS, Size),
        "reduce_bucket_size allgather_bucket_size sub_group_size max_reuse_distance "
        "model_persistence_threshold module_granularity_threshold",
        (ZERO,),
    ),
    **_each(
        Hint(_UNITS, Flag),
        "contiguous_gradients round_robin_gradients memory_efficient_linear legacy_stage1",
        (ZERO,),
    ),
    **_each(
        Hint(_ONE_WAY, Flag),
        "overlap_comm reduce_scatter allgather_partitions use_multi_rank_bucket_allreduce "
        "use_all_reduce_for_fetch_params allgather_sequential",
        (ZERO,),
    ),
    **_each(Hint(_ONE_WAY), "allgather_size disable_allgather bf16.immediate_grad_update"),
    **_each(Hint(_NVME, Size), "buffer_size max_in_cpu", _OFFLOADS),
    **_each(Hint(_NVME, Flag), "pipeline pipeline_read pipeline_write fast_init", _OFFLOADS),
    **_each(
        Hint("aio.queue_depth alone sets how many requests are in flight"),
        "intra_op_parallelism thread_count single_submit overlap_events",
        ("aio.",),
    ),
    "aio.use_gds": Hint("data passes through the host's memory", Flag, ()),
    **_each(
        Hint("an offloaded step overlaps the next forward: see zeropp.overlap_step"),
        "reflow offload_optimizer.super_offload",
        (ZERO,),
    ),
    **_each(Hint(_PORTABLE, Flag), "load_from_fp32_weights elastic_checkpoint", (ZERO,)),
    **_each(
        Hint(_PORTABLE),
        "load_universal universal_skip_expert_fp32 parallel_write",
        ("checkpoint.",),
    ),
    **_each(
        Hint("the optimizer's step is always fused where it can be", Flag),
        "fused foreach set_grad_none",
        ("optimizer.params.",),
    ),
    **_each(
        Hint("zeropp has no such report", warn_unless=()),
        "flops_profiler comms_logger memory_breakdown comet",
    ),
    **_each(
        Hint("bf16 needs no loss scaling"),
        "loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis "
        "min_loss_scale",
        ("bf16.",),
    ),
    "bf16.auto_cast": Hint("only fp16 casts the inputs", Flag, ()),
    "checkpoint.checkpoint_serialization": Hint("there is one checkpoint writer"),
    "data_parallel_size": Hint("the ranks, or an mpu, decide it"),
    "optimizer.params.fp32_optimizer_states": Hint("bf16.bf16_optimizer_states decides", Flag),
    "timers": Hint("wall_clock_breakdown turns the timers on"),
    "activation_checkpointing": Hint("the model decides what is recomputed"),
    "optimizer.legacy_fusion": Hint("there is one fused step", Flag),
    "compile.disable": Hint("compile.enabled or engine.compile() starts compiling", Flag),
    "torch_autocast.lower_precision_safe_modules": Hint(
        "communication_data_type sets the precision in which gradients travel"
    ),
    ZERO + "ignore_unused_parameters": Hint("a parameter with no gradient is skipped", Flag),
    ZERO + "save_muon_momentum_buffer_in_memory": Hint("Muon's momentum always is", Flag),
    ZERO + "compute_grad_norm": Hint("the norm is always computed, as it shows overflows", Flag),
    ZERO + "parameter_alignment": Hint("parameters are always aligned", Flag),
    ZERO + "enable_sanity_checks": Hint("ranks always check that they agree", Flag),
    ZERO + "override_module_apply": Hint("a sharded parameter is gathered when it is used", Flag),
    ZERO + "pipeline_loading_checkpoint": Hint("each rank reads only its own part", Flag),
    ZERO + "retain_gpu_grad_partition_until_step": Hint(_UNITS, Flag),
    ZERO + "offload_optimizer.cpuadam_cores_perc": Hint("it tunes super_offload", Real),
    **_each(
        Hint("it tunes DeepCompile"),
        "autoep_non_moe free_activation free_activation_threshold offload_activation_pin_memory "
        "double_buffer symmetric_memory debug_log sync_before_reduce sync_after_reduce "
        "sync_before_allgather sync_after_allgather keep_int_input_tensors keep_all_input_tensors",
        ("compile.",),
    ),
    **_each(
        Hint("it tunes DeepCompile, which is off", Any, ()),
        "passes offload_activation offload_opt_states offload_parameters",
        ("compile.",),
    ),
    **_each(
        Hint("zeropp leaves Python's collector and the level of its logger to the script", Any, ()),
        "disable_python_gc log_level",
    ),
    "use_data_before_expert_parallelism": Hint("an expert group is always consecutive ranks"),
    **_each(
        Hint("there is one way to move tokens and to multiply them, and it drops none"),
        "validate_folding_routing async_split_plan disable_triton_grouped_mm overlap_weight_grad "
        "skip_recompute_combine use_grouped_mm deferred_dw_flush_period combine_impl comm_backend "
        "row_weighting_impl gate_up_impl comm_num_sm comm_qp_margin comm_max_tokens_per_rank "
        "deferred_dw_rows_per_expert",
        (EXPERTS,),
    ),
    **_each(
        Hint("the experts are found by transformers' interface, and the model keeps the rest"),
        "preset_model expert_pattern router_pattern expert_w1 expert_w2 expert_w3 num_experts_attr "
        "top_k_attr shared_experts_pattern shared_experts_gate_pattern has_shared_experts",
        (EXPERTS,),
    ),
    EXPERTS + "moe_layer_pattern": Hint("the experts of every layer are split", Any, ()),
    **_each(
        Hint("the model's own plan says what is split, and torch's DTensor how"),
        "preset_model tp_overlap_comm vocab_parallel_embedding vocab_parallel_lm_head dtype "
        "vocab_parallel_ce_backend keep_module_on_host replace_with_kernel_inject tp",
        (TENSORS,),
    ),
    "seq_parallel_communication_data_type": Hint("gradients are always added in fp32"),
    ZERO + "mics_hierarchical_params_gather": Hint("gathers always go hop by hop"),
    ZERO + "log_trace_cache_warnings": Hint("there is no trace cache", Flag),
    ZERO + "cpu_offload_use_pin_memory": Hint("set pin_memory in the offload block", Flag, ()),
    ZERO + "offload_optimizer.ratio": Hint("the whole optimizer is offloaded", Real, (1,)),
}

# Configs carry these as boilerplate, so without NVMe they may hold anything.
FOR_NVME = {"aio", *_each(None, "nvme_path buffer_count", (*_OFFLOADS, ACTIVATIONS + "."))}

# Here "auto" is a value, and nothing that Trainer or accelerate would fill in.
KEEP_IN_FP32 = "data_types.keep_in_fp32_modules"
TAKE_AUTO = (KEEP_IN_FP32, "zeropp.optimizer_steps")

# TRL writes these, dots and all, at the top level, where DeepSpeed ignores them too.
STRAY = {
    ZERO + "reduce_bucket_size",
    ZERO + "stage3_param_persistence_threshold",
    ZERO + "stage3_prefetch_bucket_size",
}

# The key that turns each block on. While it is off, the rest of the block may hold anything.
SWITCHES = {
    **_each("enabled", "fp16 bf16 torch_autocast tensorboard csv_monitor wandb expert_parallel"),
    **_each("device", "offload_optimizer offload_param", (ZERO,)),
    ACTIVATIONS: "device",
}
# Settings and blocks that only say what is logged.
REPORTS = {
    *_each(None, "steps_per_print wall_clock_breakdown dump_state tensorboard csv_monitor wandb")
}

_OWN_ROUTER = "The model keeps its own router and activation: set it in the model's config"
_KEEP_DEEPSPEED = "Remove it, or keep DeepSpeed for this run"

UNSUPPORTED: dict[str, Unsupported] = {
    "fp16.fp16_master_weights_and_grads": Unsupported("Use bf16 with its own such key"),
    "optimizer.params.max_grad_norm": Unsupported("Use the top-level gradient_clipping"),
    "amp": Unsupported("Use bf16, fp16 or torch_autocast instead of apex", _enabled),
    "sparse_gradients": Unsupported("Use dense embeddings"),
    "compile.deepcompile": Unsupported("Use compile.enabled, which runs torch.compile"),
    "checkpoint.writer": Unsupported("There is one checkpoint writer: remove it"),
    **_each(
        Unsupported("Set model.tp_plan, or split the model with torch's parallelize_module"),
        "partition_config injection_policy",
        (TENSORS,),
    ),
    "pipeline": Unsupported("zeropp has no pipeline stages: remove it", _splits("stages")),
    EXPERTS + "expert_tensor_parallel_size": Unsupported("Each expert stays whole", _splits()),
    EXPERTS + "load_balance_coeff": Unsupported("Use the model's own router_aux_loss_coef"),
    EXPERTS + "route_scale": Unsupported(
        _OWN_ROUTER, lambda value: number_if_written_as_one(value) != 1, can_be_off=False
    ),
    EXPERTS + "route_norm": Unsupported(_OWN_ROUTER, lambda _: True, can_be_off=False),
    **_each(
        Unsupported(_OWN_ROUTER),
        "top_k score_func score_apply routed_scaling_factor num_expert_groups num_limited_groups "
        "expert_activation",
        (EXPERTS,),
    ),
    "deterministic_mode": Unsupported(
        "Call torch.use_deterministic_algorithms(True) in the script, and turn TF32 off there"
    ),
    **_each(Unsupported(_KEEP_DEEPSPEED, _enabled_inside), "compression_training quantization"),
    **_each(
        Unsupported(_KEEP_DEEPSPEED, _enabled),
        "autotuning elasticity quantize_training curriculum_learning data_efficiency "
        "progressive_layer_drop eigenvalue hybrid_engine nebula hifloat8",
    ),
    **_each(
        Unsupported(_KEEP_DEEPSPEED),
        f"sparse_attention weight_quantization graph_harvesting {ZERO}zenflow",
    ),
}


def asks_for_unsupported(key: str, value: Any) -> bool:
    entry = UNSUPPORTED.get(key)
    return entry is not None and not (entry.can_be_off and is_off(value)) and entry.is_on(value)
