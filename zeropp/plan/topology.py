"""Who talks to whom, and which part of a flat buffer each rank owns.

Note [Hops]
Ranks form a chain of hops, innermost first: inside a node, then across nodes. Each hop cuts the
range left by the hop before it into equal chunks, one for each member. So rank (node n, local l)
owns slice `l * nodes + n`, and the slices of one local index are one contiguous node-level shard.
Reduction walks the chain forwards and gathering backwards, so a value crosses to a node once.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from zeropp.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor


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


def plan_hops(
    rank: int,
    world_size: int,
    ranks_per_node: int,
    hpz_size: int = 1,
    shard_size: int | None = None,
    expert_size: int = 1,
    tensor_size: int = 1,
) -> list[Hop]:
    """Return `rank`'s hops, cut at the edges of the node and of each group that has a size."""
    cuts = {1, ranks_per_node, world_size}
    sizes = {"zero_optimization.zero_hpz_partition_size": hpz_size, "zeropp.shard_size": shard_size}
    sizes["expert_parallel.autoep_size"] = expert_size
    sizes["tensor_parallel.autotp_size"] = tensor_size
    for key, size in sizes.items():
        if size and any(cut % size and size % cut for cut in cuts):
            candidates = range(1, world_size + 1)
            fits = [n for n in candidates if all(0 in (cut % n, n % cut) for cut in cuts)]
            raise ConfigError(
                f"{key} is {size}, but groups of that size would straddle nodes of "
                f"{ranks_per_node} ranks, or each other. Use one of {fits}."
            )
        cuts.add(size or 1)
    hops = []
    for stride, reach in itertools.pairwise(sorted(cuts)):
        first = rank - rank % reach + rank % stride
        members = range(first, first + reach, stride)
        hops.append(Hop(members, members.index(rank), crosses_nodes=reach > ranks_per_node))
    return hops


def depth_within(hops: Hops, group_size: int) -> int:
    """How many hops stay among `group_size` neighbouring ranks."""
    return sum(hop.ranks.step < group_size for hop in hops)


def fan_out(hops: Hops) -> int:
    """Return how many ranks `hops` span, which is how many parts they cut a buffer into."""
    return math.prod(hop.size for hop in hops)


def owners(hops: Hops) -> list[int]:
    """Return the rank that owns each slice of a buffer, in order. `hops` is the whole chain."""
    offsets = (range(0, hop.size * hop.ranks.step, hop.ranks.step) for hop in hops)
    return [sum(choice) for choice in itertools.product(*offsets)]


def own_range(numel: int, hops: Hops) -> range:
    """Return the elements that this rank owns when a buffer is sharded over `hops`."""
    start = 0
    for hop in hops:
        numel //= hop.size
        start += hop.position * numel
    return range(start, start + numel)


def own_part(buffer: "Tensor", hops: Hops) -> "Tensor":
    if not hops:
        return buffer
    part = own_range(buffer.numel(), hops)
    return buffer[part.start : part.stop]
