"""The `forward` methods that `tile_tokens` puts on a model's MLPs, norms and head."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zeropp import log, torch_private
from zeropp.sequence.tiles import logit_rules
from zeropp.sequence.tiles.lazy_logits import Head, LazyLogits, inside_custom_function
from zeropp.sequence.tiles.recompute import RandomState, run_tiles
from zeropp.sequence.tiles.units import OneCall

_SAMPLE = (2, 3)  # the batch and the length on which a module is tried


class Forward:
    """Replaces a module's `forward`. A copy or a pickle of the model gets the plain one."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.tile_tokens: int | None = None  # None once an engine without the setting has the model
        self.__wrapped__: Callable[..., Any] = module.forward
        vars(module)["forward"] = self

    @classmethod
    def of(cls, module: nn.Module) -> "Forward | None":
        """Return the one that `module` has, which `engine.compile` may have wrapped since."""
        forward = vars(module).get("forward")
        while forward is not None and not isinstance(forward, Forward):
            forward = getattr(forward, "__wrapped__", None)
        return forward

    def start(self, tile_tokens: int) -> None:
        self.tile_tokens = tile_tokens

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.tile_tokens is None or torch.jit.is_tracing() or torch.compiler.is_exporting():
            return self.__wrapped__(*args, **kwargs)
        return self.run(self.tile_tokens, args, kwargs)

    def run(self, size: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)  # it loads without zeropp

    def _say_untiled(self, why: str) -> None:
        log.warn_once(
            f"tile_tokens: {type(self.module).__name__} runs on all tokens at once: {why}."
        )


class TokenWiseForward(Forward):
    """For a module whose arguments and result have a row for each token."""

    def __init__(self, module: nn.Module, trusted: bool = False, cheap: bool = False) -> None:
        super().__init__(module)
        self._cheap = cheap  # whether running it a third time costs next to nothing
        self._treats_tokens_alone = True if trusted else None  # None until it has been tried
        self._spans_units = False

    def start(self, tile_tokens: int) -> None:
        super().start(tile_tokens)
        self._spans_units = OneCall(list(self.module.parameters())).spans_units

    def run(self, size: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = next(iter((*args, *kwargs.values())), None)
        is_long = (
            isinstance(first, Tensor) and first.dim() in (2, 3) and first.shape[:-1].numel() > size
        )
        if not (is_long or self._spans_units):
            return self.__wrapped__(*args, **kwargs)
        return self._run_as_one_call(size if is_long else None, args, kwargs)

    @torch.compiler.disable
    def _run_as_one_call(self, size: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
        """Other ranks may have tiles where this one has none: Note [Tiles are one call]."""
        weights = list(self.module.parameters())
        call = _Call(self.__wrapped__, args, kwargs)
        with OneCall(weights).forward(call.tensors):
            if size is None or not self._can_tile(call):
                return self.__wrapped__(*args, **kwargs)
            output = call.by_tiles(size, weights)
        if output.requires_grad and torch_private.autograd_is_running() and not self._cheap:
            log.warn_once(
                f"tile_tokens: {type(self.module).__name__} runs three times a step, since its "
                "layer's recompute goes on past it. See docs/tiles.md for the cost."
            )
        return output

    def _can_tile(self, call: "_Call") -> bool:
        if not call.has_rows_only:
            self._say_untiled("it is given more than a row for each token")
            return False
        if self._treats_tokens_alone is None:
            self._treats_tokens_alone = _try_on_a_sample(call)
        if self._treats_tokens_alone is False:
            self._say_untiled("its result is not one row for each token, from that token alone")
        return bool(self._treats_tokens_alone)


class _Call:
    """A call of `forward`, to be repeated with other tensors in place of its own."""

    def __init__(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        given = [*args, *kwargs.values()]
        self.tensors = [each for each in given if isinstance(each, Tensor)]
        self.leading = self.tensors[0].shape[:-1] if self.tensors else torch.Size()
        others = [each for each in given if not isinstance(each, Tensor)]
        self.has_rows_only = all(each.shape[:-1] == self.leading for each in self.tensors) and all(
            each is None or isinstance(each, int | float | str) for each in others
        )
        # Tiles keep this function until backward, so it must not hold the tensors.
        blank = [Tensor if isinstance(each, Tensor) else each for each in given]
        count, names = len(args), list(kwargs)

        def function(*tensors: Tensor) -> Any:
            rest = iter(tensors)
            values = [next(rest) if each is Tensor else each for each in blank]
            return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))

        self.function = function

    def by_tiles(self, size: int, weights: Sequence[Tensor]) -> Tensor:
        """A tile keeps the number of dimensions, with all of its tokens in one sequence."""
        ones = [1] * (len(self.leading) - 1)
        rows = [each.reshape(*ones, -1, each.shape[-1]) for each in self.tensors]
        joined = torch.cat(run_tiles(self.function, rows, size, -2, weights), -2)
        return joined.view(*self.leading, -1)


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
        changed = (results[0] != results[1]).any(-1).tolist()
    return changed == [index == 1 for index in range(count)] if any(changed) else None


class HeadForward(Forward):
    """For the module that makes the logits, which it returns lazily: see Note [Lazy logits]."""

    def run(self, size: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden = next(iter((*args, *kwargs.values())), None)
        is_long = isinstance(hidden, Tensor) and hidden.shape[:-1].numel() > size
        if not is_long:
            return self.__wrapped__(*args, **kwargs)
        return self._run_lazily(size, args, kwargs)

    @torch.compiler.disable
    def _run_lazily(self, size: int, args: Any, kwargs: dict[str, Any]) -> Any:
        if inside_custom_function():
            return self.__wrapped__(*args, **kwargs)
        classes = max(getattr(each, "out_features", 0) for each in self.module.modules())
        with _LazyLinear(Head(size), classes):
            logits = self.__wrapped__(*args, **kwargs)
        if not isinstance(logits, LazyLogits):
            self._say_untiled(
                "this head is not a `linear` of plain weights, so its logits are whole"
            )
        return logits


class _LazyLinear(TorchFunctionMode):
    """Answers each `linear` that makes logits with lazy ones. A head with LoRA has two."""

    def __init__(self, head: Head, classes: int) -> None:
        super().__init__()
        self._head, self._classes = head, classes

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.linear or inside_custom_function():
            return func(*args, **kwargs)
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        hidden, weight, bias = given["input"], given["weight"], given.get("bias")
        is_plain = type(hidden) is Tensor and not torch_private.is_wrapper(weight)
        if not is_plain or weight.dim() != 2 or len(weight) != self._classes:
            return func(*args, **kwargs)
        with torch.no_grad():  # autocast and promotion decide the dtype
            sample = func(hidden.new_empty(0, hidden.shape[-1]), weight[:1], None)
        return logit_rules.linear(hidden, weight, bias, sample, self._head)
