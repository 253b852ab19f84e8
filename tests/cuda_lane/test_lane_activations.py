"""Offloaded activations on streams: no race, no wait of the host, and bounded pinned memory."""

from functools import partial
from unittest import mock

import oracle
import pytest
import torch
from oracle import Stack, config, sgd
from stand_in import counting, take_faults

from zeropp.plan.policy import choose_place
from zeropp.state import movers
from zeropp.training.activations import Offloader


class Long(Stack):
    """Its length varies, and is greatest in the first step."""

    def batch(self, generator):
        length = 200 - self.step_number * int(torch.randint(1, 25, (), generator=generator))
        return torch.randint(17, (4, length), generator=generator)


def offloading(stage, device, folder=None):
    return config(stage, zeropp={"offload_activations": {"device": device, "nvme_path": folder}})


def with_a_forgotten_forward(forward, backward, batch):
    forward(batch)
    backward(forward(batch))


@pytest.mark.parametrize(
    ("stage", "recompute", "device"),
    [(2, None, "cpu"), (3, "plain", "cpu"), (3, "reentrant", "nvme")],
)
def test_training_is_plain_pytorchs(ranks, tmp_path, stage, recompute, device):
    make, settings = partial(Long, 5, recompute=recompute), offloading(stage, device, str(tmp_path))
    oracle.check(ranks, 2, make, settings, optimizer=sgd, steps=2, loop=with_a_forgotten_forward)


def count_steady_steps():
    engine = oracle.start(partial(Long, 6, recompute="plain"), offloading(3, "cpu"))
    oracle.advance(engine, range(2))
    batches = []
    for step in (2, 3):
        engine.module.step_number = step
        batches.append(oracle.draw(engine.module, step, 0))
    with counting() as counts:
        for batch in batches:
            engine.backward(engine(batch))
            engine.step()
    return counts, sum(batch.numel() * 13 * 4 for batch in batches)


def test_a_steady_step_adds_no_wait_and_pins_nothing(ranks):
    for counts, layer_input in ranks.run(2, count_steady_steps):
        assert (counts.host_waits, counts.pinned_bytes) == (2, 0)
        assert counts.to_host >= 6 * layer_input and counts.to_device >= 4 * layer_input


def chain_of_sines():
    device = torch.device("cuda", torch.cuda.current_device())
    offloader = Offloader(device, choose_place(device, "cpu", True))
    x = torch.ones(1 << 13, device=device, requires_grad=True)
    for runs_backward in (False, True):
        with offloader.hooks():
            y = x
            for _ in range(8):
                y = y.sin() + y.cos()  # saved twice, so its first read does not drop the copy
        if runs_backward:
            y.sum().backward()
    torch.cuda.synchronize()


@pytest.mark.parametrize("dropped", [None, "wait", "__del__"])
def test_each_wait_is_needed(dropped):
    """A copy is awaited before its buffer is read, and before that is freed."""
    with mock.patch.object(movers.Copy, dropped or "unused", lambda copy: copy.memory, create=True):
        chain_of_sines()
    assert ("race" in take_faults().lower()) == bool(dropped)
