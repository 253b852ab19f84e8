"""`Mesh.together`: ranks go on together if all come to a call, and else each caller goes alone."""

import math
import time

import pytest
import torch.distributed as dist
from ranks import Failure

from zeropp.comm import ballots
from zeropp.comm.collective import Action
from zeropp.comm.mesh import Mesh
from zeropp.comm.world import current_world

READ, OTHER, FORWARD = Action.READ("a"), Action.READ("b"), Action.START_PASS("a forward")


def _mesh(patience, timeout=60):
    """With a long `patience`, a caller that goes alone within the timeout has found evidence."""
    ballots._PATIENCE = patience
    mesh = Mesh.of_hosts(current_world(), timeout).connect(
        2 if dist.get_world_size() == 4 else None
    )
    mesh.barrier(Action.START())
    return mesh


def _play(scene, patience=1000, fan_out=8):
    before = ballots._PATIENCE, ballots._FAN_OUT
    try:
        ballots._FAN_OUT = fan_out
        mesh = _mesh(patience, timeout=2000)
        seen = scene(mesh, mesh.rank)
        return seen, mesh.together(Action.START(), 5, 1 << mesh.rank, patient=True)
    finally:
        ballots._PATIENCE, ballots._FAN_OUT = before


def _all_come(mesh, rank):
    time.sleep(0.1 * (rank == 1))
    return mesh.together(READ, flags=2 << rank)


def _peers_in_a_barrier(mesh, rank):
    seen = [mesh.together(READ) for _ in range(3 * (rank == 1))]
    dist.barrier()
    return seen


def _peers_in_a_collective(mesh, rank):
    seen = [mesh.together(FORWARD, 1, patient=True) for _ in range(3 * (rank == 1))]
    mesh.barrier(Action.STEP())
    return seen


def _peers_in_their_node(mesh, rank):
    seen = [mesh.together(READ) for _ in range(3 * (rank == 1))]
    mesh.split(1)[0].barrier(Action.STEP())
    return seen


def _peers_at_a_forward(mesh, rank):
    seen = [mesh.together(READ) for _ in range(3 * (rank == 1))]
    assert mesh.together(FORWARD, 1, patient=True) == 0
    return seen


def _peers_at_another_read(mesh, rank):
    seen = [mesh.together(READ) for _ in range(3 * (rank == 1))]
    assert mesh.together(OTHER) == 0
    return seen


def _peers_asleep(mesh, rank):
    store = dist.distributed_c10d._get_default_store()
    key = f"read on mesh {mesh.control.number}"
    if rank != 1:
        while not store.check([key]):
            time.sleep(0.01)
        return []
    seen = [mesh.together(READ) for _ in range(3)]
    store.set(key, "")
    return seen


def _a_straggler(mesh, rank):
    time.sleep(0.5 * (rank == 1))
    return mesh.together(FORWARD, 1, patient=True)


def test_ranks_that_all_come_go_on_together(ranks):
    assert ranks.run(2, _play, _all_come) == [(6, 3)] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "scene",
    [
        _peers_in_a_barrier,
        _peers_in_a_collective,
        _peers_in_their_node,
        _peers_at_a_forward,
        _peers_at_another_read,
    ],
)
def test_a_caller_goes_alone_on_evidence(ranks, scene):
    found = ranks.run(4, _play, scene, fan_out=2)
    assert found == [([None] * 3 * (rank == 1), 15) for rank in range(4)]


@pytest.mark.slow
def test_without_evidence_only_a_patient_caller_waits(ranks):
    assert ranks.run(3, _play, _peers_asleep, 0.05) == [([], 7), ([None] * 3, 7), ([], 7)]
    assert ranks.run(3, _play, _a_straggler, 0.05) == [(0, 7)] * 3


def _a_loop_out_of_step(mesh, rank):
    """Rank 1 comes once rank 0 is at work alone, which it is until rank 1 has voted four times."""
    store, key = dist.distributed_c10d._get_default_store(), f"alone {mesh.control.number}"
    held = mesh.world.ballots
    circle, seen = held._circles[range(2)], []
    if rank == 0:
        seen.append(mesh.together(FORWARD))
        held.pulled_at, first = math.inf, circle.number
        store.set(key, "")
        while circle.number < first + 4:
            time.sleep(0.01)
    while not store.check([key]):
        time.sleep(0.01)
    seen.append(mesh.together(FORWARD, patient=rank == 0))
    held.pulled_at = -math.inf
    return seen


@pytest.mark.slow
def test_ranks_that_all_make_a_call_in_a_loop_meet_again(ranks):
    assert ranks.run(2, _play, _a_loop_out_of_step, 0.01) == [([None, 0], 3), ([0], 3)]


def _lose_a_rank(how):
    mesh = _mesh(1000, timeout=2)
    if mesh.rank == 2:
        return current_world().close() if how == "dead" else None
    return mesh.together(FORWARD, 1, patient=True)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["dead", "absent"])
def test_a_rank_that_never_comes_is_an_error(ranks, how):
    for result in ranks.attempt(3, _lose_a_rank, how)[:2]:
        assert isinstance(result, Failure)
        assert "ranks 0, 1: waiting to start a forward" in result.message
        assert "rank 2: gone" in result.message
