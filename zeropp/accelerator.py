"""`get_accelerator()`, with which DeepSpeed scripts name their device."""

from typing import Any

import torch

from zeropp.comm.bootstrap import uses_gpu

__all__ = ["get_accelerator"]


class _Accelerator:
    """`torch.cuda` or `torch.cpu`, with the methods that DeepSpeed adds to them."""

    def device_name(self, device_index: int | None = None) -> str:
        if not uses_gpu():
            return "cpu"
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return "nccl" if uses_gpu() else "gloo"

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.get_device_module(self.device_name()), name)


def get_accelerator() -> _Accelerator:
    return _Accelerator()
