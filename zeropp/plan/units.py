"""Choosing the units: the sets of parameters that are gathered and reduced together.

A unit is one element of an outermost `ModuleList` or `Sequential`, and what is left over is in
the root. Small neighbours are merged and a very large unit is split along its children. A
parameter that two units use moves to the unit that encloses both. This reads only shapes, so it
works on the meta device.
"""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from zeropp import torch_private
from zeropp.config import Config
from zeropp.errors import UsageError
from zeropp.plan.layout import full_shape

_LEAF_MARK = "_z3_leaf"
DEFAULT_LIVE_PARAMETERS = 10**9
_NEVER_WORTH_SPLITTING = 10**7
_LISTS = (nn.ModuleList, nn.Sequential)


@dataclass(eq=False)
class UnitPlan:
    first_name: str
    parent: "UnitPlan | None"
    split: bool = False  # whether it was too large, so that its children became units
    last_name: str = ""
    entries: list[nn.Module] = field(default_factory=list)  # calling one of these runs the unit
    params: list[nn.Parameter] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.first_name} to {self.last_name}" if self.last_name else self.first_name

    @property
    def lineage(self) -> list["UnitPlan"]:
        """This unit, then the units that enclose it, out to the root."""
        return [self, *(self.parent.lineage if self.parent else [])]


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Keep each module of these classes in one unit, so that ranks may branch inside it."""
    classes = list(leaf_module_classes)
    leaves = [module for module in model.modules() if _is_one_of(module, classes)]
    if not leaves and raise_if_not_found:
        raise UsageError(f"set_z3_leaf_modules: the model has no module of {classes}.")
    for module in leaves:
        mark_leaf(module, True)
    return leaves


def is_leaf(module: nn.Module) -> bool:
    return bool(getattr(module, _LEAF_MARK, False))


def mark_leaf(module: nn.Module, flag: bool) -> None:
    setattr(module, _LEAF_MARK, flag)


def _is_one_of(module: nn.Module, classes: Iterable[type | str]) -> bool:
    return any(
        wanted in (cls, cls.__name__, f"{cls.__module__}.{cls.__qualname__}")
        for wanted in classes
        for cls in type(module).__mro__
    )


def _size(params: Iterable[nn.Parameter]) -> int:
    return sum(full_shape(param).numel() for param in params)


def plan_units(model: nn.Module, config: Config) -> list[UnitPlan]:
    """Return the root unit, then the others in the order of their modules' definition."""
    planner = _Planner(model, config, split_root=False)
    if _size(planner.units[0].params) > planner.largest:
        planner = _Planner(model, config, split_root=True)
    return planner.units


class _Planner:
    def __init__(self, model: nn.Module, config: Config, split_root: bool) -> None:
        zero = config.zero_optimization
        self._leaves = zero.leaf_module
        self._smallest = zero.param_persistence_threshold
        self.largest = min(
            zero.max_live_parameters or DEFAULT_LIVE_PARAMETERS,
            max(_NEVER_WORTH_SPLITTING, _size(model.parameters()) // 2),
        )
        self.units = [UnitPlan("the root module", None, split_root)]
        self._seen = {model}
        self._homes: dict[nn.Parameter, UnitPlan] = {}
        self._walk(model, "", self.units[0], listed=False)
        for param in model.parameters():
            self._homes[param].params.append(param)

    def _walk(self, module: nn.Module, name: str, unit: UnitPlan, listed: bool) -> None:
        """Give `module` to `unit`, and its children to `unit` or to new units of their own.

        `listed` says that `module` lies in a list of modules, with no `forward` in between.
        """
        whole = self._is_leaf(module, name)
        self._claim(module, unit, whole)
        if whole:
            return
        listed = isinstance(module, _LISTS) or (listed and not has_forward(module))
        merging, merged_size = None, 0
        for child_name, child in module.named_children():
            size = _size(child.parameters())
            if child in self._seen or next(child.parameters(), None) is None:
                continue
            self._seen.add(child)
            path = f"{name}.{child_name}" if name else child_name
            leaves_the_unit = listed or (
                unit.split and not any(isinstance(m, _LISTS) for m in child.modules())
            )
            if not (leaves_the_unit and has_forward(child)):
                self._walk(child, path, unit, listed)
            elif size > self.largest and not self._is_leaf(child, path):
                self.units.append(UnitPlan(path, unit, split=True))
                self._walk(child, path, self.units[-1], listed=False)
                merging = None
            else:
                if merging is None or merged_size >= self._smallest:
                    merging, merged_size = UnitPlan(path, unit), 0
                    self.units.append(merging)
                else:
                    merging.last_name = path
                merged_size += size
                self._claim(child, merging, whole=True)

    def _claim(self, module: nn.Module, unit: UnitPlan, whole: bool) -> None:
        """Give `unit` the parameters of `module`, and with `whole` those of its descendants.

        A parameter that another unit has claimed goes to the innermost unit that encloses both.
        """
        unit.entries.append(module)
        for param in module.parameters(recurse=whole):
            other = self._homes.get(param, unit).lineage
            self._homes[param] = next(home for home in unit.lineage if home in other)

    def _is_leaf(self, module: nn.Module, name: str) -> bool:
        return (
            vars(module).get(_LEAF_MARK, False)
            or isinstance(module, torch.jit.ScriptModule)  # see Note [TorchScript]
            or _is_one_of(module, self._leaves.classes)
            or name in self._leaves.names
            or name.endswith(tuple(self._leaves.name_suffixes))
            # Each rank calls different experts, so all of them must be gathered together.
            or "experts" in torch_private.registries(module)[1]
        )


def has_forward(module: nn.Module) -> bool:
    # The class of a script module has a descriptor there, which raises without an instance.
    return inspect.getattr_static(type(module), "forward") is not nn.Module.forward
