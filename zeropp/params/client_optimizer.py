"""What a script's own optimizer does once an engine has it: `step`, `state` and loading."""

import dataclasses
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeropp.errors import UsageError
from zeropp.ops.optimizer import FusedOptimizer
from zeropp.optim import nesting
from zeropp.optim.nesting import StateTable
from zeropp.optim.scaler import LossScaler
from zeropp.optim.sharded_updater import ShardedUpdater
from zeropp.optim.step_hooks import ENGINE_STEP, EngineMethod, Guard
from zeropp.optim.stepper import Stepper
from zeropp.optim.updaters import map_tensors
from zeropp.params.state_shelf import StateOffer
from zeropp.params.state_view import LazyDict, StateView, outline_share
from zeropp.state.sharded import unsharded
from zeropp.training.hooks import Attribute, Hook
from zeropp.training.runtime import Phase, Runtime

_ATTACHMENT = "_zeropp_attachment"
_MODES = ("train", "eval")  # schedule-free optimizers rewrite the weights in these


class ClientOptimizer:
    """Routes the `step`, `state` and loading of a script's optimizer to the engine.

    The optimizer keeps this object alive, and with it the sharded state. That lasts until the state
    goes to a newer engine, or back to torch if the script steps the optimizer after `destroy`.
    """

    def __init__(self, stepper: Stepper, runtime: Runtime, engine_step: Callable[[], None]) -> None:
        self._stepper, self._runtime, self._engine_step = stepper, runtime, engine_step
        self._views: dict[StateTable, StateView] = {}
        self.offer = StateOffer(stepper, outline_share)
        self._loading: dict[Any, Any] = {}  # the state that `load_state_dict` was given
        self._update: Callable[[], None] | None = None  # while a script's wrapper of `step` runs
        self._script_is_stepping = False
        self._modes: dict[Optimizer, Any] = {}
        for optimizer in stepper.nest:
            _detach(optimizer)
            self._attach(optimizer)
        self.show_state()
        stepper.take_script_state, stepper.show_state = map(
            _weakly, (self.take_state, self.show_state)
        )

    def _attach(self, optimizer: Optimizer) -> None:
        hooks: list[Hook] = [
            optimizer.register_step_pre_hook(Guard(_refuse_direct_step)),
            optimizer.register_load_state_dict_pre_hook(_before_load),
            optimizer.register_load_state_dict_post_hook(_after_load),
        ]
        ours: dict[str, Any] = {
            name: EngineMethod(optimizer, name, functools.partial(_change_mode, name))
            for name in _MODES
            if callable(getattr(type(optimizer), name, None))
        }
        if optimizer is self._stepper.client or optimizer in self._stepper.parts:
            ours["step"] = ours[ENGINE_STEP] = EngineMethod(optimizer, "step", _step)
            ours["_step_supports_amp_scaling"] = False  # so that GradScaler unscales by itself
        hooks += [Attribute(optimizer, name, value) for name, value in ours.items()]
        vars(optimizer)[_ATTACHMENT] = _Attachment(self, hooks)

    @property
    def is_stepping(self) -> bool:
        return self._runtime.phase is Phase.STEP or self._stepper.shards.stepping

    @property
    def _is_in_charge(self) -> bool:
        return all(owner_of(part) is self for part in self._stepper.parts)

    # Stepping

    @property
    def has_work(self) -> bool:
        """Whether `optimizer.step()` has anything to do.

        Without new gradients it does nothing, so a call beside `engine.step` is harmless.
        """
        accumulation = self._runtime.accumulation
        is_forced = accumulation.counted and accumulation.manual_boundary
        return bool(is_forced) or self._runtime.has_new_gradients()

    def step(self) -> None:
        if self._update is not None:
            update, self._update = self._update, None
            update()
        elif self.has_work:
            self._script_is_stepping = True
            try:
                self._engine_step()
            finally:
                self._script_is_stepping = False

    def through_wrappers(self, update: Callable[[], None]) -> None:
        """Run `update` inside any wrapper put on `optimizer.step` after `initialize`."""
        for optimizer in dict.fromkeys([*self._stepper.parts, self._stepper.client]):
            attributes = vars(optimizer)
            is_wrapped = attributes.get("step") is not attributes.get(ENGINE_STEP)
            if is_wrapped and not self._script_is_stepping:
                update = functools.partial(self._call_wrapper, optimizer, update)
        update()

    def _call_wrapper(self, optimizer: Optimizer, update: Callable[[], None]) -> None:
        self._update = update
        try:
            optimizer.step()
            if self._update is not None:
                raise UsageError(
                    "optimizer.step was replaced after zeropp.initialize by a function that did "
                    "not call the earlier one, so nothing was updated. Replace it before."
                )
        finally:
            self._update = None

    def change_mode(self, optimizer: Optimizer, name: str) -> Any:
        call = functools.partial(getattr(type(optimizer), name), optimizer)
        if self._stepper.has_ended:
            self.give_back()
            return call()
        part = next(
            (p for p in self._stepper.parts if optimizer in nesting.nested_optimizers(p)), None
        )
        updater = self._stepper.updaters.get(part)  # type: ignore[arg-type]

        def mode() -> Any:
            flags = [
                v for group in optimizer.param_groups for v in group.values() if type(v) is bool
            ]
            return name, flags

        # Trainer calls `train` for each micro-batch, which must not publish the weights again.
        if self.is_stepping or part is None or self._modes.get(optimizer) == mode():
            return call()
        if not isinstance(updater, ShardedUpdater):
            raise UsageError(
                f"{type(optimizer).__name__}.{name}() may rewrite the weights from the state, "
                'which needs sharded tensors. Set zeropp.optimizer_steps to "sharded".'
            )
        self.take_state()
        self._runtime.settled()
        result = updater.run_on_masters(call)
        self._modes[optimizer] = mode()
        return result

    # The state

    def show_state(self) -> None:
        """Make `optimizer.state` show the engine's state.

        An optimizer that runs on sharded tensors keeps its own dict. Any other gets a `StateView`.
        """
        for part, updater in self._stepper.updaters.items():
            for table in self._stepper.tables_of(part):
                if isinstance(updater, ShardedUpdater):
                    table.install(table.live)
                elif table not in self._views:
                    self._views[table] = StateView(self._stepper, self._runtime, table, self.offer)
                    table.install(self._views[table].entries)

    def take_state(self) -> None:
        """Carry what the script has done to `optimizer.state` over to the engine."""
        if not self._is_in_charge or self.is_stepping:
            return
        self._runtime.restore_parked()
        self._stepper.shards.reshard()
        for table in self._stepper.tables:
            view = self._views.get(table)
            ours = view.entries if view else table.live
            if assigned := [state for state in table.installed() if state is not ours]:
                self._replace(table, assigned[0])
            elif view:
                view.take_edits()
            else:
                table.shared_keys = [key for key in table.live if isinstance(key, str)]

    def expire(self) -> None:
        """Mark the views as out of date. Call it on every rank, before the state changes."""
        for view in self._views.values():
            view.expire()

    def _replace(self, table: StateTable, entries: dict[Any, Any]) -> None:
        entries = {
            key: dict(own) if isinstance(own, LazyDict) else own for key, own in entries.items()
        }
        if view := self._views.get(table):
            view.forget()
        else:
            table.live, table.shared_keys = defaultdict(dict), []
            table.install(table.live)
        with self._stepper.shards.meeting_to_edit("the optimizer's state"):
            self._stepper.editor.replace(table, entries)

    def before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Take the state out of the `saved` dict, for `after_load` to install.

        torch would copy all of it to the device, and round it to the model's dtype.
        """
        self.take_state()
        indices = (index for group in saved["param_groups"] for index in group["params"])
        params = (param for group in optimizer.param_groups for param in group["params"])
        by_index = dict(zip(indices, params))  # torch goes on to check the parameter groups
        self._loading = {by_index.get(key, key): own for key, own in saved["state"].items()}
        return saved | {"state": {}}

    def after_load(self, optimizer: Optimizer) -> None:
        loaded, self._loading = self._loading, {}
        for table in self._stepper.tables:
            if optimizer in table.holders:
                table.install(loaded)
        self.take_state()

    # After the engine's end

    @property
    def has_ended(self) -> bool:
        return self._stepper.has_ended

    def check_plain_step(self) -> None:
        if self._runtime.phase is Phase.CLOSED:
            raise UsageError(
                "This optimizer's model now belongs to a newer engine, with another optimizer. "
                "Step that one, or pass this one to zeropp.initialize again."
            )
        if not self._runtime.model.policy.resident:
            raise UsageError(
                "This optimizer's engine was destroyed, and a stage-3 model gets no gradients "
                "without one. Pass the model and the optimizer to zeropp.initialize again."
            )

    def prepare_for_engine(self, group_size: int, scaler: LossScaler | None = None) -> None:
        """Prepare the state for a new engine that steps `group_size` ranks together. Collective.

        If that differs from this engine's size, all ranks take the first shard group's state.
        Otherwise the new `scaler` carries on from this engine's.
        """
        self.take_state()
        if group_size != self._runtime.model.step_mesh.shards:
            self.expire()
            self._stepper.follow_first_group()
        elif scaler is not None:
            scaler.carry_on_from(self._stepper.scaler)

    def give_back(self) -> None:
        """Leave the optimizer as torch would have it, with its state whole. Collective."""
        self.prepare_for_engine(group_size=self._runtime.model.mesh.size)
        for table in self._stepper.tables:
            entries = table.installed()[0].items()
            whole = {key: _as_torch_keeps(table.owner, key, own) for key, own in entries}
            table.install(defaultdict(dict, whole))
        for optimizer in self._stepper.nest:
            _detach(optimizer)
        self._views = {}


def _as_torch_keeps(optimizer: Optimizer, param: Any, state: Any) -> Any:
    """Return a whole copy of one parameter's state, on the device and in the dtype torch uses."""

    def place(tensor: Tensor) -> Tensor:
        whole = unsharded(tensor).clone()
        if not isinstance(param, Tensor) or not whole.dim():
            return whole
        in_fp32 = isinstance(optimizer, FusedOptimizer) and optimizer.fp32_optimizer_states
        narrows = whole.is_floating_point() and not in_fp32
        return whole.to(param.device, param.dtype if narrows else whole.dtype)

    return map_tensors(place, dict(state) if isinstance(state, dict) else state)


