"""The `forward` of a model's head, which returns lazy logits: see Note [Lazy logits]."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zeropp import torch_private
from zeropp.sequence.tiles import logit_rules
from zeropp.sequence.tiles.forward import Forward
from zeropp.sequence.tiles.graphs import inside_custom_function
from zeropp.sequence.tiles.lazy_logits import Head, LazyLogits


class HeadForward(Forward):
    def run(self, size: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden = next(iter((*args, *kwargs.values())), None)
        is_long = isinstance(hidden, Tensor) and hidden.shape[:-1].numel() > size
        if not is_long:
            return self.__wrapped__(*args, **kwargs)
        return self._run_lazily(size, args, kwargs)

    @torch.compiler.disable
    def _run_lazily(self, size: int, args: Any, kwargs: dict[str, Any]) -> Any:
        if inside_custom_function():
            return self.__wrapped__(*args, **kwargs)
        classes = max(getattr(each, "out_features", 0) for each in self.module.modules())
        with _LazyLinear(Head(size), classes):
            logits = self.__wrapped__(*args, **kwargs)
        if not isinstance(logits, LazyLogits):
            self._say_untiled(
                "this head is not a `linear` of plain weights, so its logits are whole"
            )
        return logits


class _LazyLinear(TorchFunctionMode):
    """Answers each `linear` that makes logits with lazy ones. A head with LoRA has two."""

    def __init__(self, head: Head, classes: int) -> None:
        super().__init__()
        self._head, self._classes = head, classes

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.linear or inside_custom_function():
            return func(*args, **kwargs)
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        hidden, weight, bias = given["input"], given["weight"], given.get("bias")
        is_plain = type(hidden) is Tensor and not torch_private.is_wrapper(weight)
        if not is_plain or weight.dim() != 2 or len(weight) != self._classes:
            return func(*args, **kwargs)
        with torch.no_grad():  # autocast and promotion decide the dtype
            sample = func(hidden.new_empty(0, hidden.shape[-1]), weight[:1], None)
        return logit_rules.linear(hidden, weight, bias, sample, self._head)
