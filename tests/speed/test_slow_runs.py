"""`wall_clock_breakdown` in real runs, on a clock that only planted delays move."""

import csv
import socket
import types
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import Stack, config
from ranks import Log
from still_clock import about, still_clock
from torch.utils.data import DataLoader

import zeropp
from zeropp.comm import stopwatch
from zeropp.comm.control import Control
from zeropp.comm.links import HostLink
from zeropp.monitor.tokens import count_tokens

ON = {"wall_clock_breakdown": True}
DELAY = 0.3  # on a GPU it is real, and a step of these models takes a hundredth of it
on_cpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="it replaces a part of the CPU's path"
)


class Rows:
    def __init__(self, rows, pause):
        self.rows, self.pause = rows, pause

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        self.pause()
        return torch.full((6,), index % 17)


def on_a_scripted_clock(folder):
    """A batch takes 4 s to load and 2 s in forward. Each step is evaluated and saved too."""
    files = {"enabled": True, "output_path": str(folder), "job_name": "job"}
    with still_clock() as sleep, Log() as log:
        engine = oracle.start(Stack, config(3, 2, steps_per_print=6, csv_monitor=files, **ON))
        engine.module.head.register_forward_hook(lambda *_: sleep(2))
        loader = DataLoader(Rows(48, lambda: sleep(1)), 4)
        for batch in loader:
            engine.backward(engine(batch))
            updates = engine.is_gradient_accumulation_boundary()
            engine.step()
            if updates:
                for _, held_out in zip(range(2), loader):  # two batches, and 12 s
                    with torch.no_grad():
                        engine(held_out)
                saving = mock.patch.object(zeropp.checkpoint, "save", lambda *_, **__: sleep(20))
                with saving:
                    engine.save_checkpoint(folder)
    engine.destroy()
    return engine.stats()["speed"], log.text


@on_cpu
def test_a_steps_time_is_divided_exactly_and_evaluation_is_not_the_loader(ranks, tmp_path):
    speed, text = ranks.run(1, on_a_scripted_clock, tmp_path)[0]
    (finding,) = speed.pop("findings")
    seconds = {"total": 44, "forward": 4, "loader": 8, "elsewhere": 32}
    seconds |= {"backward": 0, "step": 0, "communication": 0}
    rates = {"samples_per_second": 8 / 44, "tokens_per_second": 48 / 44}
    assert speed == pytest.approx(rates | {f"{key}_seconds": s for key, s in seconds.items()})
    assert "0.18 samples/s, 1.09 tokens/s; forward 4000.0 ms" in text
    assert "8,000 ms of a 24,000 ms step for the data loader" in finding["text"] in text
    for name, last in ("elapsed_time_ms_loader", 8000), ("tokens_per_second", 48 / 44):
        with open(tmp_path / "job" / f"Train_Samples_{name}.csv") as file:
            assert float([*csv.reader(file)][-1][1]) == pytest.approx(last)


