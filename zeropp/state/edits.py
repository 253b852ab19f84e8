"""Noticing that a script or a module has changed weights in place.

Note [Edits]
The engine keeps several copies of each weight (Note [Three copies]), and user code sees only one.
An edit goes back in two moves. First it reaches the working weights: below stage 3 the parameters
are those, and at stage 3 a whole buffer is written back when it is given up. Then, as late as
possible, a `Watch` on the working weights finds it and the master takes it in. So weights that
are perturbed and then restored, as SAM does, never round the master.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from zeropp.errors import UsageError
from zeropp.formats import QUANT_GROUP
from zeropp.ops import partition
from zeropp.plan.layout import Slot
from zeropp.state.parameter import check_replacement


class Watch:
    """Tells which groups of a buffer differ from what they were when the watch was made.

    It compares a hash of each group, since edits through `.data` bump no version counter.
    """

    def __init__(self, values: Tensor, home: torch.device | None = None) -> None:
        """If `values` are on their way to a `home` on the host, the hashes are queued to follow."""
        self._hashes = hash_groups(values).to(home, non_blocking=True)

    def changed_groups(self, values: Tensor, start: int = 0) -> Tensor:
        """`values` may be some whole groups of the buffer, from the element `start` on."""
        hashes = self._hashes[start // QUANT_GROUP : (start + values.numel()) // QUANT_GROUP]
        return hash_groups(values) != hashes.to(values.device)

    def differs_from(self, other: "Watch") -> Tensor:
        return (self._hashes != other._hashes).any()


def any_changed(watched: Sequence[tuple[Watch, Tensor]]) -> Tensor | None:
    """One flag for many watches, each with its values, in few launches and with no wait."""
    if not watched:
        return None
    before = torch.cat([watch._hashes.to(values.device) for watch, values in watched])
    now = torch.empty_like(before)
    places = now.split([len(watch._hashes) for watch, _ in watched])
    for (_, values), hashes in zip(watched, places, strict=True):
        partition.fingerprint(values, hashes)
    return (now != before).any()


def unless_empty(changes: Sequence[Tensor]) -> list[Tensor | None]:
    """Each tensor of flags, or None if it has none set. The host waits only once for them all."""
    flags = torch.stack([changed.any() for changed in changes]).tolist() if changes else []
    return [changed if flag else None for changed, flag in zip(changes, flags, strict=True)]


class CastWatch:
    """Tells whether a cast of a weight still equals that weight, so that backward can remake it.

    An answer makes the host wait for the device. So a weight's casts get a true one only in the
    first step that has any. Unless one was edited, later ones are taken on trust, and checked late.
    """

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._trusted: set[Hashable] = set()
        self._caught = False
        self.fooled: Tensor | None = None

    def is_unedited(self, cast: Tensor, weight: Tensor, name: Hashable) -> bool:
        with torch.no_grad():  # bytes are compared, since NaN equals nothing
            ours, theirs = (each.flatten().view(torch.uint8) for each in (weight.to(cast), cast))
            edited = (ours != theirs).any()
        if name in self._trusted and not self._caught:
            self.fooled = edited if self.fooled is None else self.fooled | edited
            return True
        self._seen.add(name)
        self._caught |= (answer := bool(edited))
        return not answer

    def end_step(self) -> None:
        self._trusted, self._seen = self._trusted | self._seen, set()

    def check(self, known_clear: bool = False) -> None:
        """Call before gradients are put to use. It reads `fooled`, unless that is `known_clear`."""
        fooled, self.fooled = self.fooled, None
        if fooled is not None and not known_clear and bool(fooled):
            self._caught = True
            raise UsageError(
                "A module edited a cast of a stage-3 weight through `.data`, which it had not "
                "done to it at first, so these gradients are wrong. Edit the cast under "
                "torch.no_grad() instead of through `.data`, or compute a new tensor from it."
            )


def replaced(slots: Sequence[Slot], whole: Tensor) -> list[Slot]:
    """Those whose parameters have left `whole`, by `param.data = values`."""
    start, itemsize = whole.data_ptr(), whole.element_size()
    return [s for s in slots if s.numel and s.param.data_ptr() != start + s.offset * itemsize]


def reclaimed(slots: Sequence[Slot], whole: Tensor) -> Tensor:
    """A gathered buffer with each `param.data = values` made an edit, which a watch will see.

    If there is any, that is a new buffer: a script may keep the old `.data` as a backup.
    """
    moved = replaced(slots, whole)
    whole = whole.clone() if moved else whole
    for slot in moved:
        check_replacement(slot.name, slot.view(whole), slot.param)
        slot.view(whole).copy_(slot.param.data)
    return whole


def hash_groups(values: Tensor) -> Tensor:
    if not values.is_floating_point():  # the kernel takes floats, and bf16 holds any byte exactly
        values = values.bfloat16()
    hashes = torch.empty(values.numel() // QUANT_GROUP, dtype=torch.int32, device=values.device)
    partition.fingerprint(values, hashes)
    return hashes
