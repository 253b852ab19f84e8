"""The type itself, which hands each operator to one of the rules in Note [Sharded tensors]."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.errors import UsageError
from zeropp.state import parameter
from zeropp.state.recipes import key_of
from zeropp.state.sharded import op_kinds
from zeropp.state.sharded.op_kinds import Kind, Operator
from zeropp.state.shards import Cell, InMemory, Layout, ShardGroup

Arguments = dict[str, Any]  # of one call, by their names in the operator's schema
# The rules need this class, so the package's `__init__` fills in their table.
RULES: dict[Kind, Callable[[Any, Operator, Arguments], Any]] = {}
_USE_VALUES = {Kind.ELEMENTWISE, Kind.FOREACH, Kind.REDUCTION, Kind.FOREACH_NORM, Kind.OTHER}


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
        return cell.whole is None and self.is_contiguous() and self.numel() == cell.layout.numel

    def lies_as(self, layout: Layout) -> bool:
        """Whether this tensor is dense, and is cut among the ranks as `layout` says."""
        return self.is_dense and self.cell.layout.matches(layout)

    def full_tensor(self) -> Tensor:
        """The values as a plain tensor."""
        return view_like(self, self.cell.gather())

    def piece_of(self, tensor: Tensor) -> Tensor:
        """For a native kernel: return the elements of `tensor` that match this rank's piece."""
        return own_piece(tensor, self.cell.layout)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = op_kinds.classify(op)
        rule, given = RULES[operator.kind], dict(zip(operator.names, args), **kwargs or {})
        if operator.kind not in _USE_VALUES:
            return rule(op, operator, given)
        cells = cells_in(list(given.values()))
        if not cells or cells[0].layout.shard_group.stepping:
            return rule(op, operator, given)
        if written := cells_in([given.get(name) for name in operator.written]):
            with _editing(written):
                return rule(op, operator, given)
        in_pieces = all(cell.comes_in_pieces() for cell in cells)
        return (rule if in_pieces else RULES[Kind.OTHER])(op, operator, given)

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
        return view_like(self, self.cell.unshard()).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return torch.UntypedStorage(0, device=self.device)  # so it shares memory with nothing

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """On the CPU an array shares the tensor's memory, so writes must pass through it."""
        whole = self.cell.unshard() if self.is_cpu else self.cell.gather()
        return view_like(self, whole).numpy(force=force)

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
    return layout.cut(tensor)


def from_piece(
    piece: Tensor, layout: Layout, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Wrap this rank's `piece` as a sharded tensor, or as a plain one if nothing is sharded."""
    if layout.is_sharded:
        return ShardedTensor.of(Cell(layout, InMemory(piece), dtype, device), shape)
    return piece.to(device, dtype).view(shape)


def view_like(tensor: Tensor, flat: Tensor) -> Tensor:
    offset: Any = flat.storage_offset() + tensor.storage_offset()
    return flat.as_strided(tensor.shape, tensor.stride(), offset)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def cells_in(value: Any) -> list[Cell]:
    return [tensor.cell for tensor in tensors_in(value) if isinstance(tensor, ShardedTensor)]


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


def indices_by_shard_group(tensors: Sequence[Tensor]) -> dict[ShardGroup, list[int]]:
    """Return the indices of the dense sharded `tensors`, for each engine's shard group."""
    indices: dict[ShardGroup, list[int]] = {}
    for at, tensor in enumerate(tensors):
        if isinstance(tensor, ShardedTensor) and tensor.is_dense:
            indices.setdefault(tensor.cell.layout.shard_group, []).append(at)
    return indices


def _before_data_is_set(tensor: Tensor, values: Tensor) -> None:
    """Before `plain.data = sharded`, gather the sharded tensor, so that it has memory to take."""
    if isinstance(values, ShardedTensor) and not isinstance(tensor, ShardedTensor):
        torch_private.set_data(values, values.full_tensor())


torch_private.allow_foreach(ShardedTensor)
torch_private.watch_subclass_data(_before_data_is_set)
