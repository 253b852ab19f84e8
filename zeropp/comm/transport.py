"""Moving bytes over one hop, in the way that suits the backend. Only lane jobs call these."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zeropp.comm.control import Control
from zeropp.comm.topology import Hop


class GlooTransport:
    """Point to point and in place: gloo's own collectives copy, or send twice the bytes."""

    def __init__(self, control: Control) -> None:
        self._control = control

    def connect(self, hop: Hop) -> None:
        """Every pair of ranks is connected already."""

    def all_gather(self, hop: Hop, rows: Tensor) -> None:
        """Fill every member's row of `rows` from that member."""
        self._swap(hop, [rows[hop.position]] * (hop.size - 1), [rows[peer] for peer in hop.peers])

    def all_to_all(self, hop: Hop, outgoing: Tensor, incoming: Tensor) -> None:
        """Both have one row for each peer."""
        self._swap(hop, outgoing.unbind(), incoming.unbind())

    def scatter_terms(self, hop: Hop, rows: Tensor, take: Any) -> tuple[Tensor, Tensor | None]:
        """This rank's row and the peers' terms still to be added to it."""
        incoming = take((hop.size - 1) * rows.shape[1], rows.dtype).view(hop.size - 1, -1)
        self._swap(hop, [rows[peer] for peer in hop.peers], incoming.unbind())
        return rows[hop.position], incoming

    def broadcast(self, tensor: Tensor, source: int) -> None:
        dist.broadcast(tensor, source, group=self._control.group)

    def _swap(self, hop: Hop, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        ranks = [hop.ranks[peer] for peer in hop.peers]
        # gloo's send and recv take host memory only; on CPU nothing is copied here.
        landing = [row if row.is_cpu else torch.empty_like(row, device="cpu") for row in incoming]
        self._control.exchange(
            zip(ranks, [row.cpu() for row in outgoing], strict=True),
            zip(ranks, landing, strict=True),
        )
        for row, landed in zip(incoming, landing, strict=True):
            if row is not landed:
                row.copy_(landed)


def _collective(name: str, before_torch_2_13: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, before_torch_2_13)


class NcclTransport:
    """The backend's own collectives. They return once queued, ordered on the current stream."""

    def __init__(self) -> None:
        # Groups of our own keep the lane's order apart from the user's collectives.
        self._everyone = dist.new_group()
        self._groups: dict[range, Any] = {range(dist.get_world_size()): self._everyone}

    def connect(self, hop: Hop) -> None:
        """Make the groups of this hop; every rank must, in one order."""
        if hop.ranks not in self._groups:
            stride, reach = hop.ranks.step, hop.ranks.step * hop.size
            firsts = [rank for rank in range(dist.get_world_size()) if rank % reach < stride]
            members = [list(range(first, first + reach, stride)) for first in firsts]
            self._groups[hop.ranks], _ = dist.new_subgroups_by_enumeration(members)

    def all_gather(self, hop: Hop, rows: Tensor) -> None:
        gather = _collective("all_gather_single", "all_gather_into_tensor")
        gather(rows.view(-1), rows[hop.position], group=self._groups[hop.ranks])

    def all_to_all(self, hop: Hop, outgoing: Tensor, incoming: Tensor) -> None:
        counts = [int(position != hop.position) for position in range(hop.size)]
        dist.all_to_all_single(incoming, outgoing, counts, counts, group=self._groups[hop.ranks])

    def scatter_terms(self, hop: Hop, rows: Tensor, take: Any) -> tuple[Tensor, Tensor | None]:
        total = take(rows.shape[1], rows.dtype)
        reduce_scatter = _collective("reduce_scatter_single", "reduce_scatter_tensor")
        reduce_scatter(total, rows.view(-1), group=self._groups[hop.ranks])
        return total, None

    def broadcast(self, tensor: Tensor, source: int) -> None:
        dist.broadcast(tensor, source, group=self._everyone)


Transport = GlooTransport | NcclTransport


def make_transport(control: Control, device: torch.device) -> Transport:
    if device.type == "cuda" and "nccl" in dist.get_backend_config():
        return NcclTransport()
    return GlooTransport(control)
