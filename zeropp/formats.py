"""The sizes of values and of coded messages. Planning needs these, and must not need torch."""

from typing import TYPE_CHECKING, NamedTuple

from zeropp.errors import UsageError

if TYPE_CHECKING:
    import torch

QUANT_GROUP = 128  # the size of a quantization group: the values that share one scale


class Element(NamedTuple):
    """A dtype, by its name in torch."""

    name: str
    itemsize: int

    @staticmethod
    def of(dtype: "torch.dtype") -> "Element":
        return Element(str(dtype).removeprefix("torch."), dtype.itemsize)

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        dtype: torch.dtype = getattr(torch, self.name)
        return dtype


FP32, BF16, FP16 = Element("float32", 4), Element("bfloat16", 2), Element("float16", 2)
BYTE = Element("uint8", 1)


def message_bytes(numel: int, bits: int) -> int:
    """Return the bytes of `numel` values quantized to `bits`, padded to a multiple of 16.

    A message has the codes, and then a 16-bit scale for each quantization group.
    """
    if bits not in (8, 4, 3, 2, 1):  # 1 bit is only for local steps
        raise UsageError(f"bits is {bits}. Use 8, 4, 3 or 2.")
    if numel < 0 or numel % QUANT_GROUP:
        raise UsageError(
            f"A message holds whole groups of {QUANT_GROUP} values, not {numel} values."
        )
    used = numel // 8 * bits + numel // QUANT_GROUP * 2
    return used + -used % 16
