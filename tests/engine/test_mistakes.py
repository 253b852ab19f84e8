"""Mistakes and faults end in an error that names the cause, on every live rank."""

import contextlib
import gc
import itertools
import os
import signal
import threading
import time
from functools import partial
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import Stack, config, sgd
from torch import nn

import zeropp
from zeropp.comm import timeouts
from zeropp.comm.collective import Action
from zeropp.comm.mesh import Mesh
from zeropp.comm.world import current_world
from zeropp.zero import GatheredParameters


def assert_all_say(failures, *phrases):
    for failure in failures:
        assert "ZeroppError" in failure.kinds, failure
        for phrase in phrases:
            assert phrase in failure.message, failure.message


def first_rank_alone(stage, action, folder):
    engine = oracle.start(Stack, config(stage))
    oracle.advance(engine, range(2))
    if engine.global_rank == 0 and action == "saves":
        engine.save_checkpoint(folder)
    elif engine.global_rank == 0 and action == "gathers":
        with GatheredParameters(engine.module.blocks[1].up.weight, modifier_rank=0):
            pass
    elif engine.global_rank == 0:
        engine.module.blocks[1].up.weight.data.mul_(2)
    oracle.advance(engine, range(2, 3))


@pytest.mark.parametrize(
    ("stage", "action", "first", "others"),
    [
        (2, "saves", "save", "reduce the gradients of blocks.2"),
        (3, "gathers", "read the parameters of blocks.1", "backward"),
        (3, "edits", "edit blocks.1.up.weight", "backward"),
    ],
)
def test_only_rank_0_does_it(ranks, tmp_path, stage, action, first, others):
    failures = ranks.attempt(3, first_rank_alone, stage, action, tmp_path)
    assert_all_say(failures, f"rank 0: waiting to {first}", "ranks 1, 2: waiting to", others)


class ChoosesByRank(Stack):
    def run(self, x):
        return self.blocks[dist.get_rank()](x) if self.step_number else super().run(x)


def with_a_leaf():
    model = oracle.build(ChoosesByRank, 0)
    assert zeropp.utils.set_z3_leaf_modules(model, ["ModuleList"]) == [model.blocks]
    engine = zeropp.initialize(model=model, optimizer=sgd(model), config=config(3))[0]
    return oracle.advance(engine, range(2)), oracle.weights(engine)


def test_the_same_model_trains_with_a_leaf_or_below_stage_3(ranks):
    below = ranks.run(2, oracle.train_sharded, ChoosesByRank, config(2), sgd, 2)
    oracle.assert_same(ranks.run(2, with_a_leaf), below[0])


def differ_at_start(what):
    rank = dist.get_rank()
    settings = config(2, clip=1.0 + rank * (what == "config"))
    oracle.start(
        partial(Stack, block=partial(oracle.Block, hidden=29 + rank * (what == "model"))), settings
    )


def test_ranks_were_given_different_models_or_configs(ranks):
    assert_all_say(
        ranks.attempt(2, differ_at_start, "model"), "blocks.0.up.weight: (29, 13)", "(30, 13)"
    )
    assert_all_say(ranks.attempt(2, differ_at_start, "config"), "rank 1: gradient_clipping = 2.0")


def one_bad_config():
    oracle.start(Stack, config(2, **({"gradient_cliping": 1} if dist.get_rank() else {})))


def test_a_config_that_one_rank_refuses_stops_all(ranks):
    assert_all_say(ranks.attempt(2, one_bad_config), "gradient_cliping")


def last_rank_goes_quiet(how):
    engine = oracle.start(Stack, config(3))
    oracle.advance(engine, range(1))
    engine.set_timeout(1.5)
    if engine.global_rank == engine.world_size - 1:
        os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else time.sleep(how)
    return oracle.advance(engine, range(1, 2))


@pytest.mark.parametrize("how", ["dies", 5])
@pytest.mark.slow
def test_a_rank_dies_or_stalls(ranks, how):
    failures = ranks.attempt(3, last_rank_goes_quiet, how)
    assert_all_say(
        failures[:2],
        "stopped answering",
        "waiting to start forward",
        "rank 2: gone",
        "timeout_seconds in the config (now 1.5)",
    )


