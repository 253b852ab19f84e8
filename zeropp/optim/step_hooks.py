"""Calling the hooks that a script has put around an optimizer's step."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from zeropp import torch_private
from zeropp.errors import UsageError


class Guard:
    """A step hook of zeropp's own. torch calls it, while `call_step_hooks` leaves it out."""

    def __init__(self, check: Callable[[Optimizer], None]) -> None:
        self._check = check

    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        self._check(optimizer)


class EngineMethod:
    """Replaces the method `name` of `owner` while an engine has it. Calls `call(owner, ...)`."""

    _wrapped_by_lr_sched = True  # or a scheduler would put the class's `step` in its place

    def __init__(self, owner: object, name: str, call: Callable[..., Any]) -> None:
        self.earlier = vars(owner).get(name)  # what the instance had, if anything
        self._owner, self._name, self._call = weakref.ref(owner), name, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._owner(), *args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the owner belongs to no engine, and gets the plain method back."""
        owner = self._owner()
        return functools.partial, (getattr(type(owner), self._name), owner)


ENGINE_STEP = "_zeropp_step"  # the attribute that keeps the engine's `step` if a script wraps it


def replaced_step(optimizer: Optimizer) -> Callable[..., Any] | None:
    """Return the `step` that the script had set on the instance before `initialize`, if any."""
    ours = vars(optimizer).get(ENGINE_STEP)
    step = ours.earlier if ours else vars(optimizer).get("step")
    # torch's schedulers wrap the class's method, only to see that it is called.
    return None if getattr(step, "__wrapped__", None) is type(optimizer).step else step


def step_hooks(owner: Optimizer | None, when: str) -> list[Callable[..., Any]]:
    """Return the script's hooks on `owner`, or with no `owner`, torch's global hooks."""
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
