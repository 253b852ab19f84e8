"""Summing gradients over ranks: encode, all-to-all, decode and sum, hop by hop."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zeropp.comm.network import Network
from zeropp.comm.topology import Hops, fan_out
from zeropp.config import Config
from zeropp.ops import quant
from zeropp.ops.quant import Feedback, Received


@dataclass(frozen=True)
class Codec:
    """How gradients cross one hop: exactly, in `bits`, or in `bits` with LoCo's `beta`."""

    bits: int | None = None
    beta: float | None = None


def choose_codecs(config: Config, hops: Hops) -> list[Codec]:
    """The slowest hops present take the fewest bits, and only those keep an error."""
    zero = config.zero_optimization
    if not zero.zero_quantized_gradients:
        return [Codec()] * len(hops)
    beta = zero.zeropp_loco_param.err_beta if zero.zeropp_loco_param else None
    slow = Codec(config.zeropp.gradient_bits, beta)
    inner = {"exact": Codec(), 8: Codec(8), 4: Codec(4, beta)}[config.zeropp.intra_node_bits]
    several_nodes = any(hop.crosses_nodes for hop in hops)
    return [inner if several_nodes and not hop.crosses_nodes else slow for hop in hops]


class Reducer:
    """Reduces one flat buffer, and keeps LoCo's errors for it. Only lane jobs call `reduce`."""

    def __init__(self, network: Network, codecs: list[Codec], numel: int, wire: torch.dtype):
        self._network, self._codecs, self.wire = network, codecs, wire
        self._take = network.world.pool.take
        device = network.world.device
        # The swizzle: a hop's message holds the peers' chunks, never the sender's own.
        self._orders = [
            torch.tensor(hop.peers, dtype=torch.int32, device=device) for hop in network.hops
        ]
        self.errors: dict[int, Tensor] = {}
        for depth, (hop, codec) in enumerate(zip(network.hops, codecs, strict=True)):
            if codec.beta is not None:
                row = quant.message_bytes(numel // fan_out(network.hops[: depth + 1]), 8)
                self.errors[depth] = torch.zeros(
                    hop.size - 1, row, dtype=torch.uint8, device=device
                )
        # What each stored error must be multiplied by, after changes of the loss scale.
        self.gains = torch.ones(len(codecs), dtype=torch.float64, device="cpu")

    def forget_errors(self) -> None:
        for error in self.errors.values():
            error.zero_()

    def reduce(self, values: Tensor, depths: range, out: Tensor, scale: float, add: bool) -> None:
        """Carry `values` over the hops at `depths`; `scale` times their sum lands in `out`."""
        received = None  # the sum so far is values + received: the next kernel does the adding
        for depth in depths:
            cross = self._cross_exactly if self._codecs[depth].bits is None else self._cross_coded
            values, received = cross(depth, values, received)
        quant.accumulate(values, out, received=received, scale=scale, add=add)

    def _cross_exactly(
        self, depth: int, values: Tensor, received: Received | None
    ) -> tuple[Tensor, Received | None]:
        if received is not None or values.dtype != self.wire:
            total = self._take(values.numel(), self.wire)
            quant.accumulate(values, total, received=received)
            values = total
        mine, terms = self._network.scatter_terms(self._network.hops[depth], values)
        return mine, None if terms is None else Received(terms, None)

    def _cross_coded(
        self, depth: int, values: Tensor, received: Received | None
    ) -> tuple[Tensor, Received | None]:
        hop, codec = self._network.hops[depth], self._codecs[depth]
        assert codec.bits is not None
        chunk = values.numel() // hop.size
        row = quant.message_bytes(chunk, codec.bits)
        outgoing = self._take((hop.size - 1) * row, torch.uint8).view(-1, row)
        feedback = None
        if codec.beta is not None:
            feedback = Feedback(self.errors[depth], codec.beta, float(self.gains[depth]))
            self.gains[depth] = 1.0
        order = self._orders[depth]
        quant.quantize(
            values, outgoing, codec.bits, hop.size, order, received=received, feedback=feedback
        )
        start = hop.position * chunk
        if received is None:
            mine = values[start : start + chunk]
        else:
            mine = self._take(chunk, torch.float32)
            quant.accumulate(values, mine, received=received, start=start)
        return mine, Received(self._network.swap_messages(hop, outgoing), codec.bits)
