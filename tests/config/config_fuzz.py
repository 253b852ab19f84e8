"""Mutate configs at random: reading one gives settings or a ConfigError, and quickly.

A long run: python tests/config/config_fuzz.py SECONDS [SEED]
"""

import base64
import copy
import json
import math
import random
import sys
import tempfile
import time
from pathlib import Path

from zeropp.config import Config, keys
from zeropp.config.params import OPTIMIZERS, SCHEDULERS
from zeropp.config.review import review
from zeropp.errors import ConfigError

SEED = {
    **json.loads(Config().model_dump_json()),
    "train_batch_size": None,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "betas": [0.9, 0.99]}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 10}},
}
SEED["zero_optimization"] |= {"stage": 3, "zero_quantized_gradients": True, "zeropp_loco_param": {}}
PATHS = [key.split(".") for key in (*keys.RENAMED, *keys.HINTS, *keys.UNSUPPORTED)] + [
    [block, "params", name]
    for block, known in (("optimizer", OPTIMIZERS), ("scheduler", SCHEDULERS))
    for signature in known.values()
    for name in signature.kinds
]
# Few of the values below get these past the reader, to the checks of how they combine.
SIZES = [
    "sequence_parallel_size",
    "expert_parallel.autoep_size",
    "tensor_parallel.autotp_size",
    "zero_optimization.stage",
    "zero_optimization.zero_hpz_partition_size",
    "zeropp.shard_size",
    "zeropp.ranks_per_node",
    "zeropp.tile_tokens",
    "zeropp.keep_checkpoints",
]
VALUES = [
    *(None, True, False, 0, 1, 2, 3, 4, 8, -1, 0.5, 1e-320, 1e308, 2**62, 2**63, 10**400),
    *(math.inf, -math.inf, math.nan, "", " ", "auto", "AUTO", "5e8", "1e999", "nan", "9" * 5000),
    *("cpu", "nvme", "\0", "\ud800", "٣", "a.b", [], [[]], [1, "x"], [None], [10**400], {}),
    *({"enabled": True}, {"enabled": []}, {"": ""}, {"type": 1}, *OPTIMIZERS, *SCHEDULERS),
]
SNIPPETS = [
    *(bytes([byte]) for byte in b"{}[],:\"'\\#\n\r\0\xff -."),
    *(b"/*", b"*/", b"//", b"'''", b"\\u", b"\\ud800", b"1e999", b"9" * 4400, b"[" * 2000),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff", b"NaN", b"-Infinity", b"True", b"{a:" * 900),
]


def paths_of(tree, path=()):
    for key, value in tree.items():
        yield [*path, key]
        if isinstance(value, dict):
            yield from paths_of(value, (*path, key))


def mutated_tree(rng):
    tree = copy.deepcopy(SEED)
    tree["expert_parallel"]["enabled"] = rng.random() < 0.5
    for key in rng.sample(SIZES, rng.choice([0, 0, 1, 2, 4])):
        block, _, name = key.rpartition(".")
        tree.get(block, tree)[name] = rng.choice(
            [0, 1, 2, 2, 3, 6, "2", 2.0, *rng.sample(VALUES, 2)]
        )
    for _ in range(rng.randint(0, 4)):
        *outer, name = rng.choice(rng.choice([PATHS, list(paths_of(tree))]))
        block = tree
        for key in outer:
            if not isinstance(block.get(key), dict):
                block[key] = {}
            block = block[key]
        if rng.random() < 0.2:
            block.pop(name, None)
        if rng.random() < 0.15:
            name = name[: rng.randint(0, len(name))] + rng.choice(["", "s", ".", "\ud800"])
        block[name] = copy.deepcopy(rng.choice(VALUES))
    return tree


def mutated_text(rng):
    text = json.dumps(mutated_tree(rng), indent=rng.choice([None, 1]))
    if rng.random() < 0.2:
        text = text.replace('"', "")
    data = bytearray(text.encode(rng.choice(["utf-8"] * 6 + ["utf-16", "utf-32-be"])))
    for _ in range(rng.randint(0, 3)):
        at = rng.randint(0, len(data))
        data[at : at + rng.choice([0, 0, 1, 20, len(data)])] = rng.choice(SNIPPETS)
    return bytes(data)


def run_case(seed, file):
    """Whether the case was accepted. Anything but a ConfigError escapes."""
    rng = random.Random(seed)
    form = rng.choice(["dict", "dict", "file", "file", "inline", "base64"])
    source = mutated_tree(rng) if form == "dict" else mutated_text(rng)
    if form == "file":
        file.write_bytes(source)
        source = file
    elif form != "dict":
        source = (source if form == "inline" else base64.urlsafe_b64encode(source)).decode("latin1")
    ranks = rng.choice([1, 2, 6])
    try:
        config, _ = review(source, ranks, allow_auto=False)
    except ConfigError as error:
        assert len(str(error).encode()) < 20_000
        return False
    micro, steps = config.train_micro_batch_size_per_gpu, config.gradient_accumulation_steps
    sharing = config.sequence_parallel_size * config.tensor_size
    assert config.train_batch_size == micro * steps * ranks // sharing
    return True


def main(seconds, seed=0):
    kinds, accepted, slowest, first = {}, 0, 0.0, seed
    with tempfile.TemporaryDirectory() as folder:
        while time.process_time() < seconds:
            start = time.process_time()
            try:
                accepted += run_case(seed, Path(folder, "config.json"))
            except Exception as error:
                if kinds.setdefault(repr(error)[:40], seed) == seed:
                    print(f"seed {seed}: {error!r:.300}", flush=True)
            slowest = max(slowest, time.process_time() - start)
            seed += 1
    print(f"{seed - first} cases, {accepted} accepted, {len(kinds)} faults, worst {slowest:.2f} s")
    return bool(kinds)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
