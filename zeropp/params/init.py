"""`zero.Init`: building a model that no rank could hold whole."""

import contextlib
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as module_hooks

from zeropp import log
from zeropp.comm import timeouts
from zeropp.comm.bootstrap import init_distributed
from zeropp.comm.mesh import Mesh
from zeropp.comm.meshes import find_grid
from zeropp.comm.world import current_world
from zeropp.config import load_config, read_config
from zeropp.config.review import asks_to_split_experts
from zeropp.params.init_manager import InitManager
from zeropp.plan import packed
from zeropp.plan.experts import may_be_split
from zeropp.plan.grid import Grid
from zeropp.plan.policy import offload_place
from zeropp.plan.precision import Precision, cast_of
from zeropp.state import managers
from zeropp.training import packed_weights, scripted
from zeropp.training.adoption import cast_buffers

# A model may be built in one block and resized in another, so blocks on one grid share a manager.
_managers: dict[Grid | None, InitManager] = {}
_SLOW_SECONDS = 60


class Init(contextlib.ContextDecorator):
    """Shard the parameters of the modules built inside a `with` block, or those of `module`.

    The values are those that rank 0 would get from a plain build. Every rank must build alike.
    With an `mpu` or a `data_parallel_group`, that holds within each data-parallel group.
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
        process_group = None if data_parallel_group is dist.group.WORLD else data_parallel_group
        self._grid_source = mpu, process_group
        source = config_dict_or_path or config
        settings = read_config(source) if source is not None and enabled else {}
        zero = settings.get("zero_optimization")
        offload = (zero.get("offload_param") if isinstance(zero, dict) else None) or {}
        wanted = {remote_device, str(offload.get("device")).strip().lower()}
        block = {"device": "cpu" if "cpu" in wanted else "none", "pin_memory": False}
        if "nvme" in wanted and enabled:
            block = offload | {"device": "nvme"}
        placing = {"zero_optimization": {"stage": 3, "offload_param": block}}
        self._placing = load_config(placing | {"aio": settings.get("aio")}, 1, allow_auto=True)
        self._dtype = dtype or _dtype_of(settings)
        ours = settings.get("zeropp")
        on_device = ours.get("init_on_device") if isinstance(ours, dict) else None
        building = {
            "data_types": settings.get("data_types"),
            "zeropp": {"init_on_device": on_device},
        }
        parsed = load_config(building, 1, allow_auto=True)
        self._data_types, self._on_device = parsed.data_types, parsed.zeropp.init_on_device
        self._devices: list[contextlib.ExitStack] = []  # for each entry, as a decorator may nest
        self._splits_experts = asks_to_split_experts(settings)
        self._settings, self._enabled = settings, enabled
        self._hooks: list[Any] = []
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        if module is not None and enabled:
            with self:
                self._on_module(module, "", module)

    def __enter__(self) -> "Init":
        if self._enabled:
            self._manager = self._find_manager()
            device = self._manager.connect(self._settings).world.device
            offload = self._placing.zero_optimization.offload_param
            self._place = offload_place(device, offload, self._placing.aio)
            self._devices.append(contextlib.ExitStack())
            self._devices[-1].enter_context(_building_for(device, self._on_device))
            self._manager.open_blocks += 1
            if self._manager.open_blocks == 1:
                self._hooks = [
                    module_hooks.register_module_parameter_registration_hook(self._on_parameter),
                    module_hooks.register_module_module_registration_hook(self._on_module),
                    module_hooks.register_module_forward_pre_hook(_gather_for_trace),
                ]
        return self

    def _find_manager(self) -> InitManager:
        """Return this block's manager. Collective.

        A block inside another, as libraries open them, uses the outer block's.
        """
        init_distributed(config=self._settings)
        seconds = timeouts.configured(self._settings)
        job = Mesh.of_hosts(current_world(seconds), seconds)
        grid = find_grid(job, *self._grid_source) if self._grid_source != (None, None) else None
        if outer := next((each for each in _managers.values() if each.open_blocks), None):
            return outer
        return _managers.setdefault(grid, InitManager(grid))

    def __exit__(self, error_type: object, *details: object) -> None:
        if not self._enabled:
            return
        self._devices.pop().close()
        self._manager.open_blocks -= 1
        if self._manager.open_blocks:
            return
        for hook in self._hooks:
            hook.remove()
        if error_type is None:
            self._manager.shard_all()
            self._cast()

    def _cast(self) -> None:
        """Cast what was built to the configured dtypes.

        This waits for the block's end, so that initialisers draw the numbers of a plain build.
        """
        modules = set(self._modules)
        params = {
            p
            for m in modules
            for p in m.parameters(recurse=False)
            if managers.manager_of(p) is self._manager and packed.is_plain(p)
        }
        buffers = {buffer for module in modules for buffer in module.buffers(recurse=False)}
        cast = cast_of(params, self._dtype)
        # `from_pretrained` builds in 16 bits by torch's default dtype. The tensors that need fp32
        # must have it before they are loaded, even if the config's precision is still "auto".
        narrow = {self._dtype or torch.get_default_dtype()} & {torch.bfloat16, torch.float16}
        dtypes = dict.fromkeys(params, self._dtype)
        for root in modules - {child for module in modules for child in module.children()}:
            precision = Precision(root, next(iter(narrow), None), self._data_types)
            cast_buffers(root, (b for b in root.buffers() if b in buffers), precision, cast)
            dtypes |= {p: torch.float32 for p in root.parameters() if precision.keeps(p)}
        for param in params:
            self._manager.cast(param, dtypes[param] or param.dtype)

    def _on_parameter(self, module: nn.Module, name: str, param: nn.Parameter | None) -> None:
        self._modules.add(module)
        if param is None or managers.manager_of(param) is not None:
            return
        if param.is_meta or nn.parameter.is_lazy(param):
            return
        plain = packed.is_plain(param)
        experts = plain and self._splits_experts and may_be_split(module, name, param)
        for tensor in [param] if plain else packed_weights.ready_for_release(param, module):
            path = f"{type(module).__name__}.{name}"
            self._manager.admit(tensor, path, module, self._place, experts)

    def _on_module(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """Catch the modules that were copied or built earlier, which register nothing."""
        self._modules.add(parent)
        if child is not None:
            scripted.restore_parameters(child)
            scripted.gather_until_adopted(child, self._manager)
        for module in child.modules() if child is not None else ():
            self._modules.add(module)
            for param_name, param in module.named_parameters(recurse=False):
                self._on_parameter(module, param_name, param)


@contextlib.contextmanager
def _building_for(device: torch.device, on_device: bool) -> Iterator[None]:
    """With `on_device`, make new tensors there, unless the script chose a device, like "meta"."""
    has_choice = device.type != "cpu" and torch.get_default_device().type == "cpu"
    began = time.monotonic()
    with device if has_choice and on_device else contextlib.nullcontext():
        yield
    if has_choice and not on_device and (seconds := time.monotonic() - began) > _SLOW_SECONDS:
        log.info(
            f"zero.Init took {seconds:.0f} s. Initialisers run on one CPU core, as in a plain "
            "build. Set zeropp.init_on_device to run them on the GPU, as DeepSpeed does."
        )


def _gather_for_trace(module: nn.Module, args: Any) -> None:
    """`torch.jit.trace` records twice, and refuses a module that gathered in only one of them."""
    for param in module.parameters() if torch.jit.is_tracing() else ():
        if isinstance(manager := managers.manager_of(param), InitManager):
            manager.summon(param, [])


def _dtype_of(settings: dict[str, Any]) -> torch.dtype | None:
    blocks = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16}
    enabled = (name for name in blocks if (settings.get(name) or {}).get("enabled") is True)
    return blocks.get(next(enabled, ""))
