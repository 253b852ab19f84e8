"""What the sdist and the wheels hold, and that they work away from the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from zeropp.op_builder import ALL_OPS, BuildError, prebuild

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
CPU_OPS = ["loco_quant", "partition_gather", "cpu_adam", "cross_entropy"]
CPU_OPS += ["shared_memory", "async_io"]

BUILD_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from setuptools import build_meta
getattr(build_meta, "build_" + sys.argv[1])(sys.argv[2])
"""

STEP_WITH_CPU_ADAM = """
import torch, zeropp
from zeropp.op_builder import CPUAdamBuilder, LocoQuantBuilder
from zeropp.ops.adam import DeepSpeedCPUAdam

weight = torch.nn.Parameter(torch.ones(3))
weight.grad = torch.ones(3)
DeepSpeedCPUAdam([weight], lr=0.25).step()
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}
print(zeropp.__file__, CPUAdamBuilder().status()[0], LocoQuantBuilder().status()[0])
print(round(weight[0].item(), 4), len(runtimes))
"""


@pytest.fixture(autouse=True)
def no_switches(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("ZEROPP_BUILD_", "DS_BUILD_")):
            monkeypatch.delenv(name)


def build(kind, source, out, **environment):
    result = subprocess.run(
        [sys.executable, "-c", BUILD_WITHOUT_TORCH, kind, str(out)],
        cwd=source,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise RuntimeError(result.stderr)
    (artifact,) = out.iterdir()
    return artifact


@pytest.fixture(scope="module")
def unpacked_sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info", "tests")
    shutil.copytree(ROOT, folder / "checkout", symlinks=True, ignore=ignored)
    sdist = build("sdist", folder / "checkout", folder / "dist")
    with tarfile.open(sdist) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder / sdist.name.removesuffix(".tar.gz")


def files_under(folder, prefix):
    return {
        f"{prefix}/{path.relative_to(folder)}"
        for path in folder.rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def test_a_plain_wheel_needs_no_tools_and_holds_one_package(unpacked_sdist, tmp_path):
    wheel = build("wheel", unpacked_sdist, tmp_path, PATH="")
    assert wheel.name.endswith("-py3-none-any.whl")
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if not name.startswith("zeropp-")}
    assert shipped == (
        files_under(ROOT / "zeropp", "zeropp")
        | files_under(ROOT / "op_builder", "zeropp/op_builder")
        | files_under(ROOT / "csrc", "zeropp/csrc")
    )


def test_a_prebuilt_wheel_runs_with_no_compiler(unpacked_sdist, tmp_path):
    wheel = build("wheel", unpacked_sdist, tmp_path / "dist", DS_BUILD_CPU_ADAM="1")
    assert f"-cp3{sys.version_info.minor}-" in wheel.name
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    environment = {"PATH": "", "PYTHONPATH": os.pathsep.join([str(site), *sys.path[1:]])}
    environment |= {"ZEROPP_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path), "CXX": ""}
    output = subprocess.check_output(
        [sys.executable, "-c", STEP_WITH_CPU_ADAM],
        cwd=tmp_path,
        env=os.environ | environment,
        text=True,
    )
    assert output.split() == [f"{site}/zeropp/__init__.py", "prebuilt", "unavailable", "0.75", "1"]
    assert not (tmp_path / "cache").exists()


def test_prebuilding_with_no_compiler_fails_the_install(unpacked_sdist, tmp_path):
    with pytest.raises(RuntimeError, match=r"zeropp: No C\+\+ compiler was found"):
        build("wheel", unpacked_sdist, tmp_path, ZEROPP_BUILD_OPS="1", PATH="", CXX="")


@pytest.mark.parametrize(
    ("switches", "expected"),
    [
        ({}, []),
        ({"ZEROPP_BUILD_OPS": "0"}, []),
        ({"ZEROPP_BUILD_OPS": "1"}, CPU_OPS),
        ({"DS_BUILD_OPS": "1", "DS_BUILD_CPU_ADAM": "0"}, [*CPU_OPS[:2], *CPU_OPS[3:]]),
        ({"DS_BUILD_CPU_LION": "1"}, ["cpu_adam"]),
        ({"DS_BUILD_QUANTIZER": "1"}, ["loco_quant", "loco_quant_cuda"]),
        ({"ZEROPP_BUILD_OPS": "0", "ZEROPP_BUILD_FUSED_ADAM": "1"}, ["fused_adam"]),
    ],
)
def test_switches_without_nvcc(switches, expected, monkeypatch):
    for name, value in {**switches, "CUDA_HOME": "/nowhere"}.items():
        monkeypatch.setenv(name, value)
    assert prebuild.ops_asked_for() == expected


def test_the_general_switch_takes_the_cuda_ops_where_there_is_nvcc(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("ZEROPP_BUILD_OPS", "1")
    assert prebuild.ops_asked_for() == list(ALL_OPS)


def test_a_switch_is_1_or_0(monkeypatch):
    monkeypatch.setenv("DS_BUILD_OPS", "yes")
    with pytest.raises(BuildError, match='DS_BUILD_OPS is "yes"'):
        prebuild.ops_asked_for()


@pytest.mark.parametrize("name", CPU_OPS)
def test_no_op_is_tuned_to_the_machine_that_builds_it(name):
    op = ALL_OPS[name]()
    assert not [flag for step in op._plan().steps for flag in step.command if "=native" in flag]
