"""Reading and writing one parameter's master, gradient or optimizer state, at any stage.

The `full` functions take whole tensors; the `local` ones take this rank's piece, which may be
empty. Any rank may get a whole tensor alone, but all must set one.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zeropp.comm.collective import Action
from zeropp.errors import UsageError
from zeropp.optim.updaters import is_elementwise
from zeropp.params.client_optimizer import owner_of
from zeropp.params.engine_manager import EngineManager
from zeropp.plan.packed import is_plain
from zeropp.state.managers import manager_of
from zeropp.state.pulls import pull_master
from zeropp.state.sharded import unsharded


class _Handle:
    """Access to one parameter of an engine. Making it waits for all that is in flight."""

    def __init__(self, param: nn.Parameter, manager: EngineManager, collective: bool) -> None:
        self._runtime = manager.runtime
        if collective:
            manager.one_model.catch_up()
        self.model = manager.runtime.settled(collective=collective, masters=[])
        self.stepper, self._home = manager.stepper, self.model.homes[param]
        _, self.bucket, self.slot = self._home
        self.piece = self.bucket.piece_of(self.slot)
        self._layout = self.model.shards.layout("master", self.slot, self.bucket.numel)

    def weights(self) -> Tensor:
        self.settle_master()
        return self.bucket.values_of(self.piece)

    def settle_master(self) -> None:
        self._runtime.settled(collective=False, masters=[self.bucket])

    def gradient(self) -> Tensor | None:
        self._runtime.take_gradient_edits()
        piece = self._runtime.grads.piece_of(self._home)
        return None if piece is None else piece.to(torch.float32, copy=True)

    def set_gradient(self, value: Tensor, whole: bool) -> None:
        if self.bucket.gradients is None:
            raise UsageError(f"{self.slot.name} is not being trained, so it takes no gradient.")
        piece, shards = self.cut(value, whole), self.model.shards
        with shards.meeting_to_edit(self.slot.name) if whole else contextlib.nullcontext():
            self._runtime.set_gradient(self._home, piece)

    def state(self, key: str) -> Tensor | None:
        """Return this rank's piece of the element-wise optimizer state `key`, or None.

        It also sets `self.piece` to the piece whose state this rank has, which may differ from its
        piece of the master: see Note [Owners].
        """
        if self.stepper is None or not self.bucket.trainable or not owner_of(self.stepper.client):
            return None
        self.stepper.take_script_state()
        self.piece = self.stepper.editor.piece_of(self.slot)
        self._layout = self.stepper.editor.layout_of(key, self.slot)
        if not self.piece.length:  # an empty piece has an empty part of whatever state there is
            return self.bucket.values_of(self.piece).float()
        value: Any = self.stepper.updater_of[self.slot].read_state(self.piece).get(key)
        return value if is_elementwise(value) and value.shape == (self.piece.length,) else None

    def pull_weights(self) -> Tensor:
        return pull_master(self.bucket, self.slot, torch.float32)

    def pull_gradient(self) -> Tensor | None:
        self._runtime.take_gradient_edits()
        return self._runtime.grads.pull_of(self._home)

    def pull_state(self, key: str) -> Tensor | None:
        owner = self.stepper and self.bucket.trainable and owner_of(self.stepper.client)
        if self.stepper is None or not owner:
            return None
        self.stepper.take_script_state()
        return owner.offer.pull(self.stepper.editor.layout_of(key, self.slot), self.slot, key, None)

    def join(self, local: Tensor | None) -> Tensor | None:
        """The whole tensor of which each rank has a `local` piece, or None if any has none."""
        if self.model.step_mesh.any(Action.READ(self.slot.name), local is None):
            return None
        assert local is not None
        with self.model.step_mesh.agreed():
            return self._layout.gather(local, torch.float32).view(self.slot.shape)

    def cut(self, value: Tensor, whole: bool) -> Tensor:
        """Return this rank's piece of `value`, which is the `whole` tensor or just that piece."""
        expected = self.slot.numel if whole else self.piece.length
        if value.numel() != expected:
            raise UsageError(f"{self.slot.name} needs {expected} values, not {value.numel()}.")
        value = unsharded(value.detach())
        return self._layout.cut(value) if whole else value.reshape(-1)


