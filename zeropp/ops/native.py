"""Calls the build of an op that serves a device. The op checks every tensor that it is given."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from zeropp import torch_private
from zeropp.errors import UsageError
from zeropp.op_builder import OpBuilder


class Op(NamedTuple):
    cpu: OpBuilder
    cuda: OpBuilder

    def load(self, device: torch.device) -> Any:
        """The build that serves `device`, which is compiled now if it has not been."""
        kind = device.type  # slow to read
        if kind not in ("cpu", "cuda"):
            raise UsageError(f"zeropp's kernels run on the CPU and on CUDA, not on {device}.")
        return (self.cpu if kind == "cpu" else self.cuda).load()

    def call(self, name: str, device: torch.device, *args: Any, threads: int | None = None) -> None:
        """Runs a function of the op now, or on CUDA queues it on the device's current stream."""
        function, card = _function(self, name, device)
        if card is None:
            function((torch.get_num_threads() if threads is None else threads, -1, 0), *args)
        elif (stream := torch_private.raw_cuda_stream(card)) is not None:
            function((1, card, stream), *args)
        else:
            with torch.cuda.device(device):
                self.call(name, device, *args, threads=threads)


@functools.cache
def _function(op: Op, name: str, device: torch.device) -> tuple[Any, int | None]:
    """Return a function of the op, and the number of the card that it runs on, if any."""
    return getattr(op.load(device), name), None if device.type == "cpu" else device.index


def export(tensor: Tensor | None) -> Any:
    """A DLPack capsule. Unlike `__dlpack__`, this syncs no stream and accepts parameters."""
    if tensor is None:
        return None
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_neg():
        raise UsageError(
            f"zeropp's kernels need plain dense tensors, not a {tensor.layout} one on "
            f"{tensor.device}. Turn off `sparse=True`, or pass a dense copy."
        )
    # A view keeps its shape and offset when its storage is resized, so its pointer proves nothing.
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise UsageError(f"A tensor of shape {tuple(tensor.shape)} has had its memory released.")
    return to_dlpack(tensor)
