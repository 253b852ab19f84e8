"""Taking in a model whose weights are DTensors, and giving it plain ones again."""

import functools
import importlib
import inspect
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from zeropp import torch_private
from zeropp.comm.mesh import Mesh
from zeropp.errors import UsageError
from zeropp.plan.layout import is_distributed
from zeropp.plan.splits import Split
from zeropp.state import managers, parameter
from zeropp.tensor_parallel.layer import Distribution, SplitForward


def dtensors_of(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, param) for name, param in model.named_parameters() if is_distributed(param))


def check_dtensors(model: nn.Module, size: int, rank: int) -> None:
    """Raise unless each DTensor is whole or cut along one dimension, among `size` neighbours."""
    by_fsdp = any("FSDPModule" in str(type(module).__mro__) for module in model.modules())
    group = list(range(rank - rank % size, rank - rank % size + size))
    for name, param in dtensors_of(model):
        ranks, placements = param.device_mesh.mesh.flatten().tolist(), param.placements
        cuts = [n for n, at in zip(param.device_mesh.shape, placements) if not at.is_replicate()]
        kinds = {type(each).__name__ for each in placements}
        if by_fsdp:
            fix = "FSDP has sharded it already. Leave out fully_shard, since zeropp does that"
        elif size == 1:
            fix = "its mesh has one rank, and so splits nothing. Leave the split out at that size"
        elif ranks != group:
            fix = f"it lies on ranks {ranks}, not {group}. Make the last axis of the mesh the split"
        elif not kinds <= {"Shard", "Replicate"} or cuts not in ([], [size]):
            fix = f"it lies as {placements}. Only Shard over the whole group and Replicate work"
        else:
            continue
        raise UsageError(f"{name} is a DTensor that zeropp cannot take: {fix}.")


def adopt(
    model: nn.Module, plain: Mapping[Any, nn.Parameter], summed: Container[nn.Module] = ()
) -> None:
    """Put the `plain` parameter in place of each DTensor, and have its layer run split.

    The weights of the `summed` modules stay whole, but see only a rank's own features.
    """
    for module in model.modules():
        params = torch_private.registries(module)[0]
        weights = {name: _distribution(p) for name, p in params.items() if is_distributed(p)}
        params.update({name: plain[params[name]] for name in weights})
        sums_gradients = _remove_gradient_sum(module) or module in summed
        closure = _closure_around_forward(module)
        if weights or sums_gradients or closure:
            unsplit = closure.get("original_forward", module.forward)
            SplitForward(module, unsplit, weights, sums_gradients, _input_wrapper(closure))


def _distribution(param: Any) -> Distribution:
    layout = {"device_mesh": param.device_mesh, "placements": param.placements}
    layout |= {"shape": param.shape, "stride": torch.empty(param.shape, device="meta").stride()}
    dim = next((each.dim for each in param.placements if each.is_shard()), None)
    split = None if dim is None else Split(tuple(param.shape), dim, param.device_mesh.size())
    return Distribution(type(param), layout, split)


def _closure_around_forward(module: nn.Module) -> Mapping[str, Any]:
    """transformers converts a layer's inputs and outputs in a closure. Return its variables."""
    is_theirs = getattr(module.forward, "__name__", "") == "tp_forward"
    return inspect.getclosurevars(module.forward).nonlocals if is_theirs else {}


def _input_wrapper(closure: Mapping[str, Any]) -> Callable[[Tensor], Tensor] | None:
    style: Any = closure.get("self")
    if type(style).__name__ != "ColwiseParallel":
        return None
    wrap = importlib.import_module("torch.distributed.tensor").DTensor.from_local
    return functools.partial(wrap, device_mesh=closure["mesh"], placements=[style.input_layouts])


def _remove_gradient_sum(module: nn.Module) -> bool:
    """transformers would all-reduce `.grad` after each backward, and so earlier ones again."""
    for table in torch_private.forward_hooks(module):
        for key, hook in table.items():
            if getattr(hook, "__qualname__", "").startswith("ReplicatedWithGradAllReduce."):
                del table[key]
                return True
    return False


def plain_twin(dtensor: Any, hosts: Mesh) -> nn.Parameter:
    """Return a released parameter with the values of `dtensor`, which are joined when needed."""
    param = nn.Parameter(dtensor.to_local().new_empty(0), dtensor.requires_grad)
    vars(param)["ds_shape"] = dtensor.shape
    parameter.release(param, param.data)
    managers.set_manager(param, _Joiner(dtensor.detach(), hosts), keep_alive=True)
    return param


class _Joiner(managers.Manager):
    """The manager of one such parameter, until an engine has it."""

    def __init__(self, dtensor: Any, hosts: Mesh) -> None:
        self._dtensor, self.mesh = dtensor, hosts

    def summon(self, param: nn.Parameter, operands: list[Tensor]) -> Tensor:
        parameter.bind(param, self._dtensor.full_tensor())
        parameter.unmark(param)
        managers.drop_manager(param)
        return param

    def local_values(self, param: nn.Parameter) -> Tensor:
        local: Tensor = self._dtensor.to_local()
        return local.flatten()

    def hand_over(self, param: nn.Parameter) -> Tensor:
        whole: Tensor = self._dtensor.full_tensor()
        self._dtensor = None  # its memory goes as the engine's grows
        return whole
