"""The names that frameworks and scripts want of DeepSpeed, beyond zeropp's own API.

`NAMES` has them by their module under `deepspeed`. tests/hf/test_names.py says who needs each.
"""

import operator
from typing import Any

import torch.distributed as dist

from zeropp import log, op_builder, zero
from zeropp.integrations.names import absent, devices, engines, files, modules, recompute
from zeropp.optimizer import ShardedOptimizer


def _set_by_name(model: Any, module_name: str, module: Any) -> None:
    parent, _, name = module_name.rpartition(".")
    setattr(operator.attrgetter(parent)(model) if parent else model, name, module)


def _log_dist(message: str, ranks: list[int] | None = None, level: int = 20) -> None:
    rank = dist.get_rank() if dist.is_initialized() else 0
    if not dist.is_initialized() or {rank, -1} & set(ranks or ()):
        log.logger.log(level, f"[Rank {rank}] {message}")


def _public(module: Any) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


_ZERO = {"unregister_external_parameter": zero.register_external_parameter}  # neither is needed
_ONE_BIT = "the 1-bit optimizers", "Use AdamW with zero_quantized_gradients"
_ONE_BIT_CLASSES = {"adam": "OnebitAdam", "lamb": "OnebitLamb", "zoadam": "ZeroOneAdam"}
_NO_MOE = "a layer for expert parallelism", "Use plain modules, or transformers' experts"

NAMES: dict[str, dict[str, Any]] = {
    "": {
        "init_distributed": engines.init_distributed,
        "initialize": engines.initialize,
        "get_accelerator": devices.get_accelerator,
    },
    "accelerator": {"get_accelerator": devices.get_accelerator},
    "checkpoint.utils": {"clone_tensors_for_torch_save": files.clone_tensors_for_torch_save},
    "checkpointing": _public(recompute),
    "comm": {"get_world_group": lambda: dist.group.WORLD},
    "compression.helper": {
        "recursive_getattr": lambda model, module_name: operator.attrgetter(module_name)(model),
        "recursive_setattr": _set_by_name,
    },
    "launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": ".deepspeed_env"},
    "moe.layer": {"MoE": absent.kind("MoE", *_NO_MOE)},
    "moe.utils": {  # with no `MoE` layer, no parameter is an expert's
        "is_moe_param": lambda param: False,
        "split_params_into_different_moe_groups_for_optimizer": lambda param_groups, *_, **__: (
            [param_groups] if isinstance(param_groups, dict) else list(param_groups)
        ),
    },
    "ops.lamb": {"FusedLamb": engines.FusedLamb},
    "ops.op_builder": _public(op_builder),
    "runtime.activation_checkpointing.checkpointing": _public(recompute),
    "runtime.activation_checkpointing.offload_activations": {
        "CheckpointHiddenStatesOffload": recompute.CheckpointHiddenStatesOffload,
    },
    "runtime.base_optimizer": {"DeepSpeedOptimizer": ShardedOptimizer},
    "runtime.fp16.onebit": {n: absent.kind(n, *_ONE_BIT) for n in _ONE_BIT_CLASSES.values()},
    "runtime.utils": {"see_memory_usage": devices.see_memory_usage},
    "runtime.zero": _public(zero)
    | {"unwrap_model_for_generation": modules.gathered_for_generation},
    "runtime.zero.offload_config": {
        "OffloadDeviceEnum": engines.OffloadDeviceEnum,
        "OffloadStateTypeEnum": engines.OffloadStateTypeEnum,
    },
    # transformers swaps the second out and back around `Init`, and calls it only if `Init` does.
    "runtime.zero.partition_parameters": _ZERO | {"zero_wrapper_for_fp_tensor_constructor": None},
    "utils": _public(modules) | {"log_dist": _log_dist},
    "utils.logging": {"logger": log.logger, "log_dist": _log_dist},
    "utils.zero_to_fp32": {
        "get_model_state_file": files.get_model_state_file,
        "get_optim_files": files.get_optim_files,
    },
    "zero": _ZERO,
}
NAMES |= {
    f"runtime.fp16.onebit.{module}": {name: NAMES["runtime.fp16.onebit"][name]}
    for module, name in _ONE_BIT_CLASSES.items()
}
