"""Buffers keep their values in a 16-bit model, whose code runs although it mixes dtypes.

Each block has the code that a user would write. `by_hand` adds the casts that PyTorch needs.
"""

import copy
import dataclasses
import inspect
import pickle
from functools import partial

import oracle
import pytest
import torch
from oracle import Stack, config, sgd
from ranks import Log
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torchscript import HAS_TORCHSCRIPT

import zeropp

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
WIDTH, LENGTH = 13, 6


def settings_for(stage, block="bf16", **more):
    enabled = {"enabled": True} | ({"loss_scale": 1} if block == "fp16" else {})
    return config(stage, communication_data_type="fp32", **{block: enabled}, **more)


class Table(nn.Module):
    """An fp32 activation reaches a Linear, a LayerNorm, a convolution and a bare weight."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(LENGTH, WIDTH))
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.conv, self.bare = nn.Conv1d(LENGTH, LENGTH, 1), nn.Parameter(torch.eye(WIDTH))

    def forward(self, x):
        x = self.conv(self.norm(self.linear(x + self.table) + self.table))
        return (x + self.table) @ self.bare.T

    def by_hand(self, x, dtype):
        x = self.linear((x + self.table).to(dtype)) + self.table
        x = functional.layer_norm(x, [WIDTH], self.norm.weight.float(), self.norm.bias.float())
        return (self.conv(x.to(dtype)) + self.table).to(dtype) @ self.bare.T


class Running(nn.Module):
    """Buffers that start out exact in 16 bits, and do not stay so."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(LENGTH)
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("square", torch.ones(WIDTH))

    def forward(self, x):
        self.mean.lerp_(x.detach()[0, 0], 1e-3)
        self.square = 0.999 * self.square + 0.001 * x.detach()[0, 0] ** 2
        return self.norm(x)

    def by_hand(self, x, dtype):
        self.mean.lerp_(x.detach()[0, 0].float(), 1e-3)
        self.square = 0.999 * self.square + 0.001 * x.detach()[0, 0] ** 2
        norm = self.norm
        norm.num_batches_tracked += 1
        statistics = norm.running_mean, norm.running_var
        return functional.batch_norm(x, *statistics, norm.weight.float(), norm.bias.float(), True)


