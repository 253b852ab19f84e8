"""Trainer's arguments and the config, made to say the same. See Note [Who decides].

transformers fills in a key that is "auto", refuses a value that differs even from a default, and
does not look at a key that is left out, or at which optimizer and schedule the config names.
"""

import copy
import dataclasses
from typing import Any
from unittest import mock

import transformers
from accelerate.optimizer import AcceleratedOptimizer

from zeropp.config import precedence
from zeropp.config.precedence import (
    ACCUMULATION,
    CLIPPING,
    MICRO_BATCH,
    TOTAL_BATCH,
    Statement,
    choose,
    same,
    stated,
    takes,
)
from zeropp.config.values import is_off, zero_if_unlimited
from zeropp.integrations import own_objects, sequence_parallel

_RATE, _BETAS = "optimizer.params.lr", "optimizer.params.betas"
_WARMUP, _LENGTH = "scheduler.params.warmup_num_steps", "scheduler.params.total_num_steps"
_PRECISIONS = ("bf16", "fp16")
# A key of the config, and the fields of `TrainingArguments` that say the same.
_FIELDS = {
    MICRO_BATCH: ("per_device_train_batch_size",),
    ACCUMULATION: ("gradient_accumulation_steps",),
    CLIPPING: ("max_grad_norm",),
    _RATE: ("learning_rate",),
    _BETAS: ("adam_beta1", "adam_beta2"),
    "optimizer.params.eps": ("adam_epsilon",),
    "optimizer.params.weight_decay": ("weight_decay",),
}
# For each block: the field that names its type, and the one with further arguments.
_TYPE_FIELDS = {
    "optimizer": ("optim", "optim_args"),
    "scheduler": ("lr_scheduler_type", "lr_scheduler_kwargs"),
}
# Trainer's names for the config's types.
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "adamw_hf")
_SAME_TYPES = {
    "Adam": _ADAMW,
    "AdamW": _ADAMW,
    "Lion": ("lion_32bit",),
    "WarmupLR": ("constant", "constant_with_warmup"),
    "WarmupDecayLR": ("linear",),
    "WarmupCosineLR": ("cosine",),
}


def at_set_up(original: Any, self: Any, args: Any, auto_find_batch_size: bool = False) -> None:
    """Around `HfTrainerDeepSpeedConfig.trainer_config_process`, as `TrainingArguments` is made."""
    if auto_find_batch_size:  # Trainer has made the batch smaller
        self.config |= {MICRO_BATCH: "auto", TOTAL_BATCH: "auto"}
    self.as_written = copy.deepcopy(self.config)
    _settle(self, args, {key: _statement(args, *names) for key, names in _FIELDS.items()})
    precedence.drop_autos(self.config, args.learning_rate, but=(_WARMUP, _LENGTH))
    _settle_precision(self.config, args)
    original(self, args, auto_find_batch_size)


def before_training(
    original: Any, self: Any, args: Any, model: Any, num_training_steps: int
) -> None:
    """Around `trainer_config_finalize`. The script may have changed either side since set-up."""
    statements = {}
    for key, names in _FIELDS.items():
        ours, theirs = stated(self.config, key), _statement(args, *names)
        ours_before, theirs_before = getattr(self, "as_settled", {}).get(key, (None, None))
        if not same(theirs.value, theirs_before):
            theirs = theirs._replace(later=True)
        elif not ours.is_silent and not same(ours.value, ours_before):
            theirs = theirs._replace(value=ours.value, later=True)
        statements[key] = theirs
    _settle(self, args, statements)
    if num_training_steps:  # it is 0 for an evaluation
        _check_types(self.config, args)
        _settle_lengths(self.config, args, num_training_steps)
    self.mismatches.clear()  # all that transformers has noted are settled
    # What is left for transformers is to fill in sizes. It would compare the schedule's again.
    with mock.patch.object(self, "fill_match", self.fill_only):
        original(self, args, model, num_training_steps)


def _statement(args: Any, *names: str) -> Statement:
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    values, usual = (
        [getattr(each[name], "value", each[name]) for name in names]  # some are enums
        for each in ({name: getattr(args, name) for name in names}, defaults)
    )
    if names == _FIELDS[CLIPPING]:
        values = [zero_if_unlimited(values[0] or 0)]
    label = f"Trainer's {' and '.join(names)}"
    return Statement(label, values, usual) if names[1:] else Statement(label, values[0], usual[0])


