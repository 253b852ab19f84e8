"""Stage-3 weights that the user reads or edits outside forward and backward."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeropp.comm.pool import holders
from zeropp.comm.world import World
from zeropp.sharding.bucket import Bucket, fingerprint
from zeropp.sharding.layout import Slot
from zeropp.sharding.unit import Unit


@dataclass
class _Loan:
    flat: Tensor
    prints: Tensor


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
        self._loans: dict[Bucket, _Loan] = {}

    def lend(self, bucket: Bucket, slot: Slot) -> Tensor:
        """One parameter's values, while the parameter itself stays released."""
        values = slot.view(self._open(bucket).flat).data
        if slot.param.requires_grad and torch.is_grad_enabled():
            values = _GradientTo.apply(slot.param, [values])
        return values

    def pin(self, unit: Unit) -> None:
        if not unit.pins:
            for bucket in unit.buckets:
                bucket.bind(self._open(bucket).flat)
        unit.pins += 1

    def unpin(self, unit: Unit, modifier_rank: int | None) -> None:
        """Keep the edits of `modifier_rank`, or else those of the first rank that made any."""
        unit.pins -= 1
        try:
            for bucket in unit.buckets:
                loan = self._loans[bucket]
                bucket.reclaim()
                edited = not torch.equal(fingerprint(loan.flat), loan.prints)
                what = f"finish with the gathered parameters of {bucket.name}"
                if self._world.any(what, edited):
                    source = modifier_rank
                    if source is None:
                        source = self._world.share(what, edited).index(True)
                    self._world.broadcast(what, loan.flat, source)
        finally:
            if not unit.pins:
                for bucket in unit.buckets:
                    bucket.release()
        self._take_back(unit.buckets)

    def take_back_all(self) -> None:
        self._take_back(list(self._loans))

    def _open(self, bucket: Bucket) -> _Loan:
        if bucket not in self._loans:
            # A loop over all parameters must not gather the whole model. Copies that the user
            # still refers to may yet be edited, so those stay out.
            self._take_back(
                [other for other, loan in self._loans.items() if holders(loan.flat) == 1]
            )
            flat = bucket.read()
            self._loans[bucket] = _Loan(flat, fingerprint(flat))
        return self._loans[bucket]

    def _take_back(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            loan = self._loans[bucket]
            before, loan.prints = loan.prints, fingerprint(loan.flat)
            changed = before != loan.prints
            if changed.any():
                bucket.absorb(loan.flat, changed)
            if bucket.flat is not loan.flat:  # else it is pinned
                del self._loans[bucket]
