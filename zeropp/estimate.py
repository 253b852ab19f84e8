"""A rank's memory and bytes a step, worked out from shapes with the engine's own plans."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from zeropp.config import Config, load_config
from zeropp.errors import UsageError
from zeropp.ops.quant import message_bytes
from zeropp.plan.bucket import BucketPlan, plan_buckets
from zeropp.plan.layout import full_shape
from zeropp.plan.matrices import hidden_matrices
from zeropp.plan.owners import Span, assign_owners, values_crossing
from zeropp.plan.packed import whole_bytes
from zeropp.plan.policy import Policy, choose_policy, hpz_size
from zeropp.plan.precision import Precision
from zeropp.plan.topology import fan_out, plan_hops
from zeropp.plan.units import plan_units

_ADAM_STATES = 2
_UNITS_IN_FLIGHT = 3  # the one that computes, and two being gathered or reduced
_MOST_LAYERS = 1000


def _factored(shape: torch.Size) -> int:
    """Adafactor keeps a value for each row and each column of a matrix."""
    return 4 * (shape.numel() if len(shape) < 2 else shape[:-2].numel() * sum(shape[-2:]))


def _blocks_of_8_bits(shape: torch.Size) -> int:
    """Two moments with a scale for each 256 values. Small tensors keep theirs in fp32."""
    numel = shape.numel()
    return 8 * numel if numel < 4096 else 2 * (numel + 4 * math.ceil(numel / 256))


# The bytes of state for one tensor, with the optimizers that need whole ones: Note [Owners].
OWNED_STATE: dict[str, Callable[[torch.Size], int]] = {
    "Muon": lambda shape: 4 * shape.numel(),
    "Lamb": lambda shape: 4 * _ADAM_STATES * shape.numel(),
    "Adafactor": _factored,
    "Adam8bit": _blocks_of_8_bits,
}


class Estimate(NamedTuple):
    """Bytes for one rank. The kinds of `memory` and the bytes sent are those of `engine.stats`."""

    memory: dict[str, int]
    offloaded: int  # the part of `memory` that is on the host
    in_flight: int  # roughly, the whole weights and gradients of the units in use
    bytes_inside_node: int
    bytes_across_nodes: int
    on_nvme: int = 0  # the part of `memory` that is in files

    @property
    def on_device(self) -> int:
        return sum(self.memory.values()) - self.offloaded - self.on_nvme


def stand_in(
    parameters: float, largest_layer: float | None = None, matrices: bool = False
) -> nn.Module:
    """Equal layers on the meta device; by default as many as a transformer of that size has.

    With `matrices` they have a transformer's shapes too, and so only about that many parameters.
    """
    if not 1 <= parameters <= 1e15 or not (largest_layer is None or largest_layer >= 1):
        raise UsageError("A count of parameters must be from 1 to 1e15.")
    # Each layer has 12 × width² parameters, and the width is about 128 × the number of layers.
    layers = parameters / largest_layer if largest_layer else (parameters / 12 / 128**2) ** (1 / 3)
    count = min(math.ceil(layers), _MOST_LAYERS)
    sizes = [(round(parameters) + index) // count for index in range(count)]

    def layer(size: int) -> nn.Module:
        if not matrices:
            return nn.Linear(size, 1, bias=False, device="meta")
        width = max(2, round(math.sqrt(size / 12)))
        shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
        return nn.Sequential(*(nn.Linear(*shape, bias=False, device="meta") for shape in shapes))

    return nn.Sequential(*map(layer, sizes))


def optimizer_of(config: Config) -> str:
    """The name under which `estimate` counts the config's optimizer."""
    return (
        config.optimizer.type
        if config.optimizer and config.optimizer.type in OWNED_STATE
        else "Adam"
    )


