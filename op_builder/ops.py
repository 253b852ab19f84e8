"""The native ops: what each is made of."""

import platform

from .builder import CUDAOpBuilder, OpBuilder, Source

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_INSTRUCTION_SETS: dict[str, tuple[str, ...]] = {"portable": ()}
if platform.machine() == "x86_64":
    _INSTRUCTION_SETS |= {"avx2": _AVX2, "avx512": _AVX512}

# Optimizing pybind11 fully would take longer than compiling the kernels.
_BINDING_FLAGS = ("-O1",)


def _cpu_sources(folder: str) -> tuple[Source, ...]:
    """The kernels are compiled for each instruction set, and one is chosen at run time."""
    # With no fused multiply-add, every instruction set and device rounds alike.
    flags = ("-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno")
    kernels = (
        Source(f"{folder}/cpu.cpp", (f"-DZPP_ISA={name}", *instructions, *flags))
        for name, instructions in _INSTRUCTION_SETS.items()
    )
    return Source(f"{folder}/bindings.cpp", _BINDING_FLAGS), *kernels


def _cuda_sources(folder: str) -> tuple[Source, ...]:
    return (
        Source(f"{folder}/bindings.cpp", ("-DZPP_CUDA", *_BINDING_FLAGS)),
        Source(f"{folder}/cuda.cu", ("--fmad=false",)),
    )


class LocoQuantBuilder(OpBuilder):
    name = "loco_quant"
    deepspeed_names = ("QUANTIZER",)
    sources = _cpu_sources("loco_quant")


class PartitionGatherBuilder(OpBuilder):
    name = "partition_gather"
    sources = _cpu_sources("partition_gather")


class CPUAdamBuilder(OpBuilder):
    name = "cpu_adam"
    deepspeed_names = ("CPU_ADAM", "CPU_LION", "CPU_ADAGRAD")
    sources = _cpu_sources("adam")


class CrossEntropyBuilder(OpBuilder):
    name = "cross_entropy"
    sources = _cpu_sources("cross_entropy")


class SharedMemoryBuilder(OpBuilder):
    name = "shared_memory"
    sources = (Source("shared_memory/rings.cpp", _BINDING_FLAGS),)


class AsyncIOBuilder(OpBuilder):
    name = "async_io"
    deepspeed_names = ("AIO",)
    sources = (Source("async_io/queue.cpp", _BINDING_FLAGS),)


class LocoQuantCudaBuilder(CUDAOpBuilder):
    name = "loco_quant_cuda"
    deepspeed_names = ("QUANTIZER",)
    sources = _cuda_sources("loco_quant")


class PartitionGatherCudaBuilder(CUDAOpBuilder):
    name = "partition_gather_cuda"
    sources = _cuda_sources("partition_gather")


class FusedAdamBuilder(CUDAOpBuilder):
    name = "fused_adam"
    deepspeed_names = ("FUSED_ADAM", "FUSED_LION")
    sources = _cuda_sources("adam")


class CrossEntropyCudaBuilder(CUDAOpBuilder):
    name = "cross_entropy_cuda"
    sources = _cuda_sources("cross_entropy")


ALL_OPS: dict[str, type[OpBuilder]] = {
    builder.name: builder
    for builder in (
        LocoQuantBuilder,
        PartitionGatherBuilder,
        CPUAdamBuilder,
        CrossEntropyBuilder,
        SharedMemoryBuilder,
        AsyncIOBuilder,
        LocoQuantCudaBuilder,
        PartitionGatherCudaBuilder,
        FusedAdamBuilder,
        CrossEntropyCudaBuilder,
    )
}
