"""Traced and scripted modules, whose code runs outside Python.

Note [TorchScript]
A script module takes no hooks, calls its children in C++, and reads a parameter's memory whatever
its class. So it is never split into units, and each of its compiled methods is wrapped to have the
weights in place first. So are `save` and deep copies, which would otherwise get empty weights.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from zeropp import torch_private
from zeropp.state.managers import Manager, manager_of

Around = Callable[[list[Any]], contextlib.AbstractContextManager[None]]  # given a call's inputs
_COPYING = "save", "save_to_buffer", "__deepcopy__"


def script_modules(model: nn.Module) -> list[nn.Module]:
    """Return the ScriptModules with parameters, inner ones too, since a script may call those."""
    scripted = (each for each in model.modules() if isinstance(each, torch.jit.ScriptModule))
    return [each for each in scripted if next(each.parameters(), None) is not None]


def restore_parameters(model: nn.Module) -> None:
    """Make `nn.Parameter`s of the plain tensors that `torch.jit.load` gives as parameters."""
    for module in script_modules(model):
        for param in module.parameters(recurse=False):
            if type(param) is torch.Tensor:
                param.__class__ = nn.Parameter


def wrapped_methods(module: nn.Module, around_calls: Around) -> dict[str, "_Method"]:
    """Return the wrapped methods to set on a ScriptModule, by name: see Note [TorchScript]."""
    arounds = dict.fromkeys(torch_private.script_methods(module), around_calls)
    arounds |= dict.fromkeys(_COPYING, functools.partial(_gathered, module))
    return {name: _Method(getattr(module, name), around) for name, around in arounds.items()}


def gather_until_adopted(model: nn.Module, manager: Manager) -> None:
    """For `zero.Init`: wrap the methods, to gather the weights that `manager` still has."""

    @contextlib.contextmanager
    def around(module: nn.Module, inputs: list[Any]) -> Iterator[None]:
        params: list[Any] = [param for param in module.parameters() if manager_of(param) is manager]
        for param in params:
            manager.summon(param, params)
        yield

    for module in script_modules(model):
        if not isinstance(vars(module).get("save"), _Method):
            names = *torch_private.script_methods(module), *_COPYING
            own = functools.partial(around, module)
            vars(module).update({name: _Method(getattr(module, name), own) for name in names})


@contextlib.contextmanager
def _gathered(module: nn.Module, inputs: list[Any]) -> Iterator[None]:
    params = list(filter(manager_of, module.parameters()))
    manager = manager_of(params[0]) if params else None
    with contextlib.ExitStack() as stack:
        if manager is not None:
            manager.pin(params, None)
            stack.callback(manager.unpin, params, None)
        yield


class _Method:
    def __init__(self, method: Callable[..., Any], around: Around) -> None:
        self._method, self._around = method, around

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._around([*args, *kwargs.values()]):
            return self._method(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Pass on the compiled method's attributes, such as `graph` and `code`."""
        return getattr(self._method, name)
