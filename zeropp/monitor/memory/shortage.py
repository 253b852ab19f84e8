"""Reading one of torch's errors: which memory ran out, and how it stood at that moment."""

import re
from typing import NamedTuple

import torch

from zeropp.comm import heap

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = rf"([\d.]+) ({'|'.join(_UNITS)})"
_ON_HOST = "DefaultCPUAllocator:"  # its error is a plain RuntimeError


class Shortage(NamedTuple):
    """In bytes. Only CUDA's allocator tells the last three."""

    on_host: bool
    asked: int  # by the allocation that failed
    in_use: int  # by torch's tensors on a GPU, or by the whole process on the host
    capacity: int = 0
    unused: int = 0  # reserved by torch, in pieces that are too small
    foreign: int = 0  # held outside this process's allocator


def is_shortage(error: BaseException | None) -> bool:
    if not isinstance(error, RuntimeError) or [*map(type, error.args)] not in ([], [str]):
        return False
    return isinstance(error, torch.OutOfMemoryError) or _ON_HOST in str(error)


def read_shortage(error: BaseException, device: torch.device) -> Shortage | None:
    """Return None if a GPU other than `device` ran out, since no engine's state is there.

    The error's own figures come first, since a backward frees much as it unwinds.
    """
    if (gpu := re.search(r"GPU (\d+) has", str(error))) and int(gpu[1]) != device.index:
        return None

    def size(pattern: str) -> int:
        found = re.search(pattern.format(_SIZE), str(error))
        return round(float(found[1]) * _UNITS[found[2]]) if found else 0

    asked = size("ried to allocate {}")
    if device.type == "cpu" or _ON_HOST in str(error):
        return Shortage(True, asked, heap.resident_bytes())
    in_use = size("{} is allocated by PyTorch") or torch.cuda.memory_allocated(device)
    capacity, unused = size("total capacity of {}"), size("{} is reserved by PyTorch")
    foreign = max(capacity - size("{} is free") - in_use - unused, 0)
    return Shortage(False, asked, in_use, capacity, unused, foreign)


def shown(nbytes: float) -> str:
    """In torch's units, so that the figures add up with those of its message."""
    unit = "GiB" if nbytes >= _UNITS["GiB"] else "MiB"
    return f"{nbytes / _UNITS[unit]:.2f} {unit}"
