"""Reading and writing one parameter's master, gradient or optimizer state, at any stage.

The `full` functions are collective and take whole tensors; the `local` ones take this rank's
piece, which may be empty.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from zeropp.errors import UsageError
from zeropp.optim.sharded import optimizer_of
from zeropp.sharding.layout import Piece
from zeropp.sharding.model import ShardedModel
from zeropp.sharding.parameter import keeper_of


class _Handle:
    """One parameter of an engine, with nothing in flight."""

    def __init__(self, param: nn.Parameter, model: ShardedModel, collective: bool) -> None:
        self.model = model
        _, self.bucket, self.slot = model.homes[param]
        nothing = Piece(self.slot, 0, 0, 0)
        self.piece = next((p for p in self.bucket.pieces if p.slot is self.slot), nothing)
        if collective:
            model.settle()
        else:
            model.quiesce()

    def weights(self) -> Tensor:
        return self.piece.of_shard(self.bucket.shard())

    def grad(self) -> Tensor | None:
        gradients = self.model.flow.sums.get(self.bucket)
        return self.piece.of_shard(gradients.total) if gradients and gradients.filled else None

    @property
    def loss_scale(self) -> float:
        optimizer = optimizer_of(self.model)
        return optimizer.loss_scale if optimizer else 1.0

    def state(self, key: str) -> Tensor | None:
        optimizer = optimizer_of(self.model)
        if optimizer is None or not self.bucket.trainable:
            return None
        state = optimizer.export_state(self.piece) if self.piece.length else {key: self.weights()}
        value = state.get(key)
        return value if isinstance(value, Tensor) and value.dim() else None

    def join(self, local: Tensor | None) -> Tensor | None:
        if self.model.world.any(f"read {self.slot.name}", local is None):
            return None
        assert local is not None
        shard = torch.zeros_like(self.bucket.shard(), dtype=torch.float32)
        self.piece.of_shard(shard).copy_(local)
        return self.slot.view(self.bucket.collect(shard, torch.float32)).clone()

    def cut(self, value: Tensor, whole: bool) -> Tensor:
        expected = self.slot.numel if whole else self.piece.length
        if value.numel() != expected:
            raise UsageError(f"{self.slot.name} needs {expected} values, not {value.numel()}.")
        return self.piece.of_whole(value.detach()) if whole else value.detach().reshape(-1)


def _get(
    param: nn.Parameter, whole: bool, select: Callable[[_Handle], Tensor | None]
) -> Tensor | None:
    model = keeper_of(param)
    if not isinstance(model, ShardedModel):
        return None
    handle = _Handle(param, model, collective=whole)
    local = select(handle)
    return handle.join(local) if whole else local


def _handle(param: nn.Parameter, collective: bool) -> _Handle:
    model = keeper_of(param)
    if not isinstance(model, ShardedModel):
        raise UsageError("This parameter belongs to no engine. Call zeropp.initialize first.")
    return _Handle(param, model, collective)


def _unscaled_grad(handle: _Handle) -> Tensor | None:
    grad = handle.grad()
    return None if grad is None else grad.float() / handle.loss_scale


def _set_weights(param: nn.Parameter, value: Tensor, whole: bool) -> None:
    handle = _handle(param, collective=True)
    shard = handle.bucket.shard().clone()
    handle.piece.of_shard(shard).copy_(handle.cut(value, whole))
    handle.bucket.assign(shard)


def _set_grad(param: nn.Parameter, value: Tensor, whole: bool) -> None:
    handle = _handle(param, collective=whole)
    grad = handle.grad()
    if grad is None:
        raise UsageError(
            f"{handle.slot.name} has no gradient now. Set it between the step's last "
            "engine.backward and engine.step."
        )
    grad.copy_(handle.cut(value, whole).float() * handle.loss_scale)
    handle.model.flow.sums[handle.bucket].active.add(handle.slot)


def _set_state(param: nn.Parameter, value: Tensor, key: str, whole: bool) -> None:
    handle = _handle(param, collective=False)
    state = handle.state(key)
    if state is None:
        raise UsageError(f"The optimizer has no element-wise state {key!r} for {handle.slot.name}.")
    state.copy_(handle.cut(value, whole))


def safe_get_full_fp32_param(param: nn.Parameter) -> Tensor | None:
    return _get(param, True, _Handle.weights)


def safe_get_local_fp32_param(param: nn.Parameter) -> Tensor | None:
    return _get(param, False, lambda handle: handle.weights().to(torch.float32, copy=True))


def safe_get_full_grad(param: nn.Parameter) -> Tensor | None:
    """The gradient averaged over ranks, between the step's last backward and the step."""
    return _get(param, True, _unscaled_grad)


def safe_get_local_grad(param: nn.Parameter) -> Tensor | None:
    return _get(param, False, _unscaled_grad)


def safe_get_full_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    return _get(param, True, lambda handle: handle.state(optim_state_key))


def safe_get_local_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    return _get(param, False, lambda handle: handle.state(optim_state_key))


def safe_set_full_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    _set_weights(param, value, whole=True)


def safe_set_local_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    """Collective, since other ranks hold copies of this piece."""
    _set_weights(param, value, whole=False)


def safe_set_full_grad(param: nn.Parameter, value: Tensor) -> None:
    _set_grad(param, value, whole=True)


def safe_set_local_grad(param: nn.Parameter, value: Tensor) -> None:
    _set_grad(param, value, whole=False)


def safe_set_full_optimizer_state(param: nn.Parameter, value: Tensor, optim_state_key: str) -> None:
    _set_state(param, value, optim_state_key, whole=True)


def safe_set_local_optimizer_state(
    param: nn.Parameter, value: Tensor, optim_state_key: str
) -> None:
    _set_state(param, value, optim_state_key, whole=False)
