"""The cross-entropy of recorded logits, a tile at a time."""

import functools
from collections.abc import Callable
from typing import Any, cast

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
    while logits.widens and terms.requires_grad(logits) == terms.requires_grad(logits.operands[0]):
        logits = cast(Term, logits.operands[0])  # the op computes in fp32 whatever it reads

    def losses(native: Any, tile: Tensor, targets: Tensor) -> Tensor:
        if weight is None and not label_smoothing and tile.dtype in loss_op.DTYPES:
            return cast(Tensor, native.apply(tile, targets, ignore_index))
        tile = tile.to(torch.promote_types(tile.dtype, torch.float32))
        scales = None if weight is None else weight.to(tile.dtype)
        return functional.cross_entropy(
            tile, targets, scales, None, ignore_index, None, "none", label_smoothing
        )

    labels = labels.clone(memory_format=torch.contiguous_format)
    total = None
    if reduction != "none" and terms.requires_grad(logits):
        total = _sum_in_forward(functools.partial(losses, _InForward), logits, labels, size)
    if total is None:
        tiles = terms.map_tiles(functools.partial(losses, _InBackward), logits, size, labels)
        total = torch.cat(tiles) if reduction == "none" else torch.cat(tiles).sum()
    if reduction != "mean":
        return total
    counted = labels != ignore_index
    count = counted.sum() if weight is None else (weight[labels * counted] * counted).sum()
    # With no label to count, torch's mean is NaN and its gradient is zero.
    return total / count.masked_fill(count == 0, 1) + torch.where(count == 0, torch.nan, 0)


def _sum_in_forward(
    losses: Callable[[Tensor, Tensor], Tensor], logits: Term, labels: Tensor, size: int
) -> Tensor | None:
    leaves = terms.leaves_of(logits)
    values, cut = [leaf.values for leaf in leaves], sum(leaf.per_token for leaf in leaves)

    def tile_sum(targets: Tensor, *tensors: Tensor) -> Tensor:
        tile = terms.evaluate(logits, dict(zip(leaves, tensors, strict=True)))
        return losses(tile, targets).sum()

    found = summed.try_sum_with_gradients(tile_sum, [labels, *values[:cut]], size, values[cut:])
    return found[0] if found else None


def _overwritable(logits: Tensor) -> Tensor:
    """Return `logits`, or a copy if autograd has saved them too, as it saves tanh's result."""
    if torch_private.holders(logits) > 1 or logits.stride(-1) != 1:
        return logits.clone(memory_format=torch.contiguous_format)
    return logits


class _InForward(torch.autograd.Function):
    """For losses that are summed and differentiated at once, so each one's gradient is 1."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
        gradient = _overwritable(logits)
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
        gradient = _overwritable(logits)
        loss_op.cross_entropy(gradient, labels, weights.contiguous(), ctx.ignore_index)
        return gradient, None, None
