"""Stage-3 weights that the user reads or edits outside forward and backward.

A *full parameter* is an exact, whole copy of one parameter, as FSDP's `summon_full_params` gives.
It is watched for edits, which are written back to the working weights (Note [Edits]).

Note [Pinned parameters]
Inside `GatheredParameters` a parameter is *pinned*: it is a view of its full parameter, and its
bucket neither binds nor releases it. A forward there gathers the unit as usual, for the other
parameters. A unit whose parameters are all pinned needs no gather.

Note [Lone copies]
If the other ranks do not come to a read, this one pulls a *lone* copy. That changes nothing that
the ranks share, such as which parameter was summoned last. Nor is a lone copy written back, since a
rank has only its own part of the weights to write to. If it turns out to be edited, all ranks must
meet: they may all have made the edit, at times too far apart for one ballot.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zeropp.comm.collective import Action
from zeropp.comm.mesh import Mesh
from zeropp.errors import UsageError
from zeropp.formats import QUANT_GROUP
from zeropp.plan.layout import Slot
from zeropp.state import parameter
from zeropp.state.bucket import Bucket, Weights, publish
from zeropp.state.edits import Watch, unless_empty
from zeropp.torch_private import holders
from zeropp.training.copies import (
    Copies,
    describe,
    length_of,
    padded,
    pull_copies,
    shaped,
    with_padding,
)
from zeropp.training.edit_sharing import remember, share_edit
from zeropp.training.model import Home, ShardedModel
from zeropp.training.unit import Unit, UnitState

# How many older full parameters each read tries to free. It is bounded because a script may keep a
# view of every parameter, and checking them all at each read would take quadratic time.
_CHECKED_AT_EACH_READ = 16
# Seconds to wait for a slow rank at `GatheredParameters`. An edit needs all ranks in the block.
_PATIENCE_AT_A_BLOCK = 30.0


class _FullParam:
    def __init__(self, home: Home, flat: Tensor, mesh: Mesh, is_lone: bool = False) -> None:
        self.unit, self.bucket, self.slot = home
        self._mesh = mesh
        self.is_lone = is_lone  # see Note [Lone copies]
        self.flat, self._watch = flat, Watch(flat)
        self.before: Tensor | None = None  # while pinned: the values before edits, for `share_edit`
        self.pins = 0  # how many open `GatheredParameters` blocks include it
        # Flags for the quantization groups that this rank has written back before the ranks agreed
        # on the edits, and the bucket's generation at that time.
        self.written: Tensor | None = None
        self._generation = self.bucket.generation
        self.bucket.shelf.edits.add(self)

    def lay_over(self, values: Tensor, start: int) -> None:
        """Copy the edits into pulled `values`, which are the bucket's from element `start` on."""
        for offset, flat, changed in self._in_bucket(self.with_written(self.changed_groups())):
            first, last = max(start, offset), min(start + len(values), offset + len(flat))
            if first < last:
                own, flags = (
                    slice(first - offset, last - offset),
                    changed.repeat_interleave(QUANT_GROUP),
                )
                theirs = values[first - start : last - start]
                theirs.copy_(torch.where(flags[own], flat[own].to(theirs.dtype), theirs))

    def _in_bucket(self, changed: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each stretch's start in the bucket, its values, and its `changed` flags."""
        slot = self.slot
        if slot.split is None:
            yield slot.offset, self.flat, changed
            return
        by_element = self.flat, changed.repeat_interleave(QUANT_GROUP)
        for part, stretch in enumerate(slot.stretches):
            own = (slot.split.part_of(each[: slot.numel], part).flatten() for each in by_element)
            values, flags = map(with_padding, own)
            yield stretch.start, values, flags.view(-1, QUANT_GROUP).any(1)

    def changed_groups(self) -> Tensor:
        return self._watch.changed_groups(self.flat)

    def write_back(self, changed: Tensor) -> None:
        with self._mesh.writing():
            for stretch in self._in_bucket(changed):
                self.bucket.write_edits(*stretch)
        self._watch = Watch(self.flat)
        self.written, self._generation = self.with_written(changed), self.bucket.generation

    def with_written(self, changed: Tensor) -> Tensor:
        """Return the `changed` flags, plus those of the quantization groups written back earlier.

        The earlier ones no longer count if the bucket has been stepped or assigned since.
        """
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
        """If the script has set `param.data = values`, treat that as an edit of the copy.

        The values go into new memory, since the script may keep the old `.data` as a backup.
        """
        param = self.slot.param
        if self.slot.numel and param.data_ptr() != self.flat.data_ptr():
            parameter.check_replacement(self.slot.name, shaped(self.slot, self.flat), param)
            with torch.inference_mode(False):
                self.flat = self.flat.clone()
            shaped(self.slot, self.flat).copy_(param.data)
            self.bind()


class _GradientTo(torch.autograd.Function):
    """Passes a full parameter's values forward, and their gradient to the released parameter."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, values: list[Tensor]) -> Tensor:
        return values[0].data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class FullParams:
    def __init__(self, model: ShardedModel) -> None:
        self._model, self._mesh = model, model.step_mesh
        self.pins: Counter[Unit] = Counter()  # how many of each unit's parameters are pinned
        self._pinned: dict[Slot, _FullParam] = {}
        # Gathered for a script's operations, and kept because the results may be views of them.
        self._summoned: dict[Slot, _FullParam] = {}
        # Only the last one summoned is reused without a gather. So all ranks agree on whether a
        # read is collective, and a loop over all parameters does not hold the whole model.
        self._latest: Slot | None = None
        self._lone: dict[Slot, _FullParam] = {}  # summoned by this rank alone
        self._edited: set[str] = set()  # the summoned parameters, since `confirm_edits`

    @property
    def any_gathered(self) -> bool:
        """Whether any parameter is summoned or pinned, or has an edit to confirm."""
        return bool(self._summoned or self._pinned or self._lone or self._edited)

    def read(self, home: Home) -> Tensor:
        """Return a copy of a released parameter. Edits to the copy do not reach the model."""
        what = Action.READ(home.slot.name)

        def together() -> list[Tensor]:
            self._write_back(filter(None, [self._summoned.get(home.slot)]))
            return Copies(self._model, [home], what=what).wait()

        self._share_lone_edits([home.slot])
        flats = self._mesh.read(what, together, lambda: pull_copies([home]))
        return shaped(home.slot, flats[0])

    def summon(self, home: Home) -> Tensor:
        """Return one parameter's whole values, while the parameter itself stays released."""
        slot = home.slot
        if self._lone:
            self._drop_unviewed_lone(slot)
        if self._latest is slot:
            full = self._summoned[slot]
        else:
            full = self._mesh.read(
                describe([home]), lambda: self._summon(home), lambda: self._summon_alone(home)
            )
        values = shaped(slot, full.flat).data
        if slot.param.requires_grad and torch.is_grad_enabled():
            values = _GradientTo.apply(slot.param, [values])
        return values

    def summon_to_edit(self, home: Home) -> None:
        """Meet all ranks, as each writes only its own part back, and have the parameter at hand."""
        self._share_lone_edits([home.slot])
        self._mesh.barrier(Action.EDIT(home.slot.name))
        self._edited.add(home.slot.name)  # even on a rank where it changes nothing
        if self._latest is not home.slot:
            with self._mesh.agreed():
                self._summon(home)

    def _summon(self, home: Home) -> _FullParam:
        self._drop_unviewed()
        (self._summoned[home.slot],) = self._open([home])
        self._latest = home.slot
        return self._summoned[home.slot]

    def _summon_alone(self, home: Home) -> _FullParam:
        (flat,) = pull_copies([home])
        if (full := self._lone.pop(home.slot, None)) is not None:
            full.refresh(flat)
        self._lone[home.slot] = full = full or _FullParam(home, flat, self._mesh, is_lone=True)
        return full

    def _drop_unviewed_lone(self, wanted: Slot) -> None:
        oldest = itertools.islice(self._lone, _CHECKED_AT_EACH_READ)
        slots = list(dict.fromkeys([*oldest, next(reversed(self._lone)), wanted]))
        self._share_lone_edits(slots)
        for slot in slots:
            if (full := self._lone.pop(slot, None)) and holders(full.flat) > 1:
                self._lone[slot] = full

    def after_use(self, slot: Slot) -> None:
        """An operation has run on what `summon` returned."""
        self._share_lone_edits([slot])

    def _share_lone_edits(self, slots: Iterable[Slot]) -> None:
        """Write back the lone copies that are edited, which is collective: Note [Lone copies]."""
        fulls = [self._lone[slot] for slot in slots if slot in self._lone]
        changes = unless_empty([full.changed_groups() for full in fulls])
        for full, changed in zip(fulls, changes, strict=True):
            if changed is not None:
                del self._lone[full.slot]
                self._mesh.barrier(Action.EDIT(full.slot.name))
                self._adopt(full)
                self._summoned[full.slot] = full
                full.write_back(changed)

    def _adopt(self, full: _FullParam) -> None:
        """Treat a lone copy as if all ranks had gathered it, now that they have met. Collective."""
        if full.bucket.state is Weights.UNPUBLISHED:  # or publishing would overwrite the edits
            publish([full.bucket])
            self._mesh.drain(host=True)
        self._write_back(filter(None, [self._summoned.pop(full.slot, None)]))
        full.is_lone, self._latest = False, None

    def pin(self, homes: Sequence[Home], may_go_alone: bool) -> None:
        """Gather and pin parameters: Note [Pinned parameters]. If a gather fails, pin none."""
        missing = [home for home in homes if home.slot not in self._pinned]
        self._share_lone_edits(home.slot for home in missing)

        def together() -> list[_FullParam]:
            self._drop_unviewed()
            by_bucket: dict[Bucket, list[Home]] = {}
            for home in missing:
                by_bucket.setdefault(home.bucket, []).append(home)
            return [full for each in by_bucket.values() for full in self._open(each)]

        def alone() -> list[_FullParam]:
            pairs = zip(missing, pull_copies(missing), strict=True)
            return [_FullParam(home, flat, self._mesh, is_lone=True) for home, flat in pairs]

        if not may_go_alone:
            fulls = together()
        elif missing:
            what = Action.PIN(describe(missing))
            fulls = self._model.mesh.read(what, together, alone, _PATIENCE_AT_A_BLOCK)
        else:
            fulls = []
        for full in fulls:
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
            if modifier_rank is not None or self._must_share(homes, fulls):
                with self._mesh.writing():
                    self._agree_on_edits(fulls, modifier_rank)
        finally:
            for full in fulls:
                full.pins -= 1
                if not full.pins:
                    self._release(full)

    def _must_share(self, homes: Sequence[Home], fulls: list[_FullParam]) -> bool:
        """At the end of a block with no modifier: whether all ranks are to agree on the edits."""
        if not any(full.is_lone for full in fulls) and any(full.pins == 1 for full in fulls):
            return True  # they entered it together
        for full in fulls:
            full.reclaim()
        changes = unless_empty([full.with_written(full.changed_groups()) for full in fulls])
        edited = [full for full, changed in zip(fulls, changes, strict=True) if changed is not None]
        mesh, what = self._model.mesh, Action.UNPIN(describe(homes))
        # What an enclosing block holds for all ranks can wait for the end of that one.
        at_stake = [full for full in edited if full.is_lone or full.pins == 1]
        if any(full.is_lone for full in fulls) and not at_stake:
            return False
        if (united := mesh.together(what, 1, bool(edited), patient=True)) is None and at_stake:
            raise UsageError(
                f"Rank {mesh.control.rank} edited {at_stake[0].slot.name} in GatheredParameters, "
                "but the other ranks were not in that block with it, so the edit cannot be kept. "
                "Enter the block on every rank, and pass the rank that edits as modifier_rank."
            )
        return bool(united)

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
        for full in fulls:
            if full.is_lone:
                self._adopt(full)
        editors: dict[int, list[int]] = {}
        for index, rank in sorted(
            self._model.mesh.all_reduce_object(what, own, self._first_editors)
        ):
            editors.setdefault(index, []).append(rank)
        for index, ranks in editors.items():
            self._share(fulls[index], ranks if modifier_rank is None else [modifier_rank])
        # Edits that were written back early are written again: a unit that was gathered before
        # that write may have restored the old values when it was released.
        edited = [fulls[index] for index in editors]
        changes = unless_empty([full.with_written(full.changed_groups()) for full in edited])
        for full, changed in zip(edited, changes, strict=True):
            if changed is not None:
                full.write_back(changed)
            full.written = None

    def _first_editors(self, *edits: set[tuple[int, int]]) -> set[tuple[int, int]]:
        """Merge sets of (parameter index, editing rank), keeping each shard group's lowest rank."""
        size = self._model.step_mesh.shards
        last_to_first = sorted(set().union(*edits), reverse=True)
        return set({(index, rank // size): (index, rank) for index, rank in last_to_first}.values())

    def _share(self, full: _FullParam, editors: list[int]) -> None:
        """Give every rank the first editor's edit of one parameter.

        With local steps, if every shard group has an editor, each keeps its own editor's result.
        """
        mesh, step_mesh = self._model.mesh, self._model.step_mesh
        what = Action.SHARE_EDITS(full.slot.name)
        if len(editors) * step_mesh.shards == mesh.size:
            editor = editors[mesh.rank // step_mesh.size]
            step_mesh.broadcast(what, full.flat, editor % step_mesh.size)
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

    def _write_back(self, fulls: Iterable[_FullParam]) -> None:
        fulls = [full for full in fulls if not full.is_lone]
        changes = unless_empty([full.changed_groups() for full in fulls])
        for full, changed in zip(fulls, changes, strict=True):
            if changed is not None:
                full.write_back(changed)
                if not full.pins:  # the end of a block has an agreement of its own
                    self._edited.add(full.slot.name)

    def confirm_edits(self) -> None:
        """Raise unless all ranks have edited the same summoned parameters. Collective.

        No rank hears of an edit through a view when it is made, and each keeps only its own part.
        """
        names, self._edited = sorted(self._edited), set()
        if names:
            subject = Action.AND_MORE(names[0], len(names) - 1) if names[1:] else names[0]
            self._mesh.barrier(Action.EDIT(subject))

    def write_back(self) -> None:
        self._share_lone_edits(list(self._lone))
        self._write_back((self._summoned | self._pinned).values())

    def drop_summoned(self) -> None:
        """Write back and drop the summoned parameters. Pinned ones stay pinned."""
        if self._lone:
            self._share_lone_edits(list(self._lone))
            self._lone = {}
        if self._summoned:
            self._write_back(full for full in self._summoned.values() if not full.pins)
        self._summoned, self._latest = {}, None

    def _drop_unviewed(self) -> None:
        """Write back and drop the last summoned parameter and some of the oldest.

        One of which the script still holds a view is kept, as it may yet be edited.
        """
        oldest = itertools.islice(self._summoned, _CHECKED_AT_EACH_READ)
        slots, self._latest = dict.fromkeys(filter(None, [*oldest, self._latest])), None
        viewed = {slot for slot in slots if holders(self._summoned[slot].flat) > 1}
        self._write_back(self._summoned[slot] for slot in slots if slot not in viewed)
        for slot in slots:
            full = self._summoned.pop(slot)
            if slot in viewed:
                self._summoned[slot] = full  # now the last to be checked again

    def _open(self, homes: list[Home]) -> list[_FullParam]:
        """Gather some parameters of one bucket. One that is summoned already keeps its memory."""
        self._write_back(self._summoned[home.slot] for home in homes if home.slot in self._summoned)
        fulls = []
        for home, flat in zip(homes, self._gather(homes), strict=True):
            if (full := self._summoned.get(home.slot)) is not None:
                full.refresh(flat)
            fulls.append(full or _FullParam(home, flat.data, self._mesh))
        return fulls

    def _gather(self, homes: list[Home]) -> list[Tensor]:
        bucket = homes[0].bucket
        if bucket.state is Weights.UNPUBLISHED:  # or publishing would overwrite the user's edits
            publish([bucket])
        if len(homes) < len(bucket.slots) or bucket.holds_parts:
            return Copies(self._model, homes).wait()
        whole = bucket.read()  # an all-gather is the quickest way to get all of it
        return [whole[slot.offset : slot.offset + padded(length_of(slot))] for *_, slot in homes]
