"""The `forward` of a module of packed experts that is split over an expert group.

It computes what transformers' interface for experts describes, and so needs no code for a family of
models. The router, shared experts and auxiliary loss lie outside that module, and run as ever.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zeropp.comm.expert_group import ExpertGroup
from zeropp.experts.matrices import Matrices
from zeropp.experts.routes import Route
from zeropp.params.engine_manager import GatheringManager
from zeropp.plan.experts import matrices_of, matrix_names
from zeropp.plan.layout import full_shape
from zeropp.state.managers import manager_of
from zeropp.training.replacement import Replacement
from zeropp.training.runtime import Runtime


def _runtime_that_splits(experts: nn.Module) -> Runtime | None:
    params = matrices_of(experts)
    manager = manager_of(params[0]) if params else None
    if not isinstance(manager, GatheringManager):
        return None
    homes = map(manager.runtime.model.homes.get, params)
    return manager.runtime if all(home and home.bucket.holds_experts for home in homes) else None


def has_split_experts(module: nn.Module) -> bool:
    return ExpertsForward.of(module) is not None and _runtime_that_splits(module) is not None


class _Update(NamedTuple):
    """LoRA's term of a packed tensor, which is `scale * left @ right` for each expert."""

    left: Tensor
    right: Tensor
    scale: float


class ExpertsForward(Replacement):
    """It stays on the module, and is the plain `forward` whenever no engine splits the experts."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.name = ""
        self.updates: dict[str, list[_Update]] = {}  # by the name of the tensor

    def running(self) -> Runtime | None:
        """Return the runtime that splits the experts, if its forward or backward is under way."""
        runtime = _runtime_that_splits(self.module)
        return runtime if runtime and runtime.schedule.running else None

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (runtime := self.running()) is None:
            return self.__wrapped__(*args, **kwargs)
        if kwargs:
            args = inspect.signature(self.__wrapped__).bind(*args, **kwargs).args
        return self._run(runtime, *args)

    def _group(self, runtime: Runtime) -> ExpertGroup | None:
        """Return None if this rank goes through the pass alone: see Note [Ranks that differ]."""
        return None if runtime.schedule.is_alone else runtime.model.meshes.experts

    def _run(self, runtime: Runtime, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        module, group, params = self.module, self._group(runtime), matrices_of(self.module)
        route = Route(self.name, runtime, group, full_shape(params[0])[0])
        rows, experts, weights, sizes = route.to_experts(
            *(each.flatten(0, -2) for each in (states, chosen, weights))
        )

        def project(rows: Tensor, index: int) -> Tensor:
            home, name = runtime.model.homes[params[index]], matrix_names(module)[index]
            products = Matrices(runtime, home, group, module.is_transposed).multiply(rows, sizes)
            for update in self.updates.get(name, ()):
                products = products + self._low_rank(rows, update, route.own, sizes)
            if module.has_bias:
                biases = getattr(module, f"{name}_bias")[route.own].to(products.dtype)
                products = torch.cat(list(map(torch.add, products.split(sizes), biases.unbind())))
            return products

        rows = project(rows, 0)
        rows = project(module._apply_gate(rows) if module.has_gate else module.act_fn(rows), 1)
        if getattr(module, "has_post_expert_norm", False):
            rows = module._apply_post_expert_norm(rows, experts)
        results = route.back((rows * weights[:, None]).to(states.dtype))
        return results.view(*states.shape[:-1], results.shape[-1])

    def _low_rank(self, rows: Tensor, update: _Update, own: slice, sizes: list[int]) -> Tensor:
        first, second = update.left[own], update.right[own]
        if not self.module.is_transposed:
            first, second = second.mT, first.mT
        by_expert = rows.to(first.dtype).split(sizes), first.unbind(), second.unbind()
        return update.scale * torch.cat([x @ a @ b for x, a, b in zip(*by_expert, strict=True)])


class ActivateLora(Replacement):
    """For PEFT's `ParamWrapper`, which would add its update to the whole tensor of all experts."""

    NAME = "_activate_lora"

    def __init__(self, wrapper: nn.Module, experts: ExpertsForward) -> None:
        super().__init__(wrapper, self.NAME)
        self._experts = experts

    @torch.compiler.disable
    def __call__(self, adapters: list[str]) -> Any:
        return self._adding(adapters) if self._experts.running() else self.__wrapped__(adapters)

    @contextlib.contextmanager
    def _adding(self, adapters: list[str]) -> Iterator[None]:
        wrapper, updates = self.module, self._experts.updates
        updates[wrapper.parameter_name] = [
            _Update(*wrapper.get_delta_factors(name)) for name in adapters if name in wrapper.lora_A
        ]
        try:
            yield
        finally:
            del updates[wrapper.parameter_name]
