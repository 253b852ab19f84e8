"""Builds the kernels in ways that users do not, and runs the other tests of this folder on them.

All the ops go in one library, since pybind11 takes as long to compile for one as for all.
"""

import ctypes.util
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from ops_targets import INSTRUCTION_SETS

from zeropp.errors import UsageError
from zeropp.op_builder import ALL_OPS, BuildError, CUDAOpBuilder, OpBuilder
from zeropp.op_builder.cuda import find_toolkit
from zeropp.op_builder.toolchain import Step, binding_includes, find_compiler, output_of, run_steps
from zeropp.ops.native import export

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HERE, CSRC = Path(__file__).parent, OpBuilder.csrc
CPU_OPS = [op for op in ALL_OPS.values() if not issubclass(op, CUDAOpBuilder)]
CPU_OPS = [op for op in CPU_OPS if len(op.sources) > 1]  # the others have no kernels
CUDA_OPS = [op for op in ALL_OPS.values() if issubclass(op, CUDAOpBuilder)]
KERNEL_TESTS = [f"test_ops_{n}.py" for n in ("quant", "partition", "step", "compact", "errors")]
KERNEL_TESTS += ["test_ops_loss.py", "test_ops_released.py"]
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1"]


def unity(folder, name, sources):
    """A file that includes each source, and names each op's module if they are bindings."""
    lines = [
        f'#define ZPP_MODULE {op.name}\n#include "{source.path}"\n#undef ZPP_MODULE\n'
        for op, source in zip(CPU_OPS, sources)
    ]
    (folder / name).write_text("".join(lines))
    return name


def compile_step(source, flags, output=None, csrc=CSRC):
    output = output or f"{source}.o"
    options = ["-std=c++17", "-fPIC", "-fvisibility=hidden", f"-I{csrc}", *binding_includes()]
    return Step(output, [*find_compiler().command, *options, *flags, "-c", source, "-o", output])


def link_step(library, objects, linker=None):
    linker = linker or [*find_compiler().command, "-fopenmp", *SANITIZERS]
    return Step(library, [*linker, "-shared", *objects, "-o", library], objects)


def run_tests(library, target, tests):
    """Runs tests in a Python whose every allocation, torch's too, AddressSanitizer guards."""
    runtimes = [
        output_of(*find_compiler().command, f"-print-file-name={name}").strip()
        for name in ("libasan.so", ctypes.util.find_library("stdc++"))
    ]
    env = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "ZEROPP_TEST_LIBRARY": str(library),
        "ZEROPP_TEST_TARGET": target,
    }
    options = ["-qsx", "--assert=plain", "-p", "no:cacheprovider", "-k", target]
    command = [sys.executable, "-m", "pytest", *options, *tests]
    return subprocess.run(
        command, cwd=HERE, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_cpu_kernels_pass_under_sanitizers_at_every_vector_width(tmp_path):
    """A width that this CPU lacks is built from portable instructions."""
    bindings, *kernels = zip(*(op.sources for op in CPU_OPS), strict=True)
    every_width = "-D__builtin_cpu_supports(feature)=true"
    flags = [*WARNINGS, *SANITIZERS, "-O0", every_width]
    steps, targets = [compile_step(unity(tmp_path, "bindings.cpp", bindings), flags)], []
    for sources in kernels:
        target = re.search(r"ZPP_ISA=(\w+)", " ".join(sources[0].flags))[1]
        usable = [f for f in sources[0].flags if target in INSTRUCTION_SETS or f[:2] != "-m"]
        flags = [*usable, *WARNINGS, *SANITIZERS, "-fopenmp", "-Wno-psabi", "-DZPP_UNROLL="]
        steps.append(compile_step(unity(tmp_path, f"{target}.cpp", sources), flags))
        targets.append(target)
    steps.append(link_step("ops.so", [step.output for step in steps]))
    run_steps(steps, tmp_path, "the sanitized ops")
    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda t: run_tests(tmp_path / "ops.so", t, KERNEL_TESTS), targets)
    for run in runs:
        assert run.returncode == 0, run.stdout


