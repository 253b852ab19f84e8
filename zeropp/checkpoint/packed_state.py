"""Packed weights (Note [Packed weights]) in a state dict, and their way back into the model."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from zeropp import torch_private
from zeropp.checkpoint.stored import Spec, raw
from zeropp.errors import CheckpointError
from zeropp.plan import packed

# bitsandbytes saves a 4-bit weight's settings as JSON in a tensor, whose length varies with them.
SETTINGS = ".quant_state.bitsandbytes__"


def unwrap(entries: dict[str, Any]) -> dict[str, Any]:
    """A state dict in which each wrapper, such as a torchao weight, gives way to its parts."""
    unwrapped: dict[str, Any] = {}
    for name, value in entries.items():
        if isinstance(value, nn.Parameter) and torch_private.is_wrapper(value):
            unwrapped |= {name + part.suffix: part.tensor for part in packed.parts(value)}
        else:
            unwrapped[name] = value
    return unwrapped


def check_storage(module: nn.Module, stored: Mapping[str, Spec]) -> None:
    """Loading casts a tensor to the model's dtype, which would scramble packed codes."""
    for name, param in module.named_parameters():
        if packed.is_bitsandbytes(param) and stored.get(name, param).dtype != param.dtype:
            raise CheckpointError(
                f"{name} is packed into {param.dtype} here, and was saved as {stored[name].dtype}. "
                "Quantize the model as the saved one was, with the same quant_storage."
            )


def load_attached(module: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Load the parts that are attributes of a weight, which `load_state_dict` passes over."""
    for name, param in module.named_parameters():
        for part in packed.parts(param):
            values = saved.get(name + part.suffix)
            if part.suffix == ".nested_offset":
                values = _offset_in(saved.get(name + SETTINGS + part.holder.quant_type))
            if part.holder is not None and values is not None:
                part.tensor.copy_(values)


def _offset_in(settings: Tensor | None) -> Tensor | None:
    if settings is None:
        return None
    return torch.tensor(json.loads(bytes(raw(settings)))["nested_offset"], dtype=torch.float64)
