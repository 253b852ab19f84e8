"""A unit: the buckets of one group of parameters, gathered and released together."""

import enum

import torch
from torch import Tensor

from zeropp.comm.lane import Ticket
from zeropp.comm.mesh import Mesh
from zeropp.state.bucket import Bucket, Weights, publish_now
from zeropp.state.edits import VersionWatch, Watch, find_edits, reclaim


class UnitState(enum.Enum):
    RELEASED = enum.auto()  # the parameters are empty
    FETCHING = enum.auto()  # a gather is queued on the lane
    FETCHED = enum.auto()  # the whole weights are at hand, but the parameters are still empty
    BOUND = enum.auto()  # the parameters are views of the whole weights
    PINNED = enum.auto()  # `GatheredParameters` has bound them, and only it may release them


class _SelfEdits(enum.Enum):
    """Whether a unit's modules write to their own weights in forward, as a codebook does."""

    UNKNOWN = enum.auto()
    SEEN = enum.auto()
    NOT_SEEN = enum.auto()


class Unit:
    """Only stage 3 moves a unit between states. Below it, a unit just groups buckets."""

    def __init__(
        self, name: str, buckets: list[Bucket], ancestors: list["Unit"], is_outer: bool, mesh: Mesh
    ) -> None:
        self.name, self.buckets, self.ancestors, self._mesh = name, buckets, ancestors, mesh
        self.is_outer = is_outer  # whether other units run in the middle of this one
        self.numel = sum(bucket.numel for bucket in buckets)
        self.trainable = any(bucket.trainable for bucket in buckets)
        self.state = UnitState.RELEASED
        self._ticket: Ticket | None = None  # while FETCHING
        self._wholes: list[Tensor] = []  # while FETCHED or BOUND
        self._watches: list[Watch | VersionWatch] = []  # while BOUND
        self._self_edits = _SelfEdits.UNKNOWN

    def fetch(self, occasion: str) -> None:
        """Start gathering, unless that has been done. Weights that a step changed come along."""
        if self.state is not UnitState.RELEASED or not self.buckets:
            return
        stepped = [bucket for bucket in self.buckets if bucket.state is Weights.UNPUBLISHED]
        for bucket in stepped:
            bucket.state = Weights.CURRENT

        def job() -> list[Tensor]:
            with torch.profiler.record_function("zeropp::gather"):
                publish_now(stepped)
                return [bucket.gather_now() for bucket in self.buckets]

        # Gathering from a node's replica involves no other node, but publishing into it does.
        mesh = self._mesh if stepped else self.buckets[0].gathering
        self._ticket = mesh.submit(f"gather the weights of {self.name}{occasion}", job)
        self.state = UnitState.FETCHING

    def bind(self) -> None:
        """Wait for the fetched weights, and make the parameters views of them."""
        while self.state is UnitState.FETCHING:
            self._finish_fetch()
        if self.state is UnitState.FETCHED:
            for bucket, whole in zip(self.buckets, self._wholes, strict=True):
                bucket.bind(whole)
            self.state = UnitState.BOUND
            self._watches = list(map(self._watch, self.buckets, self._wholes))

    def _finish_fetch(self) -> None:
        assert self._ticket is not None
        ticket, self._ticket, self.state = self._ticket, None, UnitState.RELEASED
        wholes = self._mesh.wait(ticket)
        if wholes is None:  # a prefetch that failed, with an error that the user has caught
            self.fetch(" again")
        else:
            self._wholes, self.state = wholes, UnitState.FETCHED

    def _watch(self, bucket: Bucket, whole: Tensor) -> Watch | VersionWatch:
        # A full watch costs two passes over the weights. So a unit gets one on its first run,
        # and afterwards only if it has been caught editing itself.
        if self._self_edits is _SelfEdits.NOT_SEEN:
            return VersionWatch(whole, bucket.slots)
        return Watch(whole)

    def unbind(self) -> None:
        """Empty the parameters but keep the whole weights, as if they had been prefetched."""
        if self.state is not UnitState.BOUND:
            return
        watches, self._watches, self.state = self._watches, [], UnitState.FETCHED
        torch.clear_autocast_cache()  # which would keep a cast of every weight until forward ends
        try:
            if any(watch.may_have_changed for watch in watches):
                self._absorb_edits(watches)
        finally:
            for bucket in self.buckets:
                bucket.release()

    def release(self) -> None:
        if self.state is UnitState.PINNED:
            return
        try:
            self.unbind()
        finally:
            self._ticket, self._wholes, self.state = None, [], UnitState.RELEASED

    def _absorb_edits(self, watches: list[Watch | VersionWatch]) -> None:
        for bucket, whole in zip(self.buckets, self._wholes, strict=True):
            reclaim(bucket.slots, whole)
        if self._self_edits is _SelfEdits.UNKNOWN:
            self._self_edits = _SelfEdits.NOT_SEEN
        for bucket, watch, changed in zip(self.buckets, watches, find_edits(watches), strict=True):
            if changed is not None:
                bucket.absorb(watch.values, changed)
                self._self_edits = _SelfEdits.SEEN
