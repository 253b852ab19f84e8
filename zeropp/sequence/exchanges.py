"""The differentiable collectives of a sequence group: tokens for heads, and sums.

Note [Ulysses]
Outside attention a rank has all the heads of its slice of the tokens. For attention it trades
those for some of the heads of all the tokens, and trades the result back. Each trade is the
other's backward. Slices may differ in length and ranks in their numbers of heads, so nothing is
padded. A key-value head goes to every rank whose queries read it, and its gradients are added.

Note [Exchanges among reductions]
The exchanges are jobs on the same queue as the engine's gathers and reductions, so a group's ranks
must submit them all in one order. Below stage 3 a rank would reduce a bucket once its own gradients
are there, which depends on its tokens if some experts get none. So with sequence parallelism it
reduces only when backward comes to an exchange, and then the buckets that backward has passed.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeropp.comm.collective import Action, Collective
from zeropp.comm.sequence_group import SequenceGroup
from zeropp.training.first_order import first_order_only


def even_parts(count: int, parts: int) -> list[range]:
    """Cut `range(count)` into consecutive `parts`. The first ones take what is left over."""
    size, extra = divmod(count, parts)
    cuts = [part * size + min(part, extra) for part in range(parts + 1)]
    return list(itertools.starmap(range, itertools.pairwise(cuts)))


@dataclass(frozen=True)
class Trade:
    """Who has what, for some tensors of shape (batch, heads, tokens, width)."""

    group: SequenceGroup
    name: str  # of the attention module, for errors
    lengths: Sequence[int]  # of each rank's slice
    heads: Sequence[Sequence[range]]  # for each tensor, those that each rank attends with
    on_backward: Callable[[], None]  # see Note [Exchanges among reductions]

    def to_heads(self, *slices: Tensor) -> tuple[Tensor, ...]:
        wholes: tuple[Tensor, ...] = _Traded.apply(self, True, *slices)
        return wholes

    def to_tokens(self, *wholes: Tensor) -> tuple[Tensor, ...]:
        slices: tuple[Tensor, ...] = _Traded.apply(self, False, *wholes)
        return slices

    # Messages have the tokens outermost, so each is a contiguous part of the whole sequence.

    def gather_tokens(self, what: Collective, slices: Sequence[Tensor]) -> list[Tensor]:
        outgoing, wholes = [], []
        for tensor, heads in zip(slices, self.heads, strict=True):
            outgoing.append([_tokens_first(tensor[:, h.start : h.stop]) for h in heads])
            wholes.append(_room(tensor, sum(self.lengths), heads[self.group.rank]))
        incoming = [whole.split(list(self.lengths)) for whole in wholes]
        self.group.trade(what, _by_rank(outgoing), _by_rank(incoming))
        return [whole.permute(1, 2, 0, 3) for whole in wholes]

    def scatter_tokens(self, what: Collective, wholes: Sequence[Tensor]) -> list[Tensor]:
        length = self.lengths[self.group.rank]
        outgoing = [_tokens_first(whole).split(list(self.lengths)) for whole in wholes]
        incoming = [
            [_room(whole, length, h) for h in heads]
            for whole, heads in zip(wholes, self.heads, strict=True)
        ]
        self.group.trade(what, _by_rank(outgoing), _by_rank(incoming))
        del outgoing
        return list(itertools.starmap(_join_heads, zip(incoming, self.heads, strict=True)))


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor.permute(2, 0, 1, 3).contiguous()


def _room(like: Tensor, tokens: int, heads: range) -> Tensor:
    return like.new_empty(tokens, like.shape[0], len(heads), like.shape[3])


def _by_rank(by_tensor: Sequence[Sequence[Tensor]]) -> list[tuple[Tensor, ...]]:
    return list(zip(*by_tensor, strict=True))


def _join_heads(messages: Sequence[Tensor], heads: Sequence[range]) -> Tensor:
    parts, count = [message.transpose(0, 1) for message in messages], heads[-1].stop
    if sum(map(len, heads)) == count:
        return torch.cat(parts, dim=2).transpose(1, 2)
    (batch, tokens, _, width), dtype = parts[0].shape, parts[0].dtype
    wide = torch.promote_types(dtype, torch.float32)
    total = parts[0].new_zeros(batch, tokens, count, width, dtype=wide)
    for part, own in zip(parts, heads, strict=True):
        total[:, :, own.start : own.stop] += part
    return total.to(dtype).transpose(1, 2)


class _Traded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trade: Trade, to_heads: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.trade, ctx.to_heads = trade, to_heads
        ctx.what = (Action.TO_HEADS if to_heads else Action.TO_TOKENS)(trade.name)
        ctx.save_for_backward(tensors[0].new_empty(0))
        move = trade.gather_tokens if to_heads else trade.scatter_tokens
        return tuple(move(ctx.what, tensors))

    @staticmethod
    @first_order_only("Sequence parallelism")
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # Unpacking makes a recompute, and stage 3's gathers, come before this on every rank.
        _ = ctx.saved_tensors
        ctx.trade.on_backward()
        move = ctx.trade.scatter_tokens if ctx.to_heads else ctx.trade.gather_tokens
        return None, None, *move(Action.IN_BACKWARD(ctx.what), grads)


def sum_over(group: SequenceGroup, name: str, values: Tensor) -> Tensor:
    """Return the sum of the ranks' few `values`. Each one's gradient is the sum of all theirs."""
    total: Tensor = _Summed.apply(group, Action.SUM_SLICES(name), values)
    return total


def _sum(group: SequenceGroup, what: Collective, values: Tensor) -> Tensor:
    rows = values.new_empty(group.size, *values.shape)
    group.trade(what, [[values.contiguous()]] * group.size, [[row] for row in rows.unbind()])
    return rows.sum(0)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: SequenceGroup, what: Collective, values: Tensor) -> Tensor:
        ctx.group, ctx.what = group, what
        return _sum(group, what, values)

    @staticmethod
    @first_order_only("Sequence parallelism")
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, _sum(ctx.group, Action.IN_BACKWARD(ctx.what), grad)
