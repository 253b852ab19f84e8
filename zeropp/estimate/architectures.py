"""The model that a Hugging Face config.json describes, head included, on the meta device."""

import importlib
import re
from typing import Any

import torch
from torch import nn

from zeropp.errors import UsageError
from zeropp.plan.pretrained import build_on_meta

# For a config that names no class. Multimodal models and those with an encoder come first, since
# their other classes leave a tower or the encoder out.
_TASKS = (
    "MULTIMODAL_LM IMAGE_TEXT_TO_TEXT SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ CTC MASKED_LM "
    "CAUSAL_LM ZERO_SHOT_IMAGE_CLASSIFICATION IMAGE_CLASSIFICATION OBJECT_DETECTION "
    "VIDEO_CLASSIFICATION AUDIO_CLASSIFICATION"
)
_DEPTH, _MOST_LAYERS = re.compile(r"(layers?|blocks|depth)$"), 10_000


def build_without_weights(source: str, dtype: torch.dtype = torch.float32) -> nn.Module:
    """From a config.json, or its folder."""
    try:
        import transformers
    except ImportError:
        raise UsageError(
            "Reading a model's config needs `pip install transformers`. Or give a parameter count."
        ) from None
    try:
        _check_depths(transformers.PretrainedConfig.get_config_dict(source)[0])
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        kind, config = _class_and_config(config, transformers)
        library = importlib.import_module("transformers.modeling_utils")
        return build_on_meta(kind, config, dtype, library)
    except Exception as error:
        raise UsageError(
            f"transformers cannot build a model from {source}: {error}\n"
            "Give its parameter count instead."
        ) from error


def _check_depths(settings: dict[str, Any]) -> None:
    """Widths cost nothing on the meta device, but each layer takes time and memory to build."""
    for key, value in settings.items():
        if isinstance(value, dict):
            _check_depths(value)
        elif _DEPTH.search(key) and isinstance(value, int) and value > _MOST_LAYERS:
            raise ValueError(f"its {key} is {value:,}, and at most {_MOST_LAYERS:,} are counted")


def _class_and_config(config: Any, transformers: Any) -> tuple[Any, Any]:
    """The class that the config names, or else the one that an auto class would load."""
    name = (config.architectures or [""])[0]
    named = getattr(transformers, name, None) if name else None
    # A multimodal config may name the class of its language model alone.
    for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
        if part is not None and type(part) is getattr(named, "config_class", None):
            return named, part
    # An old or private name, such as LLaMAForCausalLM, still tells the task.
    task = re.search(r"For[A-Z]\w+$", name)
    auto = task and getattr(transformers, f"AutoModel{task[0]}", None)
    mappings = [auto._model_mapping] if auto else []
    mappings += [getattr(transformers, f"MODEL_FOR_{each}_MAPPING", {}) for each in _TASKS.split()]
    mapping = next((each for each in mappings if type(config) in each), transformers.MODEL_MAPPING)
    found = mapping[type(config)]
    return found[0] if isinstance(found, tuple | list) else found, config
