"""The consecutive ranks that share each batch under sequence parallelism, and their messages."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from zeropp.comm.collective import Action, Collective
from zeropp.comm.deadline import within
from zeropp.comm.mesh import Mesh
from zeropp.comm.world import World
from zeropp.errors import UsageError
from zeropp.plan.grid import Grid
from zeropp.plan.topology import Hop

ByRank = Sequence[Sequence[Tensor]]  # some contiguous tensors for each rank of the group

_groups: dict[int, "SequenceGroup"] = {}  # by size


class SequenceGroup:
    """One link joins all its ranks, even across nodes: every pair has a message of its own."""

    def __init__(self, job: Mesh, size: int) -> None:
        world = job.world
        rows = tuple(range(first, first + size) for first in range(0, job.size, size))
        grid = Grid(world.rank, rows)
        self.size, self.rank, self.ranks = size, grid.data_rank, grid.row
        mesh = job.among(grid.row)
        nodes = {rank // world.ranks_per_node for rank in grid.row}
        hop = Hop(range(size), self.rank, crosses_nodes=len(nodes) > 1)
        self._link = world.link(hop, grid, mesh.control)
        self._link.cargo = "sequences"
        job.run(Action.OPEN_LINK(), self._link.connect)
        self.mesh = dataclasses.replace(mesh, links=(self._link,))
        # For the collectives of scripts and frameworks, which must not mix with the queue's.
        self.process_group = dist.new_subgroups(size)[0]
        across = [list(ranks) for ranks in zip(*rows, strict=True)]
        self.across_groups = dist.new_subgroups_by_enumeration(across)[0]
        # NCCL allocates at the first collective, which Trainer makes when the device is fullest.
        one = torch.ones(1, device=world.device)
        first_use = functools.partial(dist.all_reduce, one, group=self.process_group)
        within(mesh.control.timeout_seconds, first_use)

    def trade(self, what: Collective, outgoing: ByRank, incoming: ByRank) -> None:
        """Send each rank its `outgoing` tensors, and fill `incoming` with those that it sends.

        On a GPU only the compute stream waits for this, and in a steady step the hosts do not meet.
        """

        def to_peers(tensors: ByRank) -> list[tuple[int, Tensor]]:
            peers = self._link.hop.peers
            return [(p, each.view(-1)) for p in peers for each in tensors[p] if each.numel()]

        sends, receives = to_peers(outgoing), to_peers(incoming)
        ticket = self.mesh.submit(what, lambda: self._link.exchange(sends, receives), routine=True)
        for place, own in zip(incoming[self.rank], outgoing[self.rank], strict=True):
            place.copy_(own)
        self.mesh.wait(ticket)


def sequence_group(job: Mesh, size: int) -> SequenceGroup:
    """Return this rank's group of `size` ranks, which all models of a process share. Collective."""
    sizes = job.all_reduce_object(Action.COMPARE_GROUPS(), {size}, set.union)
    if len(sizes) > 1:
        raise UsageError(f"The ranks gave different sequence_parallel_size: {sorted(sizes)}.")
    if size < 1 or job.size % size:
        fits = [n for n in range(1, job.size + 1) if job.size % n == 0]
        raise UsageError(
            f"sequence_parallel_size is {size}, but {job.size} ranks do not split into groups of "
            f"that size. Use one of {fits}."
        )
    if (group := existing_group(job.world, size)) is None:
        group = _groups[size] = SequenceGroup(job, size)
    group.mesh.control.timeout_seconds = job.control.timeout_seconds
    return group


def existing_group(world: World, size: int) -> SequenceGroup | None:
    group = _groups.get(size)
    return group if group and group.mesh.world is world else None
