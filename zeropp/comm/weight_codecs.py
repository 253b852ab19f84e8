"""How weights are all-gathered: exactly, quantized, or as quantized changes to a replica.

Weights are encoded once, by the rank that has the shard, and the message crosses every hop as it
is. That rank decodes its own message like everyone else, so all ranks end with the same bits. Only
queued jobs call `all_gather`.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from zeropp.comm.mesh import Mesh
from zeropp.comm.transfer import Transfer
from zeropp.formats import message_bytes
from zeropp.ops import partition
from zeropp.plan.policy import Encoding


class WeightCodec(ABC):
    reads_output = False  # whether `out` must hold the values of the last all-gather

    @abstractmethod
    def all_gather(self, mesh: Mesh, own: Tensor, out: Tensor) -> Transfer[None]:
        """Fill `out`, on the device, from every rank's `own` part, which may be on the host."""


class ExactWeights(WeightCodec):
    def all_gather(self, mesh: Mesh, own: Tensor, out: Tensor) -> Transfer[None]:
        return mesh.all_gather(out, own)


class QuantizedWeights(WeightCodec):
    def __init__(self, bits: int) -> None:
        self._bits = bits

    def all_gather(self, mesh: Mesh, own: Tensor, out: Tensor) -> Transfer[None]:
        size = message_bytes(own.numel(), self._bits)
        messages = mesh.world.pool.take(mesh.shards * size, torch.uint8)
        base = mesh.own_part(out) if self.reads_output else None
        own = own.to(out.device, non_blocking=True)
        partition.encode(own, mesh.own_part(messages), self._bits, base=base)
        yield from mesh.all_gather(messages)
        partition.decode(messages.view(mesh.shards, -1), out, self._bits, add=self.reads_output)


class WeightDeltas(QuantizedWeights):
    """`out` is a replica from the last all-gather, and only its difference from `own` travels.

    What quantization loses stays in that difference, so the next message makes up for it.
    """

    reads_output = True


EXACT_WEIGHTS = ExactWeights()


def make_weight_codec(encoding: Encoding) -> WeightCodec:
    if encoding.bits is None:
        return EXACT_WEIGHTS
    return WeightDeltas(encoding.bits) if encoding.delta else QuantizedWeights(encoding.bits)
