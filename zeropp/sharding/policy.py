"""What a stage means: how far each kind of data is sharded, where it lives and how it travels.

Depths count hops (Note [Hops]): depth 0 is the whole buffer, and the full chain a rank's shard.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from zeropp.comm.topology import Hops, depth_within
from zeropp.config import Config


@dataclass(frozen=True)
class Place:
    """Where long-lived buffers are. Data at a `remote` place is copied to and from compute."""

    device: torch.device
    remote: bool = False
    pinned: bool = False

    def zeros(self, numel: int, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            return torch.zeros(numel, dtype=dtype, device=self.device, pin_memory=self.pinned)


def has_own_memory(device: torch.device) -> bool:
    """Whether offloading from `device` means copying."""
    return device.type != "cpu"


def choose_place(device: torch.device, offload: str, pin_memory: bool) -> Place:
    if offload == "none" or not has_own_memory(device):
        return Place(device)
    return Place(torch.device("cpu"), remote=True, pinned=pin_memory and device.type == "cuda")


@dataclass(frozen=True)
class Policy:
    releases: bool  # whether weights leave the parameters between uses
    owned_depth: int  # masters, optimizer state and summed gradients
    kept_depth: int  # the working weights between uses
    held_depth: int  # how far gradients go before the last micro-batch
    publish_bits: int | None  # from masters to the kept weights, once a step
    publish_deltas: bool
    gather_bits: int | None  # from the kept weights to the parameters, at each use
    quantize_frozen: bool
    weights_place: Place
    optimizer_place: Place


def choose_policy(config: Config, hops: Hops, ranks_per_node: int, device: torch.device) -> Policy:
    zero, delta_bits = config.zero_optimization, config.zeropp.weight_delta_bits
    inside_node = depth_within(hops, ranks_per_node)
    owned_depth = len(hops) if zero.stage else 0

    if zero.stage < 3:
        kept_depth = 0
    elif zero.zero_hpz_partition_size > 1:
        kept_depth = depth_within(hops, zero.zero_hpz_partition_size)
    else:
        kept_depth = inside_node if delta_bits else owned_depth

    if zero.stage < 2:
        held_depth = 0
    else:
        held_depth = inside_node if config.zeropp.cross_node_every == "step" else owned_depth

    # Weights are quantized once: on the way into a replica if there is one, else at each use.
    has_replica = kept_depth < owned_depth
    weight_bits = 8 if zero.zero_quantized_weights and hops else None
    weights, optimizer = zero.offload_param, zero.offload_optimizer
    return Policy(
        releases=zero.stage == 3,
        owned_depth=owned_depth,
        kept_depth=kept_depth,
        held_depth=held_depth,
        publish_bits=(delta_bits or weight_bits) if has_replica else None,
        publish_deltas=has_replica and delta_bits is not None,
        gather_bits=None if has_replica else weight_bits,
        quantize_frozen=zero.stage == 3 and zero.zero_quantized_nontrainable_weights,
        weights_place=choose_place(device, weights.device, weights.pin_memory),
        optimizer_place=choose_place(device, optimizer.device, optimizer.pin_memory),
    )
