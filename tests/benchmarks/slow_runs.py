"""Plant a slow rank, a slow loader and a slow link, read the report, and do as it says.

    sudo python slow_runs.py [--cases healthy rank loader link] [--mbit 400]

Two nodes of one rank, each on a core of its own, train 4 layers of width 256 at stage 3.
"""

import argparse
import contextlib
import logging
import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from llama import Llama, Shape
from namespaces import CABLE, NamespacesUnavailableError, two_nodes
from torch.utils.data import DataLoader

import zeropp

SHAPE, STEPS, ROWS, LENGTH = Shape(4, 256, 704, 4, 4, 1024), 10, 4, 128


class Texts:
    def __init__(self, seconds_a_row):
        self.seconds_a_row = seconds_a_row

    def __len__(self):
        return STEPS * ROWS

    def __getitem__(self, index):
        time.sleep(self.seconds_a_row)
        return torch.randint(SHAPE.vocabulary, (LENGTH,))


def train(name, change=None, seconds_a_row=0.0, workers=0):
    """Print a row of the table, and return the findings."""
    change = change or {}
    config = change | {
        "train_micro_batch_size_per_gpu": ROWS,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 3} | change.get("zero_optimization", {}),
        "wall_clock_breakdown": True,
        "steps_per_print": STEPS,
    }
    engine, *_ = zeropp.initialize(model=Llama(SHAPE), config=config)
    ends = []
    for batch in DataLoader(Texts(seconds_a_row), ROWS, num_workers=workers):
        engine.backward(engine(batch, batch))
        engine.step()
        ends.append(time.perf_counter())
    findings = engine.stats()["speed"]["findings"]
    engine.destroy()
    if dist.get_rank() == 0:
        named = ", ".join(f"{each['cause']} {each['ranks'] or ''}" for each in findings)
        print(f"| {name} | {1000 * (ends[-1] - ends[1]) / (STEPS - 2):.0f} | {named} |", flush=True)
    return findings


@contextlib.contextmanager
def another_process_on_this_core():
    hog = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        hog.kill()
        hog.wait()


def measure(args):
    zeropp.init_distributed()
    rank = dist.get_rank()
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[-rank]])
    logging.getLogger("zeropp").setLevel(logging.INFO if args.log else logging.ERROR)
    if "healthy" in args.cases:
        train("nothing")
    if "rank" in args.cases:
        with another_process_on_this_core() if rank else contextlib.nullcontext():
            train("a busy process on rank 1's core")
        train("without that process")
    if "loader" in args.cases:
        train("50 ms a row in rank 1's loader", seconds_a_row=0.05 * rank)
        train("with 2 workers", seconds_a_row=0.05 * rank, workers=2)
    if "link" in args.cases:
        shape = f"tbf rate {args.mbit}mbit burst 128kb limit 16mb"
        subprocess.run(f"tc qdisc add dev {CABLE} root {shape}".split(), check=True)
        for finding in train(f"a link of {args.mbit} Mbit/s"):
            for change in finding["settings"]:
                train(f"with {change}", change)


def main():
    cases = ["healthy", "rank", "loader", "link"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--mbit", type=int, default=400)
    parser.add_argument("--log", action="store_true", help="show the reports too")
    args = parser.parse_args()
    if "RANK" in os.environ:
        measure(args)
        return
    print("| Planted | ms a step | Named |\n|---|---|---|", flush=True)
    try:
        with two_nodes() as cluster:
            cluster.run([sys.executable, *sys.argv], ranks_per_node=1)
    except NamespacesUnavailableError as error:
        print(f"Skipped. {error}")


if __name__ == "__main__":
    main()