def estimate(
    model: nn.Module,
    config: Config,
    nodes: int,
    ranks_per_node: int,
    device: str = "cuda",
    optimizer: str | None = None,
) -> Estimate:
    """Training the parameters that require gradients, with each unit run once a forward.

    `optimizer` is "Adam" or a name in `OWNED_STATE`, by default the config's. With owners the ranks
    differ, and this is the most that any holds of each kind, and the mean of what they send.
    """
    optimizer = optimizer or optimizer_of(config)
    owned = hidden_matrices(model) if optimizer == "Muon" else set(model.parameters())
    owned = owned if optimizer in OWNED_STATE else set()
    ranks, micro_batches = nodes * ranks_per_node, config.gradient_accumulation_steps
    ranks_per_node = config.zeropp.ranks_per_node or ranks_per_node
    hops = plan_hops(0, ranks, ranks_per_node, hpz_size(config), config.shard_size(ranks_per_node))
    policy = choose_policy(config, hops, ranks_per_node, torch.device(device))
    units = plan_units(model, config)
    precision = Precision(model, config.dtype, config.data_types)

    memory = dict.fromkeys(("weights", "masters", "gradients", "optimizer", "errors"), 0)
    memory["weights"] = whole_bytes(model.parameters(), policy.resident)
    offloaded, on_nvme, in_use, with_owners = 0, 0, [], []
    sent: Counter[int] = Counter()
    for unit in units:
        # The last unit, and those around it, stay gathered from forward into backward.
        gathers = micro_batches * (1 if unit in units[-1].lineage else 2)
        plans = plan_buckets(
            unit.params,
            lambda p: int(p in owned) if p.requires_grad else None,
            precision.keeps,
            policy,
        )
        for plan in plans:
            sent += plan.traffic(gathers, micro_batches)
            if (local := policy.local_steps) and plan.training:
                message = message_bytes(policy.part(plan.numel, policy.shard_depth), local.bits)
                peers = fan_out(hops) // fan_out(policy.hops) - 1
                sent[len(hops) - 1] += peers * message // local.every
            has_owners = plan.training is not None and plan.params[0] in owned
            with_owners += [plan] * has_owners
            states = 0 if has_owners else _ADAM_STATES
            for kind, buffer in plan.memory(states, accumulates=micro_batches > 1):
                memory[kind] += buffer.nbytes
                offloaded += buffer.nbytes * (buffer.place.offloaded and not buffer.place.disk)
                on_nvme += buffer.nbytes * bool(buffer.place.disk)
        in_use.append(sum(map(_bytes_in_use, plans)))

    root, *others = in_use
    in_flight = root + sum(sorted(others)[-_UNITS_IN_FLIGHT:])
    if with_owners:
        extra = _owners(with_owners, policy, OWNED_STATE[optimizer])
        memory["masters"] += extra.copies
        memory["optimizer"] += extra.state
        sent += extra.sent
        if policy.optimizer_place.offloaded:
            offloaded += extra.copies + extra.state
        else:  # in the step, each copy has a whole gradient beside it
            in_flight = max(in_flight, extra.copies)
    across_nodes = sum(size for depth, size in sent.items() if hops[depth].crosses_nodes)
    inside_node = sent.total() - across_nodes
    return Estimate(memory, offloaded, in_flight, inside_node, across_nodes, on_nvme)


class _Owners(NamedTuple):
    copies: int
    state: int
    sent: Counter[int]  # by the depth of the hop


def _owners(
    plans: list[BucketPlan], policy: Policy, state_bytes: Callable[[torch.Size], int]
) -> _Owners:
    hops, shapes, spans = policy.hops[: policy.shard_depth], [], []
    for plan in plans:
        for shape, offset in zip(map(full_shape, plan.params), plan.offsets, strict=True):
            if shape.numel():
                shapes.append(shape)
                spans.append(Span(offset, shape.numel(), plan.numel))
    shards, owners = fan_out(hops), assign_owners(spans, hops)
    copies, state = [0] * shards, [0] * shards
    for shape, span, (shard, _) in zip(shapes, spans, owners, strict=True):
        in_place = len(span.within(shard, shards)) == span.numel
        copies[shard] += 0 if in_place else 4 * span.numel
        state[shard] += state_bytes(shape)
    there_and_back = policy.accumulation_dtype.itemsize + 4
    crossing = values_crossing(spans, owners, hops).items()
    sent = Counter({depth: there_and_back * values // shards for depth, values in crossing})
    return _Owners(max(copies), max(state), sent)


def _bytes_in_use(plan: BucketPlan) -> int:
    """While its unit runs, a bucket adds its gathered weights and its whole gradient."""
    copies = (not plan.policy.resident) + (plan.training is not None)
    return copies * plan.numel * plan.dtype.itemsize


def print_offload_choices(
    model: nn.Module, stage: int, ranks_per_node: int, nodes: int, margin: float
) -> None:
    """The table of DeepSpeed's `estimate_zero*` functions, with this engine's figures."""
    if min(nodes, ranks_per_node) < 1:
        raise UsageError("num_nodes and num_gpus_per_node must be at least 1.")
    total = sum(full_shape(param).numel() for param in model.parameters())
    print(f"Model states of {total / 1e6:.0f}M parameters at stage {stage}, in bf16 with Adam,")
    print(f"on {nodes} x {ranks_per_node} GPUs. Activations are not included.")
    print("  per node |    per GPU | offloaded to the CPU")
    offloadable = ["offload_optimizer", "offload_param"][: stage - 1]
    for count in reversed(range(len(offloadable) + 1)):
        zero: dict[str, Any] = {key: {"device": "cpu"} for key in offloadable[:count]}
        settings = {"bf16": {"enabled": True}, "zero_optimization": zero | {"stage": stage}}
        config = load_config(settings, nodes * ranks_per_node, allow_auto=True)
        found = estimate(model, config, nodes, ranks_per_node)
        host, device = margin * ranks_per_node * found.offloaded, found.on_device + found.in_flight
        print(f"{host / 2**30:6.2f} GiB | {device / 2**30:6.2f} GiB | {', '.join(zero) or 'none'}")
