"""DeepSpeed's getters of process groups. They name no engine, so they follow the latest one.

The sequence getters follow the latest sequence group instead. Trainer asks for it at every step,
also after a frozen model has been given an engine with no `mpu`.
"""

import types
from typing import Any

import torch.distributed as dist

from zeropp.comm.sequence_group import SequenceGroup
from zeropp.errors import UsageError

latest = types.SimpleNamespace(mpu=None, sequence_group=None)


def data_group_of(mpu: Any) -> Any:
    return dist.group.WORLD if mpu is None else mpu.get_data_parallel_group()


def get_data_parallel_group() -> Any:
    """The ranks that hold the same parameters as this one, and work on other batches."""
    return data_group_of(latest.mpu)


def get_data_parallel_rank() -> int:
    return dist.get_rank(get_data_parallel_group())


def get_data_parallel_world_size() -> int:
    return dist.get_world_size(get_data_parallel_group())


def get_sequence_data_parallel_group() -> Any:
    """The ranks that hold the same parameters as this one, and so shard them together."""
    return getattr(latest.mpu, "get_sequence_data_parallel_group", get_data_parallel_group)()


def get_model_parallel_world_size() -> int:
    return dist.get_world_size() // dist.get_world_size(get_sequence_data_parallel_group())


def get_tensor_model_parallel_group() -> Any:
    if not hasattr(latest.mpu, "get_tensor_model_parallel_group"):
        raise UsageError("There is no tensor group. Initialize with tensor_parallel first.")
    return latest.mpu.get_tensor_model_parallel_group()


def get_tensor_model_parallel_world_size() -> int:
    return dist.get_world_size(get_tensor_model_parallel_group())


def get_tensor_model_parallel_rank() -> int:
    return dist.get_rank(get_tensor_model_parallel_group())


def get_sequence_parallel_group() -> Any:
    if (group := _sequence_group()) is None:
        raise UsageError(
            "There is no sequence-parallel group yet. Call "
            "UlyssesSPAttentionHF.register_with_transformers first, with a size above 1."
        )
    return group.process_group


def get_sequence_parallel_world_size() -> int:
    return group.size if (group := _sequence_group()) else 1


def get_sequence_parallel_rank() -> int:
    return group.rank if (group := _sequence_group()) else 0


def _sequence_group() -> SequenceGroup | None:
    group: SequenceGroup | None = latest.sequence_group
    return group if group and group.mesh.world.default_group is dist.group.WORLD else None
