"""The optimizer that `initialize` returns: norm, overflow check, clipping and the sharded step."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeropp import log
from zeropp.config import Config
from zeropp.errors import UsageError
from zeropp.ops.step import add_squared_norm
from zeropp.optim.scaler import LossScaler
from zeropp.optim.updaters import State, Work, make_updater
from zeropp.sharding.bucket import Bucket
from zeropp.sharding.layout import Piece, Slot
from zeropp.sharding.model import ShardedModel

_optimizers: weakref.WeakKeyDictionary[ShardedModel, Any] = weakref.WeakKeyDictionary()


def optimizer_of(model: ShardedModel) -> "ShardedOptimizer | None":
    optimizer: ShardedOptimizer | None = _optimizers[model]() if model in _optimizers else None
    return optimizer


def group_indices(optimizer: Optimizer | None) -> dict[nn.Parameter, int]:
    """The parameters to train, each with the index of its group."""
    groups = enumerate(optimizer.param_groups if optimizer else [])
    return {p: index for index, group in groups for p in group["params"] if p.requires_grad}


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

    def __init__(self, owner: Any, optimizer: "ShardedOptimizer") -> None:
        self._owner, self._optimizer = weakref.ref(owner), weakref.ref(optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        owner, optimizer = self._owner(), self._optimizer()
        if optimizer is not None:
            optimizer.zero_grad()
        with torch._C.DisableTorchFunctionSubclass():
            type(owner).zero_grad(owner, *args, **kwargs)  # type: ignore[union-attr]

    def __reduce__(self) -> Any:
        return functools.partial, (type(self._owner()).zero_grad, self._owner())  # type: ignore[union-attr]


class ShardedOptimizer(Optimizer):
    """Its `param_groups` are the client's own, so schedulers on either one take effect."""

    def __init__(self, client: Optimizer, model: ShardedModel, config: Config) -> None:
        # Not the base's constructor, which would copy the groups.
        self.optimizer, self._model, self._config = client, model, config
        self.defaults, self.state = client.defaults, client.state
        self.scaler = LossScaler(config)
        self.overflow = False
        self.grad_norm: float | None = None
        self._groups = group_indices(client)
        self._listed = sum(len(group["params"]) for group in client.param_groups)
        self._frozen = [p for g in client.param_groups for p in g["params"] if not p.requires_grad]
        self._updater = make_updater(client, model, self._groups)
        self._take_over_state()
        if _refuse_direct_step in client._optimizer_step_pre_hooks.values():
            log.warn(
                "This optimizer's state stayed with the engine that had it before, so it starts "
                "afresh. To carry it over, save a checkpoint there and load it here."
            )
        self._guards = [
            client.register_step_pre_hook(_refuse_direct_step),
            client.register_state_dict_pre_hook(_warn_of_missing_state),
        ]
        for owner in (client, model.module):
            vars(owner)["zero_grad"] = _AlsoClearing(owner, self)
        self.on_step: Callable[[], None] | None = None
        self.on_zero_grad: Callable[[], None] | None = None
        _optimizers[model] = weakref.ref(self)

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
    def state_keys(self) -> tuple[str, ...] | None:
        """The names of the element-wise state, where they are known before the first step."""
        return self._updater.state_keys

    @property
    def state_tensors(self) -> list[Tensor]:
        return self._updater.tensors

    def export_state(self, piece: Piece) -> State:
        return self._updater.export_state(piece)

    def import_state(self, piece: Piece, state: State) -> None:
        self._updater.import_state(piece, state)

    def _pieces(self) -> list[Piece]:
        return [piece for bucket in self._model.flow.sums for piece in bucket.pieces]

    def _take_over_state(self) -> None:
        """Carry on from whatever state the client has, and free its whole copy."""
        for piece in self._pieces():
            if state := self.optimizer.state.get(piece.slot.param):
                whole = {
                    k
                    for k, v in state.items()
                    if isinstance(v, Tensor) and v.shape == piece.slot.shape
                }
                cut = {key: piece.of_whole(state[key]) for key in whole - {"step"}}
                self.import_state(piece, state | cut)
        self.optimizer.state.clear()

    # torch's interface

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """The same as `engine.step()`."""
        if closure is not None:
            raise UsageError("A sharded step takes no closure. Call engine.backward, then step.")
        if self.on_step is not None:
            self.on_step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The same as `engine.zero_grad()`."""
        if self.on_zero_grad is not None:
            self.on_zero_grad()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UsageError("Add parameter groups before zeropp.initialize, or initialize again.")

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, which only the same rank can load. Checkpoints load anywhere."""
        self._model.quiesce()
        return {
            "state": {
                (p.slot.name, p.start, p.length): self.export_state(p) for p in self._pieces()
            },
            "param_groups": [
                {k: v for k, v in g.items() if k != "params"} for g in self.param_groups
            ],
            "loss_scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._model.quiesce()
        pieces = {(piece.slot.name, piece.start, piece.length): piece for piece in self._pieces()}
        if pieces.keys() != state_dict["state"].keys():
            raise UsageError(
                "This optimizer state is from another rank, number of ranks or optimizer. "
                "Use engine.save_checkpoint and engine.load_checkpoint, which work across them."
            )
        for key, piece in pieces.items():
            self.import_state(piece, state_dict["state"][key])
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(saved)
        self.scaler.load_state_dict(state_dict["loss_scaler"])

    # The step

    def update(self, number: int) -> None:
        """Apply the summed gradients as update `number`, or skip it if any is not finite."""
        model = self._model
        model.settle()
        self._check_usage()
        squared_norm, active, edited = self._survey()
        scale = self.scaler.cur_scale
        self.grad_norm = math.sqrt(squared_norm) / scale
        self.overflow = not math.isfinite(squared_norm)
        try:
            if not self.overflow:
                self._apply(self._clip_factor(self.grad_norm) / scale, active, edited)
            # Schedulers warn if they are stepped before their optimizer has been.
            self._opt_called = self.optimizer._opt_called = True  # type: ignore[attr-defined]
            self.scaler.update(self.overflow)
        finally:
            model.flow.clear()
            self._age_errors(number, self.scaler.cur_scale / scale)
        if self.overflow:
            rescaled = f" The loss scale is now {self.loss_scale:g}." if self.scaler.dynamic else ""
            log.warn(f"Step {number} was skipped: a gradient is Inf or NaN.{rescaled}")

    def _check_usage(self) -> None:
        self._model.check_unchanged()
        if self._model.flow.saw_direct_backward and self.scaler.cur_scale != 1:
            raise UsageError(
                "loss.backward() skips the loss scaling that fp16 needs. "
                "Call engine.backward(loss) instead."
            )
        for gradients in self._model.flow.sums.values():
            if slot := gradients.find_foreign_grad():
                raise UsageError(
                    f"{slot.name} has a .grad that the step would ignore. Set gradients with "
                    "zeropp.utils.safe_set_full_grad. If the model was moved or cast since "
                    "zeropp.initialize, even there and back, initialize it again."
                )
        regrouped = self._listed != sum(len(group["params"]) for group in self.param_groups)
        if regrouped or any(param.requires_grad for param in self._frozen):
            raise UsageError(
                "A parameter was unfrozen or added to the optimizer after zeropp.initialize, so "
                "it has no optimizer state. Initialize while it is trainable (you may freeze it "
                "straight afterwards), or initialize again."
            )

    def _survey(self) -> tuple[float, set[Slot], set[Bucket]]:
        """The step's one all-reduce: the squared norm, who got a gradient, and what was edited."""
        model, sums = self._model, self._model.flow.sums
        total = torch.zeros(1, dtype=torch.float64, device=model.policy.optimizer_place.device)
        for gradients in sums.values():
            if gradients.filled:
                add_squared_norm(gradients.total, total, threads=self._updater.threads)
        copies = 1 if model.policy.owned_depth else model.world.size
        slots = [slot for bucket in sums for slot in bucket.slots]
        report = [total.item() / copies]
        report += [slot in each.active for bucket, each in sums.items() for slot in bucket.slots]
        report += [bucket.edited for bucket in sums]
        squared_norm, *flags = model.world.sum("step the optimizer", report)
        active = set(itertools.compress(slots, flags))
        return squared_norm, active, set(itertools.compress(sums, flags[len(slots) :]))

    def _clip_factor(self, norm: float) -> float:
        limit = self._config.gradient_clipping
        return min(1.0, limit / (norm + 1e-6)) if limit else 1.0

    def _apply(self, grad_scale: float, active: set[Slot], edited: set[Bucket]) -> None:
        model = self._model
        works = [
            Work(bucket, gradients.total, active)
            for bucket, gradients in model.flow.sums.items()
            if gradients.filled
        ]
        for bucket in self._updater.update(works, grad_scale):
            model.updated(bucket, exact=bucket in edited)
        if not model.policy.releases:  # the parameters are the buffers being published to
            model.world.lane.drain()
            torch.autograd.graph.increment_version([slot.param for slot in active])

    def _age_errors(self, number: int, rescale: float) -> None:
        loco = self._config.zero_optimization.zeropp_loco_param
        for gradients in self._model.flow.sums.values() if loco else ():
            gradients.reducer.gains *= rescale
            # The finite part of an overflowing gradient can be huge, and so can its error.
            if self.overflow or (loco and number % loco.reset_T == 0):
                gradients.reducer.forget_errors()

    def park(self, include: Any, pin_memory: bool) -> None:
        """Move the kinds of state in `include`, which has DeepSpeed's names, to the host."""
        model, sums = self._model, self._model.flow.sums.values()
        kinds = {
            "optim_states": self.state_tensors,
            "hp_params": [bucket.shard() for bucket in model.buckets if bucket.has_own_master],
            "lp_grads": [t for each in sums for t in (each.total, each.held) if t is not None],
        }
        names = [getattr(kind, "name", kind) for kind in include or kinds]
        if staying := [name for name in names if name not in kinds]:
            log.warn_once(f"offload_states leaves {staying} in place; it moves {list(kinds)}.")
        model.parking.park((t for name in names for t in kinds.get(name, [])), pin_memory)

    def close(self) -> None:
        for guard in self._guards:
            guard.remove()
        self.on_step = self.on_zero_grad = None
        del self._updater
