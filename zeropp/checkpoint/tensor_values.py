"""Any tensor in a record, as dense tensors of the dtypes that a data file has."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zeropp import torch_private
from zeropp.checkpoint import classes
from zeropp.checkpoint.classes import Unsaveable, exactly
from zeropp.checkpoint.stored import CHUNK, DTYPE_NAMES, DTYPES, checked_shape
from zeropp.errors import CheckpointError
from zeropp.state.parameter import is_absent
from zeropp.state.sharded import on_host

_ALL_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_BY_ROWS = {str(each): each for each in (torch.sparse_csr, torch.sparse_bsr)}
_COMPRESSED = _BY_ROWS | {str(each): each for each in (torch.sparse_csc, torch.sparse_bsc)}


def dtype_name(dtype: torch.dtype) -> str:
    return DTYPE_NAMES.get(dtype, str(dtype))


def dtype_named(name: str) -> torch.dtype:
    return DTYPES.get(name) or _ALL_DTYPES[name]


def without_engine(value: Tensor, gathered: dict[Any, Tensor]) -> Tensor:
    """What `value` would be under DDP. Collective, if it is sharded and not yet in `gathered`."""
    kind = next(each for each in type(value).__mro__ if not _is_ours(each))
    attributes = classes.attributes_of(value)
    own = {
        name: item
        for name, item in attributes.items()
        if not (name.startswith(("ds_", "_zeropp")) or _is_ours(type(item)))
    }
    if kind is type(value) and len(own) == len(attributes):
        return value
    if torch_private.is_wrapper(value):
        return value  # its inner tensors are what an engine shards
    # Tied weights have an entry of their own each in a state dict, and stand for one parameter.
    source = id(value.source if is_absent(value) else value)  # type: ignore[attr-defined]
    if source not in gathered:
        gathered[source] = on_host(value)
    with torch_private.plain_tensor_behaviour():
        plain: Tensor = nn.Parameter.__new__(kind, gathered[source].detach(), False)
    classes.set_attributes(plain, own)
    return plain


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("zeropp.")


def tag_of(tensor: Tensor) -> str:
    """For one of class `Tensor` that has no attributes."""
    if tensor.is_quantized:
        raise Unsaveable("torch has quantized it. Pass its dequantize(), or int_repr() and scales.")
    if tensor.is_meta:
        raise Unsaveable("it is on the meta device, and has no values. Pass its shape and dtype.")
    if tensor.is_nested or tensor.is_mkldnn:
        raise Unsaveable("it is nested or in MKL-DNN's layout. Pass dense tensors.")
    if tensor.layout != torch.strided:
        return "sparse"
    return "tensor" if tensor.dtype in DTYPE_NAMES else "bits"


def split_bits(tensor: Tensor) -> list[Any]:
    flat = tensor.resolve_conj().resolve_neg().contiguous()
    return [tensor.dtype, tensor.shape, flat.as_strided([flat.numel()], [1]).view(torch.uint8)]


def join_bits(parts: list[Any]) -> Tensor:
    dtype, shape = exactly(torch.dtype, parts[0]), checked_shape(exactly(torch.Size, parts[1]))
    if str(dtype).startswith("torch.q"):
        raise ValueError("a quantized tensor has no scale")
    data: Tensor = exactly(Tensor, parts[2])
    return (
        data.view(dtype).view(shape) if data.numel() else data.new_empty(0, dtype=dtype).view(shape)
    )


def split_sparse(tensor: Tensor) -> list[Any]:
    layout = str(tensor.layout)
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return [layout, tensor.shape, tensor.indices(), tensor.values()]
    if layout in _BY_ROWS:
        return [layout, tensor.shape, tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [layout, tensor.shape, tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def join_sparse(parts: list[Any]) -> Tensor:
    """The indices are checked, since torch's kernels would follow wrong ones out of bounds."""
    layout, shape = parts[0], checked_shape(exactly(torch.Size, parts[1]))
    first, second = exactly(Tensor, parts[2]), exactly(Tensor, parts[3])
    if layout == str(torch.sparse_coo):
        return torch.sparse_coo_tensor(
            first, second, shape, device="cpu", check_invariants=True, is_coalesced=True
        )
    values = exactly(Tensor, parts[4])
    return torch.sparse_compressed_tensor(
        first,
        second,
        values,
        shape,
        layout=_COMPRESSED[layout],
        device="cpu",
        check_invariants=True,
    )


