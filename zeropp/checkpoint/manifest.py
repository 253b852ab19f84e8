"""Our format's manifest: what it says, and the checks between its text and a `Checkpoint`."""

import contextlib
import functools
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from zeropp.checkpoint import files, values
from zeropp.checkpoint.files import Location
from zeropp.checkpoint.parts import join_parts
from zeropp.checkpoint.save_ids import DATA_FILE
from zeropp.checkpoint.stored import (
    DTYPES,
    Checkpoint,
    Extent,
    Kind,
    Piece,
    Stored,
    checked_shape,
    raw,
    reading,
)
from zeropp.errors import CheckpointError

NAME = "manifest.json"
VERSION = 3  # every save writes it, and all earlier ones are read
INDEXES = "indexes/"  # a prefix of tensors
MAX_BYTES = 256 << 20
TOO_LARGE = (
    "Listing this checkpoint's tensors would take {:,} bytes, over the limit of {:,}, so nothing "
    "was written. Save fewer tensors, in client_state above all."
)
# Every version starts with this line; the checksum covers all that follows it.
_HEAD = b'{"format": "zeropp", "version": %d, "crc32": %d,\n'
_HEAD_PATTERN = re.compile(re.escape(_HEAD).replace(b"%d", rb"(\d{1,10})"))

Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Row = tuple[str, str, tuple[int, ...], int, int, int]  # key, dtype, shape, start, length, offset


class _Model(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class File(_Model):
    name: Annotated[str, Field(pattern=f"^{DATA_FILE}$")]  # so it cannot leave the folder
    size: Count
    header_size: Count
    header_crc32: Count


class Entry(_Model):
    dtype: str
    shape: list[Count]
    pieces: list[tuple[Count, Count, Count, Count, Count]]  # start, length, file, offset, crc32


class _Index(_Model):
    tensors: dict[str, Entry]


class Listing(NamedTuple):
    """What the manifest says of one data file, but for the checksums of its pieces."""

    file: File
    rows: list[Row]
    model_rank: int = 0
    description: dict[str, Any] | None = None  # from a row's first rank: the other fields


class Manifest(_Model):
    """Of one row of the grid (Note [The grid]). That of rank 0's row has the others inside it."""

    version: int = Field(VERSION, exclude=True)  # the first line has it
    world_size: Count
    stage: Count
    frozen_excluded: bool
    local_signature: str
    kinds: dict[str, Kind]
    aliases: dict[str, str]
    # For each of the `tensors` that is kept in parts: the dimension that is cut, and the count.
    splits: dict[str, tuple[Count, Count]] = {}
    files: list[File]
    tensors: dict[str, Entry]
    model_rank: Count = 0
    other_rows: list["Manifest"] = []

    def text(self) -> bytes:
        body = self.model_dump_json().encode()[1:] + b"\n"
        if len(body) > MAX_BYTES - 100:
            raise CheckpointError(TOO_LARGE.format(len(body) + 100, MAX_BYTES))
        return _HEAD % (self.version, zlib.crc32(body)) + body


def assemble(listings: list[Listing], checksums: list[list[int]] | None) -> Manifest:
    """Without `checksums`, a draft that is no shorter than the manifest will be."""
    rows: dict[int, Manifest] = {}
    for rank, listing in enumerate(listings):
        if listing.description is not None:
            own: dict[str, Any] = {"model_rank": listing.model_rank, "files": [], "tensors": {}}
            rows[listing.model_rank] = Manifest(**listing.description | own)
        row = rows[listing.model_rank]
        _add_rows(row.tensors, len(row.files), listing.rows, checksums[rank] if checksums else None)
        row.files.append(listing.file)
    first, *others = rows.values()
    first.other_rows = others
    return first


def index_text(rank: int, rows: Iterable[Row], checksums: list[int] | None) -> bytes:
    tensors: dict[str, Entry] = {}
    _add_rows(tensors, rank, rows, checksums)
    return _Index(tensors=tensors).model_dump_json().encode()


def _add_rows(
    tensors: dict[str, Entry], rank: int, rows: Iterable[Row], checksums: list[int] | None
) -> None:
    crcs = checksums or itertools.repeat(0xFFFFFFFF)
    for (key, dtype, shape, start, length, offset), crc in zip(rows, crcs):
        if key not in tensors:
            tensors[key] = Entry(dtype=dtype, shape=[*shape], pieces=[])
        tensors[key].pieces.append((start, length, rank, offset, crc))


def read(folder: Location, text: bytes) -> list[Checkpoint]:
    with reading(folder / NAME):
        return interpret(parse(folder / NAME, text), folder)


def interpret(manifest: Manifest, folder: Location) -> list[Checkpoint]:
    """One for each rank of the model axis."""
    rows = sorted([manifest, *manifest.other_rows], key=lambda row: row.model_rank)
    if [row.model_rank for row in rows] != list(range(len(rows))):
        raise ValueError("a model-parallel rank is missing")
    return [_interpret_row(row, folder, manifest) for row in rows]


def _interpret_row(manifest: Manifest, folder: Location, first: Manifest) -> Checkpoint:
    headers = [
        Extent(folder / file.name, 0, file.header_size, file.header_crc32, file.size)
        for file in manifest.files
    ]
    indexed = [int(key[len(INDEXES) :]) for key in manifest.tensors if key.startswith(INDEXES)]
    if not all(0 <= rank < len(headers) for rank in indexed):
        raise ValueError("an index belongs to no file")
    used = _bytes_used(manifest.tensors, headers)
    unlisted = [header.file_size - header.size - size for header, size in zip(headers, used)]
    # Pieces fill their files, so nothing read from them can be larger than they are.
    if min(unlisted) < 0 or not {rank for rank, size in enumerate(unlisted) if size} <= {*indexed}:
        raise ValueError("the pieces do not add up to the files")
    present = functools.cache(lambda file: headers[file].path.is_file())
    tensors = {key: _stored(key, e, headers, present) for key, e in manifest.tensors.items()}
    tensors |= join_parts(tensors, manifest.splits, len(headers))

    def read_index(rank: int) -> dict[str, Stored]:
        with reading(headers[rank].path):
            index = tensors[f"{INDEXES}{rank}"]
            if index.nbytes > MAX_BYTES:
                raise ValueError(f"its index is over the limit of {MAX_BYTES} bytes")
            entries = _Index.model_validate_json(bytes(raw(index.whole()))).tensors
            used = _bytes_used(entries, headers)
            if not used[rank] == sum(used) == unlisted[rank]:
                raise ValueError("the pieces of its index do not add up to the file")
            return {key: _stored(key, e, headers, present) for key, e in entries.items()}

    records = {
        key[len("records/") : -len("/json")]: functools.partial(_record, folder, tensors, key)
        for key in tensors
        if key.startswith("records/") and key.endswith("/json")
    }
    if not records.keys() >= {"run", "optimizer_scalars", "extra_state", "client/0"}:
        raise ValueError("a record is missing")
    return Checkpoint(
        folder=folder,
        origin=f"zeropp, format {first.version}",
        identity=first.files[0].name,
        world_size=manifest.world_size,
        stage=manifest.stage,
        kinds=manifest.kinds,
        aliases=manifest.aliases,
        frozen_excluded=manifest.frozen_excluded,
        tensors=tensors,
        records=dict(records),
        local_signature=manifest.local_signature,
        files=[header.path for header in headers],
        indexes={rank: functools.partial(read_index, rank) for rank in indexed},
    )


def read_file(path: Location) -> bytes | None:
    with reading(path), contextlib.suppress(*files.ABSENT):
        if files.size_of(path) > MAX_BYTES:
            raise CheckpointError(f"{path} is over the limit of {MAX_BYTES} bytes for a manifest.")
        return path.read_bytes()
    return None


def is_ours(path: Location) -> bool:
    """Whether a save wrote this file, even if it was killed at once. Others use the name too."""
    with path.open("rb") as file:
        start = _HEAD.partition(b"%")[0]
        return start.startswith(file.read(len(start)))


def is_whole(text: bytes) -> bool:
    head = _HEAD_PATTERN.match(text)
    return head is not None and zlib.crc32(memoryview(text)[head.end() :]) == int(head[2])


def parse(path: Location, text: bytes) -> Manifest:
    head = _HEAD_PATTERN.match(text)
    if not head:
        raise CheckpointError(f"{path} is altered, or is not a zeropp manifest.")
    if (version := int(head[1])) not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{VERSION}. Upgrade zeropp."
        )
    if not is_whole(text):
        raise CheckpointError(f"{path} is truncated or altered: it fails its checksum.")
    with reading(path):
        return Manifest.model_validate_json(text)


