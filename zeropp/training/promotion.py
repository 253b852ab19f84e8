"""Applying Note [Mixed operands] to all of a model's code, whoever calls it.

Note [Where promotion is on]
The rules are applied by a torch function mode. A script may enter a model through any module, and
through any method, such as `encode`. So each module gets an attribute for each of its methods,
which turns the mode on unless it is on already. Unlike hooks, these also see `module.forward(x)`,
and an interrupt cannot leave the mode on.

Recompute runs forward code again inside backward, and that code may be a closure that calls no
method. So each node that a forward adds to the graph turns the mode on before it runs. Autograd
restores the thread's state after every node, which turns the mode off again.
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zeropp import torch_private
from zeropp.errors import UsageError
from zeropp.training.mixed_operands import RULES, cast_floats

_MARK = "_zeropp_promotion"  # an attribute of a module, and a key in a node's metadata


def promote(model: nn.Module) -> None:
    """See Note [Where promotion is on]. Copies and pickles of `model` are promoted too."""
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule) or is_promoted(module):
            continue
        attributes = vars(module)
        patched = attributes.pop("forward", None)  # by a script or a library
        _Methods(module)
        if patched is not None:
            forward = functools.partial(_call, patched)
            attributes["forward"] = functools.update_wrapper(forward, patched, updated=())
        attributes.setdefault("__prepare_scriptable__", _refuse_scripting)


def is_promoted(module: nn.Module) -> bool:
    return _MARK in vars(module)


def _refuse_scripting() -> NoReturn:
    raise UsageError(
        "torch.jit.script would leave out the casts between this model's 16-bit weights and its "
        "fp32 buffers. Use torch.jit.trace or torch.export, or set data_types.buffer_dtype to the "
        "weights' dtype."
    )


class _Methods:
    """Gives a module its promoted methods, and does so again when a pickle of it loads.

    The methods must be bound functions, or `torch.compile` would make a graph for each module. But
    a pickle holds only the name of such a method, and looks it up on the module when it loads. This
    object comes before them among the attributes, so it is loaded first, and puts them there.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, attributes, kind = module, vars(module), type(module)
        attributes[_MARK] = self
        for name in _method_names(kind):
            attributes.setdefault(name, types.MethodType(_promoted(kind, name), module))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, (self._module,)


def _method_names(kind: type[nn.Module]) -> list[str]:
    """`forward`, and the methods that classes from outside torch add to those of `nn.Module`."""
    bases = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    added = [
        name
        for name in dict.fromkeys(name for base in bases for name in vars(base))
        if not (name.startswith("__") or hasattr(nn.Module, name))
        and inspect.isfunction(inspect.getattr_static(kind, name))
    ]
    return added if kind.forward is nn.Module.forward else ["forward", *added]


def _promoted(kind: type[nn.Module], name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(kind, name))
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(module, nn.RNNBase):  # it compares dtypes in Python, before any operation
            args, kwargs = cast_floats((args, kwargs), next(module.parameters()).dtype)
        return _call(getattr(type(module), name), module, *args, **kwargs)

    method.__name__ = name
    return method


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _is_on():
        return function(*args, **kwargs)
    with _Promotion():
        output = function(*args, **kwargs)
    _hook_graph(output)
    return output


class _Promotion(TorchFunctionMode):
    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in RULES:
            args, kwargs = RULES[name](func, args, kwargs)
        elif name in ("backward", "grad"):  # torch runs what the mode calls with the mode off
            _hook_graph(args)
        elif name == "tag_activation_checkpoint" and torch.compiler.is_dynamo_compiling():
            args = (functools.partial(_call, args[0]), *args[1:])  # its body has the mode off
        return func(*args, **kwargs)


def _is_on() -> bool:
    return _Promotion in [type(mode) for mode in torch_private.function_modes()]


def _turn_on(_: Any) -> None:
    if not _is_on():
        _Promotion().__enter__()


def _hook_graph(outputs: Any) -> None:
    """Have the nodes that lead to `outputs` run under the mode."""
    if torch.compiler.is_compiling():  # a compiled graph has its recompute, and the casts, inside
        return
    waiting: list[Any] = [tensor.grad_fn for tensor in _tensors_in(outputs)]
    while waiting:
        node = waiting.pop()
        # A node with no edges belongs to a leaf. It recomputes nothing, and outlives this graph.
        if node is not None and (edges := node.next_functions) and _MARK not in node.metadata:
            node.metadata[_MARK] = True
            node.register_prehook(_turn_on)
            waiting += [earlier for earlier, _ in edges]


def _tensors_in(outputs: Any) -> Iterator[Tensor]:
    """Yield the tensors in containers, and in the attributes of objects such as dataclasses."""
    for leaf in torch_private.tree_flatten(outputs)[0]:
        inner = leaf if isinstance(leaf, Tensor) else getattr(leaf, "__dict__", None)
        yield from (t for t in torch_private.tree_flatten(inner)[0] if isinstance(t, Tensor))
