"""What autograd keeps of a stage-3 forward.

Note [Saved weights]
A weight that autograd saves is replaced by its address in the bucket, so the graph holds no
gathered memory and a unit is released by dropping a reference. Unpacking any saved tensor tells
the schedule how far backward has come. Outputs are never inspected, so they may be of any type.
A view that escapes all this keeps its buffer alive: that costs memory, and is never wrong.
Of a DTensor, only the local tensor is saved in this way, and is wrapped again when it is unpacked.

Note [Weights on a context]
A custom autograd Function may keep a weight as an attribute of its `ctx`, which no saved-tensor
hook sees. bitsandbytes does, so its graph would hold every gathered layer until backward, even
under activation checkpointing. So after a layer with packed weights has run, we look at the
Functions that it added to the graph. Their views of weights are addresses too, except while their
backward runs, and the start of that backward counts as unpacking a saved tensor.

Note [The model's own hooks]
Autograd calls only the innermost pair of saved-tensor hooks, so a pair that a module opens, such
as `save_on_cpu`, would hide its tensors from ours. Backward would then not gather the unit, and a
parameter that the hook had kept would be empty. So such a pair is wrapped as it is opened. It is
given every tensor, as in plain PyTorch, and views of weights in what it returns become addresses.
"""

import bisect
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from zeropp import torch_private
from zeropp.errors import UsageError
from zeropp.plan.layout import is_distributed
from zeropp.plan.packed import BYTES
from zeropp.state.bucket import Bucket
from zeropp.state.parameter import is_released
from zeropp.torch_private import Hooks, has_storage, storage_id, version
from zeropp.training import refusals
from zeropp.training.activations import is_offloader, modified_in_place
from zeropp.training.runtime import Runtime
from zeropp.training.schedule import Call, Place

_View = tuple[torch.Size, tuple[int, ...], Any]  # size, strides and offset, for `as_strided`
_PLAIN = (Tensor, torch.nn.Parameter)


def _view_of(tensor: Tensor, start: int = 0) -> _View:
    """Return the geometry of `tensor` in a buffer where its storage begins at byte `start`."""
    return tensor.shape, tensor.stride(), tensor.storage_offset() + start // tensor.itemsize


@dataclass(slots=True)
class _Address:
    """What autograd keeps in place of a weight: see Note [Saved weights]."""

    bucket: Bucket
    generation: int
    dtype: torch.dtype  # the weight's, which differs from the bucket's if that holds bytes
    view: _View
    cast: tuple[torch.dtype, _View] | None  # if what was saved is a view of the weight's cast


@dataclass(slots=True)
class _Itself:
    """A wrapper weight, saved as it is. Its parts are bound again before backward reads it."""

    weight: Tensor


@dataclass(slots=True)
class _WithAddresses:
    """A model's own pack hook's result, flattened, with addresses in place of views of weights."""

    leaves: list[Any]
    structure: Any


@dataclass(slots=True)
class _Distributed:
    """What was kept of a DTensor's local tensor, and how to wrap that again."""

    local: Any
    wrap: Callable[[Tensor], Tensor]

    @staticmethod
    def of(tensor: Any, pack: Callable[[Tensor], Any]) -> "_Distributed":
        layout = {"device_mesh": tensor.device_mesh, "placements": tensor.placements}
        whole = {"shape": tensor.shape, "stride": tensor.stride()}
        wrap = functools.partial(type(tensor).from_local, **layout, **whole)
        with torch.no_grad():
            return _Distributed(pack(tensor.to_local()), wrap)


