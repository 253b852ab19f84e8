"""A record of how logits are computed from hidden states, to be replayed on any of their tokens.

A term has a row for each token. Its leaves are copies, so it keeps its value whatever happens to
the weights, and reading it needs no gather.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeropp.sequence.tiles import graphs
from zeropp.sequence.tiles.recompute import run_tiles


@dataclass(frozen=True, eq=False)
class Leaf:
    values: Tensor
    per_token: bool  # whether `values` has a row for each token, or all tokens share it


@dataclass(frozen=True, eq=False)
class Term:
    function: Callable[..., Tensor]  # it treats each row alone
    operands: Sequence["Term | Leaf"]
    autocast_dtype: torch.dtype | None = None
    differentiable: bool = True
    widens: bool = False  # whether it only casts its one operand to a dtype that holds it exactly


def copied(values: Tensor, per_token: bool, dtype: torch.dtype | None = None) -> Leaf:
    dense = torch.contiguous_format
    return Leaf(values.to(dtype or values.dtype, memory_format=dense, copy=True), per_token)


def leaves_of(term: Term) -> list[Leaf]:
    """Those with a row for each token come first."""
    found: list[Leaf] = []
    _fold(term, found.append, lambda *_: None, {})
    return sorted(found, key=lambda leaf: not leaf.per_token)


def requires_grad(term: Term | Leaf) -> bool:
    def of_term(term: Term, operands: list[bool]) -> bool:
        return term.differentiable and any(operands)

    return bool(_fold(term, lambda leaf: leaf.values.requires_grad, of_term, {}))


def of_tokens(term: Term, choose: Callable[[Tensor], Tensor]) -> Term:
    """Return `term` for the tokens that `choose` takes from a tensor with a row for each."""

    def of_leaf(leaf: Leaf) -> Leaf:
        return (
            Leaf(choose(leaf.values).flatten(0, -2).contiguous(), True) if leaf.per_token else leaf
        )

    def of_term(term: Term, operands: list[Any]) -> Term:
        return Term(term.function, operands, term.autocast_dtype, term.differentiable, term.widens)

    chosen: Term = _fold(term, of_leaf, of_term, {})
    return chosen


def evaluate(term: Term, values: Mapping[Leaf, Tensor] | None = None) -> Tensor:
    """Compute `term`, with `values` in place of some leaves' own."""

    def of_term(term: Term, operands: list[Tensor]) -> Tensor:
        grad = torch.is_grad_enabled() and term.differentiable
        with torch.set_grad_enabled(grad), graphs.autocast(operands[0].device, term.autocast_dtype):
            return term.function(*operands)

    result: Tensor = _fold(term, lambda leaf: (values or {}).get(leaf, leaf.values), of_term, {})
    return result


def map_tiles(function: Callable[..., Any], term: Term, size: int, *beside: Tensor) -> list[Any]:
    """Return `function(tile of term, *tiles of beside)` for each `size` tokens."""
    leaves = leaves_of(term)
    per_token = [leaf for leaf in leaves if leaf.per_token]

    def run(*tile: Tensor) -> Any:
        values = dict(zip(per_token, tile, strict=False))
        return function(evaluate(term, values), *tile[len(per_token) :])

    shared = [leaf.values for leaf in leaves[len(per_token) :]]
    return run_tiles(run, [*(leaf.values for leaf in per_token), *beside], size, weights=shared)


def _fold(
    node: Term | Leaf,
    of_leaf: Callable[[Leaf], Any],
    of_term: Callable[[Term, list[Any]], Any],
    done: dict[Term | Leaf, Any],
) -> Any:
    """Visit each node once, after its operands."""
    if node not in done:
        if isinstance(node, Leaf):
            done[node] = of_leaf(node)
        else:
            done[node] = of_term(node, [_fold(x, of_leaf, of_term, done) for x in node.operands])
    return done[node]
