"""Wrote fixtures/zeropp. Those files are a promise: add new ones, and never rewrite them.

torchrun --standalone --nproc-per-node 2 make_zeropp_fixtures.py FOLDER
"""

import sys
from pathlib import Path

import tiny
from saved_runs import train_and_save

if __name__ == "__main__":
    for stage in range(4):
        folder = Path(sys.argv[1], f"stage{stage}")
        train_and_save(tiny.config(stage), folder, client_state={"epoch": 7, "span": (1, 2)})
