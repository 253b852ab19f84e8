"""Calls the build of an op that serves a device. The op checks every tensor that it is given."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from zeropp.errors import UsageError
from zeropp.op_builder import OpBuilder


class Op(NamedTuple):
    cpu: OpBuilder
    cuda: OpBuilder

    def call(self, name: str, device: torch.device, *args: Any, threads: int | None = None) -> None:
        """Runs a function of the op now, or on CUDA queues it on the device's current stream."""
        threads = torch.get_num_threads() if threads is None else threads
        if device.type == "cpu":
            getattr(self.cpu.load(), name)((threads, -1, 0), *args)
        elif device.type == "cuda":
            with torch.cuda.device(device):
                stream = torch.cuda.current_stream().cuda_stream
                getattr(self.cuda.load(), name)((threads, device.index, stream), *args)
        else:
            raise UsageError(f"zeropp's kernels run on the CPU and on CUDA, not on {device}.")


def export(tensor: Tensor | None) -> Any:
    """A DLPack capsule. Unlike `__dlpack__`, this syncs no stream and accepts parameters."""
    if tensor is None:
        return None
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_neg():
        raise UsageError(
            f"zeropp's kernels need plain dense tensors, not a {tensor.layout} one on "
            f"{tensor.device}. Turn off `sparse=True`, or pass a dense copy."
        )
    # A view keeps its shape and offset when its storage is resized, so its pointer proves nothing.
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise UsageError(f"A tensor of shape {tuple(tensor.shape)} has had its memory released.")
    return to_dlpack(tensor)
