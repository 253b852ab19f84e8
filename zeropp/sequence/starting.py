"""What `initialize` does for sequence parallelism, whichever way it was asked for."""

import dataclasses
from typing import Any

from torch import nn

from zeropp.comm.latest_groups import latest
from zeropp.comm.mesh import Mesh
from zeropp.config.values import number_if_written_as_one
from zeropp.errors import ConfigError
from zeropp.plan.grid import Grid
from zeropp.sequence import forwards
from zeropp.sequence.ulysses import SequenceMpu

_KEY = "sequence_parallel_size"


def with_size(config: dict[str, Any], mpu: Any, mesh_param: Any, ranks: int) -> dict[str, Any]:
    """Return `config` with the group size that `mpu` or `mesh_param` gives, if either does."""
    sizes = {}
    if isinstance(mpu, SequenceMpu):
        sizes["the mpu"] = mpu.get_sequence_parallel_world_size()
    if mesh_param is not None:
        pair = mesh_param if isinstance(mesh_param, tuple | list) else ()
        if [type(size) for size in pair] != [int, int] or pair[0] * pair[1] != ranks:
            raise ConfigError(
                f"mesh_param is {mesh_param!r}. Give (data-parallel size, sequence-parallel size), "
                f"whose product is the number of ranks, {ranks}."
            )
        sizes["mesh_param"] = pair[1]
    if not sizes:
        return config
    if (written := number_if_written_as_one(config.get(_KEY))) not in (None, 0, 1, "auto"):
        sizes["the config"] = written
    size, *others = sizes.values()
    if any(other != size for other in others):
        said = " and ".join(f"{value!r} in {source}" for source, value in sizes.items())
        raise ConfigError(f"{_KEY} is {said}. Make them the same, or give it once.")
    return config | {_KEY: size}


def prepare(
    model: nn.Module, mpu: Any, size: int, job: Mesh, grid: Grid, trains: bool
) -> tuple[Any, Grid]:
    """Return the engine's `mpu` and grid, having let `model` run on slices if it is to."""
    if size > 1 and mpu is None:
        mpu = SequenceMpu(job, size, disable_in_eval=True, adds_loss=True)
    if isinstance(mpu, SequenceMpu):
        mpu.adopt(model, for_engine=True)
        mpu.sequence_group.mesh.control.timeout_seconds = job.control.timeout_seconds
    elif size > 1:
        raise ConfigError(f"{_KEY} does not combine with a model-parallel mpu. Leave one out.")
    elif latest.sequence_group is not None:
        forwards.keep_whole(model, trains)
    return mpu, dataclasses.replace(grid, sequence_size=size)
