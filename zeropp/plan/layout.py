"""Where each parameter lies in a flat buffer, and which pieces of them a shard holds."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zeropp import torch_private
from zeropp.plan.splits import Split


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

    split = None  # see `SplitSlot`

    def __post_init__(self) -> None:
        self.numel = self.shape.numel()
        self.width = self.dtype.itemsize if self.dtype else 1  # buffer elements per element
        self.bound = self.param  # what is made a view of the buffer
        # Where its elements lie in the bucket. A `Piece` counts through these, one after another.
        self.stretches = [range(self.offset, self.offset + self.numel * self.width)]
        self._set_place(self.shape)

    def _set_place(self, shape: torch.Size) -> None:
        strides = torch.empty(shape, device="meta").stride()
        self._place = tuple(shape), strides, self.offset // self.width  # for `as_strided`

    def view(self, flat: Tensor) -> Tensor:
        """Return its place in `flat`, which is what a rank computes with of the bucket."""
        return (flat.view(self.dtype) if self.dtype else flat).as_strided(*self._place)

    def values_in(self, bucket: Tensor) -> Tensor:
        """Return the whole tensor, from all of the bucket."""
        return self.view(bucket)

    def own_part(self, whole: Tensor) -> Tensor:
        """Return what this rank computes with, of a tensor like the parameter."""
        return whole


class SplitSlot(Slot):
    """A weight of a split layer: see Note [Split buckets].

    `param` keeps the whole tensor's shape, and stays released. The layer computes with `bound`.
    """

    split: Split  # type: ignore[assignment]

    def __init__(
        self, whole: Slot, split: Split, sections: Sequence[int], part: int, like: Tensor
    ) -> None:
        """`sections` has the start of each part's, and `whole.offset` counts from those."""
        super().__init__(whole.name, whole.param, whole.shape, whole.offset)
        self.split, self.part = split, part
        self.bound = nn.Parameter(like.new_empty(0), whole.param.requires_grad)
        starts = [section + self.offset for section in sections]
        self.stretches = [range(at, at + n) for at, n in zip(starts, split.numels, strict=True)]
        self._set_place(split.shape_of(part))

    def values_in(self, bucket: Tensor) -> Tensor:
        parts = [bucket[stretch.start : stretch.stop] for stretch in self.stretches]
        return self.split.joined(torch.cat(parts)).view(self.shape)

    def own_part(self, whole: Tensor) -> Tensor:
        return self.split.part_of(whole, self.part)


def in_parts(split: Split | None, flat: Tensor) -> Tensor:
    """Put a whole tensor's elements in the order in which a bucket keeps them."""
    return split.in_parts(flat) if split else flat


def joined(split: Split | None, flat: Tensor) -> Tensor:
    """Undo `in_parts`."""
    return split.joined(flat) if split else flat


class Slots(list[Slot]):
    """Slots of one buffer, with the lists that every bind and release reads made in advance."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        super().__init__(slots)
        self.params = [slot.bound for slot in self]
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
    start: int  # within the flattened parameter, or within its parts if it is split
    offset: int  # within the shard, in its elements
    length: int

    def of_shard(self, shard: Tensor) -> Tensor:
        part = shard[self.offset : self.offset + self.length * self.slot.width]
        return part.view(self.slot.dtype) if self.slot.dtype else part


def cut_pieces(slots: Sequence[Slot], shard: range) -> list[Piece]:
    """Return the non-empty pieces of `slots` that lie in `shard`, a range of the buffer."""
    pieces = []
    for slot in slots:
        before = 0  # a shard lies inside one section, and so has at most one of the stretches
        for stretch in slot.stretches:
            start, stop = max(stretch.start, shard.start), min(stretch.stop, shard.stop)
            # Shards are whole quantization groups, so no end falls inside a multi-byte element.
            if start < stop:
                first, length = before + start - stretch.start, stop - start
                offset = start - shard.start
                pieces.append(Piece(slot, first // slot.width, offset, length // slot.width))
            before += len(stretch)
    return pieces
