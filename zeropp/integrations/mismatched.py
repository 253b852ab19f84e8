"""`from_pretrained` at stage 3, when the checkpoint's shapes differ from the model's.

transformers has a loader of its own for stage 3, which expects no such tensors. Only rank 0 would
find them, and it would raise even with `ignore_mismatched_sizes`. Every rank knows the shapes, so
all leave those tensors out and report them as the usual loader does. transformers then initialises
them, or raises on every rank.
"""

import functools
import importlib
import inspect
import sys
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import Size, Tensor, nn

from zeropp.integrations.wrapping import wrap

# For each model being loaded: a name, its shape in the checkpoint, and its shape in the model.
_left_out = weakref.WeakKeyDictionary[nn.Module, set[tuple[str, Size, Size]]]()


@functools.cache
def apply() -> None:
    """With the loaders of older releases, such a tensor raises, as it does under DeepSpeed."""
    loader = importlib.import_module("transformers.integrations.deepspeed")
    base = importlib.import_module("transformers.modeling_utils").PreTrainedModel
    step = "_apply_weight_conversions_to_state_dict"
    if inspect.isgeneratorfunction(getattr(loader, step, None)):
        wrap(loader, step, _before_any_split)
        wrap(loader, step, _without_misfits)
        wrap(base, "_load_pretrained_model", _with_report)
        base._load_pretrained_model = staticmethod(base._load_pretrained_model)


def _before_any_split(original: Any, *args: Any) -> Iterator[dict[str, Any]]:
    """transformers refuses tensor_parallel here, though no layer is split until `initialize`."""
    config = sys.modules[original.__module__].deepspeed_config() or {}
    with mock.patch.dict(config, tensor_parallel={}):
        yield from original(*args)


def _without_misfits(original: Any, model: nn.Module, *args: Any) -> Iterator[dict[str, Any]]:
    """Each group of the checkpoint's tensors, by now under the model's names."""
    own = model.state_dict(keep_vars=True)
    misfits = _left_out[model] = set()
    for group in original(model, *args):
        for name in [name for name in group if isinstance(own.get(name), Tensor)]:
            if group[name].shape != own[name].shape:
                misfits.add((name, group.pop(name).shape, own[name].shape))
        yield group
        del group  # the next group may be large, and is made before the loop rebinds this name


def _with_report(original: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    loaded = original(model, *args, **kwargs)
    for misfit in _left_out.pop(model, ()):
        loaded[0].missing_keys.discard(misfit[0])  # or it would not be tied to its twin
        loaded[0].mismatched_keys.add(misfit)
    return loaded
