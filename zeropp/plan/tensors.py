"""Which modules tensor parallelism splits, by the plan that a transformers model brings."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from zeropp.errors import ConfigError
from zeropp.plan.experts import expert_modules
from zeropp.plan.layout import full_shape
from zeropp.plan.packed import is_plain

KEY = "tensor_parallel.autotp_size"

# These also copy heads to several ranks, which is needless if the size divides the heads.
_PLAINER = {"unit_colwise": "colwise", "unit_rowwise": "rowwise"}
# The styles that leave each rank some of a layer's features, and the side of LoRA that has them.
_LORA_SIDE = {"colwise": "lora_B", "rowwise": "lora_A"}
_SUMMED = "replicated_with_grad_allreduce"
# Modules beside a split layer that some plans leave out: those that see a rank's own features, and
# those that come before the split.
_ON_OWN_FEATURES = re.compile(r"[qkv]_(layer)?norm|act_fn")
_ON_ALL_FEATURES = re.compile(r"(q|kv)_a_\w+|indexer")
_QUERIES_AND_KEYS = re.compile(r"\b(q|k|v|qkv|q_b|kv_b)_proj$|\bquery_key_value$")


class NoPlan(ConfigError):
    """A model that is only run, such as a reward model, may stay whole instead."""


def tensor_plan(model: nn.Module, size: int, tiles: bool = False) -> dict[str, str]:
    """Return transformers' style for each module or parameter of `model` that has one, by name.

    With `tiles` the head stays whole, since tiles take the logits' memory away better.
    """
    plan: dict[str, str] = {}
    for prefix, inner in transformers_models(model):
        experts = tuple(f"{name}." for name in expert_modules(inner))
        rules = _expand(inner)
        rules = {name: rules[name] for name in rules if not f"{name}.".startswith(experts)}
        _check_heads(inner, rules, size)
        layers = dict(inner.named_modules()) | dict(inner.named_parameters(remove_duplicate=False))
        for name, style in (rules | dict.fromkeys(summed_in(inner), _SUMMED)).items():
            if style.startswith("packed_"):
                raise ConfigError(
                    f"{KEY} cannot split {name}: its style {style} gives a rank several ranges of "
                    "a tensor. Remove that layer from model.tp_plan, or remove tensor_parallel."
                )
            plan |= _past_adapters(prefix + name, layers[name], style, size)
        if tiles and (head := inner.get_output_embeddings()) is not None:
            whole = set(head.parameters())
            for name, module in inner.named_modules(prefix=prefix.rstrip(".")):
                if not whole.isdisjoint(module.parameters(recurse=False)):
                    plan.pop(name, None)
    if not plan:
        raise NoPlan(
            f"{KEY} is {size}, but {type(model).__name__} has no plan for tensor parallelism. A "
            "transformers model brings one as base_model_tp_plan. Split any other with torch's "
            "parallelize_module before zeropp.initialize, or remove tensor_parallel."
        )
    return plan


def transformers_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the outermost ones, each with the start of its parameters' names.

    PEFT's wrappers pass attributes on, so classes are asked.
    """
    if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from transformers_models(child, f"{prefix}{name}.")


def _expand(model: Any) -> dict[str, str]:
    """Replace the `*` of the model's rules by the numbers of its layers."""
    rules: dict[str, str] = getattr(model, "_tp_plan", None) or {}
    found = {}
    for name, _ in (*model.named_modules(), *model.named_parameters(remove_duplicate=False)):
        if style := rules.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)):
            found[name] = _PLAINER.get(style, style)
    return found


def summed_in(model: Any) -> Iterator[str]:
    """Yield the modules that see only a rank's own features, though the plan does not say so.

    Plans are mostly tried on inference, where such a gap does no harm. In training, each rank has
    only a term of their gradients.
    """
    rules = _expand(model)
    for owner in dict.fromkeys(n.rpartition(".")[0] for n in rules if rules[n] == "colwise"):
        block = model.get_submodule(owner)
        for name, param in block.named_parameters():
            steps = [owner, *name.split(".")] if owner else name.split(".")
            child, paths = name.partition(".")[0], itertools.accumulate(steps, "{}.{}".format)
            if _ON_ALL_FEATURES.fullmatch(child) or any(path in rules for path in [*paths][1:]):
                continue
            sizes = 1, getattr(block, "head_dim", 1)  # the same values for every head
            if not (_ON_OWN_FEATURES.fullmatch(child) and full_shape(param).numel() in sizes):
                raise ConfigError(
                    f"{KEY} cannot split {owner}: the model's plan leaves out its {name}. If that "
                    'sees all features, give it the style "replicate" in model.tp_plan. If it is '
                    f'the same for every head, "{_SUMMED}". Otherwise remove tensor_parallel.'
                )
            yield f"{owner}.{name}".rpartition(".")[0]


def _past_adapters(name: str, layer: Any, style: str, size: int) -> dict[str, str]:
    """Give the style of a layer that PEFT has wrapped to the right modules inside the wrapper."""
    if hasattr(layer, "modules_to_save"):
        copies = [f"modules_to_save.{adapter}" for adapter in layer.modules_to_save]
        return {f"{name}.{inner}": style for inner in ("original_module", *copies)}
    if hasattr(layer, "token_adapter"):  # which edits rows of the whole weight
        return {}
    if not hasattr(layer, "base_layer"):
        params = layer.parameters(recurse=False) if isinstance(layer, nn.Module) else [layer]
        if not all(map(is_plain, params)):
            raise ConfigError(f"{KEY} cannot split {name}, which is quantized. Leave one out.")
        return {name: style}
    found = _past_adapters(f"{name}.base_layer", layer.base_layer, style, size)
    if side := _LORA_SIDE.get(style):
        if not hasattr(layer, side) or layer.lora_variant:
            raise ConfigError(
                f"{KEY} combines only with plain LoRA, and {name} has another adapter, such as "
                "DoRA. Use plain LoRA, or remove tensor_parallel."
            )
        drops = any(getattr(each, "p", 0) for each in layer.lora_dropout.values())
        if drops and style == "rowwise" and layer.in_features % size:
            raise ConfigError(
                f"{KEY} is {size}, which does not divide the {layer.in_features} inputs of {name}, "
                "so its ranks' dropout would fall out of step. Set lora_dropout to 0."
            )
        found |= {f"{name}.{side}.{adapter}": style for adapter in getattr(layer, side)}
    return found


def _check_heads(model: Any, plan: dict[str, str], size: int) -> None:
    """Each rank must get whole heads, wherever it computes attention on its own part."""
    names = [name for name in plan if plan[name] == "colwise"]
    for name in filter(_QUERIES_AND_KEYS.search, names):
        attention = model.get_submodule(name.rpartition(".")[0])
        config = getattr(attention, "config", None) or model.config.get_text_config()
        keys = "num_attention_heads", "num_key_value_heads"
        counts = {key: count for key in keys if isinstance(count := getattr(config, key, 0), int)}
        if (common := math.gcd(*counts.values())) % size:
            stated = " and ".join(f"{key} is {count}" for key, count in counts.items() if count)
            raise ConfigError(
                f"{KEY} is {size}, which does not divide the heads of {type(model).__name__}: "
                f"{stated}. Use one of {[n for n in range(1, common + 1) if common % n == 0]}."
            )
