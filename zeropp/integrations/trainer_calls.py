"""Trainer's `train`, `evaluate`, `predict` and `save_model`, in any order, as under DDP.

For DeepSpeed, Trainer builds one engine, for whichever call comes first, and fills that call's
numbers into the config for good. Here each `train` gets a new engine, which carries on with the
last one's optimizer. The other calls use the engine that there is, or make one for inference.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any
from unittest import mock

from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper

from zeropp.engine import DeepSpeedEngine
from zeropp.integrations.preparing_again import is_replaced
from zeropp.integrations.updates import engines_of
from zeropp.integrations.wrapping import wrap
from zeropp.state.parameter import is_released

_LENGTHS = "warmup_num_steps", "total_num_steps"


def apply(module: Any) -> None:
    """To `transformers.trainer`."""
    wrap(module, "deepspeed_init", _carry_on)
    wrap(module.Trainer, "_inner_training_loop", _train)
    wrap(module.Trainer, "evaluation_loop", _evaluate)
    wrap(module.Trainer, "save_model", _save)


def _holder(trainer: Any) -> Any:
    return trainer.accelerator.state.deepspeed_plugin.hf_ds_config


@contextlib.contextmanager
def _without(config: dict[str, Any], *blocks: str) -> Iterator[None]:
    hidden = {name: config.pop(name) for name in blocks if name in config}
    try:
        yield
    finally:
        config.update(hidden)


@contextlib.contextmanager
def _lengths_for_one_call(config: dict[str, Any]) -> Iterator[None]:
    """Those that the config leaves to Trainer depend on the call's number of steps."""
    before = copy.copy((config.get("scheduler") or {}).get("params") or {})
    try:
        yield
    finally:
        params = (config.get("scheduler") or {}).get("params") or {}
        for name in _LENGTHS:
            if name not in before:
                params.pop(name, None)
            elif before[name] == "auto":
                params[name] = "auto"


def _train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not trainer.is_deepspeed_enabled:
        return original(trainer, *args, **kwargs)
    if isinstance(trainer.model_wrapped, DeepSpeedEngine):
        trainer.model_wrapped = trainer.model  # Trainer prepares only a model that is not wrapped
    config = _holder(trainer).config
    with _lengths_for_one_call(config), contextlib.ExitStack() as stack:
        if isinstance(trainer.optimizer, DeepSpeedOptimizerWrapper) and "optimizer" in config:
            # The one that was built from this block now counts as the script's, offloaded or not.
            stack.enter_context(_without(config, "optimizer"))
            config["zero_force_ds_cpu_optimizer"] = False
        return original(trainer, *args, **kwargs)


def _carry_on(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `deepspeed_init`, which drops the optimizer of an earlier `train`."""
    earlier, own_scheduler = trainer.optimizer, trainer.lr_scheduler
    if not isinstance(earlier, DeepSpeedOptimizerWrapper):
        return original(trainer, *args, **kwargs)
    if isinstance(own_scheduler, DeepSpeedSchedulerWrapper):
        own_scheduler = None  # it was built for that call, and starts again
    with mock.patch.object(trainer, "create_optimizer", lambda: earlier.optimizer.optimizer):
        optimizer, scheduler = original(trainer, *args, **kwargs)
    return optimizer, scheduler or own_scheduler


def _lacks_engine(trainer: Any) -> bool:
    """Another Trainer of the same model may have replaced the one that it had."""
    engine = trainer.deepspeed
    has_one = engine is not None and engines_of(trainer.accelerator) and not is_replaced(engine)
    return bool(trainer.is_deepspeed_enabled) and not has_one


def _prepare_for_inference(trainer: Any) -> None:
    """Trainer would refuse that below stage 3, and delete the config's optimizer."""
    holder = _holder(trainer)
    with _lengths_for_one_call(holder.config):
        holder.trainer_config_finalize(trainer.args, trainer.model, 0)
    with _without(holder.config, "optimizer", "scheduler"):
        trainer.deepspeed = trainer.model_wrapped = trainer.accelerator.prepare(trainer.model)


def _evaluate(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if _lacks_engine(trainer):
        _prepare_for_inference(trainer)
    return original(trainer, *args, **kwargs)


def _save(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not _lacks_engine(trainer):
        return original(trainer, *args, **kwargs)
    if any(map(is_released, trainer.model.parameters())):
        _prepare_for_inference(trainer)
        return original(trainer, *args, **kwargs)
    # Every rank has the whole model, which an engine might round to 16 bits.
    with mock.patch.object(trainer, "is_deepspeed_enabled", False):
        return original(trainer, *args, **kwargs)
