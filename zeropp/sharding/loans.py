"""Stage-3 weights that the user reads or edits outside forward and backward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeropp.comm.pool import holders
from zeropp.comm.world import World
from zeropp.sharding.bucket import Bucket, fingerprint
from zeropp.sharding.layout import Slot
from zeropp.sharding.unit import Unit


@dataclass(eq=False)
class _Loan:
    bucket: Bucket
    flat: Tensor
    prints: Tensor
    edited: bool = False  # since the ranks last compared notes

    def absorb_edits(self) -> None:
        before, self.prints = self.prints, fingerprint(self.flat)
        changed = before != self.prints
        if changed.any():
            self.bucket.absorb(self.flat, changed)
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
    """Exact copies of buckets. Edits to a copy are taken in when it comes back."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._pinned: dict[Bucket, _Loan] = {}
        # Only the latest is lent again, so whether a read is collective is the same on all ranks,
        # and a loop over all parameters does not gather the whole model.
        self._latest: _Loan | None = None
        self._earlier: list[_Loan] = []  # which the user may still be editing

    def lend(self, bucket: Bucket, slot: Slot) -> Tensor:
        """One parameter's values, while the parameter itself stays released."""
        if self._latest is None or self._latest.bucket is not bucket:
            self._latest = self._open(bucket)
        values = slot.view(self._latest.flat).data
        if slot.param.requires_grad and torch.is_grad_enabled():
            values = _GradientTo.apply(slot.param, [values])
        return values

    def pin(self, unit: Unit) -> None:
        for bucket in () if unit.pins else unit.buckets:
            self._pinned[bucket] = self._open(bucket)
            bucket.bind(self._pinned[bucket].flat)
        unit.pins += 1

    def unpin(self, unit: Unit, modifier_rank: int | None) -> None:
        unit.pins -= 1
        try:
            for bucket in unit.buckets:
                self._agree_on_edits(self._pinned[bucket], modifier_rank)
        finally:
            for bucket in () if unit.pins else unit.buckets:
                bucket.release()
                del self._pinned[bucket]

    def _agree_on_edits(self, loan: _Loan, source: int | None) -> None:
        """Keep the edits of rank `source`, or else those of the first rank that made any."""
        loan.bucket.reclaim()
        edited = loan.edited or not torch.equal(fingerprint(loan.flat), loan.prints)
        what = f"finish with the gathered parameters of {loan.bucket.name}"
        if self._world.any(what, edited):
            if source is None:
                source = self._world.share(what, edited).index(True)
            self._world.broadcast(what, loan.flat, source)
            loan.absorb_edits()
        loan.edited = False

    def absorb_edits(self) -> None:
        for loan in filter(None, [*self._earlier, self._latest, *self._pinned.values()]):
            loan.absorb_edits()

    def take_back(self) -> None:
        """End every loan that no GatheredParameters holds."""
        for loan in filter(None, [*self._earlier, self._latest]):
            loan.absorb_edits()
        self._earlier, self._latest = [], None

    def _open(self, bucket: Bucket) -> _Loan:
        loans, self._earlier, self._latest = [*self._earlier, self._latest], [], None
        for loan in filter(None, loans):
            in_use = holders(loan.flat) > 1
            if loan.bucket is bucket or not in_use:
                loan.absorb_edits()
            if in_use:
                self._earlier.append(loan)
        del loans
        flat = bucket.read()
        return _Loan(bucket, flat, fingerprint(flat))
