"""The optimizers' update rules, and the kernels that apply them in one pass."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeropp.errors import UsageError
from zeropp.op_builder import CPUAdamBuilder, FusedAdamBuilder
from zeropp.ops.native import Op, export

Group = dict[str, Any]

OP = Op(CPUAdamBuilder(), FusedAdamBuilder())
# Enough to fill a GPU, and few enough that torch sums them on one thread, in one order.
_MOST_PARTIAL_SUMS = 16384
_LEAST_PER_PARTIAL_SUM = 1024


class Coefficients(NamedTuple):
    """The fields of Coefficients in csrc/adam/jobs.h."""

    step_size: float
    l2: float = 0.0
    keep: float = 1.0
    eps: float = 0.0
    one_minus_beta1: float = 0.0
    one_minus_beta2: float = 0.0
    beta2: float = 0.0
    inverse_root_correction: float = 1.0


def _adam(group: Group, step: int, decoupled: bool) -> Coefficients:
    lr, decay = float(group["lr"]), group["weight_decay"]
    beta1, beta2 = map(float, group["betas"])
    corrected = group.get("bias_correction", True)
    return Coefficients(
        step_size=lr / (1 - beta1**step) if corrected else lr,
        l2=0.0 if decoupled else decay,
        keep=1 - lr * decay if decoupled else 1.0,
        eps=group["eps"],
        one_minus_beta1=1 - beta1,
        one_minus_beta2=1 - beta2,
        beta2=beta2,
        inverse_root_correction=1 / math.sqrt(1 - beta2**step) if corrected else 1.0,
    )


def _torch_adam(group: Group, step: int) -> Coefficients:
    return _adam(group, step, decoupled=group["decoupled_weight_decay"])


def _lion(group: Group, step: int) -> Coefficients:
    lr = float(group["lr"])
    beta1, beta2 = map(float, group["betas"])
    keep = 1 - lr * group["weight_decay"]
    return Coefficients(lr, keep=keep, one_minus_beta1=1 - beta1, one_minus_beta2=1 - beta2)


def _adagrad(group: Group, step: int) -> Coefficients:
    lr = float(group["lr"]) / (1 + (step - 1) * group.get("lr_decay", 0.0))
    return Coefficients(lr, l2=group["weight_decay"], eps=group["eps"])


class Rule(NamedTuple):
    """An update that the kernel can compute. Its state tensors all start at zero."""

    formula: int  # a Formula of csrc/adam/jobs.h
    state_keys: tuple[str, ...]
    coefficients: Callable[[Group, int], Coefficients]  # for a group's update, counted from 1


_MOMENTS = ("exp_avg", "exp_avg_sq")
ADAM = Rule(0, _MOMENTS, lambda group, step: _adam(group, step, decoupled=False))
ADAMW = Rule(0, _MOMENTS, lambda group, step: _adam(group, step, decoupled=True))
LION = Rule(1, ("exp_avg",), _lion)
ADAGRAD = Rule(2, ("sum",), _adagrad)
SQUARES = ("exp_avg_sq", "sum")  # the keys of state that is never negative

_TORCH_RULES: dict[type, Rule] = {
    torch.optim.Adam: Rule(0, _MOMENTS, _torch_adam),
    torch.optim.AdamW: Rule(0, _MOMENTS, _torch_adam),
    torch.optim.Adagrad: ADAGRAD,
}
_NOT_COMPUTED = ("amsgrad", "maximize", "differentiable", "initial_accumulator_value")


def unsupported_options(groups: Iterable[Group]) -> list[str]:
    return sorted({key for group in groups for key in _NOT_COMPUTED if group.get(key)})


def rule_for(optimizer: torch.optim.Optimizer) -> Rule | None:
    """The rule that computes what this optimizer's `step` would, if there is one."""
    if unsupported_options(optimizer.param_groups):
        return None
    if not hasattr(optimizer, "_rule"):
        return _TORCH_RULES.get(type(optimizer))
    # torch wraps each class's `step` for its hooks. A subclass with its own is another optimizer.
    own_step = inspect.unwrap(type(optimizer).step).__qualname__ != "FusedOptimizer.step"
    return None if own_step else optimizer._rule


class Segment(NamedTuple):
    offset: int
    length: int
    coefficients: Coefficients
    seed: int | None = None  # with one, what is narrower than fp32 is rounded stochastically


class Codes(NamedTuple):
    """State in 8 bits: see Note [Codes of state] in csrc/adam/compact.h."""

    codes: Tensor
    scales: Tensor


def _export_state(state: Tensor | Codes) -> Any:
    return tuple(map(export, state)) if isinstance(state, Codes) else export(state)


def recode(values: Tensor, codes: Codes, *, squares: bool, encodes: bool) -> None:
    """From `values` to the nearest `codes` if it `encodes`, and otherwise back."""
    OP.call("recode", values.device, export(values), _export_state(codes), squares, encodes)


class Buffers(NamedTuple):
    """Tensors of one size, and the segments of them to step."""

    weights: Tensor
    grad: Tensor
    state: Sequence[Tensor | Codes]
    copy: Tensor | None
    segments: Sequence[Segment]


def step_buffers(
    rule: Rule, buffers: Sequence[Buffers], grad_scale: float = 1.0, threads: int | None = None
) -> None:
    """Steps any number of buffers on one device, with as few launches as they fit in."""
    tensors, ranges = [], []
    for index, (weights, grad, state, copy, segments) in enumerate(buffers):
        states = list(map(_export_state, state))
        tensors.append((export(weights), export(grad), states, export(copy)))
        ranges += [(index, *segment) for segment in segments]
    device = buffers[0].weights.device
    OP.call("step", device, rule.formula, tensors, ranges, grad_scale, threads=threads)


def fused_step(
    rule: Rule,
    segments: Sequence[Segment],
    master: Tensor,
    grad: Tensor,
    state: Sequence[Tensor | Codes],
    *,
    grad_scale: float = 1.0,
    copy: Tensor | None = None,
    threads: int | None = None,
) -> None:
    """Steps segments of a flat shard by grad_scale * grad, and writes the new weights to copy."""
    step_buffers(rule, [Buffers(master, grad, state, copy, segments)], grad_scale, threads)


def add_squared_norm(
    values: Tensor | Iterable[Tensor],
    total: Tensor,
    *,
    numels: Sequence[int] | None = None,
    threads: int | None = None,
) -> None:
    """Adds the sum of squares to total. Only an Inf or a NaN in values makes it non-finite.

    Given their `numels`, the tensors need exist only one at a time.
    """
    tensors = [values] if isinstance(values, Tensor) else values
    if numels is None:
        numels = [each.numel() for each in tensors]
    if total.dtype != torch.float64 or total.numel() != 1:
        raise UsageError(f"total must be one float64, not {total.numel()} of {total.dtype}.")
    sizes = [min(numel // _LEAST_PER_PARTIAL_SUM + 1, _MOST_PARTIAL_SUMS) for numel in numels]
    partials = total.new_zeros(len(sizes), max(sizes, default=0))
    for each, row, size in zip(tensors, partials.unbind(), sizes, strict=True):
        OP.call("squared_norm", total.device, export(each), export(row[:size]), threads=threads)
    total += partials.sum(1).sum()
