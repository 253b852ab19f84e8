"""The ranks as one engine sees them: a chain of links, a lane to run on, and a timeout.

Every collective is a job given to `submit`, so this file alone decides how ranks agree on it.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from zeropp.comm import timeouts
from zeropp.comm.control import Control
from zeropp.comm.lane import Job, Ticket
from zeropp.comm.links import Link
from zeropp.comm.world import World
from zeropp.plan.topology import Hop, fan_out, own_part, plan_hops

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Mesh:
    """A collective's `what` completes "waiting to ..." in errors. It must match on all ranks."""

    world: World
    control: Control
    links: tuple[Link, ...] = ()  # innermost first: see Note [Hops]
    inside_node: bool = False  # whether other nodes have no part in its collectives

    @staticmethod
    def of_hosts(world: World, timeout_seconds: float | None = None) -> "Mesh":
        """A mesh with no links, for ranks to compare Python values before they have a plan."""
        timeout_seconds = timeout_seconds or timeouts.default_seconds()
        return Mesh(world, Control(world.host_group, world.size, timeout_seconds))

    def connect(self, ranks_per_node: int | None = None, hpz_size: int = 1) -> "Mesh":
        """A mesh of the same ranks and timeout, with a link for each hop, ready for use."""
        world = self.world
        ranks_per_node = ranks_per_node or world.ranks_per_node
        hops = plan_hops(world.rank, world.size, ranks_per_node, hpz_size)
        what = f"connect nodes of {ranks_per_node} ranks"
        self.run(what, lambda: None)  # NCCL would wait in silence for a rank that does not come
        seconds, number = self.control.timeout_seconds, next(world.mesh_numbers)
        control = Control(world.host_group, ranks_per_node, seconds, number)
        links = tuple(world.link(hop, control) for hop in hops)

        def open_connections() -> None:
            control.connect()
            for link in links:
                link.connect()

        self.run(what, open_connections)
        return Mesh(world, control, links)

    # Its shape

    @cached_property
    def hops(self) -> list[Hop]:
        return [link.hop for link in self.links]

    @cached_property
    def shards(self) -> int:
        """Into how many parts the mesh cuts a buffer."""
        return fan_out(self.hops)

    def own_part(self, buffer: Tensor) -> Tensor:
        return own_part(buffer, self.hops)

    def split(self, depth: int) -> tuple["Mesh", "Mesh"]:
        """The mesh of the first `depth` hops, and that of the others."""
        inside_node = not any(hop.crosses_nodes for hop in self.hops[:depth])
        inner = dataclasses.replace(self, links=self.links[:depth], inside_node=inside_node)
        return inner, dataclasses.replace(self, links=self.links[depth:])

    def bytes_sent(self, across_nodes: bool) -> int:
        return sum(link.bytes_sent for link in self.links if link.hop.crosses_nodes == across_nodes)

    # Jobs: see Note [Lane] and Note [Agree first]

    def submit(self, what: str, job: Job) -> Ticket:
        """Queue a collective `job`. It runs only once all ranks are known to be about to."""
        return self.submit_if_any(what, lambda: True, job)

    def submit_if_any(self, what: str, has_work: Callable[[], bool], job: Job) -> Ticket:
        """Like `submit`, but all ranks skip the job if none `has_work` when its turn comes."""
        lane = self.world.lane

        def agree_and_run() -> Any:
            # A job that failed on some ranks only has left them out of step, and this shows it.
            failures = f", after {lane.failed_jobs} failed transfers" if lane.failed_jobs else ""
            wanted = self.control.agree(what + failures, has_work(), self.inside_node)
            return job() if wanted else None

        return lane.submit(agree_and_run)

    def submit_local(self, job: Job) -> Ticket:
        """Queue a job that involves no other rank."""
        return self.world.lane.submit(job)

    def wait(self, ticket: Ticket) -> Any:
        """The job's result. Compute that is queued from now on runs after the job."""
        return self.world.lane.wait(ticket)

    def drain(self, *, host: bool = False) -> None:
        """Order compute, and with `host` this thread too, after every job so far."""
        self.world.lane.drain(host=host)

    def run(self, what: str, job: Callable[[], Value]) -> Value:
        result: Value = self.wait(self.submit(what, job))
        return result

    # Collectives on Python values

    def barrier(self, what: str) -> None:
        self.any(what, False)

    def any(self, what: str, flag: bool) -> bool:
        return bool(self.wait(self.submit_if_any(what, lambda: flag, lambda: True)))

    def all_gather_object(self, what: str, value: Value) -> list[Value]:
        """Every rank's small `value`, by rank."""
        return self.run(what, lambda: self.control.all_gather_object(value))

    def all_reduce_object(
        self, what: str, value: Value, merge: Callable[[Value, Value], Value]
    ) -> Value:
        """The union of every rank's `value`: see `Control.all_reduce_object`."""
        return self.run(what, lambda: self.control.all_reduce_object(value, merge))

    # Collectives on tensors

    def all_gather(self, buffer: Tensor) -> None:
        """Inside a job: complete `buffer`, of which this rank has its own part."""
        for depth, link in reversed(list(enumerate(self.links))):
            link.all_gather(own_part(buffer, self.hops[:depth]))

    def broadcast(self, what: str, tensor: Tensor, source: int = 0) -> None:
        """Overwrite `tensor`, of any dtype, layout and device, with that of rank `source`."""
        if not self.links:
            return
        tensor = tensor.detach()
        if tensor.device == self.world.device and tensor.is_contiguous():
            staged = tensor
        else:
            staged = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.world.device)
            if self.world.rank == source:
                staged.copy_(tensor)

        def job() -> None:
            # Outermost hop first, so the values cross to each node once. A hop has them by then
            # if, in all the hops inside it, its ranks have the position of the source.
            for link in reversed(self.links) if staged.numel() else ():
                stride, size = link.hop.ranks.step, link.hop.size
                if self.world.rank % stride == source % stride:
                    link.broadcast(staged.view(-1).view(torch.uint8), source // stride % size)

        self.run(f"{what} ({staged.numel()} values from rank {source})", job)
        if staged is not tensor and self.world.rank != source:
            tensor.copy_(staged)
