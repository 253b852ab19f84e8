"""Building and gathering sharded parameters, at DeepSpeed's import path."""

from zeropp.sharding.gathered import GatheredParameters, register_external_parameter
from zeropp.sharding.init import Init
from zeropp.sharding.parameter import ZeroParamStatus

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]
