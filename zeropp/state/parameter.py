"""What a parameter looks like while its values live on other ranks.

Note [Released parameters]
A released parameter is empty and carries `ds_shape` and `ds_numel`, as in DeepSpeed, because
transformers and PEFT test for that. It also changes class, so that any operation that needs its
values asks its keeper for them first. While gathered it is a plain parameter and costs nothing.
"""

import copy
import enum
import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zeropp import log, torch_private
from zeropp.comm.mesh import Mesh
from zeropp.errors import UsageError
from zeropp.plan.layout import full_shape
from zeropp.plan.packed import is_bitsandbytes


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


# Looking a member up takes longer than the rest of `bind`.
_AVAILABLE, _NOT_AVAILABLE = ZeroParamStatus.AVAILABLE, ZeroParamStatus.NOT_AVAILABLE


class Keeper(Protocol):
    """Whoever has the shards of a parameter: `Init` before `initialize`, an engine after."""

    @property
    def mesh(self) -> Mesh:
        """The ranks among which it is sharded."""

    def in_use(self, param: nn.Parameter) -> bool:
        """Whether the model's own code may be running, which must see the real shape and data.

        Other code sees an empty tensor, by which libraries know a sharded parameter.
        """

    def lend(self, param: nn.Parameter, operands: list[Tensor]) -> Tensor:
        """The tensor to use for `param` in an operation on `operands`."""

    def overwrite(self, param: nn.Parameter, fill: Callable[[Tensor], object]) -> None:
        """Run `fill` on the values of `param`. It sets them all, so the old ones are not needed."""

    def pin(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:
        """Gather `params`, and keep them so until `unpin`."""

    def unpin(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:
        """Give every rank the edits made meanwhile, and release `params`."""

    def local_values(self, param: nn.Parameter) -> Tensor:
        """This rank's piece of `param`."""

    def hand_over(self, param: nn.Parameter) -> Tensor:
        """The whole of `param` at full precision, for the engine that keeps it from now on."""


_keepers = WeakIdKeyDictionary()
_replacements = WeakIdKeyDictionary()  # how often a released parameter's `.data` was set
_ids = itertools.count()
params_by_id: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()


def set_keeper(param: nn.Parameter, keeper: Keeper) -> None:
    _keepers[param] = weakref.ref(keeper)


def drop_keeper(param: nn.Parameter) -> None:
    del _keepers[param]


def keeper_of(param: Tensor) -> Keeper | None:
    reference = _keepers.get(param)
    return reference() if reference else None


def is_released(param: object) -> bool:
    return isinstance(param, _Released)


def is_absent(tensor: object) -> bool:
    """Whether it is a released parameter, or stands for one as its `.data` does."""
    return isinstance(tensor, _Absent)


def mark_sharded(param: nn.Parameter, shape: torch.Size) -> None:
    attributes = vars(param)
    attributes.update(ds_shape=shape, ds_numel=shape.numel(), ds_active_sub_modules=set())
    if "ds_id" not in attributes:
        attributes["ds_id"] = next(_ids)
        params_by_id[attributes["ds_id"]] = param


_MARKS = ("ds_shape", "ds_numel", "ds_active_sub_modules", "ds_id", "ds_status")


def unmark(param: nn.Parameter) -> None:
    for name in _MARKS:
        vars(param).pop(name, None)


def bind(param: nn.Parameter, values: Tensor) -> None:
    if isinstance(param, _Released):
        param.__class__ = param.plain_class  # type: ignore[assignment]
        param.__dict__["ds_status"] = _AVAILABLE
    param.data = values


def release(param: nn.Parameter, empty: Tensor) -> None:
    bind(param, empty)
    param.__class__ = _released_class(type(param))
    param.__dict__["ds_status"] = _NOT_AVAILABLE


_SHAPE_QUERIES = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"}
_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_CONVERSIONS = {"to", "type", "type_as", "cpu", "cuda", "float", "half", "bfloat16", "contiguous"}
_MEMORY_QUERIES = {"stride", "data_ptr", "storage", "untyped_storage", "storage_offset"}
_NEEDS_NO_VALUES = {
    *_SHAPE_QUERIES,
    *_MEMORY_QUERIES,
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("element_size", "get_device", "_has_compatible_shallow_copy_type", "_is_view", "new"),
    *("__repr__", "__format__", "__hash__", "__dir__"),
}


# These set every value of their first argument. The last two are those of `nn.init`.
_OVERWRITES = {"copy_", "zero_", "fill_", "normal_", "uniform_", "constant_", "kaiming_uniform_"}


class _Absent:
    """A tensor that stands for the values of `source`, and fetches them when they are needed."""

    source: nn.Parameter

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad:
            return _gradients(*args, **kwargs)
        if func in (torch.autograd.backward, Tensor.backward):
            return func(
                *_with_values(args), **_with_values(kwargs | {"inputs": _edges(kwargs["inputs"])})
            )
        # Who is calling is the only sign of what a few libraries mean to do with the parameter.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        access = getattr(func, "__name__", "")
        is_property = access in ("__get__", "__set__")
        name = getattr(func.__self__, "__name__", "") if is_property else access
        subject = args[0] if args and isinstance(args[0], _Absent) else None
        in_use = subject is not None and _in_use(subject.source)

        if subject is not None and name in _SHAPE_QUERIES and (in_use or _needs_shapes(caller)):
            return func(torch.empty(full_shape(subject.source), device="meta"), *args[1:], **kwargs)
        if in_use and name in _MEMORY_QUERIES:  # for a kernel that takes pointers
            return _call_with_values(func, args, kwargs)
        with torch_private.plain_tensor_behaviour():
            # safetensors moves a tensor to the host and writes from its memory, often on rank 0
            # alone, where a gather would hang.
            if name in ("data_ptr", "to") and caller.startswith("safetensors."):
                _warn_saved_empty()
                return func(*args, **kwargs)
            if name == "view_as" and caller == "torch.autograd.graph":  # to find its autograd node
                return func(*args, **kwargs)
            if name in _NEEDS_NO_VALUES or name.startswith(("is_", "new_")):
                return func(*args, **kwargs)
            if is_property and name not in _VALUE_PROPERTIES:
                return func(*args, **kwargs)
            if name in _CONVERSIONS:  # `model.to(device)` must not gather a model that is there
                result = func(*args, **kwargs)
                if subject is None or result is subject or not isinstance(result, Tensor):
                    return result
        if is_released(subject) and name == "detach" and caller == "torch.nn.parameter":
            raise UsageError(
                "A new Parameter cannot share the values of a stage-3 one. Apply weight_norm and "
                "the like before zeropp.initialize, or make it from `param.detach().clone()`."
            )
        if subject is not None and access == "__set__":
            return _replace(subject.source, args[1])
        if subject is not None and name in ("data", "detach") and not in_use:
            return _Detached.of(subject.source)
        if name in _OVERWRITES:
            return _overwrite(func, args, kwargs)
        return _call_with_values(func, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if vars(self.source).get("ds_status") is ZeroParamStatus.AVAILABLE:
            return _values_of(self, []).__reduce_ex__(protocol)
        _warn_saved_empty()
        return self.source.new_empty(0).__reduce_ex__(protocol)


def _needs_shapes(caller: str) -> bool:
    """torch's own utilities know nothing of sharding: pruning an empty tensor prunes nothing."""
    return caller.startswith(("torch.nn.utils", "torch.nn.init", "torch.optim._muon"))


def _edges(inputs: Any) -> Any:
    """Gradients belong to a released parameter's place in the graph, not to any gathered copy."""
    return torch_private.tree_map_only(_Released, torch.autograd.graph.get_gradient_edge, inputs)


def _with_values(arguments: Any) -> Any:
    return torch_private.tree_map_only(_Absent, lambda absent: _values_of(absent, []), arguments)


def _gradients(outputs: Any, inputs: Any, materialize_grads: bool = False, **options: Any) -> Any:
    """`torch.autograd.grad`, which cannot make zeros for an edge."""
    grads = torch.autograd.grad(_with_values(outputs), _edges(inputs), **_with_values(options))
    if not materialize_grads:
        return grads
    return tuple(
        source.new_zeros(full_shape(source), requires_grad=options["create_graph"])
        if grad is None
        else grad
        for source, grad in zip(inputs, grads, strict=True)
    )


def _in_use(param: nn.Parameter) -> bool:
    keeper = keeper_of(param)
    return keeper is not None and keeper.in_use(param)


def _warn_saved_empty() -> None:
    log.warn_once(
        "A stage-3 parameter was saved as an empty tensor, since its values are spread over "
        "the ranks. Use engine.save_16bit_model, engine.save_checkpoint or GatheredParameters."
    )


class _Released(_Absent):
    plain_class: type[nn.Parameter]

    @property
    def source(self) -> Any:  # type: ignore[override]
        return self

    @property
    def ds_tensor(self) -> Tensor:
        return _living_keeper(self.source).local_values(self.source)

    def partition_numel(self) -> int:
        """A rank's share on average. The pieces themselves differ in size."""
        return -(-full_shape(self.source).numel() // _living_keeper(self.source).mesh.world.size)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        if id(self) not in memo:
            param = self.source
            memo[id(self)] = nn.Parameter(param.clone().detach(), param.requires_grad)
            if is_bitsandbytes(param):  # whose codes mean nothing without its attributes
                own = {name: value for name, value in vars(param).items() if name not in _MARKS}
                memo[id(self)].__class__ = self.plain_class
                vars(memo[id(self)]).update(copy.deepcopy(own, memo))
        twin: nn.Parameter = memo[id(self)]
        return twin


class _Detached(_Absent, Tensor):
    """`.data` of a released parameter. It looks empty too, and operations on it get the values."""

    replacements: int  # how many the source had seen when this was taken

    @staticmethod
    def of(source: nn.Parameter) -> Tensor:
        alias = source.new_empty(0).as_subclass(_Detached)
        alias.source, alias.replacements = source, _replacements.get(source, 0)
        return alias

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


@functools.cache
def _released_class(plain: type[nn.Parameter]) -> type[nn.Parameter]:
    # The plain class comes first, since `__class__` can only change between equal layouts.
    ours = {name: vars(_Absent)[name] for name in ("__torch_function__", "__reduce_ex__")}
    ours |= {"__deepcopy__": _Released.__deepcopy__, "plain_class": plain}
    # A subclass's `to` may wrap the data in a new parameter, which would stay empty. And PEFT
    # knows a quantized weight by the name of its class.
    name = "ShardedParameter" if plain is nn.Parameter else plain.__name__
    return type(name, (plain, _Released), ours | {"to": Tensor.to})


def _living_keeper(param: nn.Parameter) -> Keeper:
    keeper = keeper_of(param)
    if keeper is None:
        raise UsageError(
            "This stage-3 parameter has outlived its model, which held its values. "
            "Copy it under GatheredParameters while the model exists."
        )
    return keeper


def _values_of(absent: _Absent, operands: list[Tensor]) -> Tensor:
    source = absent.source
    values = _living_keeper(source).lend(source, operands) if is_released(source) else source
    return values.data if isinstance(absent, _Detached) else values


def _call_with_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given, structure = torch_private.tree_flatten((args, kwargs))
    tensors = [getattr(leaf, "source", leaf) for leaf in given if isinstance(leaf, Tensor)]
    real = [_values_of(leaf, tensors) if isinstance(leaf, _Absent) else leaf for leaf in given]
    args, kwargs = torch_private.tree_unflatten(real, structure)
    with torch_private.plain_tensor_behaviour():
        result = func(*args, **kwargs)
    # An in-place operation returns its argument, which for the caller is the parameter.
    return next((old for old, new in zip(given, real, strict=True) if new is result), result)


def _overwrite(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function that sets every value of its first argument."""
    (target, *others), structure = torch_private.tree_flatten((args, kwargs))
    if not is_released(target) or any(isinstance(other, _Absent) for other in others):
        return _call_with_values(func, args, kwargs)

    def fill(values: Tensor) -> None:
        args, kwargs = torch_private.tree_unflatten([values, *others], structure)
        with torch_private.plain_tensor_behaviour():
            func(*args, **kwargs)

    _living_keeper(target).overwrite(target, fill)
    return target


def _replace(param: nn.Parameter, values: Tensor) -> None:
    """`param.data = values`."""
    if getattr(values, "source", None) is param:
        if isinstance(values, _Detached) and values.replacements != _replacements.get(param, 0):
            raise UsageError(
                "This `.data` was taken as a backup, but at stage 3 it only stands for the "
                "parameter, whose values have been replaced since. Keep `param.data.clone()`."
            )
        return
    _replacements[param] = _replacements.get(param, 0) + 1
    if isinstance(values, _Absent):
        values = values.clone()
    with torch.no_grad():
        target = _values_of(param, []) if isinstance(param, _Absent) else param
        if target is param:
            param.data = values
        else:
            check_replacement(f"a parameter of shape {tuple(target.shape)}", target, values)
            target.copy_(values)


def check_replacement(name: str, old: Tensor, new: Tensor) -> None:
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        raise UsageError(
            f"After initialize, {name} was changed from {tuple(old.shape)} {old.dtype} on "
            f"{old.device} to {tuple(new.shape)} {new.dtype} on {new.device}. Resize, cast and "
            "move a model before zeropp.initialize, or initialize it again afterwards."
        )
