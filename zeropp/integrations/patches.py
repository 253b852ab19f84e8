"""Putting zeropp's changes into accelerate and transformers, with those to how they start up."""

import functools
import importlib
import os
import sys
from typing import Any

import accelerate
import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from accelerate.utils import deepspeed as accelerate_deepspeed

from zeropp.comm.bootstrap import init_distributed
from zeropp.comm.discovery import discover
from zeropp.config import read_config
from zeropp.config.keys import TAKE_AUTO
from zeropp.config.review import asks_to_split_experts
from zeropp.config.values import number_if_written_as_one
from zeropp.engine import DeepSpeedEngine
from zeropp.errors import UsageError
from zeropp.integrations import (
    accelerate_settings,
    framework_urls,
    frameworks,
    mismatched,
    preparing,
    preparing_again,
    pretrained,
    quantized,
    sequence_loss,
    sequence_parallel,
    trainer_calls,
    updates,
)
from zeropp.integrations.names.files import clone_tensors_for_torch_save
from zeropp.integrations.wrapping import wrap
from zeropp.ops.step import rule_for

_EXPORTED_ONLY_WITH_DEEPSPEED = (
    "DeepSpeedEngineWrapper",
    "DeepSpeedOptimizerWrapper",
    "DeepSpeedSchedulerWrapper",
    "DummyOptim",
    "DummyScheduler",
    "HfDeepSpeedConfig",
    "get_active_deepspeed_plugin",
    "map_pytorch_optim_to_deepspeed",
)


@functools.cache
def apply() -> None:
    wrap(accelerate_deepspeed.HfDeepSpeedConfig, "__init__", _read_as_zeropp_does)
    wrap(accelerate_deepspeed.HfDeepSpeedConfig, "is_zero3", _or_splits_experts)
    wrap(accelerate_deepspeed, "map_pytorch_optim_to_deepspeed", _map_only_alike)
    wrap(PartialState, "__init__", _join_srun_or_mpirun)
    wrap(PartialState, "_prepare_backend", _use_gloo_without_gpus)
    wrap(AcceleratorState, "__init__", _refuse_unsharded_runs)
    wrap(accelerate.DeepSpeedPlugin, "__post_init__", accelerate_settings.follow_plugin)
    wrap(accelerate.Accelerator, "__init__", accelerate_settings.note_set_up)
    wrap(accelerate.Accelerator, "get_state_dict", _gather_whatever_the_flag)
    wrap(accelerate.Accelerator, "save_state", framework_urls.refuse_for_accelerate)
    preparing.apply()
    updates.apply()
    preparing_again.apply()
    sequence_parallel.apply()
    _refresh_imports()


@functools.cache
def _apply_to_config_class(cls: type) -> None:
    """transformers is patched when its config class is first used: it is slow to import."""
    if any(base.__module__.startswith("transformers.") for base in cls.__mro__):
        mismatched.apply()
        quantized.apply()
        frameworks.apply()  # a model that was loaded sharded may be saved before any engine has it
    if hasattr(cls, "trainer_config_finalize"):
        settings = importlib.import_module("zeropp.integrations.trainer_settings")
        wrap(cls, "trainer_config_process", settings.at_set_up)
        wrap(cls, "trainer_config_process", framework_urls.refuse_for_trainer)
        wrap(cls, "trainer_config_finalize", settings.before_training)
        trainer = importlib.import_module("transformers.trainer")
        wrap(trainer, "deepspeed_init", settings.keep_optimizers)
        wrap(trainer, "deepspeed_load_checkpoint", pretrained.load_saved_embeddings)
        wrap(trainer.Trainer, "save_model", pretrained.save_whole_adapters)
        for name in ("evaluation_loop", "save_model"):
            wrap(trainer.Trainer, name, _on_one_model)
        wrap(trainer.Trainer, "train", _end_on_one_model)
        trainer_calls.apply(trainer)
        sequence_parallel.apply_to_trainer(trainer)
        sequence_loss.apply(trainer)


def _read_as_zeropp_does(original: Any, self: Any, config_file_or_dict: Any) -> None:
    """accelerate reads strict JSON only, and would take stage "3" for no sharding."""
    _apply_to_config_class(self.__class__)
    config = read_config(config_file_or_dict)
    zero = config.get("zero_optimization")
    if isinstance(zero, dict) and "stage" in zero:
        zero["stage"] = number_if_written_as_one(zero["stage"])
    if isinstance(block := config.get("tensor_parallel"), dict) and "autotp_size" in block:
        block["autotp_size"] = number_if_written_as_one(block["autotp_size"]) or 1  # it divides
    for name, key in (each.split(".") for each in TAKE_AUTO):
        if isinstance(block := config.get(name), dict) and block.get(key) == "auto":
            del block[key]  # accelerate refuses an "auto" that it cannot fill
    for name in ("optimizer", "scheduler"):
        if not config.get(name, True):
            del config[name]  # these libraries would take an empty block for one
    original(self, config)


