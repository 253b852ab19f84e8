"""A tensor that has its true shape, and of which each rank holds one flat piece.

Note [Sharded tensors]
Gradients, optimizer state, and the masters that an unknown optimizer steps are of this type, so
ordinary PyTorch code gets PyTorch's results on them. An operation follows one of four rules:
1. Element-wise work runs on the pieces. A plain operand is cut to match, and nothing is sent.
2. A view shares the piece of the tensor that it came from, so writes pass through it.
3. A reduction of the whole tensor runs on the pieces, and each rank sends one number. The
   reductions of one `_foreach` call share a message.
4. Anything else gathers its operands, gives a plain tensor, and puts back what it wrote.
The choice of rule never depends on the rank. Rule 1 assumes that a plain operand is the same on all
ranks. Inside an autograd graph it is not, so there rule 4 applies. A rank that comes to rule 3 or 4
alone pulls the whole operands: see Note [Recipes].
DTensor cannot serve here: it cuts along a dimension, and our pieces are ranges of a flat buffer.
"""

from zeropp.state.sharded import elementwise, gathered, reductions, views
from zeropp.state.sharded.op_kinds import Kind
from zeropp.state.sharded.tensor import (
    RULES,
    ShardedTensor,
    from_piece,
    on_host,
    own_piece,
    unsharded,
)

__all__ = ["ShardedTensor", "from_piece", "on_host", "own_piece", "unsharded"]

RULES.update(
    {
        Kind.ELEMENTWISE: elementwise.elementwise,
        Kind.FOREACH: elementwise.foreach,
        Kind.VIEW: views.view_of,
        Kind.VIEW_IN_PLACE: views.view_in_place,
        Kind.REDUCTION: reductions.reduction,
        Kind.FOREACH_NORM: reductions.foreach_norm,
        Kind.OTHER: gathered.gathered,
        Kind.COMPOSITE: gathered.composite,
        Kind.NEEDS_NO_VALUES: gathered.needs_no_values,
        Kind.RANDOM_LIKE: gathered.random_like,
    }
)
