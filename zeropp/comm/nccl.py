"""The links of GPU ranks: NCCL's own collectives, which return once they are queued.

Note [Sums are made in fp32]
NCCL's reduce-scatter adds in the dtype that it carries, so two fp16 gradients of 40,000 overflow,
and a bf16 sum is rounded again at every rank of the ring. So 16-bit terms are only *moved*, by an
all-to-all of as many bytes, and our kernel adds them in fp32. The result is then the same on NCCL
and on gloo. Only `zeropp.flat_bf16_sums` gives that up.

Note [Connecting pairs]
NCCL's collectives need buffers only for a rank's neighbours in a ring. Sends and all-to-alls need
them for every peer, which on a node of eight GPUs can be gigabytes. So a link connects its pairs
only if it needs them: in `initialize` if gradients will cross that way, and otherwise at first use.
"""

import functools
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zeropp import log, torch_private
from zeropp.comm import packing
from zeropp.comm.bootstrap import local_device
from zeropp.comm.control import Control
from zeropp.comm.deadline import all_within, connect_nccl_within, first_line
from zeropp.comm.links import Link, Messages, Rows
from zeropp.comm.pool import Pool
from zeropp.comm.transfer import Exchange, Transfer
from zeropp.errors import UsageError
from zeropp.plan.grid import Grid, Ranks
from zeropp.plan.topology import Hop

# torch's watchdog kills the process, so it must leave our own timeout the time to name the cause.
_WATCHDOG_GRACE_SECONDS = 30
_ABORT_SECONDS = 10


class NcclGroup:
    """An NCCL process group. It holds device memory, so all engines of a process share it."""

    def __init__(self, members: list[int], timeout_seconds: float) -> None:
        """Collective: each rank of the job lists its own group's `members`, in their order."""
        device, bound = local_device(), dist.group.WORLD.bound_device_id  # type: ignore[union-attr]
        if bound not in (None, device):
            raise UsageError(
                f"This rank trains on {device}, but torch.distributed was started on {bound}. "
                f"Pass device_id=torch.device('{device}') to init_process_group, or set LOCAL_RANK "
                "to the number of the rank's GPU."
            )
        make = functools.partial(torch_private.new_own_group, members, device)
        self.group = connect_nccl_within(timeout_seconds, make)
        self.has_pairs = False  # see Note [Connecting pairs]
        self._timeout_seconds: float | None = None

    @staticmethod
    def of_hop(hop: Hop, grid: Grid, timeout_seconds: float) -> "NcclGroup":
        # A process group of our own, even for a hop of all ranks, keeps the queue's order of
        # collectives apart from the user's.
        return NcclGroup.in_order(hop.ranks, grid, timeout_seconds)

    @staticmethod
    def in_order(places: Iterable[int], grid: Grid, timeout_seconds: float) -> "NcclGroup":
        """Return a process group of this rank's row, numbered in the order of `places`."""
        return NcclGroup([grid.row[place] for place in places], timeout_seconds)

    def with_timeout(self, seconds: float) -> Any:
        """Return the process group, with torch's timeout set a little above `seconds`."""
        if seconds != self._timeout_seconds:
            allowed = timedelta(seconds=seconds + _WATCHDOG_GRACE_SECONDS)
            torch_private.set_group_timeout(self.group, allowed)
            self._timeout_seconds = seconds
        return self.group


def abort(groups: Iterable[NcclGroup]) -> None:
    """End the collectives that will never finish, so that the GPU and the host can go on.

    The aborts run side by side, since NCCL's abort of one group may wait for a kernel of another.
    """
    try:
        all_within(_ABORT_SECONDS, [each.group.abort for each in groups])
    except Exception as error:  # it must not replace the error that led here, which says more
        log.logger.warning(f"NCCL's collectives could not be aborted: {first_line(error)}")


