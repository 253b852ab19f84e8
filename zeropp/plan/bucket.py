"""The plan of a bucket: every buffer that a rank keeps for it, and every byte that it sends.

The engine allocates exactly what a plan lists, and `zeropp estimate` adds the same plans up.

Note [Three copies]
A bucket is a flat buffer of parameters of one dtype, and its weights exist in up to three forms.
- The *master* is this rank's shard, usually in fp32, which the optimizer updates.
- The *working* weights are in the model's dtype, and last between uses. A rank has all of them
  below stage 3, its part of a node's *replica* with hpZ or deltas, and otherwise its shard.
- The *whole* buffer is what the parameters are views of. Below stage 3 that is the working
  weights themselves; at stage 3 it exists only while the bucket's unit runs.
*Publishing* carries masters into the working weights, and *gathering* carries those into a whole
buffer. Where two forms would hold equal values, the plan makes them share memory.
"""

import dataclasses
import enum
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from zeropp.formats import BF16, BYTE, FP32, QUANT_GROUP, Element, message_bytes
from zeropp.plan.grid import Placement
from zeropp.plan.policy import EXACT, Encoding, Place, Policy
from zeropp.plan.topology import fan_out

if TYPE_CHECKING:
    from torch import nn

_ERROR_BITS = 8


class Contents(NamedTuple):
    """The tensors of one bucket."""

    shapes: Sequence[tuple[int, ...]]
    element: Element  # bytes for packed weights: see Note [Packed weights]
    optimizer: int | None  # the index of the optimizer that trains them; None if frozen
    precise: bool = False  # kept in fp32 or packed, so the weights skip every codec
    placement: Placement = Placement.REPLICATED
    params: "tuple[nn.Parameter, ...]" = ()  # an estimate needs none
    holds_experts: bool = False  # see Note [Split buckets]
    holds_parts: bool = False  # of split layers. Then `shapes` are those of the largest parts


class Layout(NamedTuple):
    offsets: list[int]
    numel: int


def plan_layout(sizes: Sequence[int], world_size: int) -> Layout:
    """Start each tensor on a quantization group, and pad to equal shards of whole such groups.

    Then any number of ranks divides the buffer, no two tensors share a scale, and an all-gather of
    the shards yields the buffer with no copying afterwards.
    """
    *offsets, end = itertools.accumulate(
        (_round_up(size, QUANT_GROUP) for size in sizes), initial=0
    )
    return Layout(offsets, _round_up(max(end, 1), QUANT_GROUP * world_size))


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Buffer(NamedTuple):
    numel: int
    element: Element
    place: Place

    @property
    def nbytes(self) -> int:
        return self.numel * self.element.itemsize


class Alias(enum.Enum):
    """In place of a buffer of its own, a copy may use the memory of another."""

    WORKING_SHARD = "this rank's shard of the working weights"


@dataclass(frozen=True)
class TrainingPlan:
    """What a bucket needs beyond its working weights if it is trained."""

    master: Buffer | Alias
    step_copy: Buffer | Alias | None  # where the step also writes its result in the working dtype
    optimizer_state: Buffer  # one of these for each element-wise state, such as Adam's moments
    state_scales: Buffer | None  # one for each such state too, if it is quantized to 8 bits
    anchor: Buffer | None  # see Note [Local steps]
    total: Buffer  # the gradient, summed over ranks and micro-batches
    partial: Buffer | None  # the gradient summed over the first hops only; made when first needed
    errors: dict[int, Buffer]  # LoCo's, by the depth of the hop: one message for each peer
    wire_element: Element  # the dtype in which unquantized gradients are sent


