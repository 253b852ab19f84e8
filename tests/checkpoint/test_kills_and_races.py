"""Whenever a save is killed, and whatever another job does meanwhile, a whole checkpoint stays."""

import collections
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import tiny
import torch.distributed as dist
from ranks import Ranks
from saved_runs import LOCO, THOROUGH, start
from storage import Storage, on_both_storages, on_each_line, save_with_weights

from zeropp.checkpoint import files
from zeropp.errors import CheckpointError

pytestmark = pytest.mark.slow


def assert_tidy(storage):
    """Each disk has the files of one save, and nothing that another left behind."""
    assert [len(names) for names in storage.names("same")] == (
        [3, 2] if storage.node_local else [4]
    )
    assert len({(disk / "run/same/manifest.json").read_bytes() for disk in storage.disks}) == 1


def killed_while_saving(storage, seed):
    """Saves once to learn which lines run, and again to die at one of them."""
    rng = random.Random(seed)
    victim, alone, tag = rng.choice([0, 0, 1]), rng.random() < 0.2, rng.choice(["same", seed])
    engine, lines = start(storage.config(3, LOCO)), collections.Counter()
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    save_with_weights(engine, storage.own.with_name("trial"), "same")
    with on_each_line(lambda place: lines.update([place])):
        save_with_weights(engine, storage.own.with_name("trial"), tag)
    save_with_weights(engine, storage.own, "same")
    assert_tidy(storage)
    tiny.train(engine, [seed])
    fatal = rng.choice(sorted(lines))
    countdown = rng.randrange(lines[fatal])

    def die(place):
        nonlocal countdown
        countdown -= place == fatal
        if countdown < 0 and dist.get_rank() == victim:
            for pid in [*([] if alone else {*pids} - {os.getpid()}), os.getpid()]:
                os.kill(pid, signal.SIGKILL)

    with on_each_line(die):
        save_with_weights(engine, storage.own, tag)


@pytest.mark.timeout(3600)
@on_both_storages
def test_a_killed_save_leaves_the_old_or_the_new_checkpoint(ranks, tmp_path, node_local):
    storage, survivors, seed = Storage(tmp_path, node_local), collections.Counter(), 0
    while survivors.total() < (100 if THOROUGH else 2):
        seed += 1
        assert seed < 150
        ends = ranks.attempt(2, killed_while_saving, storage, seed)
        if any(ends):  # unless the line did not run as often this time
            assert any(end and end.message == "died" for end in ends), ends
            survivors[ranks.run(2, storage.load_whole)[0]["step"]] += 1
    print(f"old checkpoint {survivors[0]} times, new one {survivors[1]} times")
    assert survivors.keys() == {0, 1} if THOROUGH else survivors.keys() <= {0, 1}


def save_once(storage, dies_in=None):
    engine, creating = start(storage.config(3, LOCO)), files.creating
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())

    def die(path):
        if dies_in and dist.get_rank() == 1 and dies_in in path.name:
            path.write_bytes(b"")
            for pid in [*{*pids} - {os.getpid()}, os.getpid()]:
                os.kill(pid, signal.SIGKILL)
        return creating(path)

    tiny.train(engine, range(dies_in is not None))
    with mock.patch.object(files, "creating", die):
        save_with_weights(engine, storage.own, "same")


@pytest.mark.parametrize("name", ["manifest.json", "latest"])
def test_a_kill_between_two_nodes_loads_and_is_tidied_up(ranks, tmp_path, name):
    storage = Storage(tmp_path, node_local=True)
    ranks.run(2, save_once, storage)
    assert all(end.message == "died" for end in ranks.attempt(2, save_once, storage, name))
    assert any(not path.stat().st_size for path in tmp_path.rglob(f"*{name}*"))
    assert ranks.run(2, storage.load_whole)[1]["step"] == 1
    ranks.run(2, save_once, storage)
    assert_tidy(storage)
    assert not list(tmp_path.rglob(".*"))


def race(storage, job, rounds, pause):
    """Each round both jobs save, while `pause` holds them up. Returns who succeeded."""
    engine, rank, outcomes = start(storage.config(3, LOCO), seed=job), dist.get_rank(), []
    store = dist.FileStore(str(storage.root / "meetings"), -1)

    def meet(key, value=""):
        store.set(f"{key}/{job}/{rank}", value)
        return [store.get(f"{key}/{j}/{r}").decode() for j in (0, 1) for r in (0, 1)]

    for turn in range(rounds):
        tiny.train(engine, [turn])
        rng, said = random.Random(f"{turn}/{job}/{rank}"), "saved"
        meet(f"start {turn}")
        try:
            with on_each_line(lambda place: pause(rng, place, store)):  # noqa: B023
                save_with_weights(engine, storage.own, "same", job=job)
        except CheckpointError as error:
            assert "Another job saved" in str(error)
            said = "refused"
        store.set(f"job {job} is done", "")
        heard = meet(f"end {turn}", said)
        assert heard[::2] == heard[1::2]
        outcomes.append(tuple(heard[::2]))
        if job == turn % 2:
            kept = storage.load_whole()
            assert outcomes[-1][kept["job"]] == "saved" and kept["step"] == turn + 1
    meet("all checked")
    if job == 1:  # the race may have left the other's commit file
        save_with_weights(engine, storage.own, "same")
        assert_tidy(storage)
    return outcomes


@pytest.fixture(scope="module")
def two_jobs(ranks):
    pools = [ranks, Ranks()]

    def run(storage, rounds, *pauses):
        with ThreadPoolExecutor(2) as threads:
            jobs = [
                threads.submit(pools[j].run, 2, race, storage, j, rounds, pauses[j]) for j in (0, 1)
            ]
            return [job.result() for job in jobs][-1][0]

    yield run
    pools[1].stop()


def now_and_then(rng, place, store):
    if rng.random() < 0.005:
        time.sleep(rng.uniform(0, 0.3))  # up to about what a whole save takes


@pytest.mark.timeout(3600)
@on_both_storages
def test_racing_saves_leave_the_checkpoint_of_one_that_succeeded(two_jobs, tmp_path, node_local):
    rounds = 200 if THOROUGH else 3
    outcomes = two_jobs(Storage(tmp_path, node_local), rounds, now_and_then, now_and_then)
    print(collections.Counter(outcomes))
    assert len(set(outcomes)) == 3 or not THOROUGH  # both saved, or either was refused


class StandsStill:
    """Job 0 waits in `function` while job 1 makes its whole save."""

    def __init__(self, function):
        self.function = function

    def job_0(self, rng, place, store):
        if place[0] == self.function:
            store.set("go", "")
            store.get("job 1 is done")

    def job_1(self, rng, place, store):
        if place[0] == "new_save_id":
            store.get("go")


@pytest.mark.parametrize(
    ("node_local", "function", "outcome"),
    [
        (False, "_commit", "refused"),
        (False, "_publish", "saved"),
        (False, "_tidy", "saved"),
        (True, "_write_data", "refused"),
        (True, "_write_copy", "saved"),
    ],
)
def test_a_save_that_is_overtaken_harms_nothing(two_jobs, tmp_path, node_local, function, outcome):
    pause = StandsStill(function)
    outcomes = two_jobs(Storage(tmp_path, node_local), 1, pause.job_0, pause.job_1)
    assert outcomes == [(outcome, "saved")]
