"""Random scripts with local steps, against a plain PyTorch model of each group.

Every rank keeps the plain model of its own group, and checks after each action that the engine
shows the same. An exchange moves weights between groups in a few bits but keeps their mean. So
after one the means are compared, and the plain model carries on from the engine's weights.

    ZEROPP_CASES=500 pytest tests/engine/test_drawn_groups.py
"""

import copy
import gc
import math
import os
import random

import oracle
import pytest
import torch
import torch.distributed as dist
from staging import CPU, separate_host_memory
from torch import nn
from torchscript import needs_torchscript

import zeropp
from zeropp.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from zeropp.zero import GatheredParameters

CASES = int(os.environ.get("ZEROPP_CASES", "24"))
NEVER = 1000  # a period longer than any script


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(5, 40), nn.Tanh(), nn.Linear(40, 5))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def batch(self, generator):
        return torch.randn(4, 5, generator=generator)

    def forward(self, x):
        return (self.student(x) - self.teacher(x) - x).square().mean()


def values(named):
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in named}


def mean_of(weights):
    dist.all_gather_object(every := [None] * dist.get_world_size(), weights)
    return {name: torch.stack([each[name] for each in every]).mean(0) for name in weights}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-6)


class Script:
    def __init__(self, seed, folder):
        self.draw, self.folder, self.rank = random.Random(seed), folder, dist.get_rank()
        self.per_group = dist.get_world_size() // self.draw.choice([2, dist.get_world_size()])
        self.make_optimizer = self.draw.choice(
            [oracle.adamw, oracle.adamw, oracle.sgd, oracle.normed]
        )
        self.plain = oracle.build(Distilled, 0).to(oracle.device())
        self.plain_optimizer, self.steps = self.make_optimizer(self.plain.student), 0
        self.draw_settings()
        self.start_anew(self.rank)

    def draw_settings(self):
        stage, self.every = self.draw.choice([0, 1, 2, 3, 3]), self.draw.choice([1, 2, NEVER])
        local_steps = {"every": self.every, "bits": self.draw.choice([1, 8])}
        ours, zero = {"ranks_per_node": self.per_group, "local_steps": local_steps}, {}
        if self.make_optimizer is oracle.adamw and self.draw.random() < 0.4:
            zero["offload_optimizer"], ours["overlap_step"] = CPU, True
        self.settings = oracle.config(stage, zero=zero, zeropp=ours)

    def start_anew(self, seed):
        self.model = oracle.build(Distilled, seed)
        self.optimizer = self.make_optimizer(self.model.student)
        self.start()

    def start(self):
        with separate_host_memory():
            self.engine = zeropp.initialize(None, self.model, self.optimizer, config=self.settings)[
                0
            ]

    def seen(self):
        with GatheredParameters(self.model.parameters()):
            return values(self.model.named_parameters())

    def check(self):
        expected = values(self.plain.named_parameters())
        assert_same(self.seen(), expected)
        assert_same(values(self.model.named_parameters()), expected)
        if self.engine is not None:
            assert_same(oracle.weights(self.engine), expected)

    def average(self):
        self.plain.load_state_dict(mean := mean_of(values(self.plain.named_parameters())))
        return mean

    def in_both(self):
        name = self.draw.choice([name for name, _ in self.plain.named_parameters()])
        return self.model.get_parameter(name), self.plain.get_parameter(name)

    # The actions

    def train(self, overflowing=None):
        group, self.steps = self.rank // self.per_group, self.steps + 1
        loss = self.engine(oracle.draw(self.plain, self.steps, self.rank))
        self.engine.backward(loss * (math.inf if self.rank == overflowing else 1))
        self.engine.step()
        if overflowing is None or overflowing // self.per_group != group:
            for rank in range(group * self.per_group, (group + 1) * self.per_group):
                (self.plain(oracle.draw(self.plain, self.steps, rank)) / self.per_group).backward()
            self.plain_optimizer.step()
            self.plain_optimizer.zero_grad()
        if self.every != NEVER:
            assert_same(mean_of(seen := self.seen()), self.average())
            self.plain.load_state_dict(seen)

    def overflow(self):
        self.train(self.draw.randrange(dist.get_world_size()))

    def move_the_teacher(self):
        with GatheredParameters(self.model.parameters(), enabled=self.draw.random() < 0.5):
            for model in (self.model, self.plain):
                for ours, theirs in zip(model.teacher.parameters(), model.student.parameters()):
                    ours.data.lerp_(theirs.data, 0.5)

    def edit_a_row_on_one_rank(self):
        (param, plain), editor = self.in_both(), self.draw.randrange(dist.get_world_size())
        gathered = self.draw.choice([param, list(self.model.parameters())])
        named = self.draw.random() < 0.7 or self.engine.zero_optimization_stage() < 3
        plain.data[1] = value = self.draw.random()
        with GatheredParameters(gathered, modifier_rank=editor if named else None):
            if self.rank == editor:
                param.data[1] = value

    def set_safely(self):
        param, plain = self.in_both()
        zeropp.utils.safe_set_full_fp32_param(param, plain.data.mul_(0.5))

    def read_the_optimizer(self):
        param, plain = self.in_both()
        for key, value in self.plain_optimizer.state.get(plain, {}).items():
            if value.dim():
                assert_same(zeropp.utils.safe_get_full_optimizer_state(param, key), value)

    def export(self):
        how = self.draw.choice(
            ["state_dict", "copy", "iterator", "file", "evaluator", "in a block"]
        )
        mean, engine = self.average(), self.engine
        if how == "state_dict":
            assert_same(values(self.model.state_dict().items()), mean)
        elif how == "copy":
            assert_same(values(copy.deepcopy(self.model).named_parameters()), mean)
        elif how == "iterator":
            assert_same(values(engine.named_weights()), mean)
        elif how == "in a block":
            with GatheredParameters(self.model.parameters(), self.draw.choice([0, None])):
                if self.rank == 0:
                    assert_same(values(self.model.state_dict().items()), mean)
        else:
            if how == "evaluator":
                engine = zeropp.initialize(model=self.model, config=self.settings)[0]
            engine.save_16bit_model(self.folder)
            assert_same(values(torch.load(self.folder / "pytorch_model.bin").items()), mean)

    def resume(self):
        self.engine.save_checkpoint(self.folder)
        self.check()
        saved = values(get_fp32_state_dict_from_zero_checkpoint(self.folder).items())
        assert_same(saved, mean_of(values(self.plain.named_parameters())))
        self.start_anew(99)
        self.engine.load_checkpoint(self.folder)

    def end_and_start_again(self):
        how = self.draw.choice(["destroy", "drop", "replace"])
        self.average()
        if how == "destroy":
            self.engine.destroy()
        if how != "replace":
            self.engine = None
            gc.collect() if self.draw.random() < 0.2 else None
            if self.draw.random() < 0.5:
                with torch.no_grad():
                    batch = oracle.draw(self.plain, 0, 0)
                    assert_same(self.model(batch), self.plain(batch))
            self.check()
        if self.draw.random() < 0.4:  # other groups all start from the first one's state
            self.per_group = 1 if self.per_group > 1 else dist.get_world_size() // 2
            if dist.get_world_size() > 2:
                dist.broadcast_object_list(first := [self.plain_optimizer.state_dict()])
                self.plain_optimizer.load_state_dict(first[0])
        self.draw_settings()
        self.start()

    ACTIONS = [train, train, overflow, move_the_teacher, edit_a_row_on_one_rank, set_safely]
    ACTIONS += [move_the_teacher, read_the_optimizer, export, resume, end_and_start_again]


