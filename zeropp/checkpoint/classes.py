"""Plain data in classes of the script's or a library's own, taken apart and put together again.

Note [Classes by name]
A checkpoint only names a class. Loading looks for it among the modules that the script has
imported, checks that it is of the expected kind, and fills in an instance without calling its
constructor. So a file can have no module imported, and no method called but for hashing and
comparing. If the class is not there, the data comes back in a built-in type.
"""

import collections
import dataclasses
import enum
import importlib
import inspect
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zeropp import log
from zeropp.errors import CheckpointError

_OMEGACONF = {"omegaconf.dictconfig:DictConfig", "omegaconf.listconfig:ListConfig"}
_RESOLVER = re.compile(r"\$\{.*:", re.DOTALL)
_INTERPOLATION = re.compile(r"(\\*)\$\{")


def exactly(kind: type, part: Any) -> Any:
    """For a part that is going to be iterated over, which on another type could call anything."""
    if type(part) is not kind:
        raise ValueError(f"a {type(part).__name__} is in place of a {kind.__name__}")
    return part


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find(name: str, fits: Callable[[type], bool], instead: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):  # not by `getattr`, with which a lazy module would import more
        found = vars(found).get(part) if isinstance(found, type | types.ModuleType) else None
    if isinstance(found, type) and fits(found):
        return found
    log.warn_once(
        f"The checkpoint holds a {name:.200}, which loads as {instead}. To get that class, define "
        "it at the top level of its module, and import the module before loading."
    )
    return None


def is_enum(kind: type) -> bool:
    return issubclass(kind, enum.Enum)


def split_enum(member: Any) -> list[Any]:
    return [_name(type(member)), member.value]


def join_enum(parts: list[Any]) -> Any:
    name, value = parts
    kind = _find(name, is_enum, "its value")
    if kind is None:
        return value
    if issubclass(kind, enum.Flag) and type(value) is int:
        return enum.Flag._missing_.__func__(kind, value)  # type: ignore[attr-defined]
    # Calling the class would run its own `_missing_`.
    for member in kind.__members__.values():
        if member.value == value:
            return member
    raise ValueError(f"{name} has no such member")


def is_dataclass(kind: type) -> bool:
    make: Any = kind.__new__
    has_no_hooks = make is object.__new__ and not hasattr(kind, "__del__")
    return dataclasses.is_dataclass(kind) and has_no_hooks


def split_dataclass(value: Any) -> list[Any]:
    slots = inspect.getmembers(type(value), inspect.ismemberdescriptor)
    names = [field.name for field in dataclasses.fields(value)] + [name for name, _ in slots]
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return [_name(type(value)), fields | getattr(value, "__dict__", {})]


def join_dataclass(parts: list[Any]) -> Any:
    name, attributes = parts[0], exactly(dict, parts[1])
    if (kind := _find(name, is_dataclass, "a dict")) is None:
        return attributes
    value = object.__new__(kind)
    for key, item in attributes.items():
        if isinstance(slot := getattr(kind, key, None), types.MemberDescriptorType):
            slot.__set__(value, item)
        else:
            vars(value)[key] = item
    return value


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def split_named_tuple(value: Any) -> list[Any]:
    return [_name(type(value)), list(value)]


def join_named_tuple(parts: list[Any]) -> Any:
    return tuple.__new__(
        _find(parts[0], is_named_tuple, "a tuple") or tuple, exactly(list, parts[1])
    )


def is_dict_subclass(kind: type) -> bool:
    """Such as Lightning's `AttributeDict`. Those of the standard library keep more than items."""
    keeps_more = issubclass(kind, collections.OrderedDict | collections.defaultdict)
    return issubclass(kind, dict) and not keeps_more and not hasattr(kind, "__del__")


def split_dict_subclass(value: Any) -> list[Any]:
    if getattr(value, "__dict__", None):
        raise ValueError("it has attributes beside its items")
    return [_name(type(value)), dict(value)]


def join_dict_subclass(parts: list[Any]) -> Any:
    value = dict.__new__(_find(parts[0], is_dict_subclass, "a dict") or dict)
    dict.update(value, exactly(dict, parts[1]))
    return value


def is_omegaconf(kind: type) -> bool:
    return _name(kind) in _OMEGACONF


def _omegaconf() -> Any:
    try:
        return importlib.import_module("omegaconf")
    except ImportError as error:
        raise CheckpointError("This checkpoint holds a config: pip install omegaconf.") from error


def split_omegaconf(config: Any) -> list[Any]:
    """Calls of resolvers give way to their values, but the environment may hold secrets."""
    library = _omegaconf()

    def resolved(node: Any) -> Any:
        if not library.OmegaConf.is_config(node):
            return node
        written = library.OmegaConf.to_container(node)
        for key in list(written) if isinstance(written, dict) else range(len(written)):
            text = written[key]
            if isinstance(text, str) and ("oc.env" in text or not _RESOLVER.search(text)):
                continue
            try:
                written[key] = resolved(node[key])
            except library.errors.OmegaConfBaseException:
                continue  # it is missing or cannot be resolved, and stays as it was written
        return written

    return [resolved(config), bool(library.OmegaConf.is_struct(config))]


def join_omegaconf(parts: list[Any]) -> Any:
    def as_text(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(as_text, value))
        if dataclasses.is_dataclass(value):  # OmegaConf would make a node of it
            raise ValueError("a config holds a dataclass")
        calls_resolver = isinstance(value, str) and _RESOLVER.search(value)
        return _INTERPOLATION.sub(r"\1\1\\${", value) if calls_resolver else value

    if not isinstance(parts[0], dict | list):
        raise ValueError("a config is no container")
    library = _omegaconf().OmegaConf
    config = library.create(as_text(parts[0]), flags={"allow_objects": True})
    library.set_struct(config, parts[1] or None)
    return config


def split_class(kind: type) -> list[Any]:
    """Lightning stores the class of its hyperparameters, and calls it: so no others are allowed."""
    if not is_omegaconf(kind):
        raise ValueError("it is no class of OmegaConf's")
    return [_name(kind)]


def join_class(parts: list[Any]) -> Any:
    if parts[0] not in _OMEGACONF:
        raise ValueError("it names a class that is not allowed")
    return getattr(_omegaconf(), parts[0].partition(":")[2])


def _safe_subclasses() -> dict[str, Any]:
    """Of tensors: those that their libraries have told torch are safe to load, by full name."""
    allowed = (each for each in torch.serialization.get_safe_globals() if isinstance(each, type))
    kinds = (kind for kind in allowed if hasattr(kind, "__tensor_unflatten__"))
    return {f"{kind.__module__}.{kind.__qualname__}": kind for kind in kinds}


def split_subclass(value: Any) -> list[Any]:
    name = {kind: name for name, kind in _safe_subclasses().items()}[type(value)]
    inner, context = value.__tensor_flatten__()
    tensors = {each: getattr(value, each) for each in inner}
    return [name, tensors, context, value.shape, value.stride()]


def join_subclass(parts: list[Any]) -> Tensor:
    name, *arguments = parts
    if name not in (kinds := _safe_subclasses()):
        raise CheckpointError(
            f"This checkpoint holds a {name!s:.200}. Import the library that has that class, or "
            "pass load_optimizer_states=False."
        )
    tensor: Tensor = kinds[name].__tensor_unflatten__(*arguments)
    return tensor
