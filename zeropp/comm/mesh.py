"""The ranks as one engine sees them: a chain of links, a queue to run on, and a timeout.

Every collective is a job given to `submit`, so this file alone decides how ranks agree on it.
"""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from zeropp.comm import stopwatch, timeouts
from zeropp.comm.agreement import ALL_PARTS, PartialJob
from zeropp.comm.ballots import Unanswered
from zeropp.comm.collective import Action, Collective
from zeropp.comm.control import Control
from zeropp.comm.history import Call
from zeropp.comm.job_queue import Job, Ticket, refuse_forked_child
from zeropp.comm.links import Link
from zeropp.comm.pulls import Answer, Offer, Request
from zeropp.comm.track import Aside, Uses
from zeropp.comm.transfer import Transfer, alone
from zeropp.comm.world import World
from zeropp.errors import RankError
from zeropp.plan.grid import Grid, Ranks, as_ranks
from zeropp.plan.topology import Hop, fan_out, own_part, owners, plan_hops

Value = TypeVar("Value")
Part = TypeVar("Part")

MOST_PARTS = 62  # of one job, since each has a bit in the agreement's 64-bit flags


@dataclass(frozen=True, eq=False)
class Mesh:
    """Each collective is named by a `what`, which all ranks must share: Note [Agree first]."""

    world: World
    grid: Grid
    control: Control
    links: tuple[Link, ...] = ()  # innermost first: see Note [Hops]
    inside_node: bool = False  # whether other nodes have no part in its collectives
    flat: Link | None = None  # one call in place of all `links`, for values that are not recoded
    aside: Aside = False  # which of the queue's tracks its jobs take
    gradient_links: tuple[Link, ...] | None = None  # see `with_gradients_aside`

    @staticmethod
    def of_hosts(world: World, timeout_seconds: float | None = None) -> "Mesh":
        """Return a mesh of all ranks with no links, to compare Python values before any plan."""
        timeout_seconds = timeout_seconds or timeouts.default_seconds()
        grid = Grid.of_one_row(world.rank, world.size)
        return Mesh(world, grid, world.control(world.size, timeout_seconds))

    def connect(
        self,
        ranks_per_node: int | None = None,
        hpz_size: int = 1,
        shard_size: int | None = None,
        grid: Grid | None = None,
        expert_size: int = 1,
    ) -> "Mesh":
        """Return a mesh of this rank's row of `grid`, with a link for each hop. Collective."""
        world, grid = self.world, grid or self.grid
        ranks_per_node = ranks_per_node or world.ranks_per_node
        per_node = grid.row_per_node(ranks_per_node)
        hops = plan_hops(
            grid.data_rank,
            grid.data_size,
            per_node,
            hpz_size,
            shard_size,
            expert_size,
            grid.tensor_size,
        )
        what = Action.CONNECT(ranks_per_node)
        self.run(what, lambda: None)  # NCCL would wait in silence for a rank that does not come
        seconds, number = self.control.timeout_seconds, next(world.mesh_numbers)
        control = world.control(ranks_per_node, seconds, number)
        control = control if grid.model_size == 1 else control.within(grid.row, per_node)
        links = tuple(world.link(hop, grid, control) for hop in hops)

        def open_connections() -> None:
            control.connect()
            for link in links:
                link.connect()

        self.run(what, open_connections)
        world.add_ranks(control.ranks(inside_node=True))
        world.add_ranks(control.ranks())
        return Mesh(world, grid, control, links)

    def among(self, ranks: Ranks, ranks_per_node: int = 1) -> "Mesh":
        """Return a mesh of `ranks`, with no links. Other ranks take no part in its collectives.

        Every rank of this mesh must call it, each passing the subset that it belongs to.
        """
        control = self.control.within(ranks, ranks_per_node)
        if len(ranks) > 1:
            self.run(Action.CONNECT_GROUP(), control.connect)
            self.world.add_ranks(ranks)
        return Mesh(self.world, self.grid, control)

    def innermost(self, depth: int) -> "Mesh":
        """Return a mesh of the ranks and links of the first `depth` hops only. Collective."""
        size = fan_out(self.hops[:depth])
        ranks = as_ranks(self.control.ranks()[self.rank - self.rank % size :][:size])
        mesh = self.among(ranks, math.gcd(size, self.ranks_per_node))
        return dataclasses.replace(mesh, links=self.links[:depth])

    def with_flat_link(self) -> "Mesh":
        """Return a mesh whose exact collectives over all hops are one NCCL call. Collective."""
        if not self.world.uses_nccl or len(self.links) < 2:
            return self
        return dataclasses.replace(
            self, flat=self._open(lambda: self.world.flat_link(self.links, self.grid, self.control))
        )

    def with_gradients_aside(self, depth: int) -> "Mesh":
        """Return a mesh that reduces gradients on the queue's second track, on NCCL. Collective.

        The first `depth` hops get a second communicator for reductions, so that a gather over those
        hops never queues behind one.
        """
        if not self.world.uses_nccl:
            return self
        own = [
            self._open(functools.partial(self.world.link, hop, self.grid, self.control, aside=True))
            for hop in self.hops[:depth]
        ]
        return dataclasses.replace(self, gradient_links=(*own, *self.links[depth:]))

    def for_tokens(self, depth: int, own_track: bool) -> "Mesh":
        """Return `innermost(depth)` with links that count their own bytes. Collective.

        With `own_track` they have communicators and a stream too, so that tokens, which compute is
        waiting for, do not queue behind a prefetch or a reduction.
        """
        inner = self.innermost(depth)
        aside: Aside = "tokens" if own_track else False
        links = [
            self._open(functools.partial(self.world.link, hop, self.grid, inner.control, aside))
            for hop in inner.hops
        ]
        return dataclasses.replace(inner, links=tuple(links), aside=aside)

    def _open(self, make: Callable[[], Link]) -> Link:
        self.barrier(Action.OPEN_LINK())
        link = make()
        self.run(Action.OPEN_LINK(), link.connect)
        return link

    @cached_property
    def for_gradients(self) -> "Mesh":
        """The mesh for every job that touches the sums of gradients."""
        if self.gradient_links is None:
            return self
        return dataclasses.replace(self, links=self.gradient_links, aside=True, gradient_links=None)

    # Its shape

    @cached_property
    def rank(self) -> int:
        """This rank's index among the mesh's ranks, which is what a rank means outside `comm/`."""
        return self.control.ranks().index(self.control.rank)

    @property
    def size(self) -> int:
        return len(self.control.ranks())

    @property
    def ranks_per_node(self) -> int:
        return self.control.ranks_per_node

    @cached_property
    def hops(self) -> list[Hop]:
        return [link.hop for link in self.links]

    @cached_property
    def shards(self) -> int:
        """Into how many parts the mesh cuts a buffer."""
        return fan_out(self.hops)

    @cached_property
    def whole(self) -> "Mesh":
        """A mesh of all the ranks that this one was split from, with no links."""
        return Mesh(self.world, self.grid, self.control)

    @property
    def position(self) -> int:
        """How many collectives this rank has begun with all of those, which each counts alike."""
        return self.world.ballots.position(self.control.ranks()) if self.world.ballots else 0

    def advance(self) -> None:
        """Add one to the `position`, at a point that every rank comes to, with no message."""
        if self.world.ballots:
            self.world.ballots.count(self.control.ranks())

    def own_part(self, buffer: Tensor) -> Tensor:
        return own_part(buffer, self.hops)

    def split(self, depth: int) -> tuple["Mesh", "Mesh"]:
        """Return a mesh of the first `depth` hops, and a mesh of the remaining hops."""
        inside_node = not any(hop.crosses_nodes for hop in self.hops[:depth])
        return self._part(self.links[:depth], inside_node), self._part(self.links[depth:], False)

    def _part(self, links: tuple[Link, ...], inside_node: bool) -> "Mesh":
        flat = self.flat if links == self.links else None
        inside_node |= self.inside_node
        return Mesh(self.world, self.grid, self.control, links, inside_node, flat, self.aside)

    def bytes_sent(self, across_nodes: bool, *others: "Mesh") -> int:
        meshes = self, *others
        links = {link for mesh in meshes for link in (*mesh.links, *(mesh.gradient_links or ()))}
        return sum(link.bytes_sent for link in links if link.hop.crosses_nodes == across_nodes)

    # Jobs: see Note [The job queue], Note [Agree first] and Note [Agree once]

    def submit(
        self, what: Collective, job: Job, *, routine: bool = False, uses: Uses = None
    ) -> Ticket:
        """Queue a collective `job`, which runs once all ranks have agreed on `what`.

        A `routine` job is part of every step, and may be launched on a guess instead. It must use
        only the links, and not the host connections of `control`. For what it `uses`, see
        Note [Overlapping jobs].
        """
        vouched = self.world.vouched
        return self._submit(what, routine, lambda: ALL_PARTS, lambda _: job(), vouched, uses)

    def submit_parts(
        self,
        what: Collective,
        parts: Sequence[Part],
        has_work: Callable[[Part], bool],
        job: Callable[[list[Part]], None],
    ) -> Ticket:
        """Queue a routine `job`, which is given the `parts` that some rank `has_work` for.

        `has_work` is asked when the job's turn comes. A job launched on a guess gets all the parts.
        """

        def wanted() -> int:
            return ~sum(1 << bit for bit, part in enumerate(parts) if not has_work(part))

        def run(bits: int) -> None:
            job([part for bit, part in enumerate(parts) if bits >> bit & 1])

        return self._submit(what, True, wanted, run, uses=parts)

    def _submit(
        self,
        what: Collective,
        routine: bool,
        wanted: Callable[[], int],
        job: PartialJob,
        vouched: bool = False,
        uses: Uses = None,
    ) -> Ticket:
        queue, agreement, control = self.world.queue, self.world.agreement, self.control
        if self.world.ballots:
            self.world.ballots.count(control.ranks(self.inside_node))

        failed_before = queue.failed_jobs

        def agree_and_run() -> Any:
            # A job that failed on only some ranks left them out of step. Agreeing on the number of
            # failed jobs turns that into an error.
            failures = queue.failed_jobs
            call = Call(
                Action.AFTER_FAILURES(what, failures) if failures else what, control.number, routine
            )
            if vouched and failures == failed_before:
                return agreement.carry_out_agreed(control, call, self.inside_node, job)
            return agreement.carry_out(control, call, self.inside_node, wanted(), job)

        return queue.submit(agree_and_run, self.aside, uses if len(self.links) > 1 else None)

    def together(
        self, what: Collective, order: int = 0, flags: int = 0, patient: bool | float = False
    ) -> int | None:
        """Return the OR of the `flags` if all ranks have come to `what`, or None to go alone.

        See Note [Together or alone]. If ranks come to different calls, those with a lower `order`
        go alone while the others wait. A `patient` caller waits for a slow rank until the timeout,
        or for so many seconds.
        """
        world, control = self.world, self.control
        ranks, queue = control.ranks(self.inside_node), world.queue
        if world.ballots is None or len(ranks) == 1:
            return flags
        refuse_forked_child(queue.process)
        if queue.has_jobs() or queue.failure:
            self.wait(self.submit_local(lambda: None))
        if world.script.has_left:
            return None
        control.presence.agreements += 1
        call = Action.ON_MESH(what, control.number, queue.failed_jobs)
        seconds, start = control.timeout_seconds, time.perf_counter()
        try:
            with stopwatch.waiting():
                united = world.ballots.hold(
                    ranks, call, order, flags, patient, seconds, lambda: queue.failure
                )
        except Unanswered:
            raise self.fail_in_silence(what) from None
        queue.wait_seconds += time.perf_counter() - start
        if united is not None:
            world.agreement.record(Call(what, control.number, routine=False), ranks)
        return united

    def read(
        self,
        what: Collective,
        together: Callable[[], Value],
        alone: Callable[[], Value],
        patient: bool | float = False,
    ) -> Value:
        """Call `together`, whose jobs need no further agreement, if all ranks have come to `what`.

        Otherwise call `alone`.
        """
        if self.together(what, patient=patient) is None:
            return alone()
        with self.agreed():
            return together()

    def fail_in_silence(self, what: Collective) -> RankError:
        """A rank did not answer about `what`. Fail the queue, and return the error to raise."""
        queue = self.world.queue
        if queue.failure is None:
            queue.fail(self.control.silence(what, self.control.ranks(self.inside_node)))
        assert queue.failure is not None
        return queue.failure

    @contextlib.contextmanager
    def agreed(self) -> Iterator[None]:
        """In this block `submit` needs no agreement, as `together` has vouched for its jobs."""
        before, self.world.vouched = self.world.vouched, True
        try:
            yield
        finally:
            self.world.vouched = before

    def submit_local(self, job: Job) -> Ticket:
        """Queue a job that involves no other rank."""
        return self.world.queue.submit(job, self.aside)

    def wait(self, ticket: Ticket) -> Any:
        """Return the job's result. Compute that is queued from now on runs after the job."""
        return self.world.queue.wait(ticket)

    def drain(self, *, host: bool = False) -> None:
        """Order compute, and with `host` this thread too, after every job so far."""
        self.world.queue.drain(host=host)

    def run(self, what: Collective, job: Callable[[], Value], *, routine: bool = False) -> Value:
        result: Value = self.wait(self.submit(what, job, routine=routine))
        return result

    # Reading alone: see Note [Pulls]

    def offer(self, kind: str) -> Offer:
        """Return the offer under which this mesh's engine serves one `kind` of data."""
        name, pulls = f"{kind} {self.control.number}", self.world.pulls
        ranks = self.control.ranks()
        return pulls.offer(name, ranks) if pulls else Offer(name, ranks)

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """In this block all ranks change what they offer, so a pull from beyond it must wait."""
        pulls = self.world.pulls
        return pulls.writing(self.control.ranks()) if pulls else contextlib.nullcontext()

    def pull(
        self,
        what: Collective,
        offer: Offer,
        source: int,
        requests: Sequence[tuple[int, Sequence[Any]]],
    ) -> list[Answer]:
        """Ask a `source` of `offer`, for each request, on the rank with that shard of this mesh."""
        assert self.world.pulls is not None, "a rank that has no peers never goes alone"
        self.drain(host=True)  # this rank's own server may be among those asked
        asked = [Request(self._shard_owners[shard], source, rest) for shard, rest in requests]
        try:
            with stopwatch.waiting():
                return self.world.pulls.pull(offer, asked, self.control.timeout_seconds)
        except Unanswered:
            raise self.fail_in_silence(what) from None

    @cached_property
    def _shard_owners(self) -> list[int]:
        """Torch's rank of the owner of each shard, among the ranks that this one's links reach."""
        first = self.grid.data_rank - sum(hop.position * hop.ranks.step for hop in self.hops)
        return [self.grid.row[first + offset] for offset in owners(self.hops)]

    # Collectives on Python values

    def barrier(self, what: Collective) -> None:
        self.any(what, False)

    def any(self, what: Collective, flag: bool) -> bool:
        return bool(self.wait(self._submit(what, False, lambda: int(flag), bool)))

    def all_gather_object(self, what: Collective, value: Value) -> list[Value]:
        """Return every rank's small `value`, in the order of ranks."""
        return self.run(what, lambda: self.control.all_gather_object(value))

    def all_reduce_object(
        self, what: Collective, value: Value, merge: Callable[[Value, Value], Value]
    ) -> Value:
        """Return the union of every rank's `value`: see `Control.all_reduce_object`."""
        return self.run(what, lambda: self.control.all_reduce_object(value, merge))

    # Collectives on tensors

    def all_gather(
        self, buffer: Tensor, own: Tensor | None = None, counted: bool = True
    ) -> Transfer[None]:
        """Fill `buffer` with every rank's `own` part. By default that is in `buffer` already."""
        if own is None:
            own = self.own_part(buffer)
        elif not (self.links and (own.dtype, own.device) == (buffer.dtype, buffer.device)):
            place = self.own_part(buffer)
            if place.data_ptr() != own.data_ptr():
                own = place.copy_(own, non_blocking=True)
        if self.flat:
            yield from self.flat.all_gather(buffer, own, counted)
            return
        for depth in reversed(range(len(self.links))):
            wider = own_part(buffer, self.hops[:depth])
            yield from self.links[depth].all_gather(wider, own, counted)
            own = wider

    def join(
        self, what: Collective, own: Tensor, dtype: torch.dtype | None = None, counted: bool = True
    ) -> Tensor:
        """Return every rank's flat `own` in a new tensor on the device, in the order of shards."""

        def job() -> Tensor:
            whole = own.new_empty(self.shards * len(own), dtype=dtype, device=self.world.device)
            if len(own):
                alone(self.all_gather(whole, own, counted))
            return whole

        return self.run(what, job)

    def all_gather_numbers(self, what: Collective, numbers: Tensor) -> list[list[float]]:
        """Return every rank's few `numbers`, by rank. The host waits for a GPU just once."""
        assert self.shards == self.size, "the links must reach the same ranks as the hosts do"
        if numbers.is_cpu or not self.world.uses_nccl:
            return self.all_gather_object(what, numbers.tolist())

        def job() -> Tensor:
            rows = numbers.new_empty(self.shards * len(numbers))
            alone(self.all_gather(rows, numbers, counted=False))
            return rows

        rows = self.wait(self.submit(what, job, routine=True)).view(self.shards, -1).tolist()
        if self.world.queue.failure:  # an aborted collective leaves garbage in its output
            raise self.world.queue.failure
        return [row for _, row in sorted(zip(owners(self.hops), rows, strict=True))]

    def broadcast(self, what: Collective, tensor: Tensor, source: int = 0) -> None:
        """Overwrite `tensor`, of any dtype, layout and device, with rank `source`'s values."""
        if not self.links:
            return
        tensor = tensor.detach()
        if tensor.device == self.world.device and tensor.is_contiguous():
            staged = tensor
        else:
            staged = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.world.device)
            if self.rank == source:
                staged.copy_(tensor)

        def job() -> None:
            # Outermost hop first, so that the values cross to each node once. At each hop, only the
            # ranks that share the source's position in all the inner hops take part.
            for link in reversed(self.links) if staged.numel() else ():
                stride, size = link.hop.ranks.step, link.hop.size
                if self.rank % stride == source % stride:
                    link.broadcast(staged.view(-1).view(torch.uint8), source // stride % size)

        self.run(Action.BROADCAST(what, staged.numel(), source), job)
        if staged is not tensor and self.rank != source:
            tensor.copy_(staged)
