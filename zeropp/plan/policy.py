"""What a config means: how far each kind of data is sharded, where it lives and how it travels.

Depths count hops (Note [Hops]): depth 0 is the whole buffer, and the full chain a rank's shard.

Note [Split buckets]
With expert or tensor parallelism, the first hops span a group of ranks that compute with different
parts of some weights. Those weights have buckets of their own, laid out so that what the first hops
leave to a rank is its part. Such a bucket is gathered and reduced only over the other hops, and its
parameters are never bound. In all else it is a bucket of the plain model's tensors, so optimizers
and a script's reads know nothing of the split.
- A packed tensor of experts has a bucket to itself, whose ranges are ranges of experts.
- A unit's split layers share one, with a *section* for each rank of the tensor group. A section has
  that rank's part of every tensor: see `SplitSlot`.
The other weights are sharded over all ranks as ever. So the group has no copies to drift apart.

No rank has all of a split weight at any stage, so stages 0 to 2 then release their parameters as
stage 3 does. Their working weights are as whole as ever, and so a gather of them sends nothing.
"""

import dataclasses
import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from zeropp import urls
from zeropp.config import Config
from zeropp.config.schema import Aio, LocalSteps, Offload
from zeropp.errors import ConfigError
from zeropp.formats import Element, message_bytes
from zeropp.plan.topology import Hops, depth_within, fan_out, plan_hops

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class DiskSettings:
    folder: str
    block_size: int  # the bytes of one request
    queue_depth: int  # how many requests are in flight
    buffer_count: int  # how many windows of a step are in memory, being read or stepped


@dataclass(frozen=True)
class Place:
    """Where a lasting buffer lives. An `offloaded` one must be copied to the device for use."""

    device_name: str
    offloaded: bool = False
    page_locked: bool = False  # torch's "pinned" memory, which a GPU can copy asynchronously
    # Set if the buffer is in a file, and only passes through the host.
    disk: DiskSettings | None = None

    @cached_property
    def device(self) -> "torch.device":
        import torch

        return torch.device(self.device_name)


def has_own_memory(device: "torch.device | str") -> bool:
    """Whether offloading from `device` means copying."""
    return not str(device).startswith("cpu")


def choose_place(device: "torch.device | str", offload: str, pin_memory: bool) -> Place:
    if offload == "none" or not has_own_memory(device):
        return Place(str(device))
    return Place("cpu", True, page_locked=pin_memory and str(device).startswith("cuda"))


def offload_place(device: "torch.device | str", offload: Offload, aio: Aio) -> Place:
    place = choose_place(device, offload.device, offload.pin_memory)
    if offload.device != "nvme" or offload.nvme_path is None:
        return place
    if urls.is_url(offload.nvme_path):
        raise ConfigError(
            f"nvme_path is the URL {urls.shown(offload.nvme_path)}. Name a folder on each node's "
            "NVMe drive."
        )
    folder = os.path.abspath(os.path.expanduser(offload.nvme_path))
    disk = DiskSettings(folder, aio.block_size, aio.queue_depth, offload.buffer_count)
    return Place("cpu", True, place.page_locked, disk)


@dataclass(frozen=True)
class Encoding:
    """How values cross a hop: as they are, or quantized to `bits`. A codec carries it out."""

    bits: int | None = None
    delta: bool = False  # weights only: send the distance from the replica to the master
    beta: float | None = None  # gradients only: LoCo's decay of the error that it feeds back
    reset_every: int | None = None  # with `beta`: the steps after which LoCo drops that error

    def nbytes(self, numel: int, element: Element) -> int:
        return numel * element.itemsize if self.bits is None else message_bytes(numel, self.bits)


EXACT = Encoding()


@dataclass(frozen=True)
class Sharding:
    """How a bucket is cut among the ranks, and how its gradient is averaged over them."""

    hops: Hops  # with local steps, only the hops inside a shard group

    shard_depth: int  # of masters, optimizer state and summed gradients
    working_depth: int  # of the working weights between uses
    partial_depth: int  # how far gradients travel before the step's last micro-batch

    # A gradient is multiplied by the first before it is sent, and the sum by the second.
    scale_before_sum: float
    scale_after_sum: float

    split_depth: int = 0  # how many hops no weight or gradient crosses: Note [Split buckets]

    def part(self, numel: int, depth: int) -> int:
        """How many of a buffer's `numel` elements one rank has at `depth`."""
        return numel // fan_out(self.hops[:depth])

    @property
    def copies(self) -> int:
        """How many of the ranks that step together hold each shard. A norm counts only one."""
        return fan_out(self.hops[self.shard_depth :])


