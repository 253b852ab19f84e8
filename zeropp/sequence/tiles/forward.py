"""What `tile_tokens` puts in place of a module's `forward`."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn

from zeropp import log
from zeropp.training.replacement import Replacement


class Forward(Replacement, ABC):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.tile_tokens: int | None = None  # None once an engine without the setting has the model

    def start(self, tile_tokens: int) -> None:
        self.tile_tokens = tile_tokens

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.tile_tokens is None or torch.jit.is_tracing() or torch.compiler.is_exporting():
            return self.__wrapped__(*args, **kwargs)
        return self.run(self.tile_tokens, args, kwargs)

    @abstractmethod
    def run(self, size: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the module, `size` tokens at a time."""

    def _say_untiled(self, why: str) -> None:
        log.warn_once(
            f"tile_tokens: {type(self.module).__name__} runs on all tokens at once: {why}."
        )
