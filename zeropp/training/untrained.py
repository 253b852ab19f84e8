"""Refusing to use the gradients of parameters that the engine does not train.

The engine reduces gradients only for the optimizer that it was given. Any other parameter gets its
rank's own gradient, with the loss scale still in it, or at stage 3 none. That is harmless if the
script only means to leave the parameter alone, so the error waits for a read or a step.
"""

import functools
import weakref
from typing import NamedTuple, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from zeropp.errors import UsageError
from zeropp.optim.step_hooks import Guard
from zeropp.state.sharded import ShardedTensor
from zeropp.state.shards import Cell
from zeropp.training.model import ShardedModel

_models = WeakIdKeyDictionary()  # for each untrained parameter, a weak reference to its model


def _are_right(model: ShardedModel, scales_loss: bool) -> bool:
    """Whether untrained parameters get true gradients: on one rank, whole, with no loss scale."""
    return model.mesh.size == 1 and model.policy.resident and not scales_loss


class _Unreduced(NamedTuple):
    """The `Values` of an untrained parameter's gradient, which raise when they are used."""

    name: str

    def read(self) -> NoReturn:
        raise UsageError(
            f"The gradient of {self.name} was used, but zeropp.initialize was not given it to "
            "train, so it was not averaged over the ranks. Add it to the optimizer, or call "
            "requires_grad_(False) on it."
        )

    def write(self, piece: Tensor) -> NoReturn:
        self.read()


def unreduced_gradients(model: ShardedModel, scales_loss: bool) -> dict[nn.Parameter, Tensor]:
    """Return a placeholder `.grad` for each untrained parameter that requires a gradient."""
    if not model.gradients or _are_right(model, scales_loss):
        return {}
    device = model.mesh.world.device
    found: dict[nn.Parameter, Tensor] = {}
    for param, (_, bucket, slot) in model.homes.items():
        if param.requires_grad and not bucket.trainable:
            layout = model.shards.layout("gradient", slot, bucket.numel)
            cell = Cell(layout, _Unreduced(slot.name), bucket.dtype, device)
            found[param] = ShardedTensor.of(cell, slot.shape)
    return found


def guard_untrained(model: ShardedModel, scales_loss: bool) -> None:
    gradients_are_right = _are_right(model, scales_loss)
    for param, home in model.homes.items():
        _models.pop(param, None)  # an earlier engine's
        if not (home.bucket.trainable or gradients_are_right):
            _models[param] = weakref.ref(model)
            _watch_all_optimizers()


@functools.cache
def _watch_all_optimizers() -> None:
    register_optimizer_step_pre_hook(Guard(_check_step))


def _check_step(optimizer: Optimizer) -> None:
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        model = _models[param]() if param.requires_grad and param in _models else None
        # Below stage 3, an engine that does not train leaves the model a plain one.
        if model is not None and (model.gradients or not model.policy.resident):
            raise UsageError(
                f"{type(optimizer).__name__} would step {model.homes[param].slot.name}, which "
                "zeropp.initialize was not given to train, so its gradient is not the mean over "
                "the ranks. Pass all the optimizers, as in zeropp.initialize(optimizer=[first, "
                "second]), or give each its own module and engine."
            )
