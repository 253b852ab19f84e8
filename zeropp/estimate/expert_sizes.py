"""Choosing how many ranks share each layer's experts, by the bytes that a step sends."""

import contextlib
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zeropp.errors import ConfigError
from zeropp.estimate.tally import Estimate
from zeropp.plan.tokens import ExpertLayer

MUCH = 2  # a gain that is worth telling of unasked


def in_groups(size: int) -> dict[str, Any]:
    return {"expert_parallel": {"enabled": size > 1, "autoep_size": size}}


class Best(NamedTuple):
    size: int
    gain: float  # how many times fewer bytes it sends over the slowest link
    across_nodes: bool

    @property
    def advice(self) -> str:
        return (
            f"With {json.dumps(in_groups(self.size))[1:-1]}, a step would send {self.gain:.3g} "
            f"times fewer bytes{' across nodes' * self.across_nodes}."
        )


def compare(
    layers: Sequence[ExpertLayer], ranks: int, estimate: Callable[[int], Estimate]
) -> dict[int, Estimate]:
    """Return the `estimate` for each size that can run, with 1 for no expert parallelism."""
    common, found = math.gcd(ranks, *(layer.experts for layer in layers)), {}
    for size in range(1, common + 1) if layers else ():
        if common % size == 0:
            with contextlib.suppress(ConfigError):  # such as a group that would straddle nodes
                found[size] = estimate(size)
    return found


def best(by_size: dict[int, Estimate]) -> Best | None:
    """The size that sends least across nodes, and then inside them. None if that is 1."""
    sent = {n: (each.bytes_across_nodes, each.bytes_inside_node) for n, each in by_size.items()}
    if 1 not in sent or (size := min(sent, key=sent.__getitem__)) == 1:
        return None
    across_nodes = sent[size][0] < sent[1][0]
    link = 0 if across_nodes else 1
    return Best(size, sent[1][link] / sent[size][link], across_nodes)
