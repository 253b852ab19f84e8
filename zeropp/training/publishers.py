"""When a step's new weights reach the parameters. The stage chooses one of two ways, once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch

from zeropp.optim.stepper import Survey
from zeropp.state.bucket import Bucket, Weights
from zeropp.state.edits import reclaim, unless_empty
from zeropp.training.model import ShardedModel


class Publisher(ABC):
    def __init__(self, model: ShardedModel) -> None:
        self._model = model

    @abstractmethod
    def follow_step(self, stepped: Iterable[Bucket], survey: Survey) -> None:
        """See to each bucket as the updater finishes it."""

    def absorb_edits(self, buckets: list[Bucket]) -> None:
        """With the lane idle: carry edits of the working weights back to the masters."""
        found = {b: changed for b in buckets if (changed := b.find_edits()) is not None}
        for bucket, changed in zip(found, unless_empty(list(found.values())), strict=True):
            if changed is not None:
                bucket.absorb_edits(changed)

    @property
    @abstractmethod
    def overdue(self) -> bool:
        """Whether an error has left parameters with old weights that nothing will refresh."""

    def publish_rest(self) -> None:
        for bucket in self._model.buckets:
            if bucket.state is Weights.UNPUBLISHED:
                bucket.publish()

    @staticmethod
    def _begin(bucket: Bucket) -> None:
        bucket.generation += 1
        bucket.state, bucket.edited = Weights.UNPUBLISHED, False


class ResidentPublisher(Publisher):
    """Stages 0 to 2: the parameters are the working weights, which a script may read at any time.

    So the step publishes them all before it returns.
    """

    def follow_step(self, stepped: Iterable[Bucket], survey: Survey) -> None:
        for bucket in stepped:
            self._begin(bucket)
            # An edit may have left the ranks' replicas unequal, which no delta would repair.
            bucket.publish(exact=bucket in survey.edited)
        self._model.mesh.drain()
        # Autograd must refuse a graph from before the step, as it does after a plain optimizer's.
        torch.autograd.graph.increment_version([slot.param for slot in survey.active])

    def absorb_edits(self, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            reclaim(bucket.slots, bucket.working.resident())
        super().absorb_edits(buckets)

    @property
    def overdue(self) -> bool:
        return any(bucket.state is Weights.UNPUBLISHED for bucket in self._model.buckets)


class GatheredPublisher(Publisher):
    """Stage 3: nothing reads a weight without gathering it, so traffic can wait for that.

    A replica is then refreshed by its unit's next fetch, beside the forward of the units before.
    """

    def follow_step(self, stepped: Iterable[Bucket], survey: Survey) -> None:
        for bucket in stepped:
            self._begin(bucket)
            if not bucket.publishes_to_peers:
                bucket.publish()

    @property
    def overdue(self) -> bool:
        return False


def make_publisher(model: ShardedModel) -> Publisher:
    return ResidentPublisher(model) if model.policy.resident else GatheredPublisher(model)
