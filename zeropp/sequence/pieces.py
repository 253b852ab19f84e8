"""A model's `sdpa` or eager attention over a whole sequence, a piece at a time.

See Note [Masks as ranges]. Backward computes each masked block again, so no mask or score is kept.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeropp.plan.attention_blocks import queries_in_a_block
from zeropp.sequence.reach import Block, Reach
from zeropp.training.first_order import first_order_only
from zeropp.training.randomness import RandomState

# From queries, keys, values, sinks and a boolean mask to (batch, tokens, heads, width).
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None], Tensor]


@dataclass(frozen=True)
class Pieces:
    """How to attend over some rows of a batch that have the same reach."""

    reach: Reach  # on the device
    stretches: list[tuple[int, bool]]  # they tile a row: each one's length, and if it is masked
    blocks: list[Block]  # they tile the masked stretches

    @staticmethod
    def plan(reach: Reach, causal: bool, eager: bool, query: Tensor) -> "Pieces":
        (rows, heads, length, _), stretches, blocks = query.shape, [], []
        scores = reach.widest() * (rows * heads if eager else 1)
        size = queries_in_a_block(scores)
        runs = [] if eager else reach.closed_runs(causal)
        cuts = [0, *(cut for run in runs for cut in (run.start, run.stop)), length]
        for (start, stop), masked in zip(itertools.pairwise(cuts), itertools.cycle([True, False])):
            if start < stop:
                stretches.append((stop - start, masked))
                blocks += reach.blocks(slice(start, stop), size, eager) if masked else []
        return Pieces(reach.to(query.device), stretches, blocks)

    def attend(
        self, core: Attend, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        if self.stretches[1:] == [] and not self.blocks:
            return core(query, key, value, sinks, None)
        in_blocks = _InBlocks.apply(self, core, query, key, value, sinks) if self.blocks else None
        if in_blocks is not None and len(self.stretches) == 1:
            return in_blocks
        # The backward of a split is one concatenation. Each slice's would be a whole tensor.
        lengths = [length for length, _ in self.stretches]
        inputs = zip(*(each.split(lengths, dim=2) for each in (query, key, value)), strict=True)
        masked_lengths = [length for length, masked in self.stretches if masked]
        done = iter(() if in_blocks is None else in_blocks.split(masked_lengths, dim=1))
        outputs = [
            next(done) if masked else core(q, k, v, sinks, None)
            for (q, k, v), (_, masked) in zip(inputs, self.stretches, strict=True)
        ]
        return torch.cat(outputs, dim=1)


def _parts(block: Block, query: Any, key: Any, value: Any, sinks: Any) -> list[Any]:
    return [query[:, :, block.queries], key[:, :, block.keys], value[:, :, block.keys], sinks]


class _InBlocks(torch.autograd.Function):
    """Returns the outputs of the blocks' queries, one after the other."""

    @staticmethod
    def forward(ctx: Any, pieces: Pieces, core: Any, *inputs: Any) -> Tensor:
        device = inputs[0].device
        ctx.pieces, ctx.core, ctx.dropout_state = pieces, core, RandomState(device)
        ctx.autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        ctx.save_for_backward(*inputs)
        outputs = [core(*_parts(b, *inputs), pieces.reach.mask(b)) for b in pieces.blocks]
        return torch.cat(outputs, dim=1)

    @staticmethod
    @first_order_only("Sequence parallelism")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, pieces = ctx.saved_tensors, ctx.pieces
        wide = torch.promote_types(grad.dtype, torch.float32)  # many blocks may read one key
        totals = [None if each is None else torch.zeros_like(each, dtype=wide) for each in inputs]
        grads = grad.split([b.queries.stop - b.queries.start for b in pieces.blocks], dim=1)
        with ctx.dropout_state.restored():
            for block, own in zip(pieces.blocks, grads, strict=True):
                parts = [
                    None if part is None else part.detach().requires_grad_()
                    for part in _parts(block, *inputs)
                ]
                with torch.enable_grad(), torch.autocast(grad.device.type, *ctx.autocast):
                    output = ctx.core(*parts, pieces.reach.mask(block))
                leaves = [part for part in parts if part is not None]
                found = torch.autograd.grad(output, leaves, own, materialize_grads=True)
                for total, term in zip(_parts(block, *totals), found, strict=False):
                    total.add_(term)
        results = (t if t is None else t.to(x.dtype) for t, x in zip(totals, inputs, strict=True))
        return None, None, *results
