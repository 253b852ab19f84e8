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

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.comm.collective import Action
from zeropp.errors import UsageError
from zeropp.state import op_kinds, parameter
from zeropp.state.op_kinds import Kind, Operator, Reduction, aten
from zeropp.state.recipes import Operand, Plain, Recipe, Sharded, key_of
from zeropp.state.shards import Cell, InMemory, Layout, ShardGroup, in_batches
from zeropp.torch_private import call_by_names

_Arguments = dict[str, Any]  # of one call, by their names in the operator's schema


class ShardedTensor(Tensor):
    """See Note [Sharded tensors]."""

    cell: Cell
    __torch_function__ = torch_private.no_torch_function

    @staticmethod
    def of(cell: Cell, shape: Sequence[int], like: Tensor | None = None) -> "ShardedTensor":
        """Wrap all of `cell` in row-major order, or the view of it with the strides of `like`."""
        tensor = torch_private.make_wrapper(ShardedTensor, shape, cell.dtype, cell.device, like)
        tensor.cell = cell
        return tensor

    @property
    def is_dense(self) -> bool:
        """Whether this is a contiguous view of the entire cell, and the cell is still sharded."""
        cell = self.cell
        return (
            cell.whole is None and self.is_contiguous() and self.numel() == cell.layout.span.numel
        )

    def lies_as(self, layout: Layout) -> bool:
        """Whether this tensor is dense, and is cut among the ranks as `layout` says."""
        return self.is_dense and self.cell.layout.matches(layout)

    def full_tensor(self) -> Tensor:
        """The values as a plain tensor."""
        return _view_like(self, self.cell.gather())

    def piece_of(self, tensor: Tensor) -> Tensor:
        """For a native kernel: return the elements of `tensor` that match this rank's piece."""
        return own_piece(tensor, self.cell.layout)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = op_kinds.classify(op)
        rule, given = _RULES[operator.kind], dict(zip(operator.names, args), **kwargs or {})
        if operator.kind not in _USE_VALUES:
            return rule(op, operator, given)
        cells = _cells(list(given.values()))
        if not cells or cells[0].layout.shard_group.stepping:
            return rule(op, operator, given)
        if written := _cells([given.get(name) for name in operator.written]):
            with _editing(written):
                return rule(op, operator, given)
        in_pieces = all(cell.comes_in_pieces() for cell in cells)
        return (rule if in_pieces else _gathered)(op, operator, given)

    # What torch does not send through its dispatcher

    @property
    def data(self) -> Tensor:
        return torch_private.get_data(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape or not self.is_contiguous():
            raise UsageError(
                f"{self.cell.layout.name} is sharded, so its .data cannot be given another shape "
                f"or order: it is {tuple(self.shape)}, and was given {tuple(values.shape)}."
            )
        old = self.cell
        if isinstance(values, ShardedTensor) and values.cell is old and values.is_contiguous():
            return
        old.reshard()
        piece = own_piece(values.detach(), old.layout)
        if old.in_engine:  # it stays the engine's tensor, while its views keep the old values
            self.cell = Cell(old.layout, old.values, old.dtype, old.device, in_engine=True)
            old.leave_engine()
            with _editing([self.cell]):
                self.cell.write(piece)
        else:
            cell = Cell(old.layout, InMemory(piece.clone()), values.dtype, values.device)
            if not old.layout.shard_group.stepping:
                cell.set_key(key_of(old.identity, getattr(values, "cell", old).identity))
            torch_private.set_data(self, ShardedTensor.of(cell, self.shape))
            self.cell = cell

    def data_ptr(self) -> int:
        """Unshard the tensor, since a kernel or a file writer is about to use its memory."""
        return _view_like(self, self.cell.unshard()).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return torch.UntypedStorage(0, device=self.device)  # so it shares memory with nothing

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """On the CPU an array shares the tensor's memory, so writes must pass through it."""
        whole = self.cell.unshard() if self.is_cpu else self.cell.gather()
        return _view_like(self, whole).numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return on_host(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        shard_group = self.cell.layout.shard_group
        if shard_group.stepping:
            return self.detach().clone()
        return parameter.copy_from_host(
            on_host(self), self.device, shard_group.mesh, False
        ).detach()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.dim() else format(repr(self), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        """Show no values, so that a debugger or a log line sends nothing."""
        name = self.cell.layout.name
        return f"ShardedTensor({name}, shape={tuple(self.shape)}, dtype={self.dtype})"


def on_host(tensor: Tensor) -> Tensor:
    """The values of a sharded tensor or a stage-3 weight, gathered into host memory."""
    if isinstance(tensor, ShardedTensor):
        return tensor.full_tensor().to("cpu", copy=True)
    return parameter.read(tensor).cpu() if parameter.is_absent(tensor) else tensor


def unsharded(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor


def own_piece(tensor: Tensor, layout: Layout) -> Tensor:
    """Return the elements of `tensor` that `layout` gives to this rank.

    Collective if `tensor` is sharded in another way.
    """
    if isinstance(tensor, ShardedTensor):
        if tensor.lies_as(layout):
            return tensor.cell.values.read()
        tensor = tensor.full_tensor()
    return tensor.reshape(-1)[layout.own]


def from_piece(
    piece: Tensor, layout: Layout, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Wrap this rank's `piece` as a sharded tensor, or as a plain one if nothing is sharded."""
    if layout.is_sharded:
        return ShardedTensor.of(Cell(layout, InMemory(piece), dtype, device), shape)
    return piece.to(device, dtype).view(shape)


def _view_like(tensor: Tensor, flat: Tensor) -> Tensor:
    offset: Any = flat.storage_offset() + tensor.storage_offset()
    return flat.as_strided(tensor.shape, tensor.stride(), offset)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _cells(value: Any) -> list[Cell]:
    return [tensor.cell for tensor in _tensors(value) if isinstance(tensor, ShardedTensor)]


@contextlib.contextmanager
def _editing(cells: list[Cell]) -> Iterator[None]:
    by_group: dict[ShardGroup, list[Cell]] = {}
    for cell in dict.fromkeys(cells):
        if cell.in_engine:
            by_group.setdefault(cell.layout.shard_group, []).append(cell)
    with contextlib.ExitStack() as stack:
        for shard_group, own in by_group.items():
            stack.enter_context(shard_group.editing(own))
        yield


# Rule 1


class _Call:
    """One element-wise call on pieces. A foreach call has one for each index of its lists."""

    def __init__(self, lead: ShardedTensor, operands: list[Tensor], targets: list[Any]) -> None:
        """All `operands`, and the result, are cut like `lead`. `targets` are the written ones."""
        self.lead, self._operands, self._targets = lead, operands, targets
        self._pieces: dict[int, Tensor] = {}
        self._gathered: dict[int, Tensor] = {}  # the operands that are sharded unlike `lead`
        self._op: Any = None  # with the arguments below, if the results are to have recipes
        self._arguments: _Arguments = {}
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

    def remember(self, op: Any, given: _Arguments, pieces: _Arguments, written: list[str]) -> None:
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

    def wrap(self, piece: Tensor, given: _Arguments, index: int = 0) -> Tensor:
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


def _elementwise(op: Any, operator: Operator, given: _Arguments) -> Any:
    written = [name for name in operator.names if name in operator.written and name in given]
    targets = _tensors([given[name] for name in written])
    call = _Call.of(_tensors(list(given.values())), targets)
    moves = call and _device(given.get("device")) not in (None, call.lead.device)
    if call is None or (moves and op is aten._to_copy.default):  # `.cpu()` gives a plain tensor
        return _gathered(op, operator, given)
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


def _foreach(op: Any, operator: Operator, given: _Arguments) -> Any:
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
            found = _gathered(op, operator, part)
        results += found or []
    if op is op_kinds.UNSCALE:  # an Inf in any rank's piece must skip the step on all
        for shard_group in _indices_by_shard_group(given["self"]):
            found_inf = shard_group.all_gather(Action.FIND_INF(), given["found_inf"].view(1))
            given["found_inf"].copy_(found_inf.max())
    return None if written else results


def _foreach_on_pieces(
    op: Any, given: _Arguments, lists: list[str], written: list[str], calls: list[_Call]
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


def _at_index(arguments: _Arguments, at: int) -> _Arguments:
    """Return the arguments of a foreach call for only one index of its lists."""

    def cut(name: str, value: Any) -> Any:
        return value[at : at + 1] if name == "scalars" or isinstance(value, list | tuple) else value

    return {name: cut(name, value) for name, value in arguments.items()}


def _indices_by_shard_group(tensors: Sequence[Tensor]) -> dict[ShardGroup, list[int]]:
    """Return the indices of the dense sharded `tensors`, for each engine's shard group."""
    indices: dict[ShardGroup, list[int]] = {}
    for at, tensor in enumerate(tensors):
        if isinstance(tensor, ShardedTensor) and tensor.is_dense:
            indices.setdefault(tensor.cell.layout.shard_group, []).append(at)
    return indices


# Rule 2


def _on_meta(op: Any, given: _Arguments) -> Any:
    """Run a view operator on a meta tensor, to learn the result's shape, strides and offset."""
    tensor = given["self"] if "self" in given else given["input"]
    flat = torch.empty(tensor.cell.layout.span.numel, dtype=tensor.dtype, device="meta")
    return call_by_names(
        op, {n: _view_like(tensor, flat) if v is tensor else v for n, v in given.items()}
    )


def _view(op: Any, operator: Operator, given: _Arguments) -> Any:
    tensor = given[operator.names[0]]
    if op in (aten.detach.default, aten.alias.default):
        return ShardedTensor.of(tensor.cell, tensor.shape, tensor)
    views = _on_meta(op, given)
    if any(
        view.dtype != tensor.dtype or view.is_conj() or view.is_neg() for view in _tensors(views)
    ):
        # A view that reinterprets the elements, as another dtype say, cannot share the pieces.
        return call_by_names(
            op, given | {operator.names[0]: _view_like(tensor, tensor.cell.unshard())}
        )
    return torch_private.tree_map_only(
        Tensor, lambda view: ShardedTensor.of(tensor.cell, view.shape, view), views
    )


def _view_in_place(op: Any, operator: Operator, given: _Arguments) -> Any:
    tensor = given["self"]
    if not isinstance(tensor, ShardedTensor):
        return _gathered(op, operator, given)
    if op is aten.set_.source_Tensor:
        tensor.data = given["source"]
        return tensor
    view = _on_meta(op, given)
    if view.numel() > tensor.cell.layout.span.numel:
        raise UsageError(f"{tensor.cell.layout.name} is sharded, so it cannot grow. Copy it first.")
    torch_private.set_data(tensor, ShardedTensor.of(tensor.cell, view.shape, view))
    return tensor


# Rule 3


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
            whole, span = cell.pull(), cell.layout.span
            for shard in span.shards_holding(mesh.shards):
                elements = span.within(shard, mesh.shards)
                rows[shard, column] = how.of_piece(whole[elements.start : elements.stop])
        return rows

    def together() -> Tensor:
        return shard_group.all_gather(what, numbers)

    return how.of_ranks(shard_group.read(what, cells, together, alone, details))


def _reduction(op: Any, operator: Operator, given: _Arguments) -> Any:
    tensor, how = given["self"], op_kinds.reduction(op, given)
    if how is None or not tensor.is_dense:
        return _gathered(op, operator, given)
    # Run on a one-element tensor, torch checks the arguments and gives the dtype and shape.
    like = call_by_names(
        op, given | {"self": torch.ones([1] * tensor.dim(), dtype=tensor.dtype, device="cpu")}
    )
    name = op.overloadpacket.__name__.removeprefix("linalg_vector_")
    number = _reduce([tensor], how, name, [given.get(key) for key in ("ord", "p")])
    return number.to(tensor.device, like.dtype).view(like.shape)


def _foreach_norm(op: Any, operator: Operator, given: _Arguments) -> Any:
    tensors, order, dtype = given["self"], given.get("ord", 2), given.get("dtype")
    norms: dict[int, Tensor] = {}
    for indices in _indices_by_shard_group(tensors).values():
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


# Rule 4


def _gathered(op: Any, operator: Operator, given: _Arguments) -> Any:
    def cells(is_written: bool) -> list[Cell]:
        return _cells([v for n, v in given.items() if (n in operator.written) == is_written])

    read, written = cells(False), cells(True)
    wholes = {
        cell: cell.gather(own_only=operator.keeps_places and cell not in read)
        for cell in dict.fromkeys([*written, *read])
    }
    originals: dict[int, Tensor] = {}  # an in-place operator must return the one that it was given

    def plain(tensor: ShardedTensor) -> Tensor:
        view = _view_like(tensor, wholes[tensor.cell])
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


# Operators that need no rule of their own


def _composite(op: Any, operator: Operator, given: _Arguments) -> Any:
    if op is aten.dot.default:
        return (given["self"] * given["tensor"]).sum()
    return call_by_names(op, given, decompose=True)


def _needs_no_values(op: Any, operator: Operator, given: _Arguments) -> Any:
    def blank(tensor: Tensor) -> Tensor:
        return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)

    return call_by_names(op, torch_private.tree_map_only(ShardedTensor, blank, given))


def _random_like(op: Any, operator: Operator, given: _Arguments) -> Any:
    """Draw the whole tensor on each rank, so that one seed gives the numbers of one process."""
    tensor, whole = given["self"], _needs_no_values(op, operator, given)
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


_USE_VALUES = {Kind.ELEMENTWISE, Kind.FOREACH, Kind.REDUCTION, Kind.FOREACH_NORM, Kind.OTHER}
_RULES: dict[Kind, Callable[[Any, Operator, _Arguments], Any]] = {
    Kind.ELEMENTWISE: _elementwise,
    Kind.FOREACH: _foreach,
    Kind.VIEW: _view,
    Kind.VIEW_IN_PLACE: _view_in_place,
    Kind.REDUCTION: _reduction,
    Kind.FOREACH_NORM: _foreach_norm,
    Kind.OTHER: _gathered,
    Kind.COMPOSITE: _composite,
    Kind.NEEDS_NO_VALUES: _needs_no_values,
    Kind.RANDOM_LIKE: _random_like,
}


def _before_data_is_set(tensor: Tensor, values: Tensor) -> None:
    """Before `plain.data = sharded`, gather the sharded tensor, so that it has memory to take."""
    if isinstance(values, ShardedTensor) and not isinstance(tensor, ShardedTensor):
        torch_private.set_data(values, values.full_tensor())


torch_private.allow_foreach(ShardedTensor)
torch_private.watch_subclass_data(_before_data_is_set)
