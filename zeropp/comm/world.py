"""What all engines of a process share: the device, the lane and the links to the other ranks."""

import itertools
import math
import os
import socket
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from zeropp import log
from zeropp.comm.bootstrap import get_local_rank, init_distributed, local_device
from zeropp.comm.control import Control
from zeropp.comm.lane import make_lane
from zeropp.comm.pool import Pool
from zeropp.comm.transport import make_transport

Value = TypeVar("Value")


class LossScaling(NamedTuple):
    """What was done to a loss, which every engine whose model it runs through must know."""

    factor: float
    per_micro_batch: bool  # whether that includes dividing by the accumulation steps


class World:
    """One lane serves every engine, so each group sees its collectives in one order."""

    def __init__(self) -> None:
        self.default_group = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank = get_local_rank()
        self.device = local_device()
        self.pool = Pool(self.device)
        self.lane = make_lane(self.device)
        self.control = Control(self.lane)
        self.transport = make_transport(self.control, self.device)
        self.loss_scaling: LossScaling | None = None  # set while an engine runs a backward
        self.ranks_per_node = self._count_ranks_per_node()

    def share(self, what: str, value: Value) -> list[Value]:
        """Every rank's small `value`, by rank. `what` completes "waiting to ..." in errors."""

        def job() -> list[Any]:
            self.control.agree(what)
            values: list[Any] = [value] * self.size
            if self.size > 1:
                dist.all_gather_object(values, value, group=self.control.group)
            return values

        values: list[Value] = self.lane.run(job)
        return values

    def any(self, what: str, flag: bool) -> bool:
        return bool(self.lane.run(lambda: self.control.agree(what, flag)))

    def sum(self, what: str, values: list[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")

        def job() -> None:
            self.control.agree(what)
            dist.all_reduce(totals, group=self.control.group)

        if self.size > 1:
            self.lane.run(job)
        return totals.tolist()

    def broadcast(self, what: str, tensor: Tensor, source: int = 0) -> None:
        """Overwrite `tensor`, of any dtype, layout and device, with that of rank `source`."""
        if self.size == 1:
            return
        staged = tensor.detach().to(self.device).contiguous()

        def job() -> None:
            self.control.agree(f"{what} ({staged.numel()} values from rank {source})")
            if staged.numel():
                self.transport.broadcast(staged.view(-1).view(torch.uint8), source)

        self.lane.run(job)
        if staged.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(staged)

    def _count_ranks_per_node(self) -> int:
        nodes = self.share("start", (socket.gethostname(), os.environ.get("GROUP_RANK")))
        sizes = [len(list(ranks)) for _, ranks in itertools.groupby(nodes)]
        common = math.gcd(*sizes)
        if len(set(sizes)) > 1:
            log.warn_once(
                f"Nodes have unequal numbers of ranks ({sizes}), so every {common} count as one "
                "node. Results are the same, but more bytes cross nodes than with equal ones."
            )
        return common


_world: World | None = None


def current_world() -> World:
    """The process's world; a new one after its process group was replaced or its lane failed."""
    global _world  # noqa: PLW0603
    if _world is None or _world.default_group is not dist.group.WORLD or _world.lane.failure:
        if _world is not None:
            _world.lane.close()
        init_distributed()
        _world = World()
    return _world
