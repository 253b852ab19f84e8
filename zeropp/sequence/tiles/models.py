"""`zeropp.tile_tokens`: giving the parts of a transformers model their tiled `forward`."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from zeropp import log
from zeropp.experts.layer import has_split_experts
from zeropp.plan.tensors import transformers_models
from zeropp.plan.tiled import TokenWise, norms_after_mlps, token_wise_modules, without_adapters
from zeropp.sequence.tiles.forward import Forward
from zeropp.sequence.tiles.head import HeadForward
from zeropp.sequence.tiles.token_wise import TokenWiseForward


def set_tile_tokens(root: nn.Module, tile_tokens: int | None) -> None:
    """Have the transformers models inside `root` run `tile_tokens` at a time, or all at once."""
    for module in root.modules():
        if earlier := Forward.of(module):
            earlier.tile_tokens = None
    if tile_tokens is None:
        return
    models = [model for _, model in transformers_models(root)]
    if not models:
        log.warn(
            f"zeropp.tile_tokens does nothing, as {type(root).__name__} holds no transformers "
            "model. Use TiledMLP and TiledFusedLogitsLoss in its code: see "
            "docs/long-sequences.md."
        )
    for model in models:
        for forward in _forwards_of(model):
            forward.start(tile_tokens)


def _forwards_of(model: Any) -> Iterator[Forward]:
    name, kinds, norms = type(model).__name__, token_wise_modules(model), norms_after_mlps(model)
    for module, kind in kinds.items():
        if has_split_experts(without_adapters(module)):
            # Ranks with different numbers of tiles could not exchange.
            log.warn_once("tile_tokens leaves out the experts, as expert_parallel splits them.")
        else:
            yield Forward.of(module) or TokenWiseForward(module, kind, norms.get(module))
    if set(kinds.values()) <= {TokenWise.NORM}:
        log.warn(f"tile_tokens: {name} has no module that is an MLP alone, so none is tiled.")
    if isinstance(head := model.get_output_embeddings(), nn.Module):
        yield Forward.of(head) or HeadForward(head)
    else:
        log.info(f"tile_tokens: {name} has no head over a vocabulary to tile.")
