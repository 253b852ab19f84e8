"""The links of GPU ranks: NCCL's own collectives, which return once they are queued.

Note [Sums are made in fp32]
NCCL's reduce-scatter adds in the dtype that it carries, so two fp16 gradients of 40,000 overflow,
and a bf16 sum is rounded again at every rank of the ring. So 16-bit terms are only *moved*, by an
all-to-all of as many bytes, and our kernel adds them in fp32. The result is then the same on NCCL
and on gloo.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zeropp import torch_private
from zeropp.comm.control import Control
from zeropp.comm.deadline import first_line, if_only_slow, within
from zeropp.comm.links import Link, Messages, Rows
from zeropp.comm.pool import Pool
from zeropp.comm.transfer import Exchange, Transfer
from zeropp.errors import RankError
from zeropp.plan.grid import Grid, Ranks
from zeropp.plan.topology import Hop

# torch's watchdog kills the process, so it must leave our own timeout the time to name the cause.
_WATCHDOG_GRACE_SECONDS = 30
_ABORT_SECONDS = 10


class NcclGroup:
    """An NCCL process group. It holds device memory, so all engines of a process share it."""

    def __init__(self, make: Callable[[], Any], timeout_seconds: float) -> None:
        self.group = _start_nccl(timeout_seconds, make)
        self._timeout_seconds: float | None = None

    @staticmethod
    def of_hop(hop: Hop, grid: Grid, timeout_seconds: float) -> "NcclGroup":
        # A process group of our own, even for a hop of all ranks, keeps the queue's order of
        # collectives apart from the user's. torch wants every rank to list all the hop's subgroups.
        stride, reach = hop.ranks.step, hop.ranks.step * hop.size
        firsts = [place for place in range(grid.data_size) if place % reach < stride]
        members = [list(row[first::stride][: hop.size]) for row in grid.rows for first in firsts]
        return NcclGroup(lambda: dist.new_subgroups_by_enumeration(members)[0], timeout_seconds)

    @staticmethod
    def in_order(places: list[int], grid: Grid, timeout_seconds: float) -> "NcclGroup":
        """Return a process group of this rank's row, numbered in the order of `places`."""

        def make() -> Any:
            rows = [[row[place] for place in places] for row in grid.rows]
            return list(map(torch_private.new_group_in_order, rows))[grid.model_rank]

        return NcclGroup(make, timeout_seconds)

    def with_timeout(self, seconds: float) -> Any:
        """Return the process group, with torch's timeout set a little above `seconds`."""
        if seconds != self._timeout_seconds:
            allowed = timedelta(seconds=seconds + _WATCHDOG_GRACE_SECONDS)
            torch_private.set_group_timeout(self.group, allowed)
            self._timeout_seconds = seconds
        return self.group


def abort(groups: Iterable[NcclGroup], device: torch.device) -> None:
    """End the collectives that will never finish, so that the GPU and the host can go on."""
    backends = [each.group for each in groups]
    with contextlib.suppress(RuntimeError):  # the error that led here says more
        within(_ABORT_SECONDS, lambda: torch_private.abort_groups(backends, device))


class NcclLink(Link):
    def __init__(
        self, hop: Hop, row: Ranks, control: Control, pool: Pool, group: NcclGroup
    ) -> None:
        super().__init__(hop, row, control, pool)
        self._shared_group = group

    @property
    def _group(self) -> Any:
        return self._shared_group.with_timeout(self._control.timeout_seconds)

    def connect(self) -> None:
        # NCCL makes a communicator at its first collective, and its buffers for each pair of
        # ranks at their first message. Do both now, since by backward the device may be full.
        rows = torch.zeros(2, self.hop.size, 1, device=self._pool.device)
        _start_nccl(self._control.timeout_seconds, lambda: self._send_first_messages(rows))

    def _send_first_messages(self, rows: Tensor) -> None:
        self._all_gather([(rows[0].view(-1), rows[1, 0])])
        self._all_to_all([(rows[0, 1:].unbind(), rows[1, 1:].unbind())])

    def reduce_scatter(self, values: Tensor) -> Transfer[tuple[Tensor, Tensor | None]]:
        if values.dtype != torch.float32:  # see Note [Sums are made in fp32]
            return (yield from super().reduce_scatter(values))
        total = self._pool.take(values.numel() // self.hop.size, values.dtype)
        yield Exchange(self._reduce_scatter, (total, values))
        self._count(total.nbytes)
        return total, None

    def broadcast(self, buffer: Tensor, source: int) -> None:
        dist.broadcast(buffer, self.members[source], group=self._group)

    def _all_gather(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        self._launch(torch_private.all_gather, pairs)

    def _reduce_scatter(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        self._launch(torch_private.reduce_scatter, pairs)

    def _all_to_all(self, pairs: list[tuple[Rows, Rows]]) -> None:
        own = self.hop.position

        def with_own(rows: Rows, nothing: Tensor) -> list[Tensor]:
            return [*rows[:own], nothing, *rows[own:]]  # torch wants a row for this rank too

        calls = []
        for outgoing, incoming in pairs:
            nothing = outgoing[0][:0]
            calls.append((with_own(incoming, nothing), with_own(outgoing, nothing)))
        self._launch(torch_private.all_to_all, calls)

    def _send_and_receive(self, sends: Messages, receives: Messages) -> None:
        group = self._group
        with torch_private.coalescing(group, self._pool.device):
            for peer, message in sends:
                torch_private.send(group, message, peer)
            for peer, message in receives:
                torch_private.receive(group, message, peer)

    def _launch(self, collective: Callable[..., None], calls: Sequence[tuple[Any, Any]]) -> None:
        """Launch all `calls`, each an output and an input, as one NCCL kernel."""
        group = self._group
        if len(calls) == 1:
            collective(group, *calls[0])
            return
        with torch_private.coalescing(group, self._pool.device):
            for call in calls:
                collective(group, *call)


class FlatLink(NcclLink):
    """All the hops of a chain in one call, so that NVLink and the network work at the same time.

    Its communicator numbers the ranks by the slices that they own, so no buffer needs reordering.
    """

    def __init__(
        self,
        hop: Hop,
        row: Ranks,
        control: Control,
        pool: Pool,
        group: NcclGroup,
        chain: Sequence[Link],
    ) -> None:
        super().__init__(hop, row, control, pool, group)
        self._chain = chain

    def _send_first_messages(self, rows: Tensor) -> None:
        # An all-to-all would connect every pair of ranks.
        self._all_gather([(rows[0].view(-1), rows[1, 0])])

    def _count(self, row_bytes: int) -> None:
        """NCCL does not report its bytes by link, so count what the hops would have sent."""
        for link in reversed(self._chain):
            link._count(row_bytes)
            row_bytes *= link.hop.size


def _start_nccl(seconds: float, call: Callable[[], Any]) -> Any:
    """Make a `call` that connects NCCL, or raise `RankError` after `seconds`.

    NCCL blocks the host while it connects, and torch's watchdog sees only queued collectives.
    """
    try:
        return within(seconds, call)
    except dist.DistError as error:
        raise RankError(
            f"NCCL could not connect the ranks: {first_line(error)}\nSet NCCL_DEBUG=WARN to see "
            f"why, and let each rank see all the GPUs of its node. {if_only_slow(seconds)}"
        ) from error
