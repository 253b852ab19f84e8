"""The native ops: what each is made of."""

import platform

from .builder import CUDAOpBuilder, OpBuilder, Source

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")


def _each_instruction_set(path: str, *flags: str) -> list[Source]:
    """One source, compiled for every instruction set that the op can choose at run time."""
    targets: dict[str, tuple[str, ...]] = {"portable": ()}
    if platform.machine() == "x86_64":
        targets |= {"avx2": _AVX2, "avx512": _AVX512}
    return [Source(path, (f"-DZPP_ISA={isa}", *extra, *flags)) for isa, extra in targets.items()]


class LocoQuantBuilder(OpBuilder):
    name = "loco_quant"
    deepspeed_names = ("QUANTIZER",)
    sources = (
        Source("loco_quant/bindings.cpp"),
        *_each_instruction_set("loco_quant/cpu.cpp", "-ffp-contract=off"),
    )


class PartitionGatherBuilder(OpBuilder):
    name = "partition_gather"
    sources = (
        Source("partition_gather/bindings.cpp"),
        *_each_instruction_set("partition_gather/cpu.cpp", "-ffp-contract=off"),
    )


class CPUAdamBuilder(OpBuilder):
    name = "cpu_adam"
    deepspeed_names = ("CPU_ADAM", "CPU_LION", "CPU_ADAGRAD")
    sources = (Source("adam/bindings.cpp"), *_each_instruction_set("adam/cpu.cpp"))


class LocoQuantCudaBuilder(CUDAOpBuilder):
    name = "loco_quant_cuda"
    deepspeed_names = ("QUANTIZER",)
    sources = (Source("loco_quant/bindings.cpp"), Source("loco_quant/cuda.cu", ("--fmad=false",)))


class PartitionGatherCudaBuilder(CUDAOpBuilder):
    name = "partition_gather_cuda"
    sources = (
        Source("partition_gather/bindings.cpp"),
        Source("partition_gather/cuda.cu", ("--fmad=false",)),
    )


class FusedAdamBuilder(CUDAOpBuilder):
    name = "fused_adam"
    deepspeed_names = ("FUSED_ADAM", "FUSED_LION")
    sources = (Source("adam/bindings.cpp"), Source("adam/cuda.cu"))


ALL_OPS: dict[str, type[OpBuilder]] = {
    builder.name: builder
    for builder in (
        LocoQuantBuilder,
        PartitionGatherBuilder,
        CPUAdamBuilder,
        LocoQuantCudaBuilder,
        PartitionGatherCudaBuilder,
        FusedAdamBuilder,
    )
}
