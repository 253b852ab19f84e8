"""Sorts an optimizer's state by the ranks that could load it.

Note [Three kinds of optimizer state]
An optimizer sees a flat piece of each parameter, and may keep anything for it. What it keeps under
one key is *element-wise* if every piece has a vector of its own length, and a *scalar* if it is
made of single numbers. Both load on any ranks. Anything else, such as a stack of past gradients,
means something only for that very piece. It is saved with the piece, and so is a scalar that
differs among the pieces. One rank cannot tell the kinds apart: for a piece of one element, a
counter of shape [1] looks element-wise. On an owner (Note [Owners]) the piece is the whole
parameter however many ranks there are, so there all three kinds load anywhere. So they do for an
optimizer on sharded tensors: every rank has all that is not element-wise, and it is saved once.
"""

import collections
import functools
import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeropp import log
from zeropp.checkpoint import values
from zeropp.checkpoint.stored import Checkpoint, raw, reading
from zeropp.errors import CheckpointError
from zeropp.optim.updaters import State, Updater, as_whole, is_elementwise
from zeropp.plan.layout import Piece, Slot

UNEVEN = "optimizer_uneven"  # the record that lists the keys which are saved with each piece


class Outline(NamedTuple):
    """What the other ranks learn of one entry of a piece's state."""

    dtype: torch.dtype | None  # if it looks element-wise
    digest: bytes | None  # if it is made of single numbers


class Sorted(NamedTuple):
    """The keys of one parameter's state. A scalar may be uneven too."""

    elementwise: list[str]
    scalars: list[Any]
    uneven: list[Any]


def outline(state: State, piece: Piece, name: str) -> dict[Any, Outline]:
    """Raises if the state holds something that cannot be saved."""
    found = {}
    for key, value in state.items():
        text, tensors = values.encode({key: value}, f"The optimizer's state[{name}]")
        nameable = isinstance(key, str) and "/" not in key
        fits = nameable and is_elementwise(value) and value.shape == (piece.length,)
        digest = None
        if all(tensor.numel() <= 1 for tensor in tensors):
            digest = hashlib.blake2b(text + b"".join(map(raw, tensors)), digest_size=8).digest()
        found[key] = Outline(value.dtype if fits else None, digest)
    return found


def sort_keys(ranks: Iterable[dict[str, dict[Any, Outline]]]) -> dict[str, Sorted]:
    """From each rank's outlines, by the parameter's name."""
    by_name = collections.defaultdict(list)
    for outlines in ranks:
        for name, own in outlines.items():
            by_name[name].append(own)
    return {name: _sort(pieces) for name, pieces in by_name.items()}


def _sort(pieces: list[dict[Any, Outline]]) -> Sorted:
    keys = Sorted([], [], [])
    for key in dict.fromkeys(key for own in pieces for key in own):
        dtypes, digests = map(set, zip(*{own.get(key, Outline(None, None)) for own in pieces}))
        if len(dtypes) == 1 and None not in dtypes:
            keys.elementwise.append(key)
            continue
        if None not in digests:
            keys.scalars.append(key)
        if None in digests or len(digests) > 1:
            keys.uneven.append(key)
    return keys


def record_of(piece: Piece, name: str, whole: bool = False) -> str:
    start, length = (0, piece.slot.numel) if whole else (piece.start, piece.length)
    return f"optimizer_pieces/{name}@{start}+{length}"


def is_of_slices(checkpoint: Checkpoint, names: dict[Piece, str]) -> bool:
    """Whether any of these parameters has state that means something only for a part of it."""
    with reading(checkpoint.folder):
        uneven = checkpoint.records.get(UNEVEN, dict)()
        records = (
            record_of(piece, name, whole=True) for piece, name in names.items() if name in uneven
        )
        return any(record not in checkpoint.records for record in records)


def read_unsliced(
    checkpoint: Checkpoint, names: dict[Piece, str], updater_of: dict[Slot, Updater]
) -> dict[Piece, State]:
    """All but the element-wise state of this rank's pieces, given their names in the checkpoint."""
    with reading(checkpoint.folder):
        scalars = checkpoint.records["optimizer_scalars"]()
        uneven = checkpoint.records.get(UNEVEN, dict)()
        found = {}
        for piece, name in names.items():
            found[piece] = dict(scalars.get(name, {}))
            replicated = updater_of[piece.slot].replicates
            if own := checkpoint.records.get(record_of(piece, name, whole=replicated)):
                found[piece] |= own()
            elif lost := [key for key in uneven.get(name, []) if key not in found[piece]]:
                raise CheckpointError(
                    f"The optimizer's {lost} for {name} in {checkpoint.folder} does not have one "
                    "value for each element, so it cannot be cut for other ranks or settings. "
                    "Load it as it was saved, or pass load_optimizer_states=False."
                )
            elif name in uneven:
                log.warn_once(
                    f"The optimizer's {uneven[name]} differed among the shards of a parameter "
                    f"in {checkpoint.folder}. These shards are others, and get the first one's."
                )
            if replicated:
                found[piece] = {key: as_whole(value) for key, value in found[piece].items()}
    return found


def on_device(value: Any, device: torch.device) -> Any:
    """Tensors go beside the masters, also inside containers. Plain numbers stay on the host."""
    move = functools.partial(on_device, device=device)
    if isinstance(value, Tensor):
        return value.to(device) if value.dim() else value
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = move(item)
    elif isinstance(value, collections.deque):
        return collections.deque(map(move, value), value.maxlen)
    elif type(value) in (list, tuple):
        return type(value)(map(move, value))
    return value
