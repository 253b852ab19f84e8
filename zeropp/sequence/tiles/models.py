"""`zeropp.tile_tokens`: finding the parts of a transformers model that can run in tiles.

transformers has no interface that names them, but its models follow conventions. A module is
chosen by the name of its class, and tried on a sample before it is first tiled.
"""

import inspect
import re
from collections.abc import Iterator

import torch
from torch import nn

from zeropp import log
from zeropp.sequence.tiles.forwards import Forward, HeadForward, TokenWiseForward

_MLP = re.compile(r"MLP|Mlp|FeedForward|FFN|LayerFF|Dense(Gated)?ActDense")
_NORM = re.compile(r"(RMS|Layer)Norm$")
_ROUTES_TOKENS = re.compile(r"Router|Gate$|Gating$|Experts$")
_EXPERTS_ARGUMENTS = 3  # the hidden states, and each token's experts and their weights


def set_tile_tokens(root: nn.Module, tile_tokens: int | None) -> None:
    """Have the transformers models inside `root` run `tile_tokens` at a time, or all at once."""
    for module in root.modules():
        if earlier := Forward.of(module):
            earlier.tile_tokens = None
    if tile_tokens is None:
        return
    models = list(_models_in(root))
    if not models:
        log.warn(
            f"zeropp.tile_tokens does nothing, as {type(root).__name__} holds no transformers "
            "model. Use TiledMLP and TiledFusedLogitsLoss in its code: see docs/tiles.md."
        )
    for model in models:
        name, head = type(model).__name__, model.get_output_embeddings()  # type: ignore[operator]
        forwards = list(_token_wise_forwards(model, head))
        if all(_NORM.search(type(each.module).__name__) for each in forwards):
            log.warn(f"tile_tokens: {name} has no module that is an MLP alone, so none is tiled.")
        if isinstance(head, nn.Module):
            forwards.append(Forward.of(head) or HeadForward(head))
        else:
            log.info(f"tile_tokens: {name} has no head over a vocabulary to tile.")
        for forward in forwards:
            forward.start(tile_tokens)


def _models_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost ones. PEFT's wrappers pass attributes on, so classes are asked."""
    if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        yield module
    else:
        for child in module.children():
            yield from _models_in(child)


def _token_wise_forwards(module: nn.Module, head: object) -> Iterator[Forward]:
    if module is head or isinstance(module, torch.jit.ScriptModule):
        return
    name = type(module).__name__
    if name.endswith("Experts") and _takes(module, _EXPERTS_ARGUMENTS):
        # transformers' interface for experts promises this. A sample could not show it, since one
        # token's experts change the sizes, and so the rounding, of the others' products.
        yield Forward.of(module) or TokenWiseForward(module, trusted=True)
    elif _MLP.search(name) and not any(map(_looks_at_all_tokens, module.modules())):
        yield Forward.of(module) or TokenWiseForward(module)
    elif _NORM.search(name) and not type(module).forward.__module__.startswith("torch."):
        # torch's own norms save only their input. Those written out in Python save fp32 copies.
        yield Forward.of(module) or TokenWiseForward(module, cheap=True)
    else:
        for child in module.children():
            yield from _token_wise_forwards(child, head)


def _takes(module: nn.Module, count: int) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 1 + count


def _looks_at_all_tokens(module: nn.Module) -> bool:
    """A router's logits are collected for an auxiliary loss, and BatchNorm keeps statistics."""
    routes = _ROUTES_TOKENS.search(type(module).__name__) or hasattr(module, "experts")
    return bool(routes) or hasattr(module, "track_running_stats")
