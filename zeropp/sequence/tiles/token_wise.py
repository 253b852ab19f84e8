"""The `forward` of an MLP, of experts or of a norm: a module that treats each token alone.

Note [A norm after the MLP]
Gemma and OLMo 2 normalize an MLP's result. If the norm saved that result, a layer's recompute would
have to run the MLP to get it, and the tiles would then run it a third time. So such an MLP returns
a placeholder, and the norm runs both modules on each tile. Any other use of the placeholder runs
the MLP alone. This holds without gradients too, so that the two passes of a reentrant recompute
draw their random numbers in the same order.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zeropp import log, torch_private
from zeropp.errors import UsageError
from zeropp.plan.tiled import TokenWise
from zeropp.sequence.tiles import graphs
from zeropp.sequence.tiles.forward import Forward
from zeropp.sequence.tiles.recompute import run_tiles
from zeropp.sequence.tiles.units import OneCall
from zeropp.tensor_parallel.layer import runs_split
from zeropp.training.randomness import RandomState

_SAMPLE = (2, 3)  # the batch and the length on which a module is tried


class TokenWiseForward(Forward):
    def __init__(self, module: nn.Module, kind: TokenWise, next_norm: nn.Module | None) -> None:
        super().__init__(module)
        self._kind, self._next_norm, self._spans_units = kind, next_norm, False
        # What a sample has shown, with split layers and with whole ones. A sample of split layers
        # takes the whole tensor group, so what one rank found alone must not spare it that.
        self._treats_tokens_alone: dict[bool, bool | None] = {}

    def start(self, tile_tokens: int) -> None:
        super().start(tile_tokens)
        self._spans_units = OneCall(list(self.module.parameters())).spans_units

    def run(self, size: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = next(iter((*args, *kwargs.values())), None)
        if isinstance(first, _Placeholder):
            return self._run_after_mlp(first, size, args, kwargs)
        has_tokens = isinstance(first, Tensor) and first.dim() in (2, 3)
        if has_tokens and first.shape[:-1].numel() > size:  # type: ignore[union-attr]
            return self._run_long(size, args, kwargs)
        if self._spans_units:
            return self._run_short(args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    @torch.compiler.disable
    def _run_short(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Other ranks may have tiles where this one has none: Note [Tiles are one call]."""
        with OneCall(list(self.module.parameters())).forward([*args, *kwargs.values()]):
            return self.__wrapped__(*args, **kwargs)

    @torch.compiler.disable
    def _run_long(self, size: int, args: Any, kwargs: dict[str, Any]) -> Any:
        call = _Call(self, size, args, kwargs)
        with OneCall(call.weights).forward(call.tensors):
            if not self._can_tile(call):
                return self.__wrapped__(*args, **kwargs)
            return _Placeholder.of(call) if self._may_wait_for_norm() else call.by_tiles()

    @torch.compiler.disable
    def _run_after_mlp(self, mlp: "_Placeholder", size: int, args: Any, kwargs: Any) -> Any:
        if len(args) + len(kwargs) == 1 and mlp.can_run_with_norm():
            both = mlp.call.followed_by(self)
            if self._can_tile(both):
                mlp.has_run = True
                return both.by_tiles()
        args, kwargs = _with_results((args, kwargs))
        return self.run(size, args, kwargs)

    def _may_wait_for_norm(self) -> bool:
        """Not if a hook could keep the placeholder, or if either module is a unit of stage 3."""
        norm = self._next_norm
        if norm is None or self._spans_units:
            return False
        is_tiled = isinstance(vars(norm).get("forward"), TokenWiseForward)
        return is_tiled and not any(map(torch_private.has_call_hooks, (self.module, norm)))

    def _can_tile(self, call: "_Call") -> bool:
        if not call.has_rows_only:
            self._say_untiled("it is given more than a row for each token")
            return False
        # transformers' interface for experts promises it. No sample could, as one token's experts
        # change the sizes, and so the rounding, of others' products.
        if self._kind is TokenWise.EXPERTS:
            return True
        found, split = self._treats_tokens_alone, runs_split(call.module)
        if found.get(split) is None:
            found[split] = _try_on_a_sample(call)
        if found[split] is False:
            self._say_untiled("its result is not one row for each token, from that token alone")
        return bool(found[split])


