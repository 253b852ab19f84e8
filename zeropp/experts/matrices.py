"""Multiplying rows by this rank's matrices of one packed tensor of experts.

The tensor's parameter stays released (Note [Split buckets]). Forward and backward each take the
matrices from its bucket, and backward hands their gradient straight to the runtime.

Note [Edges]
A bucket is padded at its end, to equal shards. If that takes any padding, a rank's part of it
starts a little after its first expert does. So the group shares the ends of its parts before each
use, and the starts of its gradients after. Each is less than 128 values for each rank of the job.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from zeropp import torch_private
from zeropp.comm.collective import Action
from zeropp.comm.expert_group import ExpertGroup
from zeropp.errors import UsageError
from zeropp.state.pulls import pull_weights
from zeropp.training.first_order import first_order_only
from zeropp.training.model import Home
from zeropp.training.runtime import Runtime


class Matrices:
    """For one call of a layer. With no `group`, this rank uses those of all the experts."""

    def __init__(
        self, runtime: Runtime, home: Home, group: ExpertGroup | None, is_transposed: bool
    ) -> None:
        self._runtime, self._home, self._group = runtime, home, group
        self.is_transposed = is_transposed  # whether a matrix is (inputs, outputs)
        self._generation = home.bucket.generation
        self._padding = home.bucket.numel - home.slot.numel

    def multiply(self, rows: Tensor, sizes: list[int]) -> Tensor:
        """Multiply each expert's next `sizes` of `rows` by its matrix."""
        kind, dtype = rows.device.type, self._home.bucket.dtype
        rows = rows.to(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype)
        product: Tensor = _Product.apply(rows, self._home.slot.param, self, sizes)
        return product

    def stack(self) -> Tensor:
        """Return the matrices as (experts, inputs, outputs)."""
        _, bucket, slot = self._home
        if self._generation != bucket.generation:
            raise UsageError(
                f"{slot.name} changed between a forward and its backward. Run backward before "
                "engine.step, or run the forward again."
            )
        flat = self._at_hand()
        if self._group:
            flat = self._own_experts(self._group, flat)
        else:
            flat = (flat if len(flat) == bucket.numel else pull_weights(bucket))[: slot.numel]
        stack = flat.view(-1, *slot.shape[1:])
        return stack if self.is_transposed else stack.mT

    def _at_hand(self) -> Tensor:
        """Return this rank's part of the bucket, or all of it if it was pulled or is pinned."""
        unit, bucket, slot = self._home
        if slot in bucket.pinned:
            whole = slot.param.detach().flatten()
            return pad(whole, (0, self._padding)) if self._padding else whole
        if bucket.experts is None:
            self._runtime.borrow(unit)
        assert bucket.experts is not None
        return bucket.experts

    def _own_experts(self, group: ExpertGroup, flat: Tensor) -> Tensor:
        _, bucket, slot = self._home
        part = group.mesh.own_part(flat) if len(flat) == bucket.numel else flat
        if not self._padding:
            return part
        end = part[-self._padding :]  # see Note [Edges]
        earlier = group.all_gather(Action.SHARE_EDGES(slot.name), end)[: group.part * len(end)]
        start = len(earlier) - self._lag(group)
        return torch.cat([earlier[start:], part])[: slot.numel // group.size]

    def _lag(self, group: ExpertGroup) -> int:
        """By how many elements this rank's part of the bucket starts after its first expert."""
        return group.part * self._padding // group.size

    def deliver(self, grad: Tensor) -> Tensor | None:
        """Take the gradient of the matrices. Return it only if autograd must have it."""
        (_, bucket, slot), group = self._home, self._group
        grad = grad.to(bucket.dtype)
        if group is None:
            return grad
        trains = torch_private.backward_reaches_all_leaves()
        if trains and not torch_private.has_gradient_hooks(slot.param):
            self._hand_over(group, grad.view(-1))
            return None
        if trains and self._padding:  # peers that have no hook still share their edges
            self._hand_over(group, grad.new_zeros(grad.numel()))
        # The script will see it, so it must have the parameter's shape.
        before, after = group.part, group.size - 1 - group.part
        return pad(grad, (0, 0, 0, 0, before * len(grad), after * len(grad)))

    def _hand_over(self, group: ExpertGroup, flat: Tensor) -> None:
        _, bucket, slot = self._home
        if self._padding:  # see Note [Edges]
            start = flat[: self._padding]
            starts = group.all_gather(Action.IN_BACKWARD(Action.SHARE_EDGES(slot.name)), start)
            later = starts[(group.part + 1) * len(start) :]
            joined = torch.cat([flat, later, flat.new_zeros(self._padding)])
            flat = joined[self._lag(group) :][: bucket.plan.used_numel]
        self._runtime.receive_gradient(self._home, flat)


def _multiply(rows: Tensor, stack: Tensor, sizes: list[int]) -> Tensor:
    """The host knows the `sizes`, so unlike `grouped_mm` this waits for no card, in any dtype."""
    products = rows.new_empty(len(rows), stack.shape[2])
    by_expert = zip(rows.split(sizes), stack.to(rows.dtype), products.split(sizes), strict=True)
    for own, matrix, out in itertools.compress(by_expert, sizes):
        torch.mm(own, matrix, out=out)
    return products


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, _: Tensor, matrices: Matrices, sizes: list[int]) -> Tensor:
        ctx.matrices, ctx.sizes = matrices, sizes
        ctx.save_for_backward(rows)
        return _multiply(rows, matrices.stack(), sizes)

    @staticmethod
    @first_order_only("Expert parallelism")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), matrices, sizes = ctx.saved_tensors, ctx.matrices, ctx.sizes
        of_rows = of_param = None
        if ctx.needs_input_grad[0]:
            of_rows = _multiply(grad, matrices.stack().mT, sizes)
        if ctx.needs_input_grad[1]:
            left, right = (rows, grad) if matrices.is_transposed else (grad, rows)
            stack = grad.new_empty(len(sizes), left.shape[1], right.shape[1])
            for first, second, out in zip(
                left.split(sizes), right.split(sizes), stack, strict=True
            ):
                torch.mm(first.T, second, out=out)  # zeros, for an expert with no rows
            of_param = matrices.deliver(stack)
        return of_rows, of_param, None, None
