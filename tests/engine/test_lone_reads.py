"""A rank that reads alone gets the bits that all ranks would have, and training is not changed."""

import copy
import gc
import io
import time
import weakref
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from lone_reads import BF16, MODES, NODES, NVME, Mixed, assert_equal, start
from oracle import Stack, config
from torch import nn

import zeropp
from zeropp import utils
from zeropp.comm import ballots
from zeropp.comm.world import current_world
from zeropp.errors import RankError, UsageError
from zeropp.state import shards
from zeropp.training import full_params
from zeropp.zero import GatheredParameters


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


def read_weights(engine):
    model = engine.module
    params = [model.embed.weight, model.blocks[0].codes, *model.blocks[1].up.parameters()]
    params += [model.blocks[2].nothing, model.blocks[2].down.weight]
    with GatheredParameters(params[1:]):
        with GatheredParameters(params[2]):
            pass
        gathered = [param.detach().clone() for param in params[1:]]
    return {
        "state_dict": saved(model.blocks[1].state_dict()),
        "operations": [param.detach().float().sum() for param in params],
        "gathered": gathered,
        "safe_get": [utils.safe_get_full_fp32_param(param) for param in params],
        "named_weights": dict(engine.named_weights(torch.bfloat16)),
        "consolidated": engine._zero3_consolidated_16bit_state_dict(),
    }


def read_gradients(engine):
    params = [param for param in engine.module.parameters() if param.grad is not None][::6]
    grads = [param.grad for param in params]
    worked = grads[0].clone().mul_(3).sub_(torch.ones(grads[0].shape, device=engine.device))
    return {
        "norms": [(grad.norm(), grad.norm(1)) for grad in grads],
        "total": nn.utils.get_total_norm(grads),
        "derived": [grad.float().abs().max() for grad in grads] + [(worked * worked > 1).sum()],
        "foreach": [each.sum() for each in torch._foreach_mul(grads, 2)],
        "whole": [saved(grad) for grad in grads] + [grads[0].t()[1].tolist()],
        "safe_get": [utils.safe_get_full_grad(param) for param in params],
    }


def read_state(engine):
    param = engine.module.head.bias
    state = engine.optimizer.state_dict()
    parts = [list(each.values())[::6] for each in (state["state"], state.get("masters", {}))]
    own = {k: v for k, v in engine.optimizer.state[param].items() if torch.is_tensor(v) and v.dim()}
    return {
        "state_dict": saved(parts),
        "derived": [value.abs().max() for value in own.values()],
        "safe_get": [utils.safe_get_full_optimizer_state(param, key) for key in [*own, "absent"]],
    }


def train_and_read(settings, folder, optimizer, readers, then):
    """The last rank reads gradients and rank 0 the rest, unless all are `readers`."""
    engine, seen = start(settings, folder, optimizer), {}
    rank, count = engine.global_rank, engine.gradient_accumulation_steps()

    def look(reader, *reads):
        if readers == "all" or rank == reader:
            seen[reader] = [read(engine) for read in reads]
        if then == "barrier":
            dist.barrier()

    for step in range(2):
        for micro in range(count):
            engine.backward(engine(oracle.draw(engine.module, step, rank * count + micro)))
            if step and micro == count - 1:
                look(engine.world_size - 1, read_gradients)
            engine.step()
        if not step:
            look(0, read_state, read_weights)
    return seen, dict(engine.named_weights()), engine.stats()["bytes_pulled"]


def check(ranks, size, settings, folder, optimizer=oracle.adamw, then="training"):
    expected = ranks.run(size, train_and_read, settings, folder, optimizer, "all", then)
    found = ranks.run(size, train_and_read, settings, folder, optimizer, "one", then)
    for rank, (seen, weights, pulled) in enumerate(found):
        assert_equal(seen, {key: expected[rank][0][key] for key in seen})
        assert_equal(weights, expected[rank][1])
        assert (len(seen), pulled > 0) == ((1, True) if rank in (0, size - 1) else (0, False))


def test_while_the_other_trains_on(ranks):
    check(ranks, 2, config(3), None)


@pytest.mark.parametrize(("stage", "then"), [(1, "training"), (2, "barrier"), (3, "barrier")])
@pytest.mark.slow
def test_each_stage(ranks, stage, then):
    check(ranks, 3, config(stage, 2, **BF16), None, then=then)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode not in ("plain", "bf16")])
