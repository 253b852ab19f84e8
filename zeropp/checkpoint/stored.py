"""A checkpoint as every reader gives it: named tensors, each a list of byte ranges in files."""

import bisect
import contextlib
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from zeropp.checkpoint.files import Location, size_of
from zeropp.checkpoint.remote import Remote
from zeropp.errors import CheckpointError

CHUNK = 1 << 22  # elements handled at a time, which bounds the memory of reading and writing
DTYPES = {  # under the names that safetensors gives them
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Kind = Literal["trained", "frozen", "buffer"]


@contextlib.contextmanager
def reading(path: Location) -> Iterator[None]:
    """Whatever goes wrong in reading a file that we cannot trust is that file's fault."""
    try:
        yield
    except CheckpointError:
        raise
    except FileNotFoundError as error:
        raise CheckpointError(
            f"{error.filename} is missing. If the checkpoint was saved to node-local storage, "
            "copy every node's files into one folder, the first node's last."
        ) from None
    except OSError as error:
        place = error.filename or path
        raise CheckpointError(f"{place} cannot be read: {error.strerror or error}.") from error
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise CheckpointError(f"{path} is damaged or of an unknown layout ({cause})") from error


def raw(values: Tensor) -> memoryview:
    """The bytes of a tensor; its very memory if it is contiguous and on the CPU."""
    values = values.detach().resolve_conj().cpu().contiguous()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data


def checked_shape(shape: Any) -> tuple[int, ...]:
    sound = len(shape) <= 64 and all(type(size) is int and size >= 0 for size in shape)
    if not sound or math.prod(size or 1 for size in shape) >= 1 << 56:
        raise ValueError("impossible shape")
    return tuple(shape)


@dataclass(eq=False, slots=True)
class Extent:
    """Bytes of a file under one checksum."""

    path: Location
    offset: int
    size: int
    crc: int | None
    file_size: int
    header: "Extent | None" = None  # verified along with this one
    verified: bool = False
    spooled_at: int | None = None  # of a remote file: where the verified bytes were kept

    def verify(self, what: str) -> None:
        if self.verified:
            return
        if self.header:
            self.header.verify("its header")
        with reading(self.path):
            if not self.header and (size := size_of(self.path)) != self.file_size:
                state = "truncated" if size < self.file_size else "altered"
                raise CheckpointError(f"{self.path} is {state}: {size} bytes of {self.file_size}.")
            if self.crc is not None and self._checksum() != self.crc:
                raise CheckpointError(f"{self.path} is altered: {what} fails its checksum.")
        self.verified = True

    def read_into(self, offset: int, target: memoryview) -> int:
        """From `offset` in the file. Returns how many bytes there were."""
        if not isinstance(self.path, Remote):
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.readinto(target)
        kept = self.spooled_at
        if kept is not None and self.path.spool.read_into(kept + offset - self.offset, target):
            return len(target)
        data = self.path.read_range(offset, len(target))
        target[: len(data)] = data
        return len(data)

    def _download(self, path: Remote) -> int:
        """Returns the checksum."""
        crc, block, place = 0, 4 * CHUNK, path.spool.reserve(self.size)  # one request a piece
        for done in range(0, self.size, block):
            data = path.read_range(self.offset + done, min(block, self.size - done))
            crc = zlib.crc32(data, crc)
            if place is not None and not path.spool.write(place + done, data):
                place = None
        self.spooled_at = place
        return crc

    def _checksum(self) -> int:
        if isinstance(self.path, Remote):
            return self._download(self.path)
        crc, block = 0, 1 << 18  # stays in cache
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for done in range(0, self.size, block):
                crc = zlib.crc32(file.read(min(block, self.size - done)), crc)
        return crc


class Piece(NamedTuple):
    start: int  # elements, within the flattened tensor
    length: int
    offset: int  # bytes, within the extent's file
    extent: Extent


@dataclass(frozen=True, eq=False)
class Spec:
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Stored(Spec):
    """A tensor on disk. No byte of it is returned before its checksum has been verified."""

    name: str
    pieces: Sequence[Piece]  # in order, covering every element once

    def cut(self, start: int, length: int) -> Iterator[Piece]:
        """The pieces of a range of elements, trimmed to it and counted from its start."""
        stop = start + length
        first = max(bisect.bisect_right(self.pieces, start, key=lambda piece: piece.start) - 1, 0)
        last = bisect.bisect_left(self.pieces, stop, key=lambda piece: piece.start)
        for piece in self.pieces[first:last]:
            low, high = max(start, piece.start), min(stop, piece.start + piece.length)
            if low < high:
                offset = piece.offset + (low - piece.start) * self.dtype.itemsize
                yield Piece(low - start, high - low, offset, piece.extent)

    def verify(self, start: int, length: int) -> None:
        for piece in self.cut(start, length):
            piece.extent.verify(self.name)

    def read(self, start: int, length: int) -> Tensor:
        self.verify(start, length)
        out = torch.empty(length, dtype=self.dtype, device="cpu")
        for piece in self.cut(start, length):
            target = raw(out[piece.start : piece.start + piece.length])
            with reading(piece.extent.path):
                if piece.extent.read_into(piece.offset, target) != len(target):
                    raise CheckpointError(f"{piece.extent.path} is truncated inside {self.name}.")
        return out

    def chunks(self) -> Iterator[Tensor]:
        step = CHUNK // 4  # several are in flight at a time
        for start in range(0, self.numel, step):
            yield self.read(start, min(step, self.numel - start))

    def whole(self) -> Tensor:
        return self.read(0, self.numel).view(self.shape)


def within(tensors: dict[str, Stored], prefix: str) -> dict[str, Stored]:
    found = tensors.items()
    return {key.removeprefix(prefix): value for key, value in found if key.startswith(prefix)}


@dataclass
class Checkpoint:
    """`tensors` has "weights/NAME", "optimizer/KEY/NAME" and what docs/checkpoints.md lists."""

    folder: Location
    origin: str  # who wrote it
    identity: str  # equal on two nodes only if they see the same save
    world_size: int
    stage: int
    kinds: dict[str, Kind]  # every name under "weights/", in the model's order
    aliases: dict[str, str]  # tied name -> the name it is stored under
    frozen_excluded: bool
    tensors: dict[str, Stored]
    records: dict[str, Callable[[], dict[str, Any]]]  # small state, read on demand
    files: list[Location]
    local_signature: str | None = None  # which ranks and settings can use "local/"
    # By rank, the tensors under "local/" that only its own file lists, read on demand.
    indexes: dict[int, Callable[[], dict[str, Stored]]] = field(default_factory=dict)

    def weight(self, name: str) -> Stored:
        return self.tensors[f"weights/{self.aliases.get(name, name)}"]

    def section(self, prefix: str) -> dict[str, Stored]:
        return within(self.tensors, prefix)

    def local(self, rank: int) -> dict[str, Stored]:
        """What only `rank` can use, without the prefix "local/RANK/"."""
        indexed = self.indexes.get(rank, dict)()
        return within(self.tensors | indexed, f"local/{rank}/")

    def moments(self) -> dict[str, dict[str, Stored]]:
        """Element-wise optimizer state, by parameter name and then by torch's key."""
        found: dict[str, dict[str, Stored]] = {}
        for path, stored in self.section("optimizer/").items():
            key, _, name = path.partition("/")
            found.setdefault(name, {})[key] = stored
        return found

    def __post_init__(self) -> None:
        for name in [*self.kinds, *self.aliases]:
            if f"weights/{self.aliases.get(name, name)}" not in self.tensors:
                raise ValueError(f"{name} has no data")
        if self.kinds.keys() & self.aliases or not self.kinds.keys() >= {*self.aliases.values()}:
            raise ValueError("an alias does not lead to a weight")
        for name, states in self.moments().items():
            if any(stored.numel != self.weight(name).numel for stored in states.values()):
                raise ValueError(f"the optimizer state of {name} has another size")
