"""A unit: the buckets of parameters that are gathered and released together, as in FSDP."""

import enum

import torch

from zeropp.comm.collective import Action, Collective
from zeropp.comm.job_queue import Ticket
from zeropp.comm.mesh import Mesh
from zeropp.comm.transfer import together
from zeropp.errors import UsageError
from zeropp.state.bucket import Bucket, Gathered, Weights, publish_now
from zeropp.state.edits import Watch, any_changed, reclaimed
from zeropp.state.pulls import pull_weights
from zeropp.torch_private import span, without_autograd


class UnitState(enum.Enum):
    RELEASED = enum.auto()  # the parameters are empty
    FETCHING = enum.auto()  # a job is queued, whose result is the whole weights
    FETCHED = enum.auto()  # the whole weights are at hand, but the parameters are still empty
    BOUND = enum.auto()  # the parameters are views of the whole weights
    PINNED = enum.auto()  # every parameter is pinned: see Note [Pinned parameters]


class Unit:
    """Only stage 3 moves a unit between states. Below it, a unit just groups buckets."""

    def __init__(
        self,
        number: int,
        name: str,
        buckets: list[Bucket],
        ancestors: list["Unit"],
        is_outer: bool,
        mesh: Mesh,
    ) -> None:
        self.number = number  # its index among the model's units, by which ranks name it
        self.bit = 1 << number  # a move holds each set of units as the sum of their bits
        self.name, self.buckets, self.ancestors, self._mesh = name, buckets, ancestors, mesh
        self.is_outer = is_outer  # whether other units run in the middle of this one
        self.numel = sum(bucket.plan.used_numel for bucket in buckets)
        self.trainable = any(bucket.trainable for bucket in buckets)
        # Whether gathering copies the working weights, so that edits must be written back.
        self._is_copy = not all(b.gathers_in_place or b.is_split for b in buckets)
        self._offloaded = any(bucket.working.offloaded for bucket in buckets)
        self.state = UnitState.RELEASED
        self._ticket: Ticket | None = None  # while FETCHING
        self._gathered: list[Gathered] = []  # while FETCHED or BOUND
        self._as_pulled: list[Watch] = []  # on each of those, if they were pulled
        self._spare: Ticket | None = None  # of the last gather that it joined for the others' sake

    def fetch(self, what: Collective) -> None:
        """Queue the all-gather, which first publishes a step's changes.

        A rank that has the weights already takes part for the others' sake, and drops the result.
        """
        if not self.buckets:
            return
        stepped = [bucket for bucket in self.buckets if bucket.state is Weights.UNPUBLISHED]
        for bucket in stepped:
            bucket.state = Weights.CURRENT

        def job() -> list[Gathered]:
            with span("zeropp::gather"):
                if stepped:
                    publish_now(stepped)
                return together([bucket.gather_now() for bucket in self.buckets])

        # Gathering from a node's replica involves no other node, but publishing into it does.
        mesh = self._mesh if stepped else self.buckets[0].gathering
        what = Action.AFTER_STEP(what) if stepped else what
        ticket = mesh.submit(what, job, routine=True, uses=self.buckets)
        if self.state is UnitState.RELEASED:
            self._ticket, self.state = ticket, UnitState.FETCHING
        else:
            self._spare = ticket

    def bind(self) -> None:
        """Wait for the fetched weights, or else pull them. Make the parameters views of them."""
        if self.state is UnitState.RELEASED and self.buckets:
            self._gathered = [Gathered(pull_weights(bucket)) for bucket in self.buckets]
            self._as_pulled = [Watch(gathered.whole) for gathered in self._gathered]
            self.state = UnitState.FETCHED
        while self.state is UnitState.FETCHING:
            self._finish_fetch()
        if self.state is UnitState.FETCHED:
            for bucket, gathered in zip(self.buckets, self._gathered, strict=True):
                bucket.bind(gathered.whole)
            self.state = UnitState.BOUND

    def _finish_fetch(self) -> None:
        assert self._ticket is not None
        ticket, self._ticket, self.state = self._ticket, None, UnitState.RELEASED
        gathered = self._mesh.wait(ticket)
        if gathered is None:  # a prefetch that failed, with an error that the user has caught
            self.fetch(Action.AGAIN(self.name))
        else:
            self._gathered, self.state = gathered, UnitState.FETCHED

    def unbind(self) -> None:
        """Empty the parameters but keep the whole weights, as if they had been prefetched."""
        if self.state is not UnitState.BOUND:
            return
        self.state = UnitState.FETCHED
        torch.clear_autocast_cache()  # it would keep a cast of every weight until forward ends
        try:
            self._gathered = list(map(_with_replaced_data, self.buckets, self._gathered))
        finally:
            for bucket in self.buckets:
                bucket.release()
        if self._as_pulled:
            self._refuse_edits()
        elif self._is_copy:
            self._write_back()

    def _refuse_edits(self) -> None:
        """Each rank keeps only its own part of an edit, so one that a rank makes alone is lost."""
        wholes = (gathered.whole for gathered in self._gathered)
        if any_changed(list(zip(self._as_pulled, wholes, strict=True))):
            self._gathered, self._as_pulled, self.state = [], [], UnitState.RELEASED
            raise UsageError(
                f"The forward of {self.name} edits its weights, but rank {self._mesh.rank} ran it "
                "when the other ranks did not, so the edit cannot be kept. Have every rank call "
                "that module, or keep the edited values in a buffer."
            )

    def _write_back(self) -> None:
        """Copy this rank's part of the gathered weights back to the working weights.

        A module may have edited them, as a codebook or a momentum encoder does.
        """
        all_gathered = self._gathered

        def job() -> list[Gathered]:
            for bucket, gathered in zip(self.buckets, all_gathered, strict=True):
                if not bucket.is_split:  # whose parameters are never bound, and so not edited
                    bucket.write_back_now(gathered)
            return all_gathered

        if self._offloaded:  # if the unit is bound again, it waits for this as for a gather
            self._ticket, self._gathered = self._mesh.submit_local(job), []
            self.state = UnitState.FETCHING
        else:  # nothing travels, so a job would cost more than it hides
            if self._spare is not None:  # that gather reads the working weights
                self._mesh.wait(self._spare)
            without_autograd(job)

    def release(self) -> None:
        if self.state is UnitState.PINNED:
            return
        try:
            self.unbind()
        finally:
            self._ticket, self._gathered, self.state = None, [], UnitState.RELEASED
            self._as_pulled, self._spare = [], None


def _with_replaced_data(bucket: Bucket, gathered: Gathered) -> Gathered:
    """Return `gathered`, with the values of any `param.data = values` since it was bound."""
    if bucket.is_split:
        return gathered
    whole = reclaimed(bucket.unpinned_slots, gathered.whole)
    if whole is gathered.whole:
        return gathered
    return gathered._replace(
        whole=gathered.whole.copy_(whole) if bucket.gathers_in_place else whole
    )
