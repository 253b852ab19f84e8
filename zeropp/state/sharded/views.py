"""Rule 2 of Note [Sharded tensors]: a view shares the piece of its base."""

from typing import Any

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.errors import UsageError
from zeropp.state.sharded.gathered import gathered
from zeropp.state.sharded.op_kinds import Operator, aten
from zeropp.state.sharded.tensor import Arguments, ShardedTensor, tensors_in, view_like
from zeropp.torch_private import call_by_names


def _on_meta(op: Any, given: Arguments) -> Any:
    """Run a view operator on a meta tensor, to learn the result's shape, strides and offset."""
    tensor = given["self"] if "self" in given else given["input"]
    flat = torch.empty(tensor.cell.layout.numel, dtype=tensor.dtype, device="meta")
    return call_by_names(
        op, {n: view_like(tensor, flat) if v is tensor else v for n, v in given.items()}
    )


def view_of(op: Any, operator: Operator, given: Arguments) -> Any:
    tensor = given[operator.names[0]]
    if op in (aten.detach.default, aten.alias.default):
        return ShardedTensor.of(tensor.cell, tensor.shape, tensor)
    views = _on_meta(op, given)
    if any(
        view.dtype != tensor.dtype or view.is_conj() or view.is_neg() for view in tensors_in(views)
    ):
        # A view that reinterprets the elements, as another dtype say, cannot share the pieces.
        return call_by_names(
            op, given | {operator.names[0]: view_like(tensor, tensor.cell.unshard())}
        )
    return torch_private.tree_map_only(
        Tensor, lambda view: ShardedTensor.of(tensor.cell, view.shape, view), views
    )


def view_in_place(op: Any, operator: Operator, given: Arguments) -> Any:
    tensor = given["self"]
    if not isinstance(tensor, ShardedTensor):
        return gathered(op, operator, given)
    if op is aten.set_.source_Tensor:
        tensor.data = given["source"]
        return tensor
    view = _on_meta(op, given)
    if view.numel() > tensor.cell.layout.numel:
        raise UsageError(f"{tensor.cell.layout.name} is sharded, so it cannot grow. Copy it first.")
    torch_private.set_data(tensor, ShardedTensor.of(tensor.cell, view.shape, view))
    return tensor
