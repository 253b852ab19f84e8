"""`deepspeed.checkpointing`, on torch's activation checkpointing."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from zeropp import log
from zeropp.config import ConfigSource, read_config
from zeropp.config.keys import is_off
from zeropp.training.activation_hooks import offloading_to_host

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]

_settings: dict[str, bool] = {}


def configure(
    mpu_: Any,
    deepspeed_config: ConfigSource | None = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Only `checkpoint_in_cpu` has an effect. The others change no result."""
    config = {} if deepspeed_config is None else read_config(deepspeed_config)
    block = config.get("activation_checkpointing") or {}
    if partition_activations is None:
        partition_activations = block.get("partition_activations")
    if mpu_ is not None and not is_off(partition_activations):
        log.warn_once("Activations are not partitioned. cpu_checkpointing saves their memory.")
    if not is_off(block.get("profile") if profile is None else profile):
        log.warn_once("Recomputing is not profiled by itself. Use wall_clock_breakdown.")
    on_host = block.get("cpu_checkpointing") if checkpoint_in_cpu is None else checkpoint_in_cpu
    _settings["on_host"] = not is_off(on_host)


def is_configured() -> bool:
    return bool(_settings)


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, keep only its arguments, and call it again in backward."""
    with offloading_to_host() if _settings.get("on_host") else contextlib.nullcontext():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


non_reentrant_checkpoint = checkpoint


def reset() -> None:
    """Nothing of one call is kept for the next, so there is nothing to forget."""


class CheckpointHiddenStatesOffload(contextlib.ExitStack):
    """Inside this block, what autograd saves is offloaded to the host, as by `offload_activations`.

    That finds for itself what to move and how much to keep, so only `use_pin_memory` has an effect.
    """

    def __init__(self, use_pin_memory: bool = True, *tuning: Any, **named_tuning: Any) -> None:
        super().__init__()
        self._pin_memory = use_pin_memory

    def __enter__(self) -> "CheckpointHiddenStatesOffload":
        self.enter_context(offloading_to_host(self._pin_memory))
        return self

    def mark(self, tensor: torch.Tensor) -> None:
        """No tensor needs marking."""

    def reset(self) -> None:
        """Activations are freed with their graph."""
