"""Rule 3 of Note [Sharded tensors]: each rank reduces its piece, and sends one number."""

from typing import Any

import torch
from torch import Tensor

from zeropp.comm.collective import Action
from zeropp.state.sharded import op_kinds
from zeropp.state.sharded.gathered import gathered
from zeropp.state.sharded.op_kinds import Operator, Reduction
from zeropp.state.sharded.tensor import Arguments, ShardedTensor, indices_by_shard_group
from zeropp.torch_private import call_by_names


def _reduce(tensors: list[ShardedTensor], how: Reduction, name: str, details: Any) -> Tensor:
    """Reduce each of `tensors` to one float64, by one all-gather in their shard group."""
    cells, layout = [tensor.cell for tensor in tensors], tensors[0].cell.layout
    shard_group, mesh = layout.shard_group, layout.shard_group.mesh
    subject = Action.AND_MORE(layout.name, len(tensors) - 1) if tensors[1:] else layout.name
    what, own = Action.SUMMARIZE(name, subject), []
    for cell in cells:
        piece = cell.values.read()
        own.append(how.of_piece(piece) if piece.numel() else None)
    found = [number for number in own if number is not None]
    device = found[0].device if found else mesh.world.device
    nothing = torch.full((), how.of_empty_piece, dtype=torch.float64, device=device)
    numbers = torch.stack([nothing if number is None else number for number in own]).double()

    def alone() -> Tensor:
        """Reduce each rank's piece as it would have, which gives the same bits."""
        rows = nothing.to(mesh.world.device).repeat(mesh.shards, len(cells))
        for column, cell in enumerate(cells):
            for shard, piece in cell.layout.all_pieces(cell.pull()):
                rows[shard, column] = how.of_piece(piece)
        return rows

    def together() -> Tensor:
        return shard_group.all_gather(what, numbers)

    return how.of_ranks(shard_group.read(what, cells, together, alone, details))


def reduction(op: Any, operator: Operator, given: Arguments) -> Any:
    tensor, how = given["self"], op_kinds.reduction(op, given)
    if how is None or not tensor.is_dense:
        return gathered(op, operator, given)
    # Run on a one-element tensor, torch checks the arguments and gives the dtype and shape.
    like = call_by_names(
        op, given | {"self": torch.ones([1] * tensor.dim(), dtype=tensor.dtype, device="cpu")}
    )
    name = op.overloadpacket.__name__.removeprefix("linalg_vector_")
    number = _reduce([tensor], how, name, [given.get(key) for key in ("ord", "p")])
    return number.to(tensor.device, like.dtype).view(like.shape)


def foreach_norm(op: Any, operator: Operator, given: Arguments) -> Any:
    tensors, order, dtype = given["self"], given.get("ord", 2), given.get("dtype")
    norms: dict[int, Tensor] = {}
    for indices in indices_by_shard_group(tensors).values():
        own = [tensors[at] for at in indices]
        numbers = _reduce(own, op_kinds.norm(order), "norms", order)
        kinds = {(each.device, dtype or each.dtype) for each in own}
        cast = {kind: numbers.to(*kind).unbind() for kind in kinds}
        for index, (at, each) in enumerate(zip(indices, own, strict=True)):
            norms[at] = cast[each.device, dtype or each.dtype][index]
    return [
        norms[at] if at in norms else torch.linalg.vector_norm(tensor, order, dtype=dtype)
        for at, tensor in enumerate(tensors)
    ]
