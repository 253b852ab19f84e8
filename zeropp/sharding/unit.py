"""A unit: the buckets of one group of parameters, gathered and released together."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from zeropp.comm.lane import Ticket
from zeropp.comm.world import World
from zeropp.ops.quant import GROUP
from zeropp.sharding.bucket import Bucket, fingerprint, publish_all


@dataclass(eq=False)
class Unit:
    name: str
    buckets: list[Bucket]
    world: World
    ancestors: list["Unit"] = field(default_factory=list)
    bound: bool = False
    pins: int = 0  # open GatheredParameters, which bind and release the unit themselves
    _ticket: Ticket | None = None
    # Some modules edit their own weights in forward. Looking costs a pass over the weights, so
    # a unit is watched on its first run, and afterwards only if it has been caught once.
    _edits_itself: bool | None = None
    _prints: list[Tensor] | None = None
    _versions: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.numel = sum(bucket.numel for bucket in self.buckets)
        self.trainable = any(bucket.trainable for bucket in self.buckets)

    def request(self, occasion: str) -> None:
        """Start gathering, unless that has been done."""
        if self.bound or self.pins or self._ticket or not self.buckets:
            return
        stale = [bucket for bucket in self.buckets if bucket.stale]
        for bucket in stale:
            bucket.stale = False
        among = None if stale else self.buckets[0].gathered_among

        def job() -> list[Tensor]:
            with torch.profiler.record_function("zeropp::gather"):
                self.world.control.agree(
                    f"gather the weights of {self.name}{occasion}", among=among
                )
                publish_all(stale)
                return [bucket.gather() for bucket in self.buckets]

        self._ticket = self.world.lane.submit(job)

    def bind(self) -> None:
        """Wait for the requested weights, and make the parameters views of them."""
        if self._ticket is None:
            return
        ticket, self._ticket = self._ticket, None
        flats = self.world.lane.wait(ticket)
        if flats is None:  # a prefetch that failed, with an error that the user has caught
            self.request(" again")
            self.bind()
            return
        for bucket, flat in zip(self.buckets, flats, strict=True):
            bucket.bind(flat)
        self.bound = True
        self._versions = self._read_versions()
        self._prints = None if self._edits_itself is False else [fingerprint(f) for f in flats]

    def release(self) -> None:
        self._ticket = None
        if not self.bound:
            return
        self.bound = False
        torch.clear_autocast_cache()  # which would keep a cast of every weight until forward ends
        try:
            if self._prints is not None or self._read_versions() != self._versions:
                self._edits_itself = self._absorb_edits() or bool(self._edits_itself)
        finally:
            for bucket in self.buckets:
                bucket.release()

    def suspend(self) -> None:
        """Release the parameters but keep their values, as if they had just been prefetched."""
        if self.bound:
            flats = [bucket.flat for bucket in self.buckets]
            self.release()
            self._ticket = lambda: flats

    def _read_versions(self) -> list[int]:
        return [slot.param._version for bucket in self.buckets for slot in bucket.slots]

    def _absorb_edits(self) -> bool:
        edited, versions = False, iter(self._versions)
        for index, bucket in enumerate(self.buckets):
            assert bucket.flat is not None
            bucket.reclaim()
            if self._prints:
                changed = fingerprint(bucket.flat) != self._prints[index]
            else:
                changed = bucket.flat.new_zeros(bucket.numel // GROUP, dtype=torch.bool)
                for slot in bucket.slots:
                    groups = slice(slot.offset // GROUP, -(-(slot.offset + slot.numel) // GROUP))
                    changed[groups] = slot.param._version != next(versions)
            if changed.any():
                bucket.absorb(bucket.flat, changed)
                edited = True
        return edited
