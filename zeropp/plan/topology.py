"""Who talks to whom, and which part of a flat buffer each rank owns.

Note [Hops]
Ranks form a chain of hops, innermost first: inside a node, then across nodes. Each hop cuts the
range left by the hop before it into equal chunks, one a member. So rank (node n, local l) owns
slice `l * nodes + n`, and the slices of one local index are one contiguous node-level shard.
Reduction walks the chain forwards and gathering backwards, so a value crosses to a node once.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from zeropp.errors import ConfigError


@dataclass(frozen=True)
class Hop:
    """The ranks that exchange data in one step of the chain, as one of them sees it."""

    ranks: range
    position: int
    crosses_nodes: bool

    @cached_property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def peers(self) -> list[int]:
        """The positions of the other members."""
        return [position for position in range(self.size) if position != self.position]


Hops = Sequence[Hop]


def plan_hops(rank: int, world_size: int, ranks_per_node: int, hpz_size: int = 1) -> list[Hop]:
    """The chain for `rank`, cut at the node's edge and at the hpZ group's edge."""
    if ranks_per_node % hpz_size and hpz_size % ranks_per_node:
        fits = [
            size
            for size in range(1, world_size + 1)
            if world_size % size == 0 and 0 in (ranks_per_node % size, size % ranks_per_node)
        ]
        raise ConfigError(
            f"zero_optimization.zero_hpz_partition_size is {hpz_size}, but groups of that size "
            f"would straddle nodes of {ranks_per_node} ranks. Use one of {fits}."
        )
    hops = []
    for stride, reach in itertools.pairwise(sorted({1, hpz_size, ranks_per_node, world_size})):
        first = rank - rank % reach + rank % stride
        members = range(first, first + reach, stride)
        hops.append(Hop(members, members.index(rank), crosses_nodes=reach > ranks_per_node))
    return hops


def depth_within(hops: Hops, group_size: int) -> int:
    """How many hops stay among `group_size` neighbouring ranks."""
    return sum(hop.ranks.step < group_size for hop in hops)


def fan_out(hops: Hops) -> int:
    return math.prod(hop.size for hop in hops)


def owners(hops: Hops) -> list[int]:
    """For the whole chain: the rank that owns each slice of a buffer, slice by slice."""
    offsets = (range(0, hop.size * hop.ranks.step, hop.ranks.step) for hop in hops)
    return [sum(choice) for choice in itertools.product(*offsets)]


def own_range(numel: int, hops: Hops) -> range:
    """The elements that `hops` leave to this rank."""
    start = 0
    for hop in hops:
        numel //= hop.size
        start += hop.position * numel
    return range(start, start + numel)


def own_part(buffer: Tensor, hops: Hops) -> Tensor:
    if not hops:
        return buffer
    part = own_range(buffer.numel(), hops)
    return buffer[part.start : part.stop]
