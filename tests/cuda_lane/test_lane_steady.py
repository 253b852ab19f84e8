"""What a steady step on NCCL asks of the host, and what happens when ranks leave the routine."""

import gc
from functools import partial
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import LOCO, Stack, config, sgd
from ranks import Log
from stand_in import counting

from zeropp import torch_private
from zeropp.comm import launch_order
from zeropp.comm.ballots import Ballots
from zeropp.comm.control import Control
from zeropp.errors import RankError
from zeropp.training import batcher

BF16 = {"bf16": {"enabled": True}}
NODES = {"ranks_per_node": 2}
HPZ = {"zero_hpz_partition_size": 2}
CPU = {"device": "cpu"}


def count_a_steady_step(make, settings, optimizer=oracle.adamw):
    """Waits for the device, messages between hosts, and collectives."""
    engine = oracle.start(make, settings, optimizer)
    oracle.advance(engine, range(3))  # the first learns to prefetch, and the second repeats
    batch = oracle.draw(engine, 3, dist.get_rank())
    with (
        mock.patch.object(Control, "exchange", autospec=True, side_effect=Control.exchange) as talk,
        mock.patch.object(Ballots, "hold", autospec=True, side_effect=Ballots.hold) as ballot,
        counting() as counts,
    ):
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(batch))
            engine.step()
    assert engine.was_step_applied()
    rounds = (dist.get_world_size() - 1).bit_length()  # a ballot counts as an agreement's rounds
    return counts.host_waits, talk.call_count + rounds * ballot.call_count, counts.collectives


