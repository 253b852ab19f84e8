"""Calling the hooks that a script has put around an optimizer's step."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from zeropp import torch_private
from zeropp.errors import UsageError


class Guard:
    """A hook of our own, which only torch is to call."""

    def __init__(self, check: Callable[[Optimizer], None]) -> None:
        self._check = check

    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        self._check(optimizer)


def step_hooks(owner: Optimizer | None, when: str) -> list[Callable[..., Any]]:
    """The script's own. With no `owner`, those that torch calls for every optimizer."""
    hooks = torch_private.optimizer_hooks(owner, when)
    return [hook for hook in hooks if not isinstance(hook, Guard)]


def call_step_hooks(owner: Optimizer | None, optimizer: Optimizer, when: str) -> None:
    """Call the hooks of `owner` as if `optimizer` were stepping."""
    for hook in step_hooks(owner, when):
        result = hook(optimizer, (optimizer,), {})
        if when == "step_pre" and result not in (None, ((optimizer,), {})):
            raise UsageError(
                "A step hook returned new arguments for the optimizer's step, but a sharded "
                "step takes none, not even a closure. Return None."
            )
