"""The optimizer that `initialize` returns: `torch.optim`'s interface in front of an engine."""

import functools
import weakref
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from zeropp import log, torch_private
from zeropp.errors import UsageError
from zeropp.optim.stepper import Stepper
from zeropp.plan.layout import Piece
from zeropp.training.runtime import Runtime


class _Engine(Protocol):
    def step(self) -> None: ...

    def zero_grad(self) -> None: ...


class ShardedOptimizer(Optimizer):
    """Its `param_groups` are the client's own, so schedulers on either one take effect."""

    def __init__(self, engine: _Engine, runtime: Runtime, stepper: Stepper) -> None:
        # The base class's constructor is not called, since it would copy the groups.
        self._engine: _Engine | None = engine
        self._runtime, self._stepper = runtime, stepper
        self.optimizer = client = stepper.client
        self.defaults, self.state, self.scaler = client.defaults, client.state, stepper.scaler
        if _refuse_direct_step in torch_private.step_pre_hooks(client):
            log.warn(
                "This optimizer's state stayed with the engine that had it before, so it starts "
                "afresh. To carry it over, save a checkpoint there and load it here."
            )
        self._guards = [
            client.register_step_pre_hook(_refuse_direct_step),
            client.register_state_dict_pre_hook(_warn_of_missing_state),
        ]
        for owner in (client, runtime.model.module):
            vars(owner)["zero_grad"] = _AlsoClearing(owner, self)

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

    @property
    def grad_norm(self) -> float | None:
        return self._stepper.grad_norm

    @property
    def state_tensors(self) -> list[Tensor]:
        return [store.read() for store in self._stepper.updater.stores()]

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """The same as `engine.step()`."""
        if closure is not None:
            raise UsageError("A sharded step takes no closure. Call engine.backward, then step.")
        if self._engine is not None:
            self._engine.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The same as `engine.zero_grad()`."""
        if self._engine is not None:
            self._engine.zero_grad()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UsageError("Add parameter groups before zeropp.initialize, or initialize again.")

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, which only the same rank can load. Checkpoints load anywhere."""
        pieces, updater = self._settled_pieces(), self._stepper.updater
        return {
            "state": {key: updater.read_state(piece) for key, piece in pieces.items()},
            "param_groups": [
                {key: value for key, value in group.items() if key != "params"}
                for group in self.param_groups
            ],
            "loss_scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pieces = self._settled_pieces()
        if pieces.keys() != state_dict["state"].keys():
            raise UsageError(
                "This optimizer state is from another rank, number of ranks or optimizer. "
                "Use engine.save_checkpoint and engine.load_checkpoint, which work across them."
            )
        for key, piece in pieces.items():
            self._stepper.updater.write_state(piece, state_dict["state"][key])
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(saved)
        self.scaler.load_state_dict(state_dict["loss_scaler"])

    def _settled_pieces(self) -> dict[tuple[str, int, int], Piece]:
        self._runtime.settled(collective=False)
        return {(each.slot.name, each.start, each.length): each for each in self._stepper.pieces}

    def close(self) -> None:
        """Give the client's optimizer back to its owner, and free the state."""
        for guard in self._guards:
            guard.remove()
        self._engine = None
        self._stepper.close()


def _refuse_direct_step(*_: Any) -> None:
    raise UsageError(
        "This optimizer was given to zeropp.initialize, and its own step would see no gradients. "
        "Call engine.step() instead."
    )


def _warn_of_missing_state(*_: Any) -> None:
    log.warn_once(
        "The state of an optimizer that was given to zeropp.initialize lives in the engine, so its "
        "own state_dict holds no moments. Save with engine.save_checkpoint."
    )


class _AlsoClearing:
    """`zero_grad` of the client's model or optimizer, which must reach the engine's gradients."""

    def __init__(self, owner: Any, optimizer: ShardedOptimizer) -> None:
        self._owner: Any = weakref.ref(owner)
        self._optimizer = weakref.ref(optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        owner, optimizer = self._owner(), self._optimizer()
        if optimizer is not None:
            optimizer.zero_grad()
        with torch_private.plain_tensor_behaviour():
            type(owner).zero_grad(owner, *args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the owner belongs to no engine, and gets the plain method back."""
        return functools.partial, (type(self._owner()).zero_grad, self._owner())
