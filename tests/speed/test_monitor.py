"""Statistics, the breakdown, profiler names and the three metric writers."""

import csv
import re
import sys
import types
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import LOCO, Stack, config
from ranks import Log
from still_clock import still_clock

PAUSE = 0.3


def logged_run(settings):
    """Each step's mean loss on this rank. A first backward is dropped, and must not count."""
    engine, losses = oracle.start(Stack, settings), []
    engine.backward(100 * engine(oracle.draw(engine, 9, 0)))
    engine.zero_grad()

    def loop(forward, backward, batch):
        losses.append(forward(batch))
        backward(losses[-1])

    oracle.advance(engine, range(2), loop)
    sent = engine.stats()["bytes_inside_node"]
    engine.destroy()
    return torch.stack(losses).view(2, -1).mean(1).tolist(), sent


def files(folder):
    return {"enabled": True, "output_path": str(folder), "job_name": "job"}


def test_csv_and_tensorboard_get_the_first_ranks_loss_and_bytes(ranks, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = config(2, 2, csv_monitor=files(tmp_path / "csv"), tensorboard=files(tmp_path / "tb"))
    losses, sent = ranks.run(2, logged_run, settings)[0]

    def column(name):
        with open(tmp_path / "csv" / "job" / f"Train_Samples_{name}.csv") as file:
            return {int(row["step"]): float(row[name]) for row in csv.DictReader(file)}

    assert column("train_loss") == pytest.approx({16: losses[0], 32: losses[1]})
    assert column("lr") == {16: 0.01, 32: 0.01}
    assert sum(column("bytes_inside_node").values()) == sent > 0
    assert min(column("memory_optimizer").values()) > 0
    board = events.EventAccumulator(str(tmp_path / "tb" / "job")).Reload()
    points = {point.step: point.value for point in board.Scalars("Train/Samples/train_loss")}
    assert points == pytest.approx(column("train_loss"))


def run_with_fake_wandb(script_has_a_run):
    run = mock.Mock(spec=["define_metric", "log", "finish"])
    wandb = types.SimpleNamespace(
        init=mock.Mock(return_value=run), run=run if script_has_a_run else None
    )
    sys.modules["wandb"] = wandb
    try:
        losses, _ = logged_run(config(2, wandb={"enabled": True, "project": "p", "team": "t"}))
    finally:
        del sys.modules["wandb"]
    logged = [call.args[0]["Train/Samples/train_loss"] for call in run.log.call_args_list]
    return losses, logged, [call.kwargs for call in wandb.init.call_args_list], run.finish.called


@pytest.mark.parametrize("script_has_a_run", [False, True])
def test_wandb_is_written_by_the_first_rank_to_the_scripts_run_or_its_own(ranks, script_has_a_run):
    (losses, logged, inits, finished), other = ranks.run(2, run_with_fake_wandb, script_has_a_run)
    assert logged == pytest.approx(losses)
    assert inits == ([] if script_has_a_run else [{"project": "p", "group": None, "entity": "t"}])
    assert finished != script_has_a_run
    assert other[1:] == ([], [], False)


def refusal(settings):
    sys.modules["wandb"] = None  # as if it were not installed
    try:
        with pytest.raises(ValueError) as caught:
            oracle.start(Stack, settings)
    finally:
        del sys.modules["wandb"]
    return str(caught.value)


def test_a_writer_that_cannot_start_stops_every_rank(ranks, tmp_path):
    (tmp_path / "file").touch()
    settings = config(2, wandb={"enabled": True}, csv_monitor=files(tmp_path / "file"))
    for message in ranks.run(2, refusal, settings):
        assert "pip install wandb" in message
        assert "csv_monitor cannot start" in message


def step_with_a_late_rank():
    with still_clock() as sleep:
        engine = oracle.start(Stack, config(3, zero=LOCO, wall_clock_breakdown=True))
        first = engine.module.blocks[0]
        first.register_forward_hook(lambda *_: sleep(2 * PAUSE * dist.get_rank()))
        with Log() as log:
            oracle.advance(engine, range(2))  # a GPU's first step is reported after its second
    engine.destroy()
    return log.text.partition("\n")[0], engine.stats()


def test_the_breakdown_shows_waiting_bytes_and_memory(ranks):
    text, stats = ranks.run(2, step_with_a_late_rank)[0]
    times = {name: float(ms) / 1000 for name, ms in re.findall(r"(\w+) ([\d.]+) ms", text)}
    assert list(times) == ["forward", "backward", "step", "loader", "elsewhere", "waited"]
    assert min(times["forward"], times["waited"], stats["wait_seconds"]) > PAUSE
    assert re.search(r"MB inside the node, 0.0 MB across nodes; MB held: weights .* errors", text)


def traced_names():
    engine = oracle.start(Stack, config(3))
    every_thread = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=every_thread) as profile:
        oracle.advance(engine, range(1))
    return {event.name for event in profile.events()}


def test_phases_are_named_in_profiler_traces(ranks):
    phases = {f"zeropp::{name}" for name in ("forward", "backward", "step", "gather", "reduce")}
    assert phases <= ranks.run(2, traced_names)[0]
