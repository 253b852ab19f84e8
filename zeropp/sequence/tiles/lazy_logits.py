"""Logits that are computed only as they are read.

Note [Lazy logits]
A tiled head returns a tensor with no memory, which records how it is to be computed. Views of it,
and operations that treat each token alone, such as a soft cap, give more such tensors. Those that
reduce each token's logits, such as the cross-entropy, run a tile at a time. So a model keeps its
own loss code. Any other use computes the logits whole, once, and they then act as a plain tensor.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zeropp import log, torch_private
from zeropp.errors import UsageError
from zeropp.sequence.tiles import graphs, summed, terms
from zeropp.sequence.tiles.terms import Term
from zeropp.state import uses

# A rule is called as `rule(func, args, kwargs)`, and returns NotImplemented for a call that it
# cannot answer without the whole logits. logit_rules.py fills this.
RULES: dict[str, Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]] = {}

_VIEWS = {
    *("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "contiguous", "expand"),
    *("squeeze", "unsqueeze", "transpose", "swapaxes", "permute", "movedim", "detach", "data"),
    *("__getitem__", "narrow", "select", "split", "split_with_sizes", "chunk", "unbind"),
}
_NEEDS_OWN_GRADIENT = {"register_hook", "retain_grad"}
_ADDRESSES_MEMORY = {*uses.MEMORY_QUERIES, "numpy", "__array__", "__dlpack__", "requires_grad_"}


class Head:
    """One call of a head. All that is derived from its logits shares this."""

    def __init__(self, tile_tokens: int) -> None:
        self.tile_tokens = tile_tokens
        self.bypassed = (
            False  # whether some gradient will reach the head without passing its logits
        )


class _Source:
    """Stands for the memory that one lazy tensor and its views share. It is contiguous."""

    def __init__(self, term: Term, like: Tensor, device: torch.device, head: Head) -> None:
        self.term, self.like, self.device, self.head = term, like, device, head
        self.whole: Tensor | None = None
        self.first_node: Any = None  # of `whole`, before any edit in place


class LazyLogits(Tensor):
    source: _Source
    like: Tensor  # on the meta device: where this view lies in its source
    _plain: Tensor | None

    @staticmethod
    def of(term: Term, shape: Any, sample: Tensor, head: Head) -> "LazyLogits":
        """The values of `term` in `shape`, with the dtype and the device of `sample`."""
        like = torch.empty(shape, dtype=sample.dtype, device="meta")
        differentiable = sample.is_floating_point() and terms.requires_grad(term)
        return _view(_Source(term, like, sample.device, head), like, differentiable)

    @property
    def head(self) -> Head:
        return self.source.head

    @property
    def tokens(self) -> int:
        return math.prod(self.like.shape[:-1])

    def term(self) -> Term | None:
        """Return what computes this view, or None unless its rows lie inside its source's."""
        like, term, width = self.like, self.source.term, self.source.like.shape[-1]
        if like.dim() < 1 or not like.numel() or (like.stride(-1) != 1 and like.shape[-1] > 1):
            return None
        *sizes, columns = like.shape
        first_row, first_column = divmod(int(like.storage_offset()), width)
        steps = [step if size > 1 else 0 for size, step in zip(sizes, like.stride(), strict=False)]
        if first_column + columns > width or any(step % width for step in steps):
            return None

        def choose(rows: Tensor) -> Tensor:
            each = rows.shape[1]
            strides = [step // width * each for step in steps]
            start = rows.storage_offset() + first_row * each
            return rows.as_strided([1, *sizes, each], [0, *strides, 1], start)

        if not (like.is_contiguous() and like.numel() == self.source.like.numel()):
            with torch.inference_mode(False), torch.set_grad_enabled(self.requires_grad):
                term = terms.of_tokens(term, choose)
        if columns < width:
            term = Term(lambda rows: rows.narrow(1, first_column, columns), [term])
        if terms.requires_grad(term) and not self.requires_grad:
            term = Term(Tensor.detach, [term], differentiable=False)
        return term

    def plain(self, use: str) -> Tensor:
        """Return this as a view of the whole logits, which are computed at the first call."""
        source = self.source
        if self._plain is not None:
            return self._plain
        if source.whole is None:
            if math.prod(source.like.shape[:-1]) > source.head.tile_tokens:
                log.warn_once(
                    f"tile_tokens: `{use}` needs all the logits at once, so they are made whole. "
                    "docs/long-sequences.md lists what can be done with them a tile at a time."
                )
            source.whole = _computed(source.term, source.like.shape)
            source.first_node = source.whole.grad_fn
        with torch.inference_mode(False), torch.enable_grad():
            with torch_private.plain_tensor_behaviour():
                whole = source.whole if self.requires_grad else source.whole.detach()
            self._plain = whole if self.like is source.like else _viewed_as(whole, self.like)
        return self._plain

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, uses.name_of(func)
        first = args[0] if args and isinstance(args[0], cls) else None
        if first is not None and name in _NEEDS_OWN_GRADIENT and first.head.bypassed:
            raise UsageError(
                f"{name} cannot see the gradient of these logits, as their loss came from tiles. "
                "Call it before the loss is computed, or leave out zeropp.tile_tokens."
            )
        if first is not None and first.source.whole is None and _is_a_query(func, name):
            with torch_private.plain_tensor_behaviour():
                return func(*args, **kwargs)

        lazy = [x for x in torch_private.tree_flatten((args, kwargs))[0] if isinstance(x, cls)]
        # What a custom Function computes gets that Function's backward, which no term would know.
        if all(each.source.whole is None for each in lazy) and not graphs.inside_custom_function():
            result = _without_whole(func, name, args, kwargs, lazy)
            if result is not NotImplemented:
                return result
        return _call_with(lambda each: each.plain(name), func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For a caller in C++. Autograd has joined its operation to the graph by `_Edge`."""
        return _call_with(lambda each: each.plain(str(func)).detach(), func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain("pickle").__reduce_ex__(protocol)


def _is_a_query(func: Any, name: str) -> bool:
    if name in _NEEDS_OWN_GRADIENT or name in _ADDRESSES_MEMORY or func.__name__ == "__set__":
        return False
    return name in uses.SHAPE_QUERIES or uses.is_bookkeeping(func)


def _call_with(values: Callable[[LazyLogits], Tensor], func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = torch_private.tree_map_only(LazyLogits, values, (args, kwargs))
    return func(*args, **kwargs)


def _without_whole(func: Any, name: str, args: Any, kwargs: Any, lazy: list[LazyLogits]) -> Any:
    if name in _VIEWS and args and args[0] is lazy[0] and func.__name__ != "__set__":
        result = _take_view(func, name, lazy[0], args[1:], kwargs)
        if result is not NotImplemented:
            return result
    if name in _ADDRESSES_MEMORY or name in _NEEDS_OWN_GRADIENT or "out" in kwargs:
        return NotImplemented
    if lazy and all(each.tokens <= each.head.tile_tokens for each in lazy):
        return _read_few_tokens(func, name, args, kwargs, lazy)
    return RULES[name](func, args, kwargs) if name in RULES else NotImplemented


def _take_view(func: Any, name: str, logits: LazyLogits, args: Any, kwargs: Any) -> Any:
    """Run a view's `func` on the meta device, which says where its result lies."""
    if name.endswith("_as"):
        args, kwargs = [torch.empty(x.shape, device="meta") for x in (*args, *kwargs.values())], {}
    elif any(isinstance(x, Tensor) for x in torch_private.tree_flatten((args, kwargs))[0]):
        return NotImplemented
    source, like = logits.source, logits.like
    taken = func(like, *args, **kwargs)
    if taken is like:
        return logits
    keeps_graph = torch.is_grad_enabled() and name not in ("detach", "data")
    parts = taken if isinstance(taken, tuple) else (taken,)
    same_memory = torch_private.storage_id(like)
    if all(torch_private.storage_id(x) == same_memory and x.dtype == like.dtype for x in parts):
        views = tuple(_view(source, x, keeps_graph and logits.requires_grad) for x in parts)
        return views if isinstance(taken, tuple) else views[0]
    copies_rows = name in ("contiguous", "flatten", "reshape", "reshape_as")
    if not copies_rows or taken.shape[-1:] != like.shape[-1:] or (term := logits.term()) is None:
        return NotImplemented
    term = term if keeps_graph else Term(Tensor.detach, [term], differentiable=False)
    return LazyLogits.of(term, taken.shape, logits, logits.head)


def _read_few_tokens(func: Any, name: str, args: Any, kwargs: Any, lazy: list[LazyLogits]) -> Any:
    """Compute only these tokens' logits, as for the last position of a prompt."""
    if name.endswith("_") != name.endswith("__") or name == "__setitem__" or name[:3] == "__i":
        return NotImplemented  # an edit must reach every view
    values = {}
    for each in lazy:
        term = each.term()
        if term is None and each.like.numel() <= each.head.tile_tokens:  # one class of each token
            term = each.unsqueeze(-1).term()  # type: ignore[attr-defined]
        if term is None:
            return NotImplemented
        values[each] = _computed(term, each.shape)
    result = _call_with(values.__getitem__, func, args, kwargs)
    if any(torch_private.version(each) for each in values.values()):
        return NotImplemented
    results = [x for x in torch_private.tree_flatten(result)[0] if isinstance(x, Tensor)]
    memory = {torch_private.storage_id(x) for x in results if torch_private.has_storage(x)}
    for each, computed in values.items():
        if torch_private.storage_id(computed) in memory:  # as must an edit of the result
            return each if result is computed else NotImplemented
        each.head.bypassed |= computed.requires_grad
    return result


def _computed(term: Term, shape: torch.Size) -> Tensor:
    """The graph is the one that the recorded operations would have made, whoever reads them."""
    with torch.inference_mode(False), torch.enable_grad(), graphs.saving_in_place():
        return terms.evaluate(term).reshape(shape).contiguous()


def _viewed_as(whole: Tensor, like: Tensor) -> Tensor:
    return whole.as_strided(
        like.shape, like.stride(), whole.storage_offset() + like.storage_offset()
    )


def _view(source: _Source, like: Tensor, differentiable: bool) -> LazyLogits:
    def make() -> LazyLogits:
        lazy = torch_private.make_wrapper(LazyLogits, like.shape, like.dtype, source.device, like)
        lazy.source, lazy.like, lazy._plain = source, like, None
        return lazy

    if not differentiable:
        return make()
    leaves = terms.leaves_of(source.term)
    joined: LazyLogits = _Edge.apply(make, source, like, *(leaf.values for leaf in leaves))
    return joined


class _Edge(torch.autograd.Function):
    """Joins lazy logits to the graph, for a custom Function, which takes them as they are."""

    @staticmethod
    def forward(ctx: Any, make: Any, source: _Source, like: Tensor, *leaves: Tensor) -> Tensor:
        ctx.source, ctx.like = source, like
        lazy: Tensor = make()
        return lazy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        summed.refuse_second_derivatives()
        source, needed = ctx.source, ctx.needs_input_grad[3:]
        if source.whole is not None and source.whole.grad_fn is not source.first_node:
            raise UsageError(
                "With tile_tokens, logits that were edited in place cannot be given to a custom "
                "autograd Function. Give it `logits.clone()`."
            )
        leaves = terms.leaves_of(source.term)
        values = {
            x: x.values.detach().requires_grad_(n) for x, n in zip(leaves, needed, strict=True)
        }
        with torch.enable_grad():
            again = terms.evaluate(source.term, values).contiguous()
            wanted = [each for each in values.values() if each.requires_grad]
            grads = iter(
                torch.autograd.grad(_viewed_as(again, ctx.like), wanted, grad, allow_unused=True)
            )
        return None, None, None, *(next(grads) if each else None for each in needed)
