"""What autograd keeps of a stage-3 forward.

Note [Saved weights]
A weight that autograd saves is replaced by its address in the bucket, so the graph holds no
gathered memory and a unit is released by dropping a reference. Unpacking any saved tensor tells
the schedule how far backward has come. Outputs are never inspected, so they may be of any type.
A view that escapes all this keeps its buffer alive: that costs memory, and is never wrong.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.errors import UsageError
from zeropp.state.bucket import Bucket
from zeropp.state.parameter import is_released
from zeropp.training import refusals
from zeropp.training.runtime import Runtime
from zeropp.training.schedule import Call

_View = tuple[torch.Size, tuple[int, ...], Any]  # as `as_strided` takes it
_PLAIN = (Tensor, torch.nn.Parameter)


def _view_of(tensor: Tensor) -> _View:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


@dataclass(slots=True)
class _Address:
    bucket: Bucket
    generation: int
    view: _View
    cast: tuple[torch.dtype, _View] | None  # if what was saved is a view of the weight's cast


def _cast_from(tensor: Tensor) -> Tensor | None:
    """The parameter of which `tensor` is a cast, such as autocast makes."""
    base = torch_private.view_base(tensor)
    param = torch_private.leaf_copied_to(base)
    if param is None or is_released(param) or torch_private.version(base):
        return None
    same_layout = (param.device, param.stride()) == (base.device, base.stride())
    return param if same_layout and tensor.dtype == base.dtype != param.dtype else None


def hook_saved_tensors(runtime: Runtime, call: Call) -> torch_private.SavedTensorHooks:
    saver = _Saver(runtime, call)
    return torch_private.SavedTensorHooks(saver.pack, saver.unpack)


class _Saver:
    """The saved-tensor hooks of one call of a unit. Hooks that were there before still run."""

    def __init__(self, runtime: Runtime, call: Call) -> None:
        self._runtime, self._schedule, self._call = runtime, runtime.schedule, call
        # Hooks from outside are those of the user, or of activation checkpointing. Those of an
        # enclosing call of this model are skipped, as they would only do our work again.
        self._outer: Any = torch_private.current_saved_tensor_hooks()
        enclosing = getattr(self._outer[0], "__self__", None) if self._outer else None
        if isinstance(enclosing, _Saver) and enclosing._runtime is runtime:
            self._outer = enclosing._outer

    def pack(self, tensor: Tensor) -> tuple[int, Any]:
        """What to keep of `tensor`, and how many calls had returned when it was saved."""
        call = self._call
        call.in_graph, returned = True, len(call.trace.calls)
        if type(tensor) not in _PLAIN and is_released(tensor):
            tensor = tensor.detach()  # a custom Function saves a weight that it has not read
        if address := self._find_address(tensor):
            # A unit stays gathered until the next one starts, so its weights can be read just after
            # it has returned. Backward will need the unit for that, so we date the read earlier.
            lingering = returned and not self._schedule.in_use(address.bucket)
            return returned - lingering, address
        if self._outer:
            return returned, self._outer[0](tensor)
        return returned, (tensor.detach(), torch_private.version(tensor))

    def _find_address(self, tensor: Tensor) -> _Address | None:
        if type(tensor) not in _PLAIN or not torch_private.has_storage(tensor):
            return None
        original = None if tensor.dtype is self._runtime.model.sole_dtype else _cast_from(tensor)
        weight = tensor if original is None else original
        bucket = self._schedule.bucket_of(weight)
        if bucket is None:
            if self._outer:
                base = torch_private.view_base(weight)
                self._call.trace.saved_replaced_data |= base in self._runtime.model.homes
            return None
        if bucket.dtype is not weight.dtype:
            return None
        if original is None:
            return _Address(bucket, bucket.generation, _view_of(weight), None)
        name = bucket, original.storage_offset(), tensor.dtype
        if not self._runtime.casts.is_unedited(torch_private.view_base(tensor), original, name):
            return None
        cast = tensor.dtype, _view_of(tensor)
        return _Address(bucket, bucket.generation, _view_of(weight), cast)

    def unpack(self, packed: tuple[int, Any]) -> Tensor:
        returned, saved = packed
        self._runtime.retrace(self._call.trace, returned)
        if isinstance(saved, _Address):
            if saved.generation != saved.bucket.generation:
                raise UsageError(
                    f"The weights of {saved.bucket.name} changed between a forward and its "
                    "backward. Run backward before engine.step, or run the forward again."
                )
            whole = saved.bucket.whole
            if whole is None:
                whole = self._runtime.borrow_weights(saved.bucket)
            weight = whole.as_strided(*saved.view)
            return weight.to(saved.cast[0]).as_strided(*saved.cast[1]) if saved.cast else weight
        if self._outer:
            try:
                unpacked: Tensor = self._outer[1](saved)
            except RuntimeError as error:
                refusals.explain(error, self._call.trace.saved_replaced_data)
                raise
            return unpacked
        tensor: Tensor = saved[0]
        version = torch_private.version(tensor)
        if version != saved[1]:  # autograd leaves this check to whoever hooks in
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {tensor.dtype} tensor of shape {list(tensor.shape)} is at "
                f"version {version}; expected version {saved[1]} instead."
            )
        return tensor
