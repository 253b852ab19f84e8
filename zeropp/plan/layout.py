"""Where each parameter lies in a flat buffer, and which pieces of them a shard holds."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zeropp import torch_private


def is_distributed(param: Tensor) -> bool:
    """Whether `param` is a DTensor.

    DTensor's module is slow to import, and if nothing has imported it there can be none.
    """
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(param, getattr(module, "DTensor", ()))


def full_shape(param: Tensor) -> torch.Size:
    """The same as `param.shape`, and far quicker for one that is released."""
    with torch_private.plain_tensor_behaviour():
        shape = param.shape
    return shape if shape.numel() else vars(param).get("ds_shape", shape)


@dataclass(eq=False)
class Slot:
    """One parameter's place in a flat buffer."""

    name: str
    param: nn.Parameter
    shape: torch.Size
    offset: int
    dtype: torch.dtype | None = None  # the parameter's dtype, if the buffer is of raw bytes

    def __post_init__(self) -> None:
        self.numel = self.shape.numel()
        self.width = self.dtype.itemsize if self.dtype else 1  # buffer elements per element
        strides = torch.empty(self.shape, device="meta").stride()
        self._place = tuple(self.shape), strides, self.offset // self.width  # for `as_strided`

    def view(self, flat: Tensor) -> Tensor:
        return (flat.view(self.dtype) if self.dtype else flat).as_strided(*self._place)


class Slots(list[Slot]):
    """Slots of one buffer, with the lists that every bind and release reads made in advance."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        super().__init__(slots)
        self.params = [slot.param for slot in self]
        self._places = None if any(slot.dtype for slot in self) else [s._place for s in self]

    def views(self, flat: Tensor) -> list[Tensor]:
        """Return each slot's view of `flat`, for use as `.data`: autograd does not know of them."""
        with torch_private.untracked_views():
            if self._places is None:
                return [slot.view(flat) for slot in self]
            return list(itertools.starmap(flat.as_strided, self._places))


class Piece(NamedTuple):
    """The part of one parameter that lies in this rank's shard."""

    slot: Slot
    start: int  # within the flattened parameter
    offset: int  # within the shard, in its elements
    length: int

    def of_shard(self, shard: Tensor) -> Tensor:
        part = shard[self.offset : self.offset + self.length * self.slot.width]
        return part.view(self.slot.dtype) if self.slot.dtype else part

    def of_whole(self, whole: Tensor) -> Tensor:
        return whole.reshape(-1)[self.start : self.start + self.length]


def cut_pieces(slots: Sequence[Slot], shard: range) -> list[Piece]:
    """Return the non-empty pieces of `slots` that lie in `shard`, a range of the buffer."""
    pieces = []
    for slot in slots:
        start = max(slot.offset, shard.start)
        stop = min(slot.offset + slot.numel * slot.width, shard.stop)
        # Shards are whole quantization groups, so neither end falls inside a multi-byte element.
        if start < stop:
            first, length = (start - slot.offset) // slot.width, (stop - start) // slot.width
            pieces.append(Piece(slot, first, start - shard.start, length))
    return pieces