@pytest.mark.slow
@pytest.mark.sample("quantized", "NVMe", "ZeRO++", "offloaded deltas", "hybrid")
def test_each_mode(ranks, mode, tmp_path):
    check(ranks, *MODES[mode], tmp_path)


@pytest.mark.parametrize("optimizer", ["adafactor", "normed", "joint", "combined", "8-bit"])
@pytest.mark.slow
def test_each_kind_of_optimizer(ranks, optimizer):
    if optimizer == "8-bit":
        check(ranks, 3, config(2, zeropp={"optimizer_state_bits": 8}), None)
    else:
        check(ranks, 3, config(2), None, getattr(oracle, optimizer))


def read_in_a_row():
    """Rows of ranks that are not neighbours, which train on different batches."""
    group = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
    column = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])[0]
    mpu = mock.Mock(["get_data_parallel_group", "get_model_parallel_group"])
    mpu.get_data_parallel_group.return_value = group
    mpu.get_model_parallel_group.return_value = column
    engine = oracle.start(Stack, config(3), mpu=mpu)
    oracle.advance(engine, range(1))

    def read():
        return [saved(engine.module.blocks[1].state_dict()), read_state(engine)]

    alone = read() if dist.get_rank() == 3 else None
    dist.barrier()
    return alone, read()


@pytest.mark.slow
def test_with_an_mpu(ranks):
    assert_equal(*ranks.run(4, read_in_a_row)[3])


# Gradients that are edited, or not summed yet


def log_then_edit(edit, late, budget):
    """Rank 0 reads before and after an edit that all make. The `late` rank sleeps before each."""
    engine = oracle.start(Stack, config(2), oracle.sgd)
    rank, params, seen = engine.global_rank, list(engine.module.head.parameters()), []
    engine.backward(engine(oracle.draw(engine.module, 0, rank)))
    with mock.patch.object(shards, "_OVERWRITTEN_BYTES", budget):
        for _ in range(2):
            time.sleep(0.2 * (rank == late))
            seen += [param.grad.full_tensor().cpu() for param in params if rank == 0]
            edit(params)
        seen += [utils.safe_get_full_grad(param).cpu() for param in params if rank == 0]
    engine.step()
    return seen


def scale(params):
    for param in params:
        param.grad.mul_(0.5)


def clip(params):
    nn.utils.clip_grad_norm_(params, 0.01)


def assign(params):
    for param in params:
        param.grad = param.grad * 0.5


@pytest.mark.parametrize("edit", [scale, clip, assign])
@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("budget", [0, 1 << 26])
@pytest.mark.slow
def test_a_read_comes_between_the_same_edits_on_every_rank(ranks, edit, late, budget):
    model, expected = oracle.build(Stack, 0).to(oracle.device()), []
    for index in range(3):
        (model(oracle.draw(model, 0, index)) / 3).backward()
    for _ in range(3):
        expected += [param.grad.to("cpu", copy=True) for param in model.head.parameters()]
        edit(list(model.head.parameters()))
    found = ranks.run(3, log_then_edit, edit, late, budget)[0]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def read_mid_accumulation(settings):
    engine, seen = oracle.start(Stack, settings, oracle.sgd), []
    for micro in range(3):
        engine.backward(engine(oracle.draw(engine.module, 0, 3 * engine.global_rank + micro)))
        if engine.global_rank == 0:
            weight = engine.module.blocks[1].up.weight
            seen.append((saved(weight.grad.abs()), utils.safe_get_full_grad(weight).cpu()))
        engine.step()
    return seen, oracle.weights(engine)


@pytest.mark.parametrize(
    ("settings", "pooled"),
    [
        (config(0, 3), 1),
        (config(1, 3), 1),
        (config(2, 3), 4),
        (config(3, 3, zeropp=NODES | {"cross_node_every": "step"}), 2),
    ],
)
@pytest.mark.slow
def test_mid_accumulation_it_is_the_mean_of_the_ranks_that_have_pooled(ranks, settings, pooled):
    seen, weights = ranks.run(4, read_mid_accumulation, settings)[0]
    model = oracle.build(Stack, 0).to(oracle.device())
    for micro, size in enumerate([pooled, pooled, 4]):
        model.zero_grad()
        for index in (3 * rank + each for rank in range(size) for each in range(micro + 1)):
            (model(oracle.draw(model, 0, index)) / (3 * size)).backward()
        grad = model.blocks[1].up.weight.grad.cpu()
        torch.testing.assert_close(seen[micro], (grad.abs(), grad), rtol=0, atol=1e-6)
    expected = oracle.train_plain(Stack, 4, settings, oracle.sgd, steps=1)[1]
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


