"""Feeds the readers damaged checkpoints. Only `CheckpointError` may come out, and quickly.

Most damage has its checksums repaired, so that it reaches the code behind them.
`zeropp` takes the releases' checkpoints, and `current` ones that this code has just saved.

python fuzz_readers.py {zeropp,current,deepspeed} CPU_MINUTES [FIRST_SEED]
"""

import argparse
import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import io
import itertools
import json
import logging
import pickle
import pickletools
import random
import re
import resource
import shutil
import sys
import tempfile
import time
import zipfile
import zlib
from pathlib import Path

import numpy as np
import tiny
import torch
from saved_runs import LOCO, in_format_2, start
from torch import nn

from zeropp.checkpoint.consolidation import consolidate
from zeropp.checkpoint.folder import open_checkpoint
from zeropp.cli import inspect
from zeropp.errors import CheckpointError
from zeropp.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

FIXTURES = Path(__file__).parent / "fixtures"
ODD = [
    None,
    True,
    0,
    1,
    2,
    3,
    -1,
    2**31,
    2**61,
    2**64,
    0.5,
    "",
    "../x",
    "F64",
    "gain",
    "\0",
    [],
    {},
]


def damage_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        other = rng.randrange(len(data) + 1)
        insert = rng.choice([b"", rng.randbytes(1), rng.randbytes(4), data[other : other + 20]])
        data[at : at + rng.choice([0, len(insert), len(insert), 9, len(data)])] = insert
    return bytes(data)


def damage_tree(tree, rng):
    places, pending = [], [tree]
    while pending:
        node = pending.pop()
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            if isinstance(node[key], dict | list):
                pending.append(node[key])
    (node, key), (other, other_key) = rng.choices(places, k=2)
    action = rng.randrange(5)
    if action == 0:
        del node[key]
    elif action == 1 and isinstance(node, dict):
        node[rng.choice([str(other_key), key[:-1], f"{key}/"])] = node.pop(key)
    elif action == 2 and type(node[key]) is int:
        node[key] += rng.choice([-1, 1, node[key]])
    else:
        node[key] = json.loads(json.dumps(rng.choice([other[other_key], *rng.sample(ODD, 2)])))


def sign(path, body):
    version = re.search(rb'"version": (\d+)', path.read_bytes()[:50])
    fields = version[1] if version else b"1", zlib.crc32(body)
    head = b'{"format": "zeropp", "version": %s, "crc32": %d,\n' % fields
    path.write_bytes(head + body)


def read_manifest(path):
    return json.loads(b"{" + path.read_bytes().partition(b"\n")[2])


def write_manifest(path, tree):
    sign(path, json.dumps(tree).encode()[1:])


def damage_record(folder, tree, rng, prefix=""):
    """Rewrites a record's JSON at the end of its file, where records lie, and repairs the rest."""
    keys = [key for key in tree["tensors"] if key.startswith(prefix) and key.endswith("/json")]
    entry = tree["tensors"][rng.choice(keys)]
    _, length, index, offset, _ = entry["pieces"][0]
    path = folder / tree["files"][index]["name"]
    data = path.read_bytes()
    record = [json.loads(data[offset : offset + length])]
    damage_tree(record, rng)
    text = json.dumps(record).encode()[1:-1]
    path.write_bytes(data + text)
    tree["files"][index]["size"] += len(text)
    tree["tensors"]["unused"] = dict(entry)
    entry.update(shape=[len(text)], pieces=[[0, len(text), index, len(data), zlib.crc32(text)]])


def damage_index(folder, tree, rng):
    """Rewrites a rank's index in its place, and repairs the checksum."""
    entry = rng.choice([e for key, e in tree["tensors"].items() if key.startswith("indexes/")])
    _, length, index, offset, _ = piece = entry["pieces"][0]
    with (folder / tree["files"][index]["name"]).open("r+b") as file:
        file.seek(offset)
        damage_tree(contents := json.loads(file.read(length)), rng)
        text = json.dumps(contents, separators=(",", ":")).encode().ljust(length)[:length]
        file.seek(offset)
        file.write(text)
    piece[4] = zlib.crc32(text)


def damage_ours(folder, rng):
    path = folder / "manifest.json"
    tree, action = read_manifest(path), rng.randrange(8)
    if action == 0:
        path = rng.choice([*sorted(folder.iterdir()), folder.parent / "latest"])
        path.write_bytes(damage_bytes(path.read_bytes(), rng))
    elif action == 1:
        sign(path, damage_bytes(json.dumps(tree).encode()[1:], rng))
    elif action < 4 and "indexes/0" in tree["tensors"]:
        damage_index(folder, tree, rng)
        write_manifest(path, tree)
    elif action < 5:
        damage_record(folder, tree, rng, rng.choice(["", "records/client"]))
        write_manifest(path, tree)
    else:
        damage_tree(tree, rng)
        write_manifest(path, tree)


