"""Traced and scripted modules train as in plain PyTorch, wherever they are in a model."""

import copy
import io
from functools import partial

import oracle
import pytest
import torch
from oracle import Block, Stack, config, sgd
from torch import nn
from torch.utils.checkpoint import set_checkpoint_early_stop
from torchscript import needs_torchscript

import zeropp

pytestmark = [needs_torchscript, pytest.mark.filterwarnings("ignore:.*torch.jit")]


def traced(module):
    return torch.jit.trace(module, torch.ones(4, 6, 13))


def loaded(module):
    with zeropp.zero.GatheredParameters(module.parameters()):  # under `Init`
        return torch.jit.load(io.BytesIO(torch.jit.script(module).save_to_buffer()))


class Exporting(Block):
    @torch.jit.export
    def twice(self, x):
        return self.forward(self.forward(x))


class Everywhere(Stack):
    """As blocks, inside a block and in the root; frozen, tied, and called in other ways."""

    def __init__(self, recompute=None):
        super().__init__(depth=2, recompute=recompute)
        self.blocks[0].up = traced(self.blocks[0].up)
        self.blocks[1].down = loaded(self.blocks[1].down)
        sharing = Block()
        sharing.norm.bias = self.blocks[0].norm.bias
        frozen = torch.jit.script(Block().requires_grad_(False))
        self.blocks.extend([traced(Block()), frozen, loaded(Block()), torch.jit.script(sharing)])
        self.others = nn.ModuleList([torch.jit.script(Exporting()), torch.jit.script(Block())])
        self.head.weight = self.embed.weight
        self.head = torch.jit.script(self.head)

    def run(self, x):
        x = self.others[0].twice(super().run(x))
        return self.others[1].norm(self.others[1].forward(x))


def recomputable(forward, backward, batch):
    """In plain PyTorch too, TorchScript can neither stop early nor re-optimize in a recompute."""
    with set_checkpoint_early_stop(False), torch.jit.optimized_execution(False):
        backward(forward(batch))


OVERLAP = {"zero": {"offload_optimizer": {"device": "cpu"}}, "zeropp": {"overlap_step": True}}


@pytest.mark.parametrize(
    ("stage", "recompute", "more"),
    [
        *((stage, None, {}) for stage in range(4)),
        (3, "plain", {}),
        (3, "reentrant", {}),
        (3, None, {"zero": {"stage3_max_live_parameters": 500}}),
        (2, None, OVERLAP),
    ],
)
@pytest.mark.slow
def test_script_modules_train_as_in_pytorch(ranks, stage, recompute, more):
    optimizer = oracle.adamw if more is OVERLAP else sgd
    make = partial(Everywhere, recompute)
    loop = recomputable if recompute == "plain" else oracle.one_backward
    oracle.check(ranks, 2, make, config(stage, **more), optimizer=optimizer, loop=loop)


class Indexing(nn.Module):
    def __init__(self):
        super().__init__()
        self.order = nn.Parameter(torch.randperm(13), requires_grad=False)
        self.linear = nn.Linear(13, 13)

    def forward(self, x):
        return self.linear(x.index_select(2, self.order))


def with_integer_weights():
    return Stack(2, lambda: torch.jit.script(Indexing()))


def test_a_script_module_may_have_packed_weights(ranks):
    oracle.check(ranks, 2, with_integer_weights, config(3), optimizer=sgd)


def whole_model():
    model = torch.jit.trace(Stack(), torch.zeros(4, 6, dtype=torch.long))
    vars(model)["batch"] = partial(Stack.batch, None)
    return model


@pytest.mark.parametrize(("stage", "more"), [(2, OVERLAP), (3, {})])
def test_a_whole_model_may_be_traced(ranks, stage, more):
    oracle.check(ranks, 2, whole_model, config(stage, **more))


def built_under_init():
    with zeropp.zero.Init():
        return Everywhere()


def test_script_modules_may_be_built_under_init(ranks):
    results = ranks.run(2, oracle.train_sharded, built_under_init, config(3), sgd)
    oracle.assert_same(results, oracle.train_plain(Everywhere, 2, config(3), sgd))


def copy_save_and_resume(folder):
    engine = oracle.start(Everywhere, config(3))
    oracle.advance(engine, range(1))
    model, x = engine.module, torch.ones(4, 6, 13, device=engine.device)
    for module in (*model.blocks[2:], model.blocks[0].up, model.head):
        torch.jit.save(module, file := io.BytesIO())
        copies = torch.jit.load(io.BytesIO(file.getvalue())), copy.deepcopy(module)
        with torch.no_grad():
            assert all(torch.equal(each(x), module(x)) for each in copies)
        assert "def forward" in module.code
        assert all(param.ds_status.name == "NOT_AVAILABLE" for param in model.parameters())
    engine.save_checkpoint(folder)
    expected = oracle.advance(engine, [1]), oracle.weights(engine)
    for stage in (2, 3):  # each new engine takes the model over
        settings = config(stage)
        engine = zeropp.initialize(model=model, optimizer=oracle.adamw(model), config=settings)[0]
        engine.load_checkpoint(folder)
        oracle.assert_same([(oracle.advance(engine, [1]), oracle.weights(engine))], expected)


def test_sharded_script_modules_are_copied_saved_and_resumed_whole(ranks, tmp_path):
    ranks.run(2, copy_save_and_resume, tmp_path)


def save_before_initialize():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(torch.jit.script(nn.Linear(4, 4)), nn.Linear(4, 4))

    with zeropp.zero.Init():
        model = build()
    torch.jit.save(model[0], file := io.BytesIO())
    with torch.no_grad():
        models = build()[0], model[0], torch.jit.load(io.BytesIO(file.getvalue()))
        expected, *found = (each(torch.ones(4)) for each in models)
    torch.testing.assert_close(found, [expected] * 2)


def test_a_script_module_is_whole_between_init_and_initialize(ranks):
    ranks.run(2, save_before_initialize)
