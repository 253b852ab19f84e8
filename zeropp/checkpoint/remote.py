"""A file or folder at an fsspec URL, with the methods of `pathlib.Path` that checkpoints use.

fsspec's libraries raise errors of their own kinds, which may quote the URL. Each becomes an
`OSError` here, with no credentials and no cause. Retrying is left to those libraries.
"""

import contextlib
import errno
import functools
import io
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, cast

from zeropp import urls
from zeropp.checkpoint.spool import Spool
from zeropp.errors import CheckpointError


@dataclass(eq=False, repr=False)
class _Root:
    """The URL that the user gave."""

    url: str
    system: Any  # fsspec's file system
    path: str  # within it
    query: str  # which HTTP wants after each file's name
    spool: Spool = field(default_factory=Spool)


def connect(url: str) -> "Remote | Path":
    import fsspec
    from fsspec.implementations.cached import CachingFileSystem
    from fsspec.implementations.local import LocalFileSystem

    shown = urls.shown(url)
    if "://" not in url:
        raise CheckpointError(
            f"{shown} looks like a URL that has lost a slash, as it does in pathlib.Path. Pass the "
            "URL as a string. For a local folder of that name, give its absolute path."
        )
    if url.endswith("://"):  # on S3 the tag would then name the bucket
        raise CheckpointError(f"{shown} names no folder. Write it like s3://bucket/run.")
    for protocol in (link.partition("://")[0] for link in shown.split("::") if "://" in link):
        if protocol not in {*fsspec.available_protocols(), *fsspec.registry}:
            raise CheckpointError(
                f"{shown} is a URL, and fsspec knows no protocol {protocol!r}. Correct it (as in "
                "s3://, gs://, az:// or file://), or install the package that provides it."
            )
    try:
        system, path = fsspec.core.url_to_fs(url)
    except Exception as error:  # fsspec's ImportError names the package to install
        raise CheckpointError(f"{shown} cannot be opened: {urls.describe(error, url)}.") from None
    while isinstance(system, CachingFileSystem):  # it would keep giving an earlier `latest`
        system = system.fs
    if isinstance(system, LocalFileSystem):
        return Path(path)
    query = ""
    if "://" in path:  # the file system takes whole URLs
        path, mark, query = path.partition("?")
        query = mark + query
    elif re.search(r"^/*[^/:@]*:.*@|\?.*=", path):
        raise CheckpointError(
            f"{shown} has a password or a query, which this protocol would take for a part of the "
            "folder's name. Give credentials as its library expects them, such as in "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in fsspec's configuration."
        )
    elif path:  # stores differ on "a//b", and some write to "a/b" but then list nothing
        path = posixpath.normpath(path)
    return Remote(_Root(url, system, path.rstrip("/"), query), PurePosixPath())


@dataclass(frozen=True, repr=False)
class Remote:
    _root: _Root
    _inside: PurePosixPath

    def __truediv__(self, name: str | PurePosixPath) -> "Remote":
        return Remote(self._root, self._inside / name)

    def __repr__(self) -> str:
        """The URL, without its credentials."""
        links = urls.shown(self._root.url).split("::")
        first = next(index for index, link in enumerate(links) if "://" in link)
        start, mark, query = links[first].partition("?")
        if self._inside.parts:
            start = f"{start.removesuffix('/')}/{self._inside}"
        links[first] = start + mark + query
        return "::".join(links)

    @property
    def name(self) -> str:
        return self._inside.name or urls.shown(self._root.path).rpartition("/")[2]

    @property
    def spool(self) -> Spool:
        return self._root.spool

    @property
    def _path(self) -> str:
        return "/".join([self._root.path, *self._inside.parts]) + self._root.query

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Any]:
        try:
            yield self._root.system
        except Exception as error:
            code = errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EIO
            raise OSError(code, urls.describe(error, self._root.url), str(self)) from None

    def _info(self) -> dict[str, Any]:
        # fsspec's own `exists` and `isfile` answer False for a store that cannot be reached.
        with self._asking() as system:
            system.invalidate_cache(self._path)  # other ranks write too
            return dict(system.info(self._path))

    def is_file(self) -> bool:
        try:
            return bool(self._info()["type"] == "file")
        except FileNotFoundError:
            return False

    def size(self) -> int:
        return int(self._info()["size"])

    def entries(self) -> dict[str, bool]:
        """Each name in this folder, and whether it is a folder's."""
        with self._asking() as system:
            system.invalidate_cache(self._path)
            listed = system.ls(self._path, detail=True)
        kinds = {entry["name"].rstrip("/"): entry["type"] for entry in listed}
        kinds.pop(self._path, None)  # some stores list a marker for the folder itself
        return {path.rpartition("/")[2]: kind == "directory" for path, kind in kinds.items()}

    def read_bytes(self) -> bytes:
        with self._asking() as system:
            system.invalidate_cache(self._path)
            return bytes(system.cat_file(self._path))

    def read_range(self, offset: int, size: int) -> bytes:
        """One request, for exactly these bytes."""
        with self._asking() as system:
            return system.cat_file(self._path, start=offset, end=offset + size) if size else b""

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return cast(BinaryIO, _Reader(self))

    def unlink(self, missing_ok: Literal[True]) -> None:
        with contextlib.suppress(FileNotFoundError), self._asking() as system:
            system.rm_file(self._path)

    def rmdir(self) -> None:
        # The root may be a bucket, and some file systems' `rmdir` removes the contents too.
        if self._inside.parts and not self.entries():
            with self._asking() as system:
                system.rmdir(self._path)

    @contextlib.contextmanager
    def uploading(self, *, held_back: bool = False) -> Iterator[BinaryIO]:
        """If `held_back`, the file appears only when the block ends, even if closed before."""
        with self._asking() as system:
            try:
                file = system.open(self._path, "wb", autocommit=not held_back)
            except FileNotFoundError:  # not made beforehand, as on S3 that would create a bucket
                system.makedirs(self._path.rpartition("/")[0], exist_ok=True)
                file = system.open(self._path, "wb", autocommit=not held_back)
        try:
            yield cast(BinaryIO, _Writer(self, file))
            with self._asking():
                file.close()
                if held_back and hasattr(file, "commit"):  # Arrow's files appear at once
                    file.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                file.close()  # or else the garbage collector would, after the discarding
            with contextlib.suppress(Exception):
                file.discard()  # a store charges for the parts of an unfinished upload
            raise


class _Reader(io.RawIOBase):
    """Reads nothing ahead, unlike fsspec's files: the next bytes may be another rank's."""

    def __init__(self, path: Remote) -> None:
        self._path, self._position = path, 0

    @functools.cached_property
    def _size(self) -> int:
        return self._path.size()

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += self._position if whence == os.SEEK_CUR else self._size
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        data = self._path.read_range(self._position, left if size < 0 else min(size, left))
        self._position += len(data)
        return data


@dataclass(repr=False)
class _Writer:
    _path: Remote
    _file: Any

    def write(self, data: Any) -> int:
        with self._path._asking():
            self._file.write(data)
        return len(data)

    def close(self) -> None:
        with self._path._asking():
            self._file.close()
