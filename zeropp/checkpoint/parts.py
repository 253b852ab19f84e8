"""Reading a tensor in another order than it was saved in, for tensor parallelism.

A split weight and its optimizer state are saved in parts, as their bucket has them: see `Split`.
Every reader is given the whole tensor's order, and a job that splits it asks for its own.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from zeropp.checkpoint.stored import Stored
from zeropp.plan.splits import Split


def join_parts(
    tensors: Mapping[str, Stored], splits: Mapping[str, tuple[int, int]], ranks: int
) -> dict[str, Stored]:
    """Return each of a manifest's `tensors` that its `splits` apply to, in the plain order."""
    joined: dict[str, Stored] = {}
    for key, (dim, parts) in splits.items():
        stored = tensors[key]
        if not (stored.numel and dim < len(stored.shape) and 1 < parts <= ranks):
            raise ValueError(f"{key} cannot be split as stated")
        joined[key] = _Joined.of(stored, Split(stored.shape, dim, parts))
    return joined


def as_split(stored: Stored, split: Split | None) -> Stored:
    """Return `stored` with its elements in the order of a bucket that has it so `split`."""
    if split is None or split.rows <= 1:
        return stored
    if isinstance(stored, _Joined) and stored.split == split:
        return stored.source
    return _InParts.of(stored, split)


def _rows_of(start: int, stop: int, width: int) -> range:
    return range(start // width, -(-stop // width))


@dataclass(frozen=True, eq=False)
class _Reordered(Stored):
    """It reads whole rows of `source`, a row being all that follows one index before `dim`."""

    source: Stored
    split: Split

    @classmethod
    def of(cls, source: Stored, split: Split) -> Stored:
        return cls(source.dtype, source.shape, source.name, (), source, split)

    @property
    def _width(self) -> int:
        return self.numel // self.split.rows


class _Joined(_Reordered):
    """`source` is in parts, and this is in the plain order."""

    def _ranges(self, rows: range) -> Iterator[tuple[int, int]]:
        for first, numel in zip(self.split.starts, self.split.numels, strict=True):
            if width := numel // self.split.rows:
                yield first + rows.start * width, len(rows) * width

    def verify(self, start: int, length: int) -> None:
        for each in self._ranges(_rows_of(start, start + length, self._width)):
            self.source.verify(*each)

    def read(self, start: int, length: int) -> Tensor:
        rows = _rows_of(start, start + length, self._width)
        parts = [self.source.read(*each).view(len(rows), -1) for each in self._ranges(rows)]
        return torch.cat(parts, dim=1).view(-1)[start % self._width :][:length]


class _InParts(_Reordered):
    """`source` is in the plain order, and this is in parts. A range must lie inside one part."""

    def _locate(self, start: int, length: int) -> tuple[range, slice, int]:
        """Return the range's rows, its part's columns, and where it starts among those."""
        split = self.split
        part = next(n for n in range(split.parts) if start < split.starts[n] + split.numels[n])
        first, width = split.starts[part] // split.rows, split.numels[part] // split.rows
        start -= split.starts[part]
        return _rows_of(start, start + length, width), slice(first, first + width), start % width

    def verify(self, start: int, length: int) -> None:
        if length:
            rows, *_ = self._locate(start, length)
            self.source.verify(rows.start * self._width, len(rows) * self._width)

    def read(self, start: int, length: int) -> Tensor:
        rows, columns, first = self._locate(start, length)
        whole = self.source.read(rows.start * self._width, len(rows) * self._width)
        return whole.view(len(rows), -1)[:, columns].flatten()[first:][:length]
