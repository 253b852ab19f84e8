"""From an `mpu` and a config to an engine's meshes: one for each set of ranks that it talks to."""

import uuid
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from zeropp import log
from zeropp.comm import launch_order
from zeropp.comm.collective import Action
from zeropp.comm.expert_group import ExpertGroup
from zeropp.comm.mesh import Mesh
from zeropp.comm.nccl import NcclLink
from zeropp.comm.reducer import flat_link_for
from zeropp.config import Config
from zeropp.errors import UsageError
from zeropp.plan.grid import Grid, Ranks, as_ranks
from zeropp.plan.policy import EXACT, Policy, choose_policy, hpz_size

# Megatron has renamed this method twice.
_MODEL_GROUP = "get_model_parallel_group get_tensor_model_parallel_group get_slice_parallel_group"
# A flat NCCL ring sends up to 1/(nodes − 1) more bytes across nodes than the hops do. From this
# many nodes on, that is at most 1/7.
_FLAT_FROM_NODES = 8


class Meshes(NamedTuple):
    """See Note [The grid]. Only `row` and `step` have links, and so can move tensors."""

    job: Mesh  # all ranks
    row: Mesh  # the ranks that hold the same parameters
    step: Mesh  # the ranks that step together: the whole row, except with Note [Local steps]
    column: Mesh  # one rank of each row
    experts: ExpertGroup | None = None  # the ranks that have each layer's experts between them

    def set_timeout(self, seconds: float) -> None:
        for mesh in self.job, self.row, self.step, self.column:  # the experts follow `step`
            mesh.control.timeout_seconds = seconds


def find_grid(job: Mesh, mpu: Any = None, data_group: Any = None) -> Grid:
    """Return the grid of `mpu`, or else of `data_group`'s rows, or else of one row. Collective."""
    own: tuple[Ranks, Ranks | None] | str = job.grid.row, None
    shards_together = hasattr(mpu, "sequence_group") or isinstance(mpu, TensorMpu)
    if mpu is not None and not shards_together:
        own = _groups_of(mpu)
    elif data_group is not None:
        own = _ranks_of(data_group), None
    answers = job.all_gather_object(Action.COMPARE_GROUPS(), own)
    if problem := next((answer for answer in answers if isinstance(answer, str)), None):
        raise UsageError(problem)
    data, model = zip(*answers, strict=True)
    return Grid.of_groups(job.rank, data, None if None in model else model)


def _groups_of(mpu: Any) -> tuple[Ranks, Ranks] | str:
    """Return the ranks of the data-parallel and model-parallel groups, or an error message."""
    model_group = next(filter(None, (getattr(mpu, n, None) for n in _MODEL_GROUP.split())), None)
    if model_group is None or not hasattr(mpu, "get_data_parallel_group"):
        return "The mpu must have get_data_parallel_group() and get_model_parallel_group()."
    if getattr(mpu, "get_pipeline_model_parallel_world_size", lambda: 1)() > 1:
        return "zeropp has no pipeline parallelism. Give the mpu one pipeline stage."
    groups = mpu.get_data_parallel_group(), model_group()
    if not all(isinstance(group, dist.ProcessGroup | None) for group in groups):
        return f"The mpu gave rank {dist.get_rank()} a group that it is not a member of."
    return _ranks_of(groups[0]), _ranks_of(groups[1])


def _ranks_of(group: Any) -> Ranks:
    return as_ranks(dist.get_process_group_ranks(dist.group.WORLD if group is None else group))


def connect(job: Mesh, grid: Grid, config: Config) -> tuple[Meshes, Policy]:
    """Return an engine's meshes and its policy, which depend on each other. Collective."""
    ranks_per_node = config.zeropp.ranks_per_node or job.world.ranks_per_node
    shard_size = config.shard_size(grid.row_per_node(ranks_per_node))
    row = job.connect(ranks_per_node, hpz_size(config), shard_size, grid, config.expert_size)
    policy = choose_policy(config, row.hops, row.ranks_per_node, job.world.device)
    step = row.innermost(len(policy.sharding.hops)) if policy.local_steps else row

    flat, nodes = config.zeropp.flat_collectives, row.size // row.ranks_per_node
    if flat is None:
        flat = nodes >= _FLAT_FROM_NODES or policy.flat_bf16_sums
    if flat and not policy.local_steps:
        step = step.with_flat_link()
    if 0 < policy.sharding.working_depth < len(step.links) and _two_tracks_are_safe(job):
        step = step.with_gradients_aside(policy.sharding.working_depth)
    experts = ExpertGroup(step, policy.expert_depth) if policy.expert_depth else None
    row = row if policy.local_steps else step
    return Meshes(job, row, step, job.among(grid.column), experts), policy


class TensorMpu:
    """torch's groups for tensor parallelism among `size` neighbours, under Megatron's names."""

    def __init__(self, job: Mesh, size: int) -> None:
        """Collective."""
        made = job.world.device_meshes
        if size not in made:
            job.barrier(Action.CONNECT_GROUP())  # torch would wait in silence for a failed rank
            # DTensor's caches outlive process groups, and would take a mesh of the same names for
            # one from before `destroy_process_group`.
            shape, axes = (job.size // size, size), ("data", f"tensor {uuid.uuid4().hex}")
            made[size] = init_device_mesh(job.world.device.type, shape, mesh_dim_names=axes)
        self._data_mesh, self.tensor_mesh = (made[size][axis] for axis in made[size].mesh_dim_names)

    def get_data_parallel_group(self) -> Any:
        return self._data_mesh.get_group()

    def get_tensor_model_parallel_group(self) -> Any:
        return self.tensor_mesh.get_group()


def _two_tracks_are_safe(job: Mesh) -> bool:
    """Whether every rank's NCCL orders the launches of its communicators. Collective."""
    if not job.world.uses_nccl:
        return False
    if unordered := job.any(Action.OPEN_LINK(), not launch_order.is_ordered()):
        log.warn_once(
            "Gathers inside a node will wait behind reductions, since running both at once could "
            f"deadlock. To overlap them, use NCCL 2.26 or later and set {launch_order.VARIABLE}=1 "
            "on every rank before torch.distributed starts, as zeropp launch does."
        )
    return not unordered


def connect_pairs(step: Mesh, policy: Policy, dtypes: Collection[torch.dtype]) -> None:
    """Prepare the links over which gradients of `dtypes` will go point to point. Collective.

    See Note [Connecting pairs].
    """
    if not step.world.uses_nccl:
        return
    mesh = step.for_gradients
    wires = {policy.wire_element.dtype if policy.wire_element else dtype for dtype in dtypes}
    by_hops = [dtype for dtype in wires if not flat_link_for(mesh, policy, dtype)]

    def connect_links() -> None:
        for link, encoding in zip(mesh.links, policy.reducing, strict=True):
            assert isinstance(link, NcclLink)
            if any(encoding != EXACT or dtype != torch.float32 for dtype in by_hops):
                link.connect_pairs()

    mesh.run(Action.OPEN_LINK(), connect_links)
