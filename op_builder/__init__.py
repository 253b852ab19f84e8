"""Builders of the native ops. Nothing here imports torch until an op is loaded."""

from .builder import CUDAOpBuilder, OpBuilder
from .ops import (
    ALL_OPS,
    AsyncIOBuilder,
    CPUAdamBuilder,
    CrossEntropyBuilder,
    CrossEntropyCudaBuilder,
    FusedAdamBuilder,
    LocoQuantBuilder,
    LocoQuantCudaBuilder,
    PartitionGatherBuilder,
    PartitionGatherCudaBuilder,
    SharedMemoryBuilder,
)
from .toolchain import BuildError

__all__ = [
    "ALL_OPS",
    "AsyncIOBuilder",
    "BuildError",
    "CPUAdamBuilder",
    "CUDAOpBuilder",
    "CrossEntropyBuilder",
    "CrossEntropyCudaBuilder",
    "FusedAdamBuilder",
    "LocoQuantBuilder",
    "LocoQuantCudaBuilder",
    "OpBuilder",
    "PartitionGatherBuilder",
    "PartitionGatherCudaBuilder",
    "SharedMemoryBuilder",
]
