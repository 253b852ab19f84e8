"""The optimizer that `initialize` returns: `torch.optim`'s interface in front of an engine."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeropp import log, torch_private
from zeropp.errors import UsageError
from zeropp.optim.step_hooks import EngineMethod, call_step_hooks, step_hooks
from zeropp.optim.stepper import Stepper
from zeropp.params.client_optimizer import ClientOptimizer, run_closure
from zeropp.plan.layout import Piece, Slot
from zeropp.state.bucket import Bucket
from zeropp.state.pulls import pull_master
from zeropp.state.sharded import ShardedTensor, own_piece
from zeropp.state.shards import Cell, Layout
from zeropp.state.store import Access
from zeropp.training.runtime import Phase, Runtime

_Key = tuple[str, int, int]  # of a piece: the parameter's name, and where in it the piece lies


class _Engine(Protocol):
    def _step(self, *, keep_gradients: bool) -> None: ...

    def zero_grad(self, set_to_none: bool) -> None: ...


class ShardedOptimizer(Optimizer):
    """Its `param_groups` are the client's own, so schedulers on either one take effect."""

    def __init__(self, engine: _Engine, runtime: Runtime, stepper: Stepper) -> None:
        # The base class's constructor is not called, since it would copy the groups.
        self._engine = engine
        self._runtime, self._stepper = runtime, stepper
        self.optimizer, self.scaler = stepper.client, stepper.scaler
        self.defaults = self.optimizer.defaults
        self._client = ClientOptimizer(stepper, runtime, self._step_engine)
        self._loaded_masters: dict[_Key, Tensor] = {}  # that wait for the model's weights
        torch_private.add_hook_tables(self)
        zero_grad = functools.partial(_also_clear, weakref.ref(self))
        for owner in (*stepper.nest, runtime.model.module):
            vars(owner)["zero_grad"] = EngineMethod(owner, "zero_grad", zero_grad)

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def loss_scale(self) -> float:
        return self.scaler.cur_scale

    cur_scale = loss_scale

    @property
    def overflow(self) -> bool:
        return self._stepper.overflow

    @overflow.setter
    def overflow(self, overflow: bool) -> None:
        self._stepper.overflow = overflow

    @property
    def grad_norm(self) -> float | None:
        return self._stepper.grad_norm

    def __getattr__(self, name: str) -> Any:
        """Methods of the script's own optimizer, such as a schedule-free one's `eval`."""
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.optimizer, name)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The same as `engine.step()`, if there are gradients that it has not counted."""
        if self._stepper.has_ended:
            return self.optimizer.step(*filter(None, [closure]))
        loss = run_closure(closure)
        if self._client.has_work:
            self._step_engine()
        return loss

    def _step_engine(self) -> None:
        self._engine._step(keep_gradients=True)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The same as `engine.zero_grad()`."""
        if self._stepper.has_ended:
            self.optimizer.zero_grad(set_to_none)
        else:
            self._engine.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UsageError("Add parameter groups before zeropp.initialize, or initialize again.")

    def state_dict(self) -> dict[str, Any]:
        """That of the script's own optimizer, with any fp32 masters and dynamic loss scale."""
        for hook in torch_private.optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        self.take_edits()
        state_dict = self.optimizer.state_dict()
        model = self._runtime.model
        masters = {
            slot.name: _master_of(slot, bucket, self._runtime)
            for bucket in model.buckets
            if bucket.trainable and bucket.dtype != torch.float32
            if self._runtime.phase is not Phase.CLOSED  # the masters are a newer engine's
            for slot in bucket.slots
        }
        if masters:
            self._runtime.settled(collective=False)
            state_dict["masters"] = masters
        if self.scaler.dynamic:
            state_dict["loss_scaler"] = self.scaler.state_dict()
        for hook in torch_private.optimizer_hooks(self, "state_dict_post"):
            state_dict = hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` returned, or what a plain optimizer's did."""
        for hook in torch_private.optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, dict(state_dict)) or state_dict
        masters = state_dict.get("masters", {})
        if "loss_scaler" in state_dict and "params" not in state_dict["param_groups"][0]:
            with self._stepper.shards.meeting_to_edit("the optimizer's state"):
                self._load_share(state_dict)
        else:
            ours = ("masters", "loss_scaler")
            self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k not in ours})
            masters = self._cut_masters(masters)
        if "loss_scaler" in state_dict:
            self.scaler.load_state_dict(state_dict["loss_scaler"])
        if masters:
            self._runtime.settled(collective=False)
        self._loaded_masters = self._restore_masters(masters)
        for hook in torch_private.optimizer_hooks(self, "load_state_dict_post"):
            hook(self)

    def _cut_masters(self, masters: dict[str, Tensor]) -> dict[_Key, Tensor]:
        model = self._runtime.model
        return {
            _key(bucket.piece_of(slot)): own_piece(
                masters[slot.name], model.shards.layout("master", slot, bucket.numel)
            ).clone()
            for _, bucket, slot in model.homes.values()
            if slot.name in masters and masters[slot.name].shape == slot.shape
        }

    def _load_share(self, state_dict: dict[str, Any]) -> None:
        """One rank's pieces, as the releases with checkpoint formats 1 and 2 saved them."""
        self.take_edits()
        self._runtime.settled(collective=False)
        self._stepper.step_as_saved(state_dict["state"].keys())
        pieces = {_key(piece): piece for piece in self._stepper.pieces}
        if pieces.keys() != state_dict["state"].keys():
            raise UsageError(
                "This optimizer state is from another rank, number of ranks or optimizer. "
                "Use engine.save_checkpoint and engine.load_checkpoint, which work across them."
            )
        for key, piece in pieces.items():
            self._stepper.updater_of[piece.slot].write_state(piece, state_dict["state"][key])
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(saved)

    def _restore_masters(self, saved: dict[_Key, Tensor]) -> dict[_Key, Tensor]:
        """Give the weights back the precision that 16 bits lack. Returns those that do not fit.

        As in PyTorch, loading an optimizer never changes what the model computes. So a master is
        taken only if it rounds to the weight that the model has.
        """
        left = {}
        for bucket in self._runtime.model.buckets:
            for piece in (piece for piece in bucket.pieces if _key(piece) in saved):
                stored = bucket.master.window(piece.offset, piece.offset + piece.length)
                with stored.open(Access.UPDATE) as master:
                    values = saved[_key(piece)].to(master.device)
                    if torch.equal(values.to(bucket.dtype), master.to(bucket.dtype)):
                        master.copy_(values)
                    else:
                        left[_key(piece)] = saved[_key(piece)]
        return left

    # For the engine

    def take_edits(self) -> None:
        """Before the state is used: finish what the script has begun to do to it."""
        self._client.take_state()
        self._client.expire()
        if self._loaded_masters:  # the script may have loaded the model after the optimizer
            self._runtime.settled(collective=False)
            if self._restore_masters(self._loaded_masters):
                log.warn_once(
                    "The fp32 master weights in the optimizer's state_dict were left out, since "
                    "the model has other weights. Load the model's too, or use "
                    "engine.load_checkpoint."
                )
            self._loaded_masters = {}

    def around_update(self, update: Callable[[], None]) -> None:
        self._client.through_wrappers(functools.partial(self._between_hooks, update))

    def _between_hooks(self, update: Callable[[], None]) -> None:
        """Call the step hooks, in torch's order."""
        hooked = dict.fromkeys((self, self.optimizer, *self._stepper.parts))
        owners = [(None, self.optimizer), *((each, each) for each in hooked)]
        for owner, optimizer in owners:
            call_step_hooks(owner, optimizer, "step_pre")
        self.take_edits()
        update()
        torch_private.mark_stepped(self)
        if any(step_hooks(owner, "step_post") for owner, _ in owners):
            self._runtime.await_weights()  # a hook may use them, and an overlapped step has them
        for owner, optimizer in reversed(owners):
            call_step_hooks(owner, optimizer, "step_post")


def _key(piece: Piece) -> _Key:
    return piece.slot.name, piece.start, piece.length


def _master_of(slot: Slot, bucket: Bucket, runtime: Runtime) -> Tensor:
    shards = runtime.model.shards
    layout, device = shards.layout("master", slot, bucket.numel), shards.mesh.world.device
    values = _Master(runtime, bucket, bucket.piece_of(slot))
    return ShardedTensor.of(Cell(layout, values, bucket.master.dtype, device, True), slot.shape)


class _Master(NamedTuple):
    """The `Values` of a master in a state dict."""

    runtime: Runtime
    bucket: Bucket
    piece: Piece

    def read(self) -> Tensor:
        self.runtime.restore_parked()
        return self.bucket.values_of(self.piece).clone()

    def comes_in_pieces(self) -> bool:
        return True

    def stamp(self) -> int:
        return self.bucket.generation

    def pull(self, layout: Layout) -> Tensor:
        return pull_master(self.bucket, self.piece.slot, self.bucket.master.dtype)

    def write(self, piece: Tensor) -> None:
        raise UsageError("Change a master through its parameter, or by safe_set_full_fp32_param.")


def _also_clear(ours: weakref.ref[ShardedOptimizer], owner: Any, *args: Any, **kwargs: Any) -> None:
    """`zero_grad` of the client's model or optimizer, which must reach the engine's gradients."""
    optimizer = ours()
    plain = functools.partial(type(owner).zero_grad, owner, *args, **kwargs)
    if optimizer is None or optimizer._client.has_ended or optimizer._client.is_stepping:
        plain()
    else:  # the engine may keep its gradients, but others' are cleared as usual
        optimizer.zero_grad(args[0] if args else kwargs.get("set_to_none", True))
        optimizer._runtime.grads.hidden(plain)
