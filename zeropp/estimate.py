"""A rank's memory and bytes a step, worked out from shapes with the engine's own plans."""

import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import nn

from zeropp.config import Config, load_config
from zeropp.errors import UsageError
from zeropp.plan.bucket import BucketPlan, plan_buckets
from zeropp.plan.layout import full_shape, is_shardable
from zeropp.plan.policy import choose_policy, hpz_size
from zeropp.plan.precision import Precision
from zeropp.plan.topology import plan_hops
from zeropp.plan.units import plan_units

_ADAM_STATES = 2
_UNITS_IN_FLIGHT = 3  # the one that computes, and two being gathered or reduced
_MOST_LAYERS = 1000


class Estimate(NamedTuple):
    """Bytes for one rank. The kinds of `memory` and the bytes sent are those of `engine.stats`.

    Unlike those, its weights include the parameters that cannot be sharded and stay whole.
    """

    memory: dict[str, int]
    offloaded: int  # the part of `memory` that is on the host
    in_flight: int  # roughly, the whole weights and gradients of the units in use
    bytes_inside_node: int
    bytes_across_nodes: int

    @property
    def on_device(self) -> int:
        return sum(self.memory.values()) - self.offloaded


def stand_in(parameters: float, largest_layer: float | None = None) -> nn.Module:
    """Equal layers on the meta device; by default as many as a transformer of that size has."""
    if not 1 <= parameters <= 1e15 or not (largest_layer is None or largest_layer >= 1):
        raise UsageError("A count of parameters must be from 1 to 1e15.")
    # Each layer has 12 × width² parameters, and the width is about 128 × the number of layers.
    layers = parameters / largest_layer if largest_layer else (parameters / 12 / 128**2) ** (1 / 3)
    count = min(math.ceil(layers), _MOST_LAYERS)
    sizes = [(round(parameters) + index) // count for index in range(count)]
    return nn.Sequential(*(nn.Linear(size, 1, bias=False, device="meta") for size in sizes))


def estimate(
    model: nn.Module, config: Config, nodes: int, ranks_per_node: int, device: str = "cuda"
) -> Estimate:
    """For Adam on the parameters that require gradients, with each unit run once a forward."""
    ranks, micro_batches = nodes * ranks_per_node, config.gradient_accumulation_steps
    ranks_per_node = config.zeropp.ranks_per_node or ranks_per_node
    hops = plan_hops(0, ranks, ranks_per_node, hpz_size(config))
    policy = choose_policy(config, hops, ranks_per_node, torch.device(device))
    units = plan_units(model, config)
    precision = Precision(model, config.dtype, config.data_types)

    memory = dict.fromkeys(("weights", "masters", "gradients", "optimizer", "errors"), 0)
    memory["weights"] = sum(p.nbytes for p in model.parameters() if not is_shardable(p))
    offloaded, in_use = 0, []
    sent: Counter[int] = Counter()
    for unit in units:
        # The last unit, and those around it, stay gathered from forward into backward.
        gathers = micro_batches * (1 if unit in units[-1].lineage else 2)
        plans = plan_buckets(
            unit.params, lambda param: param.requires_grad, precision.keeps, policy
        )
        for plan in plans:
            sent += plan.traffic(gathers, micro_batches)
            for kind, buffer in plan.memory(_ADAM_STATES, accumulates=micro_batches > 1):
                memory[kind] += buffer.nbytes
                offloaded += buffer.nbytes * buffer.place.offloaded
        in_use.append(sum(map(_bytes_in_use, plans)))

    root, *others = in_use
    in_flight = root + sum(sorted(others)[-_UNITS_IN_FLIGHT:])
    across_nodes = sum(size for depth, size in sent.items() if hops[depth].crosses_nodes)
    return Estimate(memory, offloaded, in_flight, sent.total() - across_nodes, across_nodes)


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
