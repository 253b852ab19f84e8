"""What a script's own optimizer does once an engine has its state.

Note [The client's state]
The engine keeps this rank's pieces of the state, and `optimizer.state` stays empty, so that no
script mistakes a piece for the whole. Writing works all the same. Removing entries acts at once.
Whatever is put there, by hand or by `load_state_dict`, is cut into pieces before the state is next
used. But a script that reads the empty state and writes it back, to copy or move it, means to
change nothing. So an empty state that is written where it has just looked resets nothing.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from zeropp import log
from zeropp.errors import UsageError
from zeropp.optim.nesting import StateTable
from zeropp.optim.step_hooks import Guard, step_hooks
from zeropp.optim.stepper import Stepper
from zeropp.optim.updaters import State
from zeropp.training.runtime import Phase, Runtime


class ClientOptimizer:
    """The script's optimizer holds this weakly, as it may outlive the engine and its state."""

    def __init__(self, stepper: Stepper, runtime: Runtime) -> None:
        self._stepper, self._runtime = stepper, runtime
        self._inboxes = {table: _Inbox(self, table) for table in stepper.tables}
        self._loading: dict[Any, Any] = {}  # the state that `load_state_dict` was given
        for table, inbox in self._inboxes.items():
            table.install(inbox)
        if any(part in _attached for part in stepper.parts):
            log.warn(
                "This optimizer's state stayed with the engine that had it before, so it starts "
                "afresh. To carry it over, save a checkpoint there and load it here."
            )
        for optimizer in stepper.nest:
            _detach(optimizer)
            hooks = [
                optimizer.register_step_pre_hook(Guard(_refuse_direct_step)),
                optimizer.register_load_state_dict_pre_hook(_before_load),
                optimizer.register_load_state_dict_post_hook(_after_load),
            ]
            _attached[optimizer] = weakref.ref(self), hooks

    @property
    def stepping(self) -> bool:
        return self._runtime.phase is Phase.STEP

    @property
    def _is_in_charge(self) -> bool:
        return all(_owner_of(part) is self for part in self._stepper.parts)

    def take_state(self) -> None:
        """Carry what the script has put into `optimizer.state` over to the engine."""
        if not self._is_in_charge:
            return
        for table, inbox in self._inboxes.items():
            assigned = [state for state in table.installed() if state is not inbox]
            entries = assigned[0] if assigned else dict(dict.items(inbox))
            written_back = inbox.was_listed and assigned and all(map(_is_empty, entries.values()))
            inbox.was_listed, inbox.looked_up = False, set()
            if written_back:
                _warn_of_kept_state()
            if not assigned and not entries:
                continue
            self._runtime.restore_parked()
            table.install(inbox)
            dict.clear(inbox)
            self._stepper.put_state(table, entries, replace=bool(assigned) and not written_back)

    def forget_state(self, table: StateTable, keys: Iterable[Any] | None) -> None:
        self._runtime.restore_parked()
        if keys is None:
            self._stepper.put_state(table, {}, replace=True)
        else:
            self._stepper.drop_state(table, keys)

    def hand_out_state(self, table: StateTable, param: Any) -> "_Removed | None":
        self._runtime.restore_parked()
        share = self._stepper.own_state(table, param)
        return None if share is None else _Removed(param, share)

    def restore_state(self, removed: "_Removed") -> None:
        self._runtime.restore_parked()
        self._stepper.add_state(removed.param, removed.share)

    def check_usage(self) -> None:
        client = self._stepper.client
        for optimizer in self._stepper.nest:
            if optimizer is client or optimizer in self._stepper.parts:
                _warn_of_replaced_step(optimizer)
            elif step_hooks(optimizer, "step_pre") or step_hooks(optimizer, "step_post"):
                log.warn_once(
                    f"The {type(optimizer).__name__} inside {type(client).__name__} has step "
                    "hooks. They run in the middle of the update, where its groups hold this "
                    "rank's part of the fp32 weights, and edits made through the model may be "
                    "lost. Register them on the outermost optimizer."
                )

    def before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """torch would copy all the state to the device, and round it to the model's dtype."""
        self.take_state()
        indices = (index for group in saved["param_groups"] for index in group["params"])
        params = (param for group in optimizer.param_groups for param in group["params"])
        by_index = dict(zip(indices, params))  # torch goes on to check that the groups fit
        self._loading = {
            by_index.get(key, key): own
            for key, own in saved["state"].items()
            if not _is_empty(own)  # looking a parameter up leaves an empty entry
        }
        return saved | {"state": {}}

    def after_load(self, optimizer: Optimizer) -> None:
        loaded, self._loading = self._loading, {}
        for table, inbox in self._inboxes.items():
            if optimizer in table.holders:
                table.install(loaded or inbox)
        self.take_state()
        if not loaded:  # it may be this optimizer's own `state_dict`, saved beside a checkpoint
            _warn_of_kept_state()

    def close(self) -> None:
        """Give the optimizer back to the script, unless a newer engine has it."""
        if self._is_in_charge:
            for table in self._inboxes:
                table.install(defaultdict(dict))
            for optimizer in self._stepper.nest:
                _detach(optimizer)
        self._inboxes = {}


