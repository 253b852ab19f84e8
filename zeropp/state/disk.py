"""A rank's file on NVMe: room in it, and reads and writes that run beside everything else.

Note [The file has no name]
The file is unlinked as soon as it is open. So the system frees it however the job ends, and jobs
that share a folder never collide. Space is reserved when a buffer is made, so no other job can take
it.
"""

import contextlib
import mmap
import os
import tempfile
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeropp import log
from zeropp.comm import heap
from zeropp.comm.pool import Pool
from zeropp.comm.pulls import mark_device
from zeropp.comm.world import World, current_world
from zeropp.errors import ConfigError
from zeropp.op_builder import AsyncIOBuilder
from zeropp.ops.native import export
from zeropp.plan.policy import DiskSettings

PAGE = 4096  # direct I/O wants addresses, offsets and sizes in multiples of this
_PENDING_BYTES_PER_BUFFER = 8 << 20  # times `buffer_count`, this caps the writes in flight
_LOST = "The state in that file is lost. Repair the disk, and resume from a checkpoint"


def whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


class Extent:
    """A range of `size` bytes in the file. It starts as zeros, and is freed with this object."""

    def __init__(self, disk: "Disk", offset: int, size: int) -> None:
        self.disk, self.offset, self.size = disk, offset, size


class _Write(NamedTuple):
    extent: Extent
    span: range  # of the file
    request: Future[Any]  # gives the I/O op's request, or None if the write was called off
    is_due: Callable[[], bool] | None  # of a late write: whether the device has made its values


class Disk:
    """One rank's file, which any thread may use.

    A read or a write first waits for the earlier writes that it overlaps.
    """

    def __init__(self, settings: DiskSettings, world: World) -> None:
        self.settings, self._world = settings, world
        native = AsyncIOBuilder().load()
        self.path, self._fd, direct = _create(settings.folder, world.local_rank)
        weakref.finalize(self, os.close, self._fd)
        self._queue = native.Queue(direct, settings.queue_depth, whole_pages(settings.block_size))
        self._pool = world.pool if world.device.type == "cpu" else Pool(torch.device("cpu"))
        self._end = 0
        self._holes: dict[int, list[int]] = defaultdict(list)  # offsets of freed extents, by size
        self._writes: deque[_Write] = deque()
        self._lock = threading.RLock()
        # This thread waits for copies from the GPU and then writes, so the caller need not wait.
        self._late_writer = ThreadPoolExecutor(1, "zeropp-disk")
        self.bytes_moved = 0

    def allocate(self, size: int) -> Extent:
        room = max(whole_pages(size), PAGE)
        with self._lock:
            offset = self._holes[room].pop() if self._holes[room] else self._end
            self._end = max(self._end, offset + room)
        with self._naming_the_file("grow", "Make room in that folder"):
            os.posix_fallocate(self._fd, offset, room)
        extent = Extent(self, offset, size)
        weakref.finalize(extent, _free, self._queue, self._holes[room], offset, room).atexit = False
        return extent

    @property
    def bytes_reserved(self) -> int:
        return os.fstat(self._fd).st_blocks * 512

    def staging(self, size: int, page_locked: bool) -> Tensor:
        """Return a page-aligned host buffer, whose memory is reused once nothing refers to it."""
        heap.limit_growth()  # every pass over offloaded state comes through here, layer by layer
        with torch.inference_mode(False):
            if page_locked:
                block = torch.empty(size + PAGE, dtype=torch.uint8, device="cpu", pin_memory=True)
            else:
                block = self._pool.take(size + PAGE, torch.uint8)
            return block[-block.data_ptr() % PAGE :][:size]

    def read(self, offset: int, pages: Tensor, as_it_is: bool = False) -> Callable[[], None]:
        """Start reading into `pages`, and return a function that waits for the read.

        With `as_it_is` the read overtakes writes whose values the device has yet to make.
        """
        self._wait_for_writes(range(offset, offset + len(pages)), as_it_is)
        request = self._submit(offset, pages, writes=False)

        def wait() -> None:
            with self._naming_the_file("read"):
                request.wait()

        return wait

    def write(
        self, extent: Extent, offset: int, pages: Tensor, when: Callable[[], bool] | None = None
    ) -> Future[Any]:
        """Start writing `pages`, and return a future of the I/O op's request.

        If `when` is given, another thread calls it, so it may block. If it returns false, nothing
        is written and the future's result is None.
        """
        span = range(offset, offset + len(pages))
        self._wait_for_writes(span)
        if when is None:
            request: Future[Any] = Future()
            request.set_result(self._submit(offset, pages, writes=True))
        else:
            request = self._late_writer.submit(
                lambda: self._submit(offset, pages) if when() else None
            )
        is_due = None if when is None else mark_device(self._world.device)
        with self._lock:
            self._writes.append(_Write(extent, span, request, is_due))
            excess = sum(len(write.span) for write in self._writes)
            excess -= self.settings.buffer_count * _PENDING_BYTES_PER_BUFFER
            earlier = list(self._writes)[:-1]
        for write in earlier:
            if excess > 0:
                self._finish(write)
                excess -= len(write.span)
        return request

    def flush(self) -> None:
        self._wait_for_writes(range(self._end))

    def _submit(self, offset: int, pages: Tensor, writes: bool = True) -> Any:
        self.bytes_moved += len(pages)
        return self._queue.submit(export(pages), offset, writes)

    def _wait_for_writes(self, span: range, only_due: bool = False) -> None:
        """Wait for the writes that overlap `span`, and forget any others that are done."""
        with self._lock:
            writes = list(self._writes)
        is_held_up = False  # late writes are made in order
        for write in writes:
            if only_due and write.is_due and (is_held_up := is_held_up or not write.is_due()):
                continue
            overlaps = write.span.start < span.stop and span.start < write.span.stop
            if overlaps or _is_done(write.request):
                self._finish(write)

    def _finish(self, write: _Write) -> None:
        with self._naming_the_file("write"):
            if request := write.request.result():
                request.wait()
        with self._lock, contextlib.suppress(ValueError):  # another thread waited for it too
            self._writes.remove(write)

    @contextlib.contextmanager
    def _naming_the_file(self, verb: str, advice: str = _LOST) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            why = f"it could not {verb} {self.path} ({error.strerror or error})"
            raise self._world.abandon(why, advice) from error


