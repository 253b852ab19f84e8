"""A rank pulls the bits that a collective would have given it, and changes nothing on any rank."""

import socket

import oracle
import pytest
import torch
import torch.distributed as dist
from lone_reads import MODES, assert_equal, start
from ranks import Failure, Log

from zeropp.comm import pulls
from zeropp.comm.collective import Action
from zeropp.comm.server import as_line
from zeropp.comm.transfer import alone
from zeropp.comm.world import current_world
from zeropp.state.bucket import Weights, publish
from zeropp.state.pulls import pull_masters, pull_weights


def _gather(bucket):
    if bucket.state is Weights.UNPUBLISHED:
        publish([bucket])
    what = Action.GATHER(bucket.name)
    return bucket.gathering.run(what, lambda: alone(bucket.gather_now())).whole.clone()


def _pull(bucket):
    inner = range(128, bucket.numel)
    return pull_weights(bucket), pull_masters(bucket, inner, bucket.dtype)


def _pull_and_gather(settings, folder):
    engine = start(settings, folder)
    buckets = engine._runtime.model.buckets
    for step in range(3):
        oracle.advance(engine, [step])
        if step == 1:
            engine.offload_states()
        # Nothing holds the puller back until its peers have finished the step.
        first = [_pull(bucket) for bucket in buckets if engine.global_rank == step]
        engine.reload_states()
        expected = [(_gather(bucket), bucket.read()[128:]) for bucket in buckets]
        assert_equal(first or expected, expected)
        assert_equal([_pull(bucket) for bucket in buckets], expected)
    return engine.stats()["bytes_pulled"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_a_pull_gives_the_bits_of_a_gather(ranks, mode, tmp_path):
    size, settings = MODES[mode]
    assert min(ranks.run(size, _pull_and_gather, settings, tmp_path)) > 0


def _knock(secret_is_right):
    """Return what this rank's own server says to a pull, or b"" if it hangs up."""
    engine = start(oracle.config(3), None)
    world, bucket = current_world(), engine._runtime.model.buckets[0]
    host, port, secret, proof = world._server._contacts[world.rank]
    request = as_line(bucket.offer.name, world.ballots.positions, 0, ["shard", 0, False])
    with socket.create_connection((host, port), 60) as connection:
        connection.sendall((secret if secret_is_right else bytes(32)) + as_line("pulls") + request)
        return connection.makefile("rb").read(37).removeprefix(proof)


@pytest.mark.slow
def test_the_server_answers_only_to_its_secret(ranks):
    assert ranks.run(3, _knock, True) == [b"[null"] * 3
    assert ranks.run(3, _knock, False) == [b""] * 3


def _pull_at_each_step(steps):
    engine = start(oracle.config(3), None)
    world, before = current_world(), (pulls._SLOW_SECONDS, pulls._SLOW_SHARE)
    world.pulls._occasions, world.pulls._has_warned = 0, False
    pulls._SLOW_SECONDS = pulls._SLOW_SHARE = 0
    with Log() as log:
        for step in range(steps):
            oracle.advance(engine, [step])
            for bucket in engine._runtime.model.buckets * (engine.global_rank == 1):
                pull_weights(bucket)
    pulls._SLOW_SECONDS, pulls._SLOW_SHARE = before
    return log.text.count("Make those on every rank")


@pytest.mark.slow
def test_frequent_slow_pulls_are_reported_once(ranks):
    assert ranks.run(3, _pull_at_each_step, 3) == [0, 0, 0]
    assert ranks.run(3, _pull_at_each_step, 12) == [0, 1, 0]


def _pull_from_the_dead():
    engine = start(oracle.config(3), None)
    if engine.global_rank == 1:
        current_world().close()
    dist.barrier()
    if engine.global_rank == 0:
        with torch.no_grad():
            pull_weights(engine._runtime.model.buckets[0])


@pytest.mark.slow
def test_a_dead_peer_is_an_error(ranks):
    result = ranks.attempt(2, _pull_from_the_dead)[0]
    assert isinstance(result, Failure)
    assert "RankError" in result.kinds
    assert "rank 0: waiting to read the parameters of" in result.message
