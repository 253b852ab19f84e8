"""The state of a scheduler that has only a `step`, as many written by hand do."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from zeropp import torch_private
from zeropp.checkpoint import values
from zeropp.errors import CheckpointError


def with_state_dict(scheduler: Any) -> Any:
    """`scheduler`, or if it has no `state_dict`, an object that saves and loads it."""
    lacks_one = scheduler is not None and not hasattr(scheduler, "state_dict")
    return _Attributes(scheduler) if lacks_one else scheduler


class _Attributes:
    """As for torch's schedulers, the state is the attributes, less the optimizer and functions."""

    def __init__(self, scheduler: Any) -> None:
        self._name, self._attributes = type(scheduler).__name__, vars(scheduler)

    def state_dict(self) -> dict[str, Any]:
        state = {
            name: value.state_dict() if hasattr(value, "state_dict") else value
            for name, value in self._attributes.items()
            if not any(map(_is_no_state, torch_private.tree_flatten(value)[0]))
        }
        try:
            values.encode(state, self._name)
        except CheckpointError as error:
            raise CheckpointError(
                f"{self._name} has no state_dict, so its attributes are saved. Give it state_dict "
                f"and load_state_dict, or change this one: {error}"
            ) from None
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if hasattr(
                self._attributes.get(name), "load_state_dict"
            ):  # a scheduler inside this one
                self._attributes[name].load_state_dict(value)
            else:
                self._attributes[name] = value


def _is_no_state(value: Any) -> bool:
    return callable(value) or isinstance(value, Optimizer | nn.Parameter)
