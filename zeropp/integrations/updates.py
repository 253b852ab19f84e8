"""accelerate's calls from `backward` to `zero_grad`, doing what they do without a plugin.

Note [The script steps]
For DeepSpeed, accelerate makes the update inside `backward`, and the optimizer and scheduler that
`prepare` returns do nothing. So whatever a script does between `backward` and `step` comes too
late: a second loss, clipping, a checkpoint. Here `backward` only adds to the gradients, and the
script steps whatever `prepare` gave it. An engine steps only what the script has no hold of, which
is an optimizer or a scheduler that the config names and no dummy stands for.
"""

import weakref
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import GradientState
from accelerate.utils import DistributedType
from accelerate.utils import deepspeed as wrappers
from torch import Tensor

from zeropp import log
from zeropp.engine import DeepSpeedEngine
from zeropp.errors import UsageError
from zeropp.integrations import clipping
from zeropp.integrations.accelerate_settings import is_trainers
from zeropp.integrations.wrapping import wrap
from zeropp.params.client_optimizer import run_closure

_given_to_script = weakref.WeakSet[Any]()  # engines' optimizers and schedulers
_unused_backwards = weakref.WeakKeyDictionary[DeepSpeedEngine, int]()  # before its first update
# Each engine's accumulation steps as accelerate last saw them, to notice `set_train_batch_size`.
_known_steps = weakref.WeakKeyDictionary[DeepSpeedEngine, int]()
_PATIENCE = 100


def apply() -> None:
    wrap(Accelerator, "accumulate", _accumulate)
    wrap(Accelerator, "backward", _backward)
    wrap(Accelerator, "clip_grad_norm_", _clip_norm)
    wrap(Accelerator, "clip_grad_value_", _clip_value)
    wrap(wrappers.DeepSpeedEngineWrapper, "backward", _engine_backward)
    wrap(wrappers.DeepSpeedOptimizerWrapper, "step", _step_optimizer)
    wrap(wrappers.DeepSpeedSchedulerWrapper, "step", _step_scheduler)
    wrappers.DeepSpeedOptimizerWrapper.zero_grad = AcceleratedOptimizer.zero_grad


def leave_to_script(accelerator: Any, prepared: Any) -> None:
    """Note something that `prepare` is returning. See Note [The script steps]."""
    if isinstance(prepared, wrappers.DeepSpeedOptimizerWrapper):
        _given_to_script.add(prepared.optimizer)
    elif isinstance(prepared, wrappers.DeepSpeedSchedulerWrapper):
        _given_to_script.add(prepared.scheduler)
        prepared.step_with_optimizer = accelerator.step_scheduler_with_optimizer
    elif isinstance(prepared, DeepSpeedEngine):
        prepared._accumulation.divides_plain_backward = False
        _known_steps[prepared] = prepared._accumulation.micro_batches
        if is_trainers(accelerator):  # the limit is `max_grad_norm`, which Trainer applies
            clipping.leave_to_script(prepared)


def engines_of(accelerator: Any) -> list[DeepSpeedEngine]:
    return [model for model in accelerator._models if isinstance(model, DeepSpeedEngine)]


def _follow_engines(accelerator: Any) -> None:
    """Take over a number of accumulation steps that the script has set on an engine."""
    for engine in engines_of(accelerator):
        steps = engine._accumulation.micro_batches
        if _known_steps.get(engine, steps) != steps:
            if is_trainers(accelerator):
                raise UsageError(
                    "set_train_batch_size cannot reach Trainer, which counts its steps as train() "
                    "begins. Set gradient_accumulation_steps in its arguments, before train()."
                )
            accelerator.gradient_accumulation_steps = _known_steps[engine] = steps


def _accumulate(original: Any, accelerator: Any, *models: Any) -> Any:
    _follow_engines(accelerator)
    return original(accelerator, *models)


def _backward(original: Any, accelerator: Any, loss: Tensor, **options: Any) -> Any:
    if accelerator.distributed_type != DistributedType.DEEPSPEED:
        return original(accelerator, loss, **options)
    if accelerator.deepspeed_engine_wrapped is None:
        raise UsageError("accelerator.backward needs a model: call accelerator.prepare first.")
    engines = [
        engine
        for engine in engines_of(accelerator)
        if engine._stepper is not None and engine.optimizer in _given_to_script
    ] or [accelerator.deepspeed_engine_wrapped.engine]
    _follow_engines(accelerator)
    steps, boundary = accelerator.gradient_accumulation_steps, accelerator.sync_gradients
    for engine in engines:
        engine.set_gradient_accumulation_boundary(boundary)
        if not is_trainers(accelerator):
            engine._accumulation.micro_batches = _known_steps[engine] = steps
    if options.pop("scale_wrt_gas", True) and steps > 1:
        loss = loss / steps
    # One engine runs the backward, and the others take their gradients from it. In fp16 that is
    # the one with the lowest loss scale, or another's overflows would never lower the scale in use.
    first = min(engines, key=lambda engine: engine._runtime.scaler.cur_scale)
    return wrappers.DeepSpeedEngineWrapper(first).backward(loss, scale_wrt_gas=False, **options)


def _engine_backward(
    original: Any, wrapper: Any, loss: Tensor, sync_gradients: bool | None = None, **options: Any
) -> None:
    engine = wrapper.engine
    boundary = GradientState().sync_gradients if sync_gradients is None else sync_gradients
    engine.set_gradient_accumulation_boundary(boundary)
    engine.backward(loss, **options)
    if boundary and engine.optimizer not in _given_to_script:
        engine.step()
    elif boundary and not engine.global_steps:
        _unused_backwards[engine] = _unused_backwards.get(engine, 0) + 1
        if _unused_backwards[engine] == _PATIENCE:
            log.warn(
                f"accelerator.backward has run {_PATIENCE} times, and nothing is trained yet. As "
                "without DeepSpeed, the update is made by optimizer.step(): call that."
            )


def _clip_norm(
    original: Any, accelerator: Any, parameters: Any, max_norm: float, norm_type: float = 2
) -> Any:
    if accelerator.distributed_type != DistributedType.DEEPSPEED:
        return original(accelerator, parameters, max_norm, norm_type)
    return clipping.clip_norm(engines_of(accelerator), parameters, max_norm, norm_type)


def _clip_value(original: Any, accelerator: Any, parameters: Any, clip_value: float) -> None:
    if accelerator.distributed_type != DistributedType.DEEPSPEED:
        original(accelerator, parameters, clip_value)
    else:
        torch.nn.utils.clip_grad_value_(parameters, clip_value)


def _step_optimizer(original: Any, wrapper: Any, closure: Any = None) -> None:
    engine = wrapper.optimizer._engine
    if engine._destroyed or not wrapper.gradient_state.sync_gradients:
        return
    run_closure(closure)
    if not wrapper.optimizer._client.has_work:  # as when the loss did not reach this model
        return
    scheduler = engine.lr_scheduler  # it stays the engine's, so that checkpoints hold it
    engine.lr_scheduler = None if scheduler in _given_to_script else scheduler
    try:
        engine.set_gradient_accumulation_boundary(True)
        engine._step(keep_gradients=True)
    finally:
        engine.lr_scheduler = scheduler


def _step_scheduler(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Once for each update, not once for each rank too: a config's schedule counts updates."""
    skipped = any(optimizer.step_was_skipped for optimizer in wrapper.optimizers)
    updated = wrapper.gradient_state.sync_gradients and not skipped
    if wrapper.scheduler in _given_to_script and (updated or not wrapper.step_with_optimizer):
        wrapper.scheduler.step(*args, **kwargs)
