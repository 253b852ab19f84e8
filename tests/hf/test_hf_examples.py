"""The examples that need Hugging Face. test_hf_launch.py runs the third."""

import contextlib
import io
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
from hf_runs import start_afresh

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


def run_example(name, folder, flags):
    start_afresh()
    before = os.getcwd()
    os.chdir(folder)
    try:
        printed = io.StringIO()
        with mock.patch.object(sys, "argv", [name, *flags]), contextlib.redirect_stdout(printed):
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    finally:
        os.chdir(before)
    return printed.getvalue()


@pytest.mark.parametrize(
    ("name", "saved"),
    [("accelerate_loop", "latest"), ("trainer_lora", "adapter_model.safetensors")],
)
def test_examples_learn_and_save(pair, pretrained, tmp_path, name, saved):
    printed = pair.run(run_example, f"{name}.py", tmp_path, ["--model", str(pretrained)])[0]
    losses = [float(loss) for loss in re.findall(r"\bloss[': ]+([\d.]+)", printed)]
    assert len(losses) == 4 and losses[-1] < losses[0]
    assert (tmp_path / "output" / name / saved).exists()
