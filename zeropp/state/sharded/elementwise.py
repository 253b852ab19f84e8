"""Rule 1 of Note [Sharded tensors]: element-wise operators run on the pieces."""

from typing import Any

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.comm.collective import Action
from zeropp.state.recipes import Operand, Plain, Recipe, Sharded
from zeropp.state.sharded import op_kinds
from zeropp.state.sharded.gathered import gathered
from zeropp.state.sharded.op_kinds import Operator, aten
from zeropp.state.sharded.tensor import (
    Arguments,
    ShardedTensor,
    from_piece,
    indices_by_shard_group,
    own_piece,
    tensors_in,
    unsharded,
)
from zeropp.state.shards import in_batches
from zeropp.torch_private import call_by_names


class _Call:
    """One element-wise call on pieces. A foreach call has one for each index of its lists."""

    def __init__(self, lead: ShardedTensor, operands: list[Tensor], targets: list[Any]) -> None:
        """All `operands`, and the result, are cut like `lead`. `targets` are the written ones."""
        self.lead, self._operands, self._targets = lead, operands, targets
        self._pieces: dict[int, Tensor] = {}
        self._gathered: dict[int, Tensor] = {}  # the operands that are sharded unlike `lead`
        self._op: Any = None  # with the arguments below, if the results are to have recipes
        self._arguments: Arguments = {}
        self._written: list[str] = []

    @staticmethod
    def of(operands: list[Tensor], targets: list[Tensor]) -> "_Call | None":
        """Return the call on pieces, or None if the operands have to be gathered."""
        plain = [each for each in operands if not _is_sharded(each)]
        if plain and (_is_in_graph(plain) or not all(map(_is_sharded, targets))):
            return None
        shape = operands[0].shape
        if any(each.dim() and each.shape != shape for each in operands):
            shape = torch.broadcast_shapes(*(each.shape for each in operands))
        for lead in targets[:1] or operands:
            if isinstance(lead, ShardedTensor) and lead.is_dense and lead.shape == shape:
                call = _Call(lead, operands, targets)
                return call if all(map(call._is_aligned, targets)) else None
        return None

    def _is_aligned(self, tensor: Tensor) -> bool:
        lead = self.lead
        return tensor is lead or (
            isinstance(tensor, ShardedTensor)
            and tensor.shape == lead.shape
            and tensor.lies_as(lead.cell.layout)
        )

    def piece(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._pieces:
            self._pieces[id(tensor)] = self._cut(tensor)
        return self._pieces[id(tensor)]

    def _cut(self, tensor: Tensor) -> Tensor:
        lead = self.lead
        if tensor is lead:
            return lead.cell.values.read()
        if isinstance(tensor, ShardedTensor) and not self._is_aligned(tensor):
            tensor = self._gathered.setdefault(id(tensor), tensor.full_tensor())
        like = self.piece(lead)
        if not (tensor.dim() or isinstance(tensor, ShardedTensor)):
            return tensor if tensor.is_cpu else tensor.to(like.device)
        piece = own_piece(
            tensor if self._is_aligned(tensor) else tensor.expand(lead.shape), lead.cell.layout
        )
        # A 16-bit gradient is summed in fp32, and work on it stays in fp32.
        return piece.to(like.device, like.dtype if tensor.dtype == lead.dtype else tensor.dtype)

    def remember(self, op: Any, given: Arguments, pieces: Arguments, written: list[str]) -> None:
        """Before the call: note it for the recipes of its results. See Note [Recipes]."""
        cells = [target.cell for target in self._targets]
        if not (self.lead.cell.layout.shard_group.stepping or (cells and cells[0].in_engine)):
            self._op, self._written = op, written
            self._arguments = {name: self._operand(given[name], pieces[name]) for name in pieces}
        for cell in cells:
            cell.set_key(None)

    def _operand(self, value: Any, piece: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._operand, value, piece))
        if not isinstance(value, Tensor):
            return value
        source: Sharded | Plain
        if self._is_aligned(value):
            source = value.cell.as_operand()  # type: ignore[attr-defined]
        else:
            plain = self._gathered.get(id(value), piece if _is_sharded(value) else value)
            source = self.lead.cell.layout.shard_group.pantry.keep(plain, self.lead.shape)
        return Operand(source, piece.dtype)

    def _note(self, result: Tensor, place: str | int) -> None:
        if self._op is not None and isinstance(result, ShardedTensor) and not result.cell.in_engine:
            device = self.lead.cell.layout.shard_group.mesh.world.device
            recipe, key = Recipe.of(self._op, self._arguments, place, device)
            result.cell.set_key(key, recipe)

    def write_back(self) -> None:
        for target in self._targets:
            target.cell.write(self.piece(target))
        for target, name in zip(self._targets, self._written):
            self._note(target, name)

    def wrap(self, piece: Tensor, given: Arguments, index: int = 0) -> Tensor:
        lead, dtype = self.lead, piece.dtype
        asked_for = [given.get("dtype"), *(each.dtype for each in self._operands if each.dim())]
        if dtype == self.piece(lead).dtype and dtype not in asked_for:
            dtype = lead.dtype
        device = _device(given.get("device")) or lead.device
        result = from_piece(piece, lead.cell.layout, lead.shape, dtype, device)
        self._note(result, index)
        return result


