"""Writes fixtures/zeropp-packed, if it is missing. Those files are a promise: never rewrite them.

    PYTHONPATH=CHECKOUT:tests python tests/checkpoint/make_packed_fixtures.py

CHECKOUT holds the release that first wrote format 1, which knew no packed weights.
"""

from functools import partial
from pathlib import Path

import oracle
import packed_models as models
import torch

import zeropp

FOLDER = Path(__file__).resolve().parent / "fixtures/zeropp-packed"
BASES = [
    models.four_bit,
    partial(models.four_bit, storage=torch.bfloat16, double=True),
    models.eight_bit,
    models.OddDtypes,
]


def save(folder):
    model = oracle.build(partial(models.Model, BASES), 0)
    settings = oracle.config(3, zero=oracle.LOCO)
    engine = zeropp.initialize(model=model, optimizer=oracle.sgd(model), config=settings)[0]
    oracle.advance(engine, range(1))
    engine.save_checkpoint(folder)
    return models.base_bits(model), oracle.advance(engine, range(1, 2))


if __name__ == "__main__" and not FOLDER.exists():
    with oracle.ranks_of_this_checkout() as ranks:
        torch.save(ranks.run(2, save, FOLDER)[0], FOLDER / "expected.pt")
