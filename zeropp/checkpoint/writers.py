"""Streaming writers of safetensors and `torch.save` files. Both libraries want all in memory.

They never seek, since a bucket takes a file only from start to end.
"""

import collections
import io
import json
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, BinaryIO, TypeVar

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.checkpoint.stored import DTYPE_NAMES, Spec, raw

S = TypeVar("S", bound=Spec)
Contents = Iterable[tuple[Spec, Callable[[], Iterable[Tensor]]]]  # each tensor once, in chunks


class WriteBehind(io.RawIOBase):
    """Writes on a thread while the caller prepares what comes next. Data must not change."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._thread = ThreadPoolExecutor(1, "zeropp-write")
        self._pending: collections.deque[Future[int]] = collections.deque()

    def write(self, data: Any) -> int:
        self._pending.append(self._thread.submit(self._file.write, data))
        if len(self._pending) > 8:
            self._pending.popleft().result()
        return len(data)

    def close(self) -> None:
        self._thread.shutdown()
        super().close()
        while self._pending:
            self._pending.popleft().result()


def in_file_order(specs: Iterable[S]) -> list[S]:
    """Each once. Widest first, which aligns them without the gaps that safetensors forbids."""
    return sorted(dict.fromkeys(specs), key=lambda spec: -spec.dtype.itemsize)


def safetensors_header(specs: Mapping[str, Spec]) -> tuple[bytes, dict[str, int]]:
    """The start of the file, and where in the file each tensor goes."""
    entries: dict[str, Any] = {}
    size = 0
    # Widest first, as `in_file_order`.
    for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
        place = [size, size := size + spec.nbytes]
        entries[name] = {
            "dtype": DTYPE_NAMES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": place,
        }
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text
    return header, {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}


def write_safetensors(
    file: BinaryIO | WriteBehind, specs: Mapping[str, Spec], contents: Contents
) -> None:
    """`contents` is `in_file_order`. The format has no ties, so each name gets a copy."""
    names = collections.defaultdict(list)
    for name, spec in specs.items():
        names[spec].append(name)
    order = in_file_order(specs.values())
    file.write(safetensors_header({name: spec for spec in order for name in names[spec]})[0])
    for expected, (spec, chunks) in zip(order, contents, strict=True):
        assert spec is expected
        for _ in names[spec]:
            for chunk in chunks():
                file.write(raw(chunk))


class _Pickler(pickle.Pickler):
    """Pickles a `Spec` or a tensor as torch would a tensor, and notes the record it needs."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, protocol=2)
        self.records: dict[Spec, str] = {}
        self.resident: list[tuple[Spec, Callable[[], list[Tensor]]]] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.resident.append((Spec(value.dtype, tuple(value.shape)), [value].copy))
            value = self.resident[-1][0]
        if not isinstance(value, Spec):
            return NotImplemented
        key = self.records[value] = str(len(self.records))
        storage = ("storage", torch.UntypedStorage, key, "cpu", value.nbytes)
        strides = torch.empty(value.shape, device="meta").stride()
        hooks: Any = collections.OrderedDict()
        args = (_Reference(storage), 0, value.shape, strides, False, hooks, value.dtype)
        return torch_private.rebuild_tensor, args

    def persistent_id(self, value: Any) -> Any:
        return tuple(value) if isinstance(value, _Reference) else None


class _Reference(tuple[Any, ...]):
    pass


def write_torch(file: BinaryIO | WriteBehind, state: Mapping[str, Any], contents: Contents) -> None:
    """Names that share a `Spec` load as one tensor."""
    pickler = _Pickler(program := io.BytesIO())
    pickler.dump(dict(state))
    # Given no way to seek, `zipfile` puts each record's size after it, as torch does.
    forwards: Any = SimpleNamespace(write=file.write, flush=lambda: None)
    with zipfile.ZipFile(forwards, "w") as archive:
        archive.writestr("archive/data.pkl", program.getvalue())
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/version", "3\n")
        for source in (contents, pickler.resident):
            for spec, chunks in source:
                info = zipfile.ZipInfo(f"archive/data/{pickler.records[spec]}")
                # Padding aligns the data for memory mapping; the fixed headers take 54 bytes.
                padding = -(archive.start_dir + len(info.filename) + 54) % 64
                info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
                with archive.open(info, "w", force_zip64=True) as record:
                    for chunk in chunks():
                        record.write(raw(chunk))
