"""If a rank, the store or the network stands still, the others raise RankError in time and exit."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import Stack, adamw, config
from two_hosts import ON_CPU, slurm_task, wait_for

import zeropp
from zeropp.comm import bootstrap, control, links, mesh, nccl, report, world
from zeropp.errors import RankError
from zeropp.training import adoption
from zeropp.zero import GatheredParameters, Init

pytestmark = pytest.mark.slow

TRAIN = Path(__file__).with_name("stalling_training.py")
HANG_SECONDS = 60  # far above the tests' timeouts, and far below every default


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def assert_exits_with_rank_error(process):
    _, stderr = process.communicate(timeout=HANG_SECONDS)
    assert process.returncode in (1, -signal.SIGALRM), stderr
    assert "RankError: A rank stopped answering" in stderr and "(now 2)" in stderr


def test_the_link_between_two_hosts_drops(hosts):
    tasks = [
        hosts.start(host, sys.executable, TRAIN, env=ON_CPU | slurm_task(n, n, 0, "1(x2)", 2))
        for n, host in enumerate(["gpu08", "gpu09"])
    ]
    assert [task.stdout.readline() for task in tasks] == ["training\n"] * 2
    hosts.run("gpu08", "ip", "link", "set", "cable", "down")
    try:
        for task in tasks:
            assert_exits_with_rank_error(task)
    finally:
        hosts.run("gpu08", "ip", "link", "set", "cable", "up")


def test_the_host_of_the_store_stalls():
    job = os.environ | {"MASTER_PORT": free_port()}
    _, second = tasks = [
        subprocess.Popen(
            [sys.executable, TRAIN, "--freeze"],
            env=job | slurm_task(number, 0, number, "2", 2),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for number in range(2)
    ]
    try:
        assert "training\n" in second.stdout
        assert_exits_with_rank_error(second)
    finally:
        for task in tasks:
            task.kill()
            task.communicate()


def program(settings, init):
    with Init(config=settings if init == "configured" else None, enabled=bool(init)):
        model = Stack()
    with GatheredParameters(model.head.weight, modifier_rank=0):
        pass
    engine = zeropp.initialize(model=model, optimizer=adamw(model), config=settings)[0]
    oracle.advance(engine, range(1))


# The Init block that builds the model, if any, and the call that a rank freezes in. It does so once
# the ranks have agreed on a collective whose description starts with the given words.
PLACES = {
    "before_the_meeting": (None, bootstrap, "discover", ""),
    "in_the_roll_call": (None, bootstrap, "call_roll", ""),
    "starting_the_backend": (None, dist, "init_process_group", ""),
    "before_the_host_group": (None, world, "new_host_group", ""),
    "before_the_first_connection": (None, control.Control, "connect", ""),
    "comparing_configs": (None, control.Control, "exchange", "read the config"),
    "entering_Init": ("configured", world, "new_host_group", ""),
    "sharding_under_Init": ("configured", links.HostLink, "broadcast", "shard"),
    "gathering_after_Init": ("configured", links.Link, "all_gather", "gather"),
    "taking_over_from_Init": ("plain", adoption, "initial_values", ""),
    "in_a_gather": (None, links.Link, "all_gather", "start forward"),
    "in_a_reduction": (None, links.Link, "all_to_all", "reduce the gradients"),
    "in_the_step": (None, control.Control, "all_reduce_object", "step the optimizer"),
    "starting_NCCL": (None, nccl.NcclLink, "connect", ""),
}
# NCCL does not pass through these calls.
GLOO_ONLY = ["sharding_under_Init", "in_a_reduction", "in_the_step"]


@contextlib.contextmanager
def freezing_in(owner, name, after):
    agreed, original = [""], getattr(owner, name)

    def noting(kind, method):
        agree = getattr(kind, method)

        def note(self, what, *args, **kwargs):
            result = agree(self, what, *args, **kwargs)
            agreed.append(str(what))
            return result

        return mock.patch.object(kind, method, note)

    def freeze(*args, **kwargs):
        if agreed[-1].startswith(after):
            signal.raise_signal(signal.SIGSTOP)
        return original(*args, **kwargs)

    with (
        noting(control.Control, "agree"),
        noting(mesh.Mesh, "together"),
        mock.patch.object(owner, name, freeze),
    ):
        yield


def is_frozen(pid):
    return "T (stopped)" in Path(f"/proc/{pid}/status").read_text()


def one_rank_freezes(place, victim, port):
    init, *where = PLACES[place]
    program(config(3), init)  # first-time costs must not meet the short timeout
    rank, pids = dist.get_rank(), [None, None]
    dist.all_gather_object(pids, os.getpid())
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)  # so rank 0 has the store
    settings = config(3, zeropp={"timeout_seconds": 2})
    if rank == victim:
        with freezing_in(*where):
            return program(settings, init)

    def end_the_hang():
        for pid in (pids[victim], os.getpid()):
            os.kill(pid, signal.SIGKILL)

    threading.Timer(HANG_SECONDS, end_the_hang).start()
    try:
        with mock.patch.object(report, "_PATIENCE_SECONDS", 0.1), pytest.raises(RankError) as error:
            program(settings, init)
        wait_for(lambda: is_frozen(pids[victim]))
    finally:
        os.kill(pids[victim], signal.SIGKILL)
    assert error.value.__context__ is error.value.__cause__, "it waited a second time"
    return str(error.value)


# Rank 0 is the harder case, as the store stands still with it.
QUICK = ["in_the_roll_call", "entering_Init", "sharding_under_Init", "taking_over_from_Init"]
QUICK += ["in_a_gather", "in_a_reduction", "in_the_step", "starting_NCCL"]
CASES = [(place, 0) for place in QUICK]
if os.environ.get("ZEROPP_THOROUGH"):
    CASES = [(place, victim) for place in PLACES for victim in (0, 1)]


@pytest.mark.parametrize(("place", "victim"), CASES)
@pytest.mark.sample(
    "in_the_roll_call-0",
    "sharding_under_Init-0",
    "in_a_gather-0",
    "in_a_reduction-0",
    "in_the_step-0",
    "starting_NCCL-0",
)
def test_a_rank_freezes(ranks, place, victim):
    if place in (GLOO_ONLY if torch.cuda.device_count() > 1 else ["starting_NCCL"]):
        pytest.skip("not a wait of ours on this backend")
    said = ranks.attempt(2, one_rank_freezes, place, victim, free_port())[1 - victim]
    assert isinstance(said, str), said
    assert "timeout_seconds in the config (now 2)" in said
