"""`initialize(mpu=...)`: a model that the script has split, as Megatron does, and a whole one."""

import contextlib
import math
import re
from pathlib import Path
from typing import NamedTuple

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import LOCO, config
from ranks import Log
from staging import CPU, separate_host_memory
from torch import nn

import zeropp
from zeropp.cli.main import main
from zeropp.errors import CheckpointError, ConfigError, RankError, UsageError
from zeropp.integrations import names
from zeropp.plan.grid import Grid, as_ranks

HIDDEN, BATCHES = 42, 6  # of the whole model, and in a step; each divides by 2 and 3


class Mpu:
    def __init__(self, rows, columns=None):
        columns = columns or [sorted(column) for column in zip(*rows)]
        self.data = dist.new_subgroups_by_enumeration(rows)[0]
        self.model = dist.new_subgroups_by_enumeration(columns)[0]

    def get_data_parallel_group(self):
        return self.data

    def get_model_parallel_group(self):
        return self.model


_mpus = {}


def mpu_of(rows):
    key = dist.group.WORLD, repr(rows)
    return _mpus.get(key) or _mpus.setdefault(key, Mpu(rows))


def strided(data, model):
    """Megatron's layout: neighbours split the model."""
    return [list(range(first, data * model, model)) for first in range(model)]


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone(), group=ctx.group)
        return grad, None


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        dist.all_reduce(x := x.clone(), group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def part_of(name, whole, group):
    if group is None or not name.endswith(("up", "down")):
        return whole
    return whole.chunk(group.size(), int(name.endswith("down")))[group.rank()]


class Block(nn.Module):
    def __init__(self, mpu):
        super().__init__()
        self.group = lambda: mpu and mpu.model
        self.norm = nn.LayerNorm(13)
        shapes = {"up": (HIDDEN, 13), "down": (13, HIDDEN)}
        for (name, shape), mark in zip(shapes.items(), ["model_parallel", "tensor_model_parallel"]):
            param = nn.Parameter(part_of(name, torch.randn(shape) / 4, self.group()).clone())
            setattr(param, mark, True)
            setattr(self, name, param)

    def forward(self, x):
        group, normed = self.group(), self.norm(x)
        normed = Enter.apply(normed, group) if group else normed
        out = (normed @ self.up.T).tanh() @ self.down.T
        return x + (Leave.apply(out, group) if group else out)


def build(mpu):
    return oracle.build(lambda: oracle.Stack(2, lambda: Block(mpu)), 0)


def train_whole(optimizer, steps):
    model, norms = build(None).to(oracle.device()), []
    stepper = optimizer(model)
    for step in range(steps):
        for index in range(BATCHES):
            (model(oracle.draw(model, step, index)) / BATCHES).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        stepper.step()
        stepper.zero_grad()
    return norms, {name: param.detach().cpu() for name, param in model.named_parameters()}


class Job(NamedTuple):
    rows: list
    stage: int
    optimizer: object = oracle.sgd
    zero: dict = {}
    top: dict = {}
    init: bool = False

    def start(self):
        mpu = mpu_of(self.rows)
        settings = config(self.stage, clip=0.5, zero=self.zero, **self.top)
        del settings["gradient_accumulation_steps"]
        settings["train_batch_size"] = 4 * BATCHES
        with zeropp.zero.Init(mpu=mpu, enabled=self.init):
            model = build(mpu)
        with separate_host_memory():
            return zeropp.initialize(None, model, self.optimizer(model), mpu=mpu, config=settings)[
                0
            ]


def advance(engine, steps):
    norms, count = [], engine.gradient_accumulation_steps()
    for step in steps:
        for index in range(count):
            batch = oracle.draw(engine.module, step, engine.mpu.data.rank() * count + index)
            engine.backward(engine(batch))
            engine.step()
        norms.append(engine.get_global_grad_norm())
    return norms


def check(engine, norms, expected):
    own = {name: part_of(name, whole, engine.mpu.model) for name, whole in expected[1].items()}
    oracle.assert_same([(norms, oracle.weights(engine))], (expected[0][-len(norms) :], own))


def train_and_check(job, folder=None):
    engine = job.start()
    check(engine, advance(engine, range(2)), train_whole(job.optimizer, 2))
    assert engine.global_samples == 2 * engine.train_batch_size() == 8 * BATCHES
    if folder:
        engine.save_checkpoint(folder, client_state={"row": engine.mpu.model.rank()})


@pytest.mark.parametrize("optimizer", [oracle.sgd, oracle.adamw])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize(("data", "model"), [(2, 2), (2, 3), (3, 2)])
@pytest.mark.sample
@pytest.mark.slow
def test_a_split_model_matches_one_process(ranks, data, model, stage, optimizer):
    ranks.run(data * model, train_and_check, Job(strided(data, model), stage, optimizer))


IN_PAIRS = {"zeropp": {"ranks_per_node": 2, "flat_collectives": True}}


@pytest.mark.parametrize(
    "job",
    [
        Job([[0, 1], [2, 3]], 3, oracle.adamw, {"offload_optimizer": CPU, "offload_param": CPU}),
        Job(strided(2, 2), 2, top={"zeropp": {"ranks_per_node": 1}}),
        Job(strided(2, 2), 3, init=True),
        Job([[0, 1, 4], [2, 3, 5]], 3, top=IN_PAIRS),
        Job(strided(2, 2), 1, top={"zeropp": {"shard_size": 1}}),
        Job([[0], [1]], 3),
    ],
    ids=["offload", "four nodes", "zero.Init", "uneven", "hybrid", "one rank a row"],
)
@pytest.mark.slow
def test_other_layouts_and_settings(ranks, job):
    ranks.run(sum(map(len, job.rows)), train_and_check, job)


def resume_and_check(job, folder):
    engine = job.start()
    assert engine.load_checkpoint(folder)[1] == {"row": engine.mpu.model.rank()}
    check(engine, advance(engine, range(2, 4)), train_whole(job.optimizer, 4))
    engine.save_16bit_model(folder)


@pytest.mark.parametrize(("stage", "before", "after"), [(1, 2, 3), (2, 2, 1), (3, 3, 2)])
@pytest.mark.slow
def test_it_resumes_on_another_number_of_data_parallel_ranks(
    ranks, tmp_path, capsys, stage, before, after
):
    ranks.run(2 * before, train_and_check, Job(strided(before, 2), stage, oracle.adamw), tmp_path)
    ranks.run(2 * after, resume_and_check, Job(strided(after, 2), 3, oracle.adamw), tmp_path)
    parts = [torch.load(tmp_path / f"mp_rank_0{row}_pytorch_model.bin") for row in range(2)]
    joined = torch.cat([part["blocks.0.up"] for part in parts])
    torch.testing.assert_close(joined, train_whole(oracle.adamw, 4)[1]["blocks.0.up"])

    assert main(["inspect", str(tmp_path)]) == 0 and "rank 1 of 2" in capsys.readouterr().out
    command = ["consolidate", str(tmp_path), str(tmp_path / "out"), "--format=bin"]
    assert main(command) != 0 and "--model-rank" in capsys.readouterr().err
    assert main([*command, "--model-rank=1"]) == 0
    second = torch.load(tmp_path / "out/pytorch_model.bin")["blocks.0.up"]
    torch.testing.assert_close(second, train_whole(oracle.adamw, 2)[1]["blocks.0.up"][21:])


def train_in_few_bits(job, folder):
    engine = job.start()
    advance(engine, range(3))
    engine.save_checkpoint(folder)
    norms, weights = advance(engine, range(3, 5)), oracle.weights(engine)
    engine = job.start()
    engine.load_checkpoint(folder)
    oracle.assert_same(
        [(advance(engine, range(3, 5)), oracle.weights(engine))], (norms, weights), 0
    )
    whole = train_whole(job.optimizer, 5)[1]
    for name, own in weights.items():
        torch.testing.assert_close(
            own, part_of(name, whole[name], engine.mpu.model), rtol=0, atol=0.02
        )
    return engine.mpu.data.rank(), oracle.digest(weights[n] for n in weights if "norm" in n)


@pytest.mark.parametrize(
    ("stage", "ours"),
    [(2, {"weight_delta_bits": 4}), (3, {"weight_delta_bits": 4}), (2, {"local_steps": {}})],
    ids=["stage 2", "stage 3", "local steps"],
)
@pytest.mark.slow
def test_codes_keep_the_rows_copies_equal_and_resume_exactly(ranks, tmp_path, stage, ours):
    top = {"zeropp": ours | {"ranks_per_node": 2}}
    found = ranks.run(4, train_in_few_bits, Job(strided(2, 2), stage, zero=LOCO, top=top), tmp_path)
    assert len(set(found)) == 2


def ask_for_the_groups():
    mpu = mpu_of(strided(2, 2))
    engine = names.engines.initialize(model=build(mpu), mpu=mpu, config=config(0))[0]
    asked = "data_parallel_rank", "data_parallel_world_size", "model_parallel_world_size"
    found = [getattr(zeropp.utils.groups, f"get_{name}")() for name in asked]
    return [*found, engine.dp_world_size, engine.mp_world_size, engine.world_size]


@pytest.mark.slow
def test_deepspeeds_getters_follow_the_mpu(ranks):
    assert ranks.run(4, ask_for_the_groups)[3] == [1, 2, 2, 2, 2, 4]
    ranks.stop()  # the facade has patched their libraries


def leave_a_bucket_idle_in_one_row(folder):
    """On NCCL that row learns its routine afresh, and the other must not be expected to."""
    mpu, model = mpu_of(strided(2, 2)), oracle.build(oracle.Stack, 0)
    for param in model.blocks[1].parameters():
        param.model_parallel = True
    settings = config(2, zeropp={"timeout_seconds": 20})
    engine, blocks = (
        zeropp.initialize(None, model, oracle.sgd(model), mpu=mpu, config=settings)[0],
        model.blocks,
    )
    for step in range(9):
        used = blocks[::2] if step == 5 and mpu.model.rank() == 0 else blocks
        model.run = nn.Sequential(*used).forward
        advance(engine, [step])
        if step in (1, 8):
            engine.save_checkpoint(folder)
    return engine.global_steps


@pytest.mark.slow
def test_rows_may_use_different_parameters(ranks, tmp_path):
    assert ranks.run(4, leave_a_bucket_idle_in_one_row, tmp_path) == [9] * 4


def overflow_in_one_row():
    engine = Job(strided(2, 2), 2).start()
    if dist.get_rank() == 1:
        engine.module.blocks[0].up.register_hook(lambda grad: grad * math.inf)
    advance(engine, range(1))
    return engine.skipped_steps


def test_an_overflow_in_one_row_skips_the_step_in_all(ranks):
    assert ranks.run(4, overflow_in_one_row) == [1] * 4


def make_mistakes(folder):
    def refused(kind, words):
        return pytest.raises(kind, match=re.escape(words))

    mpu = Mpu([[0, 1], [2, 3]], columns=[[0, 1], [2, 3]])
    with refused(UsageError, "data parallel: [0, 1] [2, 3]\n  model parallel: [0, 1] [2, 3]"):
        zeropp.initialize(model=build(None), mpu=mpu, config=config(2))
    with refused(UsageError, "must have get_data_parallel_group"):
        zeropp.initialize(model=build(None), mpu=object(), config=config(2))
    mpu = mpu_of(strided(2, 2))
    with zeropp.zero.Init():
        model = build(mpu)
    with refused(UsageError, "same mpu to zero.Init"):
        zeropp.initialize(model=model, mpu=mpu, config=config(3))
    with refused(RankError, "rank 3: nothing more"):
        model = build(mpu)
        model.extra = None if dist.get_rank() == 3 else nn.Linear(2, 2)
        zeropp.initialize(model=model, mpu=mpu, config=config(2))
    with refused(ConfigError, "would drift apart"):
        model = build(mpu)
        model.blocks[0].more = nn.Parameter(torch.ones(1 + 5000 * mpu.model.rank()))
        model.blocks[0].more.model_parallel = True
        merging = config(2, zero=LOCO | {"stage3_param_persistence_threshold": 4000})
        zeropp.initialize(None, model, oracle.sgd(model), mpu=mpu, config=merging)
    for differs in (False, True):
        model = build(mpu)
        model.head.bias.data[-1] += differs * mpu.model.rank()
        with Log() as log:
            zeropp.initialize(None, model, oracle.sgd(model), mpu=mpu, config=config(2))
        assert ("one seed" in log.text) == (differs and dist.get_rank() == 0)
    Job(strided(2, 2), 2).start().save_checkpoint(folder)
    with refused(CheckpointError, "saved with 2 model-parallel ranks, and this job has 1"):
        zeropp.initialize(model=build(mpu), config=config(2))[0].load_checkpoint(folder)


def test_mistakes_are_named(ranks, tmp_path):
    ranks.run(4, make_mistakes, tmp_path)


@pytest.mark.parametrize(
    ("data", "model", "tiles"),
    [
        ("02 13 02 13", "01 01 23 23", True),
        ("03 12 12 03", "01 01 23 23", False),
        ("01 01 23 23", "03 12 12 03", False),  # ranks 0 and 3 would load different batches
        ("012 012 012 3", "03 1 2 03", False),
        ("01 12 23 03", "02 13 02 13", False),
        ("02 13 02 13", "0 1 2 3", False),
    ],
)
def test_groups_must_tile_the_ranks(data, model, tiles):
    groups = ([as_ranks(map(int, group)) for group in kind.split()] for kind in (data, model))
    with contextlib.nullcontext() if tiles else pytest.raises(UsageError, match="do not tile"):
        assert Grid.of_groups(3, *groups).column == range(2, 4)


def test_only_comm_and_the_launcher_ask_for_the_worlds_rank_or_size():
    asks = re.compile(r"world\.(rank|size)\b|dist\.get_(rank|world_size)\(")
    root = Path(zeropp.__file__).parent
    asking = {str(f.relative_to(root)) for f in root.rglob("*.py") if asks.search(f.read_text())}
    # The first two lie below comm/. The others have DeepSpeed's `log_dist` and an `mpu`'s getters,
    # which speak of such ranks.
    expected = {"log.py", "torch_private.py"}
    expected |= {"integrations/names/__init__.py", "sequence/ulysses.py"}
    assert {name for name in asking if not name.startswith(("comm/", "cli/launch"))} == expected