def batch_of_a_report(model_size):
    """Rank r has sequences of 2 + r tokens, or with two rows of the grid, that of its place."""
    groups = [dist.new_group([rank]) for rank in range(2)]
    mpu = types.SimpleNamespace(
        get_data_parallel_group=lambda: groups[dist.get_rank()],
        get_model_parallel_group=lambda: dist.group.WORLD,
    )
    engine = oracle.start(Stack, config(2, 3, **ON), mpu=mpu if model_size > 1 else None)
    batch = oracle.draw(engine, 0, 0)[:, : 2 + dist.get_rank() // model_size]
    for _ in range(6):
        engine.backward(engine(batch))
        engine.step()
    engine.destroy()
    speed = engine.stats()["speed"]
    return [speed[f"{unit}_per_second"] * speed["total_seconds"] for unit in ("samples", "tokens")]


@pytest.mark.slow
@pytest.mark.parametrize(("model_size", "batch"), [(1, [24, 60]), (2, [12, 24])])
def test_tokens_are_the_whole_jobs_and_rows_of_the_grid_count_once(ranks, model_size, batch):
    assert ranks.run(2, batch_of_a_report, model_size)[0] == pytest.approx(batch)


def test_tokens_are_found_however_a_batch_is_passed():
    ids = torch.zeros(3, 5, dtype=torch.long)
    for args, kwargs in [
        ((), {"labels": ids[0], "input_ids": ids}),
        ((), {"input_ids": None, "inputs_embeds": torch.zeros(3, 5, 7)}),
        (({"input_ids": ids}, 0), {}),
        (([ids, ids],), {}),
        ((), {"idx": ids}),
    ]:
        assert count_tokens(args, kwargs) == 15
    assert count_tokens((torch.zeros(3, 5),), {}) == count_tokens((), {}) == 0


def costs_of_a_step(**settings):
    engine = oracle.start(Stack, config(3, **settings))
    oracle.advance(engine, range(5))
    with (
        mock.patch.object(stopwatch, "detailed", stopwatch.detailed if settings else set()),
        mock.patch.object(stopwatch, "_HostEvent", wraps=stopwatch._HostEvent) as events,
        mock.patch.object(Control, "exchange", autospec=True, side_effect=Control.exchange) as talk,
    ):
        oracle.advance(engine, [5])
    engine.destroy()
    return events.call_count, talk.call_count


@on_cpu
@pytest.mark.slow
def test_nothing_is_timed_when_off_and_a_report_is_one_exchange(ranks):
    (events, plain), (timed, talk) = (ranks.run(2, costs_of_a_step, **s)[0] for s in ({}, ON))
    assert (events, talk) == (0, plain + 3) and timed  # an agreement, a length and a value


def planted(cause):
    settings = config(3, steps_per_print=10, zeropp={"ranks_per_node": 1}, **ON)
    guilty = dist.get_rank() == 1

    def pause(place, seconds=DELAY):
        if place == cause and (guilty or cause == "link"):
            sleep(seconds)

    def crawl(link, *messages, exchange=HostLink._exchange):
        pause("link", DELAY / 10)
        exchange(link, *messages)

    with still_clock() as sleep, mock.patch.object(HostLink, "_exchange", crawl), Log() as log:
        engine = oracle.start(Stack, settings)
        engine.module.blocks[1].register_forward_hook(lambda *_: pause("compute"))
        for batch in DataLoader(Rows(40, lambda: pause("loader", DELAY / 4)), 4):
            pause("script")
            engine.backward(engine(batch.to(engine.device)))
            engine.step()
    engine.destroy()
    return engine.stats()["speed"], log.text


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["compute", "loader", "script"])
def test_a_planted_slow_rank_is_named_with_its_host_and_cause(ranks, cause):
    (speed, text), (theirs, _) = ranks.run(2, planted, cause)
    worst = speed["findings"][0]
    assert (worst["cause"], worst["ranks"], worst["hosts"]) == (cause, [1], [socket.gethostname()])
    assert f"rank 1 on {socket.gethostname()}" in text and theirs["findings"] == speed["findings"]
    assert worst["seconds"] == about(DELAY) and speed["communication_seconds"] > DELAY / 2


@on_cpu
@pytest.mark.slow
def test_a_planted_slow_link_is_named_with_settings_that_run_and_send_less(ranks):
    speed, text = ranks.run(2, planted, "link")[0]
    worst = speed["findings"][0]
    assert worst["cause"] == "link" and "The link between nodes is the limit" in text
    exact, lossy = worst["settings"]
    assert exact == {"zero_optimization": {"stage": 2}}
    changes = {}, exact, lossy
    sent = [ranks.run(2, bytes_across_nodes, change)[0] for change in changes]
    assert sent[0] > sent[1] > sent[2]


def bytes_across_nodes(change):
    ours = {"ranks_per_node": 1} | change.get("zeropp", {})
    engine = oracle.start(Stack, config(3, zero=change.get("zero_optimization"), zeropp=ours))
    oracle.advance(engine, range(2))
    return engine.stats()["bytes_across_nodes"]
