"""`deepspeed.initialize`, and what its engine and optimizer have beyond zeropp's own."""

import contextlib
import enum
import functools
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import zeropp
from zeropp.comm.latest_groups import data_group_of
from zeropp.config import read_config
from zeropp.errors import UsageError
from zeropp.integrations import frameworks, lightning
from zeropp.optim.lamb import Lamb

OffloadDeviceEnum = enum.Enum(  # type: ignore[misc]
    "OffloadDeviceEnum", {name: name for name in ("none", "cpu", "nvme")}, type=str
)
_STATES = "optim_states", "hp_params", "lp_params", "lp_grads", "contiguous_grad_buffer"
OffloadStateTypeEnum = enum.Enum(  # type: ignore[misc]
    "OffloadStateTypeEnum", {name: name for name in _STATES}, type=str
)
_WARM_UP_STEPS = 2


class FusedLamb(Lamb):
    def __init__(self, params: Any, *args: Any, **settings: Any) -> None:
        for name in ("max_grad_norm", "amsgrad"):
            if settings.pop(name, None):
                raise UsageError(f"FusedLamb takes no {name} here. To clip, set gradient_clipping.")
        super().__init__(params, *args, **settings)


@functools.wraps(zeropp.init_distributed)
def init_distributed(*args: Any, **kwargs: Any) -> None:
    frameworks.apply()  # Lightning's callbacks are set up between this call and `initialize`
    zeropp.init_distributed(*args, **kwargs)


def initialize(*args: Any, **kwargs: Any) -> Any:
    given = {name for name, value in kwargs.items() if value is not None}
    if given == {"model", "config"} and not args:
        kwargs["config"] = _for_reference_model(read_config(kwargs["config"]))
    frameworks.apply()
    engine, *others = zeropp.initialize(*args, **kwargs)
    DeepSpeedEngine.extend(engine)
    return engine, *others


def _for_reference_model(config: dict[str, Any]) -> dict[str, Any]:
    """TRL and ms-swift give a frozen model the training config, at stage 0 with no optimizer."""
    zero = config.get("zero_optimization")
    if "optimizer" not in config and isinstance(zero, dict) and zero.get("stage") == 0:
        for name in ("zero_quantized_gradients", "zero_quantized_weights", "zeropp_loco_param"):
            zero.pop(name, None)
        for name in ("weight_delta_bits", "gradient_bits", "intra_node_bits"):
            (config.get("zeropp") or {}).pop(name, None)
    return config


class DeepSpeedEngine(zeropp.DeepSpeedEngine):
    _extras: "_Extras"
    _norm_before_clipping: Tensor | None = None  # if the script has clipped since its backward

    @classmethod
    def extend(cls, engine: Any) -> None:
        twin = engine._twin() if engine.optimizer is None else engine.optimizer._engine
        engine.__class__ = twin.__class__ = cls
        engine._extras = _Extras(twin)
        if engine.optimizer is not None:
            engine.optimizer.offload_states = twin.offload_states
            engine.optimizer.reload_states = twin.reload_states

    def __getattr__(self, name: str) -> Any:
        """A model's own `scale` or `monitor` comes first, as it does on zeropp's own engine."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or not hasattr(_Extras, name):
                raise
        return getattr(self._extras, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.training and torch.is_grad_enabled():
            self._extras.tput_timer.begin_step()
        return super().forward(*args, **kwargs)

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        self._norm_before_clipping = None
        if trainer := lightning.optimizing_trainer(self.module):
            self._set_boundary(not trainer.fit_loop._should_accumulate())
        return super().backward(loss, retain_graph, scale_wrt_gas and not trainer)

    def _clip_gradients(self, max_norm: float) -> Tensor:
        norm = super()._clip_gradients(max_norm)
        if self._norm_before_clipping is None:
            self._norm_before_clipping = norm
        return norm

    def get_global_grad_norm(self) -> float | None:
        """Trainer before 5.0 asks between clipping and the step, and means this step's."""
        norm = self._norm_before_clipping
        return super().get_global_grad_norm() if norm is None else float(norm)

    def _step(self, lr_kwargs: dict[str, Any] | None = None, keep_gradients: bool = False) -> None:
        before = self.global_samples
        # Lightning's Trainer calls `zero_grad` itself, and its hooks may read them until then.
        keep_gradients |= lightning.optimizing_trainer(self.module) is not None
        super()._step(lr_kwargs, keep_gradients=keep_gradients)
        self._norm_before_clipping = None
        if self.global_samples != before:
            self._extras.tput_timer.end_step(self.global_samples - before)


class _Throughput:
    """From the first forward of each step to its update, which waits for the device."""

    def __init__(self) -> None:
        self.epoch_count, self.total_elapsed_time = 0, 0.0
        self._steps, self._samples = 0, 0
        self._began: float | None = None

    def begin_step(self) -> None:
        self._began = self._began or time.perf_counter()

    def end_step(self, samples: int) -> None:
        began, self._began, self._steps = self._began, None, self._steps + 1
        if began and self._steps > _WARM_UP_STEPS:
            self.total_elapsed_time += time.perf_counter() - began
            self._samples += samples

    def update_epoch_count(self) -> None:
        self.epoch_count += 1

    def avg_samples_per_sec(self) -> float:
        return self._samples / self.total_elapsed_time if self._samples else float("-inf")


class _Events:
    def __init__(self, engine: zeropp.DeepSpeedEngine) -> None:
        self._monitor, settings = engine._monitor, engine._settings
        writers = settings.tensorboard, settings.wandb, settings.csv_monitor
        self.enabled = any(writer.enabled for writer in writers)

    def write_events(self, event_list: Iterable[tuple[str, Any, int]]) -> None:
        for name, value, samples in event_list:
            self._monitor.write({name: float(value)}, samples)


class _Extras:
    def __init__(self, engine: zeropp.DeepSpeedEngine) -> None:
        self._engine = engine

    @functools.cached_property
    def tput_timer(self) -> _Throughput:
        return _Throughput()

    @property
    def monitor(self) -> _Events:
        return _Events(self._engine)

    @property
    def data_parallel_group(self) -> Any:
        return data_group_of(self._engine.mpu)

    @property
    def mp_world_size(self) -> int:
        return self._engine._grid.model_size * self._engine._grid.tensor_size

    @property
    def dp_world_size(self) -> int:
        return self._engine._grid.batches

    def scale(self, loss: Tensor) -> Tensor:
        self._engine._require_stepper("scale a loss")
        return self._engine._runtime.scale(loss)

    def coalesce_grad_reduction(self) -> contextlib.AbstractContextManager[None]:
        return self._engine.no_sync()

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        """Backward has sent nearly all of them by now."""
        self._engine._runtime.finish_open_backward()

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> Any:
        module = self._engine.module
        state = module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name, param in module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not param.requires_grad:
                state.pop(prefix + name, None)
        return state

    def _consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        return self._engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
