"""State in 8 bits as release 7a514c4 saved it, whose codes had 3 bits of exponent in every group.

To write the fixture, with a checkout of that release:

    PYTHONPATH=RELEASE:tests python tests/checkpoint/coded_fixtures.py
"""

from pathlib import Path

import oracle
import torch

import zeropp

FOLDER = Path(__file__).resolve().parent / "fixtures" / "zeropp-8-bit-state"
WIDTH, GRADIENT = 128, 1e-3
SIZES = torch.ones(4, WIDTH)  # a row is a group of codes. The first is ordinary
SIZES[1] = torch.logspace(0, -6, WIDTH)
SIZES[2, ::2] = 0
SPIKE = (3, 0)


def start():
    model = torch.nn.Linear(WIDTH, len(SIZES), bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 2},
        "zeropp": {"optimizer_state_bits": 8},
    }
    optimizer = torch.optim.Adam(model.parameters())
    return zeropp.initialize(model=model, optimizer=optimizer, config=config)[0]


def gradient(step):
    noise = torch.randn(SIZES.shape, generator=torch.Generator().manual_seed(step))
    values = GRADIENT * SIZES * (1 + noise)
    if step == 5:
        values[SPIKE] = 1e3
    return values


def train(engine, steps):
    for step in steps:
        outputs = engine(torch.eye(WIDTH, device=engine.device))
        engine.backward((outputs.T * gradient(step).to(engine.device)).sum())
        engine.step()


def state_of(engine):
    weight = engine.module.weight
    state = {"weight": zeropp.utils.safe_get_full_fp32_param(weight).cpu()}
    for key in ("exp_avg", "exp_avg_sq"):
        state[key] = zeropp.utils.safe_get_full_optimizer_state(weight, key).cpu()
    return state


def record():
    train(engine := start(), range(10))
    engine.save_checkpoint(FOLDER)
    return state_of(engine)


if __name__ == "__main__":
    import coded_fixtures  # the ranks find `record` by this name

    with oracle.ranks_of_this_checkout() as ranks:
        torch.save(ranks.run(2, coded_fixtures.record)[0], FOLDER / "expected.pt")