class Attention(nn.Module):
    """Rotary angles at positions that 16 bits cannot hold, a mask, and buffers as weights."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 1e4 ** -torch.linspace(0, 1, WIDTH))
        self.register_buffer("mask", torch.randn(LENGTH, LENGTH), persistent=False)
        self.register_buffer("basis", torch.randn(WIDTH, WIDTH) / 4)
        self.query = nn.Linear(WIDTH, WIDTH)

    def rotated(self, x):
        positions = torch.arange(LENGTH, device=x.device).type_as(self.frequencies) + 4001
        return self.query(x) * torch.einsum("i,j->ij", positions, self.frequencies).cos()

    def forward(self, x):
        x = functional.scaled_dot_product_attention(self.rotated(x), x, x, attn_mask=self.mask)
        return functional.linear(x @ self.basis, self.basis)

    def by_hand(self, x, dtype):
        query, mask, basis = (t.to(dtype) for t in (self.rotated(x), self.mask, self.basis))
        x = functional.scaled_dot_product_attention(query, x, x, attn_mask=mask)
        return functional.linear(x @ basis, basis)


@dataclasses.dataclass
class Output:
    loss: torch.Tensor


class Mixed(Stack):
    """What it recomputes is a closure, which uses a buffer outside the call of any module."""

    def __init__(self, recompute=None):
        super().__init__(depth=0, recompute=recompute)
        self.blocks.extend([Table(), Attention()])
        self.running = Running()
        self.register_buffer("mix", torch.eye(WIDTH) + torch.randn(WIDTH, WIDTH) / 100)

    def run(self, x):
        def recomputed(function, x):
            if self.recompute is None:
                return function(x)
            return checkpoint(function, x, use_reentrant=self.recompute == "reentrant")

        for block in self.blocks:
            x = recomputed(lambda x, block=block: recomputed(lambda y: block(y @ self.mix), x), x)
        return self.running(x)

    def forward(self, tokens):
        return Output(super().forward(tokens))

    def by_hand(self, tokens, dtype):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block.by_hand(x @ self.mix.to(dtype), dtype)
        return self.loss(self.head(self.running.by_hand(x, dtype)), tokens)


def with_cast_weights(model, dtype):
    for param in model.parameters():
        param.data = param.data.to(dtype)
    return model


def buffers_of(model):
    return {name: buffer.cpu() for name, buffer in model.named_buffers()}


def step_by_hand(dtype):
    """The weights after one step on two batches, and the buffers that each batch leaves."""
    master, buffers = oracle.build(Mixed, 0).to(oracle.device()), []
    for rank in range(2):
        model = with_cast_weights(copy.deepcopy(master), dtype)
        model.by_hand(oracle.draw(model, 0, rank), dtype).backward()
        for ours, theirs in zip(master.parameters(), model.parameters()):
            ours.grad = theirs.grad.float() / 2 + (0 if ours.grad is None else ours.grad)
        buffers.append(buffers_of(model))
    sgd(master).step()
    return {name: param.detach().cpu() for name, param in master.named_parameters()}, buffers


def step_sharded(settings, recompute, way):
    with zeropp.zero.Init(config_dict_or_path=settings, enabled=way == "Init"):
        model = oracle.build(partial(Mixed, recompute), 0)
    # Init rounds the masters too, which the oracle's first step would show.
    exact = dict(oracle.build(Mixed, 0).named_parameters())
    engine = zeropp.initialize(model=model, optimizer=sgd(model), config=settings)[0]
    for name, param in model.named_parameters() if way == "Init" else ():
        zeropp.utils.safe_set_full_fp32_param(param, exact[name].detach().to(engine.device))
    tokens = oracle.draw(model, 0, engine.global_rank)
    if way == "compile":
        torch.compiler.reset()
        engine.compile("aot_eager")
    with Log() as log:
        if way == "module":
            model.forward(tokens).loss.backward()
        else:
            engine.backward(engine(tokens).loss)
    assert log.text == "" and not torch.overrides.has_torch_function([tokens])
    engine.step()
    return oracle.weights(engine), buffers_of(model)


@pytest.mark.parametrize(
    ("stage", "block", "recompute", "way"),
    [
        (0, "bf16", None, "engine"),
        (1, "fp16", "reentrant", "engine"),
        (2, "bf16", "non-reentrant", "module"),
        (3, "bf16", "reentrant", "module"),
        pytest.param(3, "bf16", "non-reentrant", "compile", marks=pytest.mark.slow),
        (3, "fp16", "non-reentrant", "Init"),
    ],
)
def test_buffers_keep_their_values_and_the_model_trains(ranks, stage, block, recompute, way):
    weights, buffers = step_by_hand(DTYPES[block])
    results = ranks.run(2, step_sharded, settings_for(stage, block), recompute, way)
    for result, own_buffers in zip(results, buffers, strict=True):
        torch.testing.assert_close(result[0], weights, rtol=0, atol=1e-5)
        torch.testing.assert_close(result[1], own_buffers, rtol=0, atol=0)


class Using(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.register_buffer("wide", torch.rand(4, 4, dtype=dtype))
        self.weight = nn.Parameter(torch.rand(4, 4))
        self.rnn, self.attention = nn.RNN(4, 4), nn.MultiheadAttention(4, 2)
        self.spectral = nn.utils.spectral_norm(nn.Linear(4, 4))
        self.instance = nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
        self.batch = nn.BatchNorm1d(4, track_running_stats=False)
        self.group, self.encoder = nn.GroupNorm(2, 4), nn.TransformerEncoderLayer(4, 2, 4, 0.0)

    def use(self, name):
        return USES[name](self, self.weight * 1, self.wide * 1, self.wide.argmax(0).sort().indices)


def assigned(target, index, values):
    target[index] = values
    return target


# Each takes the model, a 16-bit tensor, a wider one, and indices.
USES = {
    "RNN": lambda m, narrow, wide, index: m.rnn(wide)[0],
    "attention": lambda m, narrow, wide, index: m.attention(wide, narrow, narrow, attn_mask=wide)[
        0
    ],
    "encoder": lambda m, narrow, wide, index: m.encoder(wide, src_mask=wide),
    "spectral norm": lambda m, narrow, wide, index: m.spectral(narrow),
    "InstanceNorm": lambda m, narrow, wide, index: m.instance(narrow) + m.instance(wide),
    "BatchNorm": lambda m, narrow, wide, index: m.batch(wide),
    "GroupNorm": lambda m, narrow, wide, index: m.group(wide),
    "einsum": lambda m, narrow, wide, index: torch.einsum("ij,jk->ik", [narrow, wide]),
    "assignment": lambda m, narrow, wide, index: assigned(narrow, index, wide),
    "index_add_": lambda m, narrow, wide, index: wide.index_add_(0, index, narrow),
    "class weights": lambda m, narrow, wide, index: functional.cross_entropy(
        narrow, index, wide[0]
    ),
}


def use_everything(dtype):
    plain = oracle.build(partial(Using, dtype), 0).to(oracle.device())
    model = copy.deepcopy(plain)
    zeropp.initialize(model=model, config=settings_for(0))
    assert torch.equal(model.wide, plain.wide)
    plain.float()
    return [{name: each.use(name).detach().float() for name in USES} for each in (model, plain)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_what_runs_in_16_bits_runs_with_wider_buffers(ranks, dtype):
    found, expected = ranks.run(2, use_everything, dtype)[0]
    for name in USES:  # within ten roundings of bf16
        assert (found[name] - expected[name]).norm() < 10 * 2**-8 * expected[name].norm(), name


def outputs_of_copies(stage):
    model = oracle.build(Table, 0)
    model.linear.forward = partial(nn.Linear.forward, model.linear)  # as libraries patch it
    zeropp.initialize(model=model, config=settings_for(stage))
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    assert type(model.state_dict()["table"]) is torch.Tensor
    x = torch.randn(LENGTH, WIDTH, device=oracle.device()).bfloat16()
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    expected = with_cast_weights(oracle.build(Table, 0).to(x.device), x.dtype).by_hand(x, x.dtype)
    model.table.zero_()  # a copy that called the original would show this
    if HAS_TORCHSCRIPT:
        with pytest.raises(zeropp.ZeroppError, match="torch.jit.script would"):
            torch.jit.script(model)
    assert all(each.linear(x.float()).dtype == x.dtype for each in copies)
    return [torch.equal(each(x), expected) for each in copies]


@pytest.mark.parametrize("stage", [2, 3])
def test_copies_and_pickles_run(ranks, stage):
    assert ranks.run(2, outputs_of_copies, stage)[0] == [True, True]


class Recomputing(Table):
    def forward(self, x):
        return checkpoint(partial(Table.forward, self), x, use_reentrant=False)


def compile_like_blocks():
    torch.compiler.reset()
    engine = oracle.start(partial(Stack, depth=2, block=Recomputing), settings_for(2), sgd)
    model, graphs = engine.module, []
    tokens = oracle.draw(model, 0, 0)
    x = model.embed(tokens)
    for block in model.blocks:
        x = block.by_hand(x, torch.bfloat16)
    expected = model.loss(model.head(x), tokens)

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    engine.compile(counting, {"fullgraph": True})
    return torch.equal(engine(tokens), expected), len(graphs)


@pytest.mark.slow
def test_like_blocks_share_a_graph_with_their_recompute_inside(ranks):
    assert ranks.run(2, compile_like_blocks)[0] == (True, 3)  # with the embedding and the head


class Watching(nn.Linear):
    def forward(self, x):
        return torch.overrides.has_torch_function([x])


def table_and_whether_operations_are_watched(model_dtype, table, data_types):
    model = Watching(2, 2, dtype=model_dtype)
    model.register_buffer("table", table)
    engine = zeropp.initialize(model=model, config=settings_for(2, data_types=data_types))[0]
    return model.table.dtype, engine(torch.ones(2))


@pytest.mark.parametrize(
    ("model_dtype", "table", "data_types", "expected"),
    [
        (torch.float32, torch.float32, {}, (torch.float32, True)),
        (torch.float16, torch.float16, {}, (torch.float32, True)),
        (torch.bfloat16, torch.bfloat16, {"buffer_dtype": "fp32"}, (torch.float32, True)),
        (torch.float32, torch.int64, {}, (torch.int64, False)),
        (torch.bfloat16, torch.float32, {}, (torch.float32, False)),
        (torch.float32, torch.float32, {"buffer_dtype": "bf16"}, (torch.bfloat16, False)),
        (torch.float32, torch.float32, {"keep_in_fp32_modules": ["table"]}, (torch.float32, False)),
    ],
    ids=str,
)
def test_only_a_model_that_expects_cast_buffers_pays(
    ranks, model_dtype, table, data_types, expected
):
    case = model_dtype, torch.ones(2, dtype=table), data_types
    assert ranks.run(2, table_and_whether_operations_are_watched, *case)[0] == expected
