"""Sharding a module in place: planning its units and buckets, and moving its weights into them."""

import itertools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from zeropp import log
from zeropp.comm.mesh import Mesh
from zeropp.comm.meshes import Meshes
from zeropp.config import Config
from zeropp.plan import packed
from zeropp.plan.bucket import BucketPlan, Buffer, plan_bucket
from zeropp.plan.contents import sort_into_buckets
from zeropp.plan.experts import split_weights
from zeropp.plan.idle import idle_settings
from zeropp.plan.layout import Slot, SplitSlot, full_shape
from zeropp.plan.packed import BYTES
from zeropp.plan.policy import Policy
from zeropp.plan.precision import Precision, cast_of
from zeropp.plan.splits import Split
from zeropp.plan.topology import owners
from zeropp.plan.units import UnitPlan, plan_units
from zeropp.state import parameter
from zeropp.state.bucket import Bucket
from zeropp.state.bucket_kinds import make_bucket
from zeropp.training import adoption, packed_weights, scripted
from zeropp.training.memory_format import keep_channels_last
from zeropp.training.model import ShardedModel
from zeropp.training.unit import Unit
from zeropp.training.untrained import guard_untrained


def shard_module(
    module: nn.Module,
    trained: dict[nn.Parameter, int],
    config: Config,
    meshes: Meshes,
    policy: Policy,
    splits: Mapping[nn.Parameter, Split],
) -> ShardedModel:
    """Move the weights of `module` into sharded buckets. Collective.

    One bucket is whole at a time, so the model need never fit on a rank. `trained` maps each
    trained parameter to the index of its optimizer.
    """
    mesh, step_mesh = meshes.row, meshes.step
    for key, why in idle_settings(config, policy).items():
        log.warn_once(f"{key} has no effect: {why}.")
    precision = Precision(module, config.dtype, config.data_types)
    adoption.check_patterns(module, config)
    cast = cast_of(module.parameters(), config.dtype)
    adoption.cast_buffers(module, module.buffers(), precision, cast)
    for name, buffer in module.named_buffers():
        adoption.replicate(name, buffer, mesh)
    keep_channels_last(module)
    scripted.restore_parameters(module)

    names: dict[Tensor, str] = {param: name for name, param in module.named_parameters()}
    module_of = {
        param: each for each in module.modules() for param in each.parameters(recurse=False)
    }
    experts = split_weights(module, config)
    units: dict[UnitPlan, Unit] = {}
    gradient_nodes: list[tuple[Slot, Node]] = []
    for plan in plan_units(module, config):
        for param in itertools.filterfalse(packed.is_plain, plan.params):
            name = names[param]
            packed_weights.take_in(name, param, module_of[param], mesh, shards=not policy.resident)
            names |= {part.tensor: name + part.suffix for part in packed.parts(param)}
        buckets = []
        for contents in sort_into_buckets(
            plan.params,
            trained.get,
            precision.keeps,
            config,
            mesh.grid.placement_of,
            experts,
            splits,
        ):
            planned = plan_bucket(contents, policy)
            buckets.append(_fill_bucket(plan.name, planned, names, splits, meshes))
            gradient_nodes += _gradient_nodes(buckets[-1])
            _mark_parameters(buckets[-1])
        ancestors = [units[ancestor] for ancestor in plan.lineage[1:]]
        is_outer = plan.split or not ancestors
        units[plan] = Unit(len(units), plan.name, buckets, ancestors, is_outer, step_mesh)
    mesh.world.pool.trim()  # training needs buffers of other sizes
    entries = {unit: plan.entries for plan, unit in units.items()}
    if not policy.resident:
        packed_weights.report_whole(module)
        if isinstance(module, torch.jit.ScriptModule):
            log.warn(
                "The whole model is traced or scripted, so stage 3 gathers all of it for each "
                "forward. To save that memory, trace or script its blocks one by one."
            )
    model = ShardedModel(module, meshes, policy, entries, gradient_nodes)
    guard_untrained(model, scales_loss=config.computes_in_fp16)
    return model


