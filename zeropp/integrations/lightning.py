"""Lightning's DeepSpeed strategies, made to train as their DDP strategies do."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from zeropp.integrations import clipping, framework_urls, lightning_checkpoints, lightning_settings
from zeropp.integrations.wrapping import wrap


def optimizing_trainer(module: nn.Module) -> Any:
    """The Trainer that calls backward for `module`, if any. It has divided the loss by then."""
    trainer = getattr(module, "_trainer", None)
    return trainer if getattr(module, "automatic_optimization", False) else None


def adapt_trainer(module: Any) -> None:
    """`module` is that of the strategy, under either of the package's names."""
    package = module.__name__.removesuffix(".strategies.deepspeed")
    # Before an evaluation it would drop every hook of the model: the script's, and the engine's.
    wrap(module, "remove_module_hooks", lambda *_: None)
    wrap(module, "_validate_checkpoint_directory", framework_urls.validate_only_folders)
    strategy = module.DeepSpeedStrategy
    # The Trainer then steps, and calls the hooks around a step, only after the last micro-batch.
    strategy.handles_gradient_accumulation = False
    wrap(strategy, "teardown", _leave_on_device)
    wrap(strategy, "on_train_end", _end_on_one_model)
    lightning_checkpoints.apply(package)
    lightning_settings.apply(strategy)
    precision = sys.modules[f"{package}.plugins.precision.deepspeed"].DeepSpeedPrecision
    wrap(precision, "clip_gradients", _clip_for_trainer)


def adapt_fabric(module: Any) -> None:
    wrap(module, "_validate_checkpoint_directory", framework_urls.validate_only_folders)
    strategy = module.DeepSpeedStrategy
    wrap(strategy, "clip_gradients_norm", _clip_norm_for_fabric)
    wrap(strategy, "clip_gradients_value", _clip_value_for_fabric)


def _leave_on_device(original: Any, strategy: Any) -> None:
    """After each call a Trainer moves weights and optimizer state to the CPU. Ours stay sharded."""
    module, optimizers = strategy.lightning_module, strategy.optimizers
    spared = {} if module is None else vars(module)
    spared["cpu"], strategy.optimizers = lambda: module, []
    try:
        original(strategy)
    finally:
        del spared["cpu"]
        strategy.optimizers = optimizers


def _end_on_one_model(original: Any, strategy: Any) -> None:
    """With local steps, each group has weights of its own."""
    strategy.model._become_one_model()
    original(strategy)


def _clip_for_trainer(
    original: Any,
    precision: Any,
    optimizer: Any,
    clip_val: float = 0.0,
    gradient_clip_algorithm: str = "norm",
) -> None:
    if clip_val > 0 and gradient_clip_algorithm == "value":
        torch.nn.utils.clip_grad_value_(_parameters_of(optimizer), clip_val)
    elif clip_val > 0:
        clipping.clip_norm([optimizer._engine], _parameters_of(optimizer), clip_val)


def _clip_norm_for_fabric(
    original: Any,
    strategy: Any,
    module: nn.Module,
    optimizer: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = True,
) -> Tensor:
    norm = clipping.clip_norm([optimizer._engine], _parameters_of(optimizer), max_norm, norm_type)
    # With a dynamic loss scale, an overflow is how the scale is found.
    if error_if_nonfinite and not optimizer.scaler.dynamic and not norm.isfinite():
        raise RuntimeError(
            f"The gradients' norm is {float(norm)}, so they cannot be clipped. To have the step "
            "skipped instead, pass error_if_nonfinite=False."
        )
    return norm


def _clip_value_for_fabric(
    original: Any, strategy: Any, module: nn.Module, optimizer: Any, clip_val: float
) -> None:
    torch.nn.utils.clip_grad_value_(_parameters_of(optimizer), clip_val)


def _parameters_of(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]
