"""Our format's manifest: what it says, and the checks between its text and a `Checkpoint`."""

import functools
import re
import zlib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from zeropp.checkpoint import values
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
VERSION = 1
MAX_BYTES = 256 << 20
DATA_FILE = r"rank\d+-[0-9a-f]{16}\.safetensors"
# Every version starts with this line; the checksum covers all that follows it.
_HEAD = b'{"format": "zeropp", "version": %d, "crc32": %d,\n'
_HEAD_PATTERN = re.compile(re.escape(_HEAD).replace(b"%d", rb"(\d{1,10})"))

Count = Annotated[int, Field(ge=0, lt=1 << 62)]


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


class Manifest(_Model):
    world_size: Count
    stage: Count
    frozen_excluded: bool
    local_signature: str
    kinds: dict[str, Kind]
    aliases: dict[str, str]
    files: list[File]
    tensors: dict[str, Entry]

    def text(self) -> bytes:
        body = self.model_dump_json().encode()[1:] + b"\n"
        if len(body) > MAX_BYTES - 100:
            raise CheckpointError(f"The manifest would be over its limit of {MAX_BYTES} bytes.")
        return _HEAD % (VERSION, zlib.crc32(body)) + body


def read(folder: Path) -> Checkpoint:
    with reading(folder / NAME):
        return interpret(_parse(folder / NAME), folder)


def interpret(manifest: Manifest, folder: Path) -> Checkpoint:
    headers = [
        Extent(folder / file.name, 0, file.header_size, file.header_crc32, file.size)
        for file in manifest.files
    ]
    _check_sizes(manifest)
    tensors = {key: _stored(key, entry, headers) for key, entry in manifest.tensors.items()}
    records = {
        key[len("records/") : -len("/json")]: functools.partial(_record, folder, tensors, key)
        for key in tensors
        if key.startswith("records/") and key.endswith("/json")
    }
    if not records.keys() >= {"run", "optimizer_scalars", "extra_state", "client/0"}:
        raise ValueError("a record is missing")
    return Checkpoint(
        folder=folder,
        origin=f"zeropp, format {VERSION}",
        identity=manifest.files[0].name,
        world_size=manifest.world_size,
        stage=manifest.stage,
        kinds=manifest.kinds,
        aliases=manifest.aliases,
        frozen_excluded=manifest.frozen_excluded,
        tensors=tensors,
        records=dict(records),
        local_signature=manifest.local_signature,
        files=[header.path for header in headers],
    )


def _parse(path: Path) -> Manifest:
    if path.stat().st_size > MAX_BYTES:
        raise CheckpointError(f"{path} is over the limit of {MAX_BYTES} bytes for a manifest.")
    text = path.read_bytes()
    head = _HEAD_PATTERN.match(text)
    if not head:
        raise CheckpointError(f"{path} is altered, or is not a zeropp manifest.")
    if (version := int(head[1])) != VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads version {VERSION}. "
            "Upgrade zeropp."
        )
    if zlib.crc32(text[head.end() :]) != int(head[2]):
        raise CheckpointError(f"{path} is truncated or altered: it fails its checksum.")
    return Manifest.model_validate_json(text)


def _check_sizes(manifest: Manifest) -> None:
    """Pieces fill their files, so nothing read from them can be larger than they are."""
    used = [file.header_size for file in manifest.files]
    for key, entry in manifest.tensors.items():
        for _, length, file, offset, _ in entry.pieces:
            size = length * DTYPES[entry.dtype].itemsize
            used[file] += size
            if offset + size > manifest.files[file].size:
                raise ValueError(f"{key} lies outside its file")
    if used != [file.size for file in manifest.files]:
        raise ValueError("the pieces do not add up to the files")


def _stored(key: str, entry: Entry, headers: list[Extent]) -> Stored:
    stored = Stored(DTYPES[entry.dtype], checked_shape(entry.shape), key, [])
    covered = 0
    for start, length, file, offset, crc in sorted(entry.pieces):
        header = headers[file]
        size = length * stored.dtype.itemsize
        piece = Piece(
            start, length, offset, Extent(header.path, offset, size, crc, header.file_size, header)
        )
        if stored.pieces and stored.pieces[-1][:2] == piece[:2]:
            # With node-local storage each node has its own copy of what is not sharded.
            if not stored.pieces[-1].extent.path.exists():
                stored.pieces[-1] = piece
        elif start == covered:
            stored.pieces.append(piece)
            covered += length
        else:
            raise ValueError(f"the pieces of {key} overlap or leave a gap")
    if covered != stored.numel:
        raise ValueError(f"the pieces of {key} do not match its shape")
    return stored


def _record(folder: Path, tensors: dict[str, Stored], key: str) -> dict[str, Any]:
    with reading(folder / NAME):
        text, prefix = bytes(raw(tensors[key].whole())), key.removesuffix("json")
        attached = functools.cache(lambda index: tensors[f"{prefix}{index:d}"].whole())
        return dict(values.decode(text, attached))
