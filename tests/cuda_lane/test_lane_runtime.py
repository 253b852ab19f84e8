"""The stand-in finds what it claims to find, and counts what it claims to count."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from stand_in import counting, take_faults

from zeropp.ops.adam import DeepSpeedCPUAdam, FusedAdam


def read_what_a_side_stream_wrote(order):
    values, side = torch.ones(100, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.mul_(2)
    order(side)
    return values.sum().item()


ORDERS = {
    "stream": lambda side: torch.cuda.current_stream().wait_stream(side),
    "event": lambda side: side.record_event().wait(),
    "host on the stream": lambda side: side.synchronize(),
    "host on the card": lambda side: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("order", ORDERS)
def test_each_way_of_waiting_prevents_a_race(ranks, order):
    assert ranks.run(1, ordered_by, order) == [200]
    assert take_faults() == ""


def ordered_by(order):
    return read_what_a_side_stream_wrote(ORDERS.get(order, lambda side: None))


def reuse_freed_memory():
    side = torch.cuda.Stream()
    values = torch.ones(100, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    del values  # with no record_stream
    torch.zeros(100, device="cuda")


def read_a_copy_in_flight():
    pinned = torch.nn.Parameter(torch.empty(128, pin_memory=True))
    pinned.grad = torch.empty(128, pin_memory=True)
    pinned.grad.copy_(torch.ones(128, device="cuda"), non_blocking=True)
    DeepSpeedCPUAdam([pinned]).step()


def step_on_a_side_stream():
    weights = torch.nn.Parameter(torch.ones(128, device="cuda"))
    weights.grad = torch.ones_like(weights)
    with torch.cuda.stream(torch.cuda.Stream()):
        FusedAdam([weights]).step()


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        ((ordered_by, None), r"a read by sum on stream 0 races a write by mul_ on stream \d+"),
        ((reuse_freed_memory,), r"a write by \w+ on stream 0 races a read by sum on stream \d+"),
        ((read_a_copy_in_flight,), "by zeropp's step on the host races a write by cudaMemcpyAsync"),
        (
            (step_on_a_side_stream,),
            r"by zeropp's step on stream \d+ races a write by \w+ on stream 0",
        ),
    ],
    ids=["no wait", "freed memory", "pinned memory", "our kernel"],
)
def test_a_race_is_reported_with_its_place(ranks, call, fault):
    ranks.stop()  # so that the allocator is new, and hands out the freed block next
    ranks.run(1, *call)
    ranks.stop()
    faults = take_faults()
    assert re.search(fault, faults) and "near " in faults and Path(__file__).name in faults


def capture_a_graph():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        pass


def spin():
    torch.cuda._sleep(1)


@pytest.mark.parametrize(
    ("call", "fault"),
    [(capture_a_graph, "cudaStreamBeginCapture is not"), (spin, "a kernel with no CPU twin")],
)
def test_a_call_that_is_not_modelled_fails(ranks, call, fault):
    ranks.attempt(1, call)
    ranks.stop()
    assert fault in take_faults()


def count_some_work():
    pageable, pinned = torch.ones(1000), torch.empty(250, pin_memory=True)
    torch.distributed.all_reduce(pageable.cuda())  # makes the communicator
    with counting() as counts:
        values = pageable.cuda()
        values.add_(1)
        torch.distributed.all_reduce(values)
        pinned.copy_(values[:250], non_blocking=True)
        torch.cuda.synchronize()
    return vars(counts)


def test_waits_launches_collectives_and_bytes_are_counted(ranks):
    counts = ranks.run(2, count_some_work)[0]
    expected = {"host_waits": 2, "launches": 1, "collectives": 1, "communicators": 0}
    expected |= {"to_device": 4000, "to_host": 1000, "pageable_bytes": 4000}
    assert {name: counts[name] for name in expected} == expected


def add_across_cards():
    return torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")


def test_cards_are_kept_apart(ranks):
    assert "cuda:0 and cuda:1" in ranks.attempt(1, add_across_cards)[0].message


RACY_TEST = """
import torch

def test_racy():
    values = torch.ones(3, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        values.neg_()

if __name__ == "__main__":
    test_racy()
"""


@pytest.mark.parametrize(
    ("runner", "verdict"), [([], "this run had faults"), (["-m", "pytest"], "1 failed")], ids=str
)
def test_a_race_fails_a_program_or_a_test_that_would_pass(tmp_path, runner, verdict):
    (tmp_path / "test_racy.py").write_text(RACY_TEST)
    command = [Path(__file__).with_name("run"), "--", *runner, "test_racy.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1 and verdict in run.stdout + run.stderr
    assert "a write by neg_" in run.stdout + run.stderr
