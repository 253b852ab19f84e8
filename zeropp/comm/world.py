"""What all engines of a process share: the device, the queue and the connections to other ranks.

These are resources, not settings. Whatever an engine's config decides is in its own `Mesh`.

Note [Staying to the end]
Rank 0 may still be saving the model when the other ranks' scripts end, and it needs their shards.
So a rank that ends well stays until all have. It leaves at once if it raised, if another has died,
or if another is waiting for it in a collective, which then fails as it should.
"""

import atexit
import contextlib
import functools
import itertools
import math
import multiprocessing.util
import os
import socket
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from zeropp import log, torch_private
from zeropp.comm import nccl, timeouts
from zeropp.comm.agreement import Agreement, LearntAgreement
from zeropp.comm.ballots import LAST_ORDER, Ballots, Unanswered
from zeropp.comm.bootstrap import get_local_rank, init_distributed, local_device
from zeropp.comm.collective import Action
from zeropp.comm.control import Control, Presence, new_host_group
from zeropp.comm.cores import own_cores
from zeropp.comm.job_queue import StreamQueue, make_queue
from zeropp.comm.job_store import JobStore
from zeropp.comm.links import HostLink, Link
from zeropp.comm.nccl import FlatLink, NcclGroup, NcclLink
from zeropp.comm.pool import Pool
from zeropp.comm.pulls import Pulls
from zeropp.comm.script import Script
from zeropp.comm.server import Server
from zeropp.comm.shared_memory import connect_host
from zeropp.comm.track import Aside
from zeropp.comm.watchdog import Watchdog
from zeropp.errors import RankError
from zeropp.plan.grid import Grid, Ranks
from zeropp.plan.topology import Hop, owners

_LONGEST_SILENCE_AT_THE_END = 600.0  # seconds, of a rank that neither answers nor dies


class LossScaling(NamedTuple):
    """How a loss was scaled, which every engine that its backward runs through must know."""

    factor: float
    per_micro_batch: bool  # whether that includes dividing by the accumulation steps


