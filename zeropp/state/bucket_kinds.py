"""Buckets whose working weights are quantized or on NVMe, and the choice of a bucket's class."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from zeropp.comm.mesh import Mesh
from zeropp.comm.transfer import Transfer
from zeropp.comm.weight_codecs import EXACT_WEIGHTS
from zeropp.formats import QUANT_GROUP
from zeropp.ops import partition
from zeropp.plan.bucket import BucketPlan
from zeropp.plan.layout import Slot
from zeropp.plan.policy import EXACT
from zeropp.state.bucket import Bucket, Gathered
from zeropp.state.edits import Watch
from zeropp.state.file_store import FileStore
from zeropp.state.store import Access, Store


class QuantizedBucket(Bucket):
    """Frozen weights at stage 3, stored and sent as one quantized message for each shard."""

    @property
    def _bits(self) -> int:
        assert self.plan.stored.bits is not None
        return self.plan.stored.bits

    def _write_working(self, values: Tensor) -> None:
        self.working.write(self._encode(values))

    def _encode(self, values: Tensor) -> Tensor:
        shards = values.view(self.publishing.shards, -1)
        messages = values.new_empty(self.working.numel, dtype=torch.uint8)
        for shard, message in zip(shards, messages.view(len(shards), -1), strict=True):
            partition.encode(shard, message, self._bits)
        return messages

    def _decode(self, messages: Tensor) -> Tensor:
        """Dequantize `messages`, which has one row for each shard, into one flat tensor."""
        values = messages.new_empty(len(messages) * self.shard_numel, dtype=self.dtype)
        partition.decode(messages, values, self._bits)
        return values

    def shard(self, part: range | None = None) -> Tensor:
        values = self._decode(self._working_shard.read()[None])
        return values if part is None else values[part.start : part.stop]

    def gather_now(self) -> Transfer[Gathered]:
        take = self._mesh.world.pool.take
        messages = take(self.working.numel * self._fetching.shards, torch.uint8)
        yield from EXACT_WEIGHTS.all_gather(self._fetching, self.working.read(), messages)
        whole = take(self.plan.used_numel, self.dtype)
        partition.decode(messages.view(len(whole) // self.shard_numel, -1), whole, self._bits)
        return Gathered(whole, [Watch(self._fetching.own_part(whole))])

    def write_back_now(self, gathered: Gathered) -> None:
        # Quantizing dequantized values again may change the codes. So the stored codes are replaced
        # only if this rank's part was edited.
        own, watches = self.gathering.own_part(gathered.whole), gathered.as_received
        before, watches[0] = watches[0], Watch(own)  # it may be written back once more
        edited = watches[0].differs_from(before)
        with self.working.open_on_device(Access.UPDATE, self._mesh.world.pool) as working:
            torch.where(edited, self._encode(own), working, out=working)

    def publish_now(self, exact: bool) -> Transfer[None]:
        return self._complete_working()

    @contextlib.contextmanager
    def _open_shard(self) -> Iterator[Tensor]:
        shard = self.shard()
        yield shard
        with self._working_shard.open(Access.WRITE) as message:
            partition.encode(shard, message, self._bits)

    def _write_groups(self, start: int, values: Tensor, changed: Tensor) -> None:
        # Quantizing dequantized values again may change the codes. So only the codes and scales of
        # the edited quantization groups are replaced.
        with self.working.open(Access.UPDATE) as working:
            old = working.view(self.publishing.shards, -1)
            decoded = self._decode(old)
            decoded[start : start + len(values)].copy_(values)
            new = self._encode(decoded).view_as(old)
            flags = torch.zeros(len(decoded) // QUANT_GROUP, dtype=torch.bool, device=old.device)
            flags[start // QUANT_GROUP :][: len(changed)].copy_(changed)
            flags = flags.view(len(old), -1)
            # A message has the codes of all its quantization groups, then a 2-byte scale for each.
            widths = QUANT_GROUP // 8 * self._bits, 2
            mask = torch.cat([flags.repeat_interleave(width, dim=1) for width in widths], dim=1)
            used = old[:, : mask.shape[1]]
            used.copy_(torch.where(mask, new[:, : mask.shape[1]], used))

    def _local_weights(self) -> dict[str, Store]:
        return {"codes": self._working_shard}


class DiskBucket(Bucket):
    """Unquantized working weights on NVMe.

    A plain bucket writes its part back after each use, and hashes its shard in each step. Here
    either would cost a pass over the disk, so the gathered buffer is hashed instead, and the disk
    is touched only after an edit.
    """

    working: FileStore

    def __init__(
        self, name: str, plan: BucketPlan, slots: list[Slot], initial: Tensor, mesh: Mesh
    ) -> None:
        self._write_backs: list[Future[Any]] = []  # conditional writes, in `_has_edits` once done
        self._has_edits = False
        super().__init__(name, plan, slots, initial, mesh)

    def publish_now(self, exact: bool) -> Transfer[None]:
        if self.publishes_to_peers or (self.step_copy or self.master) is not self._working_shard:
            yield from super().publish_now(exact)

    def gather_now(self) -> Transfer[Gathered]:
        whole = self._mesh.world.pool.take(self.plan.used_numel, self.dtype)
        self.working.read_into(self._fetching.own_part(whole))
        yield from self._fetching.all_gather(whole)
        return Gathered(whole, [Watch(self._fetching.own_part(whole))])

    def write_back_now(self, gathered: Gathered) -> None:
        own, watches = self.gathering.own_part(gathered.whole), gathered.as_received
        before, watches[0] = watches[0], Watch(own)  # the buffer may be written back again
        self._collect_write_backs(wait=False)
        if written := self.working.write_if(watches[0].differs_from(before), own):
            self._write_backs.append(written)

    def _write_groups(self, start: int, values: Tensor, changed: Tensor) -> None:
        self._has_edits = True
        super()._write_groups(start, values, changed)

    def find_edits(self, part: range | None = None) -> Tensor | None:
        """Flag all quantization groups if any was edited, since no hashes are kept to tell which.

        That loses nothing: `absorb_edits` keeps each master value that still rounds to the working
        value.
        """
        self._collect_write_backs(wait=True)
        if not (self._has_edits and self.has_own_master):
            return None
        numel = self.master.numel if part is None else len(part)
        return torch.ones(numel // QUANT_GROUP, dtype=torch.bool, device="cpu")

    def _collect_write_backs(self, wait: bool) -> None:
        while self._write_backs and (wait or self._write_backs[0].done()):
            self._has_edits |= self._write_backs.pop(0).result() is not None

    def _restart_watch(self, working: Tensor | None = None) -> None:
        self._write_backs, self._has_edits = [], False


def make_bucket(
    name: str, plan: BucketPlan, slots: list[Slot], initial: Tensor, mesh: Mesh
) -> Bucket:
    kind: type[Bucket] = Bucket if plan.stored == EXACT else QuantizedBucket
    if plan.working.place.disk and {plan.stored, plan.publishing, plan.policy.gathering} == {EXACT}:
        kind = DiskBucket
    return kind(name, plan, slots, initial, mesh)
