"""What `initialize` sets up between ranks: sockets, timeouts, and the kernels."""

import contextlib
import os
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import Stack, adamw, config
from ranks import Log

import zeropp
from zeropp.comm.collective import Action
from zeropp.comm.control import Control, new_host_group
from zeropp.comm.mesh import Mesh
from zeropp.comm.world import current_world
from zeropp.errors import RankError
from zeropp.op_builder import BuildError, OpBuilder


def open_sockets():
    """By inode, not by count: those of an earlier test's engine may close at any moment."""
    targets = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
    return {target for target in targets if "/socket:" in target}


def sockets_of_a_host_group():
    dist.barrier()
    before = open_sockets()
    control = Control(new_host_group(60), ranks_per_node=3, timeout_seconds=60)
    control.connect()
    ranks = control.all_gather_object(dist.get_rank())
    dist.barrier()
    return len(open_sockets() - before), ranks


def test_a_rank_connects_only_to_those_that_it_talks_to(ranks):
    # Two others in its node and one in the other node, of five, and one socket to listen on.
    assert ranks.run(6, sockets_of_a_host_group) == [(4, list(range(6)))] * 6
    ranks.stop()


@pytest.mark.slow
def test_a_rank_among_512_talks_to_few():
    def partners(rank):
        group = mock.Mock(rank=lambda: rank, size=lambda: 512)
        Control(group, ranks_per_node=8, timeout_seconds=1).connect()
        return {call.args[1] for call in group.send.call_args_list}

    everyones = [partners(rank) for rank in range(512)]
    assert {len(each) for each in everyones} == {5 + 11}
    assert all(rank in everyones[peer] for rank in range(512) for peer in everyones[rank])


def broadcast_from_each(ranks_per_node):
    mesh, seen = Mesh.of_hosts(current_world()).connect(ranks_per_node), []
    for source in range(dist.get_world_size()):
        values = torch.full((2, 3), dist.get_rank()).t()
        mesh.broadcast(Action.START(), values, source)
        seen.append(values.unique().tolist())
    return seen, mesh.all_reduce_object(Action.START(), {dist.get_rank()}, set.union)


@pytest.mark.parametrize(("size", "ranks_per_node"), [(3, 3), (4, 4), (4, 2), (4, 1)])
def test_broadcasts_and_unions_reach_every_rank(ranks, size, ranks_per_node):
    expected = [[source] for source in range(size)], set(range(size))
    assert ranks.run(size, broadcast_from_each, ranks_per_node) == [expected] * size


def pause_after_a_second_initialize():
    patient = oracle.start(Stack, config(2, zeropp={"timeout_seconds": 120}))
    hasty = oracle.start(Stack, config(2, zeropp={"timeout_seconds": 60}))
    hasty.set_timeout(0.05)
    time.sleep(dist.get_rank())
    return len(oracle.advance(patient, range(1)))


def test_each_engine_keeps_its_own_timeout(ranks):
    assert ranks.run(2, pause_after_a_second_initialize) == [1, 1]


def share_a_model():
    trainer = oracle.start(Stack, config(3, zeropp={"timeout_seconds": 3000}))
    with Log() as log:
        settings = config(3, zeropp={"timeout_seconds": 70})
        zeropp.initialize(model=trainer.module, config=settings)[0].set_timeout(50)
    with Log() as quiet:
        trainer.set_timeout(60)
    return log.text, quiet.text


def test_engines_that_share_a_model_are_told_that_they_share_a_timeout(ranks):
    [(said, said_to_trainer)] = ranks.run(1, share_a_model)
    assert "timeout_seconds is 70, but" in said and "which is 3000" in said
    assert "set_timeout also applies to the engine that trains" in said and not said_to_trainer


def timeouts_in_effect(rendezvous, seconds):
    rank = dist.get_rank()
    dist.barrier()  # gloo fails a rank that is still connecting when its peer leaves
    dist.destroy_process_group()
    timeout = seconds and timedelta(seconds=seconds)
    zeropp.init_distributed(
        init_method=f"file://{rendezvous}", rank=rank, world_size=2, timeout=timeout
    )
    engines = [oracle.start(Stack, config(1, zeropp=own)) for own in ({}, {"timeout_seconds": 90})]
    return [engine._manager.mesh.control.timeout_seconds for engine in engines]


@pytest.mark.parametrize(("given", "expected"), [(None, 600), (1800, 1800), (7200, 7200)])
def test_a_process_groups_longer_timeout_is_the_default(ranks, tmp_path, given, expected):
    results = ranks.run(2, timeouts_in_effect, tmp_path / "store", given)
    ranks.stop()
    assert results == [[expected, 90]] * 2


def initialize_without_a_compiler_on_rank_1():
    model = oracle.build(Stack, 0)
    failure = BuildError("nvcc was not found") if dist.get_rank() == 1 else None
    with (
        mock.patch.object(OpBuilder, "load", side_effect=failure),
        pytest.raises(Exception) as error,
    ):
        zeropp.initialize(model=model, optimizer=adamw(model), config=config(3))
    return type(error.value).__name__, str(error.value), min(p.numel() for p in model.parameters())


def test_a_kernel_that_cannot_be_built_stops_every_rank_in_initialize(ranks):
    first, second = ranks.run(2, initialize_without_a_compiler_on_rank_1)
    assert first[:2] == ("RankError", "Rank 1 could not load zeropp's kernels: nvcc was not found")
    assert second[:2] == ("BuildError", "nvcc was not found")
    assert first[2] > 0 and second[2] > 0, "the model must be left whole"


def train_in_other_words():
    """Rank 1 words every action differently."""
    with contextlib.ExitStack() as stack:
        for action in Action if dist.get_rank() else ():
            stack.enter_context(mock.patch.object(action, "_value_", f"please {action.value}"))
        engine = oracle.start(oracle.Stack, oracle.config(3))
        norms = oracle.advance(engine, range(2))
        engine.module.state_dict()["head.bias"].sum()
        bias = engine.module.blocks[dist.get_rank()].norm.bias
        with pytest.raises(RankError, match="Ranks disagree") as caught:
            zeropp.utils.safe_set_full_fp32_param(bias, torch.zeros(13))
        return norms, str(caught.value).count("waiting to please")


def test_rewording_an_error_changes_nothing_that_ranks_exchange(ranks):
    (norms, plain), (same_norms, reworded) = ranks.run(2, train_in_other_words)
    assert norms == same_norms and (plain, reworded) == (0, 2)
