"""What all engines of a process share: the device, the lane and the connections to other ranks.

These are resources, not settings. Whatever an engine's config decides is in its own `Mesh`.
"""

import functools
import itertools
import math
import os
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from zeropp import log
from zeropp.comm import timeouts
from zeropp.comm.bootstrap import get_local_rank, init_distributed, local_device
from zeropp.comm.control import Control, new_host_group
from zeropp.comm.lane import make_lane
from zeropp.comm.links import GlooLink, Link, NcclGroup, NcclLink
from zeropp.comm.pool import Pool
from zeropp.plan.topology import Hop


class LossScaling(NamedTuple):
    """What was done to a loss, which every engine whose model it runs through must know."""

    factor: float
    per_micro_batch: bool  # whether that includes dividing by the accumulation steps


class World:
    """One lane serves every engine, so each group sees its collectives in one order."""

    def __init__(self, timeout_seconds: float) -> None:
        self.default_group = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank = get_local_rank()
        self.device = local_device()
        self.pool = Pool(self.device)
        self.loss_scaling: LossScaling | None = None  # set while an engine runs a backward
        # Sends what one engine's backward may have sent already on other ranks. Any other engine
        # calls it before a collective of its own: see Note [Reduction order].
        self.catch_up: Callable[[], None] | None = None
        self.mesh_numbers = itertools.count(1)
        self.host_group = new_host_group(timeout_seconds)
        self._uses_nccl = self.device.type == "cuda" and "nccl" in dist.get_backend_config()
        self._nccl_groups: dict[range, NcclGroup] = {}
        self.ranks_per_node = self._count_ranks_per_node(timeout_seconds)
        self.lane = make_lane(self.device)

    @functools.cached_property
    def background_group(self) -> Any:
        """A second host group, for a thread that talks while training does. Collective."""
        return new_host_group(timeouts.arrival_seconds())

    def link(self, hop: Hop, control: Control) -> Link:
        """The link that suits this job's backend. Collective."""
        if not self._uses_nccl:
            return GlooLink(hop, control, self.pool)
        if hop.ranks not in self._nccl_groups:
            self._nccl_groups[hop.ranks] = NcclGroup(hop, control.timeout_seconds)
        return NcclLink(hop, control, self.pool, self._nccl_groups[hop.ranks])

    def _count_ranks_per_node(self, timeout_seconds: float) -> int:
        control = Control(self.host_group, self.size, timeout_seconds)
        control.connect()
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


def current_world(timeout_seconds: float | None = None, *, even_if_failed: bool = False) -> World:
    """The process's world; a new one after its process group was replaced or its lane failed.

    Making one is collective, and waits for the other ranks for `timeout_seconds`.
    """
    global _world  # noqa: PLW0603
    if _world is not None:
        usable = even_if_failed or not _world.lane.failure
        if usable and _world.default_group is dist.group.WORLD:
            return _world
        _world.lane.close()
        _world = None
    init_distributed()
    _world = World(timeout_seconds or timeouts.arrival_seconds())
    return _world
