"""Finds the CUDA toolkit, the driver and the cards, and decides what fits what."""

import ctypes
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .toolchain import BuildError, output_of

Version = tuple[int, int]

OLDEST_TOOLKIT = (12, 0)  # the oldest that has compiled the kernels

# Built for when no card is visible and none is named, as far as the toolkit knows them.
_COMMON_CARDS = [(7, 5), (8, 0), (9, 0), (10, 0), (12, 0)]
_FAMILIES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, _MINOR


def dotted(version: Sequence[int]) -> str:
    return f"{version[0]}.{version[1]}"


class Arch(NamedTuple):
    capability: Version
    ptx: bool = False

    def __str__(self) -> str:
        return dotted(self.capability) + ("+PTX" if self.ptx else "")

    def flag(self) -> str:
        number = "{}{}".format(*self.capability)
        code = f"[sm_{number},compute_{number}]" if self.ptx else f"sm_{number}"
        return f"-gencode=arch=compute_{number},code={code}"


class Toolkit(NamedTuple):
    nvcc: Path
    home: Path
    version: Version
    capabilities: list[Version]


class Driver(NamedTuple):
    version: Version  # the newest CUDA that it supports
    cards: list[Version]


def parse_archs(text: str) -> list[Arch]:
    """Reads a list in the form of TORCH_CUDA_ARCH_LIST, such as "8.0;9.0+PTX"."""
    for family, numbers in _FAMILIES.items():
        text = text.replace(family, numbers)
    archs = set()
    for word in re.findall(r"[^;,\s]+", text):
        # The kernels use nothing specific to "9.0a", so the plain architecture serves.
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", word)
        if match is None:
            raise BuildError(f'"{word}" is not a CUDA architecture. Write them as "8.0;9.0+PTX".')
        archs.add(Arch((int(match[1]), int(match[2])), ptx=bool(match[3])))
    return sorted(archs)


def why_not_cuda() -> str | None:
    """ROCm's torch calls AMD's cards "cuda" too. No torch is loaded while a wheel is built."""
    if not (rocm := getattr(sys.modules.get("torch.version"), "hip", None)):
        return None
    return (
        f"This torch is built for ROCm {rocm}, and zeropp's GPU kernels run only on NVIDIA's "
        "cards. Set DS_ACCELERATOR=cpu to train on the CPU, or keep DeepSpeed on AMD's."
    )


def find_nvcc() -> Path:
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        places, searched = [Path(home, "bin/nvcc")], f"in {home}, where CUDA_HOME points"
    else:
        places = [Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")]
        places += [nvcc for entry in sys.path for nvcc in Path(entry).glob("nvidia/*/bin/nvcc")]
        searched = "on PATH, in /usr/local/cuda or among Python's packages"
    nvcc = next((place.resolve() for place in places if place.is_file()), None)
    if nvcc is None:
        raise BuildError(
            f"nvcc was not found {searched}. Install the CUDA toolkit and point CUDA_HOME to it. "
            "The CPU ops do not need it."
        )
    return nvcc


def find_toolkit() -> Toolkit:
    if reason := why_not_cuda():
        raise BuildError(reason)
    nvcc = find_nvcc()
    release = re.search(r"release (\d+)\.(\d+)", output_of(str(nvcc), "--version"))
    if release and (version := (int(release[1]), int(release[2]))) < OLDEST_TOOLKIT:
        raise BuildError(
            f"{nvcc} is of CUDA {dotted(version)}, and the kernels need {dotted(OLDEST_TOOLKIT)} "
            "or later. Point CUDA_HOME to a newer toolkit, which need not match torch's CUDA."
        )
    known = re.findall(r"compute_(\d+)(\d)\b", output_of(str(nvcc), "--list-gpu-arch"))
    if release is None or not known:
        raise BuildError(f"{nvcc} does not answer as nvcc does. Point CUDA_HOME to a toolkit.")
    capabilities = sorted((int(major), int(minor)) for major, minor in known)
    # The nvcc on PATH is often a wrapper script, far from its headers.
    top = re.search(r" TOP=(.+)", output_of(str(nvcc), "--dryrun", "-E", "-x", "cu", os.devnull))
    home = Path(top[1]).resolve() if top else nvcc.parent.parent
    return Toolkit(nvcc, home, version, capabilities)


def find_driver() -> Driver | None:
    """Asks the driver itself, since torch is absent while a wheel is built."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int(0)
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    if library.cuInit(0) != 0:
        return None
    cards = set()
    for index in range(ask("cuDeviceGetCount")):
        device = ask("cuDeviceGet", index)
        major, minor = (ask("cuDeviceGetAttribute", key, device) for key in _CAPABILITY_ATTRIBUTES)
        cards.add((major, minor))
    version = ask("cuDriverGetVersion")
    return Driver((version // 1000, version % 1000 // 10), sorted(cards))


def _runs_natively(capability: Version, card: Version) -> bool:
    return capability[0] == card[0] and capability <= card


def choose_archs(toolkit: Toolkit, driver: Driver | None, named: Sequence[Arch]) -> list[Arch]:
    """What to compile for: what was named, or else the visible cards, or else the common ones."""
    known = toolkit.capabilities
    if named:
        archs = list(named)
    elif driver and driver.cards:
        nearest = {
            max((each for each in known if _runs_natively(each, card)), default=card)
            for card in driver.cards
        }
        archs = [Arch(capability) for capability in sorted(nearest)]
    else:
        common = [card for card in _COMMON_CARDS if card in known]
        archs = [Arch(card, ptx=card == common[-1]) for card in common]
    for arch in archs:
        if arch.capability not in known:
            raise BuildError(
                f"CUDA toolkit {dotted(toolkit.version)} ({toolkit.nvcc}) cannot compile for "
                f"compute capability {dotted(arch.capability)}: it knows "
                f"{', '.join(map(dotted, known))}. Point CUDA_HOME to a toolkit that supports "
                "that card, or name other cards in TORCH_CUDA_ARCH_LIST."
            )
    return archs


def misfit(toolkit: Version, archs: Sequence[Arch], driver: Driver | None) -> str | None:
    """Why code built by this toolkit for these architectures cannot run on this driver."""
    if reason := why_not_cuda():
        return reason
    if driver is None or os.environ.get("DS_SKIP_CUDA_CHECK") == "1":
        return None
    too_new = (
        f"CUDA toolkit {dotted(toolkit)} is too new for the driver, which supports CUDA "
        f"{dotted(driver.version)}. Update the driver, or build with a toolkit of "
        f"{dotted(driver.version)} or older (set CUDA_HOME)."
    )
    # A driver runs machine code from any toolkit of its major version, but no newer PTX.
    if toolkit[0] > driver.version[0]:
        return too_new
    for card in driver.cards:
        if any(_runs_natively(arch.capability, card) for arch in archs):
            continue
        if not any(arch.ptx and arch.capability <= card for arch in archs):
            return (
                f"Code for {';'.join(map(str, archs))} does not run on a card of compute "
                f"capability {dotted(card)}. Add it to TORCH_CUDA_ARCH_LIST, or unset that."
            )
        if toolkit > driver.version:
            return too_new
    return None
