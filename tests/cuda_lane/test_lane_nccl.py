"""The stand-in's NCCL queues its calls, and moves real data with NCCL's arithmetic."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import wait as wait_for_all

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks
from stand_in import counting, running_ahead, take_faults


def row_of(rank, size):
    return torch.arange(2.0 * size) + 100 * rank


def call_each_collective():
    assert dist.get_backend() == "nccl"
    rank, size = dist.get_rank(), dist.get_world_size()
    own = row_of(rank, size).cuda()
    out = {name: own.clone() for name in ("sum", "max", "broadcast", "exchange", "ring")}
    out |= {"gather": own.new_empty(size * len(own)), "scatter": own.new_empty(2)}
    out["uneven"] = own.new_empty(size - 1)
    dist.all_reduce(out["sum"])
    dist.all_reduce(out["max"], dist.ReduceOp.MAX)
    dist.broadcast(out["broadcast"], size - 1)
    dist.all_gather_into_tensor(out["gather"], own)
    dist.reduce_scatter_tensor(out["scatter"], own)
    dist.all_to_all_single(out["exchange"], own)
    counts = [int(peer != rank) for peer in range(size)]
    dist.all_to_all_single(out["uneven"], own.new_full((size - 1,), rank), counts, counts)
    send = dist.P2POp(dist.isend, own, (rank + 1) % size)
    receive = dist.P2POp(dist.irecv, out["ring"], (rank - 1) % size)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    return {name: tensor.cpu() for name, tensor in out.items()}


@pytest.mark.parametrize("size", [2, 3])
def test_each_collective_moves_the_right_values(ranks, size):
    rows = torch.stack([row_of(rank, size) for rank in range(size)])
    for rank, found in enumerate(ranks.run(size, call_each_collective)):
        mine = rows[:, 2 * rank : 2 * rank + 2]
        expected = {
            "sum": rows.sum(0),
            "max": rows[-1],
            "broadcast": rows[-1],
            "gather": rows.flatten(),
            "scatter": mine.sum(0),
            "exchange": mine.flatten(),
            "uneven": torch.tensor([float(peer) for peer in range(size) if peer != rank]),
            "ring": rows[rank - 1],
        }
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def reduce_one(values, dtype, op):
    value = torch.tensor(values[dist.get_rank()], dtype=dtype, device="cuda")
    dist.all_reduce(value, getattr(dist.ReduceOp, op))
    return value.item()


@pytest.mark.parametrize(
    ("values", "dtype", "op", "expected"),
    [
        ([40_000, 40_000, 0], torch.float16, "SUM", math.inf),
        ([40_000, 40_000, 0], torch.float32, "SUM", 80_000),
        ([49_152, 49_152, 49_152], torch.float16, "AVG", 49_152),
        ([1, 256, 1], torch.bfloat16, "SUM", 256),  # 257 is rounded down, twice
    ],
)
def test_sums_are_rounded_to_the_wires_type(ranks, values, dtype, op, expected):
    assert ranks.run(3, reduce_one, values, dtype, op) == [pytest.approx(expected, rel=1e-3)] * 3


def read_before_waiting():
    values = torch.ones(4, device="cuda")
    work = dist.all_reduce(values, async_op=True)
    values.sum()
    work.wait()


def test_reading_a_result_before_waiting_for_it_is_a_race(ranks):
    ranks.run(2, read_before_waiting)
    assert "a read by sum on stream 0 races a write by ncclAllReduce" in take_faults()


def connected(backend="nccl"):
    group = dist.new_group(backend=backend)
    dist.all_reduce(torch.ones(1, device="cuda" if backend == "nccl" else "cpu"), group=group)
    torch.cuda.synchronize()
    return group


def queue_before_the_peer_comes():
    group, hosts = connected(), connected("gloo")
    values, other = torch.ones(4, device="cuda"), torch.ones(4, device="cuda")
    if dist.get_rank() == 1:
        dist.barrier(hosts)
    before = torch.cuda.current_stream().record_event()
    dist.all_reduce(values, group=group)
    dist.all_reduce(values, group=group)  # its input is the first one's output
    other.mul_(2)
    after, behind, apart = torch.cuda.Event(), torch.cuda.Stream(), torch.cuda.Stream()
    after.record()
    behind.wait_event(after)
    ready = [each.query() for each in (before, apart, after, behind, torch.cuda.current_stream())]
    if dist.get_rank() == 0:
        dist.barrier(hosts)
    return ready, (values + other).tolist(), after.query()


def test_a_call_returns_before_its_peer_comes_and_holds_back_what_follows(ranks):
    found = ranks.run(2, queue_before_the_peer_comes)[0]
    assert found == ([True, True, False, False, False], [6.0] * 4, True)


WAITS = {
    "stream": lambda _: torch.cuda.current_stream().synchronize(),
    "event": lambda _: torch.cuda.current_stream().record_event().synchronize(),
    "card": lambda _: torch.cuda.synchronize(),
    "copy": lambda values: values.cpu(),
    "kernel": lambda values: values.neg(),
}


def abort_what_the_peer_never_joins():
    group, hosts = connected(), connected("gloo")
    if dist.get_rank() == 0:
        values = torch.ones(4, device="cuda")
        dist.all_reduce(values, group=group)
        with running_ahead():
            values.sum()
        with ThreadPoolExecutor(len(WAITS)) as threads:
            waits = [threads.submit(wait, values) for wait in WAITS.values()]
            ended_early = wait_for_all(waits, timeout=0.3).done
            group.abort()
        assert not ended_early and not any(each.exception() for each in waits)
        assert values.tolist() == [1.0] * 4
    dist.barrier(hosts)


def test_each_wait_blocks_until_an_abort_frees_it(ranks):
    ranks.run(2, abort_what_the_peer_never_joins)
    ranks.stop()


def lose_a_peer(hosts):
    os.environ["NCCL_HOSTID"] = hosts[dist.get_rank()]
    group = connected()
    if dist.get_rank() == 1:
        os._exit(1)
    work = dist.all_reduce(torch.ones(4, device="cuda"), group=group, async_op=True)
    for _ in range(3000 if hosts == "ab" else 50):
        if work.is_completed():  # torch's word for a call that has ended, or has an error
            return "error"
        time.sleep(0.01)
    return "silence"


@pytest.mark.parametrize(("hosts", "sign"), [("aa", "silence"), ("ab", "error")])
def test_a_dead_peer_shows_only_over_the_network(hosts, sign):
    ranks = Ranks(TORCH_NCCL_ASYNC_ERROR_HANDLING="0", TORCH_DIST_USE_NCCL2="0")
    assert ranks.attempt(2, lose_a_peer, hosts)[0] == sign


def launch_on_two_communicators(crossed):
    groups = [connected(), connected()]
    values = [torch.ones(4, device="cuda") for _ in groups]
    order = (1, 0) if crossed and dist.get_rank() else (0, 1)
    with counting() as counts:
        works = [dist.all_reduce(values[n], group=groups[n], async_op=True) for n in order]
    for work in works:
        work.wait()
    return torch.cat(values).tolist(), counts.unordered_collectives


@pytest.mark.parametrize("implicit", [0, 1])
def test_two_communicators_need_one_order(implicit):
    ranks = Ranks(NCCL_LAUNCH_ORDER_IMPLICIT=str(implicit))
    try:
        assert ranks.run(2, launch_on_two_communicators, False) == [([2.0] * 8, 1 - implicit)] * 2
        assert take_faults() == ""
        ranks.run(2, launch_on_two_communicators, True)
    finally:
        ranks.stop()
    assert "in opposite orders, which can deadlock" in take_faults()


def disagree_on_the_size():
    dist.all_reduce(torch.ones(4 + dist.get_rank(), device="cuda"))
    torch.cuda.synchronize()


def test_mismatched_calls_are_a_fault(ranks):
    ranks.attempt(2, disagree_on_the_size)
    ranks.stop()
    assert "ncclAllReduce(4 float32, sum) here, but ncclAllReduce(5 float32" in take_faults()


def share_a_card():
    dist.all_reduce(torch.ones(4, device="cuda:0"))


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="the ranks are connected already")
def test_two_ranks_on_one_card_are_refused(ranks):
    ranks.stop()
    assert "invalid usage" in ranks.attempt(2, share_a_card)[0].message
