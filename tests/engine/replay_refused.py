"""Play the drawn programs that this checkout refuses on another one, such as the last release.

    ZEROPP_CASES=5000 ZEROPP_REFUSED=refused.txt pytest tests/engine/test_drawn_programs.py
    PYTHONPATH=/path/to/release:$PWD/tests python tests/engine/replay_refused.py refused.txt

It fails if any of them matches PyTorch there, as refusing that one breaks a working script.
"""

import contextlib
import sys
import tempfile
from collections import Counter
from pathlib import Path

import oracle
import players
import torch
from programs import draw_program


def outcome(ranks, program):
    with tempfile.TemporaryDirectory() as folder:
        try:
            # Staging patches a private name, which another version need not have.
            refused = players.check(ranks, {"it": program}, Path(folder), contextlib.nullcontext)
        except AssertionError as error:
            return "wrong" if isinstance(error.__cause__, AssertionError) else "crashed"
    return "refused" if refused else "right"


def main(listing):
    torch.set_num_threads(1)
    seeds = [int(line.split(":")[0].split()[1]) for line in listing.read_text().splitlines()]
    counts = Counter()
    with oracle.ranks_of_this_checkout() as ranks:
        for seed in seeds:
            found = outcome(ranks, draw_program(seed))
            counts[found] += 1
            if found in ("right", "crashed"):
                print(f"seed {seed} was {found}: {draw_program(seed)}")
    print(f"Of {len(seeds)} refused programs, on this version: {dict(counts)}")
    return counts["right"] > 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
