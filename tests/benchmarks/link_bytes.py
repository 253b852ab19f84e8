"""Bits a parameter a step on the link between 2 nodes of 2 ranks, as the kernel counts them.

    sudo python link_bytes.py [--width 2047] [--modes zeropp-loco]

The model is four blocks of 4 × width² parameters each, in bf16.
Both directions are summed; scales, padding, control messages and TCP/IP headers are included.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from link_modes import MODES
from namespaces import NamespacesUnavailableError, cable_bytes, two_nodes
from torch import nn

import zeropp

RANKS_PER_NODE = 2
# (mode, stage). LoCo changes no message, so modes that differ only by it are left out.
ROWS = [
    ("exact", 3),
    ("exact", 2),
    ("g4-loco", 2),
    ("zeropp-loco", 3),
    ("g4-loco-d4", 3),
    ("g4-loco-d4", 2),
    ("g3-loco-d3", 3),
    ("g2-loco-d2", 3),
    ("local-2", 3),
]
# (micro-batches, cross_node_every)
COLUMNS = [(1, "micro_batch"), (8, "micro_batch"), (8, "step")]


def settled_bytes():
    """The counter once every rank has arrived, read before any rank goes on."""
    dist.barrier()
    count = cable_bytes()
    dist.barrier()
    return count


def bits_per_parameter(width, mode, stage, micro_batches, cross_node_every):
    model = nn.Sequential(
        *(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(4)
        )
    )
    parameters = sum(parameter.numel() for parameter in model.parameters())
    config = mode.config(stage, RANKS_PER_NODE, cross_node_every=cross_node_every) | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": micro_batches,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
    }
    engine, *_ = zeropp.initialize(model=model, config=config)

    def step():
        for _ in range(micro_batches):
            engine.backward(engine(torch.randn(1, width, dtype=torch.bfloat16)).square().mean())
            engine.step()
        return settled_bytes()

    before = step()  # the first step has no weights to publish at stage 3
    steps = 20 if mode.local_steps else 1  # their messages take turns, and travel between steps
    crossed = ([step() for _ in range(steps)][-1] - before) / steps
    engine.destroy()
    return 8 * crossed / parameters


def print_row(*cells):
    if dist.get_rank() == 0:
        print("|", " | ".join(cells), "|", flush=True)


def measure(args):
    zeropp.init_distributed()
    print_row("Mode", "Stage", *(f"k = {count}, {every}" for count, every in COLUMNS))
    print_row(*["---"] * (2 + len(COLUMNS)))
    for name, stage in ROWS:
        if name in args.modes:
            bits = [bits_per_parameter(args.width, MODES[name], stage, *how) for how in COLUMNS]
            print_row(f"`{name}`", str(stage), *(f"{count:.2f}" for count in bits))
    dist.destroy_process_group()


def start_ranks():
    try:
        with two_nodes() as cluster:
            # The namespaces have no name server, which torch would warn of on every rank.
            quiet = {"TORCH_CPP_LOG_LEVEL": "ERROR", "CUDA_VISIBLE_DEVICES": ""}
            cluster.run([sys.executable, *sys.argv], RANKS_PER_NODE, env=quiet)
    except NamespacesUnavailableError as error:
        print(f"Skipped. {error}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=511, help="odd, so that padding is counted")
    parser.add_argument("--modes", nargs="+", choices=dict(ROWS), default=list(dict(ROWS)))
    args = parser.parse_args()
    if "RANK" in os.environ:
        measure(args)
    else:
        start_ranks()


if __name__ == "__main__":
    main()
