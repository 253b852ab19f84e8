"""A flat buffer of weights of one dtype, and this rank's lasting copies of it.

Note [Three copies]
The `master` is this rank's shard in fp32, which the optimizer updates. `kept` holds working
weights between uses: all of them below stage 3, a node's share with hpZ or deltas, else the
shard. `flat` is the whole buffer while the parameters are views of it. Publishing carries
masters into `kept`, and gathering carries `kept` into `flat`. Copies that would be equal share
memory. Weights change only by a step, by `assign` or by an edit that `absorb` takes in.
"""

import dataclasses

import torch
from torch import Tensor

from zeropp import log
from zeropp.comm.gatherer import gather
from zeropp.comm.network import Network
from zeropp.comm.topology import fan_out, own_part, own_range
from zeropp.ops import partition
from zeropp.ops.quant import GROUP, message_bytes
from zeropp.sharding import parameter
from zeropp.sharding.layout import Slot, cut_pieces
from zeropp.sharding.policy import Policy


def fingerprint(values: Tensor) -> Tensor:
    """A hash of each group. Edits through `.data` bump no version counter, but they show here."""
    prints = torch.empty(values.numel() // GROUP, dtype=torch.int32, device=values.device)
    partition.fingerprint(values, prints)
    return prints


class Bucket:
    def __init__(
        self,
        name: str,
        slots: list[Slot],
        initial: Tensor,
        dtype: torch.dtype,
        trainable: bool,
        network: Network,
        policy: Policy,
    ) -> None:
        self.name, self.slots, self.dtype, self.trainable = name, slots, dtype, trainable
        self.numel = initial.numel()
        self._network, self._policy, self._world = network, policy, network.world
        self.owned_hops = network.hops[: policy.owned_depth]
        self._gather_hops = network.hops[: policy.kept_depth]
        self._publish_hops = self.owned_hops[policy.kept_depth :]
        self.pieces = cut_pieces(slots, own_range(self.numel, self.owned_hops))
        self.gathered_among = fan_out(self._gather_hops)
        self.lossy = trainable and policy.publish_bits is not None
        self.stale = False  # whether `kept` lags behind the masters
        self.edited = False  # whether this rank found edits since the last step
        self.updates = 0
        self.flat: Tensor | None = None
        self._empty = torch.empty(0, dtype=dtype, device=self._world.device)
        self.kept = self._keep(own_part(initial, self._gather_hops))

        self.master: Tensor | None = None
        self.step_copy: Tensor | None = None  # where a step writes the working weights
        self._prints: Tensor | None = None
        if trainable:
            self._make_master(own_part(initial, self.owned_hops))

    def _keep(self, values: Tensor) -> Tensor:
        return self._policy.weights_place.zeros(values.numel(), self.dtype).copy_(values)

    def _make_master(self, values: Tensor) -> None:
        place, own = self._policy.optimizer_place, self._kept_shard()
        beside_weights = place.remote == self._policy.weights_place.remote
        if beside_weights and not self.lossy and self.dtype == torch.float32:
            self.master = own
            return
        if not self.lossy and beside_weights:
            self.step_copy = own
        elif not self.lossy and place.remote and self.dtype != torch.float32:
            self.step_copy = place.zeros(own.numel(), self.dtype).copy_(values)
        if self.step_copy is not None:  # only what travels is worth pinning
            place = dataclasses.replace(place, pinned=False)
        self.master = place.zeros(own.numel(), torch.float32).copy_(values)
        if not self._policy.releases:
            self._prints = fingerprint(own)

    def _kept_shard(self) -> Tensor:
        return own_part(self.kept, self._publish_hops)

    @property
    def has_own_master(self) -> bool:
        return self.master is not None and self.master.data_ptr() != self._kept_shard().data_ptr()

    def shard(self) -> Tensor:
        """This rank's most precise values."""
        return self._kept_shard() if self.master is None else self.master

    # The parameters

    def bind(self, flat: Tensor) -> None:
        self.flat = flat
        for slot in self.slots:
            parameter.bind(slot.param, slot.view(flat))

    def release(self) -> None:
        self.flat = None
        for slot in self.slots:
            parameter.release(slot.param, self._empty)

    def reclaim(self) -> None:
        """Take in the parameters whose `.data` was replaced."""
        assert self.flat is not None
        base, itemsize = self.flat.data_ptr(), self.dtype.itemsize
        for slot in self.slots:
            if slot.numel and slot.param.data_ptr() != base + slot.offset * itemsize:
                view = slot.view(self.flat)
                parameter.check_replacement(slot.name, view, slot.param)
                log.warn_once(
                    "A parameter's .data was replaced. The new values are copied over the old "
                    "ones, so a backup to restore later must be a clone, not `param.data` itself."
                )
                slot.param.data = view.copy_(slot.param.data)

    # Lane jobs

    def gather(self) -> Tensor:
        """The whole working weights."""
        if not self._gather_hops and not self._policy.weights_place.remote:
            return self.kept
        flat = self._world.pool.take(self.numel, self.dtype)
        gather(self._network, self.kept, flat, self._gather_hops, self._policy.gather_bits)
        return flat

    def publish(self, exact: bool = False) -> None:
        """Bring `kept` up to date with every rank's shard."""
        bits = self._policy.publish_bits if self.lossy and not exact else None
        delta = bits is not None and self._policy.publish_deltas
        source = self.shard() if self.step_copy is None else self.step_copy
        if self._publish_hops and self._policy.weights_place.remote:
            staged = self._world.pool.take(self.kept.numel(), self.dtype)
            if delta:
                staged.copy_(self.kept, non_blocking=True)
            gather(self._network, source, staged, self._publish_hops, bits, delta=delta)
            self.kept.copy_(staged, non_blocking=True)
        else:
            gather(self._network, source, self.kept, self._publish_hops, bits, delta=delta)
        self.expect_no_edits()

    @property
    def publishes_to_peers(self) -> bool:
        return bool(self._publish_hops)

    # Reading and changing weights, with the lane drained

    def read(self) -> Tensor:
        """The whole buffer, rounded from the masters whatever the codecs. Collective."""
        return self.collect(self.shard(), self.dtype)

    def collect(self, shard: Tensor, dtype: torch.dtype) -> Tensor:
        """Join every rank's `shard` of anything laid out like the weights. Collective."""

        def job() -> Tensor:
            self._world.control.agree(f"read the parameters of {self.name}")
            whole = torch.empty(self.numel, dtype=dtype, device=self._world.device)
            gather(self._network, shard, whole, self.owned_hops)
            return whole

        whole: Tensor = self._world.lane.run(job)
        return whole

    def assign(self, shard: Tensor) -> None:
        """Set this rank's values and refresh every working copy. Collective."""

        def job() -> None:
            self._world.control.agree(f"set the parameters of {self.name}")
            self.publish(exact=True)

        self._store(shard)
        self.stale = False
        self.updates += 1
        self._world.lane.submit(job)
        self._world.lane.drain(host=True)

    def _store(self, shard: Tensor) -> None:
        self.shard().copy_(shard)
        if self.step_copy is not None:
            self.step_copy.copy_(shard)

    def absorb(self, flat: Tensor, changed: Tensor) -> None:
        """Take the groups marked in `changed` from `flat`, which every rank edited alike."""
        self._absorb_shard(own_part(flat, self.owned_hops), own_part(changed, self.owned_hops))
        rows = own_part(changed, self._gather_hops)
        values = own_part(flat, self._gather_hops).view(-1, GROUP)[rows]
        self.kept.view(-1, GROUP)[rows.to(self.kept.device)] = values.to(self.kept.device)

    def _absorb_shard(self, values: Tensor, changed: Tensor) -> None:
        # Masters keep their extra precision wherever they still round to the working value.
        old = self.shard().view(-1, GROUP)
        new = values.to(old.device).view(-1, GROUP)
        edited = changed.to(old.device)[:, None] & (old.to(self.dtype) != new)
        self._store(torch.where(edited, new, old).view(-1))

    def find_edits(self) -> Tensor | None:
        """Below stage 3: which groups of the shard were edited in place, if masters are apart."""
        self.reclaim()
        return None if self._prints is None else fingerprint(self._kept_shard()) != self._prints

    def absorb_own_edits(self, changed: Tensor) -> None:
        self._absorb_shard(self._kept_shard(), changed)
        self.edited = True
        self.expect_no_edits()

    def expect_no_edits(self) -> None:
        if self._prints is not None:
            partition.fingerprint(self._kept_shard(), self._prints)

    def local_state(self) -> dict[str, Tensor]:
        """This rank's share of what the shards alone cannot rebuild."""
        return {"replica": self._kept_shard()} if self.lossy else {}

    def spread_kept(self) -> None:
        """The lane job that completes `kept` from each rank's part of it."""
        staged = self.kept.to(self._world.device)
        self._network.spread(staged, self._publish_hops)
        self.kept.copy_(staged)
        self.expect_no_edits()


def publish_all(buckets: list[Bucket], exact: bool = False) -> None:
    """The lane job. Buckets that an error keeps from being published are due again."""
    for index, bucket in enumerate(buckets):
        try:
            bucket.publish(exact)
        except BaseException:
            for unpublished in buckets[index:]:
                unpublished.stale = True
            raise


class QuantizedBucket(Bucket):
    """Frozen weights at stage 3, kept as one 8-bit message for each shard."""

    _BITS = 8

    def _keep(self, values: Tensor) -> Tensor:
        shards = values.view(fan_out(self._publish_hops), -1)
        row = message_bytes(shards.shape[1], self._BITS)
        messages = torch.empty(len(shards), row, dtype=torch.uint8, device=values.device)
        for shard, message in zip(shards, messages, strict=True):
            partition.encode(shard, message, self._BITS)
        return self._policy.weights_place.zeros(messages.numel(), torch.uint8).copy_(
            messages.view(-1)
        )

    def shard(self) -> Tensor:
        numel = self.numel // fan_out(self.owned_hops)
        values = torch.empty(numel, dtype=self.dtype, device=self.kept.device)
        partition.decode(self._kept_shard()[None], values, self._BITS)
        return values

    def gather(self) -> Tensor:
        take = self._world.pool.take
        messages = take(self.kept.numel() * fan_out(self._gather_hops), torch.uint8)
        gather(self._network, self.kept, messages, self._gather_hops)
        flat = take(self.numel, self.dtype)
        partition.decode(messages.view(fan_out(self.owned_hops), -1), flat, self._BITS)
        return flat

    def publish(self, exact: bool = False) -> None:
        self.spread_kept()

    def _store(self, shard: Tensor) -> None:
        partition.encode(shard.to(self.kept.device), self._kept_shard(), self._BITS)

    def absorb(self, flat: Tensor, changed: Tensor) -> None:
        self.kept.copy_(self._keep(own_part(flat, self._gather_hops)))

    def local_state(self) -> dict[str, Tensor]:
        return {"codes": self._kept_shard()}
