"""Ranks that run the same script get the same result, however late one of them is."""

import time
from unittest import mock

import players
import pytest
from programs import Block, Model, Program, Setup

from zeropp.comm import ballots

pytestmark = pytest.mark.slow


class Late(players.Sharded):
    """Rank 1 comes to the idiom after rank 0 has lost patience, and has begun to read alone."""

    def use(self, idiom):
        with mock.patch.object(ballots, "_PATIENCE", 0.01):
            time.sleep(0.3 * self.rank)
            super().use(idiom)


@pytest.mark.every_case
@pytest.mark.parametrize("idiom", ["write_through_views", "centre_gradients"])
def test_reads_and_edits_in_turn_do_not_wait_for_each_other(ranks, tmp_path, idiom):
    actions = [("train", 0), ("train_with_idiom", 1, idiom), ("train", 2)]
    program = Program(2, Model([Block()], [["call 0"]]), Setup(2), actions)
    assert not players.check(ranks, {idiom: program}, tmp_path, sharded=Late)
