"""`zero.Init`: building a model that no rank could hold whole.

There are no units yet, so each parameter is sharded alone and `initialize` repacks them. One
module's parameters are whole at a time: those being built, or those last touched, such as by a
parent's initialiser. When the next module's turn comes, they are sharded from rank 0's values.
"""

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.utils.weak import WeakIdKeyDictionary

from zeropp.comm.gatherer import gather
from zeropp.comm.network import Network
from zeropp.comm.pool import holders
from zeropp.comm.topology import own_range
from zeropp.comm.world import current_world
from zeropp.config import read_config
from zeropp.errors import UsageError
from zeropp.sharding import parameter
from zeropp.sharding.adoption import cast_buffers, is_shardable
from zeropp.sharding.gathered import gather_for_modifier


@dataclass
class _Record:
    name: str
    module: int  # the id of the module that registered it
    place: torch.device  # of the shard
    device: torch.device  # of the whole parameter
    shard: Tensor | None = None
    pins: int = 0


class _Builder:
    """The keeper of parameters that no engine has adopted yet."""

    def __init__(self) -> None:
        self.depth = 0
        self.records = WeakIdKeyDictionary()
        self._whole: list[weakref.ref[nn.Parameter]] = []

    @property
    def computing(self) -> bool:
        return self.depth > 0

    def admit(self, param: nn.Parameter, name: str, module: nn.Module, place: torch.device) -> None:
        self.shard_whole(keep_module=id(module))
        self.records[param] = _Record(name, id(module), place, param.device)
        parameter.mark_sharded(param, param.shape)
        parameter.set_keeper(param, self)
        self._whole.append(weakref.ref(param))

    def shard_whole(
        self, keep_module: int | None = None, in_use: list[Tensor] | None = None
    ) -> None:
        """Shard what is whole. Unless this is the end, spare what may still be written."""
        params = [param for ref in self._whole if (param := ref()) is not None]
        self._whole = []
        for param in params:
            record = self.records.get(param)
            if record is None or record.shard is not None or record.pins:
                continue
            if keep_module is not None and (
                record.module == keep_module
                or holders(param) > 1
                or any(param is tensor for tensor in in_use or [])
            ):
                self._whole.append(weakref.ref(param))
            else:
                self._shard(param, source=0)

    def lend(self, param: nn.Parameter, others: list[Tensor]) -> Tensor:
        if not gather_for_modifier(param):
            self.shard_whole(self.records[param].module, others)
            self._restore(param)
            self._whole.append(weakref.ref(param))
        return param

    def hold(self, params: list[nn.Parameter]) -> None:
        for param in params:
            self._restore(param)
            self.records[param].pins += 1

    def let_go(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:
        for param in params:
            record = self.records[param]
            record.pins -= 1
            if not record.pins:
                self._shard(param, modifier_rank or 0)
            elif modifier_rank is not None:
                current_world().broadcast(f"share {record.name}", param, modifier_rank)

    def local_values(self, param: nn.Parameter) -> Tensor:
        shard: Tensor = self.records[param].shard
        return shard

    def hand_over(self, param: nn.Parameter) -> Tensor:
        self._restore(param)
        del self.records[param]
        return param.data

    def cast(self, param: nn.Parameter, dtype: torch.dtype) -> None:
        record = self.records[param]
        if record.shard is not None:
            record.shard = record.shard.to(dtype)
            parameter.release(param, param.new_empty(0, dtype=dtype))

    def _shard(self, param: nn.Parameter, source: int) -> None:
        record, network = self.records[param], Network(current_world())
        record.device = param.device
        whole = param.data.to(network.world.device).reshape(-1)
        network.world.broadcast(f"shard {record.name}", whole, source)
        size = network.world.size
        own = own_range(-(-whole.numel() // size) * size, network.hops)
        record.shard = whole.new_zeros(len(own), device=record.place)
        values = whole[own.start : own.stop]
        record.shard[: len(values)] = values
        parameter.mark_sharded(param, param.shape)
        parameter.release(param, param.new_empty(0))

    def _restore(self, param: nn.Parameter) -> None:
        record, network = self.records[param], Network(current_world())
        if record.shard is None:
            return
        world, shard, shape = network.world, record.shard, parameter.full_shape(param)

        def job() -> Tensor:
            world.control.agree(f"gather {record.name} of shape {tuple(shape)}")
            whole = shard.new_empty(shard.numel() * world.size, device=world.device)
            if whole.numel():
                gather(network, shard, whole, network.hops)
            return whole

        whole = world.lane.run(job)
        parameter.bind(param, whole[: shape.numel()].view(shape).to(record.device).data)
        record.shard = None


_builder = _Builder()


class Init(contextlib.ContextDecorator):
    """Shard the parameters of the modules built inside a `with` block, or those of `module`.

    The values are those that rank 0 would get from a plain build. Every rank must build alike.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        *,
        data_parallel_group: Any = None,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mem_efficient_linear: bool = True,
        mpu: Any = None,
    ) -> None:
        if mpu is not None or data_parallel_group not in (None, dist.group.WORLD):
            raise UsageError("zeropp shards over all ranks: leave out data_parallel_group and mpu.")
        if remote_device == "nvme":
            raise UsageError('zeropp does not offload to NVMe. Use remote_device="cpu".')
        source = config_dict_or_path or config
        settings = read_config(source) if source is not None and enabled else {}
        zero = settings.get("zero_optimization")
        offload = (zero.get("offload_param") if isinstance(zero, dict) else None) or {}
        self._on_host = "cpu" in (remote_device, str(offload.get("device")).lower())
        self._dtype = dtype or _dtype_of(settings)
        self._enabled = enabled
        self._hooks: list[Any] = []
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        if module is not None and enabled:
            with self:
                self._on_module(module, "", module)

    def __enter__(self) -> "Init":
        if self._enabled:
            world = current_world()
            self._place = torch.device("cpu") if self._on_host else world.device
            _builder.depth += 1
            if _builder.depth == 1:
                self._hooks = [
                    module_hooks.register_module_parameter_registration_hook(self._on_parameter),
                    module_hooks.register_module_module_registration_hook(self._on_module),
                ]
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if not self._enabled:
            return
        _builder.depth -= 1
        if _builder.depth:
            return
        for hook in self._hooks:
            hook.remove()
        if error_type is None:
            _builder.shard_whole()
            if self._dtype is not None:
                self._cast(self._dtype)

    def _cast(self, dtype: torch.dtype) -> None:
        """Only now, so that initialisers draw the numbers that a plain build would."""
        modules = list(self._modules)
        params = [p for m in modules for p in m.parameters(recurse=False) if p in _builder.records]
        cast_buffers(modules, params, dtype)
        for param in params:
            _builder.cast(param, dtype)

    def _on_parameter(self, module: nn.Module, name: str, param: nn.Parameter | None) -> None:
        self._modules.add(module)
        if param is None or parameter.keeper_of(param) is not None:
            return
        if is_shardable(param) and not param.is_meta and not nn.parameter.is_lazy(param):
            _builder.admit(param, f"{type(module).__name__}.{name}", module, self._place)

    def _on_module(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """Catch the modules that were copied or built earlier, which register nothing."""
        self._modules.add(parent)
        for module in child.modules() if child is not None else ():
            self._modules.add(module)
            for param_name, param in module.named_parameters(recurse=False):
                self._on_parameter(module, param_name, param)


def _dtype_of(settings: dict[str, Any]) -> torch.dtype | None:
    blocks = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16}
    enabled = (name for name in blocks if (settings.get(name) or {}).get("enabled") is True)
    return blocks.get(next(enabled, ""))
