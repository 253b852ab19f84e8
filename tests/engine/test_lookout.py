"""A call that only one rank makes fails soon, if the others went past it. Note [The lookout]."""

import time
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist

from zeropp.comm import lookout


def start(ranks_per_node):
    lookout._LOOK_SECONDS = 0.2
    ours = {"ranks_per_node": ranks_per_node}
    engine = oracle.start(oracle.Stack, oracle.config(3, zeropp=ours))
    oracle.advance(engine, range(2))
    return engine


def read_alone(ranks_per_node, then):
    engine = start(ranks_per_node)
    if dist.get_rank() == 0:
        engine.module.head.weight.sum().item()
    getattr(dist, then)()
    time.sleep(0 if dist.is_initialized() else 5)  # as a script that has other things to end


@pytest.mark.parametrize("ranks_per_node", [1, 2])
@pytest.mark.parametrize("then", ["barrier", "destroy_process_group"])
def test_the_lone_rank_learns_where_the_others_are(ranks, ranks_per_node, then):
    """The timeout is longer than the test's own."""
    with mock.patch("ranks.GRACE_SECONDS", 1):
        failure = ranks.attempt(2, read_alone, ranks_per_node, then)[0]
    assert "RankError" in failure.kinds and "rank 0: waiting to read" in failure.message
    assert f"rank 1: waiting to finish torch.distributed.{then}" in failure.message


def dawdle():
    """Rank 0 is slow, before a call of zeropp's and before one of the script's."""
    engine, late = start(2), 1.5 * (dist.get_rank() == 0)
    time.sleep(late)
    norms = oracle.advance(engine, range(2, 3))
    time.sleep(late)
    dist.all_reduce(torch.zeros(1, device=engine.device))
    return norms + oracle.advance(engine, range(3, 4)), oracle.weights(engine)


def test_a_slow_rank_raises_no_alarm(ranks):
    norms, weights = oracle.train_plain(oracle.Stack, 2, oracle.config(3), steps=4)
    oracle.assert_same(ranks.run(2, dawdle), (norms[2:], weights))
    ranks.stop()  # they look too often for other tests
