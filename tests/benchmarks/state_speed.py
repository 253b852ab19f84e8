"""The time of `engine.step()` for 134M parameters in bf16, by the precision of their state.

    python state_speed.py

The engines share one process and take turns, so drift cancels.
"""

import statistics

import torch
from offload import PRECISIONS, start, timed
from torch import nn


class Weights(nn.Module):
    """Gets a gradient at almost no cost: a CPU may be slow at products in bf16."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((4096, 4096), 0.01))

    def forward(self, rows):
        return rows + self.weight.sum(0)


def build():
    return nn.Sequential(*(Weights() for _ in range(8)))


def step_seconds(engine):
    engine.backward((engine(torch.zeros(4096, dtype=torch.bfloat16)) * torch.randn(4096)).sum())
    engine.empty_partition_cache()
    return timed(engine.step)


if __name__ == "__main__":
    engines = [start(build, {}, **top) for top in PRECISIONS.values()]
    rounds = [[step_seconds(engine) for engine in engines] for _ in range(8)][1:]
    for name, times in zip(PRECISIONS, zip(*rounds)):
        spread = f"{1e3 * min(times):.0f} to {1e3 * max(times):.0f}"
        print(f"{name}: {1e3 * statistics.median(times):.0f} ms ({spread})")
