"""What `initialize` does for expert parallelism: check the model, and hook its experts."""

import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from zeropp import log
from zeropp.config import Config
from zeropp.errors import ConfigError
from zeropp.experts.layer import ActivateLora, ExpertsForward
from zeropp.experts.suggestion import suggest_at_first_forward
from zeropp.params.engine_manager import EngineManager
from zeropp.plan.experts import expert_modules, matrices_of, matrix_names
from zeropp.plan.layout import full_shape

_KEY = "expert_parallel.autoep_size"


def check_experts(model: nn.Module, config: Config, trains: bool) -> None:
    if (size := config.expert_size) == 1:
        return
    modules = expert_modules(model)
    if not modules:
        lack = (
            f"{_KEY} is {size}, but {type(model).__name__} has no module with transformers' "
            "interface for packed experts (`use_experts_implementation`)."
        )
        if trains:
            raise ConfigError(
                f"{lack} A newer transformers may give it one. Otherwise remove expert_parallel: "
                "any experts train without it."
            )
        log.warn(lack)  # frameworks give a reward model the config of the model that they train
    for name, module in modules.items():
        if not (params := matrices_of(module)):
            raise ConfigError(
                f"expert_parallel cannot split {name}: its {' and '.join(matrix_names(module))} "
                "are quantized or parametrized. Load them as plain floats, or remove the block."
            )
        if not hasattr(type(module).forward, "__wrapped__"):  # as the interface's decorator has it
            raise ConfigError(
                f"expert_parallel cannot split {name}: {type(module).__name__} overrides the "
                "experts' forward, which would not run. Move that code to a forward hook or to "
                "the module that calls the experts, or remove the block."
            )
        if (count := full_shape(params[0])[0]) % size:
            fits = [n for n in range(1, count + 1) if math.gcd(n, count) == n]
            raise ConfigError(
                f"{_KEY} is {size}, but the {count} experts of {name} do not split among that "
                f"many ranks. Use one of {fits}."
            )
    if not all(hasattr(wrapper, "get_delta_factors") for wrapper, _ in _lora_wrappers(model)):
        raise ConfigError(
            "With expert_parallel, LoRA's target_parameters need a newer PEFT. Run "
            '`pip install "peft>=0.22"`.'
        )


def start_experts(manager: EngineManager, config: Config) -> None:
    model = manager.runtime.model.module
    if config.expert_size == 1:
        suggest_at_first_forward(manager.runtime, config)
        return
    forwards = {}
    for name, module in expert_modules(model).items():
        forwards[module] = ExpertsForward.of(module) or ExpertsForward(module)
        forwards[module].name = name
    for wrapper, experts in _lora_wrappers(model):
        if not isinstance(vars(wrapper).get(ActivateLora.NAME), ActivateLora):
            ActivateLora(wrapper, forwards[experts])


def _lora_wrappers(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield each of PEFT's wrappers of a tensor of experts, with the module that has the tensor."""
    modules = set(expert_modules(model).values())
    wrapper: Any
    for wrapper in model.modules():
        if hasattr(type(wrapper), ActivateLora.NAME):
            experts = wrapper.get_base_layer()
            if experts in modules and wrapper.parameter_name in matrix_names(experts):
                yield wrapper, experts
