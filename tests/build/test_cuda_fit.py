"""Which toolkit, driver and card go together, and what is said when they do not."""

import ctypes
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_op import isolated_project

from zeropp.op_builder import BuildError, cache, cuda
from zeropp.op_builder.cuda import Arch, Driver, Toolkit

pytestmark = pytest.mark.slow

KNOWN = [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)]
CUDA_13 = Toolkit(Path("/cuda/bin/nvcc"), Path("/cuda"), (13, 0), KNOWN)
CUDA_11 = Toolkit(Path("/cuda/bin/nvcc"), Path("/cuda"), (11, 4), [(7, 0), *KNOWN[:3]])

# Compiled against the toolkit's cuda.h, which holds our calls to the real prototypes and numbers.
DRIVER = """
#include <cuda.h>
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { *version = 12040; return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { *count = 3; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { *device = 10 + index; return CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute key, CUdevice device) {
  if (key == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = device == 10 ? 9 : 8;
  if (key == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = device == 10 ? 0 : 6;
  return CUDA_SUCCESS;
}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "find_driver", lambda: None)
    return isolated_project(tmp_path, monkeypatch)


@pytest.fixture
def toolkit():
    try:
        return cuda.find_toolkit()
    except BuildError:
        pytest.skip("needs nvcc")


def names(archs):
    return ";".join(map(str, archs))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("9.0;8.0", "8.0;9.0"),
        ("7.5 8.0  12.0+PTX", "7.5;8.0;12.0+PTX"),
        ("8.0,8.0,9.0a", "8.0;9.0"),
        ("Ampere;Hopper", "8.0;8.6+PTX;9.0+PTX"),
        ("", ""),
    ],
)
def test_arch_lists(text, expected):
    assert names(cuda.parse_archs(text)) == expected


@pytest.mark.parametrize("text", ["80", "sm_80", "8.0+ptx", "8.0;;x"])
def test_a_malformed_arch_list_shows_the_form(text):
    with pytest.raises(BuildError, match='Write them as "8.0;9.0'):
        cuda.parse_archs(text)


def test_named_archs_beat_visible_cards_which_beat_common_ones():
    driver = Driver((13, 0), [(8, 6), (9, 0)])
    assert names(cuda.choose_archs(CUDA_13, driver, [Arch((8, 0))])) == "8.0"
    assert names(cuda.choose_archs(CUDA_13, driver, [])) == "8.6;9.0"
    assert names(cuda.choose_archs(CUDA_13, None, [])) == "7.5;8.0;9.0;10.0;12.0+PTX"
    assert names(cuda.choose_archs(CUDA_11, None, [])) == "7.5;8.0+PTX"
    assert names(cuda.choose_archs(CUDA_11, Driver((13, 0), [(8, 9)]), [])) == "8.6"


@pytest.mark.parametrize(
    ("kit", "card", "message"),
    [(CUDA_13, (7, 0), "13.0.*capability 7.0"), (CUDA_11, (9, 0), "11.4.*capability 9.0")],
)
def test_a_card_that_the_toolkit_does_not_know_names_both(kit, card, message):
    with pytest.raises(BuildError, match=message):
        cuda.choose_archs(kit, Driver((13, 0), [card]), [])


@given(st.lists(st.sampled_from([*KNOWN, (8, 7), (10, 3), (12, 1)]), min_size=1, unique=True))
def test_what_is_chosen_for_the_cards_runs_on_them(cards):
    driver = Driver((13, 0), cards)
    assert cuda.misfit((13, 0), cuda.choose_archs(CUDA_13, driver, []), driver) is None


@pytest.mark.parametrize(
    ("version", "archs", "driver", "words"),
    [
        ((13, 0), "9.0", Driver((12, 4), [(9, 0)]), ["toolkit 13.0", "CUDA 12.4"]),
        ((12, 8), "8.0+PTX", Driver((12, 4), [(9, 0)]), ["toolkit 12.8", "CUDA 12.4"]),
        ((13, 0), "8.0", Driver((13, 0), [(8, 0), (9, 0)]), ["Code for 8.0", "capability 9.0"]),
        ((13, 0), "8.6", Driver((13, 0), [(8, 0)]), ["Code for 8.6", "capability 8.0"]),
        ((13, 0), "9.0+PTX", Driver((13, 0), [(8, 0)]), ["Code for 9.0+PTX", "capability 8.0"]),
    ],
)
def test_a_misfit_names_both_versions(version, archs, driver, words, monkeypatch):
    reason = cuda.misfit(version, cuda.parse_archs(archs), driver)
    assert all(word in reason for word in words)
    monkeypatch.setenv("DS_SKIP_CUDA_CHECK", "1")
    assert cuda.misfit(version, cuda.parse_archs(archs), driver) is None


@pytest.mark.parametrize(
    ("version", "archs", "driver"),
    [
        ((12, 8), "9.0", Driver((12, 4), [(9, 0)])),
        ((12, 4), "8.0", Driver((13, 0), [(8, 9)])),
        ((12, 4), "9.0+PTX", Driver((13, 0), [(12, 0)])),
        ((13, 0), "9.0", None),
    ],
)
def test_what_fits(version, archs, driver):
    assert cuda.misfit(version, cuda.parse_archs(archs), driver) is None


def test_reading_the_driver(toolkit, tmp_path, monkeypatch):
    (tmp_path / "driver.cpp").write_text(DRIVER)
    command = ["g++", "-shared", "-fPIC", f"-I{toolkit.home}/include", "driver.cpp", "-o", "d.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "d.so"))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    assert cuda.find_driver() == Driver((12, 4), [(8, 6), (9, 0)])


def test_a_missing_toolkit_says_where_it_was_sought(project, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    assert not project.cuda_builder().is_compatible()
    with pytest.raises(BuildError, match="nvcc was not found in /nowhere"):
        project.cuda_builder().load()


def test_a_driver_too_old_for_the_toolkit_stops_before_compiling(project, toolkit, monkeypatch):
    monkeypatch.setattr(cuda, "find_driver", lambda: Driver((10, 2), [(8, 0)]))
    with pytest.raises(BuildError, match=f"toolkit {cuda.dotted(toolkit.version)}.*CUDA 10.2"):
        project.cuda_builder().load()
    assert not project.cache.exists()


def test_built_without_a_gpu_and_loaded_without_a_toolkit(project, toolkit, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0")
    library = project.cuda_builder().build(cache.writable_folder()).library
    assert b"-arch sm_80" in library.read_bytes()
    assert b"-arch sm_90" in library.read_bytes()
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")

    def put_in(card):
        monkeypatch.setattr(cuda, "find_driver", lambda: Driver(toolkit.version, [card]))

    put_in((7, 5))
    assert project.cuda_builder().status()[0] == "buildable"
    put_in((8, 6))
    assert project.cuda_builder().status()[0] == "cached"

    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    assert project.cuda_builder().load().answer == 42
    put_in((7, 5))
    with pytest.raises(BuildError, match=r"(?s)nvcc was not found.*8.0;9.0.*capability 7.5"):
        project.cuda_builder().load()


@pytest.mark.parametrize("release", ["10.2", "11.8"])
def test_a_toolkit_that_is_too_old_is_named_before_compiling(project, monkeypatch, release):
    nvcc = project.folder / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "tools, release {release}, V"\n')
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(project.folder))
    with pytest.raises(BuildError, match=f"is of CUDA {release}, and the kernels need 12.0"):
        project.cuda_builder().load()


def test_rocm_is_named_and_nobody_is_sent_for_nvcc(project, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    monkeypatch.setattr("torch.version.hip", "7.1")
    state, why = project.cuda_builder().status()
    assert state == "unavailable" and "ROCm 7.1" in why and "nvcc" not in why
    assert "ROCm" in cuda.misfit((13, 0), cuda.parse_archs("9.0"), None)  # a prebuilt op
    assert project.builder().status()[0] == "buildable"
