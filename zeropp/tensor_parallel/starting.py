"""What `initialize` does for tensor parallelism, whichever way it was asked for."""

import contextlib
import importlib
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.torch_version import TorchVersion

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
from zeropp.plan.tensors import KEY, NoPlan, summed_in, tensor_plan, transformers_models
from zeropp.tensor_parallel import adopting
from zeropp.tensor_parallel.group import TensorGroup
from zeropp.tensor_parallel.layer import SplitForward

_OLDEST_TRANSFORMERS = TorchVersion("5.25")  # a string that compares as a version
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
    return [each for each in map(SplitForward.of, model.modules()) if each and not each.is_removed]


def with_size(config: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Return `config` with the size that `tp_model_init` or a split of `model` gives, if any."""
    meshes = [param.device_mesh for _, param in adopting.dtensors_of(model)]
    arrived = (each for each in _forwards(model) if each.arrived_split)
    meshes += [weight.layout["device_mesh"] for each in arrived for weight in each.weights.values()]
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


class Splitting:
    """What `initialize` is to do to a model's layers. Making it raises any refusal."""

    def __init__(
        self, model: nn.Module, client: Optimizer | None, config: Config, hosts: Mesh
    ) -> None:
        """Collective. A model that arrives with DTensors gets plain parameters already."""
        size, self._model, self._plan = config.tensor_size, model, {}
        self.mpu = TensorMpu(hosts, size) if size > 1 else None
        if any((inner.tp_size or 1) > 1 for _, inner in transformers_models(model)):
            _check_transformers()
        if dtensors := [param for _, param in adopting.dtensors_of(model)]:
            adopting.check_dtensors(model, size, hosts.rank)
            _take_as_split(model, client, dtensors, hosts)
        elif size > 1 and not any(each.arrived_split for each in _forwards(model)):
            try:
                self._plan = tensor_plan(model, size, tiles=bool(config.zeropp.tile_tokens))
            except NoPlan as lack:
                if client is not None:
                    raise
                log.warn(str(lack))  # frameworks give a reward model the trained model's config
            else:
                _check_transformers()

    def carry_out(self) -> dict[nn.Parameter, Split]:
        """Split the layers, in place of an earlier engine's split. Return each weight's cut."""
        for forward in _forwards(self._model):
            if not forward.arrived_split:
                forward.remove()
        if self.mpu and self._plan:
            _split_by_plan(self._model, self._plan, self.mpu.tensor_mesh)
        return splits_of(self._model)


def _check_transformers() -> None:
    """Older releases take other arguments, and some leave slices that pass for whole weights."""
    if (release := importlib.import_module("transformers").__version__) < _OLDEST_TRANSFORMERS:
        raise ConfigError(
            f"zeropp cannot train a model that transformers {release} splits among ranks. Run "
            f'`pip install "transformers>={_OLDEST_TRANSFORMERS}"`, or remove tensor_parallel and '
            "from_pretrained's tp_plan."
        )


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
    by_transformers = (inner for _, inner in transformers_models(model) if inner.tp_size)
    summed = {inner.get_submodule(name) for inner in by_transformers for name in summed_in(inner)}
    plain = {param: adopting.plain_twin(param, hosts) for param in dtensors}
    adopting.adopt(model, plain, summed)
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
    for forward in _forwards(model):
        forward.arrived_split = False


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


def start(manager: EngineManager, mpu: Any) -> None:
    """Have the split layers compute with the weights of a new engine. Collective."""
    if forwards := _forwards(manager.runtime.model.module):
        may_go_alone = all(each.can_run_whole for each in forwards)
        group = TensorGroup(manager.runtime, mpu.get_tensor_model_parallel_group(), may_go_alone)
        manager.add_hooks(group.hook())
        for forward in forwards:
            forward.start(group)
