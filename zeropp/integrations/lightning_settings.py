"""Lightning's Trainer and the config, made to say the same. See Note [Who decides].

Lightning refuses accumulation in a config, and lets the config's clipping and optimizer override
its own without a word.
"""

import warnings
import weakref
from typing import Any
from unittest import mock

from zeropp.config import precedence, read_config
from zeropp.config.precedence import CLIPPING, MICRO_BATCH, Statement
from zeropp.config.values import zero_if_unlimited
from zeropp.integrations import clipping, own_objects
from zeropp.integrations.wrapping import wrap

# Each engine's accumulation steps as Trainer last saw them, to notice `set_train_batch_size`.
_known_steps = weakref.WeakKeyDictionary[Any, int]()


def apply(strategy: type) -> None:
    wrap(strategy, "_format_batch_size_and_grad_accum_config", _settle_batch_and_clipping)
    wrap(strategy, "_initialize_deepspeed_train", _settle_optimizer)
    wrap(strategy, "on_train_batch_start", _follow_engine)


def _settle_batch_and_clipping(original: Any, strategy: Any) -> None:
    if strategy.lightning_module is None:
        return
    trainer = strategy.lightning_module.trainer
    config = strategy.config = read_config(strategy.config)  # the script may use its dict again
    config.setdefault("zero_allow_untested_optimizer", False)  # read to evaluate at stage 3
    micro = Statement("the data loader's batch_size", None)
    if precedence.stated(config, MICRO_BATCH).is_silent:
        micro = micro._replace(value=strategy._auto_select_batch_size())
    steps = Statement("Trainer's accumulate_grad_batches", trainer.accumulate_grad_batches, 1)
    _, count = precedence.settle_batch(config, micro, steps, trainer.world_size)
    if strategy.lightning_module.automatic_optimization:  # otherwise the engine counts
        trainer.accumulate_grad_batches = count

    limit = zero_if_unlimited(trainer.gradient_clip_val)
    chosen = precedence.choose(
        precedence.stated(config, CLIPPING), Statement("Trainer's gradient_clip_val", limit)
    )
    config[CLIPPING] = 0.0 if chosen.is_silent else chosen.value


def _settle_optimizer(original: Any, strategy: Any, model: Any) -> None:
    with warnings.catch_warnings():
        if "optimizer" in strategy.config:
            warnings.filterwarnings("ignore", ".*configure_optimizers` returned `None`")
        optimizer, schedule = strategy._init_optimizers()
    config = read_config(strategy.config)  # a later `fit` starts from the same blocks
    if type(optimizer).__name__ != "_MockOptimizer":  # which stands for none
        if "optimizer" in config:  # offload would have taken that one, and the script's is like it
            config.setdefault("zero_force_ds_cpu_optimizer", False)
        if schedule is not None:
            source = "the scheduler of configure_optimizers"
            own_objects.prefer_scheduler(config, schedule.scheduler, source)
        own_objects.prefer_optimizer(config, optimizer, "the optimizer of configure_optimizers")
    with mock.patch.multiple(
        strategy, config=config, _init_optimizers=lambda: (optimizer, schedule)
    ):
        original(strategy, model)
    if model.trainer.gradient_clip_val:  # Trainer applies it, and the script may change it there
        clipping.leave_to_script(strategy.model)
    _known_steps[strategy.model] = strategy.model.gradient_accumulation_steps()


def _follow_engine(original: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
    engine, module = strategy.model, strategy.lightning_module
    steps = engine.gradient_accumulation_steps()
    if module.automatic_optimization and _known_steps.get(engine, steps) != steps:
        module.trainer.accumulate_grad_batches = _known_steps[engine] = steps
    original(strategy, *args, **kwargs)
