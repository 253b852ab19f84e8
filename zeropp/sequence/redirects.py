"""Leading three kinds of transformers' calls to the forward on slices that makes them.

Note [Only sliced forwards are redirected]
Attention functions, makers of masks and load-balancing losses are globals of transformers, which
all models share. Each gets a wrapper that calls the original, unless this thread is in a forward on
slices. No config or class changes, so other models, evaluation and generation run as they did.
"""

import functools
import inspect
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from zeropp.errors import UsageError
from zeropp.sequence.attention import Core, Mask
from zeropp.sequence.reach import Pattern

# Each maker of masks: whether it is causal, and the config's names for its window and its chunk.
_MASKS = {
    "create_causal_mask": (True, "", ""),
    "create_sliding_window_causal_mask": (True, "sliding_window", ""),
    "create_chunked_causal_mask": (True, "", "attention_chunk_size"),
    "create_bidirectional_mask": (False, "", ""),
    "create_bidirectional_sliding_window_mask": (False, "sliding_window", ""),
}
_BALANCE = "load_balancing_loss_func"


class Forward(ABC):
    """A call of `model` whose masks are ours."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.names = model, {module: name for name, module in model.named_modules()}
        self._configs = {id(vars(module).get("config")) for module in self.names}

    def has_config(self, config: Any) -> bool:
        return id(config) in self._configs

    @abstractmethod
    def mask(self, pattern: Pattern, make: Callable[..., Any], given: dict[str, Any]) -> Mask:
        """Return what takes the place of `make(**given)`."""

    @abstractmethod
    def balancing_loss(
        self, theirs: Any, gate_logits: Sequence[Tensor], top_k: int, mask: Tensor | None
    ) -> Tensor: ...


class _Current(threading.local):
    forward: Forward | None = None
    whole: nn.Module | None = None  # a registered model that is running on a whole batch


current = _Current()
_wrappers: set[Any] = set()


def refuse(model: Any, why: str) -> NoReturn:
    """`model` may be a config."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # from PEFT's
    raise UsageError(
        f"{type(model).__name__} cannot run with sequence parallelism: {why}. Turn that off, and "
        "save memory with zeropp.tile_tokens and zeropp.offload_activations instead."
    )


def homes_of(model: nn.Module) -> list[dict[str, Any]]:
    """Return the globals of the Python modules that define the classes in `model`."""
    names = {base.__module__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    return [vars(sys.modules[name]) for name in sorted(names) if name in sys.modules]


def install(model: nn.Module) -> None:
    """See Note [Only sliced forwards are redirected]."""
    from transformers import AttentionInterface, masking_utils
    from transformers.models.mixtral import modeling_mixtral

    if not hasattr(AttentionInterface, "get_interface"):
        raise UsageError("Sequence parallelism needs a newer transformers: pip install -U it.")
    if AttentionInterface.get_interface not in _wrappers:
        AttentionInterface.get_interface = _redirect_attention(AttentionInterface.get_interface)
        _wrappers.add(AttentionInterface.get_interface)
    # TRL takes every family's load-balancing loss from Mixtral.
    for home in [*homes_of(model), vars(masking_utils), vars(modeling_mixtral)]:
        for name in home.keys() & {*_MASKS, _BALANCE}:
            if home[name] not in _wrappers:
                redirect = _redirect_balance if name == _BALANCE else _redirect_mask
                home[name] = redirect(home[name], name)
                _wrappers.add(home[name])
    by_layer_type = masking_utils.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING
    for layer_type, make in by_layer_type.items():
        if (name := getattr(make, "__name__", "")) in _MASKS:
            by_layer_type[layer_type] = getattr(masking_utils, name)


def _redirect_attention(get_interface: Callable[..., Core]) -> Callable[..., Core]:
    @functools.wraps(get_interface)
    def redirected(*args: Any, **kwargs: Any) -> Core:
        return functools.partial(_attention, get_interface(*args, **kwargs))

    return redirected


def _attention(core: Core, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    mask = args[3] if len(args) > 3 else kwargs.get("attention_mask")
    if isinstance(mask, Mask):
        return _attend(mask, core, module, args, kwargs), None
    if (forward := current.forward) is not None and module in forward.names:
        refuse(
            forward.model,
            f"{forward.names[module]} attends over something other than the text, such as an "
            "image, or under a mask that the model makes itself",
        )
    return core(module, *args, **kwargs)


@torch.compiler.disable
def _attend(mask: Mask, core: Core, module: nn.Module, args: Any, kwargs: Any) -> Tensor:
    given = dict(zip(("query", "key", "value", "attention_mask"), args, strict=False)) | kwargs
    del given["attention_mask"]
    return mask.attend(core, module, **given)


def _redirect_mask(make: Callable[..., Any], name: str) -> Callable[..., Any]:
    causal, *sizes = _MASKS[name]

    @torch.compiler.disable
    def ours(forward: Forward, args: Any, kwargs: Any) -> Any:
        given = dict(zip(inspect.signature(make).parameters, args, strict=False)) | kwargs
        config = given["config"]
        if not forward.has_config(config):
            return make(*args, **kwargs)
        if isinstance(given["attention_mask"], Mask):  # an enclosing model has made it
            return given["attention_mask"]
        blocks = given.get("block_sequence_ids")
        overlays = given.get("or_mask_function") or given.get("and_mask_function")
        if overlays or (blocks is not None and (blocks >= 0).any()):
            refuse(forward.model, "it lays a pattern of its own over the attention mask")
        window, chunk = (getattr(config, size, None) for size in sizes)
        is_causal = causal and (bool(chunk) or getattr(config, "is_causal", True))
        if causal and not is_causal:  # transformers then looks for no documents
            given.pop("position_ids", None)
        return forward.mask(Pattern(is_causal, window, chunk), make, given)

    @functools.wraps(make)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        forward = current.forward
        return make(*args, **kwargs) if forward is None else ours(forward, args, kwargs)

    return redirected


def _redirect_balance(theirs: Callable[..., Any], _: str) -> Callable[..., Any]:
    @torch.compiler.disable
    def ours(forward: Forward, args: Any, kwargs: Any) -> Any:
        bound = inspect.signature(theirs).bind(*args, **kwargs)
        bound.apply_defaults()
        if len(bound.args) != 4:
            refuse(forward.model, "its load-balancing loss is of a kind that zeropp does not know")
        gate_logits, _, top_k, mask = bound.args
        if not isinstance(gate_logits, tuple) or not gate_logits:
            return theirs(*args, **kwargs)
        return forward.balancing_loss(theirs, gate_logits, top_k, mask)

    @functools.wraps(theirs)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        forward = current.forward
        return theirs(*args, **kwargs) if forward is None else ours(forward, args, kwargs)

    return redirected
