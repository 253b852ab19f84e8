"""A call that only one rank makes fails soon, if the others went past it."""

import time
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist

from zeropp.comm import watchdog

pytestmark = pytest.mark.slow


def start(ranks_per_node):
    watchdog._LOOK_SECONDS = 0.2
    ours = {"ranks_per_node": ranks_per_node}
    engine = oracle.start(oracle.Stack, oracle.config(3, zeropp=ours))
    oracle.advance(engine, range(2))
    return engine


def edit_alone(ranks_per_node, then):
    engine = start(ranks_per_node)
    if dist.get_rank() == 0:
        engine.module.head.weight.data.mul_(2)
    {"barrier": dist.barrier, "all_gather": lambda: dist.all_gather_object([0, 0], 0)}[then]()


@pytest.mark.parametrize("ranks_per_node", [1, 2])
@pytest.mark.parametrize("then", ["barrier", "all_gather"])
def test_the_lone_rank_learns_where_the_others_are(ranks, ranks_per_node, then):
    """The timeout is longer than the test's own."""
    with mock.patch("ranks.GRACE_SECONDS", 1):
        failure = ranks.attempt(2, edit_alone, ranks_per_node, then)[0]
    assert "RankError" in failure.kinds
    assert "rank 0: waiting to edit head.weight" in failure.message
    assert f"rank 1: waiting to finish torch.distributed.{then}" in failure.message


class SlowToArrive:
    def __reduce__(self):
        return time.sleep, (1.5,)


def dawdle():
    """Rank 0 is slow, before a call of zeropp's and before one of the script's."""
    engine, late = start(2), 1.5 * (dist.get_rank() == 0)
    time.sleep(late)
    norms = oracle.advance(engine, range(2, 3))
    time.sleep(late)
    dist.all_reduce(torch.zeros(1, device=engine.device))
    # Rank 1 is slow inside a call, and with a receive to its credit.
    mail = torch.zeros(1, device=engine.device)
    early = dist.irecv(mail, 0) if dist.get_rank() and mail.is_cpu else None
    dist.broadcast_object_list([SlowToArrive()])
    norms += oracle.advance(engine, range(3, 4))
    if mail.is_cpu:
        (early or dist.isend(mail, 1)).wait()
    return norms, oracle.weights(engine)


def test_a_slow_rank_raises_no_alarm(ranks):
    norms, weights = oracle.train_plain(oracle.Stack, 2, oracle.config(3), steps=4)
    oracle.assert_same(ranks.run(2, dawdle), (norms[2:], weights))
    ranks.stop()  # they look too often for other tests
