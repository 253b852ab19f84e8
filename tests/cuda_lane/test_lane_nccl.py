"""The stand-in's NCCL moves real data, with NCCL's arithmetic and its failures."""

import math
import os

import pytest
import torch
import torch.distributed as dist
from stand_in import take_faults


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


def lose_a_peer():
    values = torch.ones(4, device="cuda")
    dist.all_reduce(values)
    if dist.get_rank() == 1:
        os._exit(1)
    dist.all_reduce(values)


def test_a_dead_peer_is_an_error(ranks):
    assert "rank 1 exited" in ranks.attempt(2, lose_a_peer)[0].message


def disagree_on_the_size():
    dist.all_reduce(torch.ones(4 + dist.get_rank(), device="cuda"))


def test_mismatched_calls_are_a_fault(ranks):
    ranks.attempt(2, disagree_on_the_size)
    assert "ncclAllReduce(4 float32, sum) here, but ncclAllReduce(5 float32" in take_faults()


def share_a_card():
    dist.all_reduce(torch.ones(4, device="cuda:0"))


def test_two_ranks_on_one_card_are_refused(ranks):
    ranks.stop()
    assert "Duplicate GPU detected" in ranks.attempt(2, share_a_card)[0].message