@dataclass(frozen=True)
class Policy:
    sharding: Sharding
    on_device: Place
    stage: int
    local_steps: LocalSteps | None

    publishing: Encoding  # from the masters to the working weights, once a step
    gathering: Encoding  # from the working weights to the parameters, at each use
    reducing: tuple[Encoding, ...]  # of gradients, for each hop
    frozen: Encoding  # how weights that are not trained are stored

    weights_place: Place
    optimizer_place: Place
    activations_place: Place
    overlaps_step: bool  # see Note [An overlapped step]

    wire_element: Element | None  # of exact gradients in transit; None means the weights'
    flat_bf16_sums: bool  # whether NCCL may add bf16 gradients itself, in one call over all hops
    accumulation_element: Element
    master_element: Element  # used only if the working weights have this dtype too; otherwise fp32
    state_element: Element  # of the optimizer's element-wise state; bytes if it is quantized

    resident: bool  # whether the parameters stay whole, and are not gathered at each use
    expert_depth: int  # how many hops the expert group spans
    tensor_depth: int  # and the tensor group

    @property
    def device(self) -> "torch.device":
        return self.on_device.device

    def for_experts(self) -> "Policy":
        return self._split(self.expert_depth, 1)

    def for_tensors(self) -> "Policy":
        """A whole weight gets a group's gradient from each of its ranks, and a part only once."""
        return self._split(self.tensor_depth, fan_out(self.sharding.hops[: self.tensor_depth]))

    def _split(self, depth: int, scale: int) -> "Policy":
        """Return the policy of a bucket that `depth` hops split: see Note [Split buckets]."""
        dense = self.sharding
        sharding = dataclasses.replace(
            dense,
            scale_after_sum=dense.scale_after_sum * scale,
            split_depth=depth,
            working_depth=max(dense.working_depth, depth),
            partial_depth=max(dense.partial_depth, depth),
        )
        return dataclasses.replace(
            self,
            sharding=sharding,
            publishing=self.publishing if sharding.working_depth < dense.shard_depth else EXACT,
            gathering=self.gathering if sharding.working_depth > depth else EXACT,
            reducing=(EXACT,) * depth + self.reducing[depth:],
        )

    @property
    def steps_beside_weights(self) -> bool:
        """Whether the step runs on the same side, host or device, as the working weights."""
        alike = self.optimizer_place.offloaded == self.weights_place.offloaded
        return alike or not has_own_memory(self.on_device.device_name)


