"""A rank's memory and bytes a step, worked out from shapes with the engine's own plans."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from zeropp.config import Config
from zeropp.errors import ConfigError
from zeropp.estimate.optimizers import OWNED_STATE, Shape, elementwise_states
from zeropp.estimate.outline import OWNED, Outline
from zeropp.formats import FP32, message_bytes
from zeropp.plan.bucket import BucketPlan, plan_bucket
from zeropp.plan.owners import Span, assign_owners, values_crossing
from zeropp.plan.policy import Policy, choose_policy, hops_for
from zeropp.plan.topology import Hops, fan_out

USUAL_TOKENS = 4096
_UNITS_IN_FLIGHT = 3  # the one that computes, and two being gathered or reduced


class Estimate(NamedTuple):
    """Bytes for one rank. The kinds of `memory` and the bytes sent are those of `engine.stats`."""

    memory: dict[str, int]
    offloaded: int  # the part of `memory` that is on the host
    in_flight: int  # roughly, the whole weights and gradients of the units in use
    bytes_inside_node: int
    bytes_across_nodes: int
    on_nvme: int  # the part of `memory` that is in files
    rounding: int  # what the host loses because torch rounds page-locked buffers to powers of two

    @property
    def on_device(self) -> int:
        return sum(self.memory.values()) - self.offloaded - self.on_nvme

    @property
    def peak_on_host(self) -> int:
        return self.offloaded + self.rounding

    @property
    def peak_on_device(self) -> int:
        return self.on_device + self.in_flight


def estimate(
    outline: Outline,
    config: Config,
    nodes: int,
    ranks_per_node: int,
    optimizer: str = "Adam",
    tokens: int = USUAL_TOKENS,
) -> Estimate:
    """For GPUs. `optimizer` is one of `optimizers.NAMES`, and `tokens` are a micro-batch's.

    With owners the ranks differ, and this is the most that any holds of each kind, and the mean of
    what they send.
    """
    ranks, micro_batches = nodes * ranks_per_node, config.gradient_accumulation_steps
    ranks_per_node = config.zeropp.ranks_per_node or ranks_per_node
    hops = hops_for(config, 0, ranks, ranks_per_node)
    policy = choose_policy(config, hops, ranks_per_node, "cuda")

    memory = dict.fromkeys(("weights", "masters", "gradients", "optimizer", "errors"), 0)
    memory["weights"] = outline.unsharded_bytes
    offloaded, on_nvme, rounding, in_use, with_owners = 0, 0, 0, [], []
    sent: Counter[int] = Counter()
    for index, unit in enumerate(outline.units):
        gathers = micro_batches * (1 if index in outline.gathered_once else 2)
        plans = [plan_bucket(contents, policy) for contents in unit]
        for plan in plans:
            sent += plan.traffic(gathers, micro_batches)
            if (local := policy.local_steps) and plan.training:
                message = message_bytes(
                    policy.sharding.part(plan.numel, policy.sharding.shard_depth), local.bits
                )
                peers = fan_out(hops) // fan_out(policy.sharding.hops) - 1
                sent[len(hops) - 1] += peers * message // local.every
            has_owners = plan.contents.optimizer == OWNED
            with_owners += [plan] * has_owners
            states = 0 if has_owners else elementwise_states(optimizer, config)
            for kind, buffer in plan.memory(states, accumulates=micro_batches > 1):
                memory[kind] += buffer.nbytes
                if buffer.place.disk:
                    on_nvme += buffer.nbytes
                elif buffer.place.offloaded:
                    offloaded += buffer.nbytes
                    rounded = 1 << (buffer.nbytes - 1).bit_length()
                    rounding += (rounded - buffer.nbytes) * buffer.place.page_locked
        in_use.append(sum(map(_bytes_in_use, plans)))

    own_tokens = micro_batches * tokens // config.sequence_parallel_size
    itemsize = (config.element or FP32).itemsize
    sent += _around_a_ring(own_tokens * outline.exchanged * itemsize, hops[: policy.tensor_depth])
    for layer in outline.expert_layers:
        if layer.experts % config.expert_size:
            raise ConfigError(
                f"expert_parallel.autoep_size is {config.expert_size}, but a layer has "
                f"{layer.experts} experts. Use a size that divides them."
            )
        sent += layer.traffic(own_tokens, hops[: policy.expert_depth], itemsize)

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
    return Estimate(memory, offloaded, in_flight, inside_node, across_nodes, on_nvme, rounding)


def _around_a_ring(nbytes: int, hops: Hops) -> Counter[int]:
    """The mean that a rank sends to all-gather `nbytes` as NCCL does, by the depth of the hop."""
    size = fan_out(hops)
    sent = Counter[int]()
    for depth, hop in enumerate(hops):
        # Of the ring's edges, so many leave the ranks that the inner hops span, and no outer one's.
        is_outermost = depth == len(hops) - 1
        edges = fan_out(hops[depth + 1 :]) * (hop.size - (not is_outermost))
        sent[depth] = nbytes * (size - 1) * edges // size**2
    return sent


class _Owners(NamedTuple):
    copies: int
    state: int
    sent: Counter[int]  # by the depth of the hop


def _owners(
    plans: list[BucketPlan], policy: Policy, state_bytes: Callable[[Shape], int]
) -> _Owners:
    hops = policy.sharding.hops[: policy.sharding.shard_depth]
    tensors = [each for plan in plans for each in _tensors(plan)]
    wholes = [parts[0]._replace(numel=math.prod(shape)) for shape, parts in tensors]
    shards, owners = fan_out(hops), assign_owners(wholes, hops)
    copies, state, spans, goals = [0] * shards, [0] * shards, [], []
    for (shape, parts), owner in zip(tensors, owners, strict=True):
        in_place = all(len(part.within(owner.shard, shards)) == part.numel for part in parts)
        copies[owner.shard] += 0 if in_place else 4 * math.prod(shape)
        state[owner.shard] += state_bytes(shape)
        spans += parts
        goals += [owner] * len(parts)
    there_and_back = policy.accumulation_element.itemsize + 4
    crossing = values_crossing(spans, goals, hops).items()
    sent = Counter({depth: there_and_back * values // shards for depth, values in crossing})
    return _Owners(max(copies), max(state), sent)


def _tensors(plan: BucketPlan) -> Iterator[tuple[Shape, list[Span]]]:
    """Yield each one's whole shape, and where its parts lie. Unless it is split, it has one."""
    contents = plan.contents
    for index, (part, offset) in enumerate(zip(contents.shapes, plan.offsets, strict=True)):
        if numel := math.prod(part):
            starts = (
                range(offset, plan.numel, plan.used_numel) if contents.holds_parts else [offset]
            )
            whole = part
            if contents.holds_parts:  # the outline of a count has no parameters, and splits rows
                guessed = len(starts) * part[0], *part[1:]
                whole = tuple(contents.params[index].shape) if contents.params else guessed
            yield whole, [Span(start, numel, plan.numel) for start in starts]


def _bytes_in_use(plan: BucketPlan) -> int:
    """While its unit runs, a bucket adds its gathered weights and its whole gradient."""
    copies = (not plan.policy.resident) + (plan.training is not None)
    return copies * plan.used_numel * plan.contents.element.itemsize
