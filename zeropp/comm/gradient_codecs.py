"""How gradients cross one hop: exactly, quantized, or quantized with LoCo's error feedback.

A codec takes this rank's terms of a sum, sends each peer the chunk that the peer is to add up,
and returns the terms of its own chunk. Only queued jobs call `cross`.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from zeropp.comm.links import Link
from zeropp.comm.pool import Pool
from zeropp.comm.transfer import Transfer
from zeropp.formats import message_bytes
from zeropp.ops import quant
from zeropp.ops.quant import Feedback, Received
from zeropp.plan.policy import Encoding


class Terms(NamedTuple):
    """The sum `factor × (values + received)` of the gradients of as many ranks as `ranks`.

    The sum is not computed yet: the next kernel decodes and adds as it reads, which saves a pass.
    """

    values: Tensor
    received: Received | None = None
    ranks: int = 1
    factor: float = 1.0

    def add_up(self, out: Tensor, scale: float = 1.0, add: bool = False) -> Tensor:
        """Write `scale` times the sum to `out`, or with `add`, add that to `out`."""
        scale *= self.factor
        quant.accumulate(self.values, out, received=self.received, scale=scale, add=add)
        return out


def headroom(dtype: torch.dtype, ranks: int) -> float:
    """Return the divisor for a sum of `ranks` gradients that is to be rounded to `dtype`.

    fp16 ends at 65,504, so a sum can overflow where the mean would not. Dividing by a power of
    two is exact, unless the result is below 2⁻¹⁴, where fp16 has fewer digits.
    """
    return float(1 << (ranks - 1).bit_length()) if dtype == torch.float16 else 1.0


class GradientCodec(ABC):
    def __init__(self, link: Link, pool: Pool) -> None:
        self._link, self._pool = link, pool

    @abstractmethod
    def cross(self, terms: Terms) -> Transfer[Terms]: ...

    def end_step(self, number: int, rescale: float) -> None:  # noqa: B027 (most keep no error)
        """Update `number` is over, and from now on gradients are `rescale` times as large."""

    def forget_error(self) -> None:  # noqa: B027
        """Zero the error feedback, as if nothing had been sent yet."""


class ExactGradients(GradientCodec):
    def __init__(self, link: Link, pool: Pool, wire_dtype: torch.dtype) -> None:
        super().__init__(link, pool)
        self._wire_dtype = wire_dtype

    def cross(self, terms: Terms) -> Transfer[Terms]:
        values, factor = terms.values, headroom(self._wire_dtype, terms.ranks)
        if (terms.received, values.dtype, terms.factor) != (None, self._wire_dtype, factor):
            values = terms.add_up(self._pool.take(values.numel(), self._wire_dtype), 1 / factor)
        own, theirs = yield from self._link.reduce_scatter(values)
        received = None if theirs is None else Received(theirs, None)
        return Terms(own, received, terms.ranks * self._link.hop.size, factor)


class QuantizedGradients(GradientCodec):
    """Only the peers' chunks are quantized. A rank's own chunk stays exact."""

    def __init__(self, link: Link, pool: Pool, bits: int) -> None:
        super().__init__(link, pool)
        self._bits = bits
        self._peers = torch.tensor(link.hop.peers, dtype=torch.int32, device=pool.device)

    def cross(self, terms: Terms) -> Transfer[Terms]:
        hop, take = self._link.hop, self._pool.take
        values, received = terms.values, terms.received
        if terms.factor != 1:  # messages, and the errors kept of them, are at the true scale
            values, received = terms.add_up(take(values.numel(), torch.float32)), None

        chunk = values.numel() // hop.size
        size = message_bytes(chunk, self._bits)
        messages = take((hop.size - 1) * size, torch.uint8).view(-1, size)
        feedback = self._take_feedback()
        quant.quantize(
            values,
            messages,
            self._bits,
            hop.size,
            self._peers,
            received=received,
            feedback=feedback,
        )

        start = hop.position * chunk
        own = values[start : start + chunk]
        if received is not None:
            own = take(chunk, torch.float32)
            quant.accumulate(values, own, received=received, start=start)
        theirs = yield from self._link.all_to_all(messages.unbind())
        return Terms(own, Received(theirs, self._bits), terms.ranks * hop.size)

    def _take_feedback(self) -> Feedback | None:
        return None


class LocoGradients(QuantizedGradients):
    """The quantization error is kept in `error`, and added to the next gradient that is sent."""

    def __init__(
        self, link: Link, pool: Pool, encoding: Encoding, error: Tensor, gain: Tensor
    ) -> None:
        assert encoding.bits is not None and encoding.beta is not None
        super().__init__(link, pool, encoding.bits)
        self._beta, self._reset_every, self._error = encoding.beta, encoding.reset_every, error
        # Rewriting the error at each change of the loss scale would round it again. Instead the
        # kernel multiplies by this host scalar when it next reads the error.
        self._gain = gain

    def end_step(self, number: int, rescale: float) -> None:
        self._gain *= rescale
        if self._reset_every and number % self._reset_every == 0:
            self.forget_error()

    def forget_error(self) -> None:
        self._error.zero_()

    def _take_feedback(self) -> Feedback:
        feedback = Feedback(self._error, self._beta, float(self._gain))
        self._gain.fill_(1.0)
        return feedback
