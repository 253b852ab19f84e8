"""The modules of a transformers model that `zeropp.tile_tokens` runs in tiles.

transformers has no interface that names them, but its models follow conventions, so a module is
chosen by the name of its class.
"""

import enum
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_MLP = re.compile(r"MLP|Mlp|FeedForward|FFN|LayerFF|Dense(Gated)?ActDense")
_NORM = re.compile(r"(RMS|Layer)Norm$")
_ROUTES_TOKENS = re.compile(r"Router|Gate$|Gating$|Experts$")
_AFTER_MLP = re.compile(r"post_(feedforward|mlp|ffn)_(layer)?norm$")  # the name of the attribute
_EXPERTS_ARGUMENTS = 3  # the hidden states, and each token's experts and their weights


class TokenWise(enum.Enum):
    EXPERTS = enum.auto()
    MLP = enum.auto()
    NORM = enum.auto()


def token_wise_modules(model: Any) -> dict[nn.Module, TokenWise]:
    """Return those that seem to treat each token alone, but for the head."""
    return dict(_search(model, model.get_output_embeddings()))


def norms_after_mlps(model: Any) -> dict[nn.Module, nn.Module]:
    """Return the norm that seems to take an MLP's result, for each MLP that has one."""
    kinds = token_wise_modules(model)
    return {
        mlp: norm
        for layer in model.modules()
        for name, norm in layer.named_children()
        if _AFTER_MLP.match(name) and kinds.get(norm) is TokenWise.NORM
        for mlp in layer.children()
        if kinds.get(mlp) is TokenWise.MLP
    }


def without_adapters(module: Any) -> nn.Module:
    """Return the module inside any wrappers of PEFT's."""
    base: nn.Module = module.get_base_layer() if hasattr(type(module), "get_base_layer") else module
    return base


def _search(module: nn.Module, head: object) -> Iterator[tuple[nn.Module, TokenWise]]:
    if module is head or isinstance(module, torch.jit.ScriptModule):
        return
    name, base = type(module).__name__, without_adapters(module)
    # PEFT adds LoRA to the experts only while its wrapper runs, so a tile's recompute needs that.
    if type(base).__name__.endswith("Experts") and _takes(base, _EXPERTS_ARGUMENTS):
        yield module, TokenWise.EXPERTS
    elif _MLP.search(name) and not any(map(_looks_at_all_tokens, module.modules())):
        yield module, TokenWise.MLP
    elif _NORM.search(name) and not type(module).forward.__module__.startswith("torch."):
        # torch's own norms save only their input. Those written out in Python save fp32 copies.
        yield module, TokenWise.NORM
    else:
        for child in module.children():
            yield from _search(child, head)


def _takes(module: nn.Module, count: int) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 1 + count


def _looks_at_all_tokens(module: nn.Module) -> bool:
    """A router's logits are collected for an auxiliary loss, and BatchNorm keeps statistics."""
    routes = _ROUTES_TOKENS.search(type(module).__name__) or hasattr(module, "experts")
    return bool(routes) or hasattr(module, "track_running_stats")
