"""Every optimizer of the pytorch_optimizer package, a peer, at stage 3 against one process.

Some divide by tiny numbers or take their signs, so the model's gradients are sums of two terms
only, and the same on every rank. A sixth of them train on ranks, and all with `--every-case`.
"""

import warnings

import oracle
import pytest
import torch
from oracle import config
from torch import nn

import zeropp

package = pytest.importorskip("pytorch_optimizer")
pytestmark = pytest.mark.slow

STEPS, MOST_REFUSED = 8, 3


class Fixed(nn.Module):
    """Its gradients depend a little on its weights."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(12, 24), nn.Linear(24, 7)])

    def forward(self, step):
        generator, loss = torch.Generator().manual_seed(step), 0
        for param in self.parameters():
            slope = torch.randn(param.shape, generator=generator).to(param.device)
            loss = loss + (param * (0.1 * slope + 0.05 * param)).sum()
        return loss


def train(name, sharded=False, seed=0):
    model = oracle.build(Fixed, 0).to(oracle.device())
    torch.manual_seed(seed)
    optimizer = package.load_optimizer(name)(list(model.parameters()), lr=0.01)
    if sharded:
        _engine = zeropp.initialize(model=model, optimizer=optimizer, config=config(3))[0]
    getattr(optimizer, "train", lambda: None)()
    for step in range(STEPS):
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    getattr(optimizer, "eval", lambda: None)()
    return torch.cat([param.detach().flatten() for param in model.parameters()]).cpu()


def usable(name):
    """The weights of one process, if it is deterministic and needs only `step()`."""
    try:
        first, second = train(name), train(name, seed=1)
    except Exception:
        return None
    return first if first.isfinite().all() and torch.equal(first, second) else None


def train_each(names):
    found = {}
    for name in names:
        try:
            found[name] = train(name, sharded=True)
        except zeropp.errors.UsageError as error:
            found[name] = str(error)
    return found


def test_none_differs_from_one_process_and_few_are_refused(ranks, pytestconfig):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain = {name: usable(name) for name in package.get_supported_optimizers()}
    plain = {name: weights for name, weights in plain.items() if weights is not None}
    stride = 1 if pytestconfig.option.every_case else 6
    results = ranks.run(2, train_each, list(plain)[::stride])[0]
    refused = {name: why for name, why in results.items() if isinstance(why, str)}
    gaps = {name: (results[name] - plain[name]).abs().max() for name in results.keys() - refused}
    print(f"{len(results)} optimizers, at most {max(gaps.values()):.1e} apart. Refused: {refused}")
    assert len(plain) > 100 and len(refused) <= MOST_REFUSED // stride
    assert {name: gap for name, gap in gaps.items() if not gap <= 1e-5} == {}