def play(seeds, folder):
    for seed in seeds:
        script, done = Script(seed, folder / str(seed)), []
        for action in [Script.train, *script.draw.choices(Script.ACTIONS, k=6), Script.train]:
            done.append(action.__name__)
            try:
                action(script)
                script.check()
            except Exception as error:
                raise AssertionError(f"seed {seed}: {done} with {script.settings}") from error


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.slow
def test_drawn_scripts_match_a_plain_model_of_each_group(ranks, tmp_path, size):
    ranks.run(size, play, range(size // 4, CASES, 2), tmp_path)


def apart(stage):
    return oracle.config(stage, zeropp={"ranks_per_node": 1, "local_steps": {"every": NEVER}})


def edit_frozen_weights_apart(stage, trains, end, folder):
    def start():
        model = oracle.build(Distilled, 0)
        optimizer = oracle.sgd(model.student) if trains else None
        return model, zeropp.initialize(None, model, optimizer, config=apart(stage))[0]

    def seen():
        with GatheredParameters(model.parameters()):
            return values(model.named_parameters())

    model, engine = start()
    with GatheredParameters(model.teacher[0].bias):
        model.teacher[0].bias.data.add_(1 + dist.get_rank())
    own = seen()
    engine.save_checkpoint(folder)
    model, engine = start()
    engine.load_checkpoint(folder)
    assert_same(seen(), own)
    if end == "iterator":
        assert_same(values(engine.named_weights()), mean_of(own))
    elif end == "destroy":
        engine.destroy()
    else:
        zeropp.initialize(model=model, optimizer=oracle.sgd(model.student), config=oracle.config(3))
    assert_same(seen(), mean_of(own))


@pytest.mark.parametrize("end", ["iterator", "destroy", "replace"])
@pytest.mark.parametrize(("stage", "trains"), [(0, False), (3, False), (2, True)])
def test_edits_part_the_groups_of_an_engine_that_has_not_stepped(
    ranks, tmp_path, stage, trains, end
):
    ranks.run(2, edit_frozen_weights_apart, stage, trains, end, tmp_path)


def export_a_script_module():
    model = oracle.build(Distilled, 0)
    model.student = torch.jit.script(model.student)
    engine = zeropp.initialize(None, model, oracle.sgd(model.student), config=apart(2))[0]
    engine.backward(engine(oracle.draw(model, 0, dist.get_rank())))
    engine.step()
    mean = mean_of(values(model.student.named_parameters()))
    assert_same(values(model.student.state_dict().items()), mean)


@needs_torchscript
def test_the_state_dict_of_a_script_module_is_the_mean(ranks):
    ranks.run(2, export_a_script_module)
