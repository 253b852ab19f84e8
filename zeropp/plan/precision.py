"""Which dtype each parameter and buffer of a model gets.

Note [What stays in fp32]
Training in 16 bits casts a model, but some tensors cannot bear it: rotary frequencies in bf16 put
the angles of long positions off by radians. Three rules decide, and the first that applies wins.
1. A tensor named by `data_types.keep_in_fp32_modules`, or under "auto" by the model's own lists,
   is in fp32.
2. A tensor that a transformers model builds in a dtype of its own choice stays as it is, as under
   `from_pretrained`. A list in place of "auto" turns this off for parameters, and
   `data_types.buffer_dtype` does for buffers.
3. The rest is cast as `model.to(dtype)` would, since code such as `x @ buffer` relies on that. But
   a model that is in `dtype` already has chosen its buffers' dtypes, and they stay.
"""

import itertools
import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from zeropp.config.schema import DataTypes
from zeropp.plan import pretrained


class Precision:
    """Note [What stays in fp32] for one model. A `dtype` of None leaves its parameters alone."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, settings: DataTypes) -> None:
        self._dtype, self._buffer_dtype = dtype, settings.buffers
        self._built = pretrained.built_dtypes(model, dtype) if dtype else {}
        self._named = named_for_fp32(model, dtype, settings) if dtype else set()
        self._auto = settings.keep_in_fp32_modules == "auto"

    def keeps(self, param: Tensor) -> bool:
        """Whether a parameter is in fp32 among 16-bit ones."""
        built_so = self._built.get(param) == param.dtype == torch.float32
        return param in self._named or (self._auto and built_so)

    def chosen_for(self, buffer: Tensor) -> torch.dtype | None:
        """The dtype that the config or the model asks for, or None if only rule 3 applies."""
        if buffer in self._named:
            return torch.float32
        if self._buffer_dtype or buffer not in self._built:
            return self._buffer_dtype
        return self._dtype if self._built[buffer] == self._dtype else buffer.dtype


def named_for_fp32(model: nn.Module, dtype: torch.dtype, settings: DataTypes) -> set[Tensor]:
    """The tensors of rule 1."""
    if settings.keep_in_fp32_modules != "auto":
        return {t for pattern in settings.keep_in_fp32_modules for t in matching(model, pattern)}
    named: set[Tensor] = set()
    for module in model.modules():
        if expression := pretrained.listed_for_fp32(module, dtype):
            named |= {t for name, t in pretrained.own_names(module) if expression.search(name)}
    return {tensor for tensor in named if tensor.is_floating_point()}


def matching(model: nn.Module, pattern: str) -> Iterator[Tensor]:
    """The floating-point tensors with `pattern` in any of their names. `*` stands for any text."""
    expression = re.compile(".*".join(map(re.escape, pattern.split("*"))))
    for name, tensor in itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    ):
        if tensor.is_floating_point() and expression.search(name):
            yield tensor
