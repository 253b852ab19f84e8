"""Real programs, recorded on idle cards and replayed. tests/speed has the replay's own tests."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

BY_HAND = """
import os, simulator, torch, torch.distributed as dist

dist.init_process_group("nccl")
matrix = torch.empty(8192, 8192, dtype=torch.bfloat16, device="cuda")
gathered = matrix.new_empty(2 * 8192, 8192)
host, side = torch.empty(10**7, pin_memory=True), torch.cuda.Stream()
small = torch.empty(10**7, device="cuda")
for _ in simulator.steps():
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        host.copy_(small, non_blocking=True)
    for _ in range(1 + 2 * dist.get_rank()):
        matrix @ matrix
    dist.all_gather_into_tensor(gathered, matrix)
    gathered.mul_(0.5)
    torch.cuda.current_stream().wait_stream(side)
    small[0].item()
"""


def test_a_script_takes_the_time_that_is_worked_out_by_hand(tmp_path):
    script, trace = tmp_path / "a script.py", tmp_path / "trace.json"
    script.write_text(BY_HAND)
    options = "--ranks", "2", "--nodes", "2", "--gbit", "100", "--every-rank", "--trace", trace
    printed = subprocess.check_output(
        [sys.executable, "-m", "simulator", *options, script], text=True
    )

    matrix = 8192**2 * 2
    products, gather, scaling = 3 * 2 * 8192**3 / 650e12, matrix / 12.5e9, 4 * matrix / 3e12
    # After the host's wait, the first product is the second launch. The copy hides behind it.
    expected = 2 * 10e-6 + products + 50e-6 + gather + scaling
    assert float(re.search(r"takes (\S+) ms", printed)[1]) == pytest.approx(
        1e3 * expected, abs=2e-3
    )
    assert "AllGather of 268 MB across nodes" in printed
    copies = [e for e in json.loads(trace.read_text())["traceEvents"] if "to the host" in e["name"]]
    assert max(each["dur"] for each in copies) == pytest.approx(4e7 / 25e9 * 1e6)


ENGINES = """
import json, simulator
simulator.restart_with_recorder()
from functools import partial
from llama import SHAPES
from simulated_step import GBIT, ours, record

def simulate(contender, nodes, **rates):
    records = record(contender, SHAPES["8B"]._replace(layers=4, vocabulary=256), 4096, 2, nodes)
    timeline = simulator.replay(records, simulator.Rates(**rates))
    return timeline.seconds, timeline.idle().total()

stage_3 = partial(ours, stage=3)
print(json.dumps([
    simulate(stage_3, 1),
    simulate(partial(stage_3, zero={"prefetch_bucket_size": 0}), 1),
    simulate(partial(stage_3, shard_size="node"), 2, nvlink=25e9, network=100 * GBIT),
]))
"""
BLOCK = 2 * 218_112_000  # bytes


@pytest.fixture(scope="module")
def engines():
    benchmarks = Path(__file__).parents[1] / "benchmarks"
    return json.loads(subprocess.check_output([sys.executable, "-c", ENGINES], cwd=benchmarks))


def test_a_removed_prefetch_shows_as_idle_time(engines):
    (_, idle), (_, without_prefetch), _ = engines
    gather = BLOCK / 2 / 370e9
    # Compute must wait for the first gather and the last reduction, and for little else.
    assert 2 * gather < idle < 4 * gather
    # Three more blocks in forward, and three in backward, where a reduction is ahead of some.
    assert 6 * gather < without_prefetch - idle < 12 * gather


def test_the_network_stays_busy_while_buckets_cross_nvlink(engines):
    seconds, _ = engines[2]
    inside, across = BLOCK / 2 / 25e9, BLOCK / 12.5e9
    # Forward is four gathers. Then come four all-reduces, and only the first has to wait for its
    # block's backward and for NVLink. In turn, the three others would wait for NVLink too.
    assert 0 < seconds - 4 * inside - 4 * across < 4.5 * inside
