"""What `initialize` does for tensor parallelism, whichever way it was asked for."""

import contextlib
import importlib
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zeropp import log, torch_private
from zeropp.comm.mesh import Mesh
from zeropp.comm.meshes import TensorMpu
from zeropp.config import Config
from zeropp.config.values import number_if_written_as_one
from zeropp.errors import ConfigError, UsageError
from zeropp.optim.combined import parts_of
from zeropp.optim.nesting import nested_optimizers
from zeropp.params.engine_manager import EngineManager
from zeropp.plan.layout import full_shape, is_distributed
from zeropp.plan.splits import Split
from zeropp.plan.tensors import KEY, NoPlan, tensor_plan, transformers_models
from zeropp.tensor_parallel import adopting
from zeropp.tensor_parallel.group import TensorGroup
from zeropp.tensor_parallel.layer import SplitForward

_asked_sizes = weakref.WeakKeyDictionary[nn.Module, int]()  # by `tp_model_init`


def tp_model_init(
    model: nn.Module, tp_size: int, dtype: Any = None, config: Any = None, **kwargs: Any
) -> nn.Module:
    """Have `initialize` split `model` among `tp_size` ranks. The config there decides the dtype."""
    if type(tp_size) is not int or tp_size < 1:
        raise UsageError(f"tp_size must be a positive whole number, not {tp_size!r}.")
    _asked_sizes[model] = tp_size
    return model


def _forwards(model: nn.Module) -> list[SplitForward]:
    return list(filter(None, map(SplitForward.of, model.modules())))


def with_size(config: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Return `config` with the size that `tp_model_init` or a split of `model` gives, if any."""
    meshes = [param.device_mesh for _, param in adopting.dtensors_of(model)]
    meshes += [w.layout["device_mesh"] for each in _forwards(model) for w in each.weights.values()]
    sizes = {"the model's split": meshes[0].size()} if meshes else {}
    if asked := next(filter(None, map(_asked_sizes.get, model.modules())), None):
        sizes["tp_model_init"] = asked
    block = config.get("tensor_parallel") or {}
    if not sizes or not isinstance(block, dict):
        return config
    if (written := number_if_written_as_one(block.get("autotp_size"))) not in (None, 0, 1, "auto"):
        sizes["the config"] = written
    size, *others = sizes.values()
    if any(other != size for other in others):
        said = " and ".join(f"{value!r} in {source}" for source, value in sizes.items())
        raise ConfigError(f"{KEY} is {said}. Make them the same, or give it once.")
    return config | {"tensor_parallel": block | {"autotp_size": size}}


def split_layers(
    model: nn.Module, client: Optimizer | None, config: Config, hosts: Mesh
) -> TensorMpu | None:
    """Give each layer that is split, or is to be, a `SplitForward`. Collective."""
    size = config.tensor_size
    mpu = TensorMpu(hosts, size) if size > 1 else None
    if dtensors := [param for _, param in adopting.dtensors_of(model)]:
        adopting.check_dtensors(model, size, hosts.rank)
        _take_as_split(model, client, dtensors, hosts)
    elif mpu and not _forwards(model):
        try:
            plan = tensor_plan(model, size, tiles=bool(config.zeropp.tile_tokens))
        except NoPlan as lack:
            if client is not None:
                raise
            log.warn(str(lack))  # frameworks give a reward model the config of the one they train
        else:
            _split_by_plan(model, plan, mpu.tensor_mesh)
    return mpu


def _take_as_split(
    model: nn.Module, client: Optimizer | None, dtensors: list[Any], hosts: Mesh
) -> None:
    optimizers = (
        [each for part in parts_of(client) for each in nested_optimizers(part)] if client else []
    )
    if any(optimizer.state.get(param) for optimizer in optimizers for param in dtensors):
        raise UsageError(
            "The optimizer already has state in DTensors, which zeropp cannot take over. Pass a "
            "new optimizer, and resume with engine.load_checkpoint."
        )
    plain = {param: adopting.plain_twin(param, hosts) for param in dtensors}
    adopting.adopt(model, plain)
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["params"][:] = [plain.get(param, param) for param in group["params"]]


def _split_by_plan(model: nn.Module, plan: dict[str, str], device_mesh: Any) -> None:
    """Let transformers split stand-ins with no memory, and so learn how it lays each weight out."""
    styles = importlib.import_module("transformers.distributed.tensor_parallel").ALL_PARALLEL_STYLES
    configs = {prefix: each.config.get_text_config() for prefix, each in transformers_models(model)}
    modules, plain = dict(model.named_modules()), {}
    with contextlib.ExitStack() as undo:
        for path, style in plan.items():
            owner, _, own = (path, "", "") if path in modules else path.rpartition(".")
            module, params = modules[owner], torch_private.registries(modules[owner])[0]
            config = next(config for prefix, config in configs.items() if path.startswith(prefix))
            undo.callback(params.update, dict(params))
            for name in [own] if own else [n for n in params if f"{path}.{n}" not in plan]:
                if (param := params[name]) is not None:
                    params[name] = nn.Parameter(torch.empty(full_shape(param), device="meta"))
                    styles[style].shard_param(module, name, device_mesh, config=config)
                    params[name] = params[name] if is_distributed(params[name]) else param
                    plain[params[name]] = param
            if not own:
                undo.callback(setattr, module, "forward", module.forward)
                styles[style].install_forward(module, device_mesh, config=config)
        undo.pop_all()
    adopting.adopt(model, plain)


def splits_of(model: nn.Module) -> dict[nn.Parameter, Split]:
    found: dict[nn.Parameter, Split | None] = {}
    for forward in _forwards(model):
        for name, weight in forward.weights.items():
            if found.setdefault(getattr(forward.module, name), weight.split) != weight.split:
                raise UsageError(
                    f"The {name} of a {type(forward.module).__name__} is tied to one that is split "
                    "in another way. Split both alike, or only one of them."
                )
    return {param: split for param, split in found.items() if split}


def start(manager: EngineManager) -> None:
    """Have the split layers compute with the weights of a new engine. Collective."""
    if forwards := _forwards(manager.runtime.model.module):
        group = TensorGroup(manager.runtime, all(each.can_run_whole for each in forwards))
        manager.add_hooks(group.hook())
        for forward in forwards:
            forward.start(group)
