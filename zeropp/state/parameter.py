"""What a parameter looks like while its values live on other ranks.

Note [Released parameters]
A released parameter holds no memory, and changes class. That class answers for its true shape, and
asks the parameter's manager for the values when an operation needs them. Libraries know it by
DeepSpeed's `ds_*` attributes. While gathered it is a plain parameter and costs nothing.
"""

import copy
import enum
import functools
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from zeropp import torch_private
from zeropp.comm.mesh import Mesh
from zeropp.errors import UsageError
from zeropp.plan.layout import full_shape
from zeropp.plan.packed import is_bitsandbytes
from zeropp.state import uses
from zeropp.state.awaited import Awaited
from zeropp.state.managers import Manager, drop_manager, in_use, living_manager, set_manager


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


# Looking up an enum member takes longer than binding a parameter.
_AVAILABLE, _NOT_AVAILABLE = ZeroParamStatus.AVAILABLE, ZeroParamStatus.NOT_AVAILABLE


_ids = itertools.count()
params_by_id: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()


def is_released(param: object) -> bool:
    return isinstance(param, _Released)


def is_absent(tensor: object) -> bool:
    """Whether `tensor` is a released parameter, or an alias of one such as its `.data`."""
    return isinstance(tensor, _Absent)


def mark_sharded(param: nn.Parameter, shape: torch.Size) -> None:
    """Give `param` the `ds_*` attributes by which libraries recognize a stage-3 parameter."""
    attributes = vars(param)
    attributes.update(ds_shape=shape, ds_numel=shape.numel(), ds_active_sub_modules=set())
    if "ds_id" not in attributes:
        attributes["ds_id"] = next(_ids)
        params_by_id[attributes["ds_id"]] = param


_MARKS = ("ds_shape", "ds_numel", "ds_active_sub_modules", "ds_id", "ds_status", "ds_memory")


def unmark(param: nn.Parameter) -> None:
    for name in _MARKS:
        vars(param).pop(name, None)


_plain_classes: dict[type, type[nn.Parameter]] = {}  # by the class that each has when released


def bind_all(params: Iterable[nn.Parameter], values: Iterable[Tensor]) -> None:
    for param, own in zip(params, values):
        if plain := _plain_classes.get(type(param)):
            param.__class__ = plain
            attributes = param.__dict__
            attributes["ds_status"] = _AVAILABLE
            if "ds_memory" in attributes:
                del attributes["ds_memory"]
        param.data = own


def release_all(params: Iterable[nn.Parameter], empties: Iterable[Tensor]) -> None:
    for param, empty in zip(params, empties):
        if type(param) in _plain_classes:
            bind(param, empty)
        else:
            param.data = empty
        param.__dict__["ds_status"] = _NOT_AVAILABLE
        param.__class__ = _released_class(type(param))


def bind(param: nn.Parameter, values: Tensor) -> None:
    bind_all([param], [values])


def release(param: nn.Parameter, empty: Tensor) -> None:
    release_all([param], [empty])


def set_grad(param: nn.Parameter, grad: Tensor | None) -> None:
    """Set `param.grad`, even if `param` is released.

    torch accepts only a gradient of the parameter's shape, and to C++ a released one is empty. So
    it is given its full shape for the assignment.
    """
    with torch_private.plain_tensor_behaviour():
        if grad is None or not isinstance(param, _Released):
            torch_private.set_grad(param, grad)
            return
        empty = param.data
        param.data = _blank(param)
        try:
            torch_private.set_grad(param, grad)
        finally:
            param.data = empty


def _blank(param: Tensor) -> Tensor:
    """A tensor like the whole parameter, with memory for one element."""
    shape = full_shape(param)
    # Expanded to one element, it would pass its strides of 0 on to `zeros_like`.
    return param.new_empty(shape if shape.numel() == 1 else ()).expand(shape)


