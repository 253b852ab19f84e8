"""What an optimizer keeps and can run under, from its name and settings, without importing torch.

A test holds every row against the optimizer that `initialize` builds.
"""

import math
from collections.abc import Callable
from typing import Any

from zeropp.config import Config
from zeropp.config.params import ELEMENTWISE_IN_TORCH, OPTIMIZERS
from zeropp.plan.optimizers import Traits

Shape = tuple[int, ...]

NAMES = [*OPTIMIZERS, "Adam8bit"]  # the last stands for those of bitsandbytes and torchao
_FUSED = ("Adam", "AdamW", "Lion", "Adagrad")
_ONE_STATE = ("Lion", "Adagrad", "ASGD")
_WITH_MOMENTUM = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.9}}


def _factored(shape: Shape) -> int:
    """Adafactor keeps a value for each row and each column of a matrix."""
    return 4 * (math.prod(shape) if len(shape) < 2 else math.prod(shape[:-2]) * sum(shape[-2:]))


def _blocks_of_8_bits(shape: Shape) -> int:
    """Two moments with a scale for each 256 values. Small tensors keep theirs in fp32."""
    numel = math.prod(shape)
    return 8 * numel if numel < 4096 else 2 * (numel + 4 * math.ceil(numel / 256))


# The bytes of state for one tensor, with the optimizers that need whole ones: Note [Owners].
OWNED_STATE: dict[str, Callable[[Shape], int]] = {
    "Muon": lambda shape: 4 * math.prod(shape),
    "Lamb": lambda shape: 8 * math.prod(shape),
    "Adafactor": _factored,
    "Adam8bit": _blocks_of_8_bits,
}


def optimizer_of(config: Config) -> str:
    return config.optimizer.type if config.optimizer else "Adam"


def is_configured(name: str, config: Config) -> bool:
    """Whether the config's block describes this optimizer. If not, the script passes it."""
    names = {name, optimizer_of(config)}
    return config.optimizer is not None and (len(names) == 1 or names == {"Adam", "AdamW"})


def _params(name: str, config: Config) -> dict[str, Any]:
    """A script's own optimizer is taken to have momentum, so that there is room for it."""
    if config.optimizer and is_configured(name, config):
        return config.optimizer.params
    return _WITH_MOMENTUM.get(name, {})


def elementwise_states(name: str, config: Config) -> int:
    """How many values it keeps for each weight that has no owner. Beside Muon that is Adam."""
    params = _params(name, config)
    if name in _WITH_MOMENTUM:
        return (name == "RMSprop") + bool(params.get("momentum")) + bool(params.get("centered"))
    return 1 if name in _ONE_STATE else 2 + bool(params.get("amsgrad"))


def traits(name: str, config: Config) -> Traits:
    params, configured = _params(name, config), is_configured(name, config)
    plain = not (params.get("amsgrad") or params.get("initial_accumulator_value"))
    # A script's own Muon, Lion or Adafactor may be any library's.
    is_tested = name not in ELEMENTWISE_IN_TORCH if configured else name in ("Adam", "AdamW")
    return Traits(name, name in _FUSED and plain, is_tested, may_offload=configured)