@dataclass(frozen=True)
class BucketPlan:
    policy: Policy
    contents: Contents
    offsets: tuple[int, ...]
    numel: int  # with padding
    working: Buffer
    stored: Encoding  # how `working` is stored: frozen weights may be quantized
    publishing: Encoding
    training: TrainingPlan | None

    @property
    def used_numel(self) -> int:
        """How much of the buffer a rank computes with: all, unless it is split."""
        return self.policy.sharding.part(self.numel, self.policy.sharding.split_depth)

    def memory(self, optimizer_states: int, accumulates: bool) -> list[tuple[str, Buffer]]:
        """List the lasting buffers, each with its kind as `engine.stats` names it."""
        listed: list[tuple[str, Buffer | Alias | None]] = [("weights", self.working)]
        if training := self.training:
            listed += [("masters", training.master), ("masters", training.step_copy)]
            listed += [("masters", training.anchor)]
            listed += [("optimizer", training.optimizer_state)] * optimizer_states
            listed += [("optimizer", training.state_scales)] * optimizer_states
            listed += [("gradients", training.total)]
            listed += [("gradients", training.partial)] * accumulates
            listed += [("errors", error) for error in training.errors.values()]
        return [(kind, buffer) for kind, buffer in listed if isinstance(buffer, Buffer)]

    def traffic(self, gathers: int, micro_batches: int) -> Counter[int]:
        """The bytes that a rank sends in one step, by the depth of the hop."""
        policy, sharding, sent = self.policy, self.policy.sharding, Counter[int]()

        def send(depth: int, encoding: Encoding, element: Element, times: int = 1) -> None:
            message = encoding.nbytes(sharding.part(self.numel, depth + 1), element)
            sent[depth] += times * (sharding.hops[depth].size - 1) * message

        def gather(depths: range, encoding: Encoding, coded_at: int, times: int = 1) -> None:
            """Count an all-gather. A part is encoded once, at `coded_at`, and then passed on."""
            message = encoding.nbytes(sharding.part(self.numel, coded_at), self.contents.element)
            for depth in depths:
                count = (sharding.hops[depth].size - 1) * fan_out(
                    sharding.hops[depth + 1 : coded_at]
                )
                sent[depth] += times * count * message

        at_each_use = range(sharding.split_depth, sharding.working_depth)
        if self.stored == EXACT:
            gather(at_each_use, policy.gathering, sharding.working_depth, gathers)
        else:
            gather(at_each_use, self.stored, sharding.shard_depth, gathers)
        if self.training is None:
            return sent
        gather(
            range(sharding.working_depth, sharding.shard_depth),
            self.publishing,
            sharding.shard_depth,
        )
        for depth, encoding in list(enumerate(policy.reducing))[sharding.split_depth :]:
            times = micro_batches if depth < sharding.partial_depth else 1
            send(depth, encoding, self.training.wire_element, times)
            if depth >= sharding.shard_depth:  # this hop shards nothing, so the sum is all-gathered
                send(depth, EXACT, self.training.wire_element)
        return sent


def plan_bucket(contents: Contents, policy: Policy) -> BucketPlan:
    if contents.holds_experts:
        policy = policy.for_experts()
    elif contents.holds_parts:
        policy = policy.for_tensors()
    if contents.precise:
        policy = dataclasses.replace(policy, publishing=EXACT, gathering=EXACT, frozen=EXACT)
    sharding = policy.sharding
    element, trained = contents.element, contents.optimizer is not None
    sizes = [math.prod(shape) for shape in contents.shapes]
    sections = fan_out(sharding.hops[: sharding.split_depth]) if contents.holds_parts else 1
    offsets, section = plan_layout(sizes, fan_out(sharding.hops) // sections)
    numel = sections * section
    stored = EXACT if trained else policy.frozen
    working = Buffer(sharding.part(numel, sharding.working_depth), element, policy.weights_place)
    if stored != EXACT:  # one message for each shard, so that a shard can be replaced alone
        shard = sharding.part(numel, sharding.shard_depth)
        size = working.numel // shard * stored.nbytes(shard, element)
        working = Buffer(size, BYTE, policy.weights_place)
    return BucketPlan(
        policy=policy,
        contents=contents,
        offsets=tuple(offsets),
        numel=numel,
        working=working,
        stored=stored,
        publishing=policy.publishing if trained else EXACT,
        training=_plan_training(numel, element, policy) if trained else None,
    )


def _plan_training(numel: int, element: Element, policy: Policy) -> TrainingPlan:
    sharding = policy.sharding
    shard, place = sharding.part(numel, sharding.shard_depth), policy.optimizer_place
    on_device = policy.on_device
    # Page-locked memory is scarce, so it is kept for the buffers that cross to the device.
    pageable = dataclasses.replace(place, page_locked=False)

    exact = policy.publishing == EXACT
    weights, beside_working = policy.weights_place, policy.steps_beside_weights
    same_place_as_working = beside_working and bool(place.disk) == bool(weights.disk)
    precision = element if element == policy.master_element else FP32
    master: Buffer | Alias = Buffer(shard, precision, pageable)
    step_copy: Buffer | Alias | None = None
    if exact and same_place_as_working and element == precision:
        master = Alias.WORKING_SHARD
    elif exact and beside_working:
        step_copy = Alias.WORKING_SHARD
    elif exact and place.offloaded and element != precision:
        step_copy = Buffer(shard, element, place)  # half as many bytes to copy to the device
    else:
        master = Buffer(shard, precision, place)  # publishing reads the master itself

    partial = None
    if sharding.partial_depth < len(sharding.hops):
        size = sharding.part(numel, sharding.partial_depth)
        partial = Buffer(size, policy.accumulation_element, on_device)

    errors = {}
    for depth, (hop, encoding) in enumerate(zip(sharding.hops, policy.reducing, strict=True)):
        if encoding.beta is not None:
            message = message_bytes(sharding.part(numel, depth + 1), _ERROR_BITS)
            errors[depth] = Buffer((hop.size - 1) * message, BYTE, on_device)

    state_is_quantized = policy.state_element == BYTE
    return TrainingPlan(
        master=master,
        step_copy=step_copy,
        optimizer_state=Buffer(shard, policy.state_element, pageable),
        state_scales=Buffer(shard // QUANT_GROUP, BF16, pageable) if state_is_quantized else None,
        anchor=Buffer(shard, FP32, pageable) if policy.local_steps else None,
        total=Buffer(shard, policy.accumulation_element, place),
        partial=partial,
        errors=errors,
        wire_element=policy.wire_element or element,
    )
