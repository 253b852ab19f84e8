"""One engine's chain of hops, and the bytes it has sent over them."""

from torch import Tensor

from zeropp.comm.topology import Hop, Hops, own_part, plan_hops
from zeropp.comm.world import World


class Network:
    def __init__(self, world: World, ranks_per_node: int | None = None, hpz_size: int = 1) -> None:
        self.world = world
        self.ranks_per_node = ranks_per_node or world.ranks_per_node
        self.hops = plan_hops(world.rank, world.size, self.ranks_per_node, hpz_size)
        self.bytes_inside_node = self.bytes_across_nodes = 0
        for hop in self.hops:
            world.transport.connect(hop)

    def spread(self, buffer: Tensor, hops: Hops) -> None:
        """Complete `buffer`, of which this rank has its own part. See Note [Hops]."""
        for depth, hop in reversed(list(enumerate(hops))):
            rows = own_part(buffer, hops[:depth]).view(hop.size, -1)
            self.world.transport.all_gather(hop, rows)
            self._count(hop, rows)

    def swap_messages(self, hop: Hop, outgoing: Tensor) -> Tensor:
        """Send a row to each peer; returns a row from each."""
        incoming = self.world.pool.take(outgoing.numel(), outgoing.dtype).view(outgoing.shape)
        self.world.transport.all_to_all(hop, outgoing, incoming)
        self._count(hop, outgoing)
        return incoming

    def scatter_terms(self, hop: Hop, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """This rank's chunk of `values`, and the peers' terms still to be added to it."""
        rows = values.view(hop.size, -1)
        self._count(hop, rows)
        return self.world.transport.scatter_terms(hop, rows, self.world.pool.take)

    def _count(self, hop: Hop, rows: Tensor) -> None:
        sent = (hop.size - 1) * rows.shape[1] * rows.element_size()
        if hop.crosses_nodes:
            self.bytes_across_nodes += sent
        else:
            self.bytes_inside_node += sent
