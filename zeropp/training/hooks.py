"""The hooks through which torch tells the runtime what is happening to the model."""

import contextlib
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from zeropp import torch_private
from zeropp.state import awaited
from zeropp.state.parameter import is_released
from zeropp.state.sharded import ShardedTensor
from zeropp.torch_private import use_count
from zeropp.training import refusals, scripted
from zeropp.training.model import Home, ShardedModel
from zeropp.training.runtime import Runtime
from zeropp.training.saved_tensors import hook_saved_tensors
from zeropp.training.unit import Unit, UnitState
from zeropp.training.weight_access import summon

BEFORE_SCRIPTING = "__prepare_scriptable__"  # torch.jit.script scripts what this returns
_ONLY_LOOKS = "_zeropp_only_looks"


class Hook(Protocol):
    def remove(self) -> None: ...


class Attribute:
    """Sets an attribute of one instance until `remove`, such as a hook that torch finds by name."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._attributes, self._name = vars(owner), name
        self._earlier = {name: self._attributes[name]} if name in self._attributes else {}
        self._attributes[name] = value

    def remove(self) -> None:
        self._attributes.pop(self._name, None)
        self._attributes.update(self._earlier)


class _StateOfCopy:
    """A module's `__getstate__`. A copy or a pickle belongs to no engine, so it gets no hooks."""

    def __init__(self, module: nn.Module, first: Callable[[], None]) -> None:
        self._module, self._first = module, first

    def __call__(self) -> dict[str, Any]:
        self._first()
        return torch_private.state_without_hooks(self._module, self._is_ours)

    def _is_ours(self, value: object) -> bool:
        is_function = isinstance(value, types.FunctionType)
        is_hook = is_function and value.__module__ in _HOOKING
        return value is self or is_hook or isinstance(value, _BeforeScripting)


_HOOKING = [f"{__package__}.{name}" for name in ("hooks", "packed_hooks", "refusals")]


def ours(hook: Callable[..., None]) -> Callable[..., None]:
    """Mark a hook from another file as ours, so that `keep_out_of_copies` leaves it out."""
    hook.__module__ = __name__
    return hook