def _bytes_used(entries: dict[str, Entry], headers: list[Extent]) -> list[int]:
    """Of each file."""
    used = [0] * len(headers)
    for key, entry in entries.items():
        itemsize = DTYPES[entry.dtype].itemsize
        for _, length, file, offset, _ in entry.pieces:
            used[file] += length * itemsize
            if offset + length * itemsize > headers[file].file_size:
                raise ValueError(f"{key} lies outside its file")
    return used


class _Pieces(Sequence[Piece]):
    """Makes a piece when it is first asked for, since a rank reads few of all ranks' pieces."""

    def __init__(self, rows: list[Any], itemsize: int, headers: list[Extent]) -> None:
        self._rows, self._itemsize, self._headers = rows, itemsize, headers
        self._made: dict[int, Piece] = {}  # an extent remembers that it was verified

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        start, length, file, offset, crc = self._rows[index]
        if start not in self._made:
            header, size = self._headers[file], length * self._itemsize
            extent = Extent(header.path, offset, size, crc, header.file_size, header)
            self._made[start] = Piece(start, length, offset, extent)
        return self._made[start]


def _stored(
    key: str, entry: Entry, headers: list[Extent], present: Callable[[int], bool]
) -> Stored:
    rows: list[tuple[int, ...]] = []
    covered = 0
    for row in sorted(entry.pieces):
        if row[0] == covered:
            rows += [row] if row[1] else []
            covered += row[1]
        elif rows and rows[-1][:2] == row[:2]:
            # With node-local storage each node has its own copy of what is not sharded.
            if not present(rows[-1][2]):
                rows[-1] = row
        else:
            raise ValueError(f"the pieces of {key} overlap or leave a gap")
    dtype = DTYPES[entry.dtype]
    stored = Stored(dtype, checked_shape(entry.shape), key, _Pieces(rows, dtype.itemsize, headers))
    if covered != stored.numel:
        raise ValueError(f"the pieces of {key} do not match its shape")
    return stored


def _record(folder: Location, tensors: dict[str, Stored], key: str) -> dict[str, Any]:
    with reading(folder / NAME):
        text, prefix = bytes(raw(tensors[key].whole())), key.removesuffix("json")
        # A rank leaves out the tensors of its client state that equal rank 0's.
        other = "records/client/0/" if key.startswith("records/client/") else prefix

        def attached(index: int) -> Any:
            return (tensors.get(f"{prefix}{index:d}") or tensors[f"{other}{index:d}"]).whole()

        return values.decode_record(text, attached)
