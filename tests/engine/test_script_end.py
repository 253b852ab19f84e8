"""Ranks whose script has ended serve one that still reads, and leave if they cannot help it."""

import gc
import multiprocessing
import os
import sys
import time
import traceback
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import Stack, config

from zeropp.comm.world import current_world

pytestmark = pytest.mark.slow


def main(ending, folder):
    engine = oracle.start(Stack, config(3))
    oracle.advance(engine, range(2))
    if ending == "destroys":
        dist.destroy_process_group()
    if engine.global_rank:
        (folder / str(engine.global_rank)).touch()
        if ending == "raises":
            raise ValueError("planted")
        return
    while len(list(folder.glob("[12]"))) < 2:
        time.sleep(0.01)
    time.sleep(0.5)
    if ending == "saves a checkpoint":
        engine.save_checkpoint(folder)
    if ending == "waits in a barrier":
        dist.barrier()
    moments = engine.optimizer.state_dict()["state"][0]["exp_avg"]
    torch.save([engine.module.state_dict(), moments], folder / "saved")


def run_rank(rank, ending, folder):
    """A process that ends as a script does. It is forked, as importing torch takes seconds."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    backend = "nccl" if torch.cuda.device_count() >= 3 else "gloo"
    dist.init_process_group(backend, f"file://{folder}/meet", rank=rank, world_size=3)
    try:
        main(ending, folder)
    except Exception:
        (folder / f"error {rank}").write_text(traceback.format_exc())
        sys.exit(1)


def run_job(ending, folder):
    context = multiprocessing.get_context("forkserver")
    processes = [context.Process(target=run_rank, args=(r, ending, folder)) for r in range(3)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("ending", ["returns", "destroys"])
def test_rank_0_saves_after_the_others_have_ended(ending, tmp_path):
    assert run_job(ending, tmp_path) == [0, 0, 0]
    weights, moments = torch.load(tmp_path / "saved")
    expected = oracle.train_plain(Stack, 3, config(3), steps=2)[1]
    torch.testing.assert_close(dict(weights), expected, rtol=0, atol=1e-5)
    assert moments.shape == (17, 13) and moments.all()


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("raises", "rank 0: waiting to read"),
        ("saves a checkpoint", "rank 0: waiting to save"),
        ("waits in a barrier", "barrier"),
    ],
)
def test_ranks_that_cannot_help_leave_and_rank_0_is_told(ending, words, tmp_path):
    """The timeout is longer than the test's own."""
    if ending == "waits in a barrier" and torch.cuda.is_available():
        pytest.skip("NCCL does not notice that a peer has left")
    assert run_job(ending, tmp_path) == [1, *[int(ending == "raises")] * 2]
    assert words in (tmp_path / "error 0").read_text()


def collect_an_engine_inside_a_job():
    gc.disable()
    try:
        oracle.advance(oracle.start(oracle.Stack, oracle.config(3)), range(1))
        with mock.patch("zeropp.comm.ballots.time.sleep") as sleep:
            queue = current_world().queue
            freed = queue.wait(queue.submit(gc.collect)) if dist.get_rank() else 1
        dist.barrier()
    finally:
        gc.enable()
    return bool(freed), sleep.call_count


def test_an_engine_that_is_collected_on_the_queues_thread_holds_up_no_job(ranks):
    assert ranks.run(2, collect_an_engine_inside_a_job) == [(True, 0)] * 2
