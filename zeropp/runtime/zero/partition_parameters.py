"""The names of `zeropp.zero`, at DeepSpeed's longer import path."""

from zeropp.zero import GatheredParameters, Init, ZeroParamStatus, register_external_parameter

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]
