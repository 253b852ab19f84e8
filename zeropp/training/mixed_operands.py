"""How to cast the operands of the operations that refuse a mix of precisions.

Note [Mixed operands]
A 16-bit model keeps its fp32 buffers, so its code meets both dtypes: in `x @ self.basis`, or when
`x + self.table`, which is fp32, reaches a layer. Most operations promote their operands, and are
left alone. For those that would raise, on the CPU or on CUDA:
1. One that writes into a tensor casts the others to that tensor's dtype.
2. A product, such as a convolution or attention, runs in its parameter's dtype, or else in the
   narrowest one.
3. Any other runs in the widest one.
`torch.autocast` chooses alike, but cannot stand in for this. It also narrows a product of two fp32
operands, such as positions and rotary frequencies, and it does not cover BatchNorm.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_Arguments = tuple[Sequence[Any], dict[str, Any]]
_Rule = Callable[[Any, Sequence[Any], dict[str, Any]], _Arguments]

# By name, which is the same for `torch.mm`, `Tensor.mm` and `torch.ops.aten.mm`.
_PRODUCTS = """
    linear bilinear matmul __matmul__ __rmatmul__ linalg_matmul mm bmm mv dot vdot inner einsum
    tensordot addmm addbmm baddbmm addmv addr linalg_vecdot linalg_multi_dot chain_matmul
    grouped_mm _grouped_mm spmm smm hspmm dsmm _sparse_mm _sparse_addmm
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution conv_tbc
    prelu embedding_bag lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention multi_head_attention_forward linear_cross_entropy
"""
_OTHERS = """
    layer_norm native_layer_norm group_norm native_group_norm rms_norm
    lerp cross linalg_cross cdist grid_sample grid_sampler heaviside
    complex polar allclose isclose meshgrid cartesian_prod stft
    index_add index_copy index_put index_reduce put masked_scatter
    scatter scatter_add scatter_reduce
    cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits
    mse_loss smooth_l1_loss huber_loss soft_margin_loss multi_margin_loss
"""


def _floats(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += _floats(value)
        elif isinstance(value, Tensor) and value.dtype.is_floating_point:
            found.append(value)
    return found


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    if type(value) is dict:
        return {name: cast_floats(each, dtype) for name, each in value.items()}
    if type(value) is nn.utils.rnn.PackedSequence:
        return value.to(dtype)
    if type(value) in (list, tuple):
        return type(value)([cast_floats(each, dtype) for each in value])
    if isinstance(value, Tensor) and value.dtype.is_floating_point and value.dtype != dtype:
        return value.to(dtype)
    return value


def _unify(
    choose: Callable[[list[Tensor]], torch.dtype],
    func: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> _Arguments:
    operands = _floats([*args, *kwargs.values()])
    if all(operand.dtype == operands[0].dtype for operand in operands):
        return args, kwargs
    if any(operand.dtype.itemsize == 1 for operand in operands):  # 8-bit floats mix on purpose
        return args, kwargs
    dtype = choose(operands) if kwargs.get("out") is None else _floats([kwargs["out"]])[0].dtype
    return cast_floats(args, dtype), cast_floats(kwargs, dtype)


def _of_target(operands: list[Tensor]) -> torch.dtype:
    return operands[0].dtype


def _of_product(operands: list[Tensor]) -> torch.dtype:
    params = [operand for operand in operands if isinstance(operand, nn.Parameter)]
    dtypes = [operand.dtype for operand in params or operands]
    return sorted(dtypes, key=lambda dtype: dtype.itemsize)[0]


def _widest(operands: list[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, [operand.dtype for operand in operands])


def _follow_statistics(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Arguments:
    """BatchNorm writes its running statistics, so the weight and bias get their dtype.

    The input may be narrower, and then so is the output. It may not be wider.
    """
    first = 3 if func in (torch.batch_norm, torch.instance_norm) else 1  # 1 in `nn.functional`
    written = [*args[first : first + 2], kwargs.get("running_mean"), kwargs.get("running_var")]
    dtype = _widest(_floats(written) or _floats([*args, *kwargs.values()]))
    kept = 1 if args and args[0].dtype.itemsize < dtype.itemsize else 0
    cast_args = (*args[:kept], *cast_floats(args[kept:], dtype))
    return cast_args, cast_floats(kwargs, dtype)


_IN_PLACE = ["__setitem__", *(name + "_" for name in (_PRODUCTS + _OTHERS).split())]
RULES: dict[str, _Rule] = {
    **dict.fromkeys(_IN_PLACE, functools.partial(_unify, _of_target)),
    **dict.fromkeys(_PRODUCTS.split(), functools.partial(_unify, _of_product)),
    **dict.fromkeys(_OTHERS.split(), functools.partial(_unify, _widest)),
    **dict.fromkeys(["batch_norm", "instance_norm"], _follow_statistics),
}
