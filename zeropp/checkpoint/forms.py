"""The types that a record can hold, each with a way to take it apart and to put it together."""

import argparse
import collections
import decimal
import pathlib
import types
import uuid
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.checkpoint import classes, omega_configs, tensor_values
from zeropp.checkpoint.classes import Attributes, Unsaveable, exactly
from zeropp.checkpoint.stored import checked_shape, raw

_OLD_FACTORIES = {"dict": dict, "float": float, "int": int, "list": list, "set": set}


class Form(NamedTuple):
    split: Callable[[Any], list[Any]]  # a value -> its parts
    join: Callable[[list[Any]], Any]
    kind: type | None = None  # if it is for exactly one type


def array(dtype: str, shape: Any, data: bytes | memoryview) -> np.ndarray:
    if np.dtype(dtype).kind not in "biufcSUmM":
        raise Unsaveable(f"it is an array of {np.dtype(dtype)}. Pass its tolist(), or its columns.")
    return np.frombuffer(data, dtype).reshape(checked_shape(shape)).copy()


def _split_array(value: Any) -> list[Any]:
    array(value.dtype.str, [0], b"")
    data = torch.tensor(np.frombuffer(value.tobytes(), "B"), device="cpu")
    return [value.dtype.str, list(value.shape), data]


def _is_global(kind: type) -> bool:
    return issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType)


def _join_defaultdict(parts: list[Any]) -> Any:
    content = exactly(dict, parts[1])
    factory = _OLD_FACTORIES[parts[0]] if type(parts[0]) is str else parts[0]  # formats 1 and 2
    if factory is not None and not _is_global(type(factory)):  # a look-up would call it
        raise Unsaveable("a defaultdict's factory must be a class or a function. Pass a dict.")
    return collections.defaultdict(factory, content)


def pairs(mapping: Any) -> list[Any]:
    return [list(pair) for pair in mapping.items()]


def _mapping(kind: Any) -> Form:
    return Form(pairs, lambda parts: kind(dict(exactly(list, pair) for pair in parts)), kind)


def _namespace(kind: Any) -> Form:
    def join(parts: list[Any]) -> Any:
        classes.set_attributes(value := kind(), parts[0])
        return value

    return Form(lambda value: [Attributes(vars(value))], join, kind)


def _text(kind: type, write: Callable[[Any], str], read: Callable[[str], Any]) -> Form:
    return Form(lambda value: [write(value)], lambda parts: read(exactly(str, parts[0])), kind)


def _fields(kind: Any, *names: str) -> Form:
    return Form(lambda value: [getattr(value, n) for n in names], lambda parts: kind(*parts), kind)


def _read_only(join: Callable[[list[Any]], Any]) -> Form:
    return Form(list, join)


def _join_old_object(base: type) -> Callable[[list[Any]], Any]:
    def join(parts: list[Any]) -> Any:
        name, content = parts[0], exactly(list if base is tuple else dict, parts[1])
        return classes.join_object(
            [name, *((None, content) if base is object else (base(content), {}))]
        )

    return join


# In the JSON an object {tag: [parts]} stands for each of these. The tags are part of the format.
# The first table has the values that hold no others, which a save compares with what would load.
ATOMS = {
    "int": _text(int, hex, lambda text: int(text, 16)),  # Python refuses long decimal numbers
    "str": Form(  # JSON would merge two halves of a surrogate pair
        lambda value: [value.encode(errors="surrogatepass")],
        lambda parts: exactly(bytes, parts[0]).decode(errors="surrogatepass"),
        str,
    ),
    "bytes": _text(bytes, bytes.hex, bytes.fromhex),
    "complex": _text(complex, str, complex),
    "Decimal": _text(decimal.Decimal, str, decimal.Decimal),
    "UUID": _text(uuid.UUID, str, uuid.UUID),
    "Path": _text(pathlib.PosixPath, str, pathlib.Path),
    "PurePath": _text(pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    "device": _text(torch.device, str, torch.device),
    "dtype": _text(torch.dtype, tensor_values.dtype_name, tensor_values.dtype_named),
    "numpy": Form(
        lambda value: [np.asarray(value)], lambda parts: exactly(np.ndarray, parts[0])[()]
    ),
    "range": _fields(range, "start", "stop", "step"),
    "date": _text(date, date.isoformat, date.fromisoformat),
    "datetime": _text(datetime, datetime.isoformat, datetime.fromisoformat),
    "time": _text(time, time.isoformat, time.fromisoformat),
    "timedelta": _fields(timedelta, "days", "seconds", "microseconds"),
}
SEQUENCES = {kind.__name__: Form(list, kind, kind) for kind in (tuple, set, frozenset, torch.Size)}
FORMS = {
    **ATOMS,
    **SEQUENCES,
    "dict": _mapping(dict),
    "OrderedDict": _mapping(collections.OrderedDict),
    "Counter": _mapping(collections.Counter),
    "defaultdict": Form(
        lambda value: [value.default_factory, dict(value)],
        _join_defaultdict,
        collections.defaultdict,
    ),
    "deque": Form(
        lambda value: [list(value), value.maxlen],
        lambda parts: collections.deque(exactly(list, parts[0]), parts[1]),
        collections.deque,
    ),
    "Namespace": _namespace(argparse.Namespace),
    "SimpleNamespace": _namespace(types.SimpleNamespace),
    "bytearray": _text(bytearray, bytearray.hex, bytearray.fromhex),
    "slice": _fields(slice, "start", "stop", "step"),
    "ndarray": Form(
        _split_array, lambda p: array(p[0], p[1], raw(exactly(Tensor, p[2]))), np.ndarray
    ),
    "bits": Form(tensor_values.split_bits, tensor_values.join_bits),
    "sparse": Form(tensor_values.split_sparse, tensor_values.join_sparse),
    "view": _read_only(tensor_values.join_view),  # `lay_out` writes these
    "subclass": Form(tensor_values.split_wrapper, tensor_values.join_wrapper),
    "enum": Form(classes.split_enum, classes.join_enum),
    "object": Form(classes.split_object, classes.join_object),
    "global": Form(classes.split_global, classes.join_global),
    "OmegaConf": Form(omega_configs.split_config, omega_configs.join_config),
    "class": Form(lambda kind: [classes.name_of(kind)], omega_configs.join_class),
    # Format 2 has these three in place of "object".
    "dataclass": _read_only(_join_old_object(object)),
    "namedtuple": _read_only(_join_old_object(tuple)),
    "dict subclass": _read_only(_join_old_object(dict)),
}
_TAGS = {form.kind: tag for tag, form in FORMS.items() if form.kind} | {Attributes: "dict"}


def tag_of(value: Any) -> str:
    """The form that takes `value` apart. "tensor" is none: a data file holds those as they are."""
    kind = type(value)
    if kind in (collections.OrderedDict, collections.Counter, Tensor):
        if classes.attributes_of(value):  # such as a state dict's `_metadata`
            return "object"
        return tensor_values.tag_of(value) if kind is Tensor else _TAGS[kind]
    if kind in _TAGS:
        return _TAGS[kind]
    if classes.is_enum(kind):
        return "enum"
    if issubclass(kind, np.generic):
        return "numpy"
    if _is_global(kind):
        return "class" if omega_configs.is_config(value) else "global"
    if omega_configs.is_config(kind):
        return "OmegaConf"
    return "subclass" if torch_private.is_wrapper(value) else "object"
