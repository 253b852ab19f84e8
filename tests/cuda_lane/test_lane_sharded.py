"""What ordinary PyTorch code on sharded values asks of the card."""

import copy
import io
import pickle
from functools import partial

import oracle
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from oracle import Block, Stack, config
from stand_in import counting
from torch import nn

HIDDEN = 20_000
LARGEST = 4 * 13 * HIDDEN  # the bytes of one matrix
ROUNDING = 4096  # the allocator's, and the copies of small tensors
Wide = partial(Stack, 4, partial(Block, hidden=HIDDEN))

SAVES = {
    "torch.save of a state dict": lambda model: torch.save(model.state_dict(), io.BytesIO()),
    "torch.save of a model": lambda model: torch.save(model, io.BytesIO()),
    "pickle of a submodule": lambda model: pickle.dumps(model.blocks),
    "deepcopy of a model": copy.deepcopy,
    "deepcopy of a state dict": lambda model: copy.deepcopy(model.state_dict()),
    "safetensors": lambda model: safetensors.torch.save(model.state_dict()),
    "gradients": lambda model: torch.save([p.grad for p in model.parameters()], io.BytesIO()),
}


def extra_memory(settings):
    engine = oracle.start(Wide, settings)
    oracle.advance(engine, range(1))
    engine.backward(engine(oracle.draw(engine.module, 1, 0)))
    state = {"state": lambda _: torch.save(engine.optimizer.state_dict(), io.BytesIO())}
    found = {}
    for name, save in (SAVES | state).items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        save(engine.module)
        found[name] = torch.cuda.max_memory_allocated() - before
    return found


@pytest.mark.parametrize("zero", [{}, {"offload_param": {"device": "cpu"}}])
def test_saving_holds_one_tensor_on_the_card_at_a_time(ranks, zero):
    for found in ranks.run(2, extra_memory, config(3, zero=zero)):
        assert {name: size for name, size in found.items() if size > LARGEST + ROUNDING} == {}


def count_a_clipped_step(depth):
    engine = oracle.start(partial(Stack, depth), config(3))
    for step in range(4):  # the first ones learn the routine
        batch = oracle.draw(engine.module, step, dist.get_rank())
        with counting() as whole_step:
            engine.backward(engine(batch))
            with counting() as clipping:
                nn.utils.clip_grad_norm_(engine.module.parameters(), 0.1)
            engine.step()
    return whole_step.host_waits, clipping.collectives


def test_clipping_in_the_loop_adds_one_collective_and_no_wait(ranks):
    for depth in (2, 12):
        assert ranks.run(2, count_a_clipped_step, depth) == [(1, 1)] * 2
