"""Collecting small buckets until they are worth a message. See Note [Transfers]."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from zeropp.comm.mesh import MOST_PARTS
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.training.model import ShardedModel

Member = TypeVar("Member", Bucket, Gradients)

# Beyond this many values, a collective's latency is small beside the time that its bytes take.
_ENOUGH_VALUES = 1 << 22
# Holding buckets back costs memory and overlap, so a batch stays a small share of the model.
_LEAST_BATCHES = 32


class Batcher(Generic[Member]):
    """Collects buckets into batches, each of which travels in one collective.

    Ranks that give it the same buckets in the same order get the same batches.
    """

    def __init__(self, model: ShardedModel) -> None:
        whole = sum(bucket.numel for bucket in model.buckets)
        self._enough = min(_ENOUGH_VALUES, whole // _LEAST_BATCHES)
        self._held: dict[Member, int] = {}

    def full(self, members: Iterable[Member]) -> Iterator[list[Member]]:
        """Add `members`, and yield each batch that fills. Hold the rest for a later call."""
        for member in members:
            self._held[member] = member.numel
            if sum(self._held.values()) >= self._enough or len(self._held) == MOST_PARTS:
                yield self.take_held()

    def all(self, members: Iterable[Member]) -> Iterator[list[Member]]:
        """Like `full`, but also yield the last batch, however small."""
        yield from self.full(members)
        if self._held:
            yield self.take_held()

    def take_held(self) -> list[Member]:
        held, self._held = list(self._held), {}
        return held
