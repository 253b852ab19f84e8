"""Arguments of Trainer and accelerate that a config would override without a word.

Those libraries fill in a key that is "auto", and refuse a value that contradicts them. A key that
is left out they do not look at.
"""

import dataclasses
import math
from typing import Any
from unittest import mock

from accelerate.optimizer import AcceleratedOptimizer

from zeropp import log

# A key of the config, and the fields of `TrainingArguments` that say the same.
_SAME_THING = {
    "optimizer.params.lr": ("learning_rate",),
    "optimizer.params.betas": ("adam_beta1", "adam_beta2"),
    "optimizer.params.eps": ("adam_epsilon",),
    "optimizer.params.weight_decay": ("weight_decay",),
    "scheduler.params.warmup_num_steps": ("warmup_steps",),
}


def follow_trainer(original: Any, self: Any, args: Any, *more: Any, **kwargs: Any) -> None:
    """Around `HfTrainerDeepSpeedConfig.trainer_config_finalize`."""
    original(self, args, *more, **kwargs)
    peak = ((self.config.get("scheduler") or {}).get("params") or {}).get("warmup_max_lr")
    _clip_unless_configured(self.config, "max_grad_norm", args.max_grad_norm)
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


def keep_optimizer(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `deepspeed_init`, which drops the optimizer of `Trainer(optimizers=...)`."""
    given = trainer.optimizer
    if given is None or isinstance(given, AcceleratedOptimizer) or kwargs.get("inference"):
        return original(trainer, *args, **kwargs)
    if "optimizer" in trainer.accelerator.state.deepspeed_plugin.deepspeed_config:
        log.warn_once("Trainer was given an optimizer, but uses the config's. Keep one of them.")

    def create_optimizer() -> Any:
        trainer.optimizer = given
        return given

    with mock.patch.object(trainer, "create_optimizer", create_optimizer):
        return original(trainer, *args, **kwargs)


def follow_plugin(original: Any, self: Any) -> None:
    """Around `DeepSpeedPlugin.__post_init__`, which makes "auto" of a limit that was not given."""
    original(self)
    if self.gradient_clipping != "auto":
        name = "the plugin's gradient_clipping"
        _clip_unless_configured(self.deepspeed_config, name, self.gradient_clipping)


def _clip_unless_configured(config: dict[str, Any], name: str, limit: float | None) -> None:
    if config.get("gradient_clipping") is None:
        config["gradient_clipping"] = limit if limit and 0 < limit < math.inf else 0.0
        if limit != 1:
            log.warn_once(
                f"The config has no gradient_clipping, so {name}={limit} applies. DeepSpeed would "
                'clip at 1.0. With "gradient_clipping": "auto", both follow that argument.'
            )


def compare_clipping(
    original: Any, self: Any, parameters: Any, max_norm: float, norm_type: float = 2
) -> Any:
    """Around `Accelerator.clip_grad_norm_`, which comes after `backward` has made the update."""
    wrapped = getattr(self, "deepspeed_engine_wrapped", None)
    if wrapped is not None and max_norm != math.inf:  # that is how Trainer asks for the norm
        limit = wrapped.engine.gradient_clipping()
        if (max_norm, norm_type) != (limit, 2):
            log.warn_once(
                "accelerator.clip_grad_norm_ only returns the norm: the engine clips the 2-norm "
                f"by the config's gradient_clipping, which is {limit}. Set your limit there."
            )
    norm = original(self, parameters, max_norm, norm_type)  # None in older releases
    return wrapped.engine.get_global_grad_norm() if norm is None and wrapped else norm
