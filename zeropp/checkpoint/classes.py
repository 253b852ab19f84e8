"""Plain data in classes of the script's or a library's own, taken apart and put together again.

Note [Classes by name]
An instance of a class that is written in Python is three things: its class, the content of the
built-in type that it derives from, if any, and its attributes. A checkpoint holds the last two,
and only names the class. Loading looks for it among the modules that the script has imported,
checks that it is a class for data, and fills in an instance through the built-in type, without
calling its constructor. So a file can have no module imported, and no method called but for
hashing and comparing. If the class is not there, the data comes back in a built-in type.
"""

import argparse
import contextlib
import dataclasses
import enum
import sys
import types
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from zeropp import log, torch_private

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # CPython's flags


class Unsaveable(ValueError):
    """Its text says why, and what to do."""


class Attributes(dict[str, Any]):
    """An object's attributes. Errors name them as `.name`, and they load as a dict."""


def exactly(kind: type, part: Any) -> Any:
    """For a part that is going to be iterated over, which on another type could call anything."""
    if type(part) is not kind:
        raise ValueError(f"a {type(part).__name__} is in place of a {kind.__name__}")
    return part


def name_of(kind: Any) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _look_up(name: str) -> Any:
    module, _, path = exactly(str, name).partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):  # not by `getattr`, with which a lazy module would import more
        found = vars(found).get(part) if isinstance(found, type | types.ModuleType) else None
    return found


def _findable_name(kind: Any) -> str:
    if _look_up(name := name_of(kind)) is not kind:
        raise Unsaveable(
            f"loading would not find {name} under that name. Define it once, at the top level of "
            "its module."
        )
    return name


def _find(name: str, fits: Callable[[Any], bool], instead: str) -> Any:
    if isinstance(found := _look_up(name), type) and fits(found):
        return found
    log.warn_once(
        f"The checkpoint holds a {name:.200}, which loads as {instead}. To get that class, import "
        "its module before loading. One that is no dataclass, enum or container must also be given "
        "to torch.serialization.add_safe_globals."
    )
    return None


def safe_globals() -> list[Any]:
    """What the script or a library has told torch is safe to load."""
    listed = torch.serialization.get_safe_globals()
    return [each[0] if isinstance(each, tuple) else each for each in listed]


# Enums


def is_enum(kind: type) -> bool:
    return issubclass(kind, enum.Enum)


def split_enum(member: Any) -> list[Any]:
    parts = [_findable_name(type(member)), member.value, member.name]
    if join_enum(parts) is not member:
        raise Unsaveable("its enum does not list it. Pass its value.")
    return parts


def join_enum(parts: list[Any]) -> Any:
    """Format 2 has no member's name, and a member may have been renamed: then its value decides."""
    name, value, *member_name = parts
    kind = _find(name, is_enum, "its value")
    if kind is None:
        return value
    if issubclass(kind, enum.Flag) and type(value) is int:
        return enum.Flag._missing_.__func__(kind, value)  # type: ignore[attr-defined]
    if member_name and member_name[0] in kind.__members__:
        return kind.__members__[member_name[0]]
    # Calling the class would run its own `_missing_`.
    for member in kind.__members__.values():
        if _alike(member.value, value):
            return member
    raise ValueError(f"{name} has no such member")


def _alike(ours: Any, loaded: Any) -> bool:
    """`==`, but also for NaN, tensors and arrays."""
    if isinstance(ours, dict) and isinstance(loaded, dict):
        return ours.keys() == loaded.keys() and all(_alike(ours[k], loaded[k]) for k in ours)
    if isinstance(ours, list | tuple) and isinstance(loaded, list | tuple):
        return len(ours) == len(loaded) and all(map(_alike, ours, loaded))
    if isinstance(ours, Tensor | np.ndarray):
        comparable = type(loaded) is type(ours) and ours.shape == loaded.shape
        return comparable and _alike(ours.tolist(), loaded.tolist())
    return bool(ours == loaded or (ours != ours and loaded != loaded))


# Other objects


class _Base(NamedTuple):
    """A built-in type's part of an instance. Neither function calls a method of the subclass."""

    content: Callable[[Any], Any]  # an instance -> a value of the built-in type itself
    build: Callable[[type, Any], Any]  # a subclass and such a value -> an instance


def _immutable(base: Any, content: Callable[[Any], Any]) -> _Base:
    return _Base(content, base.__new__)


def _mutable(
    base: Any,
    content: Callable[[Any], Any],
    arguments: Callable[[Any], tuple[Any, ...]] = lambda content: (content,),
) -> _Base:
    def build(kind: type, content: Any) -> Any:
        value = base.__new__(kind)
        base.__init__(value, *arguments(content))
        return value

    return _Base(content, build)


def _build_ordered(kind: Any, content: Any) -> Any:
    value = OrderedDict.__new__(kind)
    for key, item in OrderedDict.items(content):  # `__init__` would use the subclass's method
        OrderedDict.__setitem__(value, key, item)
    return value


