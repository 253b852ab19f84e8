"""Writes what fixtures/zeropp-lossy lacks. Those files are a promise: never rewrite them.

    PYTHONPATH=CHECKOUT:tests python tests/checkpoint/make_lossy_fixtures.py

CHECKOUT holds the release whose checkpoints must keep resuming.
"""

import json

from lossy_fixtures import CASES, FOLDER, save_and_carry_on
from oracle import ranks_of_this_checkout

if __name__ == "__main__":
    with ranks_of_this_checkout() as ranks:
        for name, (size, _) in CASES.items():
            if not (folder := FOLDER / name).exists():
                expected = ranks.run(size, save_and_carry_on, name, folder)[0]
                (folder / "expected.json").write_text(json.dumps(expected) + "\n")