_CONVERSIONS = {"to", "type", "type_as", "cpu", "cuda", "float", "half", "bfloat16", "contiguous"}
_LIKE = {f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")}
_NO_SUCH_ADDRESS = 1 << 62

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
        if any(issubclass(each, Awaited) for each in types):
            return NotImplemented  # torch then asks that class, which waits and calls again
        if func is torch.autograd.grad:
            return _gradients(*args, **kwargs)
        if func in (torch.autograd.backward, Tensor.backward):
            return func(
                *_with_values(args), **_with_values(kwargs | {"inputs": _edges(kwargs["inputs"])})
            )
        name = uses.name_of(func)
        if args and isinstance(args[0], _Absent):
            answer = _answer_for(args[0], name, func, args[1:], kwargs)
            if answer is not NotImplemented:
                return answer
        with torch_private.plain_tensor_behaviour():
            if name in uses.MEMORY_QUERIES or uses.is_bookkeeping(func):
                return func(*args, **kwargs)
            if name in _CONVERSIONS and not isinstance(args[0], _Absent):  # as `x.to(weight)`
                return func(*args, **kwargs)
        if uses.writes_first(name) and args and isinstance(args[0], _Absent):
            _before_edit(args[0].source)
        if name in _OVERWRITES:
            return _overwrite(func, args, kwargs)
        return _call_with_values(func, args, kwargs)


def _before_edit(param: nn.Parameter) -> None:
    if is_released(param):
        living_manager(param).before_edit(param)


def _answer_for(tensor: Any, name: str, func: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Handle the methods of an absent `tensor` that need special care, such as `.shape`.

    Returns the method's result, or NotImplemented if the caller should take the general path.
    """
    source, is_set = (
        tensor.source,
        func.__name__ == "__set__" if hasattr(func, "__name__") else False,
    )
    if name in uses.SHAPE_QUERIES:
        return func(torch.empty(full_shape(source), device="meta"), *args, **kwargs)
    if name in _LIKE:
        return func(_blank(source), *args, **kwargs)
    if is_set and name == "data":
        return _replace(tensor, *args)
    if is_set and name == "grad" and tensor is source:
        return set_grad(source, *args)
    if name == "__repr__" or (name == "__format__" and full_shape(source)):
        # No values, since one rank alone may print.
        return f"{type(tensor).__name__}(shape={tuple(full_shape(source))}, dtype={tensor.dtype})"
    if name in ("requires_grad_", "requires_grad") and tensor is not source:
        if (is_set or name == "requires_grad_") and [*args, *kwargs.values(), True][0]:
            tensor.become_a_copy()  # a leaf of its own needs memory of its own
        return NotImplemented
    if name in _CONVERSIONS:
        return _convert(tensor, func, args, kwargs)
    if name in uses.MEMORY_QUERIES and (in_use(source) or not is_released(source)):
        return _call_with_values(func, (tensor, *args), kwargs)
    if name == "data_ptr":
        return _address(tensor)
    if name in ("data", "detach") and not in_use(source):
        return _Detached.of(source) if tensor is source else tensor
    if name in ("view_as", "expand_as") and args and args[0] is tensor and not in_use(source):
        # torch finds a leaf's AccumulateGrad as the node just behind `p.view_as(p).grad_fn`. If
        # summoning has added a node already, a view would put that one step too far.
        values = _values_of(tensor, [])
        return values if values.grad_fn else values.view_as(values)
    return NotImplemented


def _convert(tensor: Any, func: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Run a conversion such as `.to()` with the least gathering, or return NotImplemented.

    One that changes nothing gathers nothing, so `model.to(device)` is free for a model that is
    there already. One outside the graph and the model's own code, as `.data.cpu()`, reads just this
    parameter.
    """
    if kwargs.get("memory_format") and in_use(tensor.source):
        return NotImplemented
    with torch_private.plain_tensor_behaviour():
        # An empty tensor has too few dimensions for a memory format, and shards have none.
        result = func(tensor, *args, **{k: v for k, v in kwargs.items() if k != "memory_format"})
        if result is tensor or not isinstance(result, Tensor):
            return result
        if not (result.requires_grad or in_use(tensor.source)):
            return func(read(tensor).to(tensor.device), *args, **kwargs)
    return NotImplemented


def _address(tensor: Any) -> int:
    """Answer `data_ptr()` for an absent tensor.

    The address is of gathered values, which stay valid as long as `tensor` is not used otherwise. A
    released parameter on a GPU gets a unique, invalid address instead.
    """
    if tensor is tensor.source and not tensor.is_cpu:
        # Scripts find tied parameters by comparing addresses, and gathering every parameter for
        # that might not fit on the device.
        return _NO_SUCH_ADDRESS + (id(tensor) << 8)
    with torch.no_grad():
        memory = vars(tensor)["ds_memory"] = _values_of(tensor, []).data
    return memory.data_ptr()


def read(tensor: Any) -> Tensor:
    """A copy of the values of an absent tensor, on the device or the host."""
    source = tensor.source
    return living_manager(source).read(source) if is_released(source) else source.detach().clone()


def _edges(inputs: Any) -> Any:
    """Replace each released parameter in autograd's `inputs` by its gradient edge.

    Gradients flow to the parameter's own node in the graph, and not to any gathered copy.
    """
    with torch_private.plain_tensor_behaviour():
        return torch_private.tree_map_only(
            _Released, torch.autograd.graph.get_gradient_edge, inputs
        )


def _with_values(arguments: Any) -> Any:
    return torch_private.tree_map_only(_Absent, lambda absent: _values_of(absent, []), arguments)


def _gradients(outputs: Any, inputs: Any, materialize_grads: bool = False, **options: Any) -> Any:
    """Run `torch.autograd.grad` with released parameters among the `inputs`.

    torch cannot apply `materialize_grads` to gradient edges, so the zeros are made here.
    """
    grads = torch.autograd.grad(_with_values(outputs), _edges(inputs), **_with_values(options))
    if not materialize_grads:
        return grads
    return tuple(
        source.new_zeros(full_shape(source), requires_grad=options["create_graph"])
        if grad is None
        else grad
        for source, grad in zip(inputs, grads, strict=True)
    )


class _Released(_Absent):
    plain_class: type[nn.Parameter]

    @property
    def source(self) -> Any:  # type: ignore[override]
        return self

    @property
    def ds_tensor(self) -> Tensor:
        return living_manager(self.source).local_values(self.source)

    def partition_numel(self) -> int:
        """Return the average number of elements on a rank. The actual pieces differ in size."""
        return -(-full_shape(self.source).numel() // living_manager(self.source).mesh.size)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        if id(self) not in memo:
            # Read the class first, since copying may gather the parameter, which changes its class.
            param, plain_class = self.source, self.plain_class
            memo[id(self)] = twin = _copy_of(param, param.requires_grad)
            if is_bitsandbytes(param):  # whose codes mean nothing without its attributes
                twin.data = twin.clone()
                twin.__class__ = plain_class
                vars(twin).update(copy.deepcopy(_own_attributes(param), memo))
        found: nn.Parameter = memo[id(self)]
        return found

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as a plain parameter, which loads onto this device and without zeropp."""
        param = self.source
        values = _OnDevice(read(param).cpu(), param.device)
        arguments: Any = values, param.requires_grad, OrderedDict()
        if attributes := _own_attributes(param):
            return torch_private.rebuild_parameter_with_state, (*arguments, attributes)
        return torch_private.rebuild_parameter, arguments


def _own_attributes(param: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(param).items() if name not in _MARKS}


class _OnDevice:
    """Pickles host `values` so that they are unpickled onto `device`."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        self._arguments = values, values.dtype, str(device), False

    def __reduce__(self) -> Any:
        return torch_private.rebuild_on_device, self._arguments


class _Origin:
    """The parameter that some `_Detached` aliases stand for.

    They share this object, so `param.data = values` can point them all at a copy of the old values.
    """

    def __init__(self, param: nn.Parameter) -> None:
        self.param = param


# Keyed by the parameter's `id`.
_origins: weakref.WeakValueDictionary[int, _Origin] = weakref.WeakValueDictionary()


class _Detached(_Absent, Tensor):
    """An alias of a released parameter: its `.data`, its `detach()` or its state dict entry."""

    origin: _Origin

    @staticmethod
    def of(source: nn.Parameter) -> Tensor:
        alias = source.new_empty(0).as_subclass(_Detached)
        alias.origin = _origins.setdefault(id(source), _Origin(source))
        return alias

    @property
    def source(self) -> nn.Parameter:  # type: ignore[override]
        return self.origin.param

    def become_a_copy(self) -> None:
        values = self.clone()
        self.__class__ = Tensor  # type: ignore[assignment]
        vars(self).clear()
        self.data = values

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _copy_of(self.source, requires_grad=False).detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return read(self).cpu().__reduce_ex__(protocol)


@functools.cache
def _released_class(plain: type[nn.Parameter]) -> type[nn.Parameter]:
    # The plain class comes first, since `__class__` can only change between equal layouts.
    ours = {name: vars(_Released)[name] for name in ("__deepcopy__", "__reduce_ex__")}
    ours |= {"__torch_function__": vars(_Absent)["__torch_function__"], "plain_class": plain}
    # A subclass's `to` may wrap the data in a new parameter, which would stay empty. And PEFT
    # knows a quantized weight by the name of its class.
    name = "ShardedParameter" if plain is nn.Parameter else plain.__name__
    ours |= {"to": Tensor.to, "__repr__": Tensor.__repr__}
    released = type(name, (plain, _Released), ours)
    _plain_classes[released] = plain
    return released


def _copy_of(param: nn.Parameter, requires_grad: bool) -> nn.Parameter:
    if not is_released(param) or in_use(param):
        return nn.Parameter(param.detach().clone(), requires_grad)
    manager = living_manager(param)
    return copy_from_host(manager.read(param).cpu(), param.device, manager.mesh, requires_grad)


def copy_from_host(
    values: Tensor, device: torch.device, mesh: Mesh, requires_grad: bool
) -> nn.Parameter:
    """Return a parameter on `device`, whose `values` stay on the host until their first use.

    So a deep copy of a model that is too large for the device can be saved, and one that fits can
    be run.
    """
    param = nn.Parameter(values, requires_grad)
    if values.device != device:
        release(param, values.new_empty(0, device=device))
        del vars(param)["ds_status"]
        vars(param)["ds_shape"] = values.shape
        set_manager(param, _HostManager(values, mesh), keep_alive=True)
    return param


class _HostManager(Manager):
    """The `Manager` of one parameter that `copy_from_host` made. It needs no other rank."""

    def __init__(self, values: Tensor, mesh: Mesh) -> None:
        self._values, self.mesh = values, mesh

    def read(self, param: nn.Parameter) -> Tensor:
        return self._values.clone()

    def summon(self, param: nn.Parameter, operands: list[Tensor]) -> Tensor:
        if is_released(param):
            bind(param, self._values.to(param.device))
            unmark(param)
            drop_manager(param)
        return param

    def local_values(self, param: nn.Parameter) -> Tensor:
        return self._values.view(-1)

    def hand_over(self, param: nn.Parameter) -> Tensor:
        return self._values


def _values_of(absent: _Absent, operands: list[Tensor]) -> Tensor:
    source = absent.source
    values = living_manager(source).summon(source, operands) if is_released(source) else source
    return values.data if isinstance(absent, _Detached) else values


def _call_with_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `func` with each absent tensor among its arguments replaced by gathered values."""
    given, structure = torch_private.tree_flatten((args, kwargs))
    tensors = [getattr(leaf, "source", leaf) for leaf in given if isinstance(leaf, Tensor)]
    real = [_values_of(leaf, tensors) if isinstance(leaf, _Absent) else leaf for leaf in given]
    args, kwargs = torch_private.tree_unflatten(real, structure)
    with torch_private.plain_tensor_behaviour():
        result = func(*args, **kwargs)
    for leaf in given:
        if isinstance(leaf, _Absent) and is_released(leaf.source):
            living_manager(leaf.source).after_use(leaf.source)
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

    living_manager(target).overwrite(target, fill)
    return target


def _replace(tensor: Any, values: Tensor) -> None:
    """Carry out `tensor.data = values` for an absent `tensor`."""
    param = tensor.source
    if getattr(values, "source", None) is param:
        return
    if tensor is not param:  # assigning to an alias leaves the parameter as it is
        tensor.become_a_copy()
        tensor.data = values
        return
    if isinstance(values, _Absent):
        values = values.clone()
    _before_edit(param)
    with torch.no_grad():
        target = _values_of(param, [])
        if target is not param:
            check_replacement(f"a parameter of shape {tuple(target.shape)}", target, values)
        if origin := _origins.pop(id(param), None):  # an earlier `.data` keeps the old values
            origin.param = nn.Parameter(target.clone(), requires_grad=False)
        if target is param:
            param.data = values
        else:
            target.copy_(values)
            living_manager(param).after_use(param)


def check_replacement(name: str, old: Tensor, new: Tensor) -> None:
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        raise UsageError(
            f"After initialize, {name} was changed from {tuple(old.shape)} {old.dtype} on "
            f"{old.device} to {tuple(new.shape)} {new.dtype} on {new.device}. Resize, cast and "
            "move a model before zeropp.initialize, or initialize it again afterwards."
        )
