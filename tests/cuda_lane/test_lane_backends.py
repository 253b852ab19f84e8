"""What zeropp asks of torch's two NCCL back ends: cards, groups, launches and connections."""

import os
import subprocess
import sys
from functools import partial
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import LOCO, Stack, config, sgd
from ranks import Log, Ranks
from stand_in import counting

import zeropp
from zeropp import torch_private
from zeropp.comm import packing

BF16 = {"bf16": {"enabled": True}}
NODES = {"ranks_per_node": 2}


ADAPTED = partial(Stack, 8, oracle.Adapted)


def launches_of_a_steady_step(settings):
    engine = oracle.start(ADAPTED, settings)
    oracle.advance(engine, range(3))
    with counting() as counts:
        oracle.advance(engine, [3])
    group = engine._manager.mesh.links[0]._group
    return type(group._get_backend(engine.device)).__name__, counts.collectives


@pytest.mark.skipif(
    not ("2.14" <= torch.__version__ < "2.16"), reason="only these releases have both back ends"
)
def test_the_new_back_end_makes_as_few_launches_as_the_old():
    # One call reduces all nine trained buckets, and one gathers the norm. Weights take one call at
    # stage 2, and at stage 3 one for each unit: nine in forward, and seven more in backward.
    cases = [(config(2), 3), (config(2, **BF16), 3), (config(2, zero=LOCO), 3), (config(3), 18)]
    for switch, name in (("0", "ProcessGroupNCCL"), ("1", "ProcessGroupNCCL2")):
        pool = Ranks(TORCH_DIST_USE_NCCL2=switch)
        try:
            for settings, launches in cases:
                assert pool.run(2, launches_of_a_steady_step, settings) == [(name, launches)] * 2
        finally:
            pool.stop()


def train_with_large_buckets(settings):
    with mock.patch.object(packing, "_ALONE_FROM_BYTES", 20_000):
        return oracle.train_sharded(ADAPTED, settings, sgd), launches_of_a_steady_step(settings)[1]


def test_a_large_bucket_is_not_copied_to_share_a_launch(ranks):
    results, launches = zip(*ranks.run(2, train_with_large_buckets, config(3)))
    oracle.assert_same(results, oracle.train_plain(ADAPTED, 2, config(3), sgd))
    assert launches == (18 + 15,) * 2  # each block is gathered twice, but the last


def unordered_launches():
    engine = oracle.start(Stack, config(3, zero={"zero_hpz_partition_size": 2}, zeropp=NODES))
    with counting() as counts:
        oracle.advance(engine, range(2))
    return engine._manager.mesh.gradient_links is not None, counts.unordered_collectives


@pytest.mark.parametrize(("switch", "two_tracks"), [("1", True), ("0", False)])
def test_either_nccl_or_one_stream_orders_all_launches(switch, two_tracks):
    pool = Ranks(NCCL_LAUNCH_ORDER_IMPLICIT=switch)
    try:
        assert pool.run(4, unordered_launches) == [(two_tracks, 0)] * 4
    finally:
        pool.stop()


def links_with_pairs(settings, optimizer):
    """For the hops, and then any second communicator: after `initialize`, and after a step."""
    engine = oracle.start(Stack, settings, optimizer)
    mesh = engine._manager.mesh
    links = dict.fromkeys([*mesh.links, *(mesh.gradient_links or ())])
    found = [[link._shared_group.has_pairs for link in links]]
    oracle.advance(engine, range(1))
    return *found, [link._shared_group.has_pairs for link in links]


def all_to_alls_of_initialize():
    with mock.patch.object(torch_private, "all_to_all") as sent:
        with zeropp.zero.Init():
            model = Stack()
        zeropp.initialize(model=model, config=config(3, zeropp=NODES, **BF16))
        oracle.advance(oracle.start(Stack, config(3, zeropp=NODES)), range(1))
    return sent.call_count


def in_a_new_group(function, *args, **options):
    """Communicators last as long as the default process group, so start it again."""
    name = [os.path.join(os.environ["CUDA_LANE_RUN"], os.urandom(8).hex())]
    dist.broadcast_object_list(name)
    place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    dist.destroy_process_group()
    dist.init_process_group("nccl", f"file://{name[0]}", **place, **options)
    return function(*args)


def test_inference_and_fp32_training_connect_no_pairs(ranks):
    assert ranks.run(4, in_a_new_group, all_to_alls_of_initialize) == [0] * 4


