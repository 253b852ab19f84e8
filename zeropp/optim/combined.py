"""Several optimizers, or their schedulers, behind the interface of one."""

import itertools
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

from torch.optim import Optimizer

from zeropp import torch_private
from zeropp.errors import UsageError
from zeropp.optim.step_hooks import call_step_hooks


class CombinedOptimizer(Optimizer):
    """Steps each of `optimizers`, which share no parameter. `param_groups` joins theirs, in order.

    An engine runs each in the way that suits it: AdamW on its fused kernel, beside Muon on owners.
    """

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        # The base class's constructor is not called, since it would copy the parameter groups.
        given = list(optimizers)
        if not given or not all(isinstance(each, Optimizer) for each in given):
            kinds = [type(each).__name__ for each in given[:5]]
            raise UsageError(f"A list of optimizers must hold torch optimizers, not {kinds}.")
        self.optimizers = [part for each in given for part in parts_of(each)]
        self.defaults = getattr(self.optimizers[0], "defaults", {})
        listed = [_params_of(each) for each in self.optimizers]
        for (first, ours), (second, theirs) in itertools.combinations(enumerate(listed), 2):
            if shared := len(ours & theirs):
                raise UsageError(
                    f"Optimizers {first} and {second} of the list share {shared} parameters, which "
                    "would be stepped twice. Give each parameter to one of them."
                )
        torch_private.add_hook_tables(self)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers for group in each.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        for each, own in self._share_out(groups):
            each.param_groups = own

    def _share_out(self, groups: list[Any]) -> list[tuple[Optimizer, list[Any]]]:
        if len(groups) != len(self.param_groups):
            raise UsageError(
                f"These optimizers have {len(self.param_groups)} groups, and were given "
                f"{len(groups)}. Change the groups of one of them instead."
            )
        rest = iter(groups)
        return [(each, [next(rest) for _ in each.param_groups]) for each in self.optimizers]

    @property
    def state(self) -> Any:
        return _JoinedState(self.optimizers)

    @state.setter
    def state(self, state: Any) -> None:
        entries = dict(state)
        self.state.clear()
        self.state.update(entries)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        call_step_hooks(self, self, "step_pre")  # global hooks run inside each inner step
        for each in self.optimizers:
            each.step()
        call_step_hooks(self, self, "step_post")
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.optimizers:
            each.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UsageError("Add the group to one of the optimizers, before combining them.")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for each, groups in self._share_out(state_dict["param_groups"]):
            indices = {index for group in groups for index in group["params"]}
            state = {index: own for index, own in state_dict["state"].items() if index in indices}
            each.load_state_dict({"state": state, "param_groups": groups})

    def __reduce__(self) -> Any:
        return CombinedOptimizer, (self.optimizers,)


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that an engine steps one by one."""
    return optimizer.optimizers if type(optimizer) is CombinedOptimizer else [optimizer]


def _params_of(optimizer: Optimizer) -> set[Any]:
    return {param for group in optimizer.param_groups for param in group["params"]}


class _JoinedState(MutableMapping[Any, Any]):
    """Each parameter's entry is in the `state` of the optimizer that has it."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers
        self._homes = {param: each for each in optimizers for param in _params_of(each)}

    def __getitem__(self, param: Any) -> Any:
        return self._homes[param].state[param]

    def __setitem__(self, param: Any, value: Any) -> None:
        self._homes[param].state[param] = value

    def __delitem__(self, param: Any) -> None:
        del self._homes[param].state[param]

    def __contains__(self, param: Any) -> bool:
        return param in self._homes and param in self._homes[param].state

    def __iter__(self) -> Iterator[Any]:
        return (key for each in self._optimizers for key in each.state if key in self._homes)

    def __len__(self) -> int:
        return sum(1 for _ in iter(self))

    def pop(self, param: Any, *default: Any) -> Any:
        return self._homes[param].state.pop(param, *default)

    def clear(self) -> None:
        for each in self._optimizers:
            each.state.clear()


class CombinedScheduler:
    """The schedulers of several optimizers, which step together."""

    def __init__(self, schedulers: Iterable[Any]) -> None:
        self.schedulers = list(schedulers)
        if not all(
            hasattr(each, "step") and hasattr(each, "state_dict") for each in self.schedulers
        ):
            raise UsageError("A list of schedulers must hold built ones, with step and state_dict.")

    def step(self, **options: Any) -> None:
        for each in self.schedulers:
            each.step(**options)

    def get_last_lr(self) -> list[Any]:
        return [rate for each in self.schedulers for rate in each.get_last_lr()]

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [each.state_dict() for each in self.schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for each, state in zip(self.schedulers, state_dict["schedulers"], strict=True):
            each.load_state_dict(state)
