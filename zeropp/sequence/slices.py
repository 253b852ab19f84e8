"""A rank's slice of a batch, and what the ranks of a group know of the whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from zeropp.comm.collective import Action
from zeropp.comm.sequence_group import SequenceGroup
from zeropp.errors import UsageError
from zeropp.sequence.exchanges import even_parts

IGNORED = -100  # the label of a token that has no loss


class Mark(NamedTuple):
    """What the loader knows of a slice. Scripts pass batches on key by key, so tensors carry it."""

    tokens: int  # 0 if the sequence was too short to reach this rank, which then has a filler
    given_positions: bool


marks = WeakIdKeyDictionary()


def cut(batch: Any, group: SequenceGroup, device: torch.device) -> dict[str, Any]:
    """Return this rank's slice of `batch`, with `shift_labels` in place of `labels`."""
    is_mapping = isinstance(batch, Mapping)
    tokens = batch.get("input_ids", batch.get("inputs_embeds")) if is_mapping else None
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or not tokens.shape[1]:
        raise UsageError(
            "Sequence parallelism needs batches that are dicts, with input_ids or inputs_embeds "
            "as a tensor of shape (batch, tokens). Give the loader a collator that makes those."
        )
    batch = {name: value for name, value in batch.items() if value is not None}
    rows, length = tokens.shape[:2]
    for name in batch.keys() & {"labels", "shift_labels", "position_ids", "attention_mask"}:
        shape = tuple(getattr(batch[name], "shape", ()))
        if shape not in ((rows, length), (1, length)):
            raise UsageError(
                f"Sequence parallelism cuts a batch along its tokens, so {name} must be a tensor "
                f"of shape {(rows, length)}, not {shape}."
            )
    own = even_parts(length, group.size)[group.rank]
    mark = Mark(len(own), "position_ids" in batch)
    batch.setdefault("position_ids", torch.arange(length).expand(rows, -1))
    if (labels := batch.pop("labels", None)) is not None:
        batch.setdefault("shift_labels", functional.pad(labels[:, 1:], (0, 1), value=IGNORED))

    for name, value in batch.items():
        if not isinstance(value, Tensor):
            continue
        per_token = value.shape[:2] in ((rows, length), (1, length))
        part = value[:, own.start : own.stop] if per_token else value
        part = _filler(name, value) if per_token and not own else part
        batch[name] = part.clone(memory_format=torch.contiguous_format).to(device)
        if per_token:
            marks[batch[name]] = mark
    return batch


def _filler(name: str, whole: Tensor) -> Tensor:
    """Models cannot run on no tokens. This one has no label, and attention leaves it out."""
    last = whole[:, -1:]
    blank = {"shift_labels": IGNORED, "attention_mask": 0}
    return torch.full_like(last, blank[name]) if name in blank else last


@dataclass(frozen=True)
class Whole:
    """The sequence that a group's slices make up. Its tensors are on the host."""

    group: SequenceGroup
    lengths: list[int]  # of each rank's slice
    positions: Tensor
    real: Tensor | None  # the attention mask, if the batch has one

    @property
    def own(self) -> range:
        start = sum(self.lengths[: self.group.rank])
        return range(start, start + self.lengths[self.group.rank])

    @cached_property
    def positions_on_device(self) -> Tensor:
        return self.positions.to(self.group.mesh.world.device, non_blocking=True)

    @staticmethod
    def join(group: SequenceGroup, rows: int, positions: Tensor, mask: Tensor | None) -> "Whole":
        """Collective. The host waits for the device here, as transformers does to make a mask."""
        own = [None if t is None else t.to("cpu", copy=True) for t in (positions, mask)]
        shared = rows, *(None if each is None else each.expand(rows, -1) for each in own)
        all_rows, places, masks = zip(
            *group.mesh.all_gather_object(Action.JOIN_SLICES(), shared), strict=True
        )
        if len({(n, each is None) for n, each in zip(all_rows, masks, strict=True)}) > 1:
            raise UsageError(
                f"Ranks {list(group.ranks)} must have slices of one batch, but their batch sizes "
                f"are {list(all_rows)}, and {sum(each is not None for each in masks)} of them have "
                "an attention_mask. Take the batches from UlyssesSPDataLoaderAdapter."
            )
        real = None if mask is None else torch.cat(masks, dim=1).bool()
        return Whole(group, [each.shape[1] for each in places], torch.cat(places, dim=1), real)
