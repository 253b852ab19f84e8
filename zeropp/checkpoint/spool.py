"""Keeps downloaded bytes on the local disk between their check and their use.

A load verifies all that it needs before it changes anything, and only then reads it. A local file's
second reading comes from the page cache. A store's would cross the network again.
"""

import contextlib
import functools
import os
import shutil
import tempfile
import weakref

MAX_BYTES = 4 << 30
_SHARE_OF_FREE_SPACE = 32  # eight ranks of a node take a quarter between them


class Spool:
    """A ring in a nameless temporary file. What it has dropped is simply downloaded again."""

    def __init__(self) -> None:
        self._end = 0  # places count all bytes ever reserved, and wrap only in the file
        self._capacity = 0

    @functools.cached_property
    def _descriptor(self) -> int | None:
        try:
            free = shutil.disk_usage(tempfile.gettempdir()).free
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        except OSError:
            return None
        weakref.finalize(self, os.close, descriptor)
        self._capacity = min(MAX_BYTES, free // _SHARE_OF_FREE_SPACE)
        return descriptor

    def reserve(self, size: int) -> int | None:
        """The place of `size` bytes that do not wrap, unless they are too many."""
        if self._descriptor is None or not 0 < size <= self._capacity:
            return None
        if self._end % self._capacity + size > self._capacity:
            self._end += -self._end % self._capacity
        self._end += size
        return self._end - size

    def write(self, place: int, data: bytes) -> bool:
        assert self._descriptor is not None
        with contextlib.suppress(OSError):  # the disk has filled up since
            return os.pwrite(self._descriptor, data, place % self._capacity) == len(data)
        return False

    def read_into(self, place: int, target: memoryview) -> bool:
        """False if later bytes have taken that place."""
        assert self._descriptor is not None
        if place < self._end - self._capacity:
            return False
        return os.preadv(self._descriptor, [target], place % self._capacity) == len(target)
