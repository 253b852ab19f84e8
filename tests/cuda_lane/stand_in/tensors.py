"""A twin's two needs: a CUDA tensor's bytes as a CPU tensor, and telling the race detector."""

import traceback
from pathlib import Path

import torch

from stand_in.library import library

CPU = torch.device("cpu")
_FRAMES_SHOWN = 6
_faults_located = 0


def on_cpu(tensor):
    """A CPU tensor over the same bytes, which does not keep them alive."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        raise RuntimeError("A kernel was given a CUDA tensor whose memory has been released.")
    storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), CPU, storage.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def record_access(tensor, kernel, *, writes):
    """Tells of a use of every byte from the tensor's first element to its last.

    A CUDA tensor is used on its card's current stream, and any other by the host.
    """
    if not tensor.numel():
        return
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    stream = torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0
    size = span * tensor.element_size()
    library.stand_in_access(tensor.data_ptr(), size, stream, tensor.is_cpu, writes, kernel.encode())


def locate_faults():
    """Adds Python's stack to the log if there are new faults, since the library cannot see it."""
    global _faults_located  # noqa: PLW0603
    faults = library.stand_in_counter(b"faults")
    if faults > _faults_located:
        _faults_located = faults
        places = [
            f"{Path(frame.filename).name}:{frame.lineno}"
            for frame in traceback.extract_stack()
            if not {"site-packages", "stand_in"} & set(Path(frame.filename).parts)
        ]
        library.stand_in_locate_fault(" > ".join(places[-_FRAMES_SHOWN:]).encode())
