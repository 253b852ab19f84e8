"""`zeropp demo`, run as a user runs it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from zeropp.cli.demo_config import exact_twin, shown_config
from zeropp.cli.demo_model import GPT
from zeropp.cli.main import main
from zeropp.config import load_config

REAL_CONFIGS = sorted((Path(__file__).resolve().parents[2] / "shared/data/configs").glob("*.json"))
PROSE = "the quick brown fox jumps over the lazy dog while five wizards box. " * 100


def start(folder, *options):
    return subprocess.Popen(
        [sys.executable, "-m", "zeropp", "demo", "--out", str(folder / "out"), *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def figures(output, title):
    """A row's exact and quantized figures."""
    row = re.search(f"^{title}(.*)$", output, re.M)[1]
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,.]*", row)[:2]]


def living_members(session):
    """Each process of a session, with its parent."""
    members = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent, _, its_session = stat.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        if int(its_session) == session and state != "Z":
            members[int(stat.parent.name)] = int(parent)
    return members


@pytest.mark.slow
def test_trains_compares_and_leaves_a_plain_model(tmp_path):
    (tmp_path / "text").write_text(PROSE)
    demo = start(tmp_path, "--steps", "40", "--text", str(tmp_path / "text"))
    output, errors = demo.communicate()
    assert demo.returncode == 0, errors
    assert "2 × 2" in output
    assert "40/40" in errors

    first = figures(output, "held-out loss at the start")
    last = figures(output, "held-out loss at the end")
    assert first[0] == first[1] > 5
    assert max(last) < 1
    assert last[0] != last[1]
    exact_bytes, quantized_bytes = figures(output, "sent across nodes, a rank a step")
    assert 0 < quantized_bytes < 0.3 * exact_bytes
    assert re.search("^instruction set +(avx512|avx2|portable)", output, re.M)

    model = GPT()
    model.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    windows = torch.tensor(list(PROSE.encode())).unfold(0, model.context + 1, 50)
    assert model(windows[:, :-1], windows[:, 1:]).item() == pytest.approx(last[1], abs=0.05)
    assert "brown fox" in output.partition("A sample")[2]


@pytest.mark.parametrize("ending", ["ctrl-c", "demo killed", "rank killed"])
@pytest.mark.slow
def test_ends_leaving_no_process(tmp_path, ending):
    (tmp_path / "text").write_text(PROSE)  # a short text is soon evaluated
    demo = start(tmp_path, "--ranks", "2", "--steps", "100000", "--text", str(tmp_path / "text"))
    try:
        seen = ""
        while "loss=" not in seen:
            character = demo.stderr.read(1)
            assert character, seen
            seen += character
        if ending == "ctrl-c":
            os.killpg(demo.pid, signal.SIGINT)  # a terminal signals the whole group
        elif ending == "demo killed":
            demo.kill()
        else:
            members = living_members(demo.pid).items()
            ranks = [pid for pid, parent in members if demo.pid not in (pid, parent)]
            os.kill(ranks[-1], signal.SIGKILL)
        _, errors = demo.communicate()
        while living_members(demo.pid):  # a survivor makes the test time out
            time.sleep(0.05)
    finally:
        for member in living_members(demo.pid):
            os.kill(member, signal.SIGKILL)
    assert demo.returncode == {"ctrl-c": 130, "demo killed": -9, "rank killed": 1}[ending]
    if ending == "ctrl-c":
        assert "Traceback" not in errors
        assert errors.endswith("Interrupted.\n")
    if ending == "rank killed":
        assert re.search(r"zeropp demo: Rank \d failed", errors)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ranks", "3", "--nodes", "2"], "3 ranks do not split evenly over 2 nodes"),
        (["--steps", "0"], "at least 1"),
        (["--nodes", "0"], "at least 1"),
        (["--text", "missing"], "--text missing cannot be read"),
        (["--text", "short"], "--text short has 5 bytes"),
        (["--out", "short"], "--out short cannot be written"),
        (["--out", "."], "holds files that are not the demo's"),
        (["--config", "missing.json"], "missing.json"),
        (["--config", "typo.json"], "stge"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(
    options, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("short").write_text("hello")
    Path("typo.json").write_text('{"zero_optimization": {"stge": 2}}')
    assert main(["demo", *options]) == 1
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["short", "typo.json"]


def test_a_users_config_replaces_whole_blocks_and_its_twin_is_exact(tmp_path):
    path = tmp_path / "ds.json"
    blocks = {
        "train_batch_size": 12,
        "gradient_accumulation_steps": "auto",
        "optimizer": {"type": "Lion", "params": {"lr": "auto"}},
        "zero_optimization": {"stage": 2, "zero_quantized_gradients": True},
        "zeropp": {"weight_delta_bits": 4, "local_steps": {"every": 4}},
    }
    path.write_text(json.dumps(blocks))
    config = shown_config(path, steps=10, nodes=2, ranks_per_node=2, gpus=False)
    shown, exact = load_config(config, 4), load_config(exact_twin(config), 4)
    for settings in (shown, exact):
        assert settings.train_micro_batch_size_per_gpu == 3
        assert settings.zero_optimization.stage == 2
        assert settings.zero_optimization.offload_optimizer.device == "none"
        assert settings.zeropp.ranks_per_node == 2
    assert shown.zero_optimization.zero_quantized_gradients
    assert shown.zeropp.weight_delta_bits == 4
    assert not exact.zero_optimization.zero_quantized_gradients
    assert exact.zeropp.weight_delta_bits is exact.zeropp.local_steps is None


@pytest.mark.skipif(not REAL_CONFIGS, reason="needs the real configs beside the checkout")
@pytest.mark.parametrize("path", REAL_CONFIGS, ids=lambda path: path.stem)
def test_real_configs_suit_the_demo(path):
    config = shown_config(path, steps=10, nodes=2, ranks_per_node=8, gpus=False)
    exact = load_config(exact_twin(config), 16).zero_optimization
    assert exact.stage == load_config(config, 16).zero_optimization.stage
    assert not (exact.zero_quantized_gradients or exact.zero_quantized_weights)
