"""Gathering weights: encode, all-gather, decode. Only lane jobs call this."""

import torch
from torch import Tensor

from zeropp.comm.network import Network
from zeropp.comm.topology import Hops, fan_out, own_part
from zeropp.ops import partition
from zeropp.ops.quant import message_bytes


def gather(
    network: Network,
    own: Tensor,
    out: Tensor,
    hops: Hops,
    bits: int | None = None,
    *,
    delta: bool = False,
) -> None:
    """Fill `out` from every member's `own` values, exactly or in `bits`.

    With `delta`, `out` is a replica and only its distance from `own` travels. The owner decodes
    its own message like everyone else, so replicas stay bit-identical.
    """
    mine = own_part(out, hops)
    if bits is None:
        if mine.data_ptr() != own.data_ptr():
            mine.copy_(own, non_blocking=True)
        network.spread(out, hops)
        return
    members = fan_out(hops)
    messages = network.world.pool.take(members * message_bytes(own.numel(), bits), torch.uint8)
    own = own.to(out.device, non_blocking=True)
    partition.encode(own, own_part(messages, hops), bits, base=mine if delta else None)
    network.spread(messages, hops)
    partition.decode(messages.view(members, -1), out, bits, add=delta)
