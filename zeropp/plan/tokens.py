"""The bytes that expert parallelism sends for tokens, if the router chooses experts evenly."""

import math
from collections import Counter
from typing import NamedTuple

from zeropp.plan.topology import Hops, fan_out

_INDEX_BYTES = 4


class ExpertLayer(NamedTuple):
    experts: int
    top_k: int  # how many of them a token uses
    width: int  # of a token's hidden state

    def chance_of_any(self, count: int) -> float:
        """The chance that a token uses at least one of `count` given experts."""
        return 1 - math.comb(self.experts - count, self.top_k) / math.comb(self.experts, self.top_k)

    def traffic(self, tokens: int, hops: Hops, itemsize: int) -> Counter[int]:
        """The bytes that a rank sends in a forward and its backward, by the depth of the hop.

        `hops` are the expert group's. A token crosses each once for every member behind which it
        has an expert: see Note [Routes].
        """
        # The state goes out and back in both passes. The choices go out, and their weights return.
        row = 4 * self.width * itemsize + self.top_k * (_INDEX_BYTES + 2 * itemsize)
        sent = Counter[int]()
        for depth, hop in enumerate(hops):
            origins = fan_out(hops[depth + 1 :])  # the ranks whose tokens have come here by now
            chance = self.chance_of_any(self.experts // fan_out(hops[depth:]))
            sent[depth] = round(origins * tokens * chance * (hop.size - 1) * row)
        return sent
