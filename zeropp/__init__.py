"""ZeRO sharding for PyTorch, with 4-bit gradients and a fused CPU-Adam, behind DeepSpeed's API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zeropp import comm, ops, utils, zero
    from zeropp.accelerator import get_accelerator
    from zeropp.comm.bootstrap import init_distributed
    from zeropp.engine import DeepSpeedEngine
    from zeropp.errors import ZeroppError, ZeRORuntimeException
    from zeropp.optim.combined import CombinedOptimizer
    from zeropp.startup import add_config_arguments, initialize
    from zeropp.tensor_parallel.starting import tp_model_init

__version__ = "0.1.0"
__all__ = [
    "CombinedOptimizer",
    "DeepSpeedEngine",
    "ZeRORuntimeException",
    "ZeroppError",
    "add_config_arguments",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "ops",
    "tp_model_init",
    "utils",
    "zero",
]

# Imported on first use, so that building the ops and `zeropp --help` need no torch.
_HOMES = {
    "CombinedOptimizer": "optim.combined",
    "DeepSpeedEngine": "engine",
    "ZeRORuntimeException": "errors",
    "ZeroppError": "errors",
    "add_config_arguments": "startup",
    "get_accelerator": "accelerator",
    "init_distributed": "comm.bootstrap",
    "initialize": "startup",
    "tp_model_init": "tensor_parallel.starting",
}
_SUBMODULES = {"accelerator", "comm", "errors", "integrations", "ops", "runtime", "utils", "zero"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"zeropp.{_HOMES[name]}"), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"zeropp.{name}")
    raise AttributeError(f"module 'zeropp' has no attribute {name!r}")
