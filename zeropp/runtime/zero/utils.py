"""The offload guard's exception, at DeepSpeed's import path."""

from zeropp.errors import ZeRORuntimeException

__all__ = ["ZeRORuntimeException"]
