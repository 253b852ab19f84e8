"""The consecutive ranks that have each layer's experts between them, and their messages."""

from collections.abc import Sequence

from torch import Tensor

from zeropp.comm import launch_order
from zeropp.comm.collective import Action, Collective
from zeropp.comm.job_queue import Job
from zeropp.comm.mesh import Mesh
from zeropp.comm.nccl import NcclLink
from zeropp.comm.transfer import alone
from zeropp.plan.topology import own_range


class ExpertGroup:
    """The first hops of an engine's mesh: see Note [Split buckets].

    On a GPU only the compute stream waits for its messages, and in a steady step no hosts meet.
    """

    def __init__(self, step: Mesh, depth: int) -> None:
        # Two communicators may run at once only if NCCL orders their launches on every rank.
        on_nccl = step.world.uses_nccl
        own_track = on_nccl and not step.any(Action.OPEN_LINK(), not launch_order.is_ordered())
        self.mesh, self._engine_control = step.for_tokens(depth, own_track), step.control
        self.size, self.hops = self.mesh.shards, self.mesh.hops
        self.part = own_range(self.size, self.hops).start  # which range of experts this rank has
        # For each layer, how many of the group's tokens each expert got in its latest forward.
        self.loads: dict[str, list[int]] = {}
        for link in self.mesh.links:
            link.cargo = "experts"
            if isinstance(link, NcclLink):
                step.run(Action.OPEN_LINK(), link.connect_pairs)

    def all_gather(self, what: Collective, own: Tensor, counted: bool = True) -> Tensor:
        """Return every rank's flat `own`, one after another in the order of their experts."""
        joined = own.new_empty(self.size * len(own))
        self._run(what, lambda: alone(self.mesh.all_gather(joined, own, counted)))
        return joined

    def trade(
        self,
        what: Collective,
        depth: int,
        tensors: Sequence[Tensor],
        sent: list[int],
        received: list[int],
    ) -> list[Tensor]:
        """Send each member of one hop its next `sent` rows of `tensors`; return those that come."""
        link = self.mesh.links[depth]
        results = [each.new_empty(sum(received), *each.shape[1:]) for each in tensors]
        outgoing = [each.contiguous().split(sent) for each in tensors]
        incoming = [each.split(received) for each in results]
        sends, receives = (
            [(peer, each[peer].view(-1)) for peer in link.hop.peers if rows[peer] for each in parts]
            for parts, rows in ((outgoing, sent), (incoming, received))
        )
        for ours, place in zip(outgoing, incoming, strict=True):
            place[link.hop.position].copy_(ours[link.hop.position])
        self._run(what, lambda: link.exchange(sends, receives))
        return results

    def _run(self, what: Collective, job: Job) -> None:
        self.mesh.control.timeout_seconds = self._engine_control.timeout_seconds
        self.mesh.run(what, job, routine=True)

    def imbalance(self) -> dict[str, float]:
        """For each layer: the work of the group's busiest rank, as a multiple of the mean."""
        found = {}
        for name, loads in self.loads.items():
            each = len(loads) // self.size
            busiest = max(sum(loads[first : first + each]) for first in range(0, len(loads), each))
            found[name] = busiest * self.size / sum(loads) if busiest else 1.0
        return found
