"""The modules of a model that have transformers' interface for packed experts.

Such a module is called with each token's hidden state, its chosen experts and their weights. It
holds two tensors with a matrix for each expert, and says by its attributes how they are laid out.
"""

from typing import Any

from torch import nn

from zeropp import torch_private
from zeropp.config import Config
from zeropp.plan.layout import full_shape
from zeropp.plan.packed import is_plain

_INTERFACE = "has_gate", "has_bias", "is_transposed"


def matrix_names(experts: Any) -> tuple[str, str]:
    """Return the names of the projection into the experts and of the one out of them."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def matrices_of(experts: nn.Module) -> list[nn.Parameter]:
    """Return those two parameters, or none if either is quantized, parametrized or missing."""
    own = torch_private.registries(experts)[0]
    found = [own[name] for name in matrix_names(experts) if own.get(name) is not None]
    usable = [each for each in found if is_plain(each) and len(full_shape(each)) == 3]
    return usable if len(usable) == 2 else []


def may_be_split(module: nn.Module, name: str, param: nn.Parameter) -> bool:
    """For a `module` that is still being built, and so has none of the interface's attributes."""
    return hasattr(type(module), "_apply_gate") and name.endswith("_proj") and param.dim() == 3


def expert_modules(model: nn.Module) -> dict[str, nn.Module]:
    modules = model.named_modules()
    return {name: each for name, each in modules if all(key in vars(each) for key in _INTERFACE)}


def split_weights(model: nn.Module, config: Config) -> set[nn.Parameter]:
    """Return the parameters that expert parallelism splits. Biases are small, and stay ordinary."""
    modules = expert_modules(model).values() if config.expert_size > 1 else ()
    return {param for module in modules for param in matrices_of(module)}
