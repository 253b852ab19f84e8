"""Released checkpoints kept no weights in fp32 among 16-bit ones, and must still resume."""

import json
from unittest import mock

import oracle
import pytest
import torch
from lossy_fixtures import CASES, FOLDER, resume
from ranks import Log


def resume_with_a_list(name, keep):
    """The model of a released checkpoint, had its class asked for some weights in fp32."""
    listed = mock.patch.object(
        oracle.Portable, "_keep_in_fp32_modules_strict", ["bias"], create=True
    )
    settings = mock.patch.dict(CASES[name][1], data_types={"keep_in_fp32_modules": keep})
    with listed, settings, Log() as log:
        return resume(name), log.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="the hashes are of CPU ranks and gloo's sums")
@pytest.mark.parametrize("name", ["loco-stage2-fp16", "deltas-stage2"])
def test_a_checkpoint_from_before_weights_stayed_in_fp32(ranks, name):
    expected = json.loads((FOLDER / name / "expected.json").read_text())
    resumed, said = ranks.run(2, resume_with_a_list, name, [])[0]
    assert resumed == expected and "restart from zero" not in said
    assert "keep_in_fp32_modules to []" in ranks.run(2, resume_with_a_list, name, "auto")[0][1]