def choose_policy(
    config: Config, hops: Hops, ranks_per_node: int, device: "torch.device | str"
) -> Policy:
    zero, delta_bits = config.zero_optimization, config.zeropp.weight_delta_bits
    in_shard_group = depth_within(hops, config.shard_size(ranks_per_node) or fan_out(hops))
    for key, size in [
        ("expert_parallel.autoep_size", config.expert_size),
        ("tensor_parallel.autotp_size", config.tensor_size),
    ]:
        if size > (shard_size := fan_out(hops[:in_shard_group])):
            raise ConfigError(
                f"{key} is {size}, but with zeropp.shard_size or local steps every {shard_size} "
                f"ranks hold all the state. Use at most {shard_size}."
            )
    tensor_depth = depth_within(hops, config.tensor_size)
    local_steps = config.zeropp.local_steps if in_shard_group < len(hops) else None
    hops = hops[:in_shard_group] if local_steps else hops
    shard_depth = in_shard_group if zero.stage else tensor_depth
    inside_node = min(depth_within(hops, ranks_per_node), shard_depth)

    if zero.stage < 3:
        working_depth = 0
    elif zero.zero_hpz_partition_size > 1:
        working_depth = min(depth_within(hops, zero.zero_hpz_partition_size), shard_depth)
    else:
        working_depth = inside_node if delta_bits else shard_depth

    if zero.stage < 2:
        partial_depth = 0
    else:
        partial_depth = inside_node if config.zeropp.cross_node_every == "step" else shard_depth

    # Weights are quantized once: on the way into a replica if there is one, else at each use.
    has_replica = working_depth < shard_depth
    weights = Encoding(8) if zero.zero_quantized_weights and shard_depth else EXACT
    into_replica = Encoding(delta_bits, delta=True) if delta_bits else weights
    quantize_frozen = zero.stage == 3 and zero.zero_quantized_nontrainable_weights

    # The ranks of a sequence group have terms of one gradient, which are added and not averaged.
    batches, straddling = divmod(fan_out(hops), config.sequence_parallel_size)
    if straddling and local_steps:
        raise ConfigError(
            f"With zeropp.local_steps, groups of {fan_out(hops)} ranks step on their own, so "
            f"sequence_parallel_size must divide that. It is {config.sequence_parallel_size}."
        )
    divisor = max(batches, 1) if config.gradient_allreduce_op == "mean" else config.tensor_size
    early_divisor = divisor if config.prescale_gradients else config.gradient_predivide_factor
    scale_before_sum = 1 / early_divisor if hops else 1.0

    overlap = zero.stage == 3 if config.zeropp.overlap_step is None else config.zeropp.overlap_step
    return Policy(
        sharding=Sharding(
            hops=hops,
            shard_depth=shard_depth,
            working_depth=working_depth,
            partial_depth=partial_depth,
            scale_before_sum=scale_before_sum,
            scale_after_sum=1 / (divisor * scale_before_sum),
        ),
        on_device=Place(str(device)),
        stage=zero.stage,
        local_steps=local_steps,
        publishing=into_replica if has_replica else EXACT,
        gathering=EXACT if has_replica else weights,
        reducing=_gradient_encodings(config, hops),
        frozen=Encoding(8) if quantize_frozen else EXACT,
        weights_place=offload_place(device, zero.offload_param, config.aio),
        optimizer_place=offload_place(device, zero.offload_optimizer, config.aio),
        activations_place=offload_place(device, config.zeropp.offload_activations, config.aio),
        overlaps_step=overlap and zero.offload_optimizer.device != "none",
        wire_element=config.wire_element,
        flat_bf16_sums=config.zeropp.flat_bf16_sums,
        accumulation_element=config.accumulation_element,
        master_element=config.master_element,
        state_element=config.state_element,
        resident=not config.releases_parameters,
        expert_depth=depth_within(hops, config.expert_size),
        tensor_depth=tensor_depth,
    )


def hops_for(config: Config, rank: int, ranks: int, ranks_per_node: int) -> Hops:
    sizes = hpz_size(config), config.shard_size(ranks_per_node), config.expert_size
    return plan_hops(rank, ranks, ranks_per_node, *sizes, config.tensor_size)


def hpz_size(config: Config) -> int:
    """Return the ranks in an hpZ group, which holds one replica of the weights; 1 if off."""
    zero = config.zero_optimization
    return zero.zero_hpz_partition_size if zero.stage == 3 else 1


def _gradient_encodings(config: Config, hops: Hops) -> tuple[Encoding, ...]:
    """Return the encoding of gradients on each hop.

    The slowest hops present get `gradient_bits`, and LoCo if it is on. If some hops cross nodes,
    the others get `intra_node_bits`, and LoCo only at 4 bits.
    """
    zero = config.zero_optimization
    if not zero.zero_quantized_gradients:
        return (EXACT,) * len(hops)
    loco = zero.zeropp_loco_param
    beta, reset_every = (loco.err_beta, loco.reset_T) if loco else (None, None)
    slow = Encoding(config.zeropp.gradient_bits, beta=beta, reset_every=reset_every)
    choices = {"exact": EXACT, 8: Encoding(8), 4: Encoding(4, beta=beta, reset_every=reset_every)}
    fast = choices[config.zeropp.intra_node_bits]
    several_nodes = any(hop.crosses_nodes for hop in hops)
    return tuple(fast if several_nodes and not hop.crosses_nodes else slow for hop in hops)
