"""Arguments of Trainer and accelerate that a config would override without a word.

Those libraries fill in a key that is "auto", and refuse a value that contradicts them. A key that
is left out they do not look at.
"""

import dataclasses
import math
import os
from typing import Any
from unittest import mock

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.deepspeed import HfDeepSpeedConfig

from zeropp import log

ACCUMULATION = "gradient_accumulation_steps"
# A key of the config, and the fields of `TrainingArguments` that say the same.
_SAME_THING = {
    "optimizer.params.lr": ("learning_rate",),
    "optimizer.params.betas": ("adam_beta1", "adam_beta2"),
    "optimizer.params.eps": ("adam_epsilon",),
    "optimizer.params.weight_decay": ("weight_decay",),
    "scheduler.params.warmup_num_steps": ("warmup_steps",),
}


def is_trainers(accelerator: Any) -> bool:
    """Whether it belongs to a Trainer, which counts micro-batches and divides the loss itself."""
    return hasattr(accelerator.state.deepspeed_plugin.hf_ds_config, "trainer_config_process")


def follow_trainers_accumulation(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """Around `HfTrainerDeepSpeedConfig.trainer_config_process`, which fills in each "auto"."""
    self.config.setdefault(ACCUMULATION, "auto")
    original(self, *args, **kwargs)


def follow_trainer(original: Any, self: Any, args: Any, *more: Any, **kwargs: Any) -> None:
    """Around `HfTrainerDeepSpeedConfig.trainer_config_finalize`."""
    original(self, args, *more, **kwargs)
    peak = ((self.config.get("scheduler") or {}).get("params") or {}).get("warmup_max_lr")
    _clip_unless_configured(self.config, args.max_grad_norm)
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    for key, names in _SAME_THING.items():
        block, _, param = key.split(".")
        named = self.config.get(block)
        if key == "optimizer.params.lr" and peak == args.learning_rate:
            continue  # it takes effect through the schedule
        if named and (named.get("params") or {}).get(param) is None:
            for name in (name for name in names if getattr(args, name) != defaults[name]):
                log.warn_once(
                    f"Trainer's {name}={getattr(args, name)} has no effect: the config names the "
                    f'{block}, and leaves {key} at its default. Set that to "auto".'
                )


def keep_optimizers(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `deepspeed_init`, which drops both of `Trainer(optimizers=...)`."""
    given, given_scheduler = trainer.optimizer, trainer.lr_scheduler
    if given is None or isinstance(given, AcceleratedOptimizer) or kwargs.get("inference"):
        return original(trainer, *args, **kwargs)
    if "optimizer" in trainer.accelerator.state.deepspeed_plugin.deepspeed_config:
        log.warn_once("Trainer was given an optimizer, but uses the config's. Keep one of them.")

    def create_optimizer() -> Any:
        trainer.optimizer = given
        return given

    with mock.patch.object(trainer, "create_optimizer", create_optimizer):
        optimizer, scheduler = original(trainer, *args, **kwargs)
    return optimizer, scheduler or given_scheduler


def follow_plugin(original: Any, self: Any) -> None:
    """Around `DeepSpeedPlugin.__post_init__`, which takes no accumulation in a config for 1."""
    given = self.hf_ds_config or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE")
    if isinstance(given, dict | str) and given != "none":
        self.hf_ds_config = HfDeepSpeedConfig(given)
    if isinstance(self.hf_ds_config, HfDeepSpeedConfig):
        self.hf_ds_config.config.setdefault(ACCUMULATION, "auto")
    original(self)
    if self.gradient_clipping != "auto":  # which stands for a limit that was not given
        _clip_unless_configured(self.deepspeed_config, self.gradient_clipping)


def _clip_unless_configured(config: dict[str, Any], limit: float | None) -> None:
    if config.get("gradient_clipping") is None:
        config["gradient_clipping"] = limit if limit and 0 < limit < math.inf else 0.0
