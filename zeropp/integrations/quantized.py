"""`from_pretrained` at stage 3, for a quantized model.

transformers loads those outside `zero.Init`, so every rank would hold the whole base until
`initialize`. Instead each weight of bitsandbytes is sharded once the loader has assigned it. The
other weights stay whole until then, since transformers and PEFT resize and cast them ungathered.
"""

import contextlib
import functools
import importlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from zeropp import log
from zeropp.integrations.patches import wrap
from zeropp.params.init import PackedInit, undo_packed_init
from zeropp.state.parameter import is_released

_NO_READ_AHEAD = "HF_DEACTIVATE_ASYNC_LOAD"
_first_calls = weakref.WeakKeyDictionary[nn.Module, RemovableHandle]()


@functools.cache
def apply() -> None:
    modeling = importlib.import_module("transformers.modeling_utils")
    base = modeling.PreTrainedModel
    if hasattr(modeling, "LoadStateDictConfig"):  # older loaders are left as they are
        wrap(base, "_load_pretrained_model", functools.partial(_load, modeling))
        base._load_pretrained_model = staticmethod(base._load_pretrained_model)


def _load(modeling: Any, original: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    given = (*args, *kwargs.values())
    settings = next(each for each in given if isinstance(each, modeling.LoadStateDictConfig))
    if not (settings.is_quantized and modeling.is_deepspeed_zero3_enabled()):
        return original(model, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        if not (why := _why_whole(settings)):
            stack.enter_context(_one_weight_at_a_time(modeling))
            stack.enter_context(PackedInit(config=modeling.deepspeed_config()))
        loaded = original(model, *args, **kwargs)
    size = sum(p.nbytes for p in model.parameters() if not (is_released(p) or p.is_meta))
    why = why or "they are not quantized"
    log.info(f"{size:,} bytes of weights stay whole on every rank until initialize ({why}).")
    for module in model.modules():  # PEFT calls the outermost one's `forward`, past its hooks
        if isinstance(module, modeling.PreTrainedModel) and module not in _first_calls:
            _first_calls[module] = module.register_forward_pre_hook(_before_first_call)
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


def _before_first_call(model: nn.Module, args: Any) -> None:
    """A model that no engine runs, such as a judge, would gather each weight at each use."""
    if handle := _first_calls.pop(model, None):  # a deep copy has the hook, and is whole
        handle.remove()
        if size := undo_packed_init(model):
            log.warn(
                f"A quantized {type(model).__name__} was called outside an engine, so {size:,} "
                "bytes of its weights are now whole on every rank. To keep them sharded, pass it "
                "to Trainer, accelerator.prepare or zeropp.initialize before its first call."
            )
