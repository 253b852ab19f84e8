"""The load-balancing loss of a mixture of experts, over a whole sequence.

It is a product of two means over tokens: how often each expert is chosen, and with what
probability. So the slices' own losses do not add up to it, but the sums behind those means do.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def balancing_loss(
    sum_over_ranks: Callable[[Tensor], Tensor],
    gate_logits: Sequence[Tensor],
    top_k: int,
    weights: Tensor | None,
) -> Tensor:
    """`gate_logits` has each layer's (tokens, experts), and `weights` is 0 for padding."""
    (tokens, experts), device = gate_logits[0].shape, gate_logits[0].device
    weights = torch.ones(tokens, device=device) if weights is None else weights.float().flatten()
    chosen, probability = torch.zeros(2, experts, device=device).unbind()
    for logits in gate_logits:
        shares = logits.softmax(dim=-1)
        picks = shares.topk(top_k, dim=-1).indices.flatten()
        chosen = chosen.scatter_add(0, picks, weights.repeat_interleave(top_k))
        probability = probability + (shares.float() * weights[:, None]).sum(0)
    sums = sum_over_ranks(torch.cat([chosen, probability, weights.sum()[None] * len(gate_logits)]))
    means = sums[:-1] / sums[-1]
    return (means[:experts] * means[experts:]).sum() * experts


def is_the_usual(function: Callable[..., Any]) -> bool:
    """Whether a family's own `function` gives what `balancing_loss` does."""
    logits = (torch.arange(48.0, device="cpu") ** 2).sin().view(2, 6, 4).unbind()
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]], device="cpu")
    ours = balancing_loss(lambda sums: sums, logits, 2, mask)
    return bool(torch.isclose(function(logits, 4, 2, mask), ours))
