"""A scheduler that has only a `step` resumes where it was."""

import logging

import oracle
import pytest
import torch
from oracle import Stack, config, sgd

from zeropp.errors import CheckpointError


class WarmThenDecay:
    def __init__(self, optimizer):
        self.optimizer, self.groups, self.count = optimizer, optimizer.param_groups, 0
        self.curve = lambda count: 0.02 * count
        self.decay = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2], 0.5)

    def step(self):
        self.count += 1
        if self.count > 2:
            self.decay.step()
        else:
            self.groups[0]["lr"] = self.curve(self.count)


def start(stage):
    return oracle.start(Stack, config(stage), sgd, lr_scheduler=WarmThenDecay)


def resume(folder):
    for stage, first, last in [(0, 0, 1), (2, 1, 3), (3, 3, 5)]:
        engine = start(stage)
        if first:
            engine.load_checkpoint(folder)
        oracle.advance(engine, range(first, last))
        engine.save_checkpoint(folder)
    engine.lr_scheduler.logger = logging.getLogger("test")
    with pytest.raises(CheckpointError, match=r"Give it state_dict.*WarmThenDecay\['logger'\]"):
        engine.save_checkpoint(folder)
    return oracle.weights(engine)


@pytest.mark.slow
def test_its_attributes_are_its_state(ranks, tmp_path):
    schedulers = []

    def scheduled(model):
        schedulers.append(WarmThenDecay(sgd(model)))
        return schedulers[0].optimizer

    how = {"steps": 5, "between": lambda *_: schedulers[0].step()}
    expected = oracle.train_plain(Stack, 2, config(0), scheduled, **how)[1]
    torch.testing.assert_close(ranks.run(2, resume, tmp_path)[0], expected, rtol=0, atol=1e-5)
