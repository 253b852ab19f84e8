"""A rank that dies or stalls ends the job within the timeout, though NCCL only queues its calls."""

import contextlib
import os
import signal
import threading
from functools import partial
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import Stack, config
from ranks import Log
from stand_in import running_ahead

from zeropp import torch_private
from zeropp.errors import RankError
from zeropp.zero import GatheredParameters

TIMEOUT_SECONDS = 2
HANG_SECONDS = 30  # then torch's watchdog would end the rank, with no word of the cause
SIGNALS = {"dies": signal.SIGKILL, "stalls": signal.SIGSTOP}
HPZ = {"zero_hpz_partition_size": 2}
SWITCH = os.environ.get("TORCH_DIST_USE_NCCL2", "1" if torch.__version__ >= "2.15" else "0")
NEW_BACK_END = SWITCH == "1" or torch.__version__ >= "2.16"
given = []  # the weights that this rank's script has got hold of


def in_forward(engine, strike):
    return engine.module.blocks[1].register_forward_hook(strike)


def in_backward(engine, strike):
    def on_output(_module, _inputs, output):
        output.register_hook(strike)

    return engine.module.blocks[-2].register_forward_hook(on_output)


def at_a_launch(_engine, strike):
    """The ranks may have agreed on the collective by then, so no host hears of the loss."""
    return mock.patch.multiple(torch_private, all_gather=strike, coalescing=strike)


def train(engine):
    oracle.advance(engine, range(3, 5))


def log_the_loss(engine):
    """No call of ours is under way to raise, so the warning must come before the number does."""
    warning = ""
    with contextlib.suppress(RankError), Log() as log:
        loss = engine(oracle.draw(engine.module, 3, 0))
        loss.item()
        warning = log.text
    assert "loss.item() that was waiting, is garbage" in warning
    engine.backward(loss)


def read_weights(engine):
    """All that is in a unit, which is one all-gather."""
    block = engine.module.blocks[0]
    with GatheredParameters(list(block.parameters())):
        given.append([param.detach().cpu() for param in block.parameters()])


def read_one_weight(engine):
    given.append(next(engine.module.blocks[0].parameters()).detach().cpu())


def lose_the_last_rank(hung, settings, fate, place, work, ahead, nodes):
    """Returns the error, and the steps that were taken."""
    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ["NCCL_HOSTID"] = str(rank * nodes // size)
    pids = [None] * size
    dist.all_gather_object(pids, os.getpid())
    engine = oracle.start(partial(Stack, 8), settings)
    oracle.advance(engine, range(3))  # from here on the collectives are launched on a guess
    torch.cuda.synchronize()
    dist.barrier()
    engine.set_timeout(TIMEOUT_SECONDS)
    if rank == size - 1:
        with place(engine, lambda *_: os.kill(os.getpid(), SIGNALS[fate])):
            return work(engine)

    def kill(*ranks):
        for each in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pids[each], signal.SIGKILL)

    def end_the_hang():
        hung.touch()
        kill(-1, rank)

    threading.Timer(TIMEOUT_SECONDS + HANG_SECONDS, end_the_hang).start()
    host = running_ahead() if ahead else contextlib.nullcontext()
    try:
        with host, pytest.raises(RankError) as error:
            work(engine)
        torch.cuda.synchronize()  # the abort has freed all that was queued
    finally:
        kill(-1)
    assert not given
    return str(error.value), engine.global_steps


# With `ahead` the host goes on to its next real wait. Without, a launch blocks it, as on a GPU
# whose queue is full.
CASES = {
    "stalls in forward": (2, config(3), "stalls", in_forward, train, True, 1),
    "dies in backward": (2, config(3), "dies", in_backward, train, False, 1),
    "dies in the step": (2, config(2), "dies", at_a_launch, train, True, 1),
    "dies on another node": (2, config(3), "dies", in_forward, train, False, 2),
    "stalls on two tracks": (4, config(3, zero=HPZ), "stalls", in_backward, train, True, 2),
    "dies before a loss is read": (2, config(3), "dies", in_forward, log_the_loss, True, 1),
    "dies in a read": (2, config(3), "dies", at_a_launch, read_weights, True, 1),
    "stalls in a small read": (2, config(3), "stalls", at_a_launch, read_one_weight, True, 1),
}


@pytest.mark.parametrize("case", CASES)
def test_the_others_raise_and_are_given_no_garbage(ranks, case, monkeypatch, tmp_path):
    monkeypatch.setattr("ranks.GRACE_SECONDS", 2 * HANG_SECONDS)
    size, settings, *rest, nodes = CASES[case]
    settings = settings | {"zeropp": {"ranks_per_node": size // nodes}}
    ranks.stop()  # NCCL reads the name of its host as it starts
    hung = tmp_path / "hung"
    *others, lost = ranks.attempt(size, lose_the_last_rank, hung, settings, *rest, nodes)
    assert lost.message == "died" and not hung.exists()
    for found in others:
        if nodes > 1 and NEW_BACK_END and getattr(found, "status", None) == -signal.SIGABRT:
            continue  # it ends the process as soon as it sees the network's error
        assert isinstance(found, tuple), found
        message, steps = found
        assert "stopped answering" in message and f"(now {TIMEOUT_SECONDS})" in message
        assert steps == 3
