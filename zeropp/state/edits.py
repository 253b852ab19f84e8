"""Noticing that a script or a module has changed weights in place.

The engine keeps several copies of each weight (Note [Three copies]), and users see only one. An
edit to that copy would be overwritten by the next step or gather unless it is carried back to the
master. So whoever shows a copy to user code puts a `Watch` on it, and later hands what the watch
found to the bucket.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from zeropp import log, torch_private
from zeropp.ops import partition
from zeropp.ops.quant import GROUP
from zeropp.plan.layout import Slot
from zeropp.state.parameter import check_replacement


class Watch:
    """Tells which groups of a buffer have changed since the watch was started.

    It compares a hash of each group, since edits through `.data` bump no version counter.
    """

    may_have_changed = True  # it cannot tell without looking

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._hashes = _hash_groups(values)

    def restart(self) -> None:
        partition.fingerprint(self.values, self._hashes)

    def changed_groups(self) -> Tensor:
        return _hash_groups(self.values) != self._hashes


class VersionWatch:
    """A watch that makes no pass over the values, and sees only the edits that autograd sees."""

    def __init__(self, values: Tensor, slots: Sequence[Slot]) -> None:
        self.values, self._slots = values, slots
        self._versions = self._read_versions()

    @property
    def may_have_changed(self) -> bool:
        return self._read_versions() != self._versions

    def changed_groups(self) -> Tensor:
        changed = self.values.new_zeros(self.values.numel() // GROUP, dtype=torch.bool)
        for slot, then, now in zip(self._slots, self._versions, self._read_versions(), strict=True):
            changed[slot.offset // GROUP : -(-(slot.offset + slot.numel) // GROUP)] = now != then
        return changed

    def _read_versions(self) -> list[int]:
        return [torch_private.version(slot.param) for slot in self._slots]


def find_edits(watches: Sequence[Watch | VersionWatch]) -> list[Tensor | None]:
    """For each watch a flag for each group, or None if none changed. The host waits only once."""
    changes = [watch.changed_groups() for watch in watches]
    flags = torch.stack([changed.any() for changed in changes]).tolist() if changes else []
    return [changed if flag else None for changed, flag in zip(changes, flags, strict=True)]


def reclaim(slots: Sequence[Slot], whole: Tensor) -> None:
    """Turn each `param.data = values` into an edit of `whole`, where a watch will see it."""
    start, itemsize = whole.data_ptr(), whole.element_size()
    for slot in slots:
        if slot.numel and slot.param.data_ptr() != start + slot.offset * itemsize:
            view = slot.view(whole)
            check_replacement(slot.name, view, slot.param)
            log.warn_once(
                "A parameter's .data was replaced. The new values are copied over the old "
                "ones, so a backup to restore later must be a clone, not `param.data` itself."
            )
            slot.param.data = view.copy_(slot.param.data)


def _hash_groups(values: Tensor) -> Tensor:
    hashes = torch.empty(values.numel() // GROUP, dtype=torch.int32, device=values.device)
    partition.fingerprint(values, hashes)
    return hashes
