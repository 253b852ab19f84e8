"""Which settings an optimizer can run under. `initialize` and `zeropp estimate` both ask here."""

from typing import NamedTuple

from zeropp.config import Config
from zeropp.errors import ConfigError, UntestedOptimizerError, ZeRORuntimeException
from zeropp.formats import BF16, FP32


class Traits(NamedTuple):
    name: str
    has_kernel: bool  # whether zeropp's fused step computes it
    is_tested: bool
    may_offload: bool  # whether it is made for the CPU, or the config names it


def check_settings(config: Config, optimizer: Traits) -> None:
    _check_guards(config, optimizer)
    if not optimizer.has_kernel:
        _check_needs_no_kernel(config, optimizer.name)


def _check_guards(config: Config, optimizer: Traits) -> None:
    name, zero = optimizer.name, config.zero_optimization
    offloaded = zero.offload_optimizer.device != "none"
    if offloaded and config.zero_force_ds_cpu_optimizer and not optimizer.may_offload:
        raise ZeRORuntimeException(
            f"zero_optimization.offload_optimizer steps on the CPU, where your {name} may be "
            "much slower than an optimizer made for it. Either use "
            "zeropp.ops.adam.DeepSpeedCPUAdam (or name the optimizer in the config), or keep "
            f'{name} by setting "zero_force_ds_cpu_optimizer": false in the config.'
        )
    if zero.stage and not config.zero_allow_untested_optimizer and not optimizer.is_tested:
        raise UntestedOptimizerError(
            f'{name} is an untested ZeRO optimizer. Set "zero_allow_untested_optimizer": true in '
            "the config, and zeropp will run its own step."
        )


def _check_needs_no_kernel(config: Config, name: str) -> None:
    offload, bits = config.zero_optimization.offload_optimizer, config.zeropp.optimizer_state_bits
    needs = {
        'offload_optimizer.device "nvme"': offload.device == "nvme",
        "bf16.bf16_master_weights_and_grads": config.master_element != FP32,
        "bf16.bf16_optimizer_states": config.state_element == BF16,
        "zeropp.optimizer_state_bits": bits != 32,
        "zeropp.overlap_step": config.zeropp.overlap_step and offload.device != "none",
    }
    for key in filter(needs.get, needs):
        raise ConfigError(
            f"{key} needs zeropp's fused step, which {name} does not have with these settings. "
            "Remove it, or use plain Adam, AdamW, Lion or Adagrad."
        )
