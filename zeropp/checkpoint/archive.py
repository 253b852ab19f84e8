"""Reads a `torch.save` file without importing or calling anything that it names.

Here tensors stay on disk, and an object of a foreign class is only a description of one. torch's
restricted loader stops at the first class it does not know, and maps only local files. A subclass
of `pickle.Unpickler` would crash on a deeply nested key, and allocate gigabytes for a few bytes.
"""

import argparse
import collections
import itertools
import pickletools
import struct
import zipfile
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeropp.checkpoint import values
from zeropp.checkpoint.files import Location, size_of
from zeropp.checkpoint.stored import CHUNK, DTYPES, Extent, Piece, Stored, checked_shape, reading
from zeropp.log import warn

MAX_PICKLE_BYTES = 256 << 20
_MAX_VALUES = 1 << 24  # a small pickle can describe an endless tree
_DTYPES = {str(dtype): dtype for dtype in DTYPES.values()} | {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.HalfStorage": torch.float16,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.BoolStorage": torch.bool,
    "torch.CharStorage": torch.int8,
    "torch.ShortStorage": torch.int16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch.ByteStorage": torch.uint8,
    "torch.storage.UntypedStorage": torch.uint8,
}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "BINUNICODE", "NONE"}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(eq=False, repr=False)
class Foreign:
    """What unpickling would have made by calling `name` with `args` and setting `state`."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None


@dataclass(frozen=True, eq=False)
class _Strided(Stored):
    """A tensor that is not contiguous on disk, such as a transposed one. It is read whole."""

    span: Stored
    strides: tuple[int, ...]

    def verify(self, start: int, length: int) -> None:
        self.span.verify(0, self.span.numel)

    def read(self, start: int, length: int) -> Tensor:
        whole = self.span.whole().as_strided(self.shape, self.strides)
        return whole.reshape(-1)[start : start + length].clone()


def read(path: Location) -> Any:
    with reading(path), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        root, file_size = archive.namelist()[0].partition("/")[0], size_of(path)

        def locate(name: str) -> Extent:
            info = archive.getinfo(f"{root}/{name}")
            file.seek(info.header_offset + 26)
            offset = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            if info.compress_type != zipfile.ZIP_STORED or offset + info.file_size > file_size:
                raise ValueError(f"record {name} is compressed or cut short")
            # torch writes 0 when told not to compute checksums.
            return Extent(path, offset, info.file_size, info.CRC or None, file_size)

        extents = {
            name: locate(f"data/{name}")
            for member in archive.namelist()
            if (name := member.removeprefix(f"{root}/data/")) != member
        }
        program = locate("data.pkl")
        if program.size > MAX_PICKLE_BYTES:
            raise ValueError(f"its index is over the limit of {MAX_PICKLE_BYTES} bytes")
        program.verify("its index")
        file.seek(program.offset)
        return _interpret(file.read(program.size), extents)


def _interpret(program: bytes, extents: dict[str, Extent]) -> Any:
    """The part of pickle's protocol 2 that torch writes."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(count: int | None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        items, stack[start:] = stack[start:], []
        return items

    for opcode, argument, _ in pickletools.genops(program):
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case name if name in _TUPLES or name == "TUPLE":
                stack.append(tuple(take(_TUPLES.get(name))))
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if opcode.name == "EMPTY_LIST" else {})
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "APPEND" | "APPENDS":
                items = take(1 if opcode.name == "APPEND" else None)
                if not isinstance(stack[-1], Foreign):
                    stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = take(2 if opcode.name == "SETITEM" else None)
                if not isinstance(stack[-1], Foreign):
                    stack[-1].update(zip(map(_key, items[::2]), items[1::2], strict=True))
            case "GLOBAL":
                stack.append(Foreign(str(argument).replace(" ", ".")))
            case "REDUCE" | "NEWOBJ":
                callee, args = take(2)
                stack.append(_call(callee.name, tuple(args)))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Foreign):
                    stack[-1].state = state
            case "BINPERSID":
                _, kind, record, *_ = stack.pop()
                stack.append(Foreign("storage", (kind.name, extents[_key(record)])))
            case "PROTO" | "STOP":
                pass
            case name:
                raise ValueError(f"unexpected pickle instruction {name}")
    return stack.pop()


