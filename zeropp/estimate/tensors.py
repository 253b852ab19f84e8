"""What transformers' styles of tensor parallelism leave to a rank, and what they send.

The real styles need a process group, so this file describes them, and tests compare the two.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zeropp.errors import ConfigError
from zeropp.plan.layout import full_shape
from zeropp.plan.splits import Split
from zeropp.plan.tensors import tensor_plan

_ALL_REDUCE = 2  # it sends as much as two all-gathers


class _Style(NamedTuple):
    splits_outputs: bool  # or else the inputs, which for an embedding are the vocabulary
    joins: bool = False  # whether the layer's caller has all of the features that are split


_STYLES = {
    "colwise": _Style(True),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), _Style(True, joins=True)),
    "rowwise": _Style(False),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), _Style(False, joins=True)),
    "embedding_rowwise": _Style(False),
    "embedding_colwise": _Style(True, joins=True),
}


def can_split(model: nn.Module, size: int) -> bool:
    try:
        tensor_plan(model, size)
    except ConfigError:
        return False
    return True


def _styled(model: nn.Module, plan: dict[str, str]) -> Iterator[tuple[str, Any, _Style]]:
    """Yield each module, or lone parameter, that the `plan` splits."""
    named = dict(model.named_modules()) | dict(model.named_parameters(remove_duplicate=False))
    return ((name, named[name], _STYLES[style]) for name, style in plan.items() if style in _STYLES)


def planned_splits(model: nn.Module, plan: dict[str, str], size: int) -> dict[nn.Parameter, Split]:
    splits = {}
    for _, each, style in _styled(model, plan):
        params = each.parameters(recurse=False) if isinstance(each, nn.Module) else [each]
        # A linear layer's weight is (outputs, inputs), and an embedding's the other way round.
        from_end = 2 if style.splits_outputs != isinstance(each, nn.Embedding) else 1
        for param in params:
            if style.splits_outputs or param is not getattr(each, "bias", None):
                shape = tuple(full_shape(param))
                splits[param] = Split(shape, max(len(shape) - from_end, 0), size)
    return splits


def exchanged_values(model: nn.Module, plan: dict[str, str], compiled: bool) -> int:
    """For a token's forward and backward, with those of an all-reduce counted twice.

    Siblings that split the outputs of inputs of one width, as queries, keys and values do, are
    taken to have the same input. Unless they are `compiled`, its gradient is all-reduced once.
    """
    gathered, summed = 0, {}
    for name, layer, style in _styled(model, plan):
        if isinstance(layer, nn.Embedding):  # whose input has no gradient
            gathered += layer.embedding_dim * style.joins
            summed[name] = layer.embedding_dim * (not style.joins)
        elif isinstance(layer, nn.Linear) and style.splits_outputs:
            gathered += layer.out_features * style.joins
            siblings = f"{name.rpartition('.')[0]} {layer.in_features}"
            summed[name if compiled else siblings] = layer.in_features
        elif isinstance(layer, nn.Linear):
            gathered += layer.in_features * style.joins
            summed[name] = layer.out_features
    return gathered + _ALL_REDUCE * sum(summed.values())


def keep_first_parts(model: nn.Module, plan: dict[str, str], size: int) -> None:
    """Make a `model` on the meta device compute with the shapes of a group's first rank."""
    parts = {
        param: nn.Parameter(param.new_empty(split.shape_of(0)), param.requires_grad)
        for param, split in planned_splits(model, plan, size).items()
    }
    for _, layer, style in _styled(model, plan):
        if style.joins and isinstance(layer, nn.Linear | nn.Embedding):
            _join(layer, style, size)
    for module in model.modules():
        for name, param in list(module.named_parameters(recurse=False)):
            setattr(module, name, parts.get(param, param))


def _join(layer: nn.Linear | nn.Embedding, style: _Style, size: int) -> None:
    if style.splits_outputs:
        width = layer.embedding_dim if isinstance(layer, nn.Embedding) else layer.out_features
        layer.register_forward_hook(lambda _, __, output: _Resized.apply(output, width))
    else:
        width = -(-layer.weight.shape[1] // size)
        layer.register_forward_pre_hook(lambda _, args: _Resized.apply(args[0], width))


class _Resized(torch.autograd.Function):
    """Gathers or slices the last dimension. A gather lands in one buffer, and is then reordered."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, width: int) -> Tensor:
        ctx.shape = tensor.shape
        return tensor.new_empty(*tensor.shape[:-1], width).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_empty(ctx.shape).clone(), None
