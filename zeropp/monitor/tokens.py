"""How many tokens a forward is given, from the shapes of its arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from zeropp.sequence.slices import marks


def count_tokens(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """Return this rank's tokens, padding included, or 0 if the batch shows none.

    They are in `input_ids` or `inputs_embeds`, as a keyword or in a batch that is a dict, or else
    in the first argument, if that is a matrix of indices.
    """
    first = next(iter([*args, *kwargs.values()]), None)
    for batch in kwargs, first:
        for name, features in ("input_ids", 0), ("inputs_embeds", 1):
            if isinstance(batch, Mapping) and isinstance(batch.get(name), Tensor):
                return _count(batch[name], features)
    first = first[0] if isinstance(first, list | tuple) and first else first
    if isinstance(first, Tensor) and first.ndim == 2 and not first.is_floating_point():
        return _count(first, 0)
    return 0


def _count(tensor: Tensor, features: int) -> int:
    if mark := marks.get(tensor):  # a slice of a short sequence may be only a filler
        return int(len(tensor) * mark.tokens)
    return tensor.numel() // max(tensor.shape[-1], 1) if features else tensor.numel()
