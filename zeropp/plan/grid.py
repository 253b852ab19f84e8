"""The axes of a job's ranks, and how a parameter lies on them.

Note [The grid]
The ranks form a table. Those of one *row* hold the same parameters and get different batches:
that is the data axis, along which ZeRO shards. The rows hold different parts of the model and get
the same batches: that is the model axis, which an `mpu` describes. Usually there is one row.

With sequence parallelism, each `sequence_size` neighbours in a row share a batch, and have a slice
of its tokens each. They still shard together, so only the count of batches changes. The same goes
for `tensor_size` neighbours, which have a part of each split layer: Note [Split buckets].

Nearly all of zeropp works inside a row, and numbers ranks by their places in it. Only the
gradient's norm and a checkpoint's commit span the rows.
"""

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from zeropp.errors import UsageError

Ranks = range | tuple[int, ...]  # as `torch.distributed` numbers them, in ascending order


def as_ranks(ranks: Iterable[int]) -> Ranks:
    """Sort `ranks`, as a range if evenly spaced: that compares and hashes in constant time."""
    listed = tuple(sorted(ranks))
    spaced = range(listed[0], listed[-1] + 1, listed[1] - listed[0] if listed[1:] else 1)
    return spaced if tuple(spaced) == listed else listed


class Placement(enum.Enum):
    """How a parameter lies on the model axis."""

    REPLICATED = enum.auto()  # every row has the same values, as with a LayerNorm's weight
    SPLIT = enum.auto()  # each row has its own part of a larger tensor


@dataclass(frozen=True)
class Grid:
    """See Note [The grid]."""

    rank: int  # of this process, in `torch.distributed`
    rows: tuple[Ranks, ...]  # in the order of the model axis
    sequence_size: int = 1
    tensor_size: int = 1

    @staticmethod
    def of_one_row(rank: int, size: int) -> "Grid":
        return Grid(rank, (range(size),))

    @staticmethod
    def of_groups(rank: int, data: Sequence[Ranks], model: Sequence[Ranks] | None) -> "Grid":
        """Build the grid from each rank's data-parallel and, if known, model-parallel group."""
        rows = list(dict.fromkeys(data))
        if model is not None and _tiles_the_ranks(data) and _tiles_the_ranks(model):
            # The model-parallel groups must be the table's columns: then their members have the
            # same place in their rows, and so get the same batches.
            if set(zip(*rows, strict=True)) == set(map(tuple, model)):
                return Grid(rank, tuple(rows))
        elif model is None and _tiles_the_ranks(data):
            return Grid(rank, tuple(rows))
        raise UsageError(
            f"These groups do not tile the job's {len(data)} ranks:\n  data parallel: {_show(data)}"
            + (f"\n  model parallel: {_show(model)}" if model else "")
            + "\nEach rank must be in one group of each kind. Groups of a kind must be of one "
            "size, and a model-parallel group must have the n-th rank of every data-parallel one."
        )

    @property
    def size(self) -> int:
        return self.data_size * self.model_size

    @property
    def data_size(self) -> int:
        return len(self.rows[0])

    @property
    def batches(self) -> int:
        """How many different micro-batches the job works on at once."""
        return self.data_size // (self.sequence_size * self.tensor_size)

    @property
    def loaders(self) -> tuple[int, int]:
        """Which share of the data this rank loads, and of how many. A tensor group loads alike."""
        return self.data_rank // self.tensor_size, self.data_size // self.tensor_size

    @property
    def model_size(self) -> int:
        return len(self.rows)

    @cached_property
    def model_rank(self) -> int:
        return next(index for index, row in enumerate(self.rows) if self.rank in row)

    @property
    def data_rank(self) -> int:
        return self.row.index(self.rank)

    @property
    def row(self) -> Ranks:
        return self.rows[self.model_rank]

    @property
    def column(self) -> Ranks:
        """The ranks that have this rank's `data_rank`, one in each row."""
        return as_ranks(row[self.data_rank] for row in self.rows)

    def row_per_node(self, ranks_per_node: int) -> int:
        """Return how many consecutive ranks of a row share a node of `ranks_per_node` ranks.

        If that varies between nodes or rows, it is the greatest common divisor.
        """
        if self.model_size == 1:
            return ranks_per_node
        nodes = (itertools.groupby(rank // ranks_per_node for rank in row) for row in self.rows)
        return math.gcd(*(len(list(run)) for runs in nodes for _, run in runs))

    def placement_of(self, param: object) -> Placement:
        """Return `param`'s placement, from the attributes that Megatron and DeepSpeed set."""
        marks = (
            getattr(param, name, False) for name in ("model_parallel", "tensor_model_parallel")
        )
        return Placement.SPLIT if self.model_size > 1 and any(marks) else Placement.REPLICATED


def _tiles_the_ranks(groups: Sequence[Ranks]) -> bool:
    """Whether `groups`, which has each rank's process group, cuts the ranks into equal parts."""
    parts = set(groups)
    members = sorted(itertools.chain.from_iterable(parts))
    has_own = all(rank in group for rank, group in enumerate(groups))
    return has_own and members == list(range(len(groups))) and len(set(map(len, parts))) == 1


def _show(groups: Sequence[Ranks], most: int = 16) -> str:
    parts = [str(list(group)) for group in dict.fromkeys(groups)]
    return " ".join(parts[:most]) + f" and {len(parts) - most} more" * (len(parts) > most)