def pause_for_longer_than_the_config_allows():
    oracle.start(Stack, config(3))  # first-time costs must not meet the short timeout
    dist.barrier()
    engine = oracle.start(Stack, config(3, zeropp={"timeout_seconds": 2}))
    engine.set_timeout(60)
    time.sleep(3 * engine.global_rank)
    return oracle.advance(engine, range(1))


def timeout_from_variable(minutes):
    with mock.patch.dict(os.environ, DEEPSPEED_TIMEOUT=minutes):
        zeropp.init_distributed()
    return timeouts.default_seconds()


def test_deepspeeds_variable_gives_the_timeout_in_minutes(ranks):
    assert ranks.run(1, timeout_from_variable, "120") == [7200]
    assert "Give minutes" in ranks.attempt(1, timeout_from_variable, "2h")[0].message


@pytest.mark.slow
def test_set_timeout_allows_a_pause_that_the_config_would_not(ranks):
    assert len(ranks.run(2, pause_for_longer_than_the_config_allows)[0]) == 1


def fail_once_then_train(stage, phase):
    engine = oracle.start(partial(Stack, recompute="plain"), config(stage, 2), sgd)
    oracle.advance(engine, range(1))

    def fail(*_):
        raise torch.OutOfMemoryError("pretend")

    # In backward each rank fails at a different block.
    block = engine.module.blocks[1 if phase == "forward" else engine.global_rank]
    hook = (
        block.up.register_forward_hook(fail)
        if phase == "forward"
        else block.register_full_backward_hook(fail)
    )
    with pytest.raises(torch.OutOfMemoryError):
        engine.backward(engine(oracle.draw(engine, 50, 0)))
    hook.remove()
    engine.zero_grad()
    oracle.advance(engine, range(1, 3))
    return oracle.weights(engine)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.slow
def test_training_goes_on_after_a_caught_error_and_zero_grad(ranks, stage, phase):
    expected = oracle.train_plain(Stack, 2, config(stage, 2), sgd)[1]
    for result in ranks.run(2, fail_once_then_train, stage, phase):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)


def run_out_of_memory_in_a_transfer(stage, after, ranks_failing):
    patience = {"timeout_seconds": 3 if len(ranks_failing) == 1 else 600}
    engine = oracle.start(Stack, config(stage, zeropp=patience), sgd)
    oracle.advance(engine, range(1))
    pool, calls = engine._runtime.model.mesh.world.pool, itertools.count()

    def take(*args, real=pool.take):
        if next(calls) == after and engine.global_rank in ranks_failing:
            raise torch.OutOfMemoryError("pretend")
        return real(*args)

    with mock.patch.object(pool, "take", take), contextlib.suppress(torch.OutOfMemoryError):
        engine.backward(engine(oracle.draw(engine, 50, 0)))
    assert next(calls) > after
    engine.zero_grad()
    oracle.advance(engine, range(1, 3))
    return oracle.weights(engine)


@pytest.mark.parametrize(("stage", "after"), [(2, 2), (3, 0), (3, 2), (3, 8)])
def test_training_goes_on_after_a_transfer_ran_out_of_memory(ranks, stage, after):
    expected = oracle.train_plain(Stack, 2, config(stage), sgd)[1]
    for result in ranks.run(2, run_out_of_memory_in_a_transfer, stage, after, {0, 1}):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)


def test_a_transfer_that_fails_on_one_rank_stops_all(ranks):
    assert_all_say(ranks.attempt(2, run_out_of_memory_in_a_transfer, 3, 2, {1}), "failed transfers")


