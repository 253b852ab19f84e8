"""Which keys each query attends to, in memory that grows only with the number of tokens.

Note [Masks as ranges]
Under causality, packed documents, sliding windows and chunks, a query reads one range of keys,
less any padding. Two numbers for each token therefore say all that a dense mask would. A run of
tokens that reads just itself, such as a document, needs no mask at all. The other queries are
taken in blocks, each with a mask over only the keys that it reaches.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Pattern(NamedTuple):
    causal: bool = True
    window: int | None = None
    chunk: int | None = None


class Block(NamedTuple):
    queries: slice
    keys: slice


@dataclass(frozen=True)
class Reach:
    """Of one row of a batch: query `i` reads the `real` keys from `first[i]` up to `end[i]`."""

    first: Tensor
    end: Tensor
    real: Tensor

    @staticmethod
    def of(pattern: Pattern, length: int, positions: Tensor | None, real: Tensor | None) -> "Reach":
        """As in transformers, a document starts wherever `positions` do not rise by one."""
        index = torch.arange(length)
        real = torch.ones(length, dtype=torch.bool) if real is None else real
        real_before = torch.cat([index[:1], real.cumsum(0)])
        first = torch.zeros_like(index)
        end = index + 1 if pattern.causal else torch.full_like(index, length)

        def keep_within(labels: Tensor) -> None:
            first.clamp_(min=torch.searchsorted(labels, labels))
            end.clamp_(max=torch.searchsorted(labels, labels, right=True))

        counted = index - int((real_before[1:] == 0).sum())  # chunks start after left padding
        if positions is not None and (positions.diff() != 1).any():
            keep_within(_runs(positions - index))
            counted = positions
        if pattern.chunk:
            keep_within(_runs(counted.div(pattern.chunk, rounding_mode="floor")))
        if pattern.window:
            first.clamp_(min=index - pattern.window + pattern.causal)
            end.clamp_(max=index + pattern.window + 1)
        # Trim the padding off both ends. A range with nothing else ends before it starts.
        first = torch.searchsorted(real_before, real_before[first], right=True) - 1
        return Reach(first, torch.searchsorted(real_before, real_before[end]), real)

    def to(self, device: torch.device) -> "Reach":
        parts = self.first, self.end, self.real
        return Reach(*(part.to(device, non_blocking=True) for part in parts))

    def mask(self, block: Block) -> Tensor:
        keys = torch.arange(block.keys.start, block.keys.stop, device=self.first.device)
        first, end = self.first[block.queries, None], self.end[block.queries, None]
        return (keys >= first) & (keys < end) & self.real[block.keys]

    def closed_runs(self, causal: bool) -> list[slice]:
        """Return the runs of tokens whose attention is that of a sequence on its own."""
        index = torch.arange(len(self.first))
        runs, groups = [], _runs(self.first)
        starts = (self.first == index).nonzero().flatten()
        stops = torch.searchsorted(groups, groups[starts], right=True)
        for start, limit in zip(starts.tolist(), stops.tolist(), strict=True):
            stop = start + int(self.real[start:limit].cumprod(0).sum())
            if stop > start and (causal or bool((self.end[start:stop] == stop).all())):
                runs.append(slice(start, stop))
        return runs

    def blocks(self, queries: slice, size: int, blind_read_all: bool) -> list[Block]:
        """Cut `queries` into blocks of `size`.

        A query in left padding has no key. Eager attention then averages all the row's values,
        and a label may depend on that, so `blind_read_all` gives such a block all the keys.
        """
        blocks = []
        for start in range(queries.start, queries.stop, size):
            own = slice(start, min(start + size, queries.stop))
            first, end = self.first[own], self.end[own]
            sees = first < end
            if blind_read_all and not sees.all():
                blocks.append(Block(own, slice(0, len(self.first))))
            elif sees.any():
                blocks.append(Block(own, slice(int(first[sees].min()), int(end[sees].max()))))
            else:
                blocks.append(Block(own, own))
        return blocks

    def widest(self) -> int:
        return max(int((self.end - self.first).max()), 1)


def _runs(values: Tensor) -> Tensor:
    """Number the runs of equal `values`, for each element."""
    return (values.diff(prepend=values[:1]) != 0).cumsum(0)
