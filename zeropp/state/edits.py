"""Noticing that a script or a module has changed weights in place.

Note [Edits]
The engine keeps several copies of each weight (Note [Three copies]), and user code sees only one.
An edit goes back in two moves. First it reaches the working weights: below stage 3 the parameters
are views of them, and at stage 3 a gathered buffer is written back when it is released. Then, as
late as possible, a `Watch` on the working weights finds the edit and the master absorbs it. So
weights that are perturbed and then restored, as SAM does, never round the master.
"""

import zlib
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from zeropp.errors import UsageError
from zeropp.formats import QUANT_GROUP
from zeropp.ops import partition
from zeropp.plan.layout import Slot
from zeropp.state.parameter import check_replacement


class Watch:
    """Tells which quantization groups of a buffer have changed since the watch was made.

    It compares a hash of each, since edits through `.data` bump no version counter.
    """

    def __init__(self, values: Tensor, home: torch.device | None = None) -> None:
        """Hash `values`. If they are being copied to a `home` on the host, copy the hashes too."""
        self.hashes = _hash_groups(values)
        if home is not None and home != values.device:
            self.hashes = self.hashes.to(home, non_blocking=True)

    def changed_groups(self, values: Tensor, start: int = 0) -> Tensor:
        """Return a flag for each quantization group of `values`: whether it has changed.

        `values` may be a part of the watched buffer that begins at its element `start`.
        """
        hashes = self.hashes[start // QUANT_GROUP : (start + values.numel()) // QUANT_GROUP]
        return _hash_groups(values) != hashes.to(values.device)

    def differs_from(self, other: "Watch") -> Tensor:
        return (self.hashes != other.hashes).any()


def any_changed(watched: Sequence[tuple[Watch, Tensor]]) -> Tensor | None:
    """Return a flag for whether any of the watched values have changed, or None for no watches.

    It takes few kernel launches, and the host does not wait for the device.
    """
    if not watched:
        return None
    before = torch.cat([watch.hashes.to(values.device) for watch, values in watched])
    now = torch.empty_like(before)
    places = now.split_with_sizes([watch.hashes.numel() for watch, _ in watched])
    for (_, values), hashes in zip(watched, places, strict=True):
        partition.fingerprint(values, hashes)
    return (now != before).any()


def unless_empty(changes: Sequence[Tensor]) -> list[Tensor | None]:
    """Replace each tensor of flags that has none set by None. The host waits only once."""
    flags = torch.stack([changed.any() for changed in changes]).tolist() if changes else []
    return [changed if flag else None for changed, flag in zip(changes, flags, strict=True)]


class CastWatch:
    """Tells whether a cast of a weight still equals that weight, so that backward can remake it.

    Reading the comparison makes the host wait for the device, so a weight's casts are checked at
    once only in the first step that has any. Later ones are assumed unedited, and `check` raises if
    that was wrong. Once any cast has been found edited, all are checked at once.
    """

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._trusted: set[Hashable] = set()
        self._found_an_edit = False
        self.fooled: Tensor | None = None  # a flag on the device: a trusted cast was edited

    def is_unedited(self, cast: Tensor, weight: Tensor, name: Hashable) -> bool:
        with torch.no_grad():  # bytes are compared, since NaN equals nothing
            ours, theirs = (each.flatten().view(torch.uint8) for each in (weight.to(cast), cast))
            edited = (ours != theirs).any()
        if name in self._trusted and not self._found_an_edit:
            self.fooled = edited if self.fooled is None else self.fooled | edited
            return True
        self._seen.add(name)
        self._found_an_edit |= (answer := bool(edited))
        return not answer

    def end_step(self) -> None:
        self._trusted, self._seen = self._trusted | self._seen, set()

    def check(self, known_clear: bool = False) -> None:
        """Raise if a cast that was assumed unedited was edited. Call before gradients are used.

        With `known_clear` the caller has read `fooled` already, so the host does not wait for it.
        """
        fooled, self.fooled = self.fooled, None
        if fooled is not None and not known_clear and bool(fooled):
            self._found_an_edit = True
            raise UsageError(
                "A module edited a cast of a stage-3 weight through `.data`, which it had not "
                "done to it at first, so these gradients are wrong. Edit the cast under "
                "torch.no_grad() instead of through `.data`, or compute a new tensor from it."
            )


def replaced(slots: Sequence[Slot], whole: Tensor) -> list[Slot]:
    """Return the slots whose parameters no longer view `whole`, after `param.data = values`."""
    start, itemsize = whole.data_ptr(), whole.element_size()
    return [s for s in slots if s.param.data_ptr() != start + s.offset * itemsize and s.numel]


def reclaimed(slots: Sequence[Slot], whole: Tensor) -> Tensor:
    """Return the gathered buffer with each `param.data = values` copied in, as an edit.

    If there was such an assignment, the result is a new buffer, because a script may keep the old
    `.data` as a backup.
    """
    moved = replaced(slots, whole)
    whole = whole.clone() if moved else whole
    for slot in moved:
        check_replacement(slot.name, slot.view(whole), slot.param)
        slot.view(whole).copy_(slot.param.data)
    return whole


def checksum(values: Tensor) -> int:
    """Return one number by which ranks can compare `values`. The host waits for it."""
    return zlib.crc32(_hash_groups(values).cpu().numpy().data)


def _hash_groups(values: Tensor) -> Tensor:
    """Return a 32-bit hash of each quantization group of `values`."""
    if not values.is_floating_point():  # the kernel takes floats, and bf16 holds any byte exactly
        values = values.bfloat16()
    hashes = values.new_empty(values.numel() // QUANT_GROUP, dtype=torch.int32)
    partition.fingerprint(values, hashes)
    return hashes
