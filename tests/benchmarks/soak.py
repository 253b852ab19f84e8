"""Memory, threads, descriptors and files over a long run with saves and evaluations."""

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


def open_files_in(folder):
    """The files of NVMe offload have no name."""
    return [fd for fd in Path("/proc/self/fd").iterdir() if os.path.realpath(fd).startswith(folder)]


def settings(scenario, folder):
    if scenario == "loco":
        return oracle.config(3, zero=oracle.LOCO)
    nvme = {"device": "nvme", "nvme_path": folder}
    zero = {"offload_optimizer": nvme, "offload_param": nvme}
    return oracle.config(3, zero=zero, zeropp={"ranks_per_node": 1, "local_steps": {}})


def resources(folder):
    gc.collect()
    resident = int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return (
        resident,
        len(os.listdir("/proc/self/task")),
        len(os.listdir("/proc/self/fd")),
        sys.getallocatedblocks(),
        sum(path.is_file() for path in Path(folder).rglob("*")),
        sum(os.stat(fd).st_size for fd in open_files_in(folder)) >> 10,
    )


def soak(steps, scenario, folder):
    engine = oracle.start(partial(oracle.Stack, depth=2), settings(scenario, folder))
    rows = []
    for first in range(0, steps, 100):
        oracle.advance(engine, range(first, first + 100))
        with torch.no_grad():
            engine(oracle.draw(engine, 0, 0))
        engine.save_checkpoint(folder, tag="soak", async_save=first % 200 == 0)
        engine.wait_for_save()
        rows.append((first + 100, *resources(folder)))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument(
        "--scenario", choices=["nvme-local-steps", "loco"], default="nvme-local-steps"
    )
    args, pool = parser.parse_args(), Ranks()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            rows = pool.run(2, soak, args.steps, args.scenario, scratch)[0]
    finally:
        pool.stop()
    print("step  resident MB  threads  descriptors  Python blocks  files  kB on NVMe")
    for row in rows:
        print("{:4}  {:11.1f}  {:7}  {:11}  {:13}  {:5}  {:10}".format(*row))
