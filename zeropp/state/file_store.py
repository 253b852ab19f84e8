"""A lasting buffer on NVMe. Its values are in memory only while they are in use."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from zeropp.comm import heap
from zeropp.comm.pool import Pool
from zeropp.plan import policy
from zeropp.plan.bucket import Buffer
from zeropp.state.disk import PAGE, Disk, Extent, disk_for, whole_pages
from zeropp.state.store import Access, MemoryStore, Store, reading_ahead

WINDOW = 1 << 19  # elements in one staging buffer, when a store is moved piece by piece


def zeros(buffer: Buffer) -> Store:
    """Allocate a store of zeros, in memory or on NVMe as the planned `buffer` says."""
    heap.limit_growth()  # the weights that earlier stores took over have been freed
    numel, dtype, place = buffer.numel, buffer.element.dtype, buffer.place
    if place.disk is None:
        return MemoryStore.zeros(buffer)
    extent = disk_for(place.disk).allocate(buffer.nbytes)
    return FileStore(extent, 0, numel, dtype, place.page_locked)


class FileStore(Store):
    disk: Disk

    def __init__(
        self, extent: Extent, start: int, numel: int, dtype: torch.dtype, page_locked: bool
    ) -> None:
        """The store's values begin `start` bytes into the `extent`."""
        super().__init__((numel,), dtype, torch.device("cpu"), offloaded=True)
        self.disk = extent.disk
        self._extent, self._page_locked = extent, page_locked
        self._start, self._stop = start, start + self.nbytes
        self._first_page = start // PAGE * PAGE
        self._ahead: tuple[Tensor, Callable[[], None]] | None = None

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def empty_like(self) -> Store:
        extent = self.disk.allocate(self.nbytes)
        return FileStore(extent, 0, self.numel, self.dtype, self._page_locked)

    def window(self, start: int, stop: int) -> "FileStore":
        self._wait_for_step()
        first = self._start + start * self.dtype.itemsize
        return FileStore(self._extent, first, stop - start, self.dtype, self._page_locked)

    def prefetch(self) -> None:
        pages = self._pages()
        self._ahead = pages, self.disk.read(self._extent.offset + self._first_page, pages)

    def read(self) -> Tensor:
        return self._values_in(self._stage(Access.READ))

    def peek(self, start: int, stop: int) -> Tensor:
        window = self.window(start, stop)
        pages = self.disk.staging(whole_pages(window._stop) - window._first_page, page_locked=False)
        self.disk.read(self._extent.offset + window._first_page, pages, as_it_is=True)()
        return window._values_in(pages)

    def write(self, values: Tensor) -> None:
        for window, part in zip(self._windows(), values.expand(self.numel).split(WINDOW)):
            with window.open(Access.WRITE) as staged:
                staged.copy_(part)

    def read_into(self, out: Tensor) -> None:
        """Inside a queued job: copy the values into `out`, without waiting for the device."""
        windows = reading_ahead(self._windows(), 4 * self.disk.settings.buffer_count)
        for window, part in zip(windows, out.split(WINDOW)):
            part.copy_(window.read(), non_blocking=True)

    def _windows(self) -> Iterator["FileStore"]:
        for start in range(0, self.numel, WINDOW):
            yield self.window(start, min(start + WINDOW, self.numel))

    def write_if(self, changed: Tensor, values: Tensor) -> Future[Any] | None:
        """Inside a queued job: write `values` if the flag `changed` is set.

        The host does not wait for the flag. Nothing was written if this returns None, or a future
        whose result is None.
        """
        if changed.is_cpu and not changed:
            return None
        pages = self._stage(Access.WRITE)
        self._values_in(pages).copy_(values, non_blocking=True)
        flag = changed.to("cpu", non_blocking=True)
        copied = queued_so_far(values.device)
        return self._commit(pages, lambda: copied() and bool(flag))

    @contextlib.contextmanager
    def open(self, access: Access) -> Iterator[Tensor]:
        pages = self._stage(access)
        yield self._values_in(pages)
        if Access.WRITE in access:
            self._commit(pages)

    @contextlib.contextmanager
    def open_on_device(self, access: Access, pool: Pool) -> Iterator[Tensor]:
        if not policy.has_own_memory(pool.device):
            with self.open(access) as values:
                yield values
            return
        pages, staged = self._stage(access), pool.take(self.numel, self.dtype)
        if Access.READ in access:
            staged.copy_(self._values_in(pages), non_blocking=True)
        yield staged
        if Access.WRITE in access:
            self._values_in(pages).copy_(staged, non_blocking=True)
            self._commit(pages, queued_so_far(pool.device))

    def copy_from(self, source: Store, pool: Pool) -> None:
        self.write(source.read())

    def zero(self, start: int, stop: int, device: torch.device) -> None:
        start, stop = (min(max(each, 0), self.numel) for each in (start, stop))
        self.window(start, stop).write(torch.zeros((), device="cpu"))

    def _pages(self) -> Tensor:
        self._wait_for_step()
        return self.disk.staging(whole_pages(self._stop) - self._first_page, self._page_locked)

    def _values_in(self, pages: Tensor) -> Tensor:
        return pages[self._start - self._first_page :][: self.nbytes].view(self.dtype)

    def _stage(self, access: Access) -> Tensor:
        """Return a host buffer for the pages that the values lie in, filled if `access` reads."""
        if Access.READ not in access:
            return self._pages()
        if self._ahead is None:
            self.prefetch()
        assert self._ahead is not None
        (pages, wait), self._ahead = self._ahead, None
        wait()
        return pages

    def _commit(self, pages: Tensor, when: Callable[[], bool] | None = None) -> Future[Any]:
        """Start writing staged `pages` to the file. `when` is as in `Disk.write`.

        The first and last page may be shared with other windows, so their bytes are read in first.
        """
        first, last = self._first_page, min(whole_pages(self._stop), self._extent.size)
        for start, stop in ((first, self._start), (self._stop, last)):
            if start < stop:
                others = FileStore(self._extent, start, stop - start, torch.uint8, False)
                pages[start - first : stop - first].copy_(others.read())
        return self.disk.write(self._extent, self._extent.offset + first, pages, when)


def queued_so_far(device: torch.device) -> Callable[[], bool]:
    """Return a function that waits, on any thread, for the work now queued on the device."""
    event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait() -> bool:
        if event is not None:
            event.synchronize()
        return True

    return wait