def _is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedTensor)


def _is_in_graph(tensors: list[Tensor]) -> bool:
    """Whether `tensors` may differ between ranks, as activations and local gradients do."""
    is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return is_recorded or torch_private.inside_autograd_node()


def _device(device: torch.device | None) -> torch.device | None:
    return device and torch.empty(0, device=device).device  # "cuda" becomes "cuda:0", say


def elementwise(op: Any, operator: Operator, given: Arguments) -> Any:
    written = [name for name in operator.names if name in operator.written and name in given]
    targets = tensors_in([given[name] for name in written])
    call = _Call.of(tensors_in(list(given.values())), targets)
    moves = call and _device(given.get("device")) not in (None, call.lead.device)
    if call is None or (moves and op is aten._to_copy.default):  # `.cpu()` gives a plain tensor
        return gathered(op, operator, given)
    ignored = ("memory_format",) if moves else ("memory_format", "device")
    pieces = {
        name: call.piece(value) if isinstance(value, Tensor) else value
        for name, value in given.items()
        if name not in ignored
    }
    if op.overloadpacket in op_kinds.COMPARISONS:  # of the values that the script sees
        pieces |= {n: pieces[n].to(v.dtype) for n, v in given.items() if isinstance(v, Tensor)}
    call.remember(op, given, pieces, written)
    result = call_by_names(op, pieces)
    call.write_back()
    if isinstance(result, tuple):
        return tuple(call.wrap(piece, given, index) for index, piece in enumerate(result))
    return targets[0] if targets else call.wrap(result, given)


def foreach(op: Any, operator: Operator, given: Arguments) -> Any:
    lists = {
        name: value for name, value in given.items() if isinstance(value, list | tuple) and value
    }
    of_tensors = [name for name, items in lists.items() if isinstance(items[0], Tensor)]
    written = [name for name in of_tensors if name in operator.written]
    calls = [
        _Call.of([lists[name][at] for name in of_tensors], [lists[name][at] for name in written])
        for at in range(len(lists[of_tensors[0]]))
    ]
    results: list[Any] = []
    sizes = [
        call.lead.numel() // call.lead.cell.layout.shard_group.mesh.shards if call else 0
        for call in calls
    ]
    for batch in (
        in_batches(sizes) if all(calls) else [range(at, at + 1) for at in range(len(calls))]
    ):
        part = given | {name: items[batch.start : batch.stop] for name, items in lists.items()}
        if isinstance(scalars := part.get("scalars"), Tensor):  # one scalar for each index
            part["scalars"] = scalars[batch.start : batch.stop]
        own = [call for at in batch if (call := calls[at])]
        # Drop these calls from the list, so that their pieces are freed batch by batch.
        calls[batch.start : batch.stop] = [None] * len(batch)
        if own:
            found = _foreach_on_pieces(op, part, of_tensors, written, own)
        else:
            found = gathered(op, operator, part)
        results += found or []
    if op is op_kinds.UNSCALE:  # an Inf in any rank's piece must skip the step on all
        for shard_group in indices_by_shard_group(given["self"]):
            found_inf = shard_group.all_gather(Action.FIND_INF(), given["found_inf"].view(1))
            given["found_inf"].copy_(found_inf.max())
    return None if written else results


def _foreach_on_pieces(
    op: Any, given: Arguments, lists: list[str], written: list[str], calls: list[_Call]
) -> Any:
    device = calls[0].piece(calls[0].lead).device
    pieces = dict(given)
    for name, value in given.items():
        if name in lists:
            pieces[name] = [call.piece(tensor) for call, tensor in zip(calls, value, strict=True)]
        elif isinstance(value, Tensor) and name != "scalars":  # one number for all the tensors
            pieces[name] = unsharded(value).to(device)
    for at, call in enumerate(calls):
        call.remember(op, _at_index(given, at), _at_index(pieces, at), written)
    results = call_by_names(op, pieces)
    if op is op_kinds.UNSCALE:
        given["found_inf"].copy_(pieces["found_inf"])
    for call in calls:
        call.write_back()
    return results and [call.wrap(piece, given) for call, piece in zip(calls, results, strict=True)]


def _at_index(arguments: Arguments, at: int) -> Arguments:
    """Return the arguments of a foreach call for only one index of its lists."""

    def cut(name: str, value: Any) -> Any:
        return value[at : at + 1] if name == "scalars" or isinstance(value, list | tuple) else value

    return {name: cut(name, value) for name, value in arguments.items()}