class _Call:
    """A call of `forward`, to be repeated with other tensors in place of its own."""

    def __init__(self, of: TokenWiseForward, size: int, args: Any, kwargs: dict[str, Any]) -> None:
        given, forward = [*args, *kwargs.values()], of.__wrapped__
        self._size, self.module, self._kind = size, of.module, of._kind
        self.weights: Sequence[Tensor] = list(of.module.parameters())
        self.tensors = [each for each in given if isinstance(each, Tensor)]
        self.leading = self.tensors[0].shape[:-1]
        self.has_rows_only = all(
            each.shape[:-1] == self.leading
            if isinstance(each, Tensor)
            else each is None or isinstance(each, int | float | str)
            for each in given
        )
        # Tiles keep this function until backward, so it must not hold the tensors.
        blank = [Tensor if isinstance(each, Tensor) else each for each in given]
        count, names = len(args), list(kwargs)

        def function(*tensors: Tensor) -> Any:
            rest = iter(tensors)
            values = [next(rest) if each is Tensor else each for each in blank]
            return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))

        self.function: Callable[..., Any] = function

    def followed_by(self, norm: Forward) -> "_Call":
        both, first, second = copy.copy(self), self.function, norm.__wrapped__
        both.function = lambda *tensors: second(first(*tensors))
        both.weights = [*self.weights, *norm.module.parameters()]
        return both

    def by_tiles(self) -> Tensor:
        """A tile keeps the number of dimensions, with all of its tokens in one sequence."""
        ones = [1] * (len(self.leading) - 1)
        rows = [each.reshape(*ones, -1, each.shape[-1]) for each in self.tensors]
        joined = torch.cat(run_tiles(self.function, rows, self._size, -2, self.weights), -2)
        is_recomputed = joined.requires_grad and torch_private.autograd_is_running()
        if is_recomputed and self._kind is not TokenWise.NORM:
            log.warn_once(
                f"tile_tokens: {type(self.module).__name__} runs three times a step, as its "
                "layer's recompute is reentrant or needs its result. See docs/long-sequences.md."
            )
        return joined.view(*self.leading, -1)


class _Placeholder(Tensor):
    """For the result of an MLP that has not run yet: see Note [A norm after the MLP]."""

    call: _Call
    result: Tensor | None = None
    has_run = False  # with its norm
    _random: RandomState
    _autocast_dtype: torch.dtype | None
    records_graph: bool

    @staticmethod
    def of(call: _Call) -> "_Placeholder":
        like = call.tensors[0]  # even a look at the shape runs the MLP, so any will do
        made = torch_private.make_wrapper(_Placeholder, like.shape, like.dtype, like.device, None)
        made.call, made._random = call, RandomState(like.device)
        made._autocast_dtype = graphs.autocast_dtype(like.device)
        made.records_graph = torch.is_grad_enabled()
        return made

    def can_run_with_norm(self) -> bool:
        modes = graphs.autocast_dtype(self.call.tensors[0].device), torch.is_grad_enabled()
        is_unused = self.result is None and not self.has_run
        return is_unused and modes == (self._autocast_dtype, self.records_graph)

    def run_alone(self) -> Tensor:
        if self.result is None:
            # If the tiles have run with the norm, dropout must draw the same masks again.
            drawing = self._random.restored() if self.has_run else contextlib.nullcontext()
            autocast = graphs.autocast(self.call.tensors[0].device, self._autocast_dtype)
            with drawing, autocast, torch.set_grad_enabled(self.records_graph):
                self.result = self.call.by_tiles()
        return self.result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_with_results(func, args, kwargs, unseen=graphs.inside_custom_function())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _call_with_results(func, args, kwargs, unseen=True)


def _call_with_results(func: Any, args: Any, kwargs: Any, unseen: bool) -> Any:
    """`unseen` says that autograd has already taken the placeholders for the operation's inputs."""
    given = torch_private.tree_flatten((args, kwargs))[0]
    if unseen and any(isinstance(each, _Placeholder) and each.records_graph for each in given):
        raise UsageError(
            "With tile_tokens, the result of an MLP that a norm follows cannot go straight to a "
            "custom autograd Function or to C++. Pass on `result.clone()` instead."
        )
    args, kwargs = _with_results((args, kwargs or {}))
    return func(*args, **kwargs)


def _with_results(values: Any) -> Any:
    return torch_private.tree_map_only(_Placeholder, _Placeholder.run_alone, values)


@torch_private.outside_transforms
def _try_on_a_sample(call: _Call) -> bool | None:
    """Return whether changing one token of a sample changes that token's result and no other.

    Returns None if it changes nothing, as with a last layer that starts from zeros.
    """
    shape = _SAMPLE if len(call.leading) == 2 else (_SAMPLE[0] * _SAMPLE[1],)
    device, count = call.tensors[0].device, _SAMPLE[0] * _SAMPLE[1]
    with torch.no_grad():
        picked = torch.arange(count, device=device) % call.leading.numel()
        sample = [each.flatten(0, -2)[picked] for each in call.tensors]
        other = [each.clone() for each in sample]
        other[0][1] += torch.arange(other[0].shape[1], device=device) % 3 + 1
        results, state = [], RandomState(device)
        for tensors in (sample, other):
            with state.restored():
                try:
                    result = call.function(*(each.unflatten(0, shape) for each in tensors))
                except (RuntimeError, ValueError, IndexError):  # it needs some particular length
                    return False
            if not isinstance(result, Tensor) or result.shape[:-1] != shape:
                return False
            results.append(result.flatten(0, -2).nan_to_num())
        changed = (results[0] != results[1]).any(-1)
        unchanged, others_changed = torch.stack([~changed[1], changed.sum() > changed[1]]).tolist()
    return False if others_changed else None if unchanged else True
