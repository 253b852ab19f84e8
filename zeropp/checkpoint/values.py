"""Client, scheduler and extra state as JSON and tensors, so that loading them runs no code."""

import argparse
import collections
import json
import pathlib
import types
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.checkpoint import classes
from zeropp.checkpoint.stored import DTYPE_NAMES, DTYPES, checked_shape, raw
from zeropp.errors import CheckpointError
from zeropp.params.state_view import LazyDict
from zeropp.state.sharded import on_host

MAX_DEPTH = 64
SCALARS = (type(None), bool, int, float, str)
_FACTORIES = {None: None, "dict": dict, "float": float, "int": int, "list": list, "set": set}


class _Form(NamedTuple):
    kind: Callable[..., Any]
    split: Callable[[Any], Any]  # a value -> its parts
    join: Callable[[Any], Any]


def array(dtype: str, shape: Any, data: bytes) -> np.ndarray:
    if np.dtype(dtype).kind not in "biufcSU":
        raise ValueError(f"arrays of {dtype} cannot be stored")
    return np.frombuffer(data, dtype).reshape(checked_shape(shape)).copy()


def _split_array(value: Any) -> list[Any]:
    array(value.dtype.str, [0], b"")
    return [value.dtype.str, list(value.shape), torch.tensor(np.frombuffer(value.tobytes(), "B"))]


def _split_defaultdict(value: Any) -> list[Any]:
    return [{kind: name for name, kind in _FACTORIES.items()}[value.default_factory], dict(value)]


def _pairs(mapping: Any) -> list[Any]:
    return [list(pair) for pair in mapping.items()]


def _mapping(kind: Any) -> _Form:
    return _Form(kind, _pairs, lambda pairs: kind(dict(classes.exactly(list, p) for p in pairs)))


def _namespace(kind: Any) -> _Form:
    return _Form(
        kind, lambda value: [vars(value)], lambda parts: kind(**classes.exactly(dict, parts[0]))
    )


def _under(base: type) -> Callable[[type], bool]:
    return lambda kind: issubclass(kind, base)


def _text(kind: type, write: Callable[[Any], str], read: Callable[[str], Any]) -> _Form:
    return _Form(kind, lambda value: [write(value)], lambda parts: read(parts[0]))


# In the JSON an object {tag: [parts]} stands for each of these. The tags are part of the format.
_FORMS = {
    **{kind.__name__: _Form(kind, list, kind) for kind in (tuple, set, frozenset, torch.Size)},
    "dict": _mapping(dict),
    "OrderedDict": _mapping(collections.OrderedDict),
    "Counter": _mapping(collections.Counter),
    "defaultdict": _Form(
        collections.defaultdict,
        _split_defaultdict,
        lambda p: collections.defaultdict(_FACTORIES[p[0]], classes.exactly(dict, p[1])),
    ),
    "deque": _Form(
        collections.deque,
        lambda value: [list(value), value.maxlen],
        lambda parts: collections.deque(classes.exactly(list, parts[0]), parts[1]),
    ),
    "Namespace": _namespace(argparse.Namespace),
    "SimpleNamespace": _namespace(types.SimpleNamespace),
    "bytes": _text(bytes, bytes.hex, bytes.fromhex),
    "complex": _text(complex, str, complex),
    "Path": _text(pathlib.PosixPath, str, pathlib.Path),
    "device": _text(torch.device, str, torch.device),
    "dtype": _text(torch.dtype, DTYPE_NAMES.__getitem__, DTYPES.__getitem__),
    "ndarray": _Form(np.ndarray, _split_array, lambda p: array(p[0], p[1], bytes(raw(p[2])))),
    "numpy": _Form(
        _under(np.generic), lambda value: [np.asarray(value)], lambda parts: parts[0][()]
    ),
}
# These take version 2 of the format. A function in place of a type tells the types that it is for.
_LATER_FORMS = {
    "subclass": _Form(_under(Tensor), classes.split_subclass, classes.join_subclass),
    "enum": _Form(classes.is_enum, classes.split_enum, classes.join_enum),
    "dataclass": _Form(classes.is_dataclass, classes.split_dataclass, classes.join_dataclass),
    "namedtuple": _Form(
        classes.is_named_tuple, classes.split_named_tuple, classes.join_named_tuple
    ),
    "dict subclass": _Form(
        classes.is_dict_subclass, classes.split_dict_subclass, classes.join_dict_subclass
    ),
    "OmegaConf": _Form(classes.is_omegaconf, classes.split_omegaconf, classes.join_omegaconf),
    "class": _Form(_under(type), classes.split_class, classes.join_class),
    "range": _Form(range, lambda v: [v.start, v.stop, v.step], lambda parts: range(*parts)),
    "date": _text(date, date.isoformat, date.fromisoformat),
    "datetime": _text(datetime, datetime.isoformat, datetime.fromisoformat),
    "time": _text(time, time.isoformat, time.fromisoformat),
    "timedelta": _Form(
        timedelta, lambda v: [v.days, v.seconds, v.microseconds], lambda parts: timedelta(*parts)
    ),
}
_FORMS |= _LATER_FORMS
_TAGS = {form.kind: tag for tag, form in _FORMS.items() if isinstance(form.kind, type)}


