"""Starts a job of two ranks again and again, and kills it at a random moment while it saves.

Each job first proves that what the last one left loads whole. The ranks are forked from this
process, which has done the imports.

python killed_jobs.py SAVE_DIR KILLS [S3_PORT]
"""

import collections
import contextlib
import io
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time

import tiny
import torch
import torch._dynamo
import torch.distributed as dist
from s3 import Bucket
from saved_runs import LOCO, assert_same, start, weights

import zeropp.startup  # noqa: F401
from zeropp.cli.main import main

CONFIG = tiny.config(3, LOCO, zeropp={"keep_checkpoints": 1})


def job(rank, rendezvous, directory, seed, report):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    engine, rng = start(CONFIG, seed), random.Random(seed)
    if seed:
        _, client_state = engine.load_checkpoint(directory)
        assert_same(weights(engine), client_state["weights"])
        assert engine.global_steps == client_state["step"]
        with contextlib.redirect_stdout(io.StringIO()):
            assert rank or main(["inspect", directory]) == 0
    for turn in itertools.count():
        step = engine.global_steps
        tiny.train(engine, [step])
        client_state = {"weights": weights(engine), "step": step + 1}
        if rank == 0:
            report.send(step)  # loaded, or saved
        tag, async_save = rng.choice([None, "same"]), turn and rng.random() < 0.3
        engine.save_checkpoint(directory, tag, client_state, async_save=async_save)
        engine.wait_for_save()


def kill_jobs(directory, kills, scratch):
    fork, outcomes, rng = (
        multiprocessing.get_context("fork"),
        collections.Counter(),
        random.Random(),
    )
    seconds = saved = None
    for seed in range(kills + 1):
        reports, report = fork.Pipe(duplex=False)
        arguments = f"{scratch}/{seed}", directory, seed, report
        ranks = [fork.Process(target=job, args=(r, *arguments), daemon=True) for r in (0, 1)]
        for rank in ranks:
            rank.start()
        report.close()
        try:
            loaded = reports.recv()
            if seed == 0:
                reports.recv()
                began, loaded = time.monotonic(), [reports.recv() for _ in range(4)][-1]
                seconds = (time.monotonic() - began) / 4
            else:
                assert loaded in (saved, saved + 1), f"step {saved} was saved, not {loaded}"
                outcomes["the last finished save" if loaded == saved else "the killed save"] += 1
            time.sleep(rng.uniform(0, 2.5 * seconds))
            assert all(rank.is_alive() for rank in ranks)
        finally:
            for rank in rng.sample(ranks, 2):
                rank.kill()
            for rank in ranks:
                rank.join()
        saved = loaded
        with reports, contextlib.suppress(EOFError):
            while True:
                saved = reports.recv()
    return outcomes


if __name__ == "__main__":
    if sys.argv[3:]:
        import s3fs  # noqa: F401

        Bucket(int(sys.argv[3]), sys.argv[1]).connect()
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = kill_jobs(sys.argv[1], int(sys.argv[2]), scratch)
    print(f"{outcomes.total()} kills, after which these loaded whole: {dict(outcomes)}")
