"""Stage-3 weights that the user reads or edits outside forward and backward.

A *full* is an exact, whole copy of one parameter, with a watch on it. Edits to the copy are written
to the working weights when it comes back (Note [Edits]).

Note [Pinned parameters]
Inside `GatheredParameters` a parameter is *pinned*: it is a view of its full, and its bucket
neither binds nor releases it. A forward there gathers the unit as usual, for the other parameters.
A unit whose parameters are all pinned needs no gather, so a rank may then call it alone.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from zeropp.comm.collective import Action
from zeropp.plan.layout import Slot
from zeropp.state import parameter
from zeropp.state.bucket import Bucket, Weights, publish
from zeropp.state.edits import Watch, unless_empty
from zeropp.torch_private import holders
from zeropp.training.copies import Copies, length_of, padded, shaped
from zeropp.training.edit_sharing import remember, share_edit
from zeropp.training.model import Home, ShardedModel
from zeropp.training.unit import Unit, UnitState

_CHECKED_AT_EACH_READ = 16  # of the older fulls, since a script may keep a view of every parameter


class _FullParam:
    def __init__(self, home: Home, flat: Tensor) -> None:
        self.unit, self.bucket, self.slot = home
        self.flat, self._watch = flat, Watch(flat)
        self.before: Tensor | None = None  # the values from which a pinned one is edited
        self.pins = 0  # how many open `GatheredParameters` have it
        # The groups that this rank alone has written back, and the bucket's generation then.
        self.written: Tensor | None = None
        self._generation = self.bucket.generation

    def changed_groups(self) -> Tensor:
        return self._watch.changed_groups(self.flat)

    def write_back(self, changed: Tensor) -> None:
        self.bucket.write_edits(self.slot.offset, self.flat, changed)
        self._watch = Watch(self.flat)
        self.written, self._generation = self.with_written(changed), self.bucket.generation

    def with_written(self, changed: Tensor) -> Tensor:
        """Those flags, and the groups written earlier, unless the weights were assigned since."""
        is_current = self._generation == self.bucket.generation
        return changed | self.written if self.written is not None and is_current else changed

    def refresh(self, flat: Tensor) -> None:
        """Take newly gathered values in place, so that the user's views follow."""
        self.flat.data.copy_(flat)
        self._watch, self.written = Watch(self.flat), None

    def bind(self) -> None:
        self.bucket.pinned[self.slot] = self.flat
        parameter.bind(self.slot.param, shaped(self.slot, self.flat))

    def reclaim(self) -> None:
        """Make a `param.data = values` an edit, in new memory: the old may be kept as a backup."""
        param = self.slot.param
        if self.slot.numel and param.data_ptr() != self.flat.data_ptr():
            parameter.check_replacement(self.slot.name, shaped(self.slot, self.flat), param)
            with torch.inference_mode(False):
                self.flat = self.flat.clone()
            shaped(self.slot, self.flat).copy_(param.data)
            self.bind()


def _write_back(fulls: Iterable[_FullParam]) -> None:
    fulls = list(fulls)
    changes = unless_empty([full.changed_groups() for full in fulls])
    for full, changed in zip(fulls, changes, strict=True):
        if changed is not None:
            full.write_back(changed)


