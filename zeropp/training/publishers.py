"""When a step's new weights reach the parameters. The policy chooses one way, once."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable

import torch
from torch import Tensor

from zeropp import log
from zeropp.comm.collective import Action
from zeropp.comm.job_queue import Ticket
from zeropp.optim.stepper import Survey
from zeropp.state import awaited
from zeropp.state.bucket import Bucket, Weights, publish
from zeropp.state.edits import any_changed, unless_empty
from zeropp.torch_private import outside_transforms
from zeropp.training.batcher import Batcher
from zeropp.training.model import ShardedModel
from zeropp.training.unit import Unit


class Publisher(ABC):
    def __init__(self, model: ShardedModel) -> None:
        self._model = model

    @abstractmethod
    def follow_step(self, stepped: Iterable[Bucket], survey: Survey) -> None:
        """Publish each bucket as the updater finishes it, or mark it to be published later."""

    def reclaim(self, buckets: list[Bucket]) -> None:  # noqa: B027 (stage 3 does so as it releases)
        """Take into the working weights whatever was assigned to a parameter's `.data`."""

    def suspect_edits(self) -> Tensor | None:
        """Return a flag on the device, with no host sync: were working weights there edited?"""
        watched = (bucket.watched for bucket in self._model.buckets if not bucket.working.offloaded)
        return any_changed(list(filter(None, watched)))

    def absorb_edits(self, buckets: list[Bucket]) -> None:
        """With the queue idle: carry edits of the working weights back to the masters."""
        found = {b: changed for b in buckets if (changed := b.find_edits()) is not None}
        for bucket, changed in zip(found, unless_empty(list(found.values())), strict=True):
            if changed is not None:
                bucket.absorb_edits(changed)

    @property
    def overdue(self) -> bool:
        """Whether an error has left parameters with old weights that nothing will refresh."""
        return False

    def catch_up(self, unit: Unit | None) -> None:  # noqa: B027
        """Below stage 3: wait until the parameters of `unit`, or all, have the step's weights."""

    def publish_rest(self) -> None:
        self.catch_up(None)
        for bucket in self._model.buckets:
            if bucket.state is Weights.UNPUBLISHED:
                publish([bucket])

    @staticmethod
    def _begin(bucket: Bucket) -> Bucket:
        bucket.generation += 1
        bucket.state, bucket.edited = Weights.UNPUBLISHED, False
        return bucket


class ResidentPublisher(Publisher):
    """Stages 0 to 2: the parameters are the working weights, which a script may read at any time.

    So the step publishes them all before it returns.
    """

    def follow_step(self, stepped: Iterable[Bucket], survey: Survey) -> None:
        batcher: Batcher[Bucket] = Batcher(self._model)
        for batch in batcher.all(map(self._begin, stepped)):
            # An edit may have left the ranks' replicas unequal, which no delta would repair.
            publish(batch, exact=survey.edited)
        self._model.mesh.drain()
        # Autograd must refuse a graph from before the step, as it does after a plain optimizer's.
        torch.autograd.graph.increment_version([slot.param for slot in survey.active])

    def reclaim(self, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            bucket.reclaim()

    @property
    def overdue(self) -> bool:
        return any(bucket.state is Weights.UNPUBLISHED for bucket in self._model.buckets)


class _Batch:
    """Buckets in an overlapped step. A use of their parameters waits: Note [Awaited parameters]."""

    def __init__(self, buckets: list[Bucket], exact: set[Bucket], pending: deque["_Batch"]) -> None:
        """Join `pending`. All ranks publish in its order, whichever parameter each reads first."""
        self.buckets, self._exact, self._pending = buckets, exact, pending
        self._params = [slot.param for bucket in buckets for slot in bucket.slots]
        self._ticket: Ticket | None = None
        pending.append(self)
        awaited.hold(self._params, self.wait)

    def send(self) -> None:
        if due := [bucket for bucket in self.buckets if bucket.state is Weights.UNPUBLISHED]:
            self._ticket = publish(due, self._exact)

    @outside_transforms
    def wait(self) -> None:
        while self in self._pending:
            self._pending[0]._finish()
            self._pending.popleft()

    def _finish(self) -> None:
        mesh = self.buckets[0].publishing
        if self._ticket is None:
            self.send()
        ticket, self._ticket = self._ticket, None  # if its job has failed, the next use sends again
        if ticket is not None:
            mesh.wait(ticket)
        awaited.let_go(self._params)


class LatePublisher(ResidentPublisher):
    """Stages 0 to 2 with an overlapped step: the first use of a parameter waits for its update."""

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self._pending: deque[_Batch] = deque()

    def follow_step(self, stepped: Iterable[Bucket], survey: Survey) -> None:
        mesh, batcher = self._model.step_mesh, Batcher[Bucket](self._model)
        # No hook sees a use of a parameter's view, so if one exists, the step must finish here.
        aliased = any(bucket.has_aliases for bucket in self._model.buckets if bucket.trainable)
        aliased = mesh.any(Action.OVERLAP(), aliased)
        torch.autograd.graph.increment_version([slot.param for slot in survey.active])
        for buckets in batcher.all(map(self._begin, stepped)):
            batch = _Batch(buckets, survey.edited, self._pending)
            # Publishing blocks the job queue until the step is done. That holds up no compute if
            # the queue has its own thread, so then it is queued at once.
            if buckets[0].publishes_to_peers and mesh.world.queue.has_own_thread:
                batch.send()
        if aliased:
            log.warn_once(
                "The script holds a view of a parameter, such as its .data or a state_dict, so the "
                "step cannot overlap the next forward. Keep the parameter itself, or a clone."
            )
            self.catch_up(None)

    def reclaim(self, buckets: list[Bucket]) -> None:
        # An edit would have waited for its batch, so the pending buckets have none.
        waiting = {bucket for batch in self._pending for bucket in batch.buckets}
        super().reclaim([bucket for bucket in buckets if bucket not in waiting])

    def catch_up(self, unit: Unit | None) -> None:
        for batch in list(self._pending):
            if unit is None or not set(unit.buckets).isdisjoint(batch.buckets):
                batch.wait()

    @property
    def overdue(self) -> bool:
        return not self._pending and super().overdue


class GatheredPublisher(Publisher):
    """Stage 3: nothing reads a weight without gathering it, so traffic can wait for that.

    A replica is then refreshed by its unit's next fetch, beside the forward of the units before.
    So is any bucket after an overlapped step, which may not have reached it yet.
    """

    def follow_step(self, stepped: Iterable[Bucket], survey: Survey) -> None:
        for bucket in stepped:
            self._begin(bucket)
            if bucket.publishes_to_peers or self._model.policy.overlaps_step:
                continue
            if bucket.steps_in_place:
                bucket.publish_in_place()
            else:
                publish([bucket])


def make_publisher(model: ShardedModel) -> Publisher:
    if not model.policy.resident:
        return GatheredPublisher(model)
    return LatePublisher(model) if model.policy.overlaps_step else ResidentPublisher(model)
