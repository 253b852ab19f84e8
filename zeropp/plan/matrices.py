"""Telling a model's hidden matrices, which suit Muon, from its embeddings, heads and vectors."""

from collections import Counter

from torch import Tensor, nn

from zeropp.plan.layout import full_shape

_LISTS = (nn.ModuleList, nn.Sequential)


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Return the parameters that Muon should step, without reading their values.

    A parameter's own `use_muon` attribute decides, if it has one.
    """
    named = model.named_parameters(remove_duplicate=False)
    outer = {param for name, param in named if "embed" in name.lower() or "lm_head" in name}
    outer |= {param for module in _embeddings_and_heads(model) for param in module.parameters()}

    def is_hidden(param: Tensor) -> bool:
        return param not in outer and sum(size > 1 for size in full_shape(param)) >= 2

    return {param for param in model.parameters() if getattr(param, "use_muon", is_hidden(param))}


def _embeddings_and_heads(model: nn.Module) -> list[nn.Module]:
    """Return the embeddings and output heads. A weight that is tied to theirs counts too."""
    modules = list(model.modules())
    embeddings = [each for each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    vocabularies = {each.num_embeddings for each in embeddings}
    linears = [each for each in modules if isinstance(each, nn.Linear)]
    listed = {inner for each in modules if isinstance(each, _LISTS) for inner in each.modules()}
    heads: list[nn.Module] = [
        each for each in linears if each.out_features in vocabularies and each not in listed
    ]
    # The last layer is a head too, unless the model ends in the middle of its repeated blocks.
    repeated = _inside_repeated_blocks(modules)
    heads += [each for each in linears[-1:] if each not in repeated]
    for module in modules:  # a transformers model names its own head
        if callable(getter := getattr(type(module), "get_output_embeddings", None)):
            heads += [head] if isinstance(head := getter(module), nn.Module) else []
    return embeddings + heads


def _inside_repeated_blocks(modules: list[nn.Module]) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for module in modules:
        blocks = list(module.children()) if isinstance(module, _LISTS) else []
        counts = Counter(map(type, blocks))
        for block in blocks:
            if counts[type(block)] > 1:
                found |= set(block.modules()) - {block}
    return found