@dataclasses.dataclass
class _Attachment:
    owner: ClientOptimizer
    hooks: list[Hook]

    def __reduce__(self) -> Any:
        """A copy of the optimizer belongs to no engine."""
        return tuple, ()


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    reference = weakref.WeakMethod(method)
    return lambda: living() if (living := reference()) else None


def owner_of(optimizer: Optimizer) -> ClientOptimizer | None:
    attachment = vars(optimizer).get(_ATTACHMENT)
    return attachment.owner if attachment else None


def _detach(optimizer: Optimizer) -> None:
    if attachment := vars(optimizer).pop(_ATTACHMENT, None):
        for hook in attachment.hooks:
            hook.remove()


def run_closure(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def _step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    owner = owner_of(optimizer)
    if owner is not None and owner.has_ended:
        owner.check_plain_step()
        owner.give_back()
        return optimizer.step(*filter(None, [closure]))
    if owner is None or owner.is_stepping:  # the script may have kept this method from earlier
        return type(optimizer).step(optimizer, *filter(None, [closure]))
    loss = run_closure(closure)
    owner.step()
    return loss


def _change_mode(name: str, optimizer: Optimizer) -> Any:
    owner = owner_of(optimizer)
    return owner.change_mode(optimizer, name) if owner else getattr(optimizer, name)()


def _refuse_direct_step(optimizer: Optimizer) -> None:
    if (owner := owner_of(optimizer)) and not owner.is_stepping:
        raise UsageError(
            f"{type(optimizer).__name__} was stepped apart from the optimizer that was given to "
            "zeropp.initialize, where it would not see the engine's weights. Call step on that "
            "one, or on the engine."
        )


def _before_load(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
    owner = owner_of(optimizer)
    return owner.before_load(optimizer, saved) if owner else None


def _after_load(optimizer: Optimizer) -> None:
    if owner := owner_of(optimizer):
        owner.after_load(optimizer)
