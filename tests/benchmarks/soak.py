"""Memory, threads and file descriptors over a long run with LoCo, saves and evaluations."""

import argparse
import gc
import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import oracle
from ranks import Ranks


def resources():
    gc.collect()
    resident = int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return (
        resident,
        len(os.listdir("/proc/self/task")),
        len(os.listdir("/proc/self/fd")),
        sys.getallocatedblocks(),
    )


def soak(steps, folder):
    engine = oracle.start(partial(oracle.Stack, depth=2), oracle.config(3, zero=oracle.LOCO))
    rows = []
    for first in range(0, steps, 100):
        oracle.advance(engine, range(first, first + 100))
        with torch.no_grad():
            engine(oracle.draw(engine, 0, 0))
        engine.save_checkpoint(folder, tag="soak", async_save=first % 200 == 0)
        engine.wait_for_save()
        rows.append((first + 100, *resources()))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    pool = Ranks()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            rows = pool.run(2, soak, parser.parse_args().steps, scratch)[0]
    finally:
        pool.stop()
    print("step  resident MB  threads  descriptors  Python blocks")
    for row in rows:
        print("{:4}  {:11.1f}  {:7}  {:11}  {:13}".format(*row))
