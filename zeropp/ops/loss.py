"""The kernel that finds the cross-entropy of a tile of logits, and its gradient."""

import torch
from torch import Tensor

from zeropp.op_builder import CrossEntropyBuilder, CrossEntropyCudaBuilder
from zeropp.ops.native import Op, export

OP = Op(CrossEntropyBuilder(), CrossEntropyCudaBuilder())
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PART = 2048  # kPartGroups groups: the op keeps two floats for each such part of a row


def cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor | None = None, ignore_index: int = -100
) -> Tensor:
    """Return the fp32 loss of each row of `logits`, which is 0 if its label is `ignore_index`.

    With fp32 `weights`, one for each row, `logits` is overwritten by the gradient of the weighted
    sum of the losses. They are applied before rounding, so a loss scale in them protects fp16.
    """
    losses = logits.new_empty(logits.shape[:1], dtype=torch.float32)
    parts = -(-logits.shape[1:].numel() // _PART)
    scratch = losses.new_empty(losses.numel(), parts + 1, 2)
    outputs = map(export, (weights, losses, scratch))
    OP.call("cross_entropy", logits.device, export(logits), export(labels), ignore_index, *outputs)
    return losses
