"""What `tile_tokens` puts in place of a module's `forward`."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zeropp import log


class Forward(ABC):
    """Replaces a module's `forward`. A copy or a pickle of the model gets the plain one."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.tile_tokens: int | None = None  # None once an engine without the setting has the model
        self.__wrapped__: Callable[..., Any] = module.forward
        vars(module)["forward"] = self

    @classmethod
    def of(cls, module: nn.Module) -> "Forward | None":
        """Return the one that `module` has, which `engine.compile` may have wrapped since."""
        forward = vars(module).get("forward")
        while forward is not None and not isinstance(forward, Forward):
            forward = getattr(forward, "__wrapped__", None)
        return forward

    def start(self, tile_tokens: int) -> None:
        self.tile_tokens = tile_tokens

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.tile_tokens is None or torch.jit.is_tracing() or torch.compiler.is_exporting():
            return self.__wrapped__(*args, **kwargs)
        return self.run(self.tile_tokens, args, kwargs)

    @abstractmethod
    def run(self, size: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the module, `size` tokens at a time."""

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)  # it loads without zeropp

    def _say_untiled(self, why: str) -> None:
        log.warn_once(
            f"tile_tokens: {type(self.module).__name__} runs on all tokens at once: {why}."
        )
