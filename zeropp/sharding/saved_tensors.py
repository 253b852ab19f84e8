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

    def in_use(self, bucket: Bucket) -> bool: ...


class _View(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "_View":
        return _View(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


class _Address(NamedTuple):
    bucket: Bucket
    updates: int
    view: _View
    cast: tuple[torch.dtype, _View] | None  # if what was saved is a view of the weight's cast


def _cast_from(tensor: Tensor) -> Tensor | None:
    """The parameter of which `tensor` is an untouched cast, as autocast makes."""
    base = tensor if tensor._base is None else tensor._base
    node = base.grad_fn
    if node is None or base._version or node.name() != "ToCopyBackward0":
        return None
    param = getattr(node.next_functions[0][0], "variable", None)
    if param is None or is_released(param):
        return None
    same_layout = (param.device, param.stride()) == (base.device, base.stride())
    return param if same_layout and tensor.dtype == base.dtype != param.dtype else None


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
        saved = self._save(tensor)
        # A weight read just after its unit returned is still gathered, so it belongs to that call.
        lingering = isinstance(saved, _Address) and not self._weights.in_use(saved.bucket)
        return max(0, len(self._returned) - lingering), saved

    def _save(self, tensor: Tensor) -> Any:
        if is_released(tensor):  # a custom Function saves a weight that it has not read
            tensor = tensor.detach()
        if type(tensor) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor):
            original = _cast_from(tensor)
            weight = tensor if original is None else original
            bucket = self._weights.bucket_at(storage_id(weight))
            if bucket is not None and bucket.dtype == weight.dtype:
                cast = None if original is None else (tensor.dtype, _View.of(tensor))
                return _Address(bucket, bucket.updates, _View.of(weight), cast)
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
            weight = self._weights.flat_of(saved.bucket).as_strided(*saved.view)
            return weight.to(saved.cast[0]).as_strided(*saved.cast[1]) if saved.cast else weight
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
