"""State that a release saved for optimizers that it did not know, and that now get sharded tensors.

It ran them on slices or on owners, as its probe decided. To write the fixtures, with a checkout of
that release:

    PYTHONPATH=RELEASE:tests python tests/checkpoint/optimizer_fixtures.py
"""

import collections
from pathlib import Path

import oracle
import torch
import torch.distributed as dist

FOLDER = Path(__file__).resolve().parent / "fixtures" / "zeropp-optimizers"
LOCAL_STEPS = {"ranks_per_node": 2, "shard_size": "node", "local_steps": {"every": 2}}


def momentum(state, grad):
    state["count"] = state.get("count", 0) + 1
    return state.setdefault("m", torch.zeros_like(grad)).lerp_(grad, 1 / (1 + state["count"]))


def history(state, grad):
    state.setdefault("past", collections.deque(maxlen=3)).append(grad.clone())
    return sum(state["past"])


def rows(state, grad):
    sizes = grad.abs().mean(-1, keepdim=True)
    state.setdefault("rows", torch.ones_like(sizes[..., 0])).lerp_(sizes[..., 0], 0.5)
    return momentum(state, grad) / (0.1 + state["rows"][..., None])


class Unknown(torch.optim.Optimizer):
    def __init__(self, model, direction):
        super().__init__(model.parameters(), {"lr": 0.05})
        self.direction = direction

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param -= 0.05 * self.direction(self.state[param], param.grad)


CASES = {
    "momentum": (2, momentum, {}),
    "history": (2, history, {}),
    "rows": (2, rows, {}),
    "rows-local-steps": (4, rows, LOCAL_STEPS),
}


def start(name):
    _, direction, ours = CASES[name]
    settings = oracle.config(2, zeropp=ours)
    return oracle.start(lambda: oracle.Stack(0), settings, lambda model: Unknown(model, direction))


def carry_on(engine):
    oracle.advance(engine, range(3, 5))
    return oracle.weights(engine)


def resume(name, from_state_dict):
    engine, folder = start(name), FOLDER / name
    engine.load_checkpoint(folder, load_optimizer_states=not from_state_dict)
    if from_state_dict:
        share = torch.load(folder / f"rank{dist.get_rank()}.pt", weights_only=False)
        engine.optimizer.load_state_dict(share)
    return carry_on(engine)


def record(name):
    engine, folder = start(name), FOLDER / name
    oracle.advance(engine, range(3))
    engine.save_checkpoint(folder)
    if not CASES[name][2]:
        share = engine.optimizer.state_dict()
        torch.save(share, folder / f"rank{dist.get_rank()}.pt")
    return carry_on(engine)


if __name__ == "__main__":
    import optimizer_fixtures  # the ranks find `record` by this name

    with oracle.ranks_of_this_checkout() as ranks:
        for name, (size, *_) in CASES.items():
            weights = ranks.run(size, optimizer_fixtures.record, name)
            torch.save(weights, FOLDER / name / "expected.pt")
