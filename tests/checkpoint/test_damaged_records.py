"""The records of local steps and of version 2's types, damaged behind valid checksums."""

import collections
import datetime
import enum
import random
import shutil

import fuzz_readers
import oracle
import pytest
import torch.distributed as dist
from saved_runs import THOROUGH

from zeropp.errors import CheckpointError

Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "red green")
CLIENT = {"kinds": [Pair(1, range(3)), Colour.red, datetime.date(2020, 1, 2)]}


def load_damaged(folder, seeds):
    """Returns how many were refused. Any other error is a fault."""
    settings = oracle.config(2, zeropp={"ranks_per_node": 1, "local_steps": {"every": 1}})
    engine = oracle.start(lambda: oracle.Stack(depth=1), settings)
    oracle.advance(engine, range(2))
    engine.save_checkpoint(folder / "clean", "tag", CLIENT)
    refused, manifest = 0, folder / "run/tag/manifest.json"
    for seed in seeds:
        if dist.get_rank() == 0:
            shutil.copytree(folder / "clean", folder / "run", dirs_exist_ok=True)
            tree, kind = fuzz_readers.read_manifest(manifest), "group" if seed % 4 else "client"
            fuzz_readers.damage_record(
                manifest.parent, tree, random.Random(seed), f"records/{kind}"
            )
            fuzz_readers.write_manifest(manifest, tree)
        dist.barrier()
        try:
            engine.load_checkpoint(folder / "run")
            engine.synchronize()
        except CheckpointError:
            refused += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        dist.barrier()
    return refused


@pytest.mark.slow
def test_a_damaged_record_is_refused_or_harmless(ranks, tmp_path):
    seeds = range(3000 if THOROUGH else 100)
    refused, _ = ranks.run(2, load_damaged, tmp_path, seeds)
    assert 0 < refused < len(seeds)
