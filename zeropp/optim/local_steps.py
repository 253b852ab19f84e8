"""Shard groups that step on their own, and trade quantized differences of their weights.

Note [Local steps]
Each shard group is a whole sharded job, with its own gradients, norm and optimizer state. All shard
groups share an *anchor*: a copy of the weights from which differences are taken. Every few steps,
each rank does this for each of its masters w, with its counterparts in the other shard groups:

    q = code(w - anchor);    m = the mean of all groups' q;    anchor += m;    w += m - q

What a code loses stays in w, so it is trained on and sent later, and needs no buffer. An exchange
never changes the mean of the shard groups' weights. Buckets take turns, so that each step carries
an equal share. A message *lands*, or is applied, a fixed number of steps after it was made, so that
runs repeat.
"""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeropp import log
from zeropp.comm import stopwatch
from zeropp.comm.collective import Action
from zeropp.comm.counterparts import Counterparts
from zeropp.comm.mesh import Mesh
from zeropp.config.schema import LocalSteps
from zeropp.errors import RankError
from zeropp.formats import message_bytes
from zeropp.ops import partition
from zeropp.state import file_store
from zeropp.state.bucket import Bucket
from zeropp.state.edits import checksum
from zeropp.state.store import Access, MemoryStore, Store

_EXACT_AT_ONCE = 1 << 23  # values that `mean` gathers at once, from all shard groups together
_FEW_GROUPS = 4


class _InFlight(NamedTuple):
    lands_at: int
    messages: Future[Tensor]  # a row from each shard group