def keep_tensors_over_steps():
    """All ranks keep a sum of gradients. Rank 0 also keeps a copy of each, and a `.grad` itself."""
    engine, is_first = oracle.start(Stack, config(2), oracle.sgd), dist.get_rank() == 0
    weight, total, own = engine.module.blocks[1].up.weight, None, []
    for step in range(2):
        engine.backward(engine(oracle.draw(engine.module, step, engine.global_rank)))
        total = weight.grad.clone() if total is None else total.add_(weight.grad)
        own += [weight.grad.clone() for _ in range(is_first)]
        held = weight.grad if is_first else None
        engine.step()
    alone = []
    if is_first:
        alone = [total.abs().full_tensor(), (own[0] + own[1]).abs().full_tensor()]
        with pytest.raises(UsageError, match=r"blocks.1.up.weight, which has changed.*full_tensor"):
            held.norm()
    dist.barrier()
    return alone, [total.abs().full_tensor()] * 2


@pytest.mark.slow
def test_tensors_from_earlier_steps(ranks):
    assert_equal(*ranks.run(3, keep_tensors_over_steps)[0])


def read_different_things():
    engine = oracle.start(Stack, config(3))
    oracle.advance(engine, range(1))
    engine.backward(engine(oracle.draw(engine.module, 1, engine.global_rank)))
    weight = engine.module.blocks[0].up.weight
    reads = [
        lambda weight: weight.grad.norm(1),
        lambda weight: weight.grad.norm(2),
        lambda weight: (weight.grad * 2).sum(),
        lambda weight: (weight.grad * 3).sum(),
        lambda weight: engine.optimizer.state[weight]["exp_avg"].sum(),
        lambda weight: weight.detach().sum(),
    ]
    expected, rank = [read(weight) for read in reads], engine.global_rank
    for at in range(len(reads)):
        own = (at + rank) % len(reads)
        assert_equal(reads[own](weight), expected[own])
        dist.barrier()


@pytest.mark.slow
def test_ranks_may_read_different_things_at_once(ranks):
    ranks.run(3, read_different_things)


# Edits of weights


def in_place(model):
    model.blocks[1].up.weight.data.div_(model.blocks[1].up.weight.data.norm())


def through_a_view(model):
    model.blocks[1].up.weight.data.view(-1).mul_(2)


def in_a_block(model):
    with GatheredParameters(model.blocks[1].parameters()):
        model.blocks[1].up.weight.data.mul_(2)


def edit_far_apart(edit, settings, pause):
    """All ranks edit, but so far apart that each pulls. Then rank 0 reads, and all train."""
    engine = oracle.start(Stack, settings, oracle.sgd)
    oracle.advance(engine, range(1))
    with (
        mock.patch.object(ballots, "_PATIENCE", 0.01 if pause else 100),
        mock.patch.object(full_params, "_PATIENCE_AT_A_BLOCK", 0.01 if pause else 100),
    ):
        time.sleep(pause * (engine.global_rank == 1))
        edit(engine.module)
    pulled = engine.stats()["bytes_pulled"]
    seen = saved(engine.module.blocks[1].state_dict()) if engine.global_rank == 0 else None
    oracle.advance(engine, range(1, 2))
    return (seen, oracle.weights(engine)), pulled


@pytest.mark.parametrize("edit", [in_place, through_a_view, in_a_block])
@pytest.mark.parametrize("mode", ["plain", "hpZ"])
@pytest.mark.slow
@pytest.mark.sample
def test_an_edit_that_all_make_is_kept_however_late_one_is(ranks, edit, mode):
    size, settings = MODES[mode]
    expected, pulled = ranks.run(size, edit_far_apart, edit, settings, 0)[0]
    assert not pulled
    assert_equal(ranks.run(size, edit_far_apart, edit, settings, 0.5)[0][0], expected)
    plain = oracle.train_plain(Stack, size, settings, oracle.sgd, 1, between=lambda m, _: edit(m))
    found = expected[0]["up.weight"].float()
    torch.testing.assert_close(found, plain[1]["blocks.1.up.weight"], rtol=0.02, atol=0.005)


