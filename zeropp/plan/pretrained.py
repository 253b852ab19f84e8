"""The dtypes that transformers' `from_pretrained` gives a model in 16 bits.

It builds the model with that as torch's default dtype, so a tensor made with an explicit dtype
keeps it. Then it widens the tensors named in two lists. A model in fp32 no longer shows which
dtypes were explicit, so we build it once more on the meta device, which takes no memory.
"""

import contextlib
import copy
import itertools
import random
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zeropp import log

# What PEFT, torch.compile and activation checkpointing put into the names of a built model.
_WRAPPERS = re.compile(
    r"\b(base_layer|original_module|modules_to_save\.\w+|_orig_mod|_checkpoint_wrapped_module)\."
)


def own_names(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers, under the names that they had when the model was built."""
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        yield _WRAPPERS.sub("", name), tensor


def listed_for_fp32(module: nn.Module, dtype: torch.dtype) -> re.Pattern[str] | None:
    """Return a pattern for the names that the module's own lists keep in fp32 beside `dtype`."""
    lists = {
        torch.bfloat16: ["_keep_in_fp32_modules_strict"],
        torch.float16: ["_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"],
    }
    patterns = [each for name in lists.get(dtype, []) for each in getattr(module, name, None) or ()]
    return re.compile("|".join(patterns).replace("*", ".*")) if patterns else None


def built_dtypes(model: nn.Module, dtype: torch.dtype) -> dict[Tensor, torch.dtype]:
    """For the tensors of each transformers model in `model`, their dtypes if built in `dtype`."""
    library = sys.modules.get("transformers.modeling_utils")
    # While this flag is set a model is half built, by transformers or by `build_on_meta`.
    if library is None or getattr(library, "_is_ds_init_called", False):
        return {}
    rebuilt = None
    if isinstance(model, library.PreTrainedModel):
        try:
            rebuilt = build_on_meta(type(model), model.config, dtype, library)
        except Exception as error:  # a subclass may need more than a config
            log.warn_once(
                f"{type(model).__name__} cannot be built from its config on the meta device "
                f"({error}), so only the transformers models inside it get from_pretrained's "
                "dtypes. List other parameters that need fp32 in data_types.keep_in_fp32_modules."
            )
    built = {name: tensor.dtype for name, tensor in own_names(rebuilt)} if rebuilt else {}
    if built and _extends_a_finished_model(type(model)):
        # What a script has added may count on being cast, as `logits @ self.buffer` does.
        parts = [name for name, child in model.named_children() if _library_bases(type(child))]
        built = {name: each for name, each in built.items() if name.split(".")[0] in parts}
    found = {t: built[name] for name, t in own_names(model) if name in built} if built else {}
    # Search the children too, unless the rebuilt model lacks only parameters, such as adapters.
    if not found or any(buffer not in found for buffer in model.buffers()):
        for child in model.children():
            if any(t not in found for t in itertools.chain(child.buffers(), child.parameters())):
                found = built_dtypes(child, dtype) | found
    return found


def _library_bases(kind: type) -> list[type]:
    packages = ("transformers.", "transformers_modules.")  # the second has the Hub's remote code
    return [base for base in kind.__mro__ if base.__module__.startswith(packages)]


def _extends_a_finished_model(kind: type) -> bool:
    """Whether `kind` is a script's subclass of a transformers class that has a `forward`."""
    bases = _library_bases(kind)
    return kind not in bases and any("forward" in vars(base) for base in bases)


def build_on_meta(kind: Any, config: Any, dtype: torch.dtype, library: Any) -> nn.Module:
    """A transformers model of this `kind`, with no weights. `library` is `modeling_utils`."""
    config = copy.deepcopy(config)
    # Other implementations may look for a GPU or fetch a kernel.
    config._attn_implementation = "eager"
    _set_dtype(config, dtype)
    initialization = sys.modules.get("transformers.initialization")
    on_meta = getattr(initialization, "meta_device_safe_creation_ops", contextlib.nullcontext)
    default = torch.get_default_dtype()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch.set_default_dtype(dtype)
    try:
        # `set_zero3_state` keeps inner models from entering `zero.Init`.
        with torch.random.fork_rng([]), library.set_zero3_state(), torch.device("meta"), on_meta():
            model: nn.Module = kind(config)
    finally:
        torch.set_default_dtype(default)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    return model


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    """Set the dtype of `config` and its sub-configs, since each inner model reads its own."""
    setattr(config, "torch_dtype" if "torch_dtype" in vars(config) else "dtype", dtype)
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            _set_dtype(inner, dtype)
