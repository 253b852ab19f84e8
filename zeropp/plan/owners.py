"""Which rank steps each tensor, for an optimizer that needs its tensors whole.

Note [Owners]
Muon, LAMB, Adafactor and the 8-bit optimizers compute an element's update from other elements of
its tensor, so they cannot step a shard. Instead each tensor has one *owner*, which keeps its state
and an fp32 copy of it. In a step the gradient's pieces travel to the owner, the optimizer steps
the tensor in its real shape, and the pieces of the result travel back into the masters. A tensor
that lies within its owner's shard is stepped in place.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zeropp.plan.topology import Hops, fan_out

# Tensors travel to their owners in turns. A turn carries about this many values to each owner,
# unless one tensor is larger.
_TURN_VALUES = 1 << 24


class Span(NamedTuple):
    """Where a tensor lies in its bucket."""

    start: int
    numel: int
    bucket_numel: int

    def within(self, shard: int, shards: int) -> range:
        """Return the tensor's elements, counted from its start, that lie in shard `shard`."""
        size = self.bucket_numel // shards
        first = shard * size - self.start
        return range(max(first, 0), min(first + size, self.numel))

    def shards_holding(self, shards: int) -> range:
        """Return the indices of the bucket's shards that have any of the tensor's elements."""
        if not self.numel:
            return range(0)
        size = self.bucket_numel // shards
        return range(self.start // size, (self.start + self.numel - 1) // size + 1)


class Owner(NamedTuple):
    shard: int  # the index of the shard that the owning rank has of every bucket
    turn: int  # tensors of one turn travel at once, which keeps all links busy in bounded memory


def positions(shard: int, hops: Hops) -> list[int]:
    """For each hop, the position in it of the rank that has `shard`. See Note [Hops]."""
    return [shard // fan_out(hops[depth + 1 :]) % hop.size for depth, hop in enumerate(hops)]


def assign_owners(spans: Sequence[Span], hops: Hops) -> list[Owner]:
    """Choose each tensor's owner, with the same result on all ranks.

    No rank gets more than an equal share of the values plus one tensor. Among the ranks that have
    room for a tensor, it goes to the node that holds most of it, and there to the rank that does.
    """
    shards = fan_out(hops)
    nodes = fan_out([hop for hop in hops if hop.crosses_nodes])  # the outermost hops
    share, load = sum(span.numel for span in spans) / shards, np.zeros(shards, dtype=np.int64)
    turn_values = max([_TURN_VALUES, *(span.numel for span in spans)])
    # Large tensors first, so that small ones can even out the loads.
    order = sorted(spans, key=lambda span: (span.numel, _held(span, shards).max()), reverse=True)
    # Tensors of different buckets can have equal spans.
    found: dict[Span, list[Owner]] = {span: [] for span in spans}
    for remaining, span in zip(reversed(range(len(order))), order, strict=True):
        held = _held(span, shards)
        on_node = np.resize(held.reshape(-1, nodes).sum(0), shards)
        best = int(np.lexsort((load, -held, -on_node, np.maximum(load + span.numel, share)))[0])
        # Rank 0 must own a tensor: it saves the parameter groups' settings, which steps may change.
        if not (remaining or load[0]):
            best = 0
        found[span].append(Owner(best, int(load[best]) // turn_values))
        load[best] += span.numel
    return [found[span].pop() for span in spans]


def _held(span: Span, shards: int) -> np.ndarray:
    """Return how many of the tensor's elements each shard has."""
    edges = np.arange(shards + 1) * (span.bucket_numel // shards) - span.start
    return np.diff(edges.clip(0, span.numel))


def values_crossing(spans: Sequence[Span], owners: Sequence[Owner], hops: Hops) -> Counter[int]:
    """Count all ranks' values that cross each hop on the way to their owners, by its depth."""
    shards, crossing = fan_out(hops), Counter[int]()
    places = np.array(list(itertools.product(*(range(hop.size) for hop in hops))))
    for span, owner in zip(spans, owners, strict=True):
        elsewhere = _held(span, shards) @ (places != places[owner.shard])
        crossing.update(dict(enumerate(elsewhere.tolist())))
    return crossing