class _GradientTo(torch.autograd.Function):
    """Lent values that send their gradient to the released parameter."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, values: list[Tensor]) -> Tensor:
        return values[0].data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class FullParams:
    def __init__(self, model: ShardedModel) -> None:
        self._model = model
        self.pins: Counter[Unit] = Counter()  # how many of each unit's parameters are pinned
        self._pinned: dict[Slot, _FullParam] = {}
        self._summoned: dict[
            Slot, _FullParam
        ] = {}  # to operations, whose results may be views of them
        # Only the latest is lent again without a gather. Then whether a read is collective is the
        # same on all ranks, and a loop over all parameters does not hold the whole model.
        self._latest: Slot | None = None

    @property
    def any_out(self) -> bool:
        return bool(self._summoned or self._pinned)

    def read(self, home: Home) -> Tensor:
        """A copy of a released parameter, whose edits are the caller's own."""
        _write_back(filter(None, [self._summoned.get(home.slot)]))
        copies = Copies(self._model, [home], what=Action.READ(home.slot.name))
        return shaped(home.slot, copies.wait()[0])

    def summon(self, home: Home) -> Tensor:
        """One parameter's values, while the parameter itself stays released."""
        slot = home.slot
        if self._latest is not slot:
            self._end_unviewed()
            (self._summoned[slot],) = self._open([home])
            self._latest = slot
        values = shaped(slot, self._summoned[slot].flat).data
        if slot.param.requires_grad and torch.is_grad_enabled():
            values = _GradientTo.apply(slot.param, [values])
        return values

    def pin(self, homes: Sequence[Home]) -> None:
        """See Note [Pinned parameters]. If a gather fails, none of them is pinned."""
        self._end_unviewed()
        missing: dict[Bucket, list[Home]] = {}
        for home in homes:
            if home.slot not in self._pinned:
                missing.setdefault(home.bucket, []).append(home)
        for full in [full for each in missing.values() for full in self._open(each)]:
            full.bind()
            full.before = remember(self._model, full.flat)
            self._pinned[full.slot] = full
            self.pins[full.unit] += 1
            if self.pins[full.unit] == sum(len(bucket.slots) for bucket in full.unit.buckets):
                full.unit.state = UnitState.PINNED
        for home in homes:
            self._pinned[home.slot].pins += 1

    def unpin(self, homes: Sequence[Home], modifier_rank: int | None) -> None:
        fulls = [self._pinned[home.slot] for home in homes]
        try:
            self._agree_on_edits(fulls, modifier_rank)
        finally:
            for full in fulls:
                full.pins -= 1
                if not full.pins:
                    self._release(full)

    def _release(self, full: _FullParam) -> None:
        del self._pinned[full.slot]
        full.bucket.unpin(full.slot)
        full.unit.state = UnitState.RELEASED
        self.pins[full.unit] -= 1
        if not self.pins[full.unit]:
            del self.pins[full.unit]

    def _agree_on_edits(self, fulls: list[_FullParam], modifier_rank: int | None) -> None:
        """Give every rank the same values of each parameter that any rank has edited."""
        for full in fulls:
            full.reclaim()
        changes = unless_empty([full.changed_groups() for full in fulls])
        own = {
            (index, self._model.mesh.rank)
            for index, (full, changed) in enumerate(zip(fulls, changes, strict=True))
            if changed is not None or full.written is not None
        }
        what = Action.UNPIN(fulls[0].unit.name)
        if not self._model.mesh.any(what, bool(own)):
            return
        editors: dict[int, list[int]] = {}
        for index, rank in sorted(self._model.mesh.all_reduce_object(what, own, self._firsts)):
            editors.setdefault(index, []).append(rank)
        for index, ranks in editors.items():
            self._share(fulls[index], ranks if modifier_rank is None else [modifier_rank])
        # A unit that was gathered before an early write may since have put the old values back.
        edited = [fulls[index] for index in editors]
        changes = unless_empty([full.with_written(full.changed_groups()) for full in edited])
        for full, changed in zip(edited, changes, strict=True):
            if changed is not None:
                full.write_back(changed)
            full.written = None

    def _firsts(self, *edits: set[tuple[int, int]]) -> set[tuple[int, int]]:
        """Of each full's editors, the first in each group of ranks that steps on its own."""
        size, last_to_first = (
            self._model.step_mesh.shards,
            sorted(set().union(*edits), reverse=True),
        )
        return set({(index, rank // size): (index, rank) for index, rank in last_to_first}.values())

    def _share(self, full: _FullParam, editors: list[int]) -> None:
        """With local steps, groups that have all edited a parameter each keep their own result."""
        mesh, group = self._model.mesh, self._model.step_mesh
        what = Action.SHARE_EDITS(full.slot.name)
        if len(editors) * group.shards == mesh.size:
            group.broadcast(what, full.flat, editors[mesh.rank // group.size] % group.size)
        else:
            share_edit(self._model, what, full.flat, full.before, editors[0])
        full.before = remember(self._model, full.flat)

    def refresh_pinned(self, buckets: Iterable[Bucket]) -> None:
        """Show the new weights of `buckets` in the open `GatheredParameters` blocks. Collective."""
        for bucket in buckets:
            if fulls := [self._pinned[slot] for slot in bucket.pinned]:
                flats = self._gather([Home(full.unit, bucket, full.slot) for full in fulls])
                for full, flat in zip(fulls, flats, strict=True):
                    full.refresh(flat)
                    full.before = remember(self._model, flat)

    def write_back(self) -> None:
        _write_back((self._summoned | self._pinned).values())

    def take_back(self) -> None:
        """End every full that no `GatheredParameters` holds."""
        if self._summoned:
            _write_back(full for full in self._summoned.values() if not full.pins)
        self._summoned, self._latest = {}, None

    def _end_unviewed(self) -> None:
        """End the latest full and some of the oldest, unless the user has a view of them."""
        oldest = itertools.islice(self._summoned, _CHECKED_AT_EACH_READ)
        slots, self._latest = dict.fromkeys(filter(None, [*oldest, self._latest])), None
        viewed = {slot for slot in slots if holders(self._summoned[slot].flat) > 1}
        _write_back(self._summoned[slot] for slot in slots if slot not in viewed)
        for slot in slots:
            full = self._summoned.pop(slot)
            if slot in viewed:
                self._summoned[slot] = full  # now the last to be checked again

    def _open(self, homes: list[Home]) -> list[_FullParam]:
        """Gather some parameters of one bucket. One that is lent already keeps its memory."""
        _write_back(self._summoned[home.slot] for home in homes if home.slot in self._summoned)
        fulls = []
        for home, flat in zip(homes, self._gather(homes), strict=True):
            if (full := self._summoned.get(home.slot)) is not None:
                full.refresh(flat)
            fulls.append(full or _FullParam(home, flat.data))
        return fulls

    def _gather(self, homes: list[Home]) -> list[Tensor]:
        bucket = homes[0].bucket
        if bucket.state is Weights.UNPUBLISHED:  # or publishing would overwrite the user's edits
            publish([bucket])
        if len(homes) < len(bucket.slots):
            return Copies(self._model, homes).wait()
        whole = bucket.read()  # an all-gather is the quickest way to get all of it
        return [whole[slot.offset : slot.offset + padded(length_of(slot))] for *_, slot in homes]
