"""The host's time for a training step whose arithmetic is free, beside no sharding and FSDP2.

    tests/cuda_lane/run -- tests/benchmarks/host_time.py cuda   # 16 layers, on idle cards
    python tests/benchmarks/host_time.py cpu                    # 32 tiny blocks, on CPU ranks

Figures are medians with the range of the middle half. "No sharding" has as many processes as the
others, but they exchange nothing. Each block is a unit of its own.
"""

import argparse
import cProfile
import os
import pstats
import sys
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from step_contenders import fsdp2, ours, unsharded
from step_crews import Crew, Rank, print_header, print_row, ratios, spread, take_turns

from zeropp.cli.demo_model import GPT

STEPS_A_TURN = 3  # a turn's first step finds the CPU's caches cold
COUNTS = ("launches", "collectives", "host_waits")
DTYPES = {"fp32": None, "bf16": torch.bfloat16}


class Setting(NamedTuple):
    device: str
    backend: str
    sizes: tuple[int, ...]
    layers: int
    width: int
    heads: int
    tokens: int

    def make_model(self):
        with torch.device(self.device):
            model = GPT(self.layers, self.width, self.heads, self.tokens)
            return model, torch.randint(256, (2, 1, self.tokens)).unbind()


SETTINGS = {
    "cuda": Setting("cuda", "nccl", (1, 2, 8), layers=16, width=512, heads=8, tokens=128),
    "cpu": Setting("cpu", "gloo", (2,), layers=32, width=16, heads=1, tokens=4),
}


def ours_block_by_block(model, stage, dtype):
    config = {"bf16": {"enabled": dtype == torch.bfloat16}}
    return ours(model, stage, config=config, stage3_param_persistence_threshold=0)


def with_bare_hooks(model, dtype):
    """No sharding, under the two kinds of hook that stage 3 needs. They do the least they can."""
    backward, update = unsharded(model, dtype)
    nodes = [torch.autograd.graph.get_gradient_edge(param).node for param in model.parameters()]
    for node in nodes:
        node.register_prehook(lambda _: None)

    def hooked_backward(batch, _alive=nodes):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
            backward(batch)

    return hooked_backward, update


CONTENDERS = {
    "no sharding": unsharded,
    "bare hooks": with_bare_hooks,
    "zeropp 2": partial(ours_block_by_block, stage=2),
    "zeropp 3": partial(ours_block_by_block, stage=3),
    "FSDP2": fsdp2,
}


class InspectedRank(Rank):
    def _step(self):
        self._backward(self._batch)
        self._update()

    def count_calls(self):
        """What a step asks of the card."""
        from stand_in import counting

        with counting() as counts:
            self._step()
        return [getattr(counts, name) for name in COUNTS]

    def profile(self, steps, path):
        profiler = cProfile.Profile()
        # The profiler follows one thread, so backward is kept on this one. On CPU ranks, the
        # thread that communicates shows only as waits.
        with torch.autograd.set_multithreading_enabled(False), profiler:
            for _ in range(steps):
                self._step()
        if dist.get_rank() == 0:
            profiler.dump_stats(path)


def make_crew(setting, name, dtype, size):
    contender = partial(CONTENDERS[name], dtype=DTYPES[dtype])
    return Crew(setting.make_model, contender, size, kind=InspectedRank, backend=setting.backend)


def share_of_fsdp2(samples, name):
    """What `name` adds to no sharding, over what FSDP2 adds. Taken round by round."""
    steps = ([each["step"] for each in samples[who]] for who in (name, "FSDP2", "no sharding"))
    return spread([(own - bare) / (peer - bare) for own, peer, bare in zip(*steps)], ".2f")


def print_steps(setting, dtype, size, rounds, chosen):
    names = ["no sharding", *chosen, "FSDP2"]
    crews = {name: make_crew(setting, name, dtype, size) for name in names}
    samples = take_turns(crews, rounds, STEPS_A_TURN)
    for name, found in samples.items():
        print_row(
            name,
            size,
            dtype,
            spread([1000 * sample["step"] for sample in found], ".1f"),
            "" if name == "no sharding" else ratios(found, samples["no sharding"]),
            share_of_fsdp2(samples, name) if name in chosen else "",
            *(crews[name].call("count_calls")[0] if setting.device == "cuda" else ()),
        )
    for crew in crews.values():
        crew.close()


def print_profile(crew, steps, path):
    crew.call("profile", steps, path)
    crew.close()
    print(f"Rank 0 over {steps} steps, saved in {path}:")
    stats = pstats.Stats(path).strip_dirs()
    stats.sort_stats("tottime").print_stats(40)
    stats.sort_stats("cumtime").print_stats(60)


def restart_on_idle_cards(cards):
    """The stand-in reads its variables as Python starts."""
    wanted = {"CUDA_LANE_IDLE": "1", "CUDA_LANE_CARDS": str(cards)}
    if not wanted.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | wanted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=SETTINGS)
    parser.add_argument("--ranks", type=int, nargs="+", help="default: 1 2 8 on cuda, 2 on cpu")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    ours = ["zeropp 2", "zeropp 3"]
    parser.add_argument("--only", nargs="+", choices=[*ours, "bare hooks"], default=ours)
    parser.add_argument("--rounds", type=int, default=8, help="turns for each contender")
    parser.add_argument(
        "--profile", choices=CONTENDERS, help="profile it instead, on the first ranks and dtype"
    )
    parser.add_argument("--steps", type=int, default=20, help="steps to profile")
    parser.add_argument("--output", default="host_time.prof", help="where the profile is saved")
    args = parser.parse_args()

    setting = SETTINGS[args.device]
    sizes = args.ranks or setting.sizes
    if args.device == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
    elif "CUDA_LANE" in os.environ:
        restart_on_idle_cards(max(sizes))
    else:
        parser.error("start it in the CUDA lane: tests/cuda_lane/run -- SCRIPT cuda")

    if args.profile:
        crew = make_crew(setting, args.profile, args.dtypes[0], sizes[0])
        print_profile(crew, args.steps, args.output)
        return
    counts = [name.replace("_", " ") for name in COUNTS if args.device == "cuda"]
    print_header(
        "", "ranks", "dtype", "ms a step", "times no sharding", "share of what FSDP2 adds", *counts
    )
    for size in sizes:
        for dtype in args.dtypes:
            print_steps(setting, dtype, size, args.rounds, args.only)


if __name__ == "__main__":
    main()
