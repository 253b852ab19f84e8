"""Checkpoints of every format resume with LoCo's errors, replicas and 8-bit frozen weights."""

import json

import pytest
import torch
from lossy_fixtures import CASES, FOLDER, resume


@pytest.mark.skipif(torch.cuda.is_available(), reason="the hashes are of CPU ranks and gloo's sums")
@pytest.mark.parametrize("name", CASES)
def test_a_released_checkpoint_resumes_bit_for_bit(ranks, name):
    size, expected = CASES[name][0], json.loads((FOLDER / name / "expected.json").read_text())
    assert ranks.run(size, resume, name) == [expected] * size
