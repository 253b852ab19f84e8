"""Each part of .ci/gpu runs to its end, so that no time on a real GPU goes to fixing the script."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from wide_cases import wide_test

SCRIPT = Path(__file__).parents[2] / ".ci/gpu"

pytestmark = pytest.mark.timeout(500)


def run_part(part, folder, *options, cards="0"):
    """The exit status, the summary and the log."""
    command = [sys.executable, SCRIPT, part, folder, "--tiny", *options]
    status = subprocess.call(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": cards})
    return status, (folder / "summary.txt").read_text(), (folder / f"{part}.log").read_text()


def test_smoke_trains_the_demo_and_each_stage(tmp_path):
    status, summary, log = run_part("smoke", tmp_path)
    assert status == 0, log
    assert "1 × 1 GPU ranks" in summary and "4 passed" in log


def test_features_names_tests_that_exist(tmp_path):
    status, _, log = run_part("features", tmp_path)
    assert status == 0, log
    assert "<Function test_a_split_model_matches_one_process[" in log


@wide_test
def test_speed_times_contenders_that_learn_alike(tmp_path):
    status, summary, log = run_part("speed", tmp_path, cards="0,1")
    assert status == 0, log
    assert "of the copy" in summary
    rows = dict(re.findall(r"^((?:plain|FSDP2|zeropp).*?)  .* ([\d.]+)$", summary, re.MULTILINE))
    losses = [float(loss) for loss in rows.values()]
    assert losses == pytest.approx([float(rows["plain torch"])] * 7, abs=2e-3)


def test_suites_run_on_the_card(tmp_path):
    status, _, log = run_part("suites", tmp_path)
    assert status == 0, log
    assert re.search(r"\[cuda.* PASSED", log)


@pytest.mark.parametrize(
    ("options", "cards", "verdict"),
    [([], "", "no GPU found"), (["--seconds", "1"], "0", "OUT OF TIME")],
)
def test_no_gpu_or_no_time_is_a_failure(tmp_path, options, cards, verdict):
    status, summary, _ = run_part("smoke", tmp_path, *options, cards=cards)
    assert status == 1 and verdict in summary
