"""Reading some parameters moves and holds only those, and edits of them are kept."""

import contextlib
from functools import partial
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import Stack, config, sgd
from staging import CPU, separate_host_memory
from torch import nn

from zeropp import utils
from zeropp.training import full_params
from zeropp.zero import GatheredParameters

BF16 = {"bf16": {"enabled": True}}
NODES = {"ranks_per_node": 2}
MODES = {  # ranks, and settings
    "plain": (3, config(3)),
    "two hops": (4, config(3, zeropp=NODES, **BF16)),
    "ZeRO++": (
        4,
        config(3, zero={"zero_hpz_partition_size": 2, "zero_quantized_weights": True}, **BF16),
    ),
    "deltas": (4, config(3, zeropp=NODES | {"weight_delta_bits": 4}, **BF16)),
    "hybrid": (4, config(3, zeropp={"shard_size": 2})),
    "offload": (2, config(3, zero={"offload_param": CPU, "offload_optimizer": CPU}, **BF16)),
    "NVMe": (2, config(3, zero={"offload_param": {"device": "nvme"}}, **BF16)),
    "8-bit frozen": (2, config(3, zero={"zero_quantized_nontrainable_weights": True}, **BF16)),
}


class Tied(Stack):
    def __init__(self, recompute=None):
        super().__init__(recompute=recompute)
        self.head.weight = self.embed.weight
        self.blocks[1].up.requires_grad_(False)
        self.blocks[2].nothing = nn.Parameter(torch.zeros(0, 3), requires_grad=False)


def sent(engine):
    stats = engine.stats()
    return stats["bytes_inside_node"] + stats["bytes_across_nodes"]


def gathered_alone(param):
    with GatheredParameters(param):
        return param.detach().clone()


READS = {
    "GatheredParameters": gathered_alone,
    "an operation": lambda param: param.detach() + 0,
    "a conversion": lambda param: param.data.double().to(param.dtype),
    "safe_get": lambda param: utils.safe_get_full_fp32_param(param).to(param.dtype),
}


def start(mode, folder):
    settings = MODES[mode][1]
    if mode == "NVMe":
        settings["zero_optimization"]["offload_param"]["nvme_path"] = str(folder)
    with separate_host_memory():
        engine = oracle.start(Tied, settings, sgd)
    oracle.advance(engine, range(1))
    engine.empty_partition_cache()
    return engine


def whole_model(engine):
    with GatheredParameters(engine.module.parameters()):
        return {name: param.detach().clone() for name, param in engine.module.named_parameters()}


def read_singly_and_edit(mode, folder):
    """The bytes that this rank sent for one whole gather, and for each way to read singly."""
    engine = start(mode, folder)
    params, before = dict(engine.module.named_parameters()), sent(engine)
    expected = whole_model(engine)
    moved = {"whole": sent(engine) - before}
    shuffled = sorted(params, key=lambda name: name[::-1])
    for way, read in READS.items():
        before = sent(engine)
        found = {name: read(params[name]) for name in shuffled}
        widening = 4 // params["head.bias"].itemsize if way == "safe_get" else 1  # to fp32
        moved[way] = (sent(engine) - before) // widening
        torch.testing.assert_close(found, expected, rtol=0, atol=0)

    last = dist.get_world_size() - 1
    for name in shuffled[::3]:
        with GatheredParameters(params[name], modifier_rank=last):
            whole = [key for key, param in params.items() if param.ds_status.name == "AVAILABLE"]
            assert whole == [name]
            padding = params[name].untyped_storage().nbytes() - params[name].nbytes
            assert padding <= 128 * params[name].itemsize * (
                1 if params[name].numel() else last + 1
            )
            params[name].data.fill_(dist.get_rank() / last)
        expected[name].fill_(1)
    for name in ["blocks.1.up.weight", *shuffled[1::3]]:
        params[name].data.zero_()
        expected[name].zero_()
    atol = 2**-7 if mode == "8-bit frozen" else 0  # in which an edited weight is kept
    found = whole_model(engine)
    torch.testing.assert_close(found, expected, rtol=0, atol=atol)
    untouched = set(shuffled[2::3]) - {"blocks.1.up.weight"}
    assert all(torch.equal(found[name], expected[name]) for name in untouched)
    masters = {name: READS["safe_get"](param) for name, param in params.items()}
    torch.testing.assert_close(masters, found, rtol=0, atol=0)
    return moved


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_reading_every_parameter_singly_moves_one_gather(ranks, mode, tmp_path):
    moved = ranks.run(MODES[mode][0], read_singly_and_edit, mode, tmp_path)
    whole = sum(each["whole"] for each in moved)
    for way in READS:  # a whole gather also moves the padding, of which this model has much
        assert 0.3 * whole < sum(each[way] for each in moved) <= whole, way


