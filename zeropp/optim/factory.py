"""Build the optimizer that a config names, and refuse those that ZeRO cannot serve."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from zeropp import log
from zeropp.config import Config, elementwise
from zeropp.errors import ConfigError, UntestedOptimizerError, UsageError, ZeRORuntimeException
from zeropp.ops.adagrad import DeepSpeedCPUAdagrad
from zeropp.ops.adam import DeepSpeedCPUAdam, FusedAdam
from zeropp.ops.lion import DeepSpeedCPULion, FusedLion
from zeropp.optim.nesting import held_values, nested_optimizers
from zeropp.plan.layout import full_shape

_TESTED = (
    torch.optim.Adam,
    torch.optim.AdamW,
    torch.optim.Adagrad,
    FusedAdam,
    FusedLion,
    DeepSpeedCPUAdam,
    DeepSpeedCPULion,
    DeepSpeedCPUAdagrad,
)


def build_optimizer(config: Config, parameters: Iterable[Any]) -> Optimizer:
    """The config's optimizer over `parameters`, which may be tensors or groups."""
    if config.optimizer is None:
        raise ConfigError('The config has no "optimizer" block. Add one, or pass an optimizer.')
    name, params = config.optimizer.type, dict(config.optimizer.params)
    offloaded = config.zero_optimization.offload_optimizer.device == "cpu"
    try:
        if name in ("Adam", "AdamW"):
            return _build_adam(name, parameters, params, offloaded)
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
    """Raise if `optimizer` may not run under `config`. It spends no memory."""
    name, zero = type(optimizer).__name__, config.zero_optimization
    for each in nested_optimizers(optimizer):
        _check_name(each)
        if zero.stage:
            _check_attributes(each)
    if (
        from_client
        and zero.offload_optimizer.device == "cpu"
        and config.zero_force_ds_cpu_optimizer
        and not isinstance(optimizer, DeepSpeedCPUAdam | DeepSpeedCPULion)
    ):
        raise ZeRORuntimeException(
            f"zero_optimization.offload_optimizer steps on the CPU, where your {name} may be "
            "much slower than an optimizer made for it. Either use "
            "zeropp.ops.adam.DeepSpeedCPUAdam (or name the optimizer in the config), or keep "
            f'{name} by setting "zero_force_ds_cpu_optimizer": false in the config.'
        )
    if zero.stage and not config.zero_allow_untested_optimizer and type(optimizer) not in _TESTED:
        raise UntestedOptimizerError(
            f"{name} is an untested ZeRO optimizer. If it updates each element on its own, as "
            'SGD and RMSprop do, set "zero_allow_untested_optimizer": true in the config.'
        )


def _check_name(optimizer: Optimizer) -> None:
    names = [cls.__name__ for cls in type(optimizer).__mro__]
    # bitsandbytes has one class for both widths, on top of one named for 8 bits.
    bits = getattr(getattr(optimizer, "args", None), "optim_bits", None)
    if bits is not None:
        names = [names[0], f"{names[0]} with {bits}-bit state"]
    for refusal in filter(None, map(elementwise.refusal, names)):
        raise UsageError(refusal)


def _check_attributes(optimizer: Optimizer) -> None:
    """Only what is in the groups and the state is cut into pieces. See Note [Stand-ins]."""
    params = {param for group in optimizer.param_groups for param in group["params"]}
    by_id = {id(param): param for param in params}
    held: dict[str, list[Tensor]] = defaultdict(list)
    for attribute, value in held_values(optimizer):
        held_tensor = by_id.get(value) if isinstance(value, int) else value
        if isinstance(held_tensor, Tensor):
            held[f"{type(optimizer).__name__}.{attribute}"].append(held_tensor)
    for where, tensors in held.items():
        trained = {full_shape(p) for p in params if p.requires_grad and not is_lazy(p)}
        shapes = {full_shape(tensor) for tensor in tensors if tensor not in params}
        if any(shape.numel() > 1 for shape in trained) and trained <= shapes:
            raise UsageError(
                f"{where} holds tensors in the shapes of the parameters, which zeropp cannot "
                "shard. Keep them in the optimizer's state[param], or use stage 0."
            )
        if not params.isdisjoint(tensors):
            log.warn_once(
                f"{where} holds parameters of the model or their ids, but the step works on "
                "shards. What it looks up or changes through that attribute misses those."
            )
