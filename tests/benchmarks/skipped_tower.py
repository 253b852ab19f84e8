"""A stage-3 step when a random half of the ranks skip a tower, beside one when none does.

    PYTHONPATH=tests python tests/benchmarks/skipped_tower.py
    tests/cuda_lane/run -- tests/benchmarks/skipped_tower.py --simulated

The tower is a quarter of the blocks. On CPU, 2 ranks run the two cases in turn. The simulated job
is Llama 8B on 8 cards, with 4,096 tokens a rank.
"""

import itertools
import random
import statistics
import sys
import time
from functools import partial

if SIMULATED := "--simulated" in sys.argv:
    import simulator

    simulator.restart_with_recorder()  # before the slow imports

import torch
import torch.distributed as dist
from llama import SHAPES, Llama, Shape
from ranks import Ranks
from torch import nn

import zeropp.startup


class Blocks(nn.ModuleList):
    skipped = 0

    def __iter__(self):
        return itertools.islice(super().__iter__(), self.skipped, None)


def make_step(model, tokens, skips, **config):
    model.blocks = Blocks(model.blocks)
    config |= {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    engine = zeropp.initialize(model=model, config=config | {"optimizer": {"type": "AdamW"}})[0]
    batch = torch.zeros(2, 1, tokens, dtype=torch.long, device=engine.device).unbind()
    draw, size = random.Random(0), dist.get_world_size()

    def step():
        is_skipper = skips and dist.get_rank() in draw.sample(range(size), size // 2)
        model.blocks.skipped = len(model.blocks) // 4 * is_skipper
        engine.backward(engine(*batch))
        engine.step()

    return step


def time_on_cpu(warm_up=3, steps=15):
    shape = Shape(layers=8, width=256, hidden=896, heads=4, key_heads=2, vocabulary=2048)
    cases = [make_step(Llama(shape), 256, skips) for skips in (False, True)]
    seconds = [[], []]
    for _ in range(warm_up + steps):
        for step, times in zip(cases, seconds):
            dist.barrier()
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[warm_up:]) for times in seconds]


def simulate(skips):
    zeropp.init_distributed()
    with torch.device("meta"):
        model = Llama(SHAPES["8B"]).bfloat16()
    step = make_step(model.to_empty(device="cuda"), 4096, skips, bf16={"enabled": True})
    step()  # so that the ranks have learnt the union of their paths before the step that counts
    for _ in simulator.steps():
        step()


def main():
    if SIMULATED:
        jobs = (partial(simulate, skips) for skips in (False, True))
        records = (simulator.record(job, 8, recorded=range(8)) for job in jobs)
        none, half = (simulator.replay(each, simulator.Rates()).seconds for each in records)
    else:
        ranks = Ranks()
        none, half = map(max, zip(*ranks.run(2, time_on_cpu)))
        ranks.stop()
    print(f"none skips: {1e3 * none:.1f} ms; half skip: {1e3 * half:.1f} ms ({half / none:.2f}x)")


if __name__ == "__main__":
    main()
