"""Moving bytes over one hop. Only queued jobs call a link: see Note [Transfers]."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from zeropp.comm import stopwatch
from zeropp.comm.control import Control
from zeropp.comm.pool import Pool
from zeropp.comm.transfer import Exchange, Transfer
from zeropp.plan.grid import Ranks
from zeropp.plan.topology import Hop

Rows = Sequence[Tensor]  # one for each peer
Messages = Sequence[tuple[int, Tensor]]  # each a peer's position in the hop, and a tensor


class Link(ABC):
    """The ranks of one hop. A flat buffer is cut into equal rows, one for each member."""

    def __init__(self, hop: Hop, row: Ranks, control: Control, pool: Pool) -> None:
        self.hop, self._control, self._pool = hop, control, pool
        self.members = [row[place] for place in hop.ranks]  # torch's global ranks
        self.bytes_sent = 0  # of weights and gradients; broadcasts are not counted
        self.cargo: stopwatch.Cargo = "state"

    @property
    def channel(self) -> stopwatch.Channel:
        return stopwatch.Channel(self.cargo, self.hop.crosses_nodes)

    def all_gather(self, buffer: Tensor, own: Tensor, counted: bool = True) -> Transfer[None]:
        """Fill each row of `buffer` with its member's `own`, which may be a view of that row."""
        yield Exchange(self._all_gather, self.channel, (buffer, own))
        if counted:
            self._count(own.nbytes)

    def all_to_all(self, outgoing: Rows) -> Transfer[Tensor]:
        """Send one row to each peer; returns a row from each."""
        numel, dtype = outgoing[0].numel(), outgoing[0].dtype
        incoming = self._pool.take(len(outgoing) * numel, dtype).view(-1, numel)
        yield Exchange(self._all_to_all, self.channel, (outgoing, incoming.unbind()))
        self._count(numel * dtype.itemsize)
        return incoming

    def reduce_scatter(self, values: Tensor) -> Transfer[tuple[Tensor, Tensor | None]]:
        """Return this rank's row of `values`, and the peers' terms that are yet to be added."""
        rows = list(values.chunk(self.hop.size))
        own = rows.pop(self.hop.position)
        return own, (yield from self.all_to_all(rows))

    def exchange(self, sends: Messages, receives: Messages) -> None:
        """Send and receive messages of any sizes. Sender and receiver list them in one order."""
        with stopwatch.sending(self.channel):
            if sends or receives:
                self._send_and_receive(sends, receives)
                self.bytes_sent += sum(message.nbytes for _, message in sends)

    @abstractmethod
    def broadcast(self, buffer: Tensor, source: int) -> None:
        """Overwrite `buffer` with the buffer of the member at position `source`."""

    @abstractmethod
    def connect(self) -> None:
        """Set up whatever the backend would otherwise set up in the middle of training."""

    @abstractmethod
    def _all_gather(self, pairs: list[tuple[Tensor, Tensor]]) -> None: ...

    @abstractmethod
    def _all_to_all(self, pairs: list[tuple[Rows, Rows]]) -> None:
        """Each pair is the outgoing rows and the incoming ones."""

    @abstractmethod
    def _send_and_receive(self, sends: Messages, receives: Messages) -> None: ...

    def _count(self, row_bytes: int) -> None:
        self.bytes_sent += (self.hop.size - 1) * row_bytes


class HostLink(Link):
    """A link over gloo and shared memory.

    It sends point to point and in place, as gloo's own collectives copy, or send twice the bytes.
    A hop that crosses nodes uses the network, even where the nodes are simulated on one host.
    """

    def __init__(self, hop: Hop, row: Ranks, control: Control, pool: Pool) -> None:
        super().__init__(hop, row, control, pool)
        self._peers = [self.members[peer] for peer in hop.peers]

    def connect(self) -> None:
        self._control.connect(self._peers)

    def broadcast(self, buffer: Tensor, source: int) -> None:
        # Each round doubles the members that have the values. They are numbered from the source.
        size, ranks = self.hop.size, self.members
        own = (self.hop.position - source) % size
        for have in (2**power for power in range((size - 1).bit_length())):
            if own < have and own + have < size:
                self._exchange([(ranks[(source + own + have) % size], buffer.cpu())], [])
            elif have <= own < 2 * have:
                self._exchange([], [(ranks[(source + own - have) % size], buffer)])

    def _all_gather(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        messages: list[tuple[Rows, Rows]] = []
        for buffer, own in pairs:
            rows = list(buffer.chunk(self.hop.size))
            if (place := rows.pop(self.hop.position)).data_ptr() != own.data_ptr():
                place.copy_(own)
            messages.append(([own.cpu()] * len(rows), rows))
        self._all_to_all(messages)

    def _all_to_all(self, pairs: list[tuple[Rows, Rows]]) -> None:
        sends: list[tuple[int, Tensor]] = []
        receives: list[tuple[int, Tensor]] = []
        for outgoing, incoming in pairs:
            sends += [(peer, row.cpu()) for peer, row in zip(self._peers, outgoing, strict=True)]
            receives += zip(self._peers, incoming, strict=True)
        self._exchange(sends, receives)

    def _send_and_receive(self, sends: Messages, receives: Messages) -> None:
        ranks = self.members
        self._exchange(
            [(ranks[peer], message.cpu()) for peer, message in sends],
            [(ranks[peer], message) for peer, message in receives],
        )

    def _exchange(
        self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]
    ) -> None:
        # Only host memory can be sent and received. On CPU ranks nothing is copied here.
        landings = [
            (peer, row if row.is_cpu else torch.empty_like(row, device="cpu"))
            for peer, row in receives
        ]
        self._control.exchange(sends, landings, by_network=self.hop.crosses_nodes)
        for (_, row), (_, landed) in zip(receives, landings, strict=True):
            if row is not landed:
                row.copy_(landed)
