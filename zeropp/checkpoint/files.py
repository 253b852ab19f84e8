"""What checkpoints do with files, alike in a folder, on a mounted bucket and at a URL.

A mounted bucket allows least, so every file is written once, from start to end, and a rename is
only ever a shortcut. A writer that is killed may leave a file cut short.
"""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from zeropp import urls
from zeropp.checkpoint import remote
from zeropp.checkpoint.remote import Remote
from zeropp.errors import CheckpointError

Location = Path | Remote
ABSENT = FileNotFoundError, NotADirectoryError


def locate(place: str | os.PathLike[str] | Remote) -> Location:
    if isinstance(place, Remote):
        return place
    return remote.connect(os.fspath(place)) if urls.is_url(place) else Path(place)


def size_of(path: Location) -> int:
    return path.stat().st_size if isinstance(path, Path) else path.size()


def entries(folder: Location) -> dict[str, bool]:
    """Each name in a folder, and whether it is a folder's, and no link's. None if it is missing."""
    with contextlib.suppress(*ABSENT):
        if isinstance(folder, Remote):
            return folder.entries()
        with os.scandir(folder) as found:
            return {entry.name: entry.is_dir(follow_symlinks=False) for entry in found}
    return {}


@contextlib.contextmanager
def writing(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = " If this is a mounted bucket, mount it so that files can be deleted."
        raise CheckpointError(
            f"{path} cannot be written: {error.strerror or error}."
            + hint * (error.errno == errno.EPERM)
        ) from error


@contextlib.contextmanager
def creating(path: Location, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of any other of its name, but not in one step."""
    if isinstance(path, Remote):
        with path.uploading() as file:
            yield file
        return
    _make_folder(path.parent)
    # Truncating would also change a backup made of hard links. A mounted bucket may allow either.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        path.unlink()
    with path.open("wb") as file:
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())
    if durable:
        _sync(path.parent)


def put(path: Location, data: bytes) -> None:
    with writing(path), creating(path) as file:
        file.write(data)


def move(source: Location, target: Location, *, durable: bool = True) -> None:
    """In one step where files can be renamed. Elsewhere `source` stays until `target` is whole."""
    if isinstance(source, Path) and isinstance(target, Path):
        try:
            os.replace(source, target)
        except OSError as error:
            # Mounts refuse a rename with many codes. These few mean that a copy would fail too.
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOENT):
                raise
        else:
            if durable:
                _sync(target.parent)
            return
    with source.open("rb") as original, creating(target, durable=durable) as copy:
        shutil.copyfileobj(original, copy, 1 << 20)
    with contextlib.suppress(OSError):
        source.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Location, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that appears under `path` only once the block has ended without an error."""
    with writing(path):
        if isinstance(path, Remote):
            with path.uploading(held_back=True) as file:
                yield file
            return
        partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
        try:
            with creating(partial, durable=durable) as file:
                yield file
            move(partial, path, durable=durable)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some network and FUSE file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