def planned_buffers(
    module: nn.Module, trained: dict[nn.Parameter, int], states: int, config: Config, policy: Policy
) -> Iterator[Buffer]:
    """Yield the buffers that `shard_module` and the optimizer would allocate.

    `states` is the number of element-wise tensors that the optimizer keeps for each parameter.
    """
    precision = Precision(module, config.dtype, config.data_types)
    experts = split_weights(module, config)
    for unit in plan_units(module, config):
        for contents in sort_into_buckets(
            unit.params, trained.get, precision.keeps, config, experts=experts
        ):
            plan = plan_bucket(contents, policy)
            yield from (buffer for _, buffer in plan.memory(states, accumulates=False))


def _fill_bucket(
    name: str,
    plan: BucketPlan,
    names: dict[Tensor, str],
    splits: Mapping[nn.Parameter, Split],
    meshes: Meshes,
) -> Bucket:
    """Allocate a bucket, fill it with rank 0's values, and make its parameters views of them."""
    mesh, step_mesh, in_bytes = meshes.row, meshes.step, plan.contents.element.dtype is BYTES
    slots = [
        Slot(names[param], param, full_shape(param), offset, param.dtype if in_bytes else None)
        for param, offset in zip(plan.contents.params, plan.offsets, strict=True)
    ]
    if plan.contents.holds_experts:
        (slot,), initial = slots, adoption.initial_experts(slots[0], plan, mesh)
    elif plan.contents.holds_parts:
        slots = [_in_sections(slot, splits[slot.param], plan, mesh) for slot in slots]
        initial = adoption.initial_parts(slots, plan.used_numel, mesh)
    else:
        initial = adoption.initial_values(name, slots, plan.numel, mesh)
    bucket = make_bucket(name, plan, slots, initial, step_mesh)
    if plan.policy.resident:
        bucket.bind_for_good()
    else:
        bucket.bind(initial.to(bucket.dtype))
    for slot in slots if bucket.is_split else ():
        # Autograd needs only the parameter's shape, and so one element of memory.
        parameter.bind(slot.param, initial.new_zeros((), dtype=bucket.dtype).expand(slot.shape))
    return bucket


def _in_sections(slot: Slot, split: Split, plan: BucketPlan, mesh: Mesh) -> Slot:
    """Part n goes to the section that the hops leave to the n-th rank of the tensor group."""
    sharding = plan.policy.sharding
    ranks = owners(sharding.hops[: sharding.split_depth])
    sections = [ranks.index(part) * plan.used_numel for part in range(split.parts)]
    like = torch.empty(0, dtype=plan.contents.element.dtype, device=mesh.world.device)
    return SplitSlot(slot, split, sections, mesh.rank % split.parts, like)


def _gradient_nodes(bucket: Bucket) -> list[tuple[Slot, Node]]:
    """Return the AccumulateGrad nodes, where we take gradients before they reach `param.grad`.

    A node remembers the shape that its parameter had when it was made. So they are made now,
    while the parameters are whole, and kept. A parameter that requires a gradient but is not
    trained needs one only if it will be released, since it could not take its gradient then.
    """
    if not bucket.trainable and bucket.plan.policy.resident:
        return []
    with torch.inference_mode(False), torch.enable_grad():
        return [
            (slot, torch.autograd.graph.get_gradient_edge(leaf).node)
            for slot in bucket.slots
            for leaf in dict.fromkeys([slot.param, slot.bound])
            if leaf.requires_grad
        ]


def _mark_parameters(bucket: Bucket) -> None:
    for slot in bucket.slots:
        slot.param.grad = None
    if bucket.plan.policy.resident:
        for slot in bucket.slots:
            parameter.unmark(slot.param)
    else:
        for slot in bucket.slots:
            parameter.mark_sharded(slot.param, slot.shape)
            if slot.split:
                parameter.release(slot.param, slot.param.new_empty(0))
        bucket.release()