_attached: weakref.WeakKeyDictionary[
    Optimizer, tuple[weakref.ref[ClientOptimizer], list[RemovableHandle]]
] = weakref.WeakKeyDictionary()


def _owner_of(optimizer: Optimizer) -> ClientOptimizer | None:
    return _attached[optimizer][0]() if optimizer in _attached else None


def _detach(optimizer: Optimizer) -> None:
    for hook in _attached.pop(optimizer, (None, []))[1]:
        hook.remove()


def _refuse_direct_step(optimizer: Optimizer) -> None:
    owner = _owner_of(optimizer)
    if owner is None or not owner.stepping:
        raise UsageError(
            "This optimizer was given to zeropp.initialize, and its own step would see no "
            "gradients. Call engine.step() instead."
        )


def _before_load(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
    owner = _owner_of(optimizer)
    return owner.before_load(optimizer, saved) if owner else None


def _after_load(optimizer: Optimizer) -> None:
    if owner := _owner_of(optimizer):
        owner.after_load(optimizer)


def _warn_of_replaced_step(optimizer: Optimizer) -> None:
    step = vars(optimizer).get("step")
    # torch's schedulers wrap the class's method, only to see that it is called.
    if step is not None and getattr(step, "__wrapped__", None) is not type(optimizer).step:
        log.warn_once(
            "optimizer.step was replaced on the instance, but the engine does not call it. "
            "Use register_step_pre_hook and register_step_post_hook, or a subclass."
        )


def _warn_of_missing_state() -> None:
    log.warn_once(
        "The state of an optimizer that was given to zeropp.initialize lives in the engine, so its "
        "own state and state_dict hold no moments. Save with engine.save_checkpoint, and reach "
        "them with zeropp.utils.safe_get_full_optimizer_state and safe_set_full_optimizer_state."
    )


def _warn_of_kept_state() -> None:
    log.warn_once(
        "The optimizer was given no state, or the empty one that it shows, so the engine keeps its "
        "moments. To reset them, call optimizer.state.clear(), or del optimizer.state[param]."
    )


def _is_empty(state: Any) -> bool:
    return isinstance(state, dict) and not state


def _listing(method: Callable[..., Any]) -> Any:
    def look(inbox: "_Inbox", *args: Any) -> Any:
        _warn_of_missing_state()
        inbox.was_listed = True
        return method(inbox, *args)

    return look


class _Removed(dict[Any, Any]):
    """What `state.pop(param)` returns. It looks empty, but can be put back."""

    def __init__(self, param: Any, share: State) -> None:
        self.param, self.share = param, share


class _Inbox(dict[Any, Any]):
    """`optimizer.state`. See Note [The client's state]."""

    def __init__(self, owner: ClientOptimizer, table: StateTable) -> None:
        self._owner, self._table = weakref.ref(owner), weakref.ref(table)
        # What the script has read since the engine last used the state.
        self.was_listed = False
        self.looked_up: set[Any] = set()

    __contains__, __iter__ = _listing(dict.__contains__), _listing(dict.__iter__)
    items, keys, values = _listing(dict.items), _listing(dict.keys), _listing(dict.values)
    copy = _listing(dict.copy)

    def get(self, key: Any, default: Any = None) -> Any:
        _warn_of_missing_state()
        self.looked_up.add(key)
        return super().get(key, default)

    def __missing__(self, key: Any) -> Any:
        return self.setdefault(key, self.get(key, {}))

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, _Removed) and value.param is key and (owner := self._owner()):
            owner.restore_state(value)
        elif key in self.looked_up and _is_empty(value):
            _warn_of_kept_state()
        else:
            self._forget([key])
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __delitem__(self, key: Any) -> None:
        self._forget([key])
        super().pop(key, None)

    def pop(self, key: Any, default: Any = None) -> Any:
        owner, table = self._owner(), self._table()
        removed = owner.hand_out_state(table, key) if owner and table else None
        self._forget([key])
        if removed is None:
            return super().pop(key, default)
        removed.update(super().pop(key, {}))
        return removed

    def clear(self) -> None:
        self._forget(None)
        super().clear()

    def _forget(self, keys: list[Any] | None) -> None:
        owner, table = self._owner(), self._table()
        if owner and table:
            owner.forget_state(table, keys)

    def __reduce__(self) -> Any:
        """A copy of the optimizer belongs to no engine."""
        self.was_listed = True
        return defaultdict, (dict,)
