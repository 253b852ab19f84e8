"""Stage-3 weights that the user reads or edits outside forward and backward.

A *loan* is an exact, whole copy of a bucket, with a watch on it. Edits to the copy are written to
the working weights when it comes back (Note [Edits]).
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from zeropp.comm.mesh import Mesh
from zeropp.plan.layout import Slot
from zeropp.state.bucket import Bucket
from zeropp.state.edits import Watch, reclaimed, unless_empty
from zeropp.torch_private import holders
from zeropp.training.unit import Unit, UnitState


class _Loan:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.whole = bucket, bucket.read()
        self._watch = Watch(self.whole)
        self.edited = False  # whether this rank alone has written edits back

    def find_edits(self) -> Tensor | None:
        return unless_empty([self._watch.changed_groups(self.whole)])[0]

    def write_back(self) -> None:
        if (changed := self.find_edits()) is not None:
            self.bucket.write_edits(self.whole, changed)
            self._watch = Watch(self.whole)
            self.edited = True


class _GradientTo(torch.autograd.Function):
    """Lent values that send their gradient to the released parameter."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, values: list[Tensor]) -> Tensor:
        return values[0].data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Loans:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.pins: Counter[Unit] = Counter()  # how many open `GatheredParameters` have each unit
        self._pinned: dict[Bucket, _Loan] = {}
        # Only the latest loan is lent again. Then whether a read is collective is the same on all
        # ranks, and a loop over all parameters does not gather the whole model.
        self._latest: _Loan | None = None
        self._earlier: list[_Loan] = []  # of which the user still has views, and may edit them

    @property
    def any_out(self) -> bool:
        return bool(self._unpinned() or self._pinned)

    def lend(self, bucket: Bucket, slot: Slot) -> Tensor:
        """One parameter's values, while the parameter itself stays released."""
        if self._latest is None or self._latest.bucket is not bucket:
            self._latest = self._open(bucket)
        values = slot.view(self._latest.whole).data
        if slot.param.requires_grad and torch.is_grad_enabled():
            values = _GradientTo.apply(slot.param, [values])
        return values

    def pin(self, unit: Unit) -> None:
        if unit not in self.pins:
            for bucket in unit.buckets:
                self._pinned[bucket] = self._open(bucket)
                bucket.bind(self._pinned[bucket].whole)
            unit.state = UnitState.PINNED
        self.pins[unit] += 1

    def unpin(self, unit: Unit, modifier_rank: int | None) -> None:
        self.pins -= Counter([unit])
        try:
            for bucket in unit.buckets:
                self._agree_on_edits(self._pinned[bucket], modifier_rank)
        finally:
            if unit not in self.pins:
                unit.state = UnitState.RELEASED
                for bucket in unit.buckets:
                    bucket.release()
                    del self._pinned[bucket]

    def _agree_on_edits(self, loan: _Loan, source: int | None) -> None:
        """Keep the edits of rank `source`, or else those of the first rank that made any."""
        loan.whole = reclaimed(loan.bucket.slots, loan.whole)
        loan.bucket.bind(loan.whole)
        edited = loan.edited or loan.find_edits() is not None
        what = f"finish with the gathered parameters of {loan.bucket.name}"
        if self._mesh.any(what, edited):
            if source is None:
                source = self._mesh.all_gather_object(what, edited).index(True)
            self._mesh.broadcast(what, loan.whole, source)
            loan.write_back()
        loan.edited = False

    def write_back(self) -> None:
        for loan in [*self._unpinned(), *self._pinned.values()]:
            loan.write_back()

    def take_back(self) -> None:
        """End every loan that no `GatheredParameters` holds."""
        for loan in self._unpinned():
            loan.write_back()
        self._earlier, self._latest = [], None

    def _unpinned(self) -> list[_Loan]:
        return [*self._earlier, self._latest] if self._latest else self._earlier

    def _open(self, bucket: Bucket) -> _Loan:
        self._make_way_for(bucket)
        return _Loan(bucket)

    def _make_way_for(self, bucket: Bucket) -> None:
        """End the loans that the user has no view of, and bring `bucket` up to date with all."""
        loans, self._earlier, self._latest = self._unpinned(), [], None
        for loan in loans:
            has_views = holders(loan.whole) > 1
            if loan.bucket is bucket or not has_views:
                loan.write_back()
            if has_views:
                self._earlier.append(loan)
