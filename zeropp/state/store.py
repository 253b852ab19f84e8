"""A lasting buffer, and the one place that knows where it is and how to reach it."""

import contextlib
import enum
from collections.abc import Iterator

import torch
from torch import Tensor

from zeropp.comm.pool import Pool
from zeropp.plan import policy
from zeropp.plan.bucket import Buffer
from zeropp.plan.topology import Hops, own_part


class Access(enum.Flag):
    READ = enum.auto()  # the present values are needed
    WRITE = enum.auto()  # the values left at the end are to be kept
    UPDATE = READ | WRITE


class Store:
    """A buffer in the memory of the device or, if it is `offloaded`, of the host.

    Most users say what they mean to do with it, by `read`, `write` or `open`, which a buffer in a
    file could serve too. Those of `resident` and `part` keep views, and so need it in memory.
    """

    def __init__(self, tensor: Tensor, offloaded: bool = False) -> None:
        self._tensor, self.offloaded = tensor, offloaded
        self.numel, self.dtype, self.device = tensor.numel(), tensor.dtype, tensor.device
        self.shape = tuple(tensor.shape)
        self._in_place = contextlib.nullcontext(tensor)
        self._parked: Tensor | None = None

    @staticmethod
    def zeros(buffer: Buffer) -> "Store":
        return Store(_allocate(buffer), buffer.place.offloaded)

    def empty_like(self) -> "Store":
        """Room for a copy, in the same kind of memory."""
        page_locked = self.offloaded and self._tensor.is_pinned()
        return Store(torch.empty_like(self._tensor, pin_memory=page_locked), self.offloaded)

    def part(self, hops: Hops) -> "Store":
        """The part that `hops` leave to this rank, over the same memory."""
        return Store(own_part(self._tensor, hops), self.offloaded)

    @property
    def nbytes(self) -> int:
        """What it takes where it belongs, which is nothing while it is parked."""
        return min(self._tensor.nbytes, self._tensor.untyped_storage().nbytes())

    def read(self) -> Tensor:
        """The values, where they are. Callers must not write to them."""
        return self._tensor

    def write(self, values: Tensor) -> None:
        self._tensor.copy_(values)

    def resident(self) -> Tensor:
        """The memory itself, for views that outlast any `open`, as parameters do below stage 3."""
        return self._tensor

    def open(self, access: Access) -> contextlib.AbstractContextManager[Tensor]:
        """The values, for a kernel that runs where they are. In memory, this costs nothing."""
        return self._in_place

    def open_on_device(
        self, access: Access, pool: Pool
    ) -> contextlib.AbstractContextManager[Tensor]:
        """Inside a lane job: the values on the device. Any copies are queued, not waited for."""
        return self._staged(access, pool) if self.offloaded else self._in_place

    @contextlib.contextmanager
    def _staged(self, access: Access, pool: Pool) -> Iterator[Tensor]:
        staged = pool.take(self.numel, self.dtype)
        if Access.READ in access:
            staged.copy_(self._tensor, non_blocking=True)
        yield staged
        if Access.WRITE in access:
            self._tensor.copy_(staged, non_blocking=True)

    def copy_from(self, source: "Store", pool: Pool) -> None:
        """Inside a lane job. It goes by the device, so as to follow the copies that are queued."""
        with source.open_on_device(Access.READ, pool) as values:
            self._tensor.copy_(values, non_blocking=True)

    def zero(self, start: int, stop: int, device: torch.device) -> None:
        """Inside a lane job: zero what lies of this range in the buffer, after all earlier jobs."""
        part = self._tensor[max(start, 0) : max(stop, 0)]
        if self.offloaded:  # the host would not wait for the copies that are queued
            part.copy_(torch.zeros_like(part, device=device), non_blocking=True)
        else:
            part.zero_()

    def park(self, page_locked: bool) -> None:
        """Move to the host until `restore`, to make room for something such as generation.

        The storage is emptied in place, so every view of it is valid again afterwards.
        """
        storage = self._tensor.untyped_storage()
        if storage.nbytes() and policy.has_own_memory(self.device):
            host = policy.choose_place(self.device, "cpu", page_locked)
            self._parked = _allocate(Buffer(storage.nbytes(), torch.uint8, host))
            self._parked.untyped_storage().copy_(storage)
            storage.resize_(0)

    def restore(self) -> None:
        if self._parked is not None:
            storage = self._tensor.untyped_storage()
            storage.resize_(self._parked.numel())
            storage.copy_(self._parked.untyped_storage())
            self._parked = None


def _allocate(buffer: Buffer) -> Tensor:
    numel, dtype, place = buffer
    with torch.inference_mode(False):
        return torch.zeros(numel, dtype=dtype, device=place.device, pin_memory=place.page_locked)
