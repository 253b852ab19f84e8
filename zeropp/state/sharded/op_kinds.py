"""Which of the rules in Note [Sharded tensors] each of torch's operators follows."""

import enum
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeropp import torch_private

aten = torch.ops.aten


class Kind(enum.Enum):
    # Made of other operators. torch decomposes these before we see them, except in inference mode.
    COMPOSITE = enum.auto()
    ELEMENTWISE = enum.auto()
    FOREACH = enum.auto()  # element-wise, on lists of tensors
    VIEW = enum.auto()
    VIEW_IN_PLACE = enum.auto()
    REDUCTION = enum.auto()
    FOREACH_NORM = enum.auto()
    NEEDS_NO_VALUES = enum.auto()
    RANDOM_LIKE = enum.auto()
    OTHER = enum.auto()


class Operator(NamedTuple):
    kind: Kind
    names: tuple[str, ...]  # of its arguments
    written: frozenset[str]
    # Whether each written element depends on no other element of its tensor. If so, a rank can
    # write its own piece without gathering the others.
    keeps_places: bool


COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.isinf}
_UNTAGGED_ELEMENTWISE = {
    *("zeros_like", "ones_like", "full_like", "empty_like", "clone", "_to_copy"),
    *("copy_", "zero_", "fill_", "masked_fill", "masked_fill_", "where", "floor_divide"),
}
_UNNAMED_FOREACH = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}
_NOT_ELEMENTWISE_FOREACH = {"_foreach_max", "_foreach_powsum", "_foreach_mm"}
_NEEDS_NO_VALUES = {
    *("new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"),
    *("is_same_size", "record_stream", "is_pinned"),
}
_SETS_BY_INDEX = {"index_put_", "index_fill_", "index_copy_", "index_add_", "normal_", "uniform_"}
UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default  # GradScaler's


@functools.cache
def classify(op: Any) -> Operator:
    name, (names, written) = op.overloadpacket.__name__, torch_private.arguments_of(op)
    if op.namespace == "c10d":  # their schemas do not say what they write
        written = frozenset(names)
    kind = _kind(op, name) if op.namespace == "aten" else Kind.OTHER
    return Operator(kind, names, written, kind is Kind.ELEMENTWISE or name in _SETS_BY_INDEX)


def _kind(op: Any, name: str) -> Kind:
    if torch_private.is_composite(op) or op is aten.dot.default:
        return Kind.COMPOSITE
    if op in _REDUCTIONS or op is aten.linalg_vector_norm.default:
        return Kind.REDUCTION
    if op is aten._foreach_norm.Scalar:
        return Kind.FOREACH_NORM
    if name.startswith("_foreach_") or name in _UNNAMED_FOREACH or op is UNSCALE:
        return Kind.OTHER if name in _NOT_ELEMENTWISE_FOREACH else Kind.FOREACH
    if name in _NEEDS_NO_VALUES:
        return Kind.NEEDS_NO_VALUES
    if name in ("rand_like", "randn_like", "randint_like"):
        return Kind.RANDOM_LIKE
    if torch.Tag.inplace_view in op.tags:
        return Kind.VIEW_IN_PLACE
    if op.is_view or name == "_unsafe_view":
        return Kind.VIEW
    # torch calls `equal` and some random operators pointwise, which pieces could not compute.
    is_special = name == "equal" or torch.Tag.nondeterministic_seeded in op.tags
    if not is_special and (torch.Tag.pointwise in op.tags or name in _UNTAGGED_ELEMENTWISE):
        return Kind.ELEMENTWISE
    return Kind.OTHER


class Reduction(NamedTuple):
    """A reduction of a sharded tensor: first of each rank's piece, then of the ranks' results."""

    of_piece: Callable[[Tensor], Tensor]
    of_empty_piece: float
    of_ranks: Callable[[Tensor], Tensor]  # combines the results, given one row for each rank


def _sum(piece: Tensor) -> Tensor:
    return piece.sum(
        dtype=torch.float32 if piece.dtype.is_floating_point and piece.itemsize < 4 else None
    )


def _add_rows(rows: Tensor) -> Tensor:
    return rows.sum(0)


_SUM = Reduction(_sum, 0, _add_rows)
_MAX = Reduction(Tensor.amax, -math.inf, lambda rows: rows.amax(0))
_MIN = Reduction(Tensor.amin, math.inf, lambda rows: rows.amin(0))
_REDUCTIONS = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _SUM),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _SUM),
    **dict.fromkeys((aten.max.default, aten.amax.default), _MAX),
    **dict.fromkeys((aten.min.default, aten.amin.default), _MIN),
    aten.any.default: Reduction(Tensor.any, 0, _MAX.of_ranks),
    aten.all.default: Reduction(Tensor.all, 1, _MIN.of_ranks),
    aten.count_nonzero.default: Reduction(Tensor.count_nonzero, 0, _add_rows),
}


def norm(order: float) -> Reduction:
    def of_piece(piece: Tensor) -> Tensor:
        wide: Tensor = torch.linalg.vector_norm(
            piece.float() if piece.itemsize < 4 else piece, order
        )
        return wide

    of_ranks = functools.partial(torch.linalg.vector_norm, ord=order, dim=0)
    return Reduction(of_piece, math.inf if order < 0 else 0, of_ranks if order else _add_rows)


def reduction(op: Any, given: dict[str, Any]) -> Reduction | None:
    """Return how to compute this call from pieces, or None if the tensor must be gathered.

    Pieces serve only to reduce all the dimensions of a real, non-empty tensor.
    """
    tensor, dims = given["self"], given.get("dim")
    partly = dims and not isinstance(dims, int) and len(dims) < tensor.dim()
    if partly or isinstance(dims, int) or tensor.is_complex() or not tensor.numel():
        return None
    if op.overloadpacket is aten.mean:
        return _SUM._replace(of_ranks=lambda rows: rows.sum(0) / tensor.numel())
    return _REDUCTIONS.get(op) or norm(given.get("ord", 2))
