"""What it costs a rank to read its index of a checkpoint of Llama 70B, from 512 ranks with LoCo.

    python tests/benchmarks/checkpoint_index.py

The library's own code lays the checkpoint out. Its data files are sparse: they hold a header and an
index, and no values.
"""

import argparse
import json
import math
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import torch

from zeropp.checkpoint import manifest
from zeropp.checkpoint.data_file import DataFile
from zeropp.checkpoint.folder import open_checkpoint
from zeropp.checkpoint.saving import _cut
from zeropp.formats import message_bytes
from zeropp.plan.bucket import plan_layout
from zeropp.plan.grid import Grid
from zeropp.plan.layout import Slot, cut_pieces

RANKS, PER_NODE, MEASURED = 512, 8, (0, 100, 255, 400, 511)
WIDTH, HIDDEN, KEYS, VOCABULARY, LAYERS = 8192, 28672, 1024, 128256, 80
BLOCK = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KEYS, WIDTH),
    "self_attn.v_proj": (KEYS, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}
SECTIONS = ("weights", "optimizer/exp_avg", "optimizer/exp_avg_sq")


def plan_buckets(layers):
    """One for each unit: its slots and its size."""
    units = [
        {"model.embed_tokens": (VOCABULARY, WIDTH)},
        *({f"model.layers.{i}.{name}": s for name, s in BLOCK.items()} for i in range(layers)),
        {"model.norm": (WIDTH,), "lm_head": (VOCABULARY, WIDTH)},
    ]
    for unit in units:
        offsets, numel = plan_layout([math.prod(shape) for shape in unit.values()], RANKS)
        places = zip(unit.items(), offsets)
        yield [Slot(f"{n}.weight", None, torch.Size(s), at) for (n, s), at in places], numel


def pieces_of(rank, buckets):
    for slots, numel in buckets:
        yield from cut_pieces(slots, range(rank * numel // RANKS, (rank + 1) * numel // RANKS))


def no_values(first, size):
    raise AssertionError("only the layout is written")


def slices_of(rank, buckets):
    def whole(key, dtype, *shape):
        return _cut(key, dtype, shape, 0, math.prod(shape), no_values)

    for piece in pieces_of(rank, buckets):
        place = tuple(piece.slot.shape), piece.start, piece.length
        for section in SECTIONS:
            yield from _cut(f"{section}/{piece.slot.name}", torch.float32, *place, no_values)
    for slots, numel in buckets:  # a byte for each element that the rank sends to another node
        prefix = f"local/{rank}/engine/{slots[0].name}"
        message = message_bytes(numel // RANKS, 8)
        yield from whole(f"{prefix}/error1", torch.uint8, RANKS // PER_NODE - 1, message)
        yield from whole(f"{prefix}/error_gains", torch.float64, 2)
    for name in [f"client/{rank}", *["run", "optimizer_scalars", "extra_state"] * (rank == 0)]:
        yield from whole(f"records/{name}/json", torch.uint8, 100)


def write(folder, layers):
    buckets, rng, listings, checksums = list(plan_buckets(layers)), random.Random(0), [], []
    kinds = {slot.name: "trained" for slots, _ in buckets for slot in slots}
    description = {"world_size": RANKS, "stage": 3, "frozen_excluded": False, "aliases": {}}
    description |= {"local_signature": "", "kinds": kinds}
    for rank in range(RANKS):
        grid = Grid.of_one_row(rank, RANKS)
        data = DataFile("0" * 16, grid, list(slices_of(rank, buckets)), description)
        listings.append(listing := data.listing())
        checksums.append([rng.getrandbits(32) for _ in listing.rows])
        if rank in MEASURED:
            index = data._index([rng.getrandbits(32) for _ in data._indexed])
            checksums[-1][-1] = zlib.crc32(index)
            with (folder / data.name).open("wb") as file:
                file.write(data._header)
                file.seek(listing.file.size - len(index))
                file.write(index)
    text = manifest.assemble(listings, checksums).text()
    (folder / manifest.NAME).write_bytes(text)
    numel = sum(slot.numel for slots, _ in buckets for slot in slots)
    print(
        f"{numel / 1e9:.1f}B parameters, {sum(each.file.size for each in listings) / 1e12:.1f} TB"
    )
    print(f"manifest {len(text) / 1e6:.1f} MB, a rank's index {len(index) / 1e6:.2f} MB")


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3


def read(folder, rank, layers):
    """All that a load does to find the rank's bytes, in a fresh process."""
    pieces = list(pieces_of(rank, plan_buckets(layers)))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = megabytes("VmRSS"), time.process_time()
    checkpoint = open_checkpoint(folder)
    moments, found = checkpoint.moments(), []
    for piece in pieces:
        for stored in [checkpoint.weight(piece.slot.name), *moments[piece.slot.name].values()]:
            found += stored.cut(piece.start, piece.length)
    for stored in checkpoint.local(rank).values():
        found += stored.cut(0, stored.numel)
    print(json.dumps([time.process_time() - start, megabytes("VmHWM") - before, len(found)]))


def measure(layers):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), layers)
        command = [sys.executable, __file__, f"--layers={layers}", "--read", folder]
        runs = [json.loads(subprocess.check_output([*command, str(rank)])) for rank in MEASURED]
    for unit, figures in zip(["s of CPU time", "MB at the peak", "pieces"], zip(*runs)):
        print(f"median {statistics.median(figures):.2f}, worst {max(figures):.2f} {unit}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--read", nargs=2, metavar=("FOLDER", "RANK"), help=argparse.SUPPRESS)
    parser.add_argument("--layers", type=int, default=LAYERS, help="fewer, to try this script")
    args = parser.parse_args()
    read(args.read[0], int(args.read[1]), args.layers) if args.read else measure(args.layers)