def _tensor_content(value: Tensor) -> Tensor:
    with torch_private.plain_tensor_behaviour():
        return Tensor.detach(value)


_BASES: dict[type, _Base] = {
    object: _Base(lambda value: None, lambda kind, _: object.__new__(kind)),
    types.SimpleNamespace: _mutable(
        types.SimpleNamespace, lambda value: types.SimpleNamespace(), lambda _: ()
    ),
    dict: _mutable(dict, lambda value: dict(dict.items(value))),
    OrderedDict: _Base(lambda value: OrderedDict(OrderedDict.items(value)), _build_ordered),
    defaultdict: _mutable(
        defaultdict,
        lambda value: defaultdict(value.default_factory, dict.items(value)),
        lambda content: (content.default_factory, content),
    ),
    list: _mutable(list, list.copy),
    set: _mutable(set, lambda value: set(set.__iter__(value))),
    deque: _mutable(
        deque,
        lambda value: deque(deque.__iter__(value), value.maxlen),
        lambda content: (content, content.maxlen),
    ),
    tuple: _immutable(tuple, lambda value: tuple(tuple.__iter__(value))),
    frozenset: _immutable(frozenset, lambda value: frozenset(frozenset.__iter__(value))),
    str: _immutable(str, str.__str__),
    int: _immutable(int, int.__int__),
    float: _immutable(float, float.__float__),
    # This is the public way to give a tensor any class, and it calls nothing of that class.
    Tensor: _Base(_tensor_content, lambda kind, data: nn.Parameter.__new__(kind, data, False)),
}


def _base_of(kind: type) -> type:
    return next(each for each in kind.__mro__ if each in _BASES)


def _is_for_data(kind: Any) -> bool:
    """Whether an instance has no state but its content and attributes, and acts on none unasked."""
    base = _base_of(kind)
    added = (each for each in kind.__mro__ if each not in base.__mro__)
    if any(each.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE for each in added):
        return False  # written in C
    if hasattr(kind, "__del__") or is_enum(kind):
        return False
    if base is Tensor:
        return kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return (
        base is not object
        or dataclasses.is_dataclass(kind)
        or issubclass(kind, argparse.Namespace | UserDict | UserList)
        or kind in safe_globals()
    )


def _slots(kind: type) -> dict[str, Any]:
    return {
        name: slot
        for each in reversed(kind.__mro__)
        if "__slots__" in vars(each)
        for name, slot in vars(each).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def attributes_of(value: Any) -> Attributes:
    found = Attributes()
    with contextlib.suppress(AttributeError):
        found.update(dict.items(object.__getattribute__(value, "__dict__")))
    for name, slot in _slots(type(value)).items():
        with contextlib.suppress(AttributeError):  # it was never set
            found[name] = slot.__get__(value)
    if isinstance(value, Tensor) and value.requires_grad:
        found["requires_grad"] = True
    return found


def set_attributes(value: Any, attributes: Any) -> None:
    slots = _slots(type(value))
    for name, item in exactly(dict, attributes).items():
        if name == "requires_grad" and isinstance(value, Tensor):
            with torch_private.plain_tensor_behaviour():
                Tensor.requires_grad_(value, exactly(bool, item))
        elif name in slots:
            slots[name].__set__(value, item)
        else:
            object.__getattribute__(value, "__dict__")[name] = item


def split_object(value: Any) -> list[Any]:
    kind = type(value)
    if not _is_for_data(kind):
        raise Unsaveable(
            f"loading this {kind.__qualname__} would run code. Pass its state_dict(), or numbers, "
            "strings, tensors and containers of them. If a class only holds such data, make it a "
            "dataclass, or give it to torch.serialization.add_safe_globals."
        )
    return [_findable_name(kind), _BASES[_base_of(kind)].content(value), attributes_of(value)]


def join_object(parts: list[Any]) -> Any:
    name, content, attributes = parts[0], parts[1], exactly(dict, parts[2])
    base = object if content is None else type(content)
    plain = attributes if base in (object, types.SimpleNamespace) else content
    kind = _find(
        name,
        lambda kind: _base_of(kind) is base and _is_for_data(kind),
        f"a {type(plain).__name__}",
    )
    if kind is None:
        return plain
    value = _BASES[base].build(kind, content)
    set_attributes(value, attributes)
    return value


# Classes and functions as values

_HARMLESS = (bool, bytes, Counter, *_BASES.keys() - {object, Tensor})


def split_global(value: Any) -> list[Any]:
    if value not in (*_HARMLESS, *safe_globals()):
        raise Unsaveable(
            f"it is code ({value.__qualname__}), and a file must not choose what is called. Pass "
            "its name, or give it to torch.serialization.add_safe_globals."
        )
    return [_findable_name(value)]


def join_global(parts: list[Any]) -> Any:
    found = _look_up(parts[0])
    if not any(found is each for each in (*_HARMLESS, *safe_globals())):
        log.warn_once(
            f"The checkpoint names {parts[0]:.200}, which loads as None. To get it, give it to "
            "torch.serialization.add_safe_globals before loading."
        )
        return None
    return found
