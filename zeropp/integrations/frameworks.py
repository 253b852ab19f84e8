"""Adapting the libraries that a script has imported, and importing none that it has not.

The short adapters are here too, mostly for code that counts on how DeepSpeed works inside.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from zeropp.engine import DeepSpeedEngine
from zeropp.integrations import lightning, lockstep, pretrained
from zeropp.integrations.wrapping import wrap
from zeropp.params.engine_manager import EngineManager
from zeropp.state.managers import manager_of


def apply() -> None:
    """Call it whenever a library may have been imported since, as before making an engine."""
    for name in filter(sys.modules.get, _ADAPTERS):
        _adapt_once(name)
    lockstep.restore_layer_drop()


@functools.cache
def _adapt_once(name: str) -> None:
    _ADAPTERS[name](sys.modules[name])


def _adapt_trl(utils: ModuleType) -> None:
    # TRL takes DeepSpeed's hooks off to generate from gathered weights. Ours can stay.
    models: Any = importlib.import_module("trl.models.utils")
    models.remove_hooks = models.add_hooks = lambda engine: None
    if hasattr(utils, "maybe_gather_lm_head_ctx"):
        wrap(utils, "maybe_gather_lm_head_ctx", _gather_parameters_only)


def _gather_parameters_only(original: Any, *tensors: Tensor | None) -> Any:
    """In backward a saved weight comes back gathered, as a tensor with no `ds_status`."""
    return original(*(tensor for tensor in tensors if hasattr(tensor, "ds_status")))


def _adapt_swift(rollout: ModuleType) -> None:
    """For a rollout it moves each tensor's `.data` to the host, which frees none of our buffers."""
    mixin = rollout.RolloutTrainerMixin
    wrap(mixin, "offload_model", _offload_unless_sharded)
    wrap(mixin, "offload_optimizer", functools.partial(_ask_engine, DeepSpeedEngine.offload_states))
    wrap(mixin, "load_optimizer", functools.partial(_ask_engine, DeepSpeedEngine.reload_states))


def _offload_unless_sharded(original: Any, trainer: Any, model: nn.Module) -> Any:
    """Returns whether anything has moved."""
    sharded = any(isinstance(manager_of(param), EngineManager) for param in model.parameters())
    return False if sharded else original(trainer, model)


def _ask_engine(move: Callable[[DeepSpeedEngine], None], original: Any, trainer: Any) -> None:
    if isinstance(trainer.deepspeed, DeepSpeedEngine):
        move(trainer.deepspeed)
    else:
        original(trainer)


def _adapt_llama_factory(plugin: ModuleType) -> None:
    wrap(plugin.DeepSpeedEngine, "backward", _backward_and_step)


def _backward_and_step(original: Any, plugin: Any, loss: Tensor) -> None:
    """Its v1 trainer steps only without DeepSpeed. These are the calls that it makes then."""
    accelerator = plugin.accelerator
    accelerator.backward(loss, scale_wrt_gas=False)  # it has divided by the step's tokens
    if accelerator.sync_gradients:
        (optimizer,) = accelerator._optimizers
        optimizer.step()
        for prepared in accelerator._schedulers:
            prepared.scheduler.step()  # the wrapper would step once for each rank
        optimizer.zero_grad()


def _adapt_mmengine(logging: ModuleType) -> None:
    """Its runner's checkpoints hold the history of each logged number."""
    torch.serialization.add_safe_globals([logging.HistoryBuffer])  # two arrays and a length
    logging.HistoryBuffer()  # registers the class's statistics: a resumed run may never make one


_ADAPTERS: dict[str, Callable[[ModuleType], None]] = {
    "transformers.modeling_utils": pretrained.adapt_transformers,
    "transformers.generation.utils": lockstep.adapt_generation,
    "peft.peft_model": pretrained.adapt_peft,
    "lightning.pytorch.strategies.deepspeed": lightning.adapt_trainer,
    "pytorch_lightning.strategies.deepspeed": lightning.adapt_trainer,
    "lightning.fabric.strategies.deepspeed": lightning.adapt_fabric,
    "lightning_fabric.strategies.deepspeed": lightning.adapt_fabric,
    "mmengine.logging": _adapt_mmengine,
    "trl.trainer.utils": _adapt_trl,
    "swift.rlhf_trainers.rollout_mixin": _adapt_swift,
    "llamafactory.v1.plugins.trainer_plugins.distributed.deepspeed": _adapt_llama_factory,
}
