"""Rule 4 of Note [Sharded tensors], and the operators that need no rule of their own."""

from typing import Any

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.state.recipes import Operand, Recipe, key_of
from zeropp.state.sharded.op_kinds import Operator, aten
from zeropp.state.sharded.tensor import (
    Arguments,
    ShardedTensor,
    cells_in,
    from_piece,
    own_piece,
    view_like,
)
from zeropp.state.shards import Cell
from zeropp.torch_private import call_by_names


def gathered(op: Any, operator: Operator, given: Arguments) -> Any:
    def cells(is_written: bool) -> list[Cell]:
        return cells_in([v for n, v in given.items() if (n in operator.written) == is_written])

    read, written = cells(False), cells(True)
    wholes = {
        cell: cell.gather(own_only=operator.keeps_places and cell not in read)
        for cell in dict.fromkeys([*written, *read])
    }
    originals: dict[int, Tensor] = {}  # an in-place operator must return the one that it was given

    def plain(tensor: ShardedTensor) -> Tensor:
        view = view_like(tensor, wholes[tensor.cell])
        originals[id(view)] = tensor
        return view

    whole_given = torch_private.tree_map_only(ShardedTensor, plain, given)
    result = call_by_names(op, whole_given)
    if op.namespace == "c10d":
        torch_private.finish_collective(result)
    for cell in dict.fromkeys(written):
        is_keyed = not (cell.in_engine or cell.layout.shard_group.stepping)
        key = key_of(str(op), cell.identity) if is_keyed else None
        cell.set_key(None)
        cell.scatter(wholes[cell])
        cell.set_key(key)
    return torch_private.tree_map_only(Tensor, lambda each: originals.get(id(each), each), result)


def composite(op: Any, operator: Operator, given: Arguments) -> Any:
    if op is aten.dot.default:
        return (given["self"] * given["tensor"]).sum()
    return call_by_names(op, given, decompose=True)


def needs_no_values(op: Any, operator: Operator, given: Arguments) -> Any:
    def blank(tensor: Tensor) -> Tensor:
        return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)

    return call_by_names(op, torch_private.tree_map_only(ShardedTensor, blank, given))


def random_like(op: Any, operator: Operator, given: Arguments) -> Any:
    """Draw the whole tensor on each rank, so that one seed gives the numbers of one process."""
    tensor, whole = given["self"], needs_no_values(op, operator, given)
    if not (isinstance(tensor, ShardedTensor) and tensor.is_dense):
        return whole
    piece = own_piece(whole, tensor.cell.layout).clone()
    result = from_piece(piece, tensor.cell.layout, whole.shape, whole.dtype, whole.device)
    shard_group = tensor.cell.layout.shard_group
    if isinstance(result, ShardedTensor) and not shard_group.stepping:
        drawn = {"self": Operand(shard_group.pantry.keep(whole, whole.shape), whole.dtype)}
        recipe, _ = Recipe.of(aten.clone.default, drawn, 0, whole.device)
        result.cell.set_key(key_of(str(op), tensor.cell.identity), recipe)
    return result
