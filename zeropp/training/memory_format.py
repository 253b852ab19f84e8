"""Keeping the effect of `channels_last` on convolutions whose weights move into flat buffers.

Weights are contiguous there. A convolution runs in `channels_last`, and returns that layout, if
either its weight or its input has it. So the input gets the layout that the weight loses.
"""

from typing import Any

import torch
from torch import Tensor, nn

from zeropp.state.parameter import is_released

_CONVOLUTIONS = nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d


def keep_channels_last(model: nn.Module) -> None:
    """Hook each `channels_last` convolution. Call it before the weights move into buckets."""
    for module in model.modules():
        if isinstance(module, _CONVOLUTIONS) and any(map(_is_channels_last, module.parameters())):
            module.register_forward_pre_hook(_to_channels_last)


def _is_channels_last(weight: Tensor) -> bool:
    """Judge by the strides, since `is_contiguous` holds in both layouts for a kernel of size 1."""
    if is_released(weight) or weight.dim() not in (4, 5):
        return False
    contiguous = torch.empty(weight.shape, device="meta").stride()
    return weight.stride(1) == 1 and weight.stride() != contiguous


def _to_channels_last(module: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
    """A hook, in the subset of Python that `torch.jit.script` takes."""
    # An input may be given by keyword, or without the batch's dimension.
    if len(inputs) == 0 or inputs[0].dim() != len(module.kernel_size) + 2:
        return inputs
    layout = torch.channels_last if inputs[0].dim() == 4 else torch.channels_last_3d
    return (inputs[0].to(memory_format=layout),) + inputs[1:]  # noqa: RUF005
