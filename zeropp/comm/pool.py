"""Short-lived buffers. On CPU a fresh large one costs page faults every time, so we reuse them."""

import threading

import torch
from torch import Tensor

from zeropp.comm import heap
from zeropp.torch_private import holders


class Pool:
    """Hands out buffers, and reuses one only once no tensor refers to it.

    Nothing is returned by hand, so a view that someone kept can never be overwritten.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._on_host = device, device.type == "cpu"
        self._nothing = torch.empty(0, device=device)  # its `new_empty` beats `torch.empty`
        self._blocks: list[Tensor] = []
        self._lock = threading.Lock()

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Return an uninitialized buffer. For queued jobs, which are never in inference mode."""
        if not self._on_host:  # the caching allocator is a pool already
            return self._nothing.new_empty(numel, dtype=dtype)
        size = numel * dtype.itemsize
        with self._lock:
            # `.data` drops the version counter that the block's earlier users bumped.
            return self._block(size)[:size].view(dtype).data

    def _block(self, size: int) -> Tensor:
        near = [b for b in self._blocks if size // 2 <= len(b) <= 2 * size and holders(b) == 1]
        fitting = [block for block in near if len(block) >= size]
        if fitting:
            return min(fitting, key=len)
        # A free block that is a little too small is replaced rather than kept beside the new one,
        # so the pool stays as small as its peak use.
        if near:
            self._blocks = [block for block in self._blocks if block is not near[0]]
            near.clear()
        self._blocks.append(torch.empty(size, dtype=torch.uint8, device=self.device))
        return self._blocks[-1]

    def trim(self) -> None:
        """Let go of every block, and of all freed host memory: see Note [The C heap].

        Blocks in use are freed by their last holder.
        """
        with self._lock:
            self._blocks = []
        heap.trim()

    @property
    def nbytes(self) -> int:
        return sum(len(block) for block in self._blocks)
