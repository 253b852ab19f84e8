"""Choosing how an optimizer is run: by our kernel, on slices, on owners, or on sharded tensors.

Sharded tensors are right for any optimizer. The other ways are quicker or smaller, and are taken
only for optimizers that are known to suit them.
"""

import enum
import inspect

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeropp import log
from zeropp.comm.collective import Action
from zeropp.comm.mesh import Mesh
from zeropp.config import Config, optimizer_names
from zeropp.config.params import ELEMENTWISE_IN_TORCH
from zeropp.errors import UsageError
from zeropp.ops.step import rule_for
from zeropp.optim import nesting
from zeropp.optim.combined import parts_of
from zeropp.optim.lamb import Lamb
from zeropp.optim.muon import Muon
from zeropp.optim.step_hooks import replaced_step

TENSORWISE = (torch.optim.Muon, torch.optim.Adafactor, Muon, Lamb)
_ELEMENTWISE = [
    getattr(torch.optim, name) for name in ("Adam", "AdamW", "Adagrad", *ELEMENTWISE_IN_TORCH)
]


class Stepping(enum.Enum):
    FUSED = enum.auto()
    SLICES = enum.auto()  # Note [Stand-ins]
    WHOLE = enum.auto()  # Note [Owners]
    SHARDED = enum.auto()  # Note [Sharded tensors]


_CONFIGURED = {
    "slices": Stepping.SLICES,
    "whole_tensors": Stepping.WHOLE,
    "sharded": Stepping.SHARDED,
}
_REPORTS = {
    Stepping.SLICES: "as configured has no fused kernel, so its own step runs on the shards. "
    "Plain Adam, AdamW, Lion and Adagrad take one pass over memory.",
    Stepping.WHOLE: "needs whole tensors, so each is stepped by one rank. A tensor that lies in "
    "several shards travels to that rank and back in every step, unquantized.",
    Stepping.SHARDED: "has no fused kernel, so every rank runs its own step, on sharded tensors.",
}


def has_kernel(optimizer: Optimizer) -> bool:
    return rule_for(optimizer) is not None and replaced_step(optimizer) is None


def choose_stepping(client: Optimizer, config: Config, hosts: Mesh) -> dict[Optimizer, Stepping]:
    """Choose for each optimizer in `client`. Collective, and refuses on every rank or on none."""
    chosen = {part: _choose(part, config) for part in parts_of(client)}
    for part, stepping in chosen.items():
        if stepping is Stepping.FUSED:
            continue
        _check_copies_of_weights(part, hosts)
        unsharded = "as configured has no fused kernel, so every rank runs its own step."
        report = _REPORTS[stepping] if _shards_state(config) else unsharded
        log.info(f"{type(part).__name__} {report}")
    return chosen


def _shards_state(config: Config) -> bool:
    return config.zero_optimization.stage > 0 or config.tensor_size > 1


def _choose(optimizer: Optimizer, config: Config) -> Stepping:
    if has_kernel(optimizer):
        return Stepping.FUSED
    if not _shards_state(config):
        return Stepping.SHARDED  # over one shard, which makes them plain tensors
    step_class = _class_with_step(type(optimizer))
    is_untouched = replaced_step(optimizer) is None
    if is_untouched and step_class in TENSORWISE:
        return Stepping.WHOLE
    if is_untouched and type(optimizer) in _ELEMENTWISE:
        return Stepping.SLICES
    if configured := _CONFIGURED.get(config.zeropp.optimizer_steps):
        return configured
    return Stepping.WHOLE if is_untouched and _is_known_by_name(optimizer) else Stepping.SHARDED


def _class_with_step(kind: type) -> type:
    return next(each for each in kind.__mro__ if "step" in vars(each) and _is_own_step(each))


def _is_own_step(kind: type) -> bool:
    """Whether `kind` defines `step` itself.

    torch's first instance of a class sets a wrapper of the inherited `step` on that class.
    """
    step = getattr(vars(kind)["step"], "__wrapped__", vars(kind)["step"])
    return not any(step is getattr(base, "step", None) for base in kind.__mro__[1:])


def _is_known_by_name(optimizer: Optimizer) -> bool:
    """Whether it is another library's Muon, Shampoo or the like, which steps each tensor alone."""
    step_class = _class_with_step(type(optimizer))
    if step_class.__module__.partition(".")[0] in ("bitsandbytes", "torchao"):
        return len(nesting.nested_optimizers(optimizer)) == 1
    overrides = any(_is_known(base) for base in step_class.__mro__[1:])
    code = getattr(inspect.unwrap(vars(step_class)["step"]), "__code__", None)
    # Some LAMBs clip by the norm of all gradients, and some Muons share tensors out by themselves.
    clips = getattr(optimizer, "defaults", {}).get("max_grad_norm")
    looks_across = clips or (code and {"dist", "distributed"} & set(code.co_names))
    is_listed = optimizer_names.needs_whole_tensors(step_class.__name__)
    return is_listed and not (overrides or looks_across)


def _is_known(kind: type) -> bool:
    is_torchs = kind.__module__.startswith("torch.optim") and kind is not Optimizer
    return is_torchs or optimizer_names.needs_whole_tensors(kind.__name__)


def _check_copies_of_weights(optimizer: Optimizer, hosts: Mesh) -> None:
    """Raise if the optimizer's state holds copies of the weights that differ between ranks.

    Lookahead makes such copies in its constructor, before every rank is given rank 0's weights.
    """
    checksums = [
        int(value.flatten().view(torch.uint8).sum())
        for table in nesting.state_tables(nesting.nested_optimizers(optimizer))
        for param, state in dict.items(table.owner.state)
        if isinstance(param, Tensor) and isinstance(state, dict)
        for value in dict.values(state)
        if type(value) is Tensor and _is_copy(value, param)
    ]
    if len(set(hosts.all_gather_object(Action.COMPARE_OPTIMIZERS(), sum(checksums)))) > 1:
        raise UsageError(
            f"{type(optimizer).__name__} holds copies of the weights, which differ between ranks. "
            "Build the model from the same seed on every rank."
        )


def _is_copy(value: Tensor, param: Tensor) -> bool:
    alike = (value.shape, value.dtype, value.device) == (param.shape, param.dtype, param.device)
    return alike and value.numel() > 0 and torch.equal(value, param)
