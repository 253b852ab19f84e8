"""A lasting buffer, and the one place that knows where it is and how to reach it.

Note [An overlapped step]
An offloaded step may run on a worker thread while the next forward runs. For each store that it
needs, `give_to_step` gives it a second handle on the same values. Every use of the original handle
then waits until the bucket is stepped, so nothing else has to know whether a step is still running.
"""

import contextlib
import copy
import enum
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from zeropp.comm.job_queue import refuse_forked_child
from zeropp.comm.pool import Pool
from zeropp.formats import BYTE
from zeropp.plan import policy
from zeropp.plan.bucket import Buffer
from zeropp.plan.topology import Hops, own_range
from zeropp.state.disk import Disk

_parking = threading.Lock()  # held while a store's memory is freed, or copied by the server


class Access(enum.Flag):
    READ = enum.auto()  # the present values are needed
    WRITE = enum.auto()  # the values left at the end are to be kept
    UPDATE = READ | WRITE


class Store(ABC):
    """A buffer on the device or, if it is `offloaded`, on the host or its `disk`.

    Most users say what they mean to do with it, by `read`, `write` or `open`. Callers of
    `resident` keep views of it, and so need it in memory.
    """

    disk: Disk | None = None

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, offloaded: bool
    ) -> None:
        self.shape, self.dtype, self.device, self.offloaded = shape, dtype, device, offloaded
        self.numel = torch.Size(shape).numel()
        self._step: Future[None] | None = None
        self._process = os.getpid()

    def give_to_step(self, until: Future[None]) -> "Store":
        """Return a handle for the step's thread, and make uses of this one wait `until` it ends.

        See Note [An overlapped step].
        """
        self._wait_for_step()
        twin, self._step = copy.copy(self), until
        return twin

    def _wait_for_step(self) -> None:
        if (step := self._step) is not None:
            if not step.done():
                refuse_forked_child(self._process)
            step.result()  # a failed step leaves the values half updated, so every use raises
            self._step = None

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The bytes that the store takes in its usual place: 0 while it is parked."""

    @abstractmethod
    def empty_like(self) -> "Store":
        """Allocate a store of the same size, in the same kind of place."""

    @abstractmethod
    def window(self, start: int, stop: int) -> "Store":
        """Return a store that views the elements from `start` to `stop`."""

    def part(self, hops: Hops) -> "Store":
        """Return the window that this rank owns when the store is sharded over `hops`."""
        own = own_range(self.numel, hops)
        return self.window(own.start, own.stop)

    def prefetch(self) -> None:  # noqa: B027 (memory needs none)
        """Start loading the values for this object's next read. Nothing may write them first."""

    @abstractmethod
    def read(self) -> Tensor:
        """The values, on the device or the host. Callers must not write to them."""

    @abstractmethod
    def peek(self, start: int, stop: int) -> Tensor:
        """On the server's thread: copy a range to the host, even if parked. See Note [Pulls]."""

    @abstractmethod
    def write(self, values: Tensor) -> None: ...

    def resident(self) -> Tensor:
        """The memory itself, for views that outlast any `open`, as parameters do below stage 3."""
        raise NotImplementedError

    @abstractmethod
    def open(self, access: Access) -> contextlib.AbstractContextManager[Tensor]:
        """Yield the values, for a kernel that runs on `self.device`. Free if they are in memory."""

    @abstractmethod
    def open_on_device(
        self, access: Access, pool: Pool
    ) -> contextlib.AbstractContextManager[Tensor]:
        """Inside a queued job: yield the values on the pool's device.

        Copies to and from the device are queued, and the host does not wait for them.
        """

    @abstractmethod
    def copy_from(self, source: "Store", pool: Pool) -> None:
        """Inside a queued job: copy the values of `source`, after all earlier jobs."""

    @abstractmethod
    def zero(self, start: int, stop: int, device: torch.device) -> None:
        """Inside a queued job: zero a range, clipped to the buffer, after all earlier jobs."""

    def park(self, page_locked: bool) -> None:  # noqa: B027
        """Leave the device until `restore`, to make room for something such as generation."""

    def restore(self) -> None: ...  # noqa: B027

    def move_to_host(self) -> None:  # noqa: B027
        """Leave the device for good. The values can still be read and written, but not stepped."""


class _Prefetchable(Protocol):
    def prefetch(self) -> None: ...


Item = TypeVar("Item", bound=_Prefetchable)


