"""accelerate's arguments and the config, made to say the same. See Note [Who decides].

accelerate fills in a key that is "auto". Any other value overrides the script's without a word.
"""

import contextlib
import copy
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from accelerate.utils.deepspeed import DummyOptim, DummyScheduler, HfDeepSpeedConfig
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from zeropp.config import precedence
from zeropp.config.keys import ZERO
from zeropp.config.precedence import (
    ACCUMULATION,
    CLIPPING,
    MICRO_BATCH,
    Statement,
    same,
    settle,
    stated,
    takes,
)
from zeropp.config.values import is_off, number_if_written_as_one, zero_if_unlimited
from zeropp.integrations import own_objects, sequence_parallel
from zeropp.optim.group_rates import unscheduled_rates
from zeropp.runtime.lr_schedules import VALID_LR_SCHEDULES

# A key of the config, and the field of `DeepSpeedPlugin` that says the same.
_PLUGIN_FIELDS = {
    ACCUMULATION: "gradient_accumulation_steps",
    CLIPPING: "gradient_clipping",
    ZERO + "stage": "zero_stage",
    ZERO + "offload_optimizer.device": "offload_optimizer_device",
    ZERO + "offload_optimizer.nvme_path": "offload_optimizer_nvme_path",
    ZERO + "offload_param.device": "offload_param_device",
    ZERO + "offload_param.nvme_path": "offload_param_nvme_path",
}
_PERIOD = "steps_per_print"
_BLOCKS = ("optimizer", "scheduler")
# The Accelerator's accumulation and the config's when it was made, until its first `prepare`.
_accumulation_at_set_up = weakref.WeakKeyDictionary[Any, tuple[int, Any]]()
# A config's two blocks as they were written, and as the last `prepare` left them.
_blocks = weakref.WeakKeyDictionary[Any, tuple[dict[str, Any], dict[str, Any]]]()


def is_trainers(accelerator: Any) -> bool:
    """Whether it belongs to a Trainer, which counts micro-batches and divides the loss itself."""
    return hasattr(accelerator.state.deepspeed_plugin.hf_ds_config, "trainer_config_process")


def is_scheduler(given: Any) -> bool:
    named = type(given).__name__ in VALID_LR_SCHEDULES
    return named or isinstance(given, LRScheduler | DummyScheduler)


def follow_plugin(original: Any, self: Any) -> None:
    """Around `DeepSpeedPlugin.__post_init__`."""
    given = self.hf_ds_config or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE")
    if isinstance(given, dict | str) and given != "none":
        self.hf_ds_config = HfDeepSpeedConfig(given)
    kept = {}
    if isinstance(self.hf_ds_config, HfDeepSpeedConfig):
        config = self.hf_ds_config.config
        # accelerate removes the period to silence the log, but without one every step is reported.
        if _PERIOD in config and not is_off(config.get("wall_clock_breakdown")):
            kept[_PERIOD] = config[_PERIOD]
        config.setdefault(ACCUMULATION, "auto")  # which accelerate would take for 1
        for key, field in _PLUGIN_FIELDS.items():
            value = getattr(self, field)
            if value is None and key == CLIPPING:  # from `accelerate launch --gradient_clipping`
                value = number_if_written_as_one(os.environ.get("ACCELERATE_GRADIENT_CLIPPING"))
            value = zero_if_unlimited(value) if key == CLIPPING else value
            ours = stated(config, key)
            theirs = Statement(f"the plugin's {field}", value, ours.default or "none")
            if not theirs.is_silent:
                precedence.put(config, key, precedence.choose(ours, theirs).value)
    original(self)
    self.deepspeed_config.update(kept)


