"""The kernels of gradient reduction. docs/kernels.md gives the wire format and the arithmetic."""

from typing import Any, NamedTuple

from torch import Tensor

from zeropp.op_builder import LocoQuantBuilder, LocoQuantCudaBuilder
from zeropp.ops.native import Op, export

OP = Op(LocoQuantBuilder(), LocoQuantCudaBuilder())


class Received(NamedTuple):
    """What peers sent for the same values: a message each, or a row of floats if bits is None."""

    rows: Tensor
    bits: int | None


class Feedback(NamedTuple):
    """LoCo's state: an 8-bit message for each one sent. All-zero bytes mean no error."""

    error: Tensor
    beta: float
    gain: float = 1.0  # multiplies the stored error, to follow a change of loss scale


def quantize(
    values: Tensor,
    out: Tensor,
    bits: int,
    chunks: int,
    order: Tensor,
    *,
    received: Received | None = None,
    feedback: Feedback | None = None,
) -> None:
    """Cuts values + received into equal chunks, and encodes chunk `order[i]` as row i of out."""
    loco = feedback and (export(feedback.error), feedback.beta, feedback.gain)
    arguments = export(values), export(out), bits, chunks, export(order), _rows(received), loco
    OP.call("quantize", values.device, *arguments)


def accumulate(
    values: Tensor,
    out: Tensor,
    *,
    received: Received | None = None,
    start: int = 0,
    scale: float = 1.0,
    add: bool = False,
) -> None:
    """Writes or adds scale * (values + received), from `start` on, to out, which may be just it."""
    arguments = export(values), export(out), _rows(received), start, scale, add
    OP.call("accumulate", values.device, *arguments)


def _rows(received: Received | None) -> tuple[Any, int | None] | None:
    return None if received is None else (export(received.rows), received.bits)
