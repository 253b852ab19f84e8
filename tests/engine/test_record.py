"""Every mode gives the weights that the first release gave, bit for bit, and sends as much.

One line differs from that release on purpose, in its masters: under hpZ with 8-bit weights, the
forward after an edit sees the edited values exactly, where the release rounded them to 8 bits.
The lines that have both `own-optimizer` and `skip` differ in their bytes: an unknown optimizer may
move a weight that got no gradient, so that weight is sent too. So do those with `edit` at stage 3,
where only the edited parameters are gathered. Those that send 2 or 3 bits differ in their weights,
since the encoders rotate in integers, which rounds differently.
"""

import json

import pytest
import torch
from recorded_runs import ALL_RUNS, RECORD, measure
from sweeps import grouped

pytestmark = pytest.mark.slow


def each_mode_once():
    """On one of its layouts, which take turns."""
    modes = grouped(ALL_RUNS, lambda run: run.words)
    return [str(runs[number % len(runs)]) for number, runs in enumerate(modes)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the record is of CPU ranks and gloo's sums")
@pytest.mark.parametrize("run", ALL_RUNS, ids=str)
@pytest.mark.sample(*each_mode_once())
def test_weights_and_bytes_match_the_record(ranks, run):
    assert measure(ranks, run) == json.loads(RECORD.read_text())[str(run)]
