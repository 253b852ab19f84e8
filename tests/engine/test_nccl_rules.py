"""The rules around NCCL that need no GPU to check: aborts, launch order, packing and ROCm."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import Log

import zeropp
from zeropp.comm import launch_order, nccl, packing
from zeropp.comm.job_queue import ThreadQueue
from zeropp.errors import RankError, UsageError


def group(abort):
    return SimpleNamespace(group=SimpleNamespace(abort=abort))


def test_aborts_that_wait_for_each_other_all_end():
    meeting, ended = threading.Barrier(3, timeout=60), []
    nccl.abort([group(lambda: ended.append(meeting.wait()))] * 3)
    assert sorted(ended) == [0, 1, 2]


def test_a_failed_abort_stops_no_other_and_hides_no_error():
    ended, queue, cause = [], ThreadQueue(), RankError("the cause")
    queue.on_failure = lambda: nccl.abort(
        [group(lambda: None.gone), group(lambda: ended.append(1))]
    )
    with Log() as log:
        queue.fail(cause)
    queue.close()
    assert (ended, queue.failure) == ([1], cause) and "could not be aborted" in log.text


@pytest.mark.parametrize(
    ("given", "started", "version", "left", "ordered"),
    [
        (None, False, (2, 26, 2), "1", True),
        (None, True, (2, 30, 7), None, False),
        ("1", True, (2, 30, 7), "1", True),
        ("0", False, (2, 30, 7), "0", False),
        (None, False, (2, 25, 1), "1", False),
    ],
)
def test_launches_count_as_ordered_only_if_nccl_read_the_switch(
    monkeypatch, given, started, version, left, ordered
):
    monkeypatch.setattr(os, "environ", {launch_order.VARIABLE: given} if given else {})
    monkeypatch.setattr(dist, "is_initialized", lambda: started)
    monkeypatch.setattr("torch.cuda.nccl.version", lambda: version)
    monkeypatch.setattr(launch_order, "ask_for_order", launch_order.ask_for_order.__wrapped__)
    assert (launch_order.is_ordered(), os.environ.get(launch_order.VARIABLE)) == (ordered, left)


@pytest.mark.parametrize(("alone_from", "gathers", "sums"), [(1, 4, 4), (100, 2, 3), (999, 1, 2)])
def test_packed_calls_give_what_each_would_alone(monkeypatch, alone_from, gathers, sums):
    """Three ranks are played by one whose peers hold the same values."""
    monkeypatch.setattr(packing, "_ALONE_FROM_BYTES", alone_from)
    kinds = [(3, torch.bfloat16), (2, torch.float32), (20, torch.float32), (5, torch.bfloat16)]
    terms = [torch.arange(3 * size, dtype=dtype) + size for size, dtype in kinds]
    launches = []

    def gather(whole, own):
        launches.append(whole.copy_(own.repeat(3)))

    def add(total, values):
        launches.append(total.copy_(values.view(3, -1)[1] * 3))

    owns, wholes = [each.chunk(3)[1] for each in terms], [torch.zeros_like(each) for each in terms]
    packing.all_gather(gather, list(zip(wholes, owns)), 3)
    assert len(launches) == gathers and all(map(torch.equal, wholes, (x.repeat(3) for x in owns)))
    totals = [torch.zeros_like(own) for own in owns]
    packing.reduce_scatter(add, list(zip(totals, terms)), 3)
    assert len(launches) == gathers + sums and all(map(torch.equal, totals, (3 * x for x in owns)))


def test_amds_cards_are_refused_before_any_rank_is_met(monkeypatch):
    monkeypatch.setattr("torch.version.hip", "7.1")
    monkeypatch.setattr("zeropp.comm.bootstrap.local_device", lambda: torch.device("cuda", 0))
    with pytest.raises(UsageError, match="built for ROCm 7.1.*DS_ACCELERATOR=cpu"):
        zeropp.init_distributed()