def bytes_for_a_gradient_and_a_state(stage):
    engine = oracle.start(Stack, config(stage))
    oracle.advance(engine, range(1))
    engine.backward(engine(oracle.draw(engine.module, 1, 0)))
    bias, before = engine.module.blocks[1].up.bias, sent(engine)
    utils.safe_get_full_grad(bias)
    utils.safe_get_full_optimizer_state(bias, "exp_avg")
    return sent(engine) - before


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_gradient_or_a_state_moves_only_its_own_bytes(ranks, stage):
    assert sum(ranks.run(2, bytes_for_a_gradient_and_a_state, stage)) == 2 * 29 * 4


def some(model):
    return [model.blocks[0].up.weight, model.blocks[2].down.weight, model.embed.weight]


def train_with_pins(when, forward, backward, batch):
    """Some parameters of each unit are pinned around a part of the pass, or all, one by one."""
    model = getattr(forward, "module", forward)
    with contextlib.ExitStack() as stack:

        def pin():
            for param in model.parameters() if "all" in when else some(model):
                stack.enter_context(GatheredParameters(param))

        if "forward" in when:
            pin()
        loss = forward(batch)
        if "backward" not in when:
            stack.close()
        elif "forward" not in when:
            pin()
        backward(loss)


@pytest.mark.parametrize("recompute", [None, "plain"])
@pytest.mark.parametrize("when", ["forward", "backward", "forward backward", "all backward"])
def test_training_with_some_parameters_pinned(ranks, when, recompute):
    loop = partial(train_with_pins, when)
    oracle.check(ranks, 2, partial(Tied, recompute), config(3), optimizer=sgd, loop=loop, steps=2)


def edit_between_forward_and_backward():
    engine = oracle.start(Stack, config(3), sgd)
    bias = engine.module.head.bias
    with GatheredParameters(bias):
        loss = engine(oracle.draw(engine.module, 0, 0))  # which leaves the root gathered
        bias.data.fill_(3)
        utils.safe_get_local_fp32_param(bias)  # which writes the edit back early
        engine.backward(loss)
    return bias.tolist()


def test_a_unit_that_was_gathered_before_an_edit_does_not_undo_it(ranks):
    assert ranks.run(2, edit_between_forward_and_backward) == [[3] * 17] * 2


def edit_through_an_old_view():
    model = oracle.start(Stack, config(3), sgd).module
    first, second = model.blocks[0].up.bias, model.blocks[0].down.bias
    view = first.data.view(-1)
    second.data.zero_()
    first.data.fill_(1)
    view.add_(1)
    with GatheredParameters(first):
        first.data.add_(1)
    view.add_(1)
    return first.tolist(), second.tolist()


def test_a_view_stands_for_its_weight_whatever_else_is_read(ranks):
    assert ranks.run(2, edit_through_an_old_view) == [([4] * 29, [0] * 13)] * 2


def first_rank_alone_inside_blocks():
    engine = oracle.start(Stack, config(3), sgd)
    oracle.advance(engine, range(1))
    model, alone = engine.module, dist.get_rank() == 0
    with GatheredParameters(model.head.parameters(), modifier_rank=0), torch.no_grad():
        if alone:  # it calls the module that it gathered, and reaches for a neighbour
            model.head.bias.copy_(model.head(torch.zeros(13, device=engine.device)) * 0 + 2)
            model.embed.weight.fill_(5)
    with contextlib.ExitStack() as stack, torch.no_grad():
        for param in model.parameters():
            stack.enter_context(GatheredParameters(param))
        if alone:
            engine(oracle.draw(model, 0, 0))
    return model.head.bias.unique().tolist(), model.embed.weight.unique().tolist()


def test_one_rank_may_call_what_all_have_gathered(ranks):
    assert ranks.run(2, first_rank_alone_inside_blocks) == [([2], [5])] * 2


def gather_different_neighbours():
    block = oracle.start(Stack, config(3)).module.blocks[0]
    with mock.patch.object(full_params, "_PATIENCE_AT_A_BLOCK", 1):  # the first waits it out
        values = gathered_alone(block.norm.weight if dist.get_rank() else block.norm.bias)
    dist.barrier()  # so that the second to read need not wait out its patience
    return values.tolist()


def test_ranks_may_gather_different_parameters_of_a_unit(ranks):
    assert ranks.run(2, gather_different_neighbours) == [[0] * 13, [1] * 13]


def edit_with_local_steps():
    settings = config(3, zeropp={"local_steps": {"every": 8}, "shard_size": 2})
    engine = oracle.start(Stack, settings, sgd)
    oracle.advance(engine, range(1))
    expected, block = whole_model(engine), engine.module.blocks[0]
    with GatheredParameters(block.parameters()):
        block.up.weight.data.mul_(2)  # in each group, of its own values
        if dist.get_rank() == 3:
            block.up.bias.data.fill_(1)
    expected["blocks.0.up.weight"].mul_(2)
    expected["blocks.0.up.bias"].fill_(1)
    torch.testing.assert_close(whole_model(engine), expected, rtol=0, atol=0)
    return expected["blocks.0.up.weight"].cpu()


@pytest.mark.slow
def test_an_edit_leaves_each_group_its_other_weights(ranks):
    weights = ranks.run(4, edit_with_local_steps)
    assert not torch.equal(weights[0], weights[2])
