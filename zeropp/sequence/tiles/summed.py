"""A loss that is the sum of its tiles' losses, and whose gradients are found in forward.

Note [Gradients in forward]
A tile's backward can follow its forward at once, as the sum's gradient is one number, whatever it
turns out to be. So the head is not run twice. The gradients wait in fp32, and backward multiplies
them by that number: the share of a micro-batch, a loss scale, or the weight of one loss among many.

That is too late for fp16, whose small gradients underflow unless they are scaled first. No fixed
scale would do, since one that overflows could not be lowered. So fp16 tiles are recomputed instead.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.errors import UsageError
from zeropp.sequence.tiles import graphs
from zeropp.sequence.tiles.recompute import run_tiles
from zeropp.sequence.tiles.units import OneCall


def sum_tiles(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    size: int,
    weights: Sequence[Tensor] = (),
) -> tuple[Tensor, torch.dtype]:
    """Add up the loss that `function` returns for each `size` rows of the `inputs`.

    Returns the sum, in fp32 at least, and the dtype of its terms.
    """
    summed = try_sum_with_gradients(function, inputs, size, weights=weights)
    return summed or _total(run_tiles(function, inputs, size, weights=weights))


def _total(losses: list[Tensor]) -> tuple[Tensor, torch.dtype]:
    dtype = losses[0].dtype
    return torch.stack(losses).sum(0, dtype=torch.promote_types(dtype, torch.float32)), dtype


class _MustWaitForBackward(Exception):
    """The function uses fp16, or a computed tensor that it was not given and no edge can reach."""


def _refuse_fp16(*tensors: Tensor) -> None:
    if any(each.dtype is torch.float16 for each in tensors):
        raise _MustWaitForBackward


def try_sum_with_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    size: int,
    shared: Sequence[Tensor] = (),
    weights: Sequence[Tensor] = (),
) -> tuple[Tensor, torch.dtype] | None:
    """As `sum_tiles`, or None where Note [Gradients in forward] cannot apply.

    `function` is given `shared` whole, after its tile.
    """
    if torch.is_grad_enabled() and graphs.autocast_dtype(inputs[0].device) is not torch.float16:
        with contextlib.suppress(_MustWaitForBackward):
            _refuse_fp16(*inputs, *shared, *weights)
            return _sum_with_gradients(function, inputs, size, shared, weights)
    return None


def _sum_with_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    size: int,
    shared: Sequence[Tensor],
    weights: Sequence[Tensor],
) -> tuple[Tensor, torch.dtype]:
    device, losses = inputs[0].device, []
    stand_ins = [each.detach().requires_grad_(each.requires_grad) for each in shared]
    rows = {at: torch.zeros_like(each) for at, each in enumerate(inputs) if each.requires_grad}
    sums: dict[Tensor, Tensor] = {}  # by leaf
    with (
        OneCall(weights).forward(inputs),
        graphs.autocast(device, graphs.autocast_dtype(device)),
        graphs.saving_in_place(check=_refuse_fp16),
    ):
        for start in range(0, max(len(inputs[0]), 1), size):
            tile = [
                x[start : start + size].detach().requires_grad_(x.requires_grad) for x in inputs
            ]
            loss, grads = _differentiate(functools.partial(function, *tile, *stand_ins), device)
            losses.append(loss)
            with torch.no_grad():
                for at in rows:
                    if tile[at] in grads:
                        rows[at][start : start + size] = grads.pop(tile[at])
                while grads:
                    _add(sums, *grads.popitem())

        total, dtype = _total(losses)
        originals = dict(zip(stand_ins, shared, strict=True))
        sources = [*(inputs[at] for at in rows), *(originals.get(leaf, leaf) for leaf in sums)]
        return _Scaled.apply(total, [*rows.values(), *sums.values()], *sources), dtype


def _differentiate(
    find_loss: Callable[[], Tensor], device: torch.device
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """Return the loss, and its gradient for each leaf that it depends on."""
    first_number = torch_private.next_node_number()
    loss = find_loss()
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UsageError("The function of a tiled loss must return a tensor of one element.")
    loss = loss.view_as(loss)  # so that it has a node of its own, whatever the function returned
    edges = dict.fromkeys(each.target for each in graphs.exits_of(loss, first_number))
    leaves: list[Any] = [getattr(node, "variable", None) for node in edges]
    if any(leaf is None for leaf in leaves):
        raise _MustWaitForBackward
    if not leaves:
        return loss, {}
    # A hook on a weight is for its whole gradient, which comes later.
    with graphs.autocast(device, None), torch_private.without_tensor_hooks(leaves):
        grads = torch.autograd.grad(loss, leaves, allow_unused=True)
    return loss.detach(), {
        x: grad for x, grad in zip(leaves, grads, strict=True) if grad is not None
    }


def _add(sums: dict[Tensor, Tensor], leaf: Tensor, grad: Tensor) -> None:
    if leaf in sums:
        sums[leaf] += grad
    else:  # autograd may have given the same tensor to two leaves
        sums[leaf] = grad.to_dense().to(torch.promote_types(grad.dtype, torch.float32), copy=True)


class _Scaled(torch.autograd.Function):
    """Joins a loss to its `sources`, whose `grads` are known already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        ctx.dtypes = [each.dtype for each in sources]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        scaled = (
            torch.mul(grad, scale.reshape(()), out=torch.empty_like(grad, dtype=dtype))
            for grad, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        )
        return None, None, *scaled


def refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise UsageError(
            "A tiled loss has no second derivative. For create_graph=True, compute it untiled."
        )