def _pinned_at(saved: _Address) -> Tensor | None:
    """If the address is in a pinned parameter, return that view of its full parameter."""
    bucket, (shape, strides, offset) = saved.bucket, saved.view
    ratio = saved.dtype.itemsize // bucket.dtype.itemsize
    slot = bucket.slots[bisect.bisect_right(bucket.plan.offsets, offset * ratio) - 1]
    if slot not in bucket.pinned:
        return None
    flat = bucket.pinned[slot].view(saved.dtype)
    if slot.split:
        flat = slot.own_part(flat[: slot.numel]).flatten()
    return flat.as_strided(shape, strides, flat.storage_offset() + offset - slot.offset // ratio)


def _cast_from(tensor: Tensor) -> Tensor | None:
    """The parameter of which `tensor` is a cast, such as autocast makes."""
    base = torch_private.view_base(tensor)
    param = torch_private.leaf_copied_to(base)
    if param is None or is_released(param) or version(base):
        return None
    same_layout = (param.device, param.stride()) == (base.device, base.stride())
    return param if same_layout and tensor.dtype == base.dtype != param.dtype else None


def hook_saved_tensors(runtime: Runtime, call: Call) -> torch_private.SavedTensorHooks:
    torch_private.wrap_saved_tensor_hooks(_inside_call)
    saver = _Saver(runtime, call, _outer_hooks(runtime))
    return torch_private.SavedTensorHooks(saver.pack, saver.unpack)


def _saver_of(hooks: Hooks | None) -> "_Saver | None":
    saver = getattr(hooks[0], "__self__", None) if hooks else None
    return saver if isinstance(saver, _Saver) else None


def _outer_hooks(runtime: Runtime) -> Hooks | None:
    """Return the saved-tensor hooks that a script or activation checkpointing has open.

    Our own, from an enclosing call of this model, are skipped, as they would only repeat our work.
    """
    hooks = torch_private.current_saved_tensor_hooks()
    enclosing = _saver_of(hooks)
    return enclosing.outer if enclosing and enclosing.runtime is runtime else hooks


def hooks_beneath_stage_3() -> Hooks | None:
    """Return the open hooks that would be given a saved tensor that is no engine's weight."""
    hooks: Hooks | None = torch_private.current_saved_tensor_hooks()
    while saver := _saver_of(hooks):
        hooks = saver.outer
    return hooks


def _inside_call(hooks: Hooks, current: Hooks | None) -> Hooks:
    """Return the pair to open in place of `hooks`: see Note [The model's own hooks]."""
    enclosing = _saver_of(current)
    if enclosing is None:
        return hooks
    # These unpack the values that they packed, so weights may skip them and their host copies.
    kind = _Saver if torch_private.is_save_on_cpu(hooks) or is_offloader(hooks) else _InnerSaver
    saver = kind(enclosing.runtime, enclosing.call, hooks)
    return saver.pack, saver.unpack


def hook_contexts(runtime: Runtime, inputs: Any, outputs: Any) -> None:
    """Apply Note [Weights on a context] to a layer that has just made `outputs` from `inputs`."""
    stack = runtime.schedule.stack
    if stack and stack[-1].hooks is not None:
        for node in _nodes_between(inputs, outputs):
            if isinstance(node, FunctionCtx):
                _Saver(runtime, stack[-1], _outer_hooks(runtime)).hook_context(node)


def _nodes_between(inputs: Any, outputs: Any) -> Iterator[Any]:
    def makers(tensors: Any) -> list[Any]:
        return [t.grad_fn for t in torch_private.tree_flatten(tensors)[0] if isinstance(t, Tensor)]

    seen, waiting = {None, *makers(inputs)}, makers(outputs)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


class _Saver:
    """The saved-tensor hooks of one call of a unit. Hooks that were there before still run."""

    def __init__(self, runtime: Runtime, call: Call, outer: Hooks | None) -> None:
        self.runtime, self._schedule, self.call, self.outer = runtime, runtime.schedule, call, outer
        self._places, self._sole_dtype = (
            runtime.schedule.mover.places_by_storage,
            runtime.model.sole_dtype,
        )
        self._own_buckets = call.units[0].buckets if call.units else []

    def pack(self, tensor: Tensor) -> tuple[int, Any]:
        """Return how many calls had returned when `tensor` was saved, and what to keep of it."""
        call = self.call
        call.in_graph, returned = True, len(call.trace.calls)
        if type(tensor) in _PLAIN:
            # Most are activations or the unit's own weights. Each layer saves dozens, so those two
            # are dealt with here, without the calls that the general case needs.
            dtype = tensor.dtype
            is_no_cast = dtype is self._sole_dtype or not tensor.requires_grad
            if is_no_cast and has_storage(tensor):
                if (place := self._places.get(storage_id(tensor))) is not None:
                    bucket, start = place
                    if bucket in self._own_buckets and bucket.dtype is dtype and not start:
                        view = tensor.shape, tensor.stride(), tensor.storage_offset()
                        return returned, _Address(bucket, bucket.generation, dtype, view, None)
                elif not self.outer:
                    return returned, (tensor.detach(), version(tensor))
        elif is_distributed(tensor):
            return returned, _Distributed.of(tensor, self.pack)
        elif isinstance(tensor, torch.nn.Parameter):
            if torch_private.is_wrapper(tensor):  # a detached one would have views of its parts
                return returned, _Itself(tensor)
            tensor = tensor.detach()  # a custom Function saves a weight that it has not read
        if address := self._find_address(tensor):
            return self._index_of_read(address.bucket), address
        if self.outer:
            return returned, self.outer[0](tensor)
        return returned, (tensor.detach(), version(tensor))

    def _index_of_read(self, bucket: Bucket) -> int:
        """Return the index that backward must retrace to before it reads a weight of `bucket`.

        A unit stays gathered until the next one starts, so its weights can be read just after it
        has returned. Backward will need the unit for that read, so it counts as part of that call.
        """
        returned = len(self.call.trace.calls)
        return returned - (returned and not self._schedule.in_use(bucket))

    def hook_context(self, node: Any) -> None:
        self.call.in_graph, returned = True, len(self.call.trace.calls)
        attributes = vars(node)  # a hook that held the node itself would keep it alive for ever
        kept = {}
        for name, value in attributes.items():
            leaves, structure = torch_private.tree_flatten(value)
            found = [isinstance(leaf, Tensor) and self._find_address(leaf) for leaf in leaves]
            if any(found):
                leaves = [address or leaf for address, leaf in zip(found, leaves, strict=True)]
                kept[name] = torch_private.tree_unflatten(leaves, structure)

        def before_backward(_: Any) -> None:
            self.runtime.retrace(self.call.trace, returned)
            attributes.update(torch_private.tree_map_only(_Address, self._weight_at, kept))

        attributes.update(kept)
        node.register_prehook(before_backward)
        node.register_hook(lambda *_: attributes.update(kept))

    def _find_address(self, tensor: Tensor) -> _Address | None:
        if type(tensor) not in _PLAIN or not has_storage(tensor):
            return None
        original = None if tensor.dtype is self._sole_dtype else _cast_from(tensor)
        weight = tensor if original is None else original
        place = self._schedule.place_of(weight)
        if place is None:
            if self.outer:
                base = torch_private.view_base(weight)
                self.call.trace.saved_replaced_data |= base in self.runtime.model.homes
            return None
        bucket, view = place.bucket, _view_of(weight, place.start)
        if bucket.dtype is not weight.dtype and bucket.dtype is not BYTES:
            return None
        if original is None:
            return _Address(bucket, bucket.generation, weight.dtype, view, None)
        name = bucket, view[2], tensor.dtype
        if not self.runtime.casts.is_unedited(torch_private.view_base(tensor), original, name):
            return None
        cast = tensor.dtype, _view_of(tensor)
        return _Address(bucket, bucket.generation, weight.dtype, view, cast)

    def _weight_at(self, saved: _Address) -> Tensor:
        if saved.generation != saved.bucket.generation:
            raise UsageError(
                f"The weights of {saved.bucket.name} changed between a forward and its "
                "backward. Run backward before engine.step, or run the forward again."
            )
        weight = _pinned_at(saved) if saved.bucket.pinned else None
        if weight is None:
            whole = saved.bucket.whole
            if whole is None:
                whole = self._schedule.borrow_weights(saved.bucket)
            if whole.dtype is not saved.dtype:
                whole = whole.view(saved.dtype)
            weight = whole.as_strided(*saved.view)
        return weight.to(saved.cast[0]).as_strided(*saved.cast[1]) if saved.cast else weight

    def unpack(self, packed: tuple[int, Any]) -> Tensor:
        returned, saved = packed
        if type(saved) is _Distributed:
            return saved.wrap(self.unpack(saved.local))
        if self.runtime.retraced != (trace := self.call.trace, returned):
            self.runtime.retrace(trace, returned)
        if (kind := type(saved)) is _Address:
            return self._weight_at(saved)
        if kind is _Itself:
            return saved.weight
        if self.outer:
            return self._unpack_by_hook(returned, saved)
        tensor: Tensor = saved[0]
        if version(tensor) != saved[1]:
            raise modified_in_place(tensor, saved[1])
        return tensor

    def _unpack_by_hook(self, returned: int, saved: Any) -> Tensor:
        assert self.outer is not None
        hook = functools.partial(self.outer[1], saved)
        try:
            return self._schedule.run_unpack_hook(self.call, returned, hook)
        except RuntimeError as error:
            refusals.explain(error, self.call.trace.saved_replaced_data)
            raise


class _InnerSaver(_Saver):
    """Wraps the hooks that a module opens during a call: see Note [The model's own hooks]."""

    def pack(self, tensor: Tensor) -> tuple[int, Any]:
        assert self.outer is not None
        self.call.in_graph = True
        packed, place = self.outer[0](tensor), self._place_of_weight(tensor)
        if place is None:
            return len(self.call.trace.calls), packed
        leaves, structure = torch_private.tree_flatten(packed)
        # A leaf that is the parameter itself needs no address: once released, it holds no memory.
        found = [type(leaf) is Tensor and self._find_address(leaf) for leaf in leaves]
        if any(found):
            leaves = [each or leaf for each, leaf in zip(found, leaves, strict=True)]
            packed = _WithAddresses(leaves, structure)
        return self._index_of_read(place.bucket), packed

    def _place_of_weight(self, tensor: Tensor) -> Place | None:
        """Return the place of the gathered weight that `tensor` is, or is a view or a cast of."""
        if is_released(tensor):  # a custom Function saves a weight that it has not read
            tensor = tensor.detach()
        is_weight_class = type(tensor) is Tensor or isinstance(tensor, torch.nn.Parameter)
        if not is_weight_class or torch_private.is_wrapper(tensor):
            return None
        if not has_storage(tensor):
            return None
        original = _cast_from(tensor) if type(tensor) is Tensor else None
        return self._schedule.place_of(tensor if original is None else original)

    def unpack(self, packed: tuple[int, Any]) -> Tensor:
        returned, saved = packed
        self.runtime.retrace(self.call.trace, returned)
        if isinstance(saved, _WithAddresses):
            leaves = [self._weight_at(x) if isinstance(x, _Address) else x for x in saved.leaves]
            saved = torch_private.tree_unflatten(leaves, saved.structure)
        tensor = self._unpack_by_hook(returned, saved)
        return tensor.detach() if is_released(tensor) else tensor  # `detach` gathers it
