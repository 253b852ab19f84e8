"""Which dtype each parameter and buffer of a model gets.

Note [What stays in fp32]
Training in 16 bits casts a model, but some tensors cannot bear it: rotary frequencies in bf16 put
the angles of long positions off by radians. Three rules decide, and the first that applies wins.
1. A tensor named by `data_types.keep_in_fp32_modules`, or under "auto" by the model's own lists,
   is in fp32.
2. A transformers model has the dtypes that `from_pretrained` would give it. A list in place of
   "auto" turns this off for parameters, and `data_types.buffer_dtype` does for buffers.
3. Other parameters are cast, and other buffers keep their values. Those that start out exact in
   16 bits are not cast either, since they may be running averages.

Code such as `x @ buffer` counts on `model.to(dtype)` casting both, so it needs Note [Mixed
operands]. But whoever chose a buffer's dtype has written the code for it: by rule 1, by rule 2, or
by bringing a model that is in `dtype` already. Such models run as they are, at no cost.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zeropp.config.schema import DataTypes
from zeropp.plan import pretrained


class BufferPlan(NamedTuple):
    dtype: torch.dtype
    expected: torch.dtype  # the dtype that the model's code expects the buffer to have


class Precision:
    """Applies Note [What stays in fp32] to one model. A `dtype` of None casts no parameter."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, settings: DataTypes) -> None:
        self._dtype, self._buffer_dtype = dtype, settings.buffers
        self._built = pretrained.built_dtypes(model, dtype) if dtype else {}
        self._named = named_for_fp32(model, dtype, settings) if dtype else set()
        self._auto = settings.keep_in_fp32_modules == "auto"
        scripted = (each for each in model.modules() if isinstance(each, torch.jit.ScriptModule))
        self._scripted = {buffer for each in scripted for buffer in each.buffers(recurse=False)}

    def keeps(self, param: Tensor) -> bool:
        """Whether `param` stays in fp32 while the rest of the model is in 16 bits."""
        built_so = self._built.get(param) == param.dtype == torch.float32
        return param in self._named or (self._auto and built_so)

    def plan_buffer(self, buffer: Tensor, cast: torch.dtype | None) -> BufferPlan:
        """Choose a floating-point buffer's dtype. `cast` is what `cast_of` gave for the model."""
        if buffer in self._named:
            return BufferPlan(torch.float32, torch.float32)
        if buffer in self._built:
            built = self._built[buffer]
            own = expected = built if built == self._dtype else buffer.dtype
        elif cast is None or buffer in self._scripted:  # Python cannot cast inside TorchScript
            own = expected = cast or buffer.dtype
        else:
            holds_both = torch.promote_types(buffer.dtype, cast) if buffer.itemsize > 1 else cast
            own, expected = holds_both, cast
        return BufferPlan(self._buffer_dtype or own, expected)


def cast_of(params: Iterable[Tensor], dtype: torch.dtype | None) -> torch.dtype | None:
    """Return the dtype that the model is being cast to, or None if a parameter has it already."""
    return dtype if all(param.dtype != dtype for param in params) else None


def named_for_fp32(model: nn.Module, dtype: torch.dtype, settings: DataTypes) -> set[Tensor]:
    """Return the tensors that rule 1 of Note [What stays in fp32] keeps in fp32."""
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
