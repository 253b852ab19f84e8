"""A rank's memory and bytes a step, worked out from shapes with the engine's own plans."""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn

from zeropp.comm.reducer import choose_codecs
from zeropp.comm.topology import fan_out, plan_hops
from zeropp.config import Config, load_config
from zeropp.errors import UsageError
from zeropp.ops.quant import message_bytes
from zeropp.sharding.layout import plan_layout
from zeropp.sharding.parameter import full_shape
from zeropp.sharding.planner import UnitPlan, plan_units
from zeropp.sharding.policy import choose_policy

_ADAM_STATES = 2
_UNITS_IN_FLIGHT = 3  # the one that computes, and two being gathered or reduced
_MOST_LAYERS = 1000


class Estimate(NamedTuple):
    """Bytes for one rank. The kinds of `memory` and the bytes sent are those of `engine.stats`."""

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
    tally = _Tally(config, nodes * ranks_per_node, ranks_per_node, torch.device(device))
    units = plan_units(model, config)
    turning = units[-1].lineage  # these stay gathered from forward into backward
    root, *others = (tally.add_unit(unit, uses=1 if unit in turning else 2) for unit in units)
    in_flight = root + sum(sorted(others)[-_UNITS_IN_FLIGHT:])
    sent = tally.sent_by_crossing
    return Estimate(tally.memory, tally.offloaded, in_flight, sent[False], sent[True])


def _size(numel: int, dtype: torch.dtype, bits: int | None) -> int:
    return numel * dtype.itemsize if bits is None else message_bytes(numel, bits)


class _Tally:
    def __init__(
        self, config: Config, ranks: int, ranks_per_node: int, device: torch.device
    ) -> None:
        self._config, self._ranks = config, ranks
        ranks_per_node = config.zeropp.ranks_per_node or ranks_per_node
        hpz_size = config.zero_optimization.zero_hpz_partition_size
        self._hops = plan_hops(0, ranks, ranks_per_node, hpz_size)
        self._policy = choose_policy(config, self._hops, ranks_per_node, device)
        self.memory = dict.fromkeys(("weights", "masters", "gradients", "optimizer", "errors"), 0)
        self.offloaded = 0
        self.sent_by_crossing: Counter[bool] = Counter()

    def add_unit(self, unit: UnitPlan, uses: int) -> int:
        """Returns the bytes that the unit adds while it is in use."""
        kinds, in_use = defaultdict(list), 0
        for param in unit.params:
            dtype = self._config.dtype or param.dtype
            kinds[dtype, param.requires_grad].append(full_shape(param).numel())
        for (dtype, trainable), sizes in kinds.items():
            numel = plan_layout(sizes, self._ranks).numel
            self._add_weights(numel, dtype, trainable, uses)
            if trainable:
                self._add_optimizer(numel, dtype)
                self._add_gradients(numel, self._config.communication_dtype or dtype)
            in_use += numel * dtype.itemsize * (self._policy.releases + trainable)
        return in_use

    def _add_weights(self, numel: int, dtype: torch.dtype, trainable: bool, uses: int) -> None:
        policy, gathers = self._policy, uses * self._config.gradient_accumulation_steps
        stored_bits = 8 if policy.quantize_frozen and not trainable else None
        kept = _size(self._part(numel, policy.kept_depth), dtype, stored_bits)
        self._hold("weights", kept, policy.weights_place.remote)
        for depth in range(policy.kept_depth):
            self._send(numel, depth, dtype, stored_bits or policy.gather_bits, gathers)
        for depth in range(policy.kept_depth, policy.owned_depth) if trainable else ():
            self._send(numel, depth, dtype, policy.publish_bits)

    def _add_optimizer(self, numel: int, dtype: torch.dtype) -> None:
        policy = self._policy
        shard, remote = self._part(numel, policy.owned_depth), policy.optimizer_place.remote
        apart, exact = remote != policy.weights_place.remote, policy.publish_bits is None
        if apart or not exact or dtype != torch.float32:  # see Note [Three copies]
            self._hold("masters", 4 * shard, remote)
        if apart and exact and remote and dtype != torch.float32:
            self._hold("masters", dtype.itemsize * shard, remote)
        self._hold("optimizer", 4 * _ADAM_STATES * shard, remote)
        self._hold("gradients", self._config.accumulation_dtype.itemsize * shard, remote)

    def _add_gradients(self, numel: int, wire: torch.dtype) -> None:
        policy, micro_batches = self._policy, self._config.gradient_accumulation_steps
        if micro_batches > 1 and policy.held_depth < len(self._hops):
            held = self._part(numel, policy.held_depth)
            self._hold("gradients", self._config.accumulation_dtype.itemsize * held)
        for depth, codec in enumerate(choose_codecs(self._config, self._hops)):
            times = micro_batches if depth < policy.held_depth else 1
            self._send(numel, depth, wire, codec.bits, times)
            if policy.owned_depth == 0:  # the sum comes back to everyone
                self._send(numel, depth, wire, None)
            if codec.beta is not None:
                peers = self._hops[depth].size - 1
                self._hold("errors", peers * message_bytes(self._part(numel, depth + 1), 8))

    def _part(self, numel: int, depth: int) -> int:
        return numel // fan_out(self._hops[:depth])

    def _hold(self, kind: str, size: int, remote: bool = False) -> None:
        self.memory[kind] += size
        self.offloaded += size * remote

    def _send(
        self, numel: int, depth: int, dtype: torch.dtype, bits: int | None, times: int = 1
    ) -> None:
        hop, chunk = self._hops[depth], _size(self._part(numel, depth + 1), dtype, bits)
        self.sent_by_crossing[hop.crosses_nodes] += times * (hop.size - 1) * chunk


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