def _or_splits_experts(original: Any, self: Any) -> bool:
    """For `is_zero3`, by which transformers decides to load under `zero.Init`."""
    return bool(original(self)) or asks_to_split_experts(self.config)


def _gather_whatever_the_flag(original: Any, self: Any, model: Any, unwrap: bool = True) -> Any:
    """At stage 3 accelerate wants the engine itself, and the config's leave to gather."""
    if self.distributed_type != DistributedType.DEEPSPEED:
        return original(self, model, unwrap)
    module = self.unwrap_model(model)
    for engine in [model, *updates.engines_of(self)]:
        sharded = isinstance(engine, DeepSpeedEngine) and engine._settings.releases_parameters
        if sharded and engine.module is module:
            return engine._zero3_consolidated_16bit_state_dict()
    return clone_tensors_for_torch_save(module.state_dict())


def _on_one_model(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """With local steps, each group has weights of its own."""
    if isinstance(trainer.deepspeed, DeepSpeedEngine):
        trainer.deepspeed._become_one_model()
    return original(trainer, *args, **kwargs)


def _end_on_one_model(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(trainer, *args, **kwargs)
    return _on_one_model(lambda _: result, trainer)


def _map_only_alike(original: Any, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """For offload accelerate turns any optimizer, even SGD, into CPU Adam without a word.

    Left as they are, the others meet the offload guard, which says what to do.
    """
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or not rule_for(optimizer):
        return optimizer
    mapped: torch.optim.Optimizer = original(optimizer)
    mapped.state.update(optimizer.state)  # a script may have loaded some before `prepare`
    return mapped


def _join_srun_or_mpirun(original: Any, self: Any, cpu: bool = False, **kwargs: Any) -> None:
    """accelerate knows torchrun's variables only, and would take each task for the only one."""
    if not (PartialState._shared_state or torch.distributed.is_initialized()):
        init_method = kwargs.get("init_method")
        if discover(needs_master=init_method in (None, "env://")):
            init_distributed(
                kwargs.get("backend") or ("gloo" if cpu else None),
                auto_mpi_discovery=False,
                timeout=kwargs.get("timeout"),
                init_method=init_method,
                rank=int(os.environ["RANK"]),
                world_size=int(os.environ["WORLD_SIZE"]),
            )
    original(self, cpu, **kwargs)


def _use_gloo_without_gpus(original: Any, self: Any, cpu: bool, *args: Any, **kwargs: Any) -> Any:
    """With no GPU and no `cpu=True`, each rank would believe that it is the only one."""
    backend, kind = original(self, cpu, *args, **kwargs)
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if backend is None and several and not torch.accelerator.is_available():
        return "gloo", DistributedType.MULTI_CPU
    return backend, kind


def _refuse_unsharded_runs(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if kwargs.get("deepspeed_plugin") is None:
        return
    if self.distributed_type != DistributedType.DEEPSPEED:
        raise UsageError(
            "accelerate would ignore the DeepSpeed plugin, as it does with cpu=True, with "
            "ACCELERATE_USE_CPU and after an Accelerator without the plugin. Remove those: "
            "where there is no GPU, zeropp runs on the CPU by itself."
        )
    if self.num_processes < int(os.environ.get("WORLD_SIZE", "1")):
        raise UsageError(
            "accelerate was set up before zeropp was enabled, and takes each rank for the only "
            "one. Call zeropp.integrations.enable() before the first PartialState()."
        )


def _refresh_imports() -> None:
    """Modules that were imported earlier have settled on DeepSpeed being absent."""
    for name in _EXPORTED_ONLY_WITH_DEEPSPEED:
        for module in ("accelerate.utils", "accelerate.accelerator", "transformers.trainer"):
            if module in sys.modules:
                setattr(sys.modules[module], name, getattr(accelerate_deepspeed, name))
    integration: Any = sys.modules.get("transformers.integrations.deepspeed")
    if getattr(integration, "DeepSpeedConfig", None) is object:
        # A class cannot leave `object` for another base. Whoever holds an old one gets the new.
        old = (integration.HfDeepSpeedConfig, integration.HfTrainerDeepSpeedConfig)
        importlib.reload(integration)
        for cls in old:
            new = getattr(integration, cls.__name__)
            cls.__new__ = lambda _, *args, _new=new, **kwargs: _new(*args, **kwargs)