def reading_ahead(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Yield each item, while up to `count` later ones are being prefetched."""
    ahead: deque[Item] = deque()
    for item in items:
        item.prefetch()
        ahead.append(item)
        if len(ahead) > count:
            yield ahead.popleft()
    while ahead:
        yield ahead.popleft()


class MemoryStore(Store):
    def __init__(self, tensor: Tensor, offloaded: bool = False) -> None:
        super().__init__(tuple(tensor.shape), tensor.dtype, tensor.device, offloaded)
        self._tensor = tensor
        self._parked: Tensor | None = None

    @staticmethod
    def zeros(buffer: Buffer) -> "MemoryStore":
        return MemoryStore(_allocate(buffer), buffer.place.offloaded)

    def empty_like(self) -> Store:
        page_locked = self.offloaded and self._tensor.is_pinned()
        return MemoryStore(torch.empty_like(self._tensor, pin_memory=page_locked), self.offloaded)

    def window(self, start: int, stop: int) -> Store:
        return MemoryStore(self.resident()[start:stop], self.offloaded)

    @property
    def nbytes(self) -> int:
        return min(self._tensor.nbytes, self._tensor.untyped_storage().nbytes())

    def resident(self) -> Tensor:
        if self._step is not None:
            self._wait_for_step()
        return self._tensor

    read = resident

    def peek(self, start: int, stop: int) -> Tensor:
        values = self.resident()
        with _parking:
            if (parked := self._parked) is not None:
                values = parked.view(self.dtype)[values.storage_offset() :]
            return values.view(-1)[start:stop].to("cpu", copy=True)

    def write(self, values: Tensor) -> None:
        self.resident().copy_(values)

    def open(self, access: Access) -> contextlib.AbstractContextManager[Tensor]:
        return contextlib.nullcontext(self.resident())

    def open_on_device(
        self, access: Access, pool: Pool
    ) -> contextlib.AbstractContextManager[Tensor]:
        return self._staged(access, pool) if self.offloaded else self.open(access)

    @contextlib.contextmanager
    def _staged(self, access: Access, pool: Pool) -> Iterator[Tensor]:
        staged = pool.take(self.numel, self.dtype)
        if Access.READ in access:
            staged.copy_(self.resident(), non_blocking=True)
        yield staged
        if Access.WRITE in access:
            self.resident().copy_(staged, non_blocking=True)

    def copy_from(self, source: Store, pool: Pool) -> None:
        """Copy through the device, since a copy on the host would overtake the queued ones."""
        with source.open_on_device(Access.READ, pool) as values:
            self.resident().copy_(values, non_blocking=True)

    def zero(self, start: int, stop: int, device: torch.device) -> None:
        part = self.resident()[max(start, 0) : max(stop, 0)]
        if self.offloaded:  # zeroing on the host would overtake the queued copies
            part.copy_(torch.zeros_like(part, device=device), non_blocking=True)
        else:
            part.zero_()

    def park(self, page_locked: bool) -> None:
        """The storage is emptied in place, so every view of it is valid again afterwards."""
        storage = self.resident().untyped_storage()
        if storage.nbytes() and policy.has_own_memory(self.device):
            host = policy.choose_place(self.device, "cpu", page_locked)
            parked = _allocate(Buffer(storage.nbytes(), BYTE, host))
            parked.untyped_storage().copy_(storage)
            with _parking:
                self._parked = parked
                storage.resize_(0)

    def restore(self) -> None:
        if self._parked is not None:
            storage = self._tensor.untyped_storage()
            storage.resize_(self._parked.numel())
            storage.copy_(self._parked.untyped_storage())
            self._parked = None

    def move_to_host(self) -> None:
        self._tensor.data = self.resident().cpu()
        self.device = self._tensor.device


class MovableStore(MemoryStore):
    """A store whose tensor a script may use at any time, such as an optimizer's own state.

    So parking moves the tensor to the host, where it stays valid, and does not empty its storage.
    """

    @property
    def nbytes(self) -> int:
        return self._tensor.nbytes if self._parked is None else 0

    def park(self, page_locked: bool) -> None:
        if policy.has_own_memory(self.device):
            self._parked = torch.empty_like(self._tensor, device="cpu", pin_memory=page_locked)
            self._tensor.data = self._parked.copy_(self._tensor)

    def restore(self) -> None:
        if self._parked is not None:
            self._tensor.data, self._parked = self._tensor.to(self.device), None


def _allocate(buffer: Buffer) -> Tensor:
    numel, dtype, place = buffer.numel, buffer.element.dtype, buffer.place
    with torch.inference_mode(False):
        return torch.zeros(numel, dtype=dtype, device=place.device, pin_memory=place.page_locked)