def note_set_up(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    """Around `Accelerator.__init__`."""
    original(accelerator, *args, **kwargs)
    if plugin := getattr(accelerator.state, "deepspeed_plugin", None):
        configured = plugin.deepspeed_config.get(ACCUMULATION)
        _accumulation_at_set_up[accelerator] = accelerator.gradient_accumulation_steps, configured


@contextlib.contextmanager
def settling_batch(accelerator: Any, objects: Sequence[Any]) -> Iterator[None]:
    """At every `prepare`, accelerate sets the Accelerator's accumulation to the config's.

    Here the two are settled at the first, and from then on the Accelerator's counts.
    """
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    own = accelerator.gradient_accumulation_steps
    before = _accumulation_at_set_up.pop(accelerator, None)
    batches = sequence_parallel.count_batches(config, accelerator, accelerator.num_processes)
    if before and not is_trainers(accelerator):
        steps = Statement("the Accelerator's gradient_accumulation_steps", own, 1, own != before[0])
        if not steps.later and not same(config.get(ACCUMULATION), before[1]):
            steps = steps._replace(value=stated(config, ACCUMULATION).value, default=None)
        micro = _loaders_batch(accelerator, config, objects)
        _, own = precedence.settle_batch(config, micro, steps, batches)
    if isinstance(config.get(ACCUMULATION), int):  # or it would warn of the difference
        accelerator.gradient_accumulation_steps = config[ACCUMULATION]
    try:
        yield
    finally:
        accelerator.gradient_accumulation_steps = own


def _loaders_batch(accelerator: Any, config: dict[str, Any], objects: Sequence[Any]) -> Statement:
    """A loader may be for evaluation or for prompts, so its size only fills a gap in the config."""
    name = "the data loader's batch_size"
    sizes: list[Any] = [each.batch_size for each in objects if isinstance(each, DataLoader)]
    if not sizes or None in sizes or not stated(config, MICRO_BATCH).is_silent:
        return Statement(name, None)
    size = (min if accelerator.state.deepspeed_plugin.is_train_batch_min else max)(sizes)
    return Statement(name, size // (accelerator.num_processes if accelerator.split_batches else 1))


def settle_blocks(accelerator: Any, objects: Sequence[Any]) -> None:
    """Before one model is prepared, with the optimizer and the scheduler among `objects`."""
    optimizer = next((each for each in objects if isinstance(each, Optimizer | DummyOptim)), None)
    has_model = any(isinstance(each, nn.Module) for each in objects)
    if optimizer is None or not has_model or is_trainers(accelerator):
        return
    holder = accelerator.state.deepspeed_plugin.hf_ds_config
    config, scheduler = holder.config, next(filter(is_scheduler, objects), None)
    written = _restore_blocks(holder)

    if isinstance(scheduler, DummyScheduler):
        _follow_dummy_scheduler(accelerator, config, scheduler)
    elif scheduler is not None:
        own_objects.prefer_scheduler(config, scheduler, "the scheduler given to prepare")
    if isinstance(optimizer, DummyOptim):
        rate = _follow_dummy_optimizer(config, optimizer)
    else:
        own_objects.prefer_optimizer(config, optimizer, "the optimizer given to prepare")
        rate = min(unscheduled_rates(optimizer))
    precedence.drop_autos(config, rate)
    _blocks[holder] = written, _blocks_of(config)


def _blocks_of(config: dict[str, Any]) -> dict[str, Any]:
    return {name: copy.deepcopy(config[name]) for name in _BLOCKS if name in config}


def _restore_blocks(holder: Any) -> dict[str, Any]:
    """One config serves all models, and what the last one filled in is not this one's setting."""
    written, left = _blocks.get(holder, ({}, None))
    if _blocks_of(holder.config) == left:
        holder.config.update(copy.deepcopy(written))
    return _blocks_of(holder.config)


def _follow_dummy_optimizer(config: dict[str, Any], dummy: Any) -> Any:
    """Returns the rate."""
    for name, value in ({"weight_decay": dummy.weight_decay} | dummy.kwargs).items():
        if takes(config, key := f"optimizer.params.{name}"):
            default = stated(config, key).default
            settle(config, key, Statement(f"DummyOptim's {name}", value, default))
    return precedence.settle_rate(config, Statement("DummyOptim's lr", dummy.lr, 0.001))


def _follow_dummy_scheduler(accelerator: Any, config: dict[str, Any], dummy: Any) -> None:
    if dummy.lr_scheduler_callable is not None:
        theirs = Statement("DummyScheduler's lr_scheduler_callable", dummy.lr_scheduler_callable)
        fix = 'Remove the config\'s "scheduler" block, or the callable'
        precedence.choose(stated(config, "scheduler.type"), theirs, fix)
        return
    total = dummy.total_num_steps
    # accelerate takes this for the steps of all ranks, but some scripts repeat the config's number.
    if total and not same(total, stated(config, "scheduler.params.total_num_steps").value):
        total = math.ceil(total / (1 if accelerator.split_batches else accelerator.num_processes))
    given = {"warmup_num_steps": dummy.warmup_num_steps, "total_num_steps": total} | dummy.kwargs
    for name, value in given.items():
        theirs = Statement(f"DummyScheduler's {name}", value, {"warmup_num_steps": 0}.get(name))
        if takes(config, key := f"scheduler.params.{name}"):
            settle(config, key, theirs)
        elif name == "warmup_num_steps":
            fix = "That has no warm-up: leave warmup_num_steps out, or name another schedule"
            precedence.choose(stated(config, "scheduler.type"), theirs, fix)
