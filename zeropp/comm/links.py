"""Moving bytes over one hop, in the way that suits the backend. Only lane jobs call a link.

Note [Sums are made in fp32]
NCCL's reduce-scatter adds in the dtype that it carries, so two fp16 gradients of 40,000 overflow,
and a bf16 sum is rounded again at every rank of the ring. So 16-bit terms are only *moved*, by an
all-to-all of as many bytes, and our kernel adds them in fp32. The result is then the same on NCCL
and on gloo.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zeropp import torch_private
from zeropp.comm.control import Control
from zeropp.comm.deadline import first_line, if_only_slow, within
from zeropp.comm.pool import Pool
from zeropp.errors import RankError
from zeropp.plan.topology import Hop


class Link(ABC):
    """The ranks of one hop. A buffer is cut into equal rows, one for each member."""

    def __init__(self, hop: Hop, control: Control, pool: Pool) -> None:
        self.hop, self._control, self._pool = hop, control, pool
        self.bytes_sent = 0  # of weights and gradients; broadcasts are not counted

    def all_gather(self, buffer: Tensor) -> None:
        """Fill every member's row of `buffer` from that member."""
        rows = buffer.view(self.hop.size, -1)
        self._all_gather(rows)
        self._count(rows[0])

    def all_to_all(self, outgoing: Sequence[Tensor]) -> Tensor:
        """Send one row to each peer; returns a row from each."""
        numel, dtype = outgoing[0].numel(), outgoing[0].dtype
        incoming = self._pool.take(len(outgoing) * numel, dtype).view(-1, numel)
        self._all_to_all(outgoing, incoming.unbind())
        self._count(outgoing[0])
        return incoming

    def reduce_scatter(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """This rank's row of `values`, and the peers' terms that are still to be added to it."""
        rows = values.view(self.hop.size, -1)
        return rows[self.hop.position], self.all_to_all([rows[peer] for peer in self.hop.peers])

    @abstractmethod
    def broadcast(self, buffer: Tensor, source: int) -> None:
        """Overwrite `buffer` with that of the member at position `source`."""

    @abstractmethod
    def connect(self) -> None:
        """Set up whatever the backend would otherwise set up in the middle of training."""

    @abstractmethod
    def _all_gather(self, rows: Tensor) -> None: ...

    @abstractmethod
    def _all_to_all(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None: ...

    def _count(self, row: Tensor) -> None:
        self.bytes_sent += (self.hop.size - 1) * row.nbytes


class GlooLink(Link):
    """Point to point and in place: gloo's own collectives copy, or send twice the bytes."""

    def connect(self) -> None:
        self._control.connect(self.hop.ranks[peer] for peer in self.hop.peers)

    def broadcast(self, buffer: Tensor, source: int) -> None:
        # Each round doubles the members that have the values. They are numbered from the source.
        size = self.hop.size
        own = (self.hop.position - source) % size
        for have in (2**power for power in range((size - 1).bit_length())):
            if own < have and own + have < size:
                self._exchange([((source + own + have) % size, buffer)], [])
            elif have <= own < 2 * have:
                self._exchange([], [((source + own - have) % size, buffer)])

    def _all_gather(self, rows: Tensor) -> None:
        own = rows[self.hop.position].cpu()
        self._all_to_all([own] * (self.hop.size - 1), [rows[peer] for peer in self.hop.peers])

    def _all_to_all(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        peers = self.hop.peers
        self._exchange([*zip(peers, outgoing, strict=True)], [*zip(peers, incoming, strict=True)])

    def _exchange(
        self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]
    ) -> None:
        # gloo sends and receives host memory only. On CPU ranks nothing is copied here.
        ranks = self.hop.ranks
        landings = [
            (ranks[peer], row if row.is_cpu else torch.empty_like(row, device="cpu"))
            for peer, row in receives
        ]
        self._control.exchange([(ranks[peer], row.cpu()) for peer, row in sends], landings)
        for (_, row), (_, landed) in zip(receives, landings, strict=True):
            if row is not landed:
                row.copy_(landed)


class NcclGroup:
    """The NCCL group of one hop. It holds device memory, so all engines of a process share it."""

    def __init__(self, hop: Hop, timeout_seconds: float) -> None:
        # A group of our own, even for a hop of all ranks, keeps the lane's order of collectives
        # apart from the user's. torch wants every rank to list the groups of all the others too.
        stride, reach = hop.ranks.step, hop.ranks.step * hop.size
        firsts = [rank for rank in range(dist.get_world_size()) if rank % reach < stride]
        members = [list(range(first, first + reach, stride)) for first in firsts]
        self._group, _ = _start_nccl(
            timeout_seconds, lambda: dist.new_subgroups_by_enumeration(members)
        )
        self._timeout_seconds: float | None = None

    def with_timeout(self, seconds: float) -> Any:
        """The group, whose watchdog will allow the next collectives this long."""
        if seconds != self._timeout_seconds:
            torch_private.set_group_timeout(self._group, timedelta(seconds=seconds))
            self._timeout_seconds = seconds
        return self._group


class NcclLink(Link):
    """The backend's own collectives. They return once queued, ordered on the current stream."""

    def __init__(self, hop: Hop, control: Control, pool: Pool, group: NcclGroup) -> None:
        super().__init__(hop, control, pool)
        self._shared_group = group

    @property
    def _group(self) -> Any:
        return self._shared_group.with_timeout(self._control.timeout_seconds)

    def connect(self) -> None:
        # NCCL makes a communicator at its first collective, and its buffers for each pair of
        # ranks at their first message. Left until backward, that meets a full device.
        rows = torch.zeros(2, self.hop.size, 1, device=self._pool.device)

        def send_first_messages() -> None:
            self._all_gather(rows[0])
            self._all_to_all(rows[0, 1:].unbind(), rows[1, 1:].unbind())

        _start_nccl(self._control.timeout_seconds, send_first_messages)

    def reduce_scatter(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        if values.dtype != torch.float32:  # see Note [Sums are made in fp32]
            return super().reduce_scatter(values)
        total = self._pool.take(values.numel() // self.hop.size, values.dtype)
        reduce_scatter = _collective("reduce_scatter_single", "reduce_scatter_tensor")
        reduce_scatter(total, values, group=self._group)
        self._count(total)
        return total, None

    def broadcast(self, buffer: Tensor, source: int) -> None:
        dist.broadcast(buffer, self.hop.ranks[source], group=self._group)

    def _all_gather(self, rows: Tensor) -> None:
        all_gather = _collective("all_gather_single", "all_gather_into_tensor")
        all_gather(rows.view(-1), rows[self.hop.position], group=self._group)

    def _all_to_all(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        own, nothing = self.hop.position, outgoing[0][:0]  # torch wants a row for this rank too
        dist.all_to_all(
            [*incoming[:own], nothing, *incoming[own:]],
            [*outgoing[:own], nothing, *outgoing[own:]],
            group=self._group,
        )


def _start_nccl(seconds: float, call: Callable[[], Any]) -> Any:
    """NCCL blocks the host while it connects, and torch's watchdog sees only queued collectives."""
    try:
        return within(seconds, call)
    except dist.DistError as error:
        raise RankError(
            f"NCCL could not connect the ranks: {first_line(error)}\nSet NCCL_DEBUG=WARN to see "
            f"why, and let each rank see all the GPUs of its node. {if_only_slow(seconds)}"
        ) from error


def _collective(name: str, before_torch_2_13: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, before_torch_2_13)
