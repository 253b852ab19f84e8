"""State that a release saved from 8 bits loads exactly, and the neighbours of its spike train."""

import pytest
import torch
from coded_fixtures import FOLDER, SPIKE, start, state_of, train


def load():
    engine = start()
    engine.load_checkpoint(FOLDER)
    return state_of(engine)


@pytest.mark.parametrize("size", [1, 2])
def test_released_state_in_8_bits_loads_exactly(ranks, size):
    expected = torch.load(FOLDER / "expected.pt")
    for found in ranks.run(size, load):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def train_with_and_without_a_break(folder):
    train(unbroken := start(), range(10))
    unbroken.save_checkpoint(folder)
    before = state_of(unbroken)["weight"]
    (resumed := start()).load_checkpoint(folder)
    for engine in (unbroken, resumed):
        train(engine, range(10, 40))
    return before, state_of(unbroken), state_of(resumed)


def test_groups_of_every_width_train_and_resume_bit_for_bit(ranks, tmp_path):
    before, unbroken, resumed = ranks.run(2, train_with_and_without_a_break, tmp_path)[0]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    moves = (before - unbroken["weight"]).mean(1).tolist()
    assert moves[SPIKE[0]] == pytest.approx(moves[0], rel=0.1)