def _settle(self: Any, args: Any, theirs: dict[str, Statement]) -> None:
    config = self.config
    config.setdefault(CLIPPING, "auto")  # or the config's own default would apply on top
    sequence_parallel.follow_config(config, args)
    batches = sequence_parallel.count_batches(config, args, args.world_size)
    batch = precedence.settle_batch(config, theirs[MICRO_BATCH], theirs[ACCUMULATION], batches)
    values: dict[str, Any] = dict(zip((MICRO_BATCH, ACCUMULATION), batch, strict=True))
    values[_RATE] = precedence.settle_rate(config, theirs[_RATE])
    for key in [key for key in _FIELDS if key not in values]:
        is_adams = "adam" in _FIELDS[key][0]
        if key == CLIPPING or takes(config, _BETAS if is_adams else key):
            values[key] = precedence.settle(config, key, theirs[key])
    for key, value in values.items():
        names = _FIELDS[key]
        if not same(value, _statement(args, *names).value):
            for name, each in zip(names, value if names[1:] else [value], strict=False):
                setattr(args, name, each)
    self.as_settled = {
        key: (stated(config, key).value, _statement(args, *names).value)
        for key, names in _FIELDS.items()
    }


def _settle_precision(config: dict[str, Any], args: Any) -> None:
    """The config's `false` does not yield as other defaults do, since TRL turns bf16 on unasked."""
    fields = (field for name in _PRECISIONS for field in (name, f"{name}_full_eval"))
    asked = next((field for field in fields if getattr(args, field)), None)
    for name in _PRECISIONS:
        if (ours := stated(config, f"{name}.enabled")).is_silent:
            continue
        is_on = not is_off(ours.value)
        if asked is None:
            setattr(args, name, is_on)
        elif is_on != asked.startswith(name):
            fix = 'Make them agree, or set the config\'s to "auto"'
            raise precedence.disagreement(ours, _statement(args, asked), fix)


def _check_types(config: dict[str, Any], args: Any) -> None:
    for block, (field, more) in _TYPE_FIELDS.items():
        if (kind := precedence.type_of(config, block)) is None:
            continue
        ours, theirs = stated(config, f"{block}.type"), _statement(args, field)
        fix = f"Remove the config's \"{block}\" block to use Trainer's, or leave that argument out"
        if theirs.value not in _SAME_TYPES.get(kind, ()):
            choose(ours, theirs, fix)
        if getattr(args, more, None):
            raise precedence.disagreement(ours, _statement(args, more), fix)


def _settle_lengths(config: dict[str, Any], args: Any, steps: int) -> None:
    warmup = Statement("Trainer's warmup_steps", args.get_warmup_steps(steps), 0)
    if takes(config, _WARMUP):
        precedence.settle(config, _WARMUP, warmup)
    elif "scheduler" in config:
        fix = 'That has no warm-up: remove the "scheduler" block, or leave warmup_steps out'
        choose(stated(config, "scheduler.type"), warmup, fix)
    if takes(config, _LENGTH):
        given = any(_statement(args, name).is_given for name in ("max_steps", "num_train_epochs"))
        name = "the number of steps, by Trainer's max_steps or num_train_epochs,"
        length = Statement(name, steps, None if given else steps)
        precedence.put(config, _LENGTH, choose(stated(config, _LENGTH), length).value)


def keep_optimizers(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `deepspeed_init`, which drops both of `Trainer(optimizers=...)`."""
    given, given_scheduler = trainer.optimizer, trainer.lr_scheduler
    if isinstance(given, AcceleratedOptimizer) or kwargs.get("inference"):
        return original(trainer, *args, **kwargs)
    holder = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
    source = "the optimizer given to Trainer"
    if given is None and "optimizer" in holder.config:
        given, source = _made_by_script(trainer), "the optimizer of Trainer's create_optimizer"
    if given is None:
        return original(trainer, *args, **kwargs)

    # What Trainer's arguments have filled in is for an optimizer that Trainer builds.
    written = copy.deepcopy(holder.as_written)
    if given_scheduler is not None:
        own_objects.prefer_scheduler(written, given_scheduler, "the scheduler given to Trainer")
        holder.config.pop("scheduler", None)
    own_objects.prefer_optimizer(written, given, source)
    holder.config.pop("optimizer", None)

    def create_optimizer() -> Any:
        trainer.optimizer = given
        return given

    with mock.patch.object(trainer, "create_optimizer", create_optimizer):
        optimizer, scheduler = original(trainer, *args, **kwargs)
    return optimizer, scheduler or given_scheduler


def _made_by_script(trainer: Any) -> Any:
    """The optimizer of a subclass or of `optimizer_cls_and_kwargs`. None if it is Trainer's own."""
    stock = transformers.Trainer.create_optimizer
    if getattr(trainer, "optimizer_cls_and_kwargs", None):
        return trainer.create_optimizer()
    if type(trainer).create_optimizer is stock:
        return None
    left_to_trainer = []

    def watch(self: Any, *args: Any, **kwargs: Any) -> Any:
        left_to_trainer.append(self.optimizer is None)  # many subclasses mostly call `super()`
        return stock(self, *args, **kwargs)

    with mock.patch.object(transformers.Trainer, "create_optimizer", watch):
        trainer.create_optimizer()
    return None if any(left_to_trainer) else trainer.optimizer
