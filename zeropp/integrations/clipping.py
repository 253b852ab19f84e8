"""Clipping by a framework's own call, which for DeepSpeed does nothing or raises."""

import sys
from collections.abc import Iterable

import torch
from torch import Tensor

from zeropp.engine import DeepSpeedEngine


def clip_norm(
    engines: Iterable[DeepSpeedEngine],
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`. An engine clips all of its own at no extra pass."""
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for engine in engines if float(norm_type) == 2 else ():
        if _are_all_of(engine, given):
            # The engine takes an infinite limit for a mere read, and would clip by its default.
            return engine._clip_gradients(min(float(max_norm), sys.float_info.max))
    return torch.nn.utils.clip_grad_norm_(given, max_norm, norm_type)


def leave_to_script(engine: DeepSpeedEngine) -> None:
    """Make the config's limit a default, which a step that the script has clipped goes without."""
    engine._settings.model_fields_set.discard("gradient_clipping")


def _are_all_of(engine: DeepSpeedEngine, params: list[Tensor]) -> bool:
    """Whether they are what it trains, with none added but its frozen ones."""
    homes, given = engine._runtime.model.homes, set(params)
    trained = (param for param, home in homes.items() if home.bucket.gradients)
    return engine._stepper is not None and given <= homes.keys() and given.issuperset(trained)
