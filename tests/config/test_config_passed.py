"""An optimizer or a scheduler that is passed to `initialize`, beside a config that names one."""

import pytest
import torch
from ranks import Log

import zeropp

UNKNOWN = {"type": "OneBitAdam", "params": {"lr": "auto", "freeze_step": 9, "max_grad_norm": 1}}
AUTO_RATES = {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": 0}


def rates_and_warnings(blocks, optimizer, scheduler):
    model = torch.nn.Linear(2, 2)
    own = torch.optim.AdamW(model.parameters(), 0.5) if optimizer else None
    halving = torch.optim.lr_scheduler.ExponentialLR(own, 0.5) if scheduler else None
    config = {"train_micro_batch_size_per_gpu": 1} | blocks
    with Log() as log:
        engine = zeropp.initialize(model=model, optimizer=own, lr_scheduler=halving, config=config)[
            0
        ]
    for _ in range(3 * optimizer):
        engine.backward(engine(torch.ones(2, device=engine.device)).sum())
        engine.step()
    return engine.get_lr(), log.text.splitlines()


@pytest.mark.parametrize(
    ("blocks", "optimizer", "scheduler", "rates", "warning"),
    [
        ({"optimizer": UNKNOWN}, True, False, [0.5], "the config's optimizer"),
        ({"optimizer": UNKNOWN, "scheduler": {"type": "Mine"}}, True, True, [0.0625], "and sched"),
        ({"scheduler": {"type": "WarmupLR", "params": AUTO_RATES}}, True, False, [0.5], '"auto"'),
        (
            {
                "scheduler": {
                    "type": "WarmupLR",
                    "params": {"warmup_max_lr": 2, "warmup_num_steps": 0},
                }
            },
            *(True, False, [2], "replaces the optimizer's lr of 0.5"),
        ),
        ({"scheduler": {"type": "Mine"}}, False, False, [], None),
    ],
)
def test_a_block_that_is_not_built_may_hold_anything(
    ranks, blocks, optimizer, scheduler, rates, warning
):
    got, said = ranks.run(1, rates_and_warnings, blocks, optimizer, scheduler)[0]
    assert got == rates
    assert [warning in line for line in said] == [True] * bool(warning)


def load_into_tensor(folder):
    model, rate = torch.nn.Linear(2, 2), torch.tensor(0.5)
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    engine = zeropp.initialize(model=model, optimizer=optimizer, config={"train_batch_size": 1})[0]
    engine.save_checkpoint(folder)
    rate.fill_(0.25)
    engine.load_checkpoint(folder)
    return optimizer.param_groups[0]["lr"] is rate, float(rate)


def test_a_checkpoints_rate_is_loaded_into_the_scripts_tensor(ranks, tmp_path):
    assert ranks.run(1, load_into_tensor, tmp_path) == [(True, 0.5)]