def _key(value: Any, depth: int = 0) -> Any:
    """Hashing a deeply nested tuple would overflow the interpreter's own stack."""
    if type(value) is tuple:
        if depth > 2 or len(value) > 64:
            raise ValueError("a key is too large")
        for item in value:
            _key(item, depth + 1)
    return value


def _call(name: str, args: tuple[Any, ...]) -> Any:
    match name, args:
        case "collections.OrderedDict", ():
            return collections.OrderedDict()
        case "torch.Size", (shape,):
            return torch.Size(checked_shape(shape))
        case "torch._tensor._rebuild_from_type_v2", (rebuild, _, tuple(inner), _):
            return _call(rebuild.name, inner)
        case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", _:
            return args[0]
        case "torch._utils._rebuild_tensor_v2", (storage, *_) if storage.args[0] in _DTYPES:
            return _tensor(_DTYPES[storage.args[0]], storage.args[1], *args[1:4])
        case "torch._utils._rebuild_tensor_v3", (storage, *_) if args[6].name in _DTYPES:
            return _tensor(_DTYPES[args[6].name], storage.args[1], *args[1:4])
    return Foreign(name, args)


def _tensor(dtype: torch.dtype, extent: Extent, first: int, shape: Any, strides: Any) -> Stored:
    checked_shape([first])
    strides = tuple(checked_shape([stride])[0] for stride in strides)
    stored = Stored(dtype, checked_shape(shape), "a tensor", [])
    if not stored.numel:
        return stored
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (first + span) * dtype.itemsize > extent.size or stored.numel > max(span, 16 * CHUNK):
        raise ValueError("a tensor is larger than its storage")
    pieces = [Piece(0, span, extent.offset + first * dtype.itemsize, extent)]
    if torch.empty_strided(shape, strides, device="meta").is_contiguous():
        return Stored(dtype, stored.shape, stored.name, pieces)
    flat = Stored(dtype, (span,), stored.name, pieces)
    return _Strided(dtype, stored.shape, stored.name, [], flat, strides)


class _NeedsCode(Exception):
    pass


def plain(state: dict[str, Any], folder: Location) -> dict[str, Any]:
    """Reads the tensors and rebuilds the harmless objects. Entries with others are left out."""
    count = itertools.count()

    def visit(value: Any, depth: int) -> Any:
        if depth > values.MAX_DEPTH or next(count) > _MAX_VALUES:
            raise _NeedsCode("value that is too deep or too large")
        if isinstance(value, Stored):
            return value.whole()
        if isinstance(value, dict):
            pairs = [(visit(k, depth + 1), visit(v, depth + 1)) for k, v in value.items()]
            return type(value)(pairs)
        if isinstance(value, list | tuple):
            return type(value)([visit(item, depth + 1) for item in value])
        if not isinstance(value, Foreign):
            return value
        if value.name == "numpy.ndarray":  # the class, as an argument in rebuilding an array
            return None
        return _rebuild(value.name, *visit([value.args, value.state], depth))

    kept = {}
    for key, value in state.items():
        try:
            kept[key] = visit(value, 0)
        except _NeedsCode as error:
            warn(f"{key!r} in {folder} is left out: it holds a {error}, which is not unpickled.")
    return kept


def _rebuild(name: str, args: tuple[Any, ...], state: Any) -> Any:
    match name.replace("._core.", ".core."), args, state:
        case "collections.Counter", (dict(counts),), None:
            return collections.Counter(counts)
        case "__builtin__.set", (list(items),), None:
            return set(items)
        case "argparse.Namespace", (), dict():
            return argparse.Namespace(**state)
        case "_codecs.encode", (str(text), "latin1"), None:
            return text.encode("latin1")
        case "numpy.dtype", (str(code), *_), (_, str(order), *_) if code[0] in "biufc":
            return order + code
        case "numpy.core.multiarray.scalar", (str(dtype), bytes(data)), None:
            return values.array(dtype, (), data)[()]
        case "numpy.core.multiarray._reconstruct", _, (_, shape, str(dtype), False, bytes(data)):
            return values.array(dtype, shape, data)
    raise _NeedsCode(name)