def unless_traced(hook: Callable[..., None]) -> Callable[..., None]:
    """Wrap `hook` to do nothing under dynamo. A direct call of its module still needs it."""

    def call(*args: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            hook(*args)

    return call


def keep_out_of_copies(module: nn.Module, first: Callable[[], None] = lambda: None) -> Hook:
    """Leave our hooks out of copies and pickles of `module`. `first` runs before each is made."""
    return Attribute(module, "__getstate__", _StateOfCopy(module, first))


def hook_outcome(module: nn.Module, look: Callable[..., None]) -> list[Hook]:
    """Call `look(module, args, kwargs, output)` after each forward, also one that raised.

    It only looks, so it is left out of whatever captures the model: graphs, TorchScript and copies.
    """
    if isinstance(module, torch.jit.ScriptModule):
        return []
    untraced = torch.compiler.disable(look)

    def hook(*args: Any) -> None:
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            untraced(*args)

    vars(hook)[_ONLY_LOOKS] = True
    hooks: list[Hook] = [] if "__getstate__" in vars(module) else [keep_out_of_copies(module)]
    if BEFORE_SCRIPTING not in vars(module):  # any that is there refuses, or leads to one of these
        hooks.append(Attribute(module, BEFORE_SCRIPTING, _BeforeScripting(module)))
    # It comes first, to look before stage 3 releases the root's weights.
    options = {"prepend": True, "with_kwargs": True, "always_call": True}
    return [*hooks, module.register_forward_hook(hook, **options)]


class _BeforeScripting:
    """Removes the hooks of `hook_outcome` before `torch.jit.script`, which would compile them."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._prepare = module, preparation_of(module)

    def __call__(self) -> Any:
        _, table = torch_private.forward_hooks(self._module)
        for key in [key for key, hook in table.items() if hasattr(hook, _ONLY_LOOKS)]:
            del table[key]
        return self._prepare()

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._prepare,), 0)  # it loads without zeropp


def preparation_of(module: nn.Module) -> Callable[[], Any]:
    """Return the function that now gives `torch.jit.script` what to script for `module`."""
    own = getattr(module, BEFORE_SCRIPTING, None)
    return own or functools.partial(operator.getitem, (module,), 0)


def keep_alive(module: nn.Module, manager: object) -> Hook:
    """Make `module` hold `manager`, inside a function so that a deep copy does not copy it."""
    return Attribute(module, "_zeropp_manager", lambda: manager)


def hook_gradients(runtime: Runtime) -> list[Hook]:
    """Take each gradient from autograd before it is accumulated into the parameter's `.grad`.

    Autograd could not do that for a released parameter, which is empty.
    """
    model = runtime.model
    # The garbage collector cannot see through autograd's nodes, so a hook that held the runtime
    # or a parameter would keep the whole model alive for ever.
    runtime_ref, sole_use_count = weakref.ref(runtime), torch_private.sole_use_count()
    return [
        node.register_prehook(
            functools.partial(_take_gradient, runtime_ref, weakref.ref(slot), sole_use_count)
        )
        for slot, node in model.gradient_nodes
    ]


def _take_gradient(
    runtime_ref: weakref.ref[Runtime], slot_ref: Any, sole_use_count: int, grads: tuple[Any, ...]
) -> tuple[None] | None:
    runtime, slot, grad = runtime_ref(), slot_ref(), grads[0]
    if runtime is None or slot is None or grad is None:
        return None
    if type(grad) is ShardedTensor:  # a hook has made it from sharded tensors alone
        grad = grad.full_tensor()
    # If anyone else holds the gradient, they may change it in place before it is reduced.
    shared = use_count(grad) > sole_use_count
    runtime.receive_gradient(runtime.model.slot_homes[slot], grad.clone() if shared else grad)
    return (None,)


def hook_late_weights(runtime: Runtime) -> list[Hook]:
    """Below stage 3, with an overlapped step: wait for a unit's weights before it is called.

    A parameter's first use would wait too, but not in compiled or native code. The end of a forward
    waits for all units, so that ranks which skipped different ones start backward alike.
    """
    runtime_ref, root = weakref.ref(runtime), runtime.model.module

    def waiting_for(unit: Unit | None) -> Callable[..., None]:
        unit_ref = weakref.ref(unit) if unit else lambda: None

        @torch.compiler.disable
        def wait(*_: Any) -> None:
            if runtime := runtime_ref():
                runtime.await_weights(unit_ref())

        return wait

    # A ScriptModule's own `register_forward_hook` raises, but it calls hooks added this way.
    hooks: list[Hook] = [nn.Module.register_forward_hook(root, waiting_for(None))]
    for unit, module in hookable_entries(runtime.model):
        hooks.append(keep_out_of_copies(module))
        hooks.append(module.register_forward_pre_hook(waiting_for(unit), prepend=True))
    for module in scripted.script_modules(root):
        hooks += _wrap_methods(module, functools.partial(_awaiting, list(module.parameters())))
    return hooks


@contextlib.contextmanager
def _awaiting(params: list[nn.Parameter], inputs: Iterable[Any]) -> Iterator[None]:
    awaited.wait_for(params)
    yield


def hookable_entries(model: ShardedModel) -> Iterator[tuple[Unit, nn.Module]]:
    for unit, modules in model.entries.items():
        yield from ((unit, m) for m in modules if not isinstance(m, torch.jit.ScriptModule))


def _wrap_methods(module: nn.Module, around: scripted.Around) -> list[Hook]:
    methods = scripted.wrapped_methods(module, around)
    return [Attribute(module, name, method) for name, method in methods.items()]


def hook_units(runtime: Runtime) -> list[Hook]:
    """At stage 3: gather each unit around the calls of its modules."""
    hooks: list[Hook] = []
    for unit, module in hookable_entries(runtime.model):
        hooks += _hook_module(runtime, module, unit)
    homes = runtime.model.homes
    for module in scripted.script_modules(runtime.model.module):
        if own := [homes[param] for param in module.parameters() if param in homes]:
            unit = max((home.unit for home in own), key=lambda each: len(each.ancestors))
            tied = [home for home in own if home.unit is not unit]
            hooks += _wrap_methods(module, functools.partial(calling, runtime, module, unit, tied))
    return hooks


@contextlib.contextmanager
def calling(
    runtime: Runtime, module: nn.Module, unit: Unit, tied: list[Home], inputs: Iterable[Any]
) -> Iterator[None]:
    """Gather a unit and tied weights around code that has no hooks, as in Note [TorchScript]."""
    try:
        _enter(runtime, module, unit, inputs)
        for home in tied:
            if is_released(home.slot.param):
                summon(runtime, home)
        yield
    finally:
        runtime.leave_module(module)


def _enter(runtime: Runtime, module: nn.Module, unit: Unit, inputs: Iterable[Any]) -> None:
    if _needs_no_unit(runtime, module, unit):
        return
    refusals.check_call(unit)
    call = runtime.enter_module(module, unit)
    if torch.is_grad_enabled():
        call.in_graph = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
        call.hooks = hook_saved_tensors(runtime, call)


def _needs_no_unit(runtime: Runtime, module: nn.Module, unit: Unit) -> bool:
    """Whether the script has pinned all of `module`'s parameters but not the rest of its unit.

    A call of that module from outside any forward or backward then needs no gather.
    """
    if runtime.schedule.running or unit.state is UnitState.PINNED:
        return False
    pinned = {slot.param for bucket in unit.buckets for slot in bucket.pinned}
    return bool(pinned) and pinned.issuperset(module.parameters())


def _hook_module(runtime: Runtime, module: nn.Module, unit: Unit) -> list[Hook]:
    # A module with a `__deepcopy__` of its own, as a parametrized one has, shares these functions
    # with its copies. So they check that the module that is called is ours.
    @torch.compiler.disable
    def enter(called: nn.Module, args: Any, kwargs: Any) -> None:
        if called is module:
            _enter(runtime, module, unit, [*args, *kwargs.values()])

    @torch.compiler.disable
    def leave(called: nn.Module, args: Any, output: Any) -> None:
        runtime.leave_module(called)
        refusals.explain(sys.exc_info()[1])

    return [
        keep_out_of_copies(module),
        Attribute(module, BEFORE_SCRIPTING, refusals.refuse_scripting),
        module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
        module.register_forward_hook(leave, always_call=True),
    ]
