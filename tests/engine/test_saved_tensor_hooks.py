"""Stage 3 under hooks on saved tensors: a model's own, and those of recompute."""

import contextlib
from collections import Counter
from functools import partial
from unittest import mock

import oracle
import pytest
import torch
from oracle import Block, Stack, config, sgd
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from zeropp.comm.pool import Pool
from zeropp.training.unit import Unit, UnitState

HOW = {"optimizer": sgd, "steps": 2}


def in_a_table():
    table = []
    return saved_tensors_hooks(lambda t: table.append(t) or len(table) - 1, table.__getitem__)


def rounded(spares):
    def pack(tensor):
        return tensor if spares(tensor) or not tensor.is_floating_point() else tensor.bfloat16()

    return saved_tensors_hooks(lambda t: (t.dtype, pack(t)), lambda pair: pair[1].to(pair[0]))


@contextlib.contextmanager
def nested():
    with save_on_cpu(), in_a_table():
        yield


HOOKS = {
    "save_on_cpu": save_on_cpu,
    "keeps": partial(saved_tensors_hooks, lambda t: t, lambda t: t),
    "detaches": partial(saved_tensors_hooks, lambda t: {"t": t.detach()}, lambda kept: kept["t"]),
    "copies": partial(saved_tensors_hooks, torch.clone, lambda t: t),
    "in a table": in_a_table,
    "nested": nested,
    "rounds": partial(rounded, lambda tensor: False),
    "rounds all but parameters": partial(rounded, lambda t: isinstance(t, nn.Parameter)),
}


class Hooked(Block):
    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def forward(self, x):
        with HOOKS[self.hook]():
            return super().forward(x)


class HookedRoot(Stack):
    """Its hooks are around the blocks, and see a block's weight that it reads from outside."""

    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def forward(self, tokens):
        with HOOKS[self.hook]():
            x = self.run(self.embed(tokens)) * self.blocks[-1].norm.weight
            return self.loss(self.head(x * self.blocks[0].norm.weight), tokens)


@pytest.mark.parametrize("recompute", [None, "plain", "reentrant"])
@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_inside_a_block_give_pytorchs_gradients(ranks, hook, recompute):
    make = partial(Stack, block=partial(Hooked, hook), recompute=recompute)
    # After a step, rounding would amplify the last bits in which the weights may differ.
    oracle.check(ranks, 2, make, config(3), optimizer=sgd, steps=1 if "rounds" in hook else 2)


@pytest.mark.parametrize("hook", [name for name in HOOKS if "rounds" not in name])
def test_hooks_around_blocks_give_pytorchs_gradients(ranks, hook):
    oracle.check(ranks, 2, partial(HookedRoot, hook), config(3), **HOW)


def held_under_hooks(hook):
    """How many gathered buffers outlive the forward, and whole gradients pile up in backward."""
    engine = oracle.start(partial(Stack, 12, partial(Hooked, hook)), config(3))
    buffers, grads, piles = [], [], []

    def take(pool, numel, dtype):
        buffer = torch.empty(numel, dtype=dtype, device=pool.device)
        buffers.append(StorageWeakRef(buffer.untyped_storage()))
        return buffer

    def count(grad):
        engine._runtime.model.mesh.drain(host=True)
        piles.append(sum(not each.expired() for each in grads))
        grads.append(StorageWeakRef(grad.untyped_storage()))

    for block in engine.module.blocks:
        block.up.weight.register_hook(count)
    with mock.patch.object(Pool, "take", take):
        loss = engine(oracle.draw(engine.module, 0, 0))
    gathered = sum(not each.expired() for each in buffers)
    engine.backward(loss)
    return gathered, max(piles)


@pytest.mark.parametrize("hook", ["save_on_cpu", "keeps", "detaches"])
def test_hooks_that_keep_tensors_hold_no_blocks(ranks, hook):
    for gathered, gradients in ranks.run(2, held_under_hooks, hook):
        assert gathered <= 2 and gradients <= 4


class Large(nn.Module):
    """It is split twice. What it saves last depends on the batch, and so on the rank."""

    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()
        self.gain, self.last = nn.Parameter(torch.ones(13)), nn.Linear(13, 13)

    def forward(self, x):
        y = self.last(self.second(self.first(x * self.gain)))
        return y.tanh() if x[0, 0, 0] > 0 else y


class Segments(Stack):
    def run(self, x):
        for three in (self.blocks[:3], self.blocks[3:]):
            x = checkpoint(nn.Sequential(*three), x, use_reentrant=self.recompute == "reentrant")
        return x


def gathers_of_each_unit(make, settings):
    engine, fetch, most = oracle.start(make, settings, sgd), Unit.fetch, []
    counts = Counter()

    def counting(unit, occasion):
        counts[unit] += unit.state is UnitState.RELEASED and bool(unit.buckets)
        fetch(unit, occasion)

    def after_step(model, step):
        most.append(max(counts.values()))
        counts.clear()

    with mock.patch.object(Unit, "fetch", counting):
        norms = oracle.advance(engine, range(3), between=after_step)
    return most, (norms, oracle.weights(engine))


@pytest.mark.parametrize("prefetch", [0, 10**6])
@pytest.mark.parametrize("recompute", ["plain", "reentrant"])
@pytest.mark.parametrize("model", ["split blocks", "segments"])
def test_a_recompute_across_units_gathers_each_at_most_three_times(
    ranks, model, recompute, prefetch
):
    zero = {"stage3_prefetch_bucket_size": prefetch}
    make = partial(Segments, 6, recompute=recompute)
    if model == "split blocks":
        make = partial(Stack, 3, Large, recompute)
        zero["stage3_max_live_parameters"] = 500
    results = ranks.run(2, gathers_of_each_unit, make, config(3, zero=zero))
    assert all(2 <= count <= 3 for most, _ in results for count in most)
    expected = oracle.train_plain(make, 2, config(3), sgd)
    oracle.assert_same([trained for _, trained in results], expected)