def damage_pickle(program, rng):
    starts = [(position, opcode.name) for opcode, _, position in pickletools.genops(program)]
    steps = [program[a:b] for (a, _), (b, _) in itertools.pairwise([*starts, (None, "")])]
    at = rng.randrange(len(steps))
    alike = [step for step, (_, name) in zip(steps, starts) if name == starts[at][1]]
    odd = pickletools.optimize(pickle.dumps(rng.choice(ODD), 2))[2:-1]
    steps[at] = rng.choice(
        [b"", steps[at] * 2, rng.choice(steps), odd, odd, *rng.choices(alike, k=4)]
    )
    return b"".join(steps)


def damage_deepspeeds(folder, rng):
    path, action = rng.choice(sorted(folder.iterdir())), rng.randrange(8)
    if action == 0:
        path.write_bytes(damage_bytes(path.read_bytes(), rng))
        return
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice([name for name in members if name.endswith(".pkl") or action == 1])
    members[name] = (damage_bytes if action < 3 else damage_pickle)(members[name], rng)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "red green")


@dataclasses.dataclass
class Cursor:
    epoch: int
    seen: list


def client_state():
    """A value of most forms that a record can hold, with some shared."""
    table, shared = torch.arange(12.0).view(3, 4), [1, 2]
    return {
        "tensors": [table, table[1:, ::2], table.to_sparse(), table.to_sparse_csr()],
        "rare dtypes": [torch.ones(2, dtype=torch.complex64), nn.Parameter(torch.ones(2))],
        "arrays": [np.arange(6).reshape(2, 3), np.float32(2), np.array(["a", "bc"])],
        "classes": [Pair(1, range(3)), Colour.red, Cursor(1, shared)],
        "containers": [shared, {1, 2}, collections.deque([1], 3), collections.Counter("aab")],
        "mappings": [collections.defaultdict(list, {(1, 2): []}), argparse.Namespace(a=slice(3))],
        "atoms": [
            2**3000,
            b"x",
            1j,
            decimal.Decimal("1.5"),
            Path("a"),
            torch.int8,
            torch.Size([2]),
        ],
        "times": [datetime.datetime(2020, 1, 2), datetime.timedelta(1)],
    }


def save_current(folder):
    """Return checkpoints in this code's format: a small one's layout, and a large one's."""
    for stage, layout in (1, contextlib.nullcontext()), (3, in_format_2()):
        engine = start(tiny.config(stage, LOCO, fp16={"enabled": True, "initial_scale_power": 4}))
        tiny.train(engine, range(3))
        with layout:
            engine.save_checkpoint(folder / f"stage{stage}", client_state=client_state())
    return sorted(folder.iterdir())


def originals(kind, scratch):
    if kind == "current":
        return save_current(scratch / "current")
    format_2 = [FIXTURES / "zeropp-lossy/loco-deltas-format2"] * (kind == "zeropp")
    return sorted((FIXTURES / kind).iterdir()) + format_2


def try_one(kind, sources, seed, scratch, engine):
    """Returns how many of the four uses accepted the checkpoint."""
    rng, run = random.Random(seed), scratch / "run"
    shutil.rmtree(run, ignore_errors=True)
    shutil.copytree(rng.choice(sources), run)
    (damage_deepspeeds if kind == "deepspeed" else damage_ours)(run / "global_step3", rng)
    uses = [
        lambda: inspect.run(argparse.Namespace(checkpoint=run, tag=None, tensors=True)),
        lambda: get_fp32_state_dict_from_zero_checkpoint(run),
        lambda: consolidate(open_checkpoint(run), scratch / "out", safetensors=seed % 2),
        lambda: engine.load_checkpoint(run, load_module_strict=seed % 3 == 0),
    ]
    accepted = 0
    for use in uses:
        try:
            with (
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                use()
            accepted += 1
        except CheckpointError as error:
            assert not isinstance(error.__cause__, MemoryError), f"seed {seed}"
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    return accepted


def fuzz(kind, seeds, seconds=float("inf")):
    engine = start(tiny.config(3, fp16={"enabled": True}))
    outcomes, slowest, end = collections.Counter(), 0, time.process_time() + seconds
    with tempfile.TemporaryDirectory() as scratch:
        sources = originals(kind, Path(scratch))
        for seed in itertools.takewhile(lambda _: time.process_time() < end, seeds):
            before = time.process_time()
            outcomes[try_one(kind, sources, seed, Path(scratch), engine)] += 1
            slowest = max(slowest, time.process_time() - before)
    return outcomes, slowest


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    seeds = itertools.count(int(sys.argv[3]) if sys.argv[3:] else 0)
    for minute in range(1, int(sys.argv[2]) + 1):
        outcomes, slowest = fuzz(sys.argv[1], seeds, 60)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(
            f"minute {minute}: {outcomes.total()} cases, {outcomes[0]} refused by every use, "
            f"slowest {slowest:.2f} s, peak memory {peak} MB",
            flush=True,
        )