class NcclLink(Link):
    _SUMMED: tuple[torch.dtype, ...] = (torch.float32,)  # see Note [Sums are made in fp32]

    def __init__(
        self, hop: Hop, row: Ranks, control: Control, pool: Pool, group: NcclGroup
    ) -> None:
        super().__init__(hop, row, control, pool)
        self._shared_group = group

    @property
    def _group(self) -> Any:
        return self._shared_group.with_timeout(self._control.timeout_seconds)

    def connect(self) -> None:
        # NCCL takes a communicator's buffers at its first collective. Make that now, since by
        # backward the device may be full.
        rows = torch.zeros(2, self.hop.size, device=self._pool.device)
        first = functools.partial(self._all_gather, [(rows[0], rows[1, :1])])
        connect_nccl_within(self._control.timeout_seconds, first)

    def connect_pairs(self) -> None:
        """See Note [Connecting pairs]. Collective among the link's members."""
        if self._shared_group.has_pairs:
            return

        def first_messages() -> None:
            torch.cuda.empty_cache()  # NCCL cannot take the memory that torch has cached
            outgoing, incoming = torch.zeros(2, self.hop.size, 1, device=self._pool.device)
            torch_private.all_to_all(self._group, [*incoming], [*outgoing])

        connect_nccl_within(self._control.timeout_seconds, first_messages)
        self._shared_group.has_pairs = True

    def exchange(self, sends: Messages, receives: Messages) -> None:
        self.connect_pairs()  # also on a member that has no message this time
        super().exchange(sends, receives)

    def reduce_scatter(self, values: Tensor) -> Transfer[tuple[Tensor, Tensor | None]]:
        if values.dtype not in self._SUMMED:
            return (yield from super().reduce_scatter(values))
        total = self._pool.take(values.numel() // self.hop.size, values.dtype)
        yield Exchange(self._reduce_scatter, self.channel, (total, values))
        self._count(total.nbytes)
        return total, None

    def broadcast(self, buffer: Tensor, source: int) -> None:
        dist.broadcast(buffer, self.members[source], group=self._group)

    def _all_gather(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        launch = functools.partial(torch_private.all_gather, self._group)
        packing.all_gather(launch, pairs, self.hop.size)

    def _reduce_scatter(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        launch = functools.partial(torch_private.reduce_scatter, self._group)
        packing.reduce_scatter(launch, pairs, self.hop.size)

    def _all_to_all(self, pairs: list[tuple[Rows, Rows]]) -> None:
        self.connect_pairs()
        own, peers = self.hop.position, self.hop.peers
        if len(pairs) > 1:  # sends and receives are the only calls that every back end coalesces
            sends = [each for rows, _ in pairs for each in zip(peers, rows, strict=True)]
            receives = [each for _, rows in pairs for each in zip(peers, rows, strict=True)]
            self._send_and_receive(sends, receives)
            return
        [(outgoing, incoming)] = pairs
        nothing = outgoing[0][:0]  # torch wants a row for this rank too
        lists = ([*rows[:own], nothing, *rows[own:]] for rows in (incoming, outgoing))
        torch_private.all_to_all(self._group, *lists)

    def _send_and_receive(self, sends: Messages, receives: Messages) -> None:
        group = self._group
        with torch_private.coalescing(group, self._pool.device):
            for peer, message in sends:
                torch_private.send(group, message, peer)
            for peer, message in receives:
                torch_private.receive(group, message, peer)


class FlatLink(NcclLink):
    """All the hops of a chain in one call, so that NVLink and the network work at the same time.

    Its communicator numbers the ranks by the slices that they own, so no buffer needs reordering.
    """

    _SUMMED = (torch.float32, torch.bfloat16)  # a `Reducer` gives it bf16 only if the config asks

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

    def _count(self, row_bytes: int) -> None:
        """NCCL does not report its bytes by link, so count what the hops would have sent."""
        for link in reversed(self._chain):
            link._count(row_bytes)
            row_bytes *= link.hop.size
