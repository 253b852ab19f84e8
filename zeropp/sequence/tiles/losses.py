"""The cross-entropy of recorded logits, a tile at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zeropp import torch_private
from zeropp.ops import loss as loss_op
from zeropp.sequence.tiles import summed, terms
from zeropp.sequence.tiles.terms import Term


def cross_entropy(
    logits: Term,
    labels: Tensor,
    size: int,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    """As torch's, with a label for each token, and a result in fp32 at least."""
    while logits.widens and logits.differentiable:  # the op computes in fp32 whatever it reads
        (narrower,) = logits.operands
        assert isinstance(narrower, Term)
        logits = narrower
    leaves = terms.leaves_of(logits)
    values = [leaf.values for leaf in leaves]
    now = reduction != "none" and terms.requires_grad(logits)
    now = now and summed.can_find_gradients_now(values)

    def losses(tile: Tensor, targets: Tensor) -> Tensor:
        if weight is None and not label_smoothing and tile.dtype in loss_op.DTYPES:
            native: Tensor = (_InForward if now else _InBackward).apply(tile, targets, ignore_index)
            return native
        tile = tile.to(torch.promote_types(tile.dtype, torch.float32))
        scales = None if weight is None else weight.to(tile.dtype)
        options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        return functional.cross_entropy(tile, targets, scales, reduction="none", **options)  # type: ignore[arg-type]

    def tile_sum(targets: Tensor, *tensors: Tensor) -> Tensor:
        return losses(
            terms.evaluate(logits, dict(zip(leaves, tensors, strict=True))), targets
        ).sum()

    labels = labels.clone(memory_format=torch.contiguous_format)
    if now:
        cut = sum(leaf.per_token for leaf in leaves)
        total = summed.sum_with_gradients(tile_sum, [labels, *values[:cut]], size, values[cut:])[0]
    else:
        total = torch.cat(terms.map_tiles(losses, logits, size, labels))
        if reduction == "none":
            return total
        total = total.sum()
    if reduction == "sum":
        return total
    counted = labels != ignore_index
    count = counted.sum() if weight is None else (weight[labels * counted] * counted).sum()
    # With no label to count, torch's mean is NaN and its gradient is zero.
    return total / count.masked_fill(count == 0, 1) + torch.where(count == 0, torch.nan, 0)


def _overwritable(logits: Tensor, own_holders: int) -> Tensor:
    """Return `logits`, or a copy if autograd has saved them too, as it saves tanh's result."""
    if torch_private.holders(logits) > own_holders or logits.stride(-1) != 1:
        return logits.clone(memory_format=torch.contiguous_format)
    return logits


class _InForward(torch.autograd.Function):
    """For losses that are summed and differentiated at once, so each one's gradient is 1."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
        gradient = _overwritable(logits, own_holders=1)
        ones = torch.ones_like(labels, dtype=torch.float32)
        ctx.save_for_backward(gradient)
        return loss_op.cross_entropy(gradient, labels, ones, ignore_index)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0], None, None


class _InBackward(torch.autograd.Function):
    """For a recomputed tile. The loss scale is applied before the gradient is rounded."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
        ctx.save_for_backward(logits, labels)
        ctx.ignore_index = ignore_index
        return loss_op.cross_entropy(logits, labels, None, ignore_index)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        summed.refuse_second_derivatives()
        logits, labels = ctx.saved_tensors
        gradient = _overwritable(logits, own_holders=1)
        loss_op.cross_entropy(gradient, labels, weights.contiguous(), ctx.ignore_index)
        return gradient, None, None
