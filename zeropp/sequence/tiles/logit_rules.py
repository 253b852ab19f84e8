"""The operations that lazy logits answer without being made whole: see Note [Lazy logits].

Each rule first tries the call on a sample with no tokens, which gives the dtype of the result, and
raises whatever torch would.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.sequence.tiles import graphs, losses, terms
from zeropp.sequence.tiles.lazy_logits import RULES, Head, LazyLogits
from zeropp.sequence.tiles.terms import Leaf, Term

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow")
_ELEMENT_WISE = [
    *_ARITHMETIC,
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *("true_divide", "neg", "__neg__", "abs", "square", "exp", "log", "tanh", "sigmoid", "clone"),
    *("clamp", "clip", "clamp_min", "clamp_max", "masked_fill", "where", "nan_to_num"),
]
_CASTS = ["to", "type", "type_as", "float", "half", "bfloat16", "double", "cpu", "cuda"]
_ALONG_CLASSES = ["softmax", "log_softmax"]
_REDUCTIONS = ["sum", "mean", "logsumexp", "max", "min", "amax", "amin", "argmax", "argmin"]


def linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, sample: Tensor, head: Head
) -> Tensor:
    """Return `linear(hidden, weight, bias)`, computed in the dtype of `sample`, as lazy logits."""
    leaves = [terms.copied(hidden.flatten(0, -2), True, sample.dtype)]
    leaves += [terms.copied(x, False, sample.dtype) for x in (weight, bias) if x is not None]
    term = Term(torch.nn.functional.linear, leaves)
    return LazyLogits.of(term, (*hidden.shape[:-1], len(weight)), sample, head)


def _sample(logits: LazyLogits) -> Tensor:
    return torch.empty(0, logits.shape[-1], dtype=logits.dtype, device=logits.device)


def _recorded(
    function: Callable[..., Tensor],
    operands: list[Term | Leaf],
    logits: LazyLogits,
    sample: Tensor,
    widens: bool = False,
) -> Tensor:
    """Return lazy logits in the shape of `logits`, computed in the modes that are on now."""
    modes = graphs.autocast_dtype(logits.device), torch.is_grad_enabled()
    return LazyLogits.of(
        Term(function, operands, *modes, widens), logits.shape, sample, logits.head
    )


def _element_wise(func: Any, args: _Args, kwargs: _Kwargs) -> Any:
    flat, structure = torch_private.tree_flatten((args, kwargs))
    places = [place for place, each in enumerate(flat) if isinstance(each, Tensor)]
    tensors = [flat[place] for place in places]
    logits = next(each for each in tensors if isinstance(each, LazyLogits))
    operands = [_operand(each, logits) for each in tensors]
    if None in operands:
        return NotImplemented
    constants = [None if isinstance(each, Tensor) else each for each in flat]

    def function(*values: Tensor) -> Any:
        given = dict(zip(places, values, strict=True))
        flat = [given.get(place, each) for place, each in enumerate(constants)]
        args, kwargs = torch_private.tree_unflatten(flat, structure)
        return func(*args, **kwargs)

    samples = [
        (x.values[:0] if x.per_token else x.values) if isinstance(x, Leaf) else _sample(tensor)
        for x, tensor in zip(operands, tensors, strict=True)
    ]
    with torch.no_grad():
        sample = function(*samples)
    if not isinstance(sample, Tensor):
        return NotImplemented
    return _recorded(function, [each for each in operands if each], logits, sample)


def _operand(tensor: Tensor, logits: LazyLogits) -> Term | Leaf | None:
    """Return None for a tensor that is as large as the logits, or would change their shape."""
    if isinstance(tensor, LazyLogits):
        return tensor.term() if tensor.shape == logits.shape else None
    sizes = zip(reversed(tensor.shape), reversed(logits.shape), strict=False)
    if tensor.dim() > logits.dim() or any(size not in (1, theirs) for size, theirs in sizes):
        return None
    if tensor.shape[:-1].numel() == 1:
        return terms.copied(tensor.reshape(tensor.shape[-1:]), False)
    if tensor.shape[-1] == 1:
        return terms.copied(tensor.expand(*logits.shape[:-1], 1).reshape(-1, 1), True)
    return None


def _cast(func: Any, args: _Args, kwargs: _Kwargs) -> Any:
    tensors = torch_private.tree_map_only(LazyLogits, _sample, (args, kwargs))
    logits, result = args[0], func(*tensors[0], **tensors[1])
    if not isinstance(logits, LazyLogits) or not isinstance(result, Tensor):
        return result  # the logits only lent their dtype, or were asked for it
    if result is tensors[0][0]:
        return logits
    if result.device != logits.device or (term := logits.term()) is None:
        return NotImplemented
    dtype = result.dtype
    widens = dtype == torch.float32 and logits.dtype in (torch.bfloat16, torch.float16)
    return _recorded(lambda rows: rows.to(dtype, copy=True), [term], logits, result, widens)


def _along_classes(func: Any, args: _Args, kwargs: _Kwargs, position: int = 1) -> Any:
    """If `func` works along the last dimension, return its term, and it as a function of rows."""
    logits, key = args[0] if args else None, "axis" if "axis" in kwargs else "dim"
    dim = args[position] if len(args) > position else kwargs.get(key, -1 if position == 2 else None)
    last = type(dim) is int and isinstance(logits, LazyLogits) and dim in (-1, logits.dim() - 1)
    if not last or (term := args[0].term()) is None:
        return None, None
    rest, options = list(args[1:]), dict(kwargs)
    if len(args) > position:
        rest[position - 1] = -1
    else:
        options[key] = -1
    return term, lambda rows: func(rows, *rest, **options)


def _softmax(func: Any, args: _Args, kwargs: _Kwargs) -> Any:
    term, function = _along_classes(func, args, kwargs)
    if term is None:
        return NotImplemented
    return _recorded(function, [term], args[0], function(_sample(args[0])))


def _reduce(func: Any, args: _Args, kwargs: _Kwargs) -> Any:
    name = func.__name__
    if name in ("sum", "mean") and len(args) == 1 and not kwargs and args[0].is_floating_point():
        wide = torch.promote_types(args[0].dtype, torch.float32)
        return func(func(args[0], -1, dtype=wide)).to(func(_sample(args[0])).dtype)
    term, function = _along_classes(func, args, kwargs, position=2 if name == "topk" else 1)
    return NotImplemented if term is None else _by_tiles(function, term, args[0])


def _gather(func: Any, args: _Args, kwargs: _Kwargs) -> Any:
    given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
    logits, index = given["input"], given["index"]
    term, _ = _along_classes(func, (logits, given["dim"]), {})
    if term is None or len(given) > 3 or index.shape[:-1] != logits.shape[:-1]:
        return NotImplemented
    rows = index.flatten(0, -2).clone()
    return _by_tiles(lambda tile, chosen: tile.gather(-1, chosen), term, logits, rows)


def _by_tiles(function: Callable[..., Any], term: Term, logits: LazyLogits, *beside: Tensor) -> Any:
    def join(*tiles: Tensor) -> Tensor:
        logits.head.bypassed |= tiles[0].requires_grad
        return torch.cat(tiles).view(*logits.shape[:-1], *tiles[0].shape[1:])

    tiles = terms.map_tiles(function, term, logits.head.tile_tokens, *beside)
    return torch_private.tree_map(join, *tiles)


def _index(func: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """Choose tokens by a mask or by their numbers."""
    logits, key = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
    if not isinstance(logits, LazyLogits) or not _spares_last_dimension(key, logits.dim()):
        return NotImplemented
    if (term := logits.term()) is None:
        return NotImplemented
    shapes = []

    def choose(rows: Tensor) -> Tensor:
        chosen = rows.view(*logits.shape[:-1], -1)[key]
        shapes.append(chosen.shape[:-1])
        return chosen[None]

    term = terms.of_tokens(term, choose)
    if not torch.is_grad_enabled():
        term = Term(Tensor.detach, [term], differentiable=False)
    return LazyLogits.of(term, (*shapes[0], logits.shape[-1]), logits, logits.head)


def _spares_last_dimension(key: _Args, dims: int) -> bool:
    if not all(x is Ellipsis or isinstance(x, Tensor | slice) or type(x) is int for x in key):
        return False
    if key[-1] is Ellipsis or not any(each is Ellipsis for each in key):
        masks = [x for x in key if isinstance(x, Tensor) and x.dtype in (torch.bool, torch.uint8)]
        if sum(x is not Ellipsis for x in key) + sum(x.dim() - 1 for x in masks) < dims:
            return True
    return isinstance(key[-1], slice) and key[-1] == slice(None)


def _cross_entropy(func: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """torch passes on the first two arguments by position, and all the others by name."""
    (logits, labels), options = args, dict(kwargs)
    if not isinstance(logits, LazyLogits) or labels.dtype != torch.int64:
        return NotImplemented
    if options.pop("size_average") is not None or options.pop("reduce") is not None:
        return NotImplemented
    logits = cast(LazyLogits, logits.movedim(1, -1))
    if labels.shape != logits.shape[:-1] or (term := logits.term()) is None:
        return NotImplemented
    dtype = func(_sample(logits), labels.flatten()[:0], **options).dtype
    loss = losses.cross_entropy(term, labels.flatten(), logits.head.tile_tokens, **options)
    logits.head.bypassed |= loss.requires_grad
    return (loss.view(labels.shape) if loss.dim() else loss).to(dtype)


RULES.update(
    **dict.fromkeys(_ELEMENT_WISE, _element_wise),
    **dict.fromkeys(_CASTS, _cast),
    **dict.fromkeys(_ALONG_CLASSES, _softmax),
    **dict.fromkeys([*_REDUCTIONS, "topk"], _reduce),
    gather=_gather,
    __getitem__=_index,
    cross_entropy=_cross_entropy,
)