class World:
    """One job queue serves every engine, so each process group gets collectives in one order."""

    def __init__(self, timeout_seconds: float) -> None:
        self.default_group = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank = get_local_rank()
        self.device = local_device()
        self.pool = Pool(self.device)
        self.loss_scaling: LossScaling | None = None  # set while an engine runs a backward
        # Set during an engine's backward, to queue the reductions that other ranks may have begun
        # already. Any other engine calls it before its own collectives: see Note [Reduction order].
        self.flush_reductions: Callable[[], None] | None = None
        self.mesh_numbers = itertools.count(1)
        self.device_meshes: dict[int, Any] = {}  # torch's, by the size of a tensor group
        self.host_group = new_host_group(timeout_seconds)
        self.uses_nccl = self.device.type == "cuda" and "nccl" in dist.get_backend_config()
        self._nccl_groups: dict[Hashable, NcclGroup] = {}
        control = Control(self.host_group, self.size, timeout_seconds)
        control.connect()
        self.ranks_per_node = _count_ranks_per_node(control)
        self.cores = own_cores(control)
        first = self.rank - self.rank % self.ranks_per_node
        node = range(first, first + self.ranks_per_node)
        self.shared_memory = connect_host(self.rank, node, control.all_gather_object)
        self.queue, self.agreement = make_queue(self.device), Agreement()
        self._presence, self.script = Presence(), Script(counts_sends=not self.uses_nccl)
        self.ballots: Ballots | None = None  # as the server, only if there are other ranks
        self.pulls: Pulls | None = None
        self._server: Server | None = None
        self.vouched = False  # whether jobs need no agreement: see `Mesh.agreed`
        if self.size == 1:
            return
        store = JobStore(torch_private.default_store(), f"zeropp/{self.host_group.group_name}")
        if self.uses_nccl:
            assert isinstance(self.queue, StreamQueue)
            self.queue.on_failure = self._abort_nccl
            self.agreement = LearntAgreement(self.queue, store)
        self._server = server = Server(self.device, control.all_gather_object)
        self.ballots = Ballots(server, self.script, self.rank)
        self.ballots.add(range(self.size))
        self.pulls = Pulls(server, self.ballots, self.rank, self.device, self._is_waiting)
        server.soon(lambda: server.spawn(self._watch(store, server)))
        server.start()
        atexit.register(self._end)
        if multiprocessing.parent_process():  # a forked worker runs no `atexit` handlers
            multiprocessing.util.Finalize(None, _end_world, exitpriority=0)

    async def _watch(self, store: JobStore, server: Server) -> None:
        watched = store, self.agreement, self._presence, self.queue, self.script
        await Watchdog(*watched, self.control).watch()
        server.close()  # this rank has failed, and the others must not wait for its votes

    def _abort_nccl(self) -> None:
        """An abort by the watchdog may end a wait of the script's, where nothing can be raised."""
        assert isinstance(self.queue, StreamQueue)
        if self._server and self._server.is_this_thread and self.queue.is_device_busy():
            log.logger.error(
                f"Rank {self.rank} is aborting collectives that will never finish. What the script "
                "reads from the GPU from here on, such as a loss.item() that was waiting, is "
                "garbage. The engine applies no update, and its next call raises."
            )
        nccl.abort([*self._nccl_groups.values()])

    def _is_waiting(self) -> bool:
        is_voting = self.ballots is not None and self.ballots.has_caller
        return is_voting or bool(self._presence.waiting_for or self.script.call())

    def _end(self) -> None:
        """See Note [Staying to the end]."""
        if self.ballots is None or self._server is None or self.queue.process != os.getpid():
            return
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        raised = bool(error.code) if isinstance(error, SystemExit) else error is not None
        if self._server.is_running and not (raised or self.queue.failure):
            everyone, seconds = range(self.size), _LONGEST_SILENCE_AT_THE_END
            with contextlib.suppress(Unanswered):
                self.ballots.hold(everyone, Action.END(), LAST_ORDER, 0, True, seconds, bool)
        self._server.close()

    def add_ranks(self, ranks: Ranks) -> None:
        """Prepare for collectives among only `ranks`, which must all call it."""
        self.agreement.add_node(ranks)
        if self.ballots:
            self.ballots.add(ranks)

    def control(self, ranks_per_node: int, timeout_seconds: float, number: int = 0) -> Control:
        """Return a new host channel among all ranks, for jobs on the queue."""
        shared = self.shared_memory, self._presence
        return Control(self.host_group, ranks_per_node, timeout_seconds, number, *shared)

    @functools.cached_property
    def background_group(self) -> Any:
        """A second gloo process group, for the thread of an asynchronous save. Collective."""
        return new_host_group(timeouts.arrival_seconds())

    def link(self, hop: Hop, grid: Grid, control: Control, aside: Aside = False) -> Link:
        """Return a link over `hop`, on NCCL or else between the hosts. Collective.

        A link for the queue's second track (`aside`) gets its own communicator, since NCCL runs a
        communicator's collectives in order.
        """
        if not self.uses_nccl:
            return HostLink(hop, grid.row, control, self.pool)
        if (key := (grid.rows, hop.ranks, aside)) not in self._nccl_groups:
            self._nccl_groups[key] = NcclGroup.of_hop(hop, grid, control.timeout_seconds)
        return NcclLink(hop, grid.row, control, self.pool, self._nccl_groups[key])

    def flat_link(self, chain: Sequence[Link], grid: Grid, control: Control) -> Link:
        """Return one NCCL link that takes the place of all the links of `chain`. Collective."""
        order = owners([link.hop for link in chain])
        if (key := (grid.rows, tuple(order))) not in self._nccl_groups:
            self._nccl_groups[key] = NcclGroup.in_order(order, grid, control.timeout_seconds)
        hop = Hop(range(grid.data_size), order.index(grid.data_rank), crosses_nodes=True)
        return FlatLink(hop, grid.row, control, self.pool, self._nccl_groups[key], chain)

    def abandon(self, why: str, advice: str) -> RankError:
        """From any thread: this rank cannot go on, and so none can. Returns the error to raise."""
        if (error := self.queue.failure) is None:
            error = RankError(f"Rank {self.rank} has stopped, as {why}. {advice}.")
            self.queue.fail(error)
            if self.size > 1:
                self.control(self.size, timeouts.default_seconds()).hang_up(why)
        return error

    def close(self) -> None:
        atexit.unregister(self._end)
        if self._server and self.pulls:
            self._server.close()
            self.pulls.close()
        self.queue.close()
        if self.shared_memory:
            self.shared_memory.close()


def _count_ranks_per_node(control: Control) -> int:
    nodes = control.all_gather_object((socket.gethostname(), os.environ.get("GROUP_RANK")))
    sizes = [len(list(ranks)) for _, ranks in itertools.groupby(nodes)]
    common = math.gcd(*sizes)
    if len(set(sizes)) > 1:
        log.warn_once(
            f"Nodes have unequal numbers of ranks ({sizes}), so every {common} count as one "
            "node. Results are the same, but more bytes cross nodes than with equal ones."
        )
    return common


_world: World | None = None


def _end_world() -> None:
    if _world is not None:
        _world._end()


def current_world(timeout_seconds: float | None = None, *, even_if_failed: bool = False) -> World:
    """Return the process's `World`, anew if the default process group changed or the queue failed.

    Making one is collective, and waits for the other ranks for `timeout_seconds`.
    """
    global _world  # noqa: PLW0603
    if _world is not None:
        usable = even_if_failed or not _world.queue.failure
        if usable and _world.default_group is dist.group.WORLD:
            return _world
        _world.close()
        _world = None
    init_distributed()
    _world = World(timeout_seconds or timeouts.arrival_seconds())
    return _world
