"""How many of a model's parameters one token is computed with.

Families of mixtures of experts name their settings differently, so this reads the built model: it
finds the modules that hold routed experts, and asks their router how many it picks. Shared experts
and dense layers are then simply the rest.
"""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from zeropp import log
from zeropp.plan.experts import expert_modules, matrices_of
from zeropp.plan.layout import full_shape
from zeropp.plan.tokens import ExpertLayer

_TOP_K = ("top_k", "num_experts_per_tok", "top_k_experts")
_IN_CLASS_NAME = re.compile(r"Top(\d+)Router")  # Switch Transformers and NLLB have no setting


def active_parameters(model: nn.Module) -> int:
    return sum(param.numel() for param in model.parameters()) - round(_idle(model, None, set()))


def expert_layers(model: nn.Module) -> Iterator[ExpertLayer]:
    """Yield those that expert parallelism can split."""
    for name, module in expert_modules(model).items():
        block = model.get_submodule(name.replace(".base_layer", "").rpartition(".")[0])
        top_k = _top_k(block, getattr(module, "config", None))
        if top_k and (matrices := matrices_of(module)):
            count, *sides = full_shape(matrices[1])
            yield ExpertLayer(count, min(top_k, count), sides[bool(module.is_transposed)])


def _idle(block: nn.Module, config: Any, seen: set[nn.Parameter]) -> float:
    """The parameters in `block` of the experts that a token is not sent to."""
    config, idle = getattr(block, "config", config), 0.0
    for name, child in block.named_children():
        if not (experts := _routed_experts(block, name, child)):
            idle += _idle(child, config, seen)
        elif top_k := _top_k(block, config):
            params = set(child.parameters()) - seen  # an encoder and a decoder may share theirs
            seen |= params
            idle += sum(param.numel() for param in params) * max(0, 1 - top_k / experts)
        else:
            log.warn_once(
                f"{type(block).__name__} does not say how many experts a token uses, so a step's "
                "time is guessed as if it used them all. Give --step-seconds."
            )
    return idle


def _routed_experts(block: nn.Module, name: str, child: nn.Module) -> int | None:
    """How many experts `child` holds, unless every token uses all of it."""
    if "share" in name:
        return None
    if isinstance(child, nn.Embedding):  # a table whose rows are tiny experts
        rows = child.num_embeddings
        return rows if getattr(block, "num_experts", None) == rows else None
    if name != "experts" and not type(child).__name__.endswith("Experts"):
        return None
    if isinstance(child, nn.ModuleList | nn.ModuleDict):
        return sum(next(each.parameters(), None) is not None for each in child.children())
    stacked = (len(param) for param in child.parameters() if param.dim() == 3)
    return next(stacked, None) or getattr(child, "num_experts", None)


def _top_k(block: nn.Module, config: Any) -> int | None:
    for holder in (block, *block.children(), config):
        if named := _IN_CLASS_NAME.search(type(holder).__name__):
            return int(named[1])
        for key in _TOP_K[holder is config :]:  # in a config, top_k is a setting for sampling
            if isinstance(count := getattr(holder, key, None), int):
                return count
    return None
