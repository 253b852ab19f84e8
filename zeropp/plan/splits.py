"""How tensor parallelism cuts one tensor into a part for each rank of a group."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Split:
    """The cuts of `torch.chunk` and of DTensor's `Shard`: the last parts may be short or empty.

    Buckets and checkpoints keep such a tensor *in parts*: each part flattened, one after another.
    """

    shape: tuple[int, ...]  # of the whole tensor
    dim: int
    parts: int

    def places(self, part: int) -> range:
        """Return the indices along `dim` that `part` has."""
        size = self.shape[self.dim]
        each = -(-size // self.parts)
        return range(min(part * each, size), min((part + 1) * each, size))

    def shape_of(self, part: int) -> torch.Size:
        before, after = self.shape[: self.dim], self.shape[self.dim + 1 :]
        return torch.Size((*before, len(self.places(part)), *after))

    @cached_property
    def numels(self) -> list[int]:
        return [self.shape_of(part).numel() for part in range(self.parts)]

    @cached_property
    def starts(self) -> list[int]:
        """Where each part begins, in a tensor that is kept in parts."""
        return list(itertools.accumulate(self.numels[:-1], initial=0))

    @property
    def rows(self) -> int:
        """How many times the parts take turns in the whole tensor's row-major order."""
        return math.prod(self.shape[: self.dim])

    def part_of(self, whole: Tensor, part: int) -> Tensor:
        places = self.places(part)
        return whole.reshape(self.shape).narrow(self.dim, places.start, len(places))

    def in_parts(self, flat: Tensor) -> Tensor:
        """Reorder the whole tensor's elements. It is a copy only if the order changes."""
        if self.rows <= 1:
            return flat
        return torch.cat([self.part_of(flat, part).flatten() for part in range(self.parts)])

    def joined(self, flat: Tensor) -> Tensor:
        """Undo `in_parts`."""
        if self.rows <= 1:
            return flat
        by_row = [part.view(self.rows, len(part) // self.rows) for part in flat.split(self.numels)]
        return torch.cat(by_row, dim=1).view(-1)