@pytest.fixture(scope="module")
def toolkit():
    try:
        return find_toolkit()
    except BuildError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def cuda_build(toolkit, tmp_path_factory):
    """A folder with the CUDA ops built three ways: gpu.so, shim.so and planted.so."""
    folder = tmp_path_factory.mktemp("cuda")
    bindings, kernels = zip(*(op.sources for op in CUDA_OPS))
    flags = [*bindings[0].flags, *WARNINGS, "-O0"]
    steps = [compile_step(unity(folder, "bindings.cpp", bindings), flags)]

    capabilities = [(8, 0), (9, 0), (10, 0)]  # the last needs CUDA 12.8
    cards = [10 * major for major, minor in capabilities if (major, minor) in toolkit.capabilities]
    device = [str(toolkit.nvcc), *(f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in cards)]
    strict = ["-Werror=all-warnings", "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage"]
    strict += [f"-Xcompiler={flag}" for flag in WARNINGS]
    for op, source in zip(CUDA_OPS, kernels):
        options = [*op()._flags(source), *strict, f"-I{CSRC}", "-c", str(CSRC / source.path)]
        (folder / op.name).mkdir()
        options += ["--keep", f"--keep-dir={op.name}"]  # for its PTX
        steps.append(Step(f"{op.name}.o", [*device, *options, "-o", f"{op.name}.o"]))
    linker = [*device, f"-L{toolkit.home / 'lib'}"]
    steps.append(link_step("gpu.so", [step.output for step in steps], linker))

    faulty = shutil.copytree(CSRC, folder / "csrc")
    lanes = (faulty / "cuda/memory.h").read_text()
    assert lanes.count("if (slot < left_) data_") == 1
    (faulty / "cuda/memory.h").write_text(lanes.replace("if (slot < left_)", "if (slot <= left_)"))
    flags = [f"-I{HERE / 'shim'}", "-isystem", str(toolkit.home / "include")]
    flags += [*SANITIZERS, "-O0", "-ffp-contract=off", "-Wno-attributes"]
    for name, csrc in (("shim", CSRC), ("planted", faulty)):
        steps.append(compile_step(unity(folder, f"{name}.cpp", kernels), flags, csrc=csrc))
        steps.append(link_step(f"{name}.so", [steps[0].output, steps[-1].output]))
    run_steps(steps, folder, "the CUDA ops")
    return folder


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would run the kernel")
def test_cuda_kernels_compile_without_warnings_or_spills_and_report_a_failed_launch(cuda_build):
    spec = importlib.util.spec_from_file_location("loco_quant", cuda_build / "gpu.so")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    values = export(torch.zeros(128))
    with pytest.raises(UsageError, match="A CUDA kernel failed"):
        module.accumulate((1, -1, 0), values, values, None, 0, 1.0, False)


@pytest.fixture(scope="module")
def ptx(cuda_build):
    """Each kernel's code for sm_90, by the name of its job."""
    texts = [path.read_text() for path in cuda_build.glob("*/*compute_90.ptx")]
    entries = [entry for text in texts for entry in text.split(".entry ")[1:]]
    return {re.search(r"INS_\d+([A-Za-z]+?)EE", entry)[1]: entry for entry in entries}


def test_cuda_kernels_move_floats_16_bytes_at_a_time(ptx):
    for job in ("Quantize", "Compensate", "Encode", "EncodeSigns", "Fingerprint", "SquaredNorm"):
        assert "ld.global.v4" in ptx[job], job
    for job in ("Step", "CompactStep", "Recode", "Accumulate", "Copy", "Decode", "Land"):
        assert "ld.global.v4" in ptx[job] and "st.global.v4" in ptx[job], job


@pytest.mark.parametrize(("job", "arrays"), [("Step", 3), ("CompactStep", 2)])
def test_a_cuda_step_starts_its_loads_before_it_widens_any(ptx, job, arrays):
    """See Pending in csrc/cuda/memory.h. An array has two loads for fp32, and one for 16 bits."""
    assert ptx[job].partition("cvt.f32.f16")[0].count("ld.global.v4") >= 3 * arrays


@pytest.fixture(scope="module")
def shim_runs(cuda_build):
    one_test = ["test_ops_partition.py::test_pack"]
    with ThreadPoolExecutor() as pool:
        planted = pool.submit(run_tests, cuda_build / "planted.so", "shim", one_test)
        return run_tests(cuda_build / "shim.so", "shim", KERNEL_TESTS), planted.result()


def test_cuda_kernels_pass_through_the_shim(shim_runs):
    assert shim_runs[0].returncode == 0, shim_runs[0].stdout


def test_the_shim_catches_a_write_out_of_bounds(shim_runs):
    assert re.search(r"heap-buffer-overflow.*\nWRITE", shim_runs[1].stdout), shim_runs[1].stdout
