"""Where the config and a framework both state a setting. See Note [Who decides].

Each row has the config's keys, the script's arguments, and either what training then uses or the
words that the error must have.
"""

import copy
import functools
import re
import tempfile
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from hf_runs import start_afresh
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import ExponentialLR
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from zeropp import CombinedOptimizer
from zeropp.errors import ConfigError
from zeropp.integrations import TrainingArguments, ZeroppPlugin, enable

pytestmark = pytest.mark.slow

ROWS = [{"x": torch.ones(4)}] * 64
MICRO, STEPS, CLIP = (
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
)


class Net(nn.Module):
    """Its gradient's norm is far above any limit."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))

    def forward(self, x):
        return {"loss": 1000 * self.layers(x).mean()}


class Watch:
    """What the first update was made of, and the highest rates of all updates."""

    def __init__(self, model):
        self.sizes, self.seen, self._model = [], {}, model
        model.register_forward_hook(
            lambda _, __, kwargs, ___: self.sizes.append(len(kwargs["x"])), with_kwargs=True
        )
        self._hook = register_optimizer_step_post_hook(self._after_update)

    def _after_update(self, optimizer, *_):
        groups = optimizer.param_groups
        rates = [float(group["lr"]) for group in groups]
        self.seen["lr"] = list(map(max, rates, self.seen.get("lr", rates)))
        self.seen["curve"] = [*self.seen.get("curve", []), rates[0]]
        if "batch" not in self.seen:
            self.seen["batch"] = [self.sizes[0], len(self.sizes)]
            self.seen["bytes"] = self._model.layers[0].weight.itemsize
            self.seen |= {key: groups[0].get(key) for key in ("betas", "eps", "weight_decay")}
            state = optimizer.state[groups[0]["params"][0]]
            if "exp_avg" in state:  # Adam's first moment shows the gradient after clipping
                moments = [optimizer.state[p]["exp_avg"] for p in self._model.parameters()]
                norm = sum(float(each.square().sum()) for each in moments) ** 0.5
                self.seen["clip"] = min(norm / (1 - groups[0]["betas"][0]), 99)


def adamw(**params):
    return {"optimizer": {"type": "AdamW", "params": params}}


def warmup(kind="WarmupLR", **params):
    return {"scheduler": {"type": kind, "params": {"warmup_type": "linear"} | params}}


def two_rates(model):
    first, *others = model.parameters()
    return AdamW([{"params": [first], "lr": 0.02}, {"params": others}], 0.003)


def two_optimizers(model):
    first, *others = model.parameters()
    return CombinedOptimizer([torch.optim.Muon([first], 0.02), AdamW(others, 0.003)])


def own(kind, **options):
    return functools.partial(_build, kind, options)


def _build(kind, options, model):
    return kind(model.parameters(), **options)


def with_trainer(
    config, model, optimizer=None, halving=False, later=(), later_config=(), subclass=None, **given
):
    start_afresh()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        on_cpu = not torch.cuda.is_available()
        args = TrainingArguments(
            folder, deepspeed=config, use_cpu=on_cpu, max_steps=5, **quiet, **given
        )
        vars(args).update(later)
        args.hf_deepspeed_config.config.update(later_config)
        built = optimizer and optimizer(model)
        optimizers = built, ExponentialLR(built, 0.5) if halving else None
        trainer = (subclass or transformers.Trainer)(
            model, args, train_dataset=ROWS, optimizers=optimizers
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


class WithOwnOptimizer(transformers.Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = self.optimizer or two_rates(self.model)
        return self.optimizer


class CallingSuper(transformers.Trainer):
    def create_optimizer(self, model=None):
        return super().create_optimizer()


def with_accelerate(
    config,
    model,
    optimizer=AdamW,
    plugin=(),
    dummy=None,
    schedule=None,
    later=None,
    after=None,
    total=None,
    **given,
):
    start_afresh()
    accelerator = Accelerator(
        deepspeed_plugin=ZeroppPlugin(hf_ds_config=config, **dict(plugin)), **given
    )
    if later:
        accelerator.gradient_accumulation_steps = later
    loader = DataLoader(ROWS, 2)
    if after is not None:
        other = Net()
        accelerator.prepare(other, DummyOptim(other.parameters(), **after), DataLoader(ROWS, 2))
    optimizer = own(AdamW) if optimizer is AdamW else optimizer
    optimizer = optimizer(model) if dummy is None else DummyOptim(model.parameters(), **dummy)
    scheduler = None if schedule is None else DummyScheduler(optimizer, **schedule)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if total:
        model.set_train_batch_size(total)
    for _, batch in zip(range(5 * accelerator.gradient_accumulation_steps), loader):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            for stepped in filter(None, (optimizer, scheduler)):
                stepped.step()
            optimizer.zero_grad()


def with_lightning(
    config, model, optimizer=two_rates, halving=False, later=(), total=None, **given
):
    import lightning
    from lightning.pytorch.strategies import deepspeed as strategies

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return self.net(**batch)

        def configure_optimizers(self):
            built = optimizer and optimizer(model)
            return ([built], [ExponentialLR(built, 0.5)]) if halving else built

        def on_train_start(self):
            vars(self.trainer).update(later)
            if total:
                self.trainer.strategy.model.set_train_batch_size(total)

    enable()
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    lifted = {"CUDAAccelerator": lightning.fabric.accelerators.Accelerator}
    with mock.patch.multiple(strategies, **lifted, _validate_device_index_selection=len):
        strategy = strategies.DeepSpeedStrategy(config=config)
        trainer = lightning.Trainer(devices=1, strategy=strategy, max_steps=5, **quiet, **given)
        trainer.fit(Module(), DataLoader(ROWS, 2))


AUTOS = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
AUTO_WARMUP = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
AUTO_DECAY = warmup("WarmupDecayLR", **AUTO_WARMUP, total_num_steps="auto")
MUON = {"optimizer": {"type": "Muon", "params": {"muon_lr": 0.02, "adam_lr": 0.003}}}
ON, OFF = {"enabled": True}, {"enabled": False}
SIZE = "per_device_train_batch_size"
TRAINER = [
    ({}, {SIZE: 2, STEPS: 3, "max_grad_norm": 0.5}, {"batch": [2, 3], "clip": 0.5}),
    ({MICRO: 2, STEPS: 3, CLIP: 0.5}, {}, {"batch": [2, 3], "clip": 0.5}),
    ({STEPS: 1, CLIP: 1.0}, {STEPS: 2, "max_grad_norm": 3}, {"batch": [8, 2], "clip": 3}),
    ({CLIP: -1}, {}, {"clip": 99}),
    ({"train_batch_size": 6}, {SIZE: 2}, {"batch": [2, 3]}),
    ({"train_batch_size": 6}, {STEPS: 2}, {"batch": [3, 2]}),
    ({"train_batch_size": 6}, {SIZE: 2, STEPS: 2}, f"train_batch_size is 6.*{SIZE}.*is 4"),
    ({STEPS: 2}, {STEPS: 3}, f"config's {STEPS} is 2.*Trainer's {STEPS} is 3"),
    ({CLIP: 0}, {"max_grad_norm": 2}, f"{CLIP} is 0.*max_grad_norm is 2"),
    (
        {STEPS: 2, CLIP: 0.5},
        {"later": {STEPS: 3, "max_grad_norm": 2}},
        {"batch": [8, 3], "clip": 2},
    ),
    ({"bf16": ON}, {}, {"bytes": 2}),
    ({"bf16": OFF, "fp16": OFF}, {}, {"bytes": 4}),
    ({"bf16": OFF}, {"bf16": True}, "bf16.enabled is [Ff]alse.*Trainer's bf16 is [Tt]rue"),
    ({"fp16": ON}, {"bf16": True}, "fp16.enabled is [Tt]rue.*Trainer's bf16 is [Tt]rue"),
    ({}, {STEPS: 3, "later_config": {STEPS: 2}}, {"batch": [8, 2]}),
    (
        adamw(betas=[0.9, 0.999]),
        {"learning_rate": 0.1, "weight_decay": 0.2, "adam_beta2": 0.5, "adam_epsilon": 0.01},
        {"lr": [0.1], "weight_decay": 0.2, "betas": (0.9, 0.5), "eps": 0.01},
    ),
    (adamw(), {"learning_rate": 5e-5}, {"lr": [5e-5]}),
    (adamw(lr="1e-1", weight_decay=0.2), {}, {"lr": [0.1], "weight_decay": 0.2}),
    (adamw(lr=0.001), {"learning_rate": 0.1}, "lr is 0.001.*learning_rate is 0.1"),
    (adamw(**AUTOS), {"later": {"learning_rate": 0.3}}, {"lr": [0.3]}),
    (adamw(**AUTOS), {"optim": "adamw_torch"}, {"lr": [5e-5]}),
    (adamw(**AUTOS), {"optim": "adafactor"}, "optimizer.type is 'AdamW'.*optim is 'adafactor'"),
    (adamw(**AUTOS), {"optimizer": two_rates}, {"lr": [0.02, 0.003]}),
    (adamw(**AUTOS), {"subclass": WithOwnOptimizer}, {"lr": [0.02, 0.003]}),
    (MUON, {"subclass": CallingSuper}, {"lr": [0.02, 0.003]}),
    (adamw(lr=0.1), {"optimizer": own(AdamW, lr=0.2)}, "lr is 0.1.*given to Trainer is 0.2"),
    (adamw(**AUTOS), {"optimizer": own(SGD)}, "type is 'AdamW'.*given to Trainer is 'SGD'"),
    (warmup(), {"learning_rate": 0.4, "warmup_steps": 2}, {"curve": [0, 0, 0.2, 0.4, 0.4]}),
    (warmup(warmup_max_lr=0.4, warmup_num_steps=2), {}, {"curve": [0, 0, 0.2, 0.4, 0.4]}),
    (
        warmup("WarmupDecayLR"),
        {"learning_rate": 0.3, "warmup_steps": 2},
        {"curve": [0, 0, 0.15, 0.3, 0.2]},
    ),
    (warmup(warmup_num_steps=3), {"warmup_steps": 2}, "warmup_num_steps is 3.*warmup_steps is 2"),
    (warmup(warmup_max_lr=0.4), {"learning_rate": 0.1}, "max_lr is 0.4.*learning_rate is 0.1"),
    (warmup("WarmupDecayLR", total_num_steps=9), {}, "total_num_steps is 9.*max_steps.* is 5"),
    (
        warmup(**AUTO_WARMUP),
        {"lr_scheduler_type": "cosine"},
        "WarmupLR.*lr_scheduler_type is 'cosine'",
    ),
    (warmup(**AUTO_WARMUP), {"lr_scheduler_type": "constant_with_warmup"}, {"lr": [5e-5] * 2}),
    (warmup(), {"lr_scheduler_kwargs": {"min_lr": 0}}, "WarmupLR.*lr_scheduler_kwargs"),
    ({"scheduler": {"type": "ConstantLR"}}, {"warmup_steps": 2}, "ConstantLR.*warmup_steps is 2"),
    (warmup(), {"optimizer": two_rates, "halving": True}, "WarmupLR.*is 'ExponentialLR'"),
    (AUTO_DECAY, {"optimizer": two_optimizers}, {"lr": [0.02, 0.003]}),
    (AUTO_DECAY, {"optimizer": own(AdamW, lr=0.2)}, {"lr": [0.2]}),
    (AUTO_DECAY | MUON, {"learning_rate": 0.1}, {"lr": [0.02, 0.003]}),
]
ACCELERATE = [
    ({STEPS: 3}, {}, {"batch": [2, 3]}),
    ({STEPS: 1}, {STEPS: 3}, {"batch": [2, 3]}),
    ({"train_batch_size": 6}, {}, {"batch": [2, 3]}),
    ({STEPS: 2}, {STEPS: 3}, f"config's {STEPS} is 2.*Accelerator's {STEPS} is 3"),
    ({STEPS: 2}, {"later": 3}, {"batch": [2, 3]}),
    ({STEPS: 2}, {"total": 8}, {"batch": [2, 4]}),
    ({STEPS: 1, CLIP: 1.0}, {"plugin": {STEPS: 3, CLIP: 2}}, {"batch": [2, 3], "clip": 2}),
    ({CLIP: 0.5}, {"plugin": {CLIP: 2}}, f"config's {CLIP} is 0.5.*plugin's {CLIP} is 2"),
    ({}, {"plugin": {"zero_stage": 3}}, "stage is 2.*plugin's zero_stage is 3"),
    (adamw(betas="auto"), {"dummy": {"lr": 0.1, "eps": 0.01}}, {"lr": [0.1], "eps": 0.01}),
    (adamw(lr=0.1), {"dummy": {}}, {"lr": [0.1]}),
    (adamw(lr=0.1), {"dummy": {"lr": 0.2}}, "lr is 0.1.*DummyOptim's lr is 0.2"),
    (adamw(**AUTOS), {"dummy": {"lr": 0.2}, "after": {"lr": 0.1}}, {"lr": [0.2]}),
    (adamw(**AUTOS), {"optimizer": two_rates}, {"lr": [0.02, 0.003]}),
    (adamw(lr=0.1, weight_decay=0.2), {}, {"lr": [0.1], "weight_decay": 0.2}),
    (adamw(eps=0.1), {"optimizer": own(AdamW, eps=0.2)}, "eps is 0.1.*given to prepare is 0.2"),
    (
        adamw(lr=0.3) | warmup("WarmupDecayLR", warmup_max_lr="auto"),
        {"dummy": {}, "schedule": {"warmup_num_steps": 2, "total_num_steps": 5}},
        {"curve": [0, 0, 0.15, 0.3, 0.2]},
    ),
    (
        AUTO_DECAY,
        {"optimizer": two_optimizers, "schedule": {"total_num_steps": 9}},
        {"lr": [0.02, 0.003]},
    ),
    (warmup(warmup_num_steps=3), {"schedule": {"warmup_num_steps": 2}}, "is 3.*DummyScheduler's"),
    (warmup(warmup_max_lr=0.4), {"optimizer": own(AdamW, lr=0.2)}, "max_lr is 0.4.*prepare is 0.2"),
    (warmup(), {"schedule": {"lr_scheduler_callable": ExponentialLR}}, "WarmupLR.*_callable"),
]
BATCHES, LIMIT = "accumulate_grad_batches", "gradient_clip_val"
LIGHTNING = [
    ({STEPS: 3, CLIP: 0.5}, {}, {"batch": [2, 3], "clip": 0.5}),
    ({STEPS: "auto", CLIP: "auto", MICRO: "auto"}, {BATCHES: 2}, {"batch": [2, 2], "clip": 99}),
    ({"train_batch_size": 6, CLIP: 1.0}, {LIMIT: 2}, {"batch": [2, 3], "clip": 2}),
    ({STEPS: 2}, {BATCHES: 3}, f"{STEPS} is 2.*{BATCHES} is 3"),
    ({CLIP: 0.5}, {LIMIT: 2}, f"{CLIP} is 0.5.*{LIMIT} is 2"),
    ({STEPS: 2}, {LIMIT: 0.5, "later": {BATCHES: 3, LIMIT: 2}}, {"batch": [2, 3], "clip": 2}),
    ({STEPS: 2}, {"total": 8}, {"batch": [2, 4]}),
    (adamw(**AUTOS), {}, {"lr": [0.02, 0.003]}),
    (adamw(lr=0.1), {"optimizer": None}, {"lr": [0.1]}),
    (adamw(lr=0.1), {}, "lr is 0.1.*configure_optimizers is 0.02"),
    (warmup(warmup_max_lr="auto", warmup_num_steps=2), {}, {"lr": [0.02, 0.003]}),
    (warmup(), {"halving": True}, "WarmupLR.*configure_optimizers is 'ExponentialLR'"),
]
CASES = [(with_trainer, *row) for row in TRAINER] + [(with_accelerate, *row) for row in ACCELERATE]
CASES += [(with_lightning, *row) for row in LIGHTNING if find_spec("lightning")]


def observe(train, keys, given):
    model = Net()
    watch = Watch(model)
    try:
        train(copy.deepcopy({"zero_optimization": {"stage": 2}} | keys), model, **given)
    except ConfigError as error:
        return str(error)
    finally:
        watch._hook.remove()
    return watch.seen


def config_under_accelerate(reports):
    start_afresh()
    config = {"zero_optimization": {"stage": 2}, "wall_clock_breakdown": reports}
    return ZeroppPlugin(hf_ds_config=config | {"steps_per_print": 7}).deepspeed_config


@pytest.mark.parametrize(("reports", "period"), [(True, 7), (False, float("inf"))])
def test_accelerate_silences_progress_lines_but_keeps_a_reports_period(alone, reports, period):
    assert alone.run(config_under_accelerate, reports)[0]["steps_per_print"] == period


@pytest.mark.parametrize(
    ("train", "keys", "given", "expected"),
    CASES,
    ids=[f"{case[0].__name__}-{n}" for n, case in enumerate(CASES)],
)
def test_a_setting_takes_effect_or_is_named_in_an_error(alone, train, keys, given, expected):
    (got,) = alone.run(observe, train, keys, given)
    if isinstance(expected, str):
        fix = "Make them agree" if "16.enabled" in expected else "(Remove|leave)"
        assert re.search(f"^Two settings disagree: .*{expected}.*{fix}", str(got)), got
    else:
        assert isinstance(got, dict), got
        for name, value in expected.items():
            assert got[name] == pytest.approx(value, rel=1e-4), name
