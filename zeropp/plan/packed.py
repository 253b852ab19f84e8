"""Which weights are packed, and which tensors hold their bytes.

Note [Packed weights]
A weight is *plain* if it is an ordinary tensor in fp32, bf16 or fp16. Any other is *packed*:
integers, fp8, fp64, and the quantized weights of bitsandbytes and torchao. Its dtype may say
nothing of its meaning. bitsandbytes can keep four 4-bit codes in a bf16, which then often reads as
NaN, and torchao's int8 weights call themselves bf16. So packed weights are never trained, cast or
sent through a codec.

A packed weight's values lie in one or more ordinary tensors, its *parts*, such as the codes and
their scales. At stage 3 the parts of a unit share one bucket of bytes, and each is a parameter
there like any other, though the model lists only the weight. Below stage 3 they are in no bucket,
and stay whole like buffers.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.plan.layout import full_shape, is_distributed

BYTES = torch.uint8  # the dtype of a bucket of packed weights
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INSIDE = ":"  # separates a wrapper's name from its inner tensor's. Checkpoints depend on it.


class Part(NamedTuple):
    suffix: str  # the part's name is the weight's name plus this
    tensor: Tensor
    why_whole: str | None  # why stage 3 cannot shard the part; None if it can
    holder: Any = None  # the object whose `attribute` it is, unless it is the weight itself
    attribute: str = ""

    @property
    def nbytes(self) -> int:
        return full_shape(self.tensor).numel() * self.tensor.element_size()


def is_plain(param: Tensor) -> bool:
    quantized = is_bitsandbytes(param) or torch_private.is_wrapper(param)
    return param.dtype in _FLOATS and not (quantized or is_distributed(param))


def is_bitsandbytes(param: Tensor) -> bool:
    """Whether `param` is a 4-bit or 8-bit bitsandbytes weight, quantized yet or not."""
    return hasattr(param, "quant_state") or not getattr(param, "has_fp16_weights", True)


def awaits_quantizing(param: Tensor) -> bool:
    """Whether bitsandbytes has yet to quantize `param`: it does so at the move to a device."""
    if hasattr(param, "quant_state"):
        return not getattr(param, "bnb_quantized", True)
    return is_bitsandbytes(param) and param.is_floating_point()


def parts(param: Tensor) -> list[Part]:
    """Return the tensors that hold a packed weight's bytes. A plain weight has none."""
    if is_plain(param):
        return []
    if torch_private.is_wrapper(param):
        return list(_inner_parts(param, ""))
    state = getattr(param, "quant_state", None)
    why = _why_whole(param)
    nested, small = getattr(state, "state2", None), "small tables and scales of quantized weights"
    attached = [  # the names are those of bitsandbytes' state dicts
        (".absmax", why, state, "absmax"),
        (".quant_map", small, state, "code"),
        (".nested_absmax", small, nested, "absmax"),
        (".nested_quant_map", small, nested, "code"),
        (".nested_offset", small, state, "offset"),
        (".SCB", small, param, "SCB"),
    ]
    return [Part("", param, why)] + [
        Part(suffix, tensor, reason, holder, attribute)
        for suffix, reason, holder, attribute in attached
        if isinstance(tensor := getattr(holder, attribute, None), Tensor)
    ]


def _inner_parts(wrapper: Tensor, prefix: str) -> Iterator[Part]:
    for name in torch_private.inner_names(wrapper):
        inner, suffix = getattr(wrapper, name), f"{prefix}{_INSIDE}{name}"
        if torch_private.is_wrapper(inner):
            yield from _inner_parts(inner, suffix)
        else:
            yield Part(suffix, inner, _why_whole(inner), wrapper, name)


def _why_whole(tensor: Tensor) -> str | None:
    if tensor.requires_grad:
        return "they require gradients: freeze them to shard them"
    if tensor.layout != torch.strided or tensor.is_quantized or not tensor.is_contiguous():
        return "only dense, contiguous tensors are sharded"
    return None


def shardable_parts(params: Iterable[Tensor]) -> list[Any]:
    """The tensors that stage 3 puts in buckets of bytes."""
    return [part.tensor for param in params for part in parts(param) if not part.why_whole]


def whole_bytes(params: Iterable[Tensor], resident: bool) -> int:
    """Return the bytes of the parts that are in no bucket: all, if `resident` (below stage 3)."""
    return sum(part.nbytes for p in params for part in parts(p) if resident or part.why_whole)


def with_parts(params: Collection[Tensor]) -> list[Any]:
    """Return `params` and their parts: every tensor that may have a manager on their behalf."""
    return list(dict.fromkeys([*params, *(part.tensor for p in params for part in parts(p))]))


def packed_names(names: Collection[str]) -> set[str]:
    """The entries of a state dict whose names show that they are parts of a quantized weight.

    bitsandbytes saves `weight.absmax` beside a 4-bit `weight`, and no plain tensor has entries
    under it. Beside an 8-bit one it saves `SCB` and `weight_format`.
    """
    given = set(names)
    weights = given & {name.removesuffix(".absmax") for name in names if name.endswith(".absmax")}
    layers = [name.removesuffix("SCB") for name in names if name.endswith("SCB")]
    pairs = [{f"{layer}SCB", f"{layer}weight_format"} for layer in layers]
    return {name for pair in pairs if pair <= given for name in pair} | {
        name
        for name in names
        if _INSIDE in name or weights & {name, name.rsplit(".", 1)[0], name.rsplit(".", 2)[0]}
    }