MODES = {
    "stage 0": config(0),
    "stage 1, accumulating": config(1, 3, clip=1.0),
    "stage 2, fp16": config(2, fp16={"enabled": True, "initial_scale_power": 4}),
    "stage 2, offload": config(2, zero={"offload_optimizer": CPU}, **BF16),
    "stage 3": config(3, 2, clip=1.0),
    "stage 3, autocast": config(3, torch_autocast={"enabled": True}),
    "stage 3, offload": config(3, zero={"offload_optimizer": CPU, "offload_param": CPU}, **BF16),
    "stage 3, weights offloaded": config(3, zero={"offload_param": CPU}, **BF16),
    "ZeRO++": config(3, zero=LOCO | HPZ | {"zero_quantized_weights": True}, zeropp=NODES, **BF16),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_step_waits_for_the_device_once_and_for_hosts_a_few_times(ranks, mode):
    settings, size = MODES[mode], 4 if "++" in mode else 2
    make = partial(Stack, recompute="plain")
    for waits, exchanges, _ in ranks.run(size, count_a_steady_step, make, settings):
        assert waits == 1
        # Ranks meet to end each backward, to start each forward at stage 3, and to begin the
        # step. An offloaded norm adds one more, and a length and a value.
        passes = 1 + (settings["zero_optimization"]["stage"] == 3)
        agreements = passes * settings["gradient_accumulation_steps"] + 1
        assert exchanges <= (agreements + 3 * (", offload" in mode)) * (size.bit_length() - 1)


@pytest.mark.parametrize(("name", "stage"), [("Muon", 3), ("Lamb", 2)])
def test_owners_add_no_wait_and_no_talk(ranks, name, stage):
    settings = config(stage, clip=1.0, zeropp=NODES, optimizer={"type": name}, **BF16)
    adam = ranks.run(4, count_a_steady_step, Stack, settings)
    owned = ranks.run(4, count_a_steady_step, Stack, settings, oracle.configured)
    assert [counts[:2] for counts in owned] == [counts[:2] for counts in adam]


@pytest.mark.parametrize(("stage", "exchanges"), [(2, 2), (3, 3)])
def test_hosts_talk_no_more_with_64_units_than_with_4(ranks, stage, exchanges):
    few, many = (
        ranks.run(2, count_a_steady_step, partial(Stack, depth), config(stage))[0]
        for depth in (3, 63)
    )
    assert many[:2] == few[:2] == (1, exchanges) and many[2] > 5 * few[2]


def test_the_rounds_of_a_step_grow_with_the_logarithm_of_the_ranks(ranks):
    found = {n: ranks.run(n, count_a_steady_step, Stack, config(3))[0][1] for n in (2, 3, 4)}
    assert found == {2: 3, 3: 6, 4: 6}


def count_without_batches(*args):
    with mock.patch.object(batcher, "_ENOUGH_VALUES", 0):
        return count_a_steady_step(*args)


@pytest.mark.parametrize(("stage", "zero"), [(2, {}), (2, LOCO), (3, {})])
def test_small_buckets_share_their_collectives(ranks, stage, zero):
    make, settings = partial(Stack, 8, oracle.Adapted), config(stage, zero=zero)
    merged = ranks.run(2, count_a_steady_step, make, settings)[0][2]
    apart = ranks.run(2, count_without_batches, make, settings)[0][2]
    # Nine trained buckets are reduced. At stage 2 they are published, and at stage 3 each unit is
    # gathered by one call, though it has two buckets: nine in forward, and seven more in backward.
    weights, norm = ((9, 1) if stage == 2 else (16, 16)), 1
    assert (apart, merged) == (9 + weights[0] + norm, 1 + weights[1] + norm)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_flat_collectives_are_half_as_many_and_keep_each_ranks_shard(ranks, stage):
    flat, by_hops = (
        config(stage, clip=0.5, zeropp=NODES | {"flat_collectives": on}) for on in (True, False)
    )
    one, two = (ranks.run(4, count_a_steady_step, Stack, each)[0][2] for each in (flat, by_hops))
    assert 2 * one == two
    expected = oracle.train_plain(Stack, 4, flat, sgd)
    oracle.assert_same(ranks.run(4, oracle.train_sharded, Stack, flat, sgd), expected)
    for ours, theirs in zip(*(ranks.run(4, shards_and_bytes, each) for each in (flat, by_hops))):
        torch.testing.assert_close(ours, theirs)


class Branching(Stack):
    """The second node, which draws micro-batches 4 to 7, leaves out a block."""

    def batch(self, generator):
        self.first = generator.initial_seed() % 1000 // 4
        return super().batch(generator)

    def run(self, x):
        for block in self.blocks[self.first :]:
            x = block(x)
        return x


def test_nodes_take_one_route_though_only_some_have_a_sum_waiting(ranks):
    settings = config(2, 2, zeropp=NODES | {"flat_collectives": True, "cross_node_every": "step"})
    oracle.check(ranks, 4, Branching, settings, optimizer=sgd)


def shards_and_bytes(settings):
    engine = oracle.start(Stack, settings, sgd)
    oracle.advance(engine, range(1))
    sent = [engine.stats()[key] for key in ("bytes_inside_node", "bytes_across_nodes")]
    return [bucket.shard().cpu() for bucket in engine._runtime.model.buckets], sent


def queues_in_backward():
    """For gathers and for reductions: the streams and the communicators that they used."""
    engine = oracle.start(Stack, config(3, zero=HPZ, zeropp=NODES))
    oracle.advance(engine, range(1))
    loss, used = engine(oracle.draw(engine, 1, 0)), {"all_gather": set(), "reduce_scatter": set()}

    def noting(name):
        def note(group, *tensors, launch=getattr(torch_private, name)):  # noqa: B008
            used[name] |= {torch.cuda.current_stream().cuda_stream, group.group_name}
            launch(group, *tensors)

        return note

    with mock.patch.multiple(torch_private, **{name: noting(name) for name in used}):
        engine.backward(loss)
    return used["all_gather"], used["reduce_scatter"]


def test_gathers_inside_a_node_share_no_queue_with_reductions(ranks):
    for gathers, reductions in ranks.run(4, queues_in_backward):
        assert (len(gathers), len(reductions)) == (2, 4) and not gathers & reductions


def queues_if_rank_3_is_unordered():
    with mock.patch.object(launch_order, "is_ordered", lambda: dist.get_rank() != 3), Log() as log:
        return *queues_in_backward(), log.text


def test_one_rank_whose_launches_are_unordered_puts_all_on_one_stream(ranks):
    results = ranks.run(4, queues_if_rank_3_is_unordered)
    for gathers, reductions, _ in results:
        assert len(gathers) == 2 and gathers < reductions
    assert "set NCCL_LAUNCH_ORDER_IMPLICIT=1 on every rank" in results[0][2]


def step_beside_queued_jobs():
    engine = oracle.start(Stack, config(3, zero=HPZ, zeropp=NODES), sgd)
    engine.backward(engine(oracle.draw(engine, 0, 0)))
    for param in engine.parameters():
        param.grad = None  # zeroes its sum, by a job on the second track
    engine.step()
    return engine.get_global_grad_norm()


def test_the_step_follows_both_tracks(ranks):
    assert ranks.run(4, step_beside_queued_jobs) == [0.0] * 4


def drop_an_engine_whose_jobs_are_queued():
    engine = oracle.start(Stack, config(3))
    model = engine._runtime.model
    master = model.buckets[0].shard()
    model.mesh.submit_local(master.sum)
    size, address = master.nbytes, master.data_ptr()
    del engine, model, master
    gc.collect()
    taken = [torch.zeros(size, dtype=torch.uint8, device="cuda") for _ in range(1000)]
    return any(0 <= each.data_ptr() - address < size for each in taken)


def test_a_dropped_engines_memory_is_not_reused_under_its_jobs(ranks):
    """The memory is reused, and the stand-in reports a race unless that waits for the job."""
    ranks.stop()  # or the allocator has other free blocks to give out first
    assert ranks.run(2, drop_an_engine_whose_jobs_are_queued) == [True, True]


class Skipping(Stack):
    """All ranks leave out a block in some steps."""

    def run(self, x):
        for index, block in enumerate(self.blocks):
            if (self.step_number, index) not in [(3, 1), (4, 1), (6, 0)]:
                x = block(x)
        return x


def evaluate(model, step):
    if step in (2, 5):
        with torch.no_grad():
            model(oracle.draw(model, 9, 0))


def depart_alike(settings):
    engine = oracle.start(Skipping, settings, sgd)
    return oracle.advance(engine, range(8), between=evaluate), oracle.weights(engine)


@pytest.mark.parametrize(("size", "stage", "zero"), [(2, 2, {}), (2, 3, {}), (4, 3, HPZ)])
def test_ranks_that_leave_the_routine_alike_go_on(ranks, size, stage, zero):
    settings = config(stage, zero=zero, zeropp=NODES)
    expected = oracle.train_plain(Skipping, size, settings, sgd, 8)
    oracle.assert_same(ranks.run(size, depart_alike, settings), expected)


def collectives_before_and_after_freezing():
    engine = oracle.start(Stack, config(2))
    found = []
    for step in range(7):
        engine.module.blocks[1].requires_grad_(step < 3)
        with counting() as counts:
            oracle.advance(engine, [step])
        found.append(counts.collectives)
    return found[2], found[6]


def test_a_bucket_that_no_longer_gets_gradients_stops_travelling(ranks):
    for before, after in ranks.run(2, collectives_before_and_after_freezing):
        assert after == before - 2  # its reduction, and its weights


def evaluate_on_one_node():
    engine = oracle.start(Stack, config(3, zero=HPZ, zeropp=NODES), sgd)

    def evaluate_unevenly(*_):
        with torch.no_grad():
            for _ in range(1 + dist.get_rank() // 2):  # the first brings the replicas up to date
                engine(oracle.draw(engine, 9, 0))

    return oracle.advance(engine, range(3), between=evaluate_unevenly), oracle.weights(engine)


def test_nodes_may_differ_in_the_calls_that_stay_inside_them(ranks):
    oracle.assert_same(
        ranks.run(4, evaluate_on_one_node), oracle.train_plain(Stack, 4, config(3), sgd)
    )


def evaluate_one_batch_more(settings):
    engine = oracle.start(Stack, settings)
    batch = oracle.draw(engine, 0, 0)
    with torch.no_grad():
        losses = [engine(batch).item() for _ in range(4 + dist.get_rank() % 2)]
    dist.barrier()
    return losses


@pytest.mark.parametrize(("size", "zero"), [(2, {}), (4, HPZ)])
def test_a_forward_that_the_others_never_joined_gives_the_same_result(ranks, size, zero):
    found = ranks.run(size, evaluate_one_batch_more, config(3, zero=zero, zeropp=NODES))
    assert found == [found[0][:1] * (4 + rank % 2) for rank in range(size)]


class Swapping(Stack):
    """Blocks are of one size, so NCCL itself would notice nothing."""

    def batch(self, generator):
        self.rank = generator.initial_seed() % 1000
        return super().batch(generator)

    def run(self, x):
        blocks = list(self.blocks)
        if (self.step_number, self.rank) == (3, 1):
            blocks[1], blocks[2] = blocks[2], blocks[1]
        for block in blocks:
            x = block(x)
        return x


def train_swapping(settings):
    engine = oracle.start(partial(Swapping, 6), settings, sgd)
    return oracle.advance(engine, range(5)), oracle.weights(engine)


@pytest.mark.parametrize("size", [2, 4])
def test_a_rank_may_leave_the_routine_while_the_others_launch_ahead(ranks, size):
    settings = config(3, zeropp=NODES)
    expected = oracle.train_plain(partial(Swapping, 6), size, settings, sgd, 5)
    oracle.assert_same(ranks.run(size, train_swapping, settings), expected)


def skip_one_backward(settings):
    engine = oracle.start(partial(Stack, 6), settings)
    oracle.advance(engine, range(3))
    with pytest.raises(RankError) as error:
        loss = engine(oracle.draw(engine, 3, dist.get_rank()))
        if dist.get_rank() != 1:
            engine.backward(loss)
        engine.step()
    return str(error.value), engine.global_steps


@pytest.mark.parametrize(("size", "stage"), [(2, 2), (4, 2), (4, 3)])
def test_a_rank_that_skips_a_backward_stops_all_before_the_update(ranks, size, stage):
    """By then the others have launched reductions on a guess, and wait for those in NCCL."""
    results = ranks.run(size, skip_one_backward, config(stage, zeropp=NODES))
    ranks.stop()
    for message, steps in results:
        assert steps == 3 and "Ranks disagree" in message and "rank 1: waiting to step" in message
