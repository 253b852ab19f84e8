"""One element-wise state of a bucket, such as a moment of Adam's, in 32, 16 or 8 bits a value."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from zeropp.formats import QUANT_GROUP
from zeropp.ops.step import SQUARES, Codes, recode
from zeropp.plan.bucket import TrainingPlan
from zeropp.state import file_store
from zeropp.state.store import Access, Store


class Moment(NamedTuple):
    """However it is stored, it is read in fp32, and writing back what was read loses nothing."""

    values: Store
    scales: Store | None  # one for each quantization group, if `values` are 8-bit codes
    squares: bool  # whether it sums squared gradients, which are coded differently

    @staticmethod
    def zeros(key: str, plan: TrainingPlan) -> "Moment":
        scales = plan.state_scales and file_store.zeros(plan.state_scales)
        return Moment(file_store.zeros(plan.optimizer_state), scales, key in SQUARES)

    def stores(self) -> list[Store]:
        return [self.values, self.scales] if self.scales else [self.values]

    def map(self, change: Callable[[Store], Store]) -> "Moment":
        return Moment(change(self.values), self.scales and change(self.scales), self.squares)

    def window(self, start: int, stop: int) -> "Moment":
        """Return a view from `start` to `stop`, both multiples of the quantization group's size."""
        scales = self.scales and self.scales.window(start // QUANT_GROUP, stop // QUANT_GROUP)
        return Moment(self.values.window(start, stop), scales, self.squares)

    def open(self, stack: contextlib.ExitStack, access: Access) -> Tensor | Codes:
        opened = [stack.enter_context(store.open(access)) for store in self.stores()]
        return Codes(*opened) if self.scales else opened[0]

    def resident(self) -> Tensor | Codes:
        values = self.values.resident()
        return Codes(values, self.scales.resident()) if self.scales else values

    def read(self, start: int, length: int) -> Tensor:
        window, inside = self._window_around(start, length)
        with contextlib.ExitStack() as stack:
            return self._decoded(window.open(stack, Access.READ))[inside].float()

    def write(self, start: int, values: Tensor) -> None:
        window, inside = self._window_around(start, len(values))
        with contextlib.ExitStack() as stack:
            stored = window.open(stack, Access.UPDATE)
            floats = self._decoded(stored)
            floats[inside].copy_(values)
            if isinstance(stored, Codes):
                recode(floats, stored, squares=self.squares, encodes=True)

    def _window_around(self, start: int, length: int) -> tuple["Moment", slice]:
        """Return a window of whole quantization groups around a range, and the range within it."""
        first, stop = (
            start // QUANT_GROUP * QUANT_GROUP,
            -(-(start + length) // QUANT_GROUP) * QUANT_GROUP,
        )
        return self.window(first, stop), slice(start - first, start - first + length)

    def _decoded(self, stored: Tensor | Codes) -> Tensor:
        if not isinstance(stored, Codes):
            return stored
        floats = torch.empty_like(stored.codes, dtype=torch.float32)
        recode(floats, stored, squares=self.squares, encodes=False)
        return floats