class Exchanger:
    def __init__(
        self, buckets: list[Bucket], settings: LocalSteps, job: Mesh, step_mesh: Mesh
    ) -> None:
        """Collective over the whole `job`."""
        self._frozen = [bucket for bucket in buckets if not bucket.trainable]
        buckets = [bucket for bucket in buckets if bucket.trainable]
        self._settings, self._job = settings, job
        self.counterparts = Counterparts(job, step_mesh.shards)
        self._worker = ThreadPoolExecutor(1, "zeropp-exchange")
        self._turns = {bucket: index % settings.every for index, bucket in enumerate(buckets)}
        self._in_flight: dict[Bucket, _InFlight] = {}
        self._attempts = 0  # steps, skipped ones too: other shard groups do not know of a skip
        self.in_step = True  # whether no shard group has stepped since all had the same weights
        self.anchors: dict[Bucket, Store] = {}
        for bucket in buckets:
            assert bucket.plan.training is not None and bucket.plan.training.anchor is not None
            self.anchors[bucket] = file_store.zeros(bucket.plan.training.anchor)
        self.restart()
        if (groups := self.counterparts.size) > _FEW_GROUPS:
            bits = (groups - 1) * (settings.bits + 0.125) / settings.every
            log.warn(
                f"Local steps suit a few groups. Each of these {groups} sends to all the others, "
                f"{bits:.3g} bits a parameter a step in all, and more groups cost more loss. Set a "
                "larger zeropp.shard_size, or use LoCo with weight deltas."
            )

    def follow_step(self, stepped: Iterable[Bucket]) -> Iterator[Bucket]:
        """Exchange what is due. Yield each `stepped` bucket, then others that a message changed."""
        self._attempts, self.in_step, left = self._attempts + 1, False, dict(self._turns)
        for bucket in stepped:
            del left[bucket]
            self._exchange(bucket)
            yield bucket
        yield from filter(self._exchange, left)

    def _exchange(self, bucket: Bucket) -> bool:
        landed = self._land_if_due(bucket)
        if (self._attempts + self._turns[bucket]) % self._settings.every == 0:
            self._send(bucket)
            landed |= self._land_if_due(bucket)
        return landed

    def _send(self, bucket: Bucket) -> None:
        master, bits = bucket.master.read(), self._settings.bits
        message = master.new_empty(message_bytes(len(master), bits), dtype=torch.uint8)
        partition.encode(master, message, bits, base=self.anchors[bucket].read())
        on_host = message.to("cpu", non_blocking=True)
        copied, what = (
            file_store.queued_so_far(master.device),
            Action.TRADE(bucket.name, self._attempts),
        )

        def trade() -> Tensor:
            copied()
            return self.counterparts.all_gather(what, on_host)

        lands_at = self._attempts + self._settings.delay
        self._in_flight[bucket] = _InFlight(lands_at, self._worker.submit(trade))

    def _land_if_due(self, bucket: Bucket) -> bool:
        if bucket not in self._in_flight or self._in_flight[bucket].lands_at > self._attempts:
            return False
        messages = self._received(self._in_flight.pop(bucket).messages)
        with contextlib.ExitStack() as stack:
            master = stack.enter_context(bucket.master.open(Access.UPDATE))
            anchor = stack.enter_context(self.anchors[bucket].open(Access.UPDATE))
            step_copy = bucket.step_copy
            copy = stack.enter_context(step_copy.open(Access.WRITE)) if step_copy else None
            messages, own = (
                messages.to(master.device, non_blocking=True),
                self.counterparts.position,
            )
            partition.land(messages, own, self._settings.bits, master, anchor, copy)
        return True

    def _received(self, messages: Future[Tensor]) -> Tensor:
        try:
            # The trade had whole steps to itself, so only what is left of it is timed.
            with stopwatch.awaiting(stopwatch.Channel("local steps", True)):
                return messages.result()
        except RankError as error:
            self._job.world.queue.fail(error)
            raise

    # Between steps, on every rank of the job, with the runtime settled

    def differing_buckets(self) -> list[Bucket]:
        """Return the buckets whose weights may differ among the shard groups.

        That is every trainable bucket after a step, and any frozen one that a script has edited
        differently in some of them.
        """
        self._wait_for_all()
        trained = [] if self.in_step else list(self.anchors)
        if not self._frozen:
            return trained
        what = Action.COMPARE_FROZEN()
        own = torch.tensor([checksum(bucket.shard()) for bucket in self._frozen], device="cpu")
        rows = self.counterparts.all_gather(what, own)
        differing = set((rows != own).any(0).nonzero().flatten().tolist())
        differing = self._job.all_reduce_object(what, differing, set.union)
        return trained + [self._frozen[index] for index in sorted(differing)]

    def mean(self, bucket: Bucket) -> Store:
        """Return the exact mean of the shard groups' masters.

        Messages in flight need not land first, since an exchange never changes that mean.
        """
        self._wait_for_all()
        master = bucket.master if bucket.trainable else MemoryStore(bucket.shard())
        mean = self.anchors.get(bucket, master).empty_like()
        at_once = _EXACT_AT_ONCE // self.counterparts.size
        for start in range(0, mean.numel, at_once):
            stop = min(start + at_once, mean.numel)
            own = master.window(start, stop).read().cpu()
            rows = self.counterparts.all_gather(Action.AVERAGE_BUCKET(bucket.name), own)
            rows = rows if rows.is_floating_point() else rows[:1]  # packed bytes have no mean
            mean.window(start, stop).write(rows.sum(0, dtype=torch.float64) / len(rows))
        return mean

    def synchronize(self) -> list[Bucket]:
        """Give every shard group the mean weights. Return the buckets that this has set."""
        self.in_step = False  # the script may have edited the weights
        for bucket in (apart := self.differing_buckets()):
            mean = self.mean(bucket)
            with bucket.assigning() as master:
                master.copy_(mean.read())
            bucket.edited = False
            if bucket in self.anchors:
                self.anchors[bucket] = mean
        self._in_flight, self.in_step = {}, True
        return apart

    def restart(self) -> None:
        """Reset the anchors and the turns, after all shard groups were given the same weights."""
        self._wait_for_all()
        self._in_flight, self._attempts, self.in_step = {}, 0, True
        for bucket, anchor in self.anchors.items():
            anchor.write(bucket.master.read())

    def _wait_for_all(self) -> None:
        for each in self._in_flight.values():
            self._received(each.messages)

    def state_dict(self) -> dict[str, Any]:
        """Return the step count and the messages in flight. The anchors are saved separately."""
        places = {bucket: index for index, bucket in enumerate(self.anchors)}
        flying = self._in_flight.items()
        in_flight = {places[b]: (at, self._received(messages)) for b, (at, messages) in flying}
        return {"attempts": self._attempts, "in_step": self.in_step, "in_flight": in_flight}

    def check_state_dict(self, saved: dict[str, Any]) -> None:
        """Raise some exception, of any type, unless `state_dict` could have returned `saved`."""
        buckets, attempts = list(self.anchors), saved["attempts"]
        sound = type(attempts) is int and type(saved["in_step"]) is bool
        for index, (lands_at, rows) in saved["in_flight"].items():
            shape = (
                self.counterparts.size,
                message_bytes(buckets[index].shard_numel, self._settings.bits),
            )
            sound &= type(lands_at) is int and (rows.dtype, rows.shape) == (torch.uint8, shape)
        if not sound:
            raise ValueError("the exchanges of local steps are not as they were saved")

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        buckets = list(self.anchors)
        self._attempts, self.in_step = saved["attempts"], saved["in_step"]
        for index, (lands_at, rows) in saved["in_flight"].items():
            self._in_flight[buckets[index]] = _InFlight(lands_at, self._worker.submit(rows.clone))