# Subclasses that wrap other tensors


def _safe_wrappers() -> dict[str, Any]:
    """Those that their libraries have told torch are safe to load, by full name."""
    kinds = (kind for kind in classes.safe_globals() if hasattr(kind, "__tensor_unflatten__"))
    return {f"{kind.__module__}.{kind.__qualname__}": kind for kind in kinds}


def split_wrapper(value: Any) -> list[Any]:
    name = {kind: name for name, kind in _safe_wrappers().items()}.get(type(value))
    if name is None:
        raise Unsaveable(
            f"loading this {type(value).__qualname__} would run its code. Pass plain tensors, or "
            "give the class to torch.serialization.add_safe_globals."
        )
    inner, context = value.__tensor_flatten__()
    tensors = {each: getattr(value, each) for each in inner}
    parts = [name, tensors, context, value.shape, value.stride()]
    rebuilt = classes.attributes_of(join_wrapper(parts))
    added = {k: v for k, v in classes.attributes_of(value).items() if k not in rebuilt}
    return [*parts, classes.Attributes(added)] if added else parts


def join_wrapper(parts: list[Any]) -> Tensor:
    if parts[0] not in (kinds := _safe_wrappers()):
        raise CheckpointError(
            f"This checkpoint holds a {parts[0]!s:.200}. Import the library that has that class, "
            "or pass load_optimizer_states=False."
        )
    tensor: Tensor = kinds[parts[0]].__tensor_unflatten__(*parts[1:5])
    for attributes in parts[5:]:
        classes.set_attributes(tensor, attributes)
    return tensor


# Tensors that share memory


@dataclasses.dataclass
class Dense:
    """A dense tensor in a record, whose JSON is known once all the others have been seen."""

    tensor: Tensor
    json: Any = None

    @property
    def start(self) -> int:
        return int(self.tensor.storage_offset())

    @property
    def stop(self) -> int:
        steps = zip(self.tensor.shape, self.tensor.stride())
        return self.start + 1 + sum((size - 1) * stride for size, stride in steps)


def lay_out(dense: list[Dense]) -> list[Tensor]:
    """Give each its JSON, and return the tensors that are to be written.

    As with `torch.save`, tensors that overlap come back as views of one buffer. But only the range
    that they cover is written, since a parameter is a view of a whole bucket.
    """
    written: list[Tensor] = []
    for run in _overlapping(dense):
        first, index = run[0], len(written)
        span = max(each.stop for each in run) - first.start
        keeps_strides = not first.tensor.is_contiguous() and span == first.tensor.numel()
        if len(run) == 1 and not keeps_strides:
            first.json = {"tensor": index}
            written.append(first.tensor)
            continue
        written.append(first.tensor.as_strided([span], [1], first.start))
        for each in run:
            place = [each.start - first.start, list(each.tensor.shape), list(each.tensor.stride())]
            each.json = {"view": [{"tensor": index}, *place]}
    return written


def _overlapping(dense: list[Dense]) -> Iterator[list[Dense]]:
    by_storage = collections.defaultdict(list)
    for each in dense:
        tensor = each.tensor
        # Empty ones share nothing, and `join_view` would refuse one that is expanded this far.
        shares = tensor.numel() and tensor.numel() <= _most_elements(each.stop - each.start)
        key = (torch_private.storage_id(tensor), tensor.dtype) if shares else id(each)
        by_storage[key].append(each)
    for views in by_storage.values():
        runs: list[list[Dense]] = []
        reach = -1
        for each in sorted(views, key=lambda view: view.start):
            if each.start >= reach:
                runs.append([])
            runs[-1].append(each)
            reach = max(reach, each.stop)
        yield from runs


def _most_elements(span: int) -> int:
    """With a stride of 0, a few bytes could describe a tensor that fills any memory."""
    return max(span, CHUNK)


def join_view(parts: list[Any]) -> Tensor:
    flat: Tensor = exactly(Tensor, parts[0])
    shape, strides = checked_shape(exactly(list, parts[2])), exactly(list, parts[3])
    if math.prod(shape) > _most_elements(flat.numel()):
        raise ValueError("a tensor is larger than its storage")
    return flat.as_strided(shape, strides, flat.storage_offset() + parts[1]).detach()