@pytest.mark.parametrize(
    ("settings", "at_first", "in_the_end"),
    [
        (config(3, zeropp=NODES, **BF16), [True, True], None),
        (config(3, zeropp=NODES, communication_data_type="fp32", **BF16), [False, False], None),
        (config(3, zeropp=NODES | {"flat_bf16_sums": True}, **BF16), [False, False], None),
        (config(2, zero=LOCO, zeropp=NODES | {"intra_node_bits": "exact"}), [False, True], None),
        (
            config(3, zero={"zero_hpz_partition_size": 2}, zeropp=NODES, **BF16),
            [False, True, True],
            None,
        ),
        (config(2, zeropp=NODES, optimizer={"type": "Muon"}), [False, False], [True, True]),
    ],
    ids=["bf16", "fp32 wire", "flat bf16", "LoCo across nodes", "hpZ", "owners"],
)
def test_only_links_that_send_point_to_point_connect_pairs(ranks, settings, at_first, in_the_end):
    optimizer = oracle.configured if "optimizer" in settings else sgd
    for first, last in ranks.run(4, in_a_new_group, links_with_pairs, settings, optimizer):
        assert last == (in_the_end or at_first) and (in_the_end or first == at_first)


def reductions_and_result(settings):
    with (
        mock.patch.object(
            torch_private, "reduce_scatter", wraps=torch_private.reduce_scatter
        ) as summed,
        Log() as log,
    ):
        norms, _ = oracle.train_sharded(Stack, settings, sgd)
    return (
        {(call.args[0].size(), call.args[1].dtype) for call in summed.mock_calls},
        norms,
        log.text,
    )


def test_nccl_adds_bf16_only_if_asked_and_then_in_one_call(ranks):
    def train(precision=BF16, **ours):
        return ranks.run(4, reductions_and_result, config(3, zeropp=NODES | ours, **precision))[0]

    by_hops, flat = train(flat_collectives=True), train(flat_bf16_sums=True)
    assert (by_hops[0], flat[0]) == (set(), {(4, torch.bfloat16)})
    assert flat[1] == pytest.approx(by_hops[1], rel=2**-6) and "flat_bf16_sums" not in flat[2]
    fp16 = train({"fp16": {"enabled": True, "initial_scale_power": 4}}, flat_bf16_sums=True)
    assert fp16[0] == set() and "gradients do not travel in bf16" in fp16[2]


def train_on_a_bound_default_group(settings):
    def train():
        with counting() as counts:
            return oracle.train_sharded(Stack, settings, sgd), counts

    card = torch.device("cuda", dist.get_rank())
    result, counts = in_a_new_group(train, device_id=card)
    return result, counts.communicators


def test_groups_that_are_splits_keep_their_members_and_order(ranks):
    """The flat link numbers its ranks 0, 2, 1, 3."""
    settings = config(3, zeropp=NODES | {"flat_collectives": True})
    results, made = zip(*ranks.run(4, train_on_a_bound_default_group, settings))
    ranks.stop()
    oracle.assert_same(results, oracle.train_plain(Stack, 4, settings, sgd))
    assert made == (3,) * 4


def start_on_another_card():
    card = torch.device("cuda", dist.get_rank() + 2)
    in_a_new_group(oracle.start, Stack, config(3), device_id=card)


def test_a_default_group_on_another_card_is_named(ranks):
    message = ranks.attempt(2, start_on_another_card)[0].message
    assert "trains on cuda:0, but torch.distributed was started on cuda:2" in message


TASK = """
import os, torch, torch.distributed as dist, zeropp
from unittest import mock
from zeropp.comm.launch_order import VARIABLE, is_ordered

def start(*args, start=dist.init_process_group, **options):
    print(os.environ.get(VARIABLE))
    start(*args, **options)

with mock.patch.object(dist, "init_process_group", start):
    zeropp.init_distributed()
values = torch.ones(1, device="cuda")
dist.all_reduce(values)
print(values.device, dist.group.WORLD.bound_device_id or values.device, is_ordered())
dist.destroy_process_group()
"""


def test_a_task_of_a_sweep_starts_nccl_in_order_and_on_its_own_card():
    task = {k: v for k, v in os.environ.items() if not k.startswith(("NCCL_LAUNCH", "LOCAL_RANK"))}
    said = subprocess.check_output(
        [sys.executable, "-c", TASK], env=task | {"SLURM_LOCALID": "2"}, text=True
    )
    assert said.split() == ["1", "cuda:2", "cuda:2", "True"]