def edit_what_all_have_read():
    engine = oracle.start(Stack, config(3), oracle.sgd)
    engine.module.head.weight.data.norm()
    if engine.global_rank == 0:
        engine.module.head.weight.data.zero_()
    oracle.advance(engine, range(1))


@pytest.mark.slow
def test_a_lone_edit_of_what_all_have_just_read_is_an_error(ranks):
    for failure in ranks.attempt(2, edit_what_all_have_read):
        assert "rank 0: waiting to edit head.weight" in failure.message


def edit_in_a_block(ranks_inside):
    engine = oracle.start(Stack, config(3), oracle.sgd)
    bias, rank = engine.module.head.bias, engine.global_rank
    before, refusal = bias.data.clone(), ""
    try:
        with GatheredParameters(bias, enabled=rank in ranks_inside):
            if rank == 1:
                bias.data.add_(1)
    except UsageError as error:
        refusal = str(error)
    dist.barrier()
    return (bias.data - before).mean().round().item(), refusal


@pytest.mark.slow
def test_an_edit_with_no_modifier_is_kept_or_refused(ranks):
    assert ranks.run(3, edit_in_a_block, [0, 1, 2]) == [(1, "")] * 3
    changes, refusals = zip(*ranks.run(3, edit_in_a_block, [1]))
    assert changes == (0, 0, 0)
    assert "Rank 1 edited head.bias" in refusals[1]
    assert "modifier_rank" in refusals[1]


def read_with_local_steps(stage):
    settings = config(stage, zeropp={"shard_size": 2, "local_steps": {"every": 4}})
    engine = oracle.start(Stack, settings, oracle.sgd)
    oracle.advance(engine, range(1))
    weight = engine.module.head.weight
    expected = weight.data.cpu().clone()
    if engine.global_rank == 0:
        with GatheredParameters(weight):
            assert_equal(weight.data, expected)
        with pytest.raises(RankError, match="local_steps.*engine.synchronize"):
            engine.module.state_dict()
    dist.barrier()
    engine.synchronize()
    alone = saved(engine.module.state_dict()) if engine.global_rank == 3 else None
    dist.barrier()
    return alone, saved(engine.module.state_dict())


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.slow
def test_with_local_steps_only_a_read_that_needs_the_mean_is_refused(ranks, stage):
    assert_equal(*ranks.run(4, read_with_local_steps, stage)[3])


def save_before_initialize():
    with zeropp.zero.Init():
        model = oracle.build(Stack, 0)
    found = saved(model.state_dict()) if dist.get_rank() == 1 else None
    zeropp.initialize(model=model, config=config(3))
    return found


@pytest.mark.slow
def test_a_model_from_zero_init_can_be_saved_alone(ranks):
    assert_equal(ranks.run(3, save_before_initialize)[1], oracle.build(Stack, 0).state_dict())


# Peers that have dropped their engine


def drop_before_rank_0_reads(settings, folder, optimizer):
    engine = start(settings, folder, optimizer, make=Mixed)
    oracle.advance(engine, range(1))
    expected = copy.deepcopy([read_state(engine), saved(engine.module.state_dict())])
    store = weakref.ref(engine._runtime.model.buckets[0].working)
    engine.optimizer.take_edits()  # so that the state's outline is pulled too
    if dist.get_rank() == 0:
        dist.barrier()
        assert_equal([read_state(engine), saved(engine.module.state_dict())], expected)
    del engine
    gc.collect()
    if dist.get_rank():
        assert store() is not None
        dist.barrier()
    dist.barrier()
    while current_world().ballots._circles[range(3)].dropped:
        time.sleep(0.01)
    gc.collect()
    return store() is None


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        (config(3, zero={"offload_param": NVME, "offload_optimizer": NVME}, **BF16), oracle.adamw),
        (config(2), oracle.joint),
    ],
)
@pytest.mark.slow
def test_shards_are_kept_until_all_ranks_drop_them(ranks, settings, optimizer, tmp_path):
    assert all(ranks.run(3, drop_before_rank_0_reads, settings, tmp_path, optimizer))