_Select = Callable[[_Handle], Tensor | None]


def _get_local(param: nn.Parameter, select: _Select) -> Tensor | None:
    manager = manager_of(param)
    if not isinstance(manager, EngineManager) or not is_plain(param):
        return None
    return select(_Handle(param, manager, collective=False))


def _get_full(param: nn.Parameter, kind: str, select: _Select, pull: _Select) -> Tensor | None:
    """Join the piece that each rank `select`s, or else `pull` all of them."""
    manager = manager_of(param)
    if not isinstance(manager, EngineManager) or not is_plain(param):
        return None
    manager.one_model.catch_up()
    model = manager.runtime.model
    slot = model.homes[param].slot
    what = Action.IN_DTYPE(Action.READ(Action.TENSOR_OF(kind, slot.name)), "fp32")
    if model.step_mesh.together(what) is not None:
        handle = _Handle(param, manager, collective=True)
        return handle.join(select(handle))
    whole = pull(_Handle(param, manager, collective=False))
    return None if whole is None else whole.float().view(slot.shape)


def _handle(param: nn.Parameter, collective: bool) -> _Handle:
    manager = manager_of(param)
    if not is_plain(param):
        raise UsageError("A packed weight has no fp32 values. Edit it under GatheredParameters.")
    if not isinstance(manager, EngineManager):
        raise UsageError("This parameter belongs to no engine. Call zeropp.initialize first.")
    return _Handle(param, manager, collective)


def _set_weights(param: nn.Parameter, value: Tensor, whole: bool) -> None:
    handle = _handle(param, collective=True)
    values = handle.cut(value, whole)
    handle.settle_master()
    with handle.bucket.assigning() as shard:
        handle.piece.of_shard(shard).copy_(values)


def _set_state(param: nn.Parameter, value: Tensor, key: str, whole: bool) -> None:
    handle = _handle(param, collective=False)
    if handle.stepper is None or handle.state(key) is None:
        raise UsageError(f"The optimizer has no element-wise state {key!r} for {handle.slot.name}.")
    values, shards = handle.cut(value, whole), handle.model.shards
    # A rank may set its own piece alone.
    with shards.meeting_to_edit(handle.slot.name) if whole else contextlib.nullcontext():
        if handle.piece.length:
            handle.stepper.updater_of[handle.slot].write_elements(handle.piece, key, 0, values)


def safe_get_full_fp32_param(param: nn.Parameter) -> Tensor | None:
    return _get_full(param, "master", _Handle.weights, _Handle.pull_weights)


def safe_get_local_fp32_param(param: nn.Parameter) -> Tensor | None:
    return _get_local(param, lambda handle: handle.weights().to(torch.float32, copy=True))


def safe_get_full_grad(param: nn.Parameter) -> Tensor | None:
    """The gradient so far in this step, averaged over ranks."""
    return _get_full(param, "gradient", _Handle.gradient, _Handle.pull_gradient)


def safe_get_local_grad(param: nn.Parameter) -> Tensor | None:
    return _get_local(param, _Handle.gradient)


def safe_get_full_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    key = optim_state_key
    return _get_full(param, key, lambda it: it.state(key), lambda it: it.pull_state(key))


def safe_get_local_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    return _get_local(param, lambda handle: handle.state(optim_state_key))


def safe_set_full_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    _set_weights(param, value, whole=True)


def safe_set_local_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    """Collective, since other ranks hold copies of this piece."""
    _set_weights(param, value, whole=False)


def safe_set_full_grad(param: nn.Parameter, value: Tensor) -> None:
    _handle(param, collective=True).set_gradient(value, whole=True)


def safe_set_local_grad(param: nn.Parameter, value: Tensor) -> None:
    _handle(param, collective=False).set_gradient(value, whole=False)


def safe_set_full_optimizer_state(param: nn.Parameter, value: Tensor, optim_state_key: str) -> None:
    _set_state(param, value, optim_state_key, whole=True)


def safe_set_local_optimizer_state(
    param: nn.Parameter, value: Tensor, optim_state_key: str
) -> None:
    _set_state(param, value, optim_state_key, whole=False)
