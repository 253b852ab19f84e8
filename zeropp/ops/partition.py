"""The kernels that move values between tensors, flat buffers and messages."""

from collections.abc import Sequence

from torch import Tensor

from zeropp.errors import UsageError
from zeropp.op_builder import PartitionGatherBuilder, PartitionGatherCudaBuilder
from zeropp.ops.native import Op, export

OP = Op(PartitionGatherBuilder(), PartitionGatherCudaBuilder())


def instruction_set() -> str:
    """What the CPU kernels run: "avx512", "avx2" or "portable". ZEROPP_ISA forces one."""
    return str(OP.cpu.load().instruction_set())


def pack(
    tensors: Sequence[Tensor],
    offsets: Sequence[int],
    out: Tensor,
    *,
    scale: float = 1.0,
    add: bool = False,
) -> None:
    """Writes or adds scale * tensors to out, at ascending offsets. Writing zeroes the gaps."""
    sources = [export(tensor) for tensor in tensors]
    OP.call("copy", out.device, sources, list(offsets), export(out), scale, add, not add)


def reassemble(pieces: Sequence[Tensor], offsets: Sequence[int], out: Tensor) -> None:
    """Copies pieces, in any order, to their offsets in out, and leaves the rest of it alone."""
    if len(pieces) != len(offsets):
        raise UsageError(f"There are {len(pieces)} pieces but {len(offsets)} offsets.")
    ascending = sorted(range(len(pieces)), key=offsets.__getitem__)
    sources = [export(pieces[index]) for index in ascending]
    OP.call("copy", out.device, sources, sorted(offsets), export(out), 1.0, False, False)


def encode(values: Tensor, out: Tensor, bits: int, *, base: Tensor | None = None) -> None:
    """Writes one message: of values, or of the difference that takes a replica towards them."""
    OP.call("encode", values.device, export(values), export(out), bits, export(base))


def decode(messages: Tensor, out: Tensor, bits: int, *, add: bool = False) -> None:
    """Writes or adds the values of each row of messages to its equal part of out."""
    OP.call("decode", out.device, export(messages), export(out), bits, add)


def land(
    messages: Tensor, own: int, bits: int, weights: Tensor, anchor: Tensor, copy: Tensor | None
) -> None:
    """Adds the messages' mean to anchor, and that less message `own` to weights and their copy."""
    buffers = map(export, (weights, anchor, copy))
    OP.call("land", weights.device, export(messages), own, bits, *buffers)


def fingerprint(values: Tensor, out: Tensor) -> None:
    """Writes an int32 hash of each group, which depends on every value and on its position."""
    OP.call("fingerprint", values.device, export(values), export(out))
