"""Sharding saves memory and time even where a script strays from the plainest loop."""

from functools import partial
from unittest import mock

import oracle
import pytest
import torch
from oracle import Block, Stack, config
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import zeropp
from zeropp.comm.world import current_world
from zeropp.ops import partition

DEPTH = 16


class WithIdleExpert(Block):
    def __init__(self):
        super().__init__()
        self.idle = nn.Parameter(torch.ones(1))


def most_held_in_backward(block, stage, penalty):
    """How many blocks at most have a whole gradient alive, and how many their whole weights."""
    engine = oracle.start(partial(Stack, DEPTH, block), config(stage))
    weights = [block.up.weight for block in engine.module.blocks]
    grads, counts = [], []

    def count(grad):
        current_world().queue.drain(host=True)  # reductions that have started do not count
        gathered = stage == 3 and sum(w.ds_status.name == "AVAILABLE" for w in weights)
        counts.append((sum(not each.expired() for each in grads), gathered))
        grads.append(StorageWeakRef(grad.untyped_storage()))

    for weight in weights:
        weight.register_hook(count)
    embedded = []
    engine.module.embed.register_forward_hook(lambda *call: embedded.append(call[-1]))
    for step in range(2):
        loss = engine(oracle.draw(engine.module, step, 0))
        if penalty:
            torch.autograd.grad(loss, embedded[-1], retain_graph=True)
        engine.backward(loss)
        engine.step()
    assert len(counts) == 2 * DEPTH
    return [max(column) for column in zip(*counts)]


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("block", "penalty"), [(WithIdleExpert, False), (Block, True)])
def test_backward_holds_only_a_few_blocks_whole(ranks, block, penalty, stage):
    for gradients, weights in ranks.run(2, most_held_in_backward, block, stage, penalty):
        assert gradients <= 4
        assert weights <= 4


def gather_and_edit(param):
    with zeropp.zero.GatheredParameters(param, modifier_rank=0):
        param.data.add_(1)


def set_master(param):
    zeropp.utils.safe_set_full_fp32_param(param, torch.ones(29, 13))


CALLS = {
    "get_full": zeropp.utils.safe_get_full_fp32_param,
    "get_local": zeropp.utils.safe_get_local_fp32_param,
    "get_grad": zeropp.utils.safe_get_full_grad,
    "get_state": partial(zeropp.utils.safe_get_full_optimizer_state, optim_state_key="exp_avg"),
    "set_full": set_master,
    "gather": gather_and_edit,
}


def values_hashed_and_bytes_sent(depth, stage, call):
    engine = oracle.start(partial(Stack, depth), config(stage, bf16={"enabled": True}))
    oracle.advance(engine, range(1))
    engine.backward(engine(oracle.draw(engine.module, 1, 0)))
    mesh = zeropp.state.managers.manager_of(engine.module.head.weight).mesh
    before = mesh.bytes_sent(across_nodes=False)
    with mock.patch.object(partition, "fingerprint", wraps=partition.fingerprint) as hashing:
        CALLS[call](engine.module.blocks[1].up.weight)
    hashed = sum(each.args[0].numel() for each in hashing.call_args_list)
    return hashed, mesh.bytes_sent(across_nodes=False) - before


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("call", CALLS)
def test_a_call_for_one_parameter_costs_the_same_in_a_deeper_model(ranks, call, stage):
    shallow, deep = (ranks.run(2, values_hashed_and_bytes_sent, d, stage, call) for d in (3, 9))
    assert deep == shallow
