"""The rest of DeepSpeed's accelerator: seeds, random state, dtypes and memory."""

import contextlib
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zeropp import log
from zeropp.accelerator import _Accelerator
from zeropp.comm.bootstrap import uses_gpu


def _bytes_in(file: str, key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc", file).read_text())[0])


class _Either(_Accelerator):
    def is_fp16_supported(self) -> bool:
        return True

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.device.type == self.device_name()

    def memory_cached(self, device_index: int | None = None) -> Any:
        return self.memory_reserved(device_index)

    def max_memory_cached(self, device_index: int | None = None) -> Any:
        return self.max_memory_reserved(device_index)


class _Gpu(_Either):
    def set_rng_state(self, new_state: Tensor, device_index: int | None = None) -> None:
        torch.cuda.set_rng_state(new_state, "cuda" if device_index is None else device_index)

    def get_rng_state(self, device_index: int | None = None) -> Tensor:
        return torch.cuda.get_rng_state("cuda" if device_index is None else device_index)

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1]

    def available_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0]


class _Cpu(_Either):
    """Its memory is what the process has resident."""

    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    initial_seed = staticmethod(torch.initial_seed)

    def is_bf16_supported(self) -> bool:
        return True

    def set_rng_state(self, new_state: Tensor, device_index: int | None = None) -> None:
        torch.set_rng_state(new_state)

    def get_rng_state(self, device_index: int | None = None) -> Tensor:
        return torch.get_rng_state()

    def memory_allocated(self, device_index: int | None = None) -> int:
        return _bytes_in("self/status", "VmRSS")

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return _bytes_in("self/status", "VmHWM")

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        Path("/proc/self/clear_refs").write_text("5")

    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats

    def total_memory(self, device_index: int | None = None) -> int:
        return _bytes_in("meminfo", "MemTotal")

    def available_memory(self, device_index: int | None = None) -> int:
        return _bytes_in("meminfo", "MemAvailable")


def get_accelerator() -> _Either:
    return _Gpu() if uses_gpu() else _Cpu()


def see_memory_usage(message: str, force: bool = False) -> None:
    """Log what the device holds, and its peak since the last call."""
    if not force:
        return
    device, host = get_accelerator(), _Cpu()
    sizes = {
        "allocated": device.memory_allocated(),
        "at the peak": device.max_memory_allocated(),
        "reserved": device.memory_reserved(),
        "in use on the host": host.total_memory() - host.available_memory(),
    }
    listed = ", ".join(f"{size / 2**30:.2f} GiB {what}" for what, size in sizes.items())
    log.warn(f"{message}: {listed}")  # it was asked for, and frameworks hide lower levels
    with contextlib.suppress(OSError):  # some sandboxes refuse
        device.reset_peak_memory_stats()