def _tag_of(kind: type) -> str:
    fitting = (tag for tag, form in _FORMS.items() if form.kind not in _TAGS and form.kind(kind))
    return _TAGS.get(kind) or next(fitting)


def needs_version_2(text: bytes) -> bool:
    # Inside a string, the quotes would be escaped.
    return any(f'{{"{tag}":'.encode() in text for tag in _LATER_FORMS)


def check_tensor(value: Tensor, where: str) -> None:
    if value.dtype not in DTYPE_NAMES or value.layout != torch.strided or value.is_meta:
        raise CheckpointError(
            f"{where} cannot be saved: it is a {value.layout} tensor of {value.dtype} on "
            f"{value.device}. Make it a dense tensor of a common dtype."
        )


def encode(root: Any, name: str) -> tuple[bytes, list[Tensor]]:
    """JSON, and the tensors that it refers to by position. Collective, if any is sharded."""
    tensors: list[Tensor] = []

    def visit(value: Any, where: str, depth: int) -> Any:
        if type(value) in SCALARS:
            return value
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{name} contains itself or nests over {MAX_DEPTH} deep.")
        if isinstance(value, Tensor) and not torch_private.is_wrapper(value):
            check_tensor(value, where)
            tensors.append(on_host(value))
            return {"tensor": len(tensors) - 1}
        if type(value) is LazyDict:
            value = dict(value)
        if type(value) is list:
            return [visit(item, f"{where}[{i}]", depth + 1) for i, item in enumerate(value)]
        try:
            tag = _tag_of(type(value))
            parts = _FORMS[tag].split(value)
        except (KeyError, StopIteration, ValueError):
            raise CheckpointError(
                f"{where} cannot be saved: loading this {type(value).__qualname__} would run "
                "code. Pass its state_dict(), or numbers, strings, tensors and containers of them."
            ) from None
        if _FORMS[tag].split is _pairs:
            places = [(pair, f"{where}[{pair[0]!r}]") for pair in parts]
            return {tag: [[visit(half, at, depth + 1) for half in pair] for pair, at in places]}
        return {tag: visit(parts, where, depth)}

    return json.dumps(visit(root, name, 0), separators=(",", ":")).encode(), tensors


def copy_to_host(value: Any) -> Any:
    """A copy that shares nothing with `value`, and that any rank can unpickle."""
    text, tensors = encode(value, "A value")
    return decode(text, lambda index: tensors[index].detach().to("cpu", copy=True))


def decode(text: bytes, tensor: Callable[[int], Tensor]) -> Any:
    def visit(value: Any, depth: int) -> Any:
        if type(value) in SCALARS:
            return value
        if depth > 2 * MAX_DEPTH + 2:  # a mapping takes two levels
            raise ValueError("nested too deeply")
        if type(value) is list:
            return [visit(item, depth + 1) for item in value]
        ((tag, parts),) = value.items()
        return tensor(parts) if tag == "tensor" else _FORMS[tag].join(visit([*parts], depth))

    return visit(json.loads(text), 0)
