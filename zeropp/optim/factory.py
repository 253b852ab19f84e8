"""Build the optimizer that a config names, and refuse those that ZeRO cannot serve."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zeropp.config import Config, optimizer_names
from zeropp.errors import ConfigError, UsageError
from zeropp.ops.adagrad import DeepSpeedCPUAdagrad
from zeropp.ops.adam import DeepSpeedCPUAdam, FusedAdam
from zeropp.ops.lion import DeepSpeedCPULion, FusedLion
from zeropp.optim import nesting
from zeropp.optim.combined import parts_of
from zeropp.optim.lamb import Lamb
from zeropp.optim.muon_with_adam import build_muon
from zeropp.optim.stepping import TENSORWISE, has_kernel
from zeropp.plan.optimizers import Traits, check_settings

_TESTED = (
    torch.optim.Adam,
    torch.optim.AdamW,
    torch.optim.Adagrad,
    FusedAdam,
    FusedLion,
    DeepSpeedCPUAdam,
    DeepSpeedCPULion,
    DeepSpeedCPUAdagrad,
    *TENSORWISE,
)


def is_tested(optimizer: Optimizer) -> bool:
    """If not, stages above 0 need `zero_allow_untested_optimizer`."""
    return type(optimizer) in _TESTED or isinstance(optimizer, Lamb)


def build_optimizer(config: Config, parameters: Iterable[Any], model: nn.Module) -> Optimizer:
    """Build the config's optimizer over `parameters` of `model`: tensors or parameter groups."""
    if config.optimizer is None:
        raise ConfigError('The config has no "optimizer" block. Add one, or pass an optimizer.')
    name, params = config.optimizer.type, dict(config.optimizer.params)
    offloaded = config.zero_optimization.offload_optimizer.device != "none"
    try:
        if name in ("Adam", "AdamW"):
            return _build_adam(name, parameters, params, offloaded)
        if name == "Muon":
            adam = functools.partial(_build_adam, "Adam", offloaded=offloaded)
            return build_muon(list(parameters), model, params, adam, config.scheduler)
        if name == "Lamb":
            return Lamb(parameters, **params)
        if name == "Lion":
            return (DeepSpeedCPULion if offloaded else FusedLion)(parameters, **params)
        if name == "Adagrad" and params.keys() <= {"lr", "eps", "weight_decay"}:
            return DeepSpeedCPUAdagrad(parameters, **params)
        optimizer: Optimizer = getattr(torch.optim, name)(parameters, **params)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The config's {name} optimizer cannot be built: {error}") from error
    return optimizer


def _build_adam(
    name: str, parameters: Iterable[Any], params: dict[str, Any], offloaded: bool
) -> Optimizer:
    # As in DeepSpeed, "Adam" decouples its weight decay unless it is told not to.
    decoupled = params.pop("adam_w_mode", True) or name == "AdamW"
    if not params.pop("torch_adam", False):
        if not params.get("amsgrad"):
            if offloaded:
                return DeepSpeedCPUAdam(parameters, adamw_mode=decoupled, **params)
            return FusedAdam(parameters, adam_w_mode=decoupled, **params)
        params.setdefault("weight_decay", 0.0)
    if not params.pop("bias_correction", True):
        raise ValueError("torch_adam and amsgrad need bias_correction")
    return (torch.optim.AdamW if decoupled else torch.optim.Adam)(parameters, **params)


def check_optimizer(config: Config, optimizer: Optimizer, from_client: bool) -> None:
    """Raise if `optimizer` may not run under `config`. The check allocates no state."""
    for part in parts_of(optimizer):
        for each in nesting.nested_optimizers(part):
            for kind in type(each).__mro__:
                if refusal := optimizer_names.refusal(kind.__name__):
                    raise UsageError(refusal)
        closure = inspect.signature(type(part).step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise UsageError(
                f"{type(part).__name__} needs a closure, but a sharded step cannot run forward and "
                "backward again. Use a variant whose step() takes none."
            )
        traits = Traits(
            type(part).__name__,
            has_kernel(part),
            is_tested(part),
            may_offload=not from_client or isinstance(part, DeepSpeedCPUAdam | DeepSpeedCPULion),
        )
        check_settings(config, traits)
