"""Putting an object of ours in the place of one method of a module."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

_Kind = TypeVar("_Kind", bound="Replacement")


class Replacement:
    """A subclass is called instead of the method. A copy or a pickle gets the plain one."""

    def __init__(self, module: nn.Module, name: str = "forward") -> None:
        self.module: Any = module
        self.__wrapped__: Callable[..., Any] = getattr(module, name)
        vars(module)[name] = self

    @classmethod
    def of(cls: type[_Kind], module: nn.Module) -> _Kind | None:
        """Return the `forward` of this class that `module` has, which others may have wrapped."""
        forward = vars(module).get("forward")
        while forward is not None and not isinstance(forward, cls):
            forward = getattr(forward, "__wrapped__", None)
        return forward

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)  # it loads without zeropp
