"""What autograd keeps of a stage-3 forward.

Note [Saved weights]
A weight that autograd saves is replaced by its address in the bucket, so the graph holds no
gathered memory and a unit is released by dropping a reference. Unpacking any saved tensor tells
the schedule how far backward has come. Outputs are never inspected, so they may be of any type.
A view that escapes all this keeps its buffer alive: that costs memory, and is never wrong.
"""

from collections.abc import Callable, Sized
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from zeropp.comm.pool import storage_id
from zeropp.errors import UsageError
from zeropp.sharding.bucket import Bucket
from zeropp.sharding.parameter import is_released


class Weights(Protocol):
    def bucket_at(self, storage: int) -> Bucket | None: ...

    def flat_of(self, bucket: Bucket) -> Tensor: ...


class _Address(NamedTuple):
    bucket: Bucket
    updates: int
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class Saver:
    """The saved-tensor hooks of one call of a unit. Hooks that were there before still run."""

    def __init__(self, weights: Weights, returned: Sized, rewind: Callable[[int], None]) -> None:
        """Each tensor notes how many calls had `returned`, and `rewind` gets that back."""
        self._weights, self._returned, self._rewind = weights, returned, rewind
        self.used = False
        self._outer: Any = torch._C._autograd._top_saved_tensors_default_hooks(True)
        enclosing = getattr(self._outer[0], "__self__", None) if self._outer else None
        if isinstance(enclosing, Saver) and enclosing._weights is weights:
            self._outer = enclosing._outer
        torch._C._autograd._push_saved_tensors_default_hooks(self._pack, self._unpack)

    def close(self) -> None:
        torch._C._autograd._pop_saved_tensors_default_hooks()

    def _pack(self, tensor: Tensor) -> tuple[int, Any]:
        self.used = True
        return len(self._returned), self._save(tensor)

    def _save(self, tensor: Tensor) -> Any:
        if is_released(tensor):  # a custom Function saves a weight that it has not read
            tensor = tensor.detach()
        if type(tensor) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor):
            bucket = self._weights.bucket_at(storage_id(tensor))
            if bucket is not None and bucket.dtype == tensor.dtype:
                offset = int(tensor.storage_offset())
                return _Address(bucket, bucket.updates, tensor.shape, tensor.stride(), offset)
        return self._outer[0](tensor) if self._outer else (tensor.detach(), tensor._version)

    def _unpack(self, packed: tuple[int, Any]) -> Tensor:
        returned, saved = packed
        self._rewind(returned)
        if isinstance(saved, _Address):
            if saved.updates != saved.bucket.updates:
                raise UsageError(
                    f"The weights of {saved.bucket.name} changed between a forward and its "
                    "backward. Run backward before engine.step, or run the forward again."
                )
            flat = self._weights.flat_of(saved.bucket)
            return flat.as_strided(saved.shape, saved.strides, saved.offset)
        if self._outer:
            unpacked: Tensor = self._outer[1](saved)
            return unpacked
        tensor: Tensor = saved[0]
        if tensor._version != saved[1]:  # autograd leaves this check to whoever hooks in
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {tensor.dtype} tensor of shape {list(tensor.shape)} is at "
                f"version {tensor._version}; expected version {saved[1]} instead."
            )
        return tensor
