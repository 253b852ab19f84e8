"""`from_pretrained` at stage 3, for a quantized model.

transformers loads those outside `zero.Init`, so every rank would hold the whole base until
`initialize`. Instead each weight of bitsandbytes is sharded once the loader has assigned it: see
Note [Loaded alone]. The other weights stay whole until then, since transformers and PEFT
resize and cast them ungathered.
"""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist
from torch import nn

from zeropp.comm.bootstrap import has_peers
from zeropp.integrations.wrapping import wrap
from zeropp.params.loaded import LoadedManager
from zeropp.state.parameter import is_released
from zeropp.training.packed_weights import say_whole

_NO_READ_AHEAD = "HF_DEACTIVATE_ASYNC_LOAD"
# What repeats the `from_pretrained` that is running, unless that is to leave the weights whole.
_load_again = ContextVar[Callable[[], nn.Module] | None]("load_again", default=None)


@functools.cache
def apply() -> None:
    modeling = importlib.import_module("transformers.modeling_utils")
    base = modeling.PreTrainedModel
    if hasattr(modeling, "LoadStateDictConfig"):  # with older loaders, `initialize` shards them
        wrap(base, "_load_pretrained_model", functools.partial(_load, modeling))
        base._load_pretrained_model = staticmethod(base._load_pretrained_model)
        base.from_pretrained = base.from_pretrained.__func__
        wrap(base, "from_pretrained", _remember_call)
        base.from_pretrained = classmethod(base.from_pretrained)


def _remember_call(original: Any, *args: Any, **kwargs: Any) -> Any:
    def load(again: Callable[[], nn.Module] | None, **changes: Any) -> Any:
        token = _load_again.set(again)
        try:
            return original(*args, **kwargs | changes)
        finally:
            _load_again.reset(token)

    return load(functools.partial(load, None, output_loading_info=False))


def _load(modeling: Any, original: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    given, again = (*args, *kwargs.values()), _load_again.get()
    settings = next(each for each in given if isinstance(each, modeling.LoadStateDictConfig))
    shards = modeling.is_deepspeed_zero3_enabled() and dist.is_initialized()
    if not (again and settings.is_quantized and shards and has_peers()):
        return original(model, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        if not (why := _why_whole(settings)):
            stack.enter_context(_one_weight_at_a_time(modeling))
            stack.enter_context(LoadedManager(again).taking_from(model))
        loaded = original(model, *args, **kwargs)
    size = sum(p.nbytes for p in model.parameters() if not (is_released(p) or p.is_meta))
    say_whole(size, f"on every rank until initialize ({why or 'they are not quantized'})")
    return loaded


def _why_whole(settings: Any) -> str | None:
    if settings.hf_quantizer.quantization_config.quant_method != "bitsandbytes":
        return "only bitsandbytes' are sharded as they load"
    places = set((settings.device_map or {}).values())
    if len(places) > 1 or "disk" in places:
        return "device_map spreads them over devices: leave it out to shard them as they load"
    return None


@contextlib.contextmanager
def _one_weight_at_a_time(modeling: Any) -> Iterator[None]:
    """The loader would reserve device memory for the whole model, and have threads fill it."""
    warm_up, before = modeling.caching_allocator_warmup, os.environ.get(_NO_READ_AHEAD)
    modeling.caching_allocator_warmup = lambda *args, **kwargs: None
    os.environ[_NO_READ_AHEAD] = "1"
    try:
        yield
    finally:
        modeling.caching_allocator_warmup = warm_up
        del os.environ[_NO_READ_AHEAD]
        if before is not None:
            os.environ[_NO_READ_AHEAD] = before
