"""Marking and gathering parts of a model, as `deepspeed.utils` and `runtime.zero` have it."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn

from zeropp.errors import UsageError
from zeropp.params.gathered import GatheredParameters
from zeropp.plan import units

__all__ = [
    "get_z3_leaf_modules",
    "set_z3_leaf_module",
    "set_z3_leaf_modules_by_name",
    "set_z3_leaf_modules_by_suffix",
    "unset_z3_leaf_modules",
    "z3_leaf_module",
]

z3_leaf_module, set_z3_leaf_module = units.is_leaf, units.mark_leaf


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return list(filter(units.is_leaf, model.modules()))


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark(units.set_z3_leaf_modules(model, leaf_module_classes, raise_if_not_found), False)


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: list[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    """The modules that were found, and the names that were not."""
    named = dict(model.named_modules())
    found = {name: [named[name]] if name in named else [] for name in module_names}
    return _mark_found(found, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module,
    module_name_suffixes: list[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    named = list(model.named_modules())
    found = {end: [m for name, m in named if name.endswith(end)] for end in module_name_suffixes}
    return _mark_found(found, flag, raise_if_not_found)


def _mark_found(
    found: dict[str, list[nn.Module]], flag: bool, must_exist: bool
) -> tuple[list[nn.Module], list[str]]:
    missing = [name for name, modules in found.items() if not modules]
    if missing and must_exist:
        raise UsageError(f"The model has no module for {missing}. See model.named_modules().")
    return _mark(list({m: None for modules in found.values() for m in modules}), flag), missing


def _mark(modules: list[nn.Module], flag: bool) -> list[nn.Module]:
    for module in modules:
        units.mark_leaf(module, flag)
    return modules


@contextlib.contextmanager
def gathered_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    """Gathering once is faster than gathering for each token."""
    with GatheredParameters(model.parameters()):
        yield model
