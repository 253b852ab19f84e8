"""Whole copies of chosen parameters, for which only those parameters' bytes travel.

A parameter lies in the shards of a few neighbouring ranks, so an all-gather would move the rest of
its bucket too. Here each rank that has a piece of it sends that piece, hop by hop, to all.
"""

import functools
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from zeropp.comm import routes
from zeropp.comm.collective import Action, Collective
from zeropp.errors import ZeroppError
from zeropp.formats import QUANT_GROUP
from zeropp.plan.layout import Slot
from zeropp.plan.owners import Span
from zeropp.state.pulls import pull_master
from zeropp.state.shards import spans_of
from zeropp.torch_private import without_autograd
from zeropp.training.model import Home, ShardedModel


class Copies:
    """Whole copies of some parameters of one unit. The constructor queues the collective.

    The values equal those of `Bucket.read`. A parameter that is wider than `dtype`, and not packed,
    is cast to `dtype` before it is sent.
    """

    def __init__(
        self,
        model: ShardedModel,
        homes: Sequence[Home],
        dtype: torch.dtype | None = None,
        what: Collective | None = None,
    ) -> None:
        self._mesh, self._what = model.step_mesh, what or describe(homes)
        stores = (store for _, bucket, _ in homes for store in (bucket.master, bucket.working))
        self._mesh.drain(host=any(store.offloaded for store in stores))
        flats = [without_autograd(functools.partial(_with_own_piece, h, dtype)) for h in homes]
        self._slots = [home.slot for home in homes]
        places: list[tuple[Span, Tensor]] = []
        for (_, bucket, slot), flat in zip(homes, flats, strict=True):
            parts = flat.split_with_sizes([*map(len, slot.stretches), len(flat) - length_of(slot)])
            places += zip(spans_of(slot, bucket.numel), parts)

        def job() -> list[Tensor]:
            routes.to_everyone(model.shards.mesh, places)
            return flats

        self._ticket = self._mesh.submit(self._what, job)

    def wait(self) -> list[Tensor]:
        """Return the copies: flat, on the device, and padded to whole quantization groups.

        Each has memory of its own, so it can be freed apart from the others.
        """
        flats: list[Tensor] | None = self._mesh.wait(self._ticket)
        if flats is None:
            raise ZeroppError(f"An earlier error ended the attempt to {self._what}. Start again.")
        self._mesh.world.queue.confirm_results()
        return [
            with_padding(slot.split.joined(flat[: slot.numel])) if slot.split else flat
            for slot, flat in zip(self._slots, flats, strict=True)
        ]


def pull_copies(homes: Sequence[Home], dtype: torch.dtype | None = None) -> list[Tensor]:
    """Return what `Copies` would, on this rank alone: see Note [Pulls]."""
    flats = []
    for _, bucket, slot in homes:
        flat = with_padding(pull_master(bucket, slot, bucket.dtype))
        flats.append(flat.to(dtype) if dtype and dtype.itemsize < flat.itemsize else flat)
    return flats


def length_of(slot: Slot) -> int:
    """Return a slot's length in its bucket's elements, which for a packed weight are bytes."""
    return slot.numel * slot.width


def padded(length: int) -> int:
    return -(-length // QUANT_GROUP) * QUANT_GROUP


def with_padding(flat: Tensor) -> Tensor:
    if not (missing := -len(flat) % QUANT_GROUP):
        return flat
    return without_autograd(lambda: pad(flat, (0, missing)))


def shaped(slot: Slot, flat: Tensor) -> Tensor:
    """The parameter's values, as a view of a flat copy that starts with them."""
    values = flat[: length_of(slot)]
    return (values.view(slot.dtype) if slot.dtype else values).view(slot.shape)


def _with_own_piece(home: Home, dtype: torch.dtype | None) -> Tensor:
    """Allocate a flat copy of one parameter, and fill in only this rank's piece."""
    _, bucket, slot = home
    if dtype is None or dtype.itemsize >= bucket.dtype.itemsize:
        dtype = bucket.dtype
    flat = torch.empty(padded(length_of(slot)), dtype=dtype, device=bucket.shard_mesh.world.device)
    flat[length_of(slot) :].zero_()
    piece = bucket.piece_of(slot)
    if length := piece.length * slot.width:
        values = bucket.edited_shard(range(piece.offset, piece.offset + padded(length)))[:length]
        if dtype != bucket.dtype:  # a master is first rounded to the weight that the model uses
            values = values.to(bucket.dtype)
        flat[piece.start * slot.width :][:length].copy_(values)
    return flat


def describe(homes: Sequence[Home]) -> Collective:
    """Name this read for the ranks to agree on. Other parameters must give another name."""
    names = [home.slot.name for home in homes]
    listed: str | Collective = ", ".join(names)
    if len(names) > 3:
        checksum = zlib.crc32(str(listed).encode())
        listed = Action.CHECKSUMMED(Action.AND_MORE(names[0], len(names) - 1), checksum)
    return Action.READ_SOME(homes[0].unit.name, listed)
