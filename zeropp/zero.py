"""Building and gathering sharded parameters, at DeepSpeed's import path."""

from zeropp.params.gathered import GatheredParameters, register_external_parameter
from zeropp.params.init import Init
from zeropp.state.parameter import ZeroParamStatus

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]