def _free(queue: Any, holes: list[int], offset: int, room: int) -> None:
    """Give an extent's space back to the file system, and list its offset for reuse.

    As a method, this finalizer would hold the `Disk`, whose pending writes hold the extent. Neither
    would ever be freed.
    """
    if queue.punch_hole(offset, room):
        holes.append(offset)


def _is_done(request: Future[Any]) -> bool:
    return request.done() and (request.result() is None or request.result().is_done())


def _create(folder: str, rank: int) -> tuple[str, int, int]:
    """Create and unlink a file. Return its path, a descriptor, and another for direct I/O."""
    try:
        if not os.path.isdir(folder):
            os.makedirs(folder, exist_ok=True)
            log.warn(f"nvme_path {folder} did not exist, and was made. Check that it is on NVMe.")
        fd, path = tempfile.mkstemp(prefix=f"zeropp-rank{rank}-", dir=folder)
    except (OSError, ValueError) as error:
        raise ConfigError(f"nvme_path {folder!r} cannot hold a file: {error}.") from error
    try:
        return path, fd, _open_direct(path)
    except OSError as error:
        log.warn_once(
            f"The file system of {folder} refuses direct I/O ({error.strerror}), so offloaded "
            "state goes through the page cache, which is slower. ext4 and XFS allow it."
        )
        return path, fd, os.dup(fd)
    finally:
        os.unlink(path)


def _open_direct(path: str) -> int:
    fd = os.open(path, os.O_RDWR | os.O_DIRECT)
    try:
        with mmap.mmap(-1, PAGE) as zeros:  # some file systems refuse only at the first write
            os.pwrite(fd, zeros, 0)
    except OSError:
        os.close(fd)
        raise
    return fd


_disks = weakref.WeakValueDictionary[tuple[DiskSettings, World], Disk]()


def disk_for(settings: DiskSettings) -> Disk:
    """Engines and `zero.Init` share a file, which lasts as long as any buffer in it."""
    key = settings, current_world(even_if_failed=True)
    disk = _disks.get(key) or Disk(*key)
    _disks[key] = disk
    return disk