def misuse():
    @contextlib.contextmanager
    def refused(phrase, stage=3, make=Stack, **top):
        engine = oracle.start(make, config(stage, **top))
        with pytest.raises((zeropp.ZeroppError, RuntimeError), match=phrase):
            yield engine, oracle.draw(engine, 0, 0)

    with refused("skips the loss scaling", fp16={"enabled": True}) as (engine, batch):
        engine(batch).backward()
        engine.step()
    with refused("changed between a forward and its backward") as (engine, batch):
        stale = engine(batch)
        oracle.advance(engine, range(1))
        engine.backward(stale)
    with refused("modified by an inplace operation") as (engine, batch):
        engine.module.blocks[0].down.register_forward_hook(
            lambda _, x, y: x[0].mul_(2) is None or None
        )
        engine.backward(engine(batch))
    with (
        refused("inside GatheredParameters") as (engine, batch),
        GatheredParameters(engine.parameters()),
    ):
        engine.step()
    for stage in (2, 3):
        with refused("before zeropp.initialize", stage) as (engine, batch):
            engine.module.half()
            engine.step()

    with refused("behind the engine's back", 2, gradient_accumulation_steps=2) as (engine, batch):
        engine.module.double().float()
        engine.backward(engine(batch))
        engine(batch).backward()
    with refused("used during a backward", gradient_accumulation_steps=2) as (engine, batch):
        engine.backward(engine(batch))
        held = engine.module.head.bias.grad
        engine.module.embed.weight.register_hook(lambda grad: grad * held.norm())
        engine.backward(engine(batch))

    def partly_frozen():
        model = Stack()
        model.head.requires_grad_(False)
        return model

    with refused("was unfrozen", 2, partly_frozen) as (engine, batch):
        engine.module.requires_grad_(True)
        oracle.advance(engine, range(1))
    for model, phrase in [
        (nn.Linear(2, 2, device="meta"), "zero.Init"),
        (nn.Linear(2, 2).double(), "float64"),
        (nn.LazyLinear(2), "lazy"),
    ]:
        with pytest.raises(zeropp.ZeroppError, match=phrase):
            zeropp.initialize(model=model, optimizer=sgd(model), config=config(3))
    with pytest.raises(zeropp.ZeroppError, match="not in the model"):
        zeropp.initialize(model=Stack(), optimizer=sgd(Stack()), config=config(3))
    with pytest.raises(zeropp.ZeroppError, match="no optimizer"):
        zeropp.initialize(model=Stack(), config=config(3))[0].step()


def test_misuse_is_refused_with_its_fix(ranks):
    ranks.run(1, misuse)


def unequal_nodes():
    os.environ["GROUP_RANK"] = str(min(dist.get_rank(), 1))
    engine = oracle.start(Stack, config(3), sgd)
    return (oracle.advance(engine, range(1)), oracle.weights(engine)), engine.stats()


def test_nodes_of_unequal_size_work(ranks):
    ranks.stop()
    results = ranks.run(3, unequal_nodes)
    ranks.stop()
    stats = results[0][1]  # each rank counts as a node of its own
    assert stats["bytes_inside_node"] == 0 < stats["bytes_across_nodes"]
    oracle.assert_same([results[0][0]], oracle.train_plain(Stack, 3, config(3), sgd, 1))


def resources():
    for _ in range(3):  # the servers keep an engine's shards until a ballot shows all dropped it
        gc.collect()
        Mesh.of_hosts(current_world()).together(Action.START(), patient=True)
    gc.collect()
    tensors = {t.untyped_storage()._cdata for t in gc.get_objects() if type(t) is torch.Tensor}
    counts = len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))
    return len(tensors), threading.active_count(), *counts


def make_and_destroy(count):
    seen = []
    for index in range(count):
        engine = oracle.start(partial(Stack, depth=1), config(2 + index % 2, zero=oracle.LOCO))
        oracle.advance(engine, range(1))
        engine.destroy()
        if measured := index in (1, count - 1):
            engine.empty_partition_cache()  # waits for the transfers that a step leaves running
        del engine
        if measured:
            seen.append(resources())
    return seen


@pytest.mark.slow
def test_50_engines_leave_nothing_behind(ranks):
    for early, late in ranks.run(2, make_and_destroy, 50):
        # An earlier test's threads may end meanwhile.
        assert all(now <= before for now, before in zip(late, early)), (early, late)
