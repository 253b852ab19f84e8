"""Memory, threads, descriptors and files over a long run with saves and evaluations.

Each figure is the larger of the two ranks'. The scenarios:

    nvme-local-steps   NVMe offload and local steps
    loco               quantized gradients with error feedback
    differing-ranks    own paths, new ones and lone reads every tenth step, and activations on NVMe
    experts-sequences  expert and sequence parallelism, tiles, offloaded activations, generation
    tensors            tensor parallelism, tiles, recompute, an unknown optimizer, lone generation

The last three also report with `wall_clock_breakdown`.
"""

import argparse
import gc
import os
import random
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "engine"))
import language_players
import oracle
import paths
import players
import programs
from language_programs import Language
from ranks import Ranks

import zeropp

REPORTS = {"wall_clock_breakdown": True, "steps_per_print": 100}

# Each scenario returns an engine, and a function that takes the steps of a range.


def stack(settings):
    engine = oracle.start(partial(oracle.Stack, depth=2), settings)

    def advance(steps):
        oracle.advance(engine, steps)
        with torch.no_grad():
            engine(oracle.draw(engine, 0, 0))

    return engine, advance


def nvme_local_steps(nvme):
    zero = {"offload_optimizer": nvme, "offload_param": nvme}
    return stack(oracle.config(3, zero=zero, zeropp={"ranks_per_node": 1, "local_steps": {}}))


def loco(nvme):
    return stack(oracle.config(3, zero=oracle.LOCO))


def differing_ranks(nvme):
    model, optimizer = paths.build(paths.Program(2, [], optimizer="adamw"), oracle.device())
    settings = oracle.config(3, zeropp={"offload_activations": nvme}, **REPORTS)
    engine = zeropp.initialize(model=model, optimizer=optimizer, config=settings)[0]
    player, draw = paths.Player(dist.get_rank(), model, optimizer), random.Random(0)

    habit = ["call 4", "call 0"]
    (usual,) = paths.of_paths([habit, habit[1:]]).batches

    def advance(steps):
        batches = (
            usual if step % 10 else paths.draw_batch(draw, 2, habit, False) for step in steps
        )
        paths.train(engine, player, batches)
        player.seen.clear()

    return engine, advance


class Reporting(language_players.Sharded):
    def config(self, setup):
        return super().config(setup) | REPORTS


def language_model(language, setup, optimizer):
    player = Reporting(programs.Program(2, language, setup, [], optimizer, clip=1.0), None, [])

    def advance(steps):
        for step in steps:
            if step % 50:
                programs.train(player, step)
            else:
                programs.train_reading_alone(player, step, step // 50 % 2, "after", "generate", "")
        programs.evaluate(player, 0)
        player.trace.clear()

    return player.engine, advance


def experts_sequences(nvme):
    ours = {"tile_tokens": 3, "offload_activations": programs.HOST}
    setup = programs.Setup(3, zeropp=ours, parallel={"expert": 2, "sequence": 2})
    return language_model(Language("qwen3_moe", 1, experts=4, batches="packed"), setup, "adamw")


def tensors(nvme):
    setup = programs.Setup(3, zeropp={"tile_tokens": 8}, parallel={"tensor": 2})
    return language_model(Language("llama", 1, recompute="recompute"), setup, "joint")


SCENARIOS = {
    each.__name__.replace("_", "-"): each
    for each in (nvme_local_steps, loco, differing_ranks, experts_sequences, tensors)
}


def open_files_in(folder):
    """The files of NVMe offload have no name."""
    return [fd for fd in Path("/proc/self/fd").iterdir() if os.path.realpath(fd).startswith(folder)]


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


@players.staged()
def soak(steps, scenario, folder):
    engine, advance = SCENARIOS[scenario]({"device": "nvme", "nvme_path": folder})
    rows = []
    for first in range(0, steps, 100):
        advance(range(first, first + 100))
        engine.save_checkpoint(folder, tag="soak", async_save=first % 200 == 0)
        engine.wait_for_save()
        rows.append((first + 100, *resources(folder)))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--scenario", choices=SCENARIOS, nargs="+", default=list(SCENARIOS))
    args = parser.parse_args()
    for scenario in args.scenario:
        pool = Ranks()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                by_rank = pool.run(2, soak, args.steps, scenario, scratch)
        finally:
            pool.stop()
        print(scenario)
        print("step  resident MB  threads  descriptors  Python blocks  files  kB on NVMe")
        for rows in zip(*by_rank):
            print("{:4}  {:11.1f}  {:7}  {:11}  {:13}  {:5}  {:10}".format(*map(max, *rows)))
        sys.stdout.flush()
