"""An optimizer that zeropp does not know runs unmodified, on sharded tensors."""

import collections
from functools import partial

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import Stack, config
from ranks import Log
from staging import separate_host_memory

import zeropp
from zeropp.errors import CheckpointError, UsageError
from zeropp.optim.stepping import Stepping

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


class Descent(torch.optim.Optimizer):
    """Its name says nothing, and `direction(optimizer, param, state)` makes it what it is."""

    def __init__(self, model, direction):
        super().__init__(model.parameters(), {"lr": 0.05})
        self.direction, self.steps = direction, 0

    @property
    def params(self):
        return self.param_groups[0]["params"]

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for param in self.params:
            param -= 0.05 * self.direction(self, param, self.state[param])


def signs(optimizer, param, state):
    return state.setdefault("m", torch.zeros_like(param)).lerp_(param.grad, 0.5).tanh()


def normed_after_warm_up(optimizer, param, state):
    return param.grad / (param.grad.norm() + 0.1) if optimizer.steps > 2 else param.grad


def clipped_together(optimizer, param, state):
    norm = torch.nn.utils.get_total_norm([each.grad for each in optimizer.params])
    shared = optimizer.state["all"]
    shared["sum"] = shared.get("sum", 0.0) + norm.item()
    return param.grad / (norm + 0.1 * shared["sum"])


def factored(optimizer, param, state):
    rows = param.grad.square().mean(-1, keepdim=True)
    state["rows"] = state.get("rows", torch.ones_like(rows[..., 0])).lerp(rows[..., 0], 0.5)
    return param.grad / (state["rows"][..., None] + 0.1)


def with_history(optimizer, param, state):
    """It keeps the gradients themselves, which PyTorch never overwrites."""
    state.setdefault("past", collections.deque(maxlen=3)).append(param.grad)
    return sum(state["past"])


def with_whole_state(optimizer, param, state):
    if not state:
        state["m"] = torch.zeros(param.shape, device=param.device)
        state["flat"], state["turned"] = param.grad.clone().view(-1), param.grad.clone().t()
    state["m"] += param.grad
    return state["m"] + state["flat"].view_as(param) + state["turned"].t()


def assigning_data(optimizer, param, state):
    before = state.get("before", param.data)
    state["before"] = param.data
    param.data = param.data + 0.5 * (param.data - before)
    return param.grad


def averaged_by_itself(optimizer, param, state):
    if dist.is_initialized():
        dist.all_reduce(param.grad)
        param.grad /= dist.get_world_size()
    return param.grad


DIRECTIONS = [
    signs,
    normed_after_warm_up,
    clipped_together,
    factored,
    with_history,
    with_whole_state,
    assigning_data,
    averaged_by_itself,
]


def train_and_move(direction, first, second, folder):
    """It carries on from a checkpoint in other settings."""
    optimizer = partial(Descent, direction=direction)
    with separate_host_memory():
        engines = [oracle.start(Stack, settings, optimizer) for settings in (first, second)]
    norms = oracle.advance(engines[0], range(3))
    engines[0].save_checkpoint(folder)
    engines[1].load_checkpoint(folder)
    return norms + oracle.advance(engines[1], range(3, 5)), oracle.weights(engines[1])


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("size", "first", "second"),
    [
        (2, config(3), config(0)),
        (2, config(0), config(2, zero=OFFLOAD)),
        (4, config(1, zeropp={"ranks_per_node": 2, "shard_size": "node"}), config(3)),
    ],
    ids=["3 to 0", "0 to 2", "hybrid to 3"],
)
@pytest.mark.sample
@pytest.mark.slow
def test_it_trains_and_resumes_as_in_one_process(ranks, tmp_path, direction, size, first, second):
    results = ranks.run(size, train_and_move, direction, first, second, tmp_path)
    optimizer = partial(Descent, direction=direction)
    oracle.assert_same(results, oracle.train_plain(Stack, size, first, optimizer, steps=5))


class Tiny(Stack):
    def __init__(self):
        super().__init__()
        self.empty, self.one = (torch.nn.Parameter(torch.ones(size)) for size in (0, 1))

    def run(self, x):
        return super().run(x) * self.one + self.empty.sum()


def counting_in_a_vector(optimizer, param, state):
    """As MADGRAD does. The count has the shape of a piece with one element."""
    optimizer.state["k"] = optimizer.state.get("k", torch.zeros(1)) + 1
    return 0 if param.grad is None else param.grad / optimizer.state["k"].item() ** 0.1


def decay(model, step):
    with torch.no_grad():
        for param in model.parameters():
            param.mul_(0.99)


def train_tiny(folder):
    optimizer = partial(Descent, direction=counting_in_a_vector)
    first, second = (oracle.start(Tiny, config(3), optimizer) for _ in range(2))
    norms = oracle.advance(first, range(2), between=decay)
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    return norms + oracle.advance(second, [2], between=decay), oracle.weights(second)


@pytest.mark.slow
def test_parameters_of_no_element_and_of_one(ranks, tmp_path):
    optimizer = partial(Descent, direction=counting_in_a_vector)
    expected = oracle.train_plain(Tiny, 2, config(3), optimizer, between=decay)
    oracle.assert_same(ranks.run(2, train_tiny, tmp_path), expected)


def cost(direction):
    with Log() as log:
        engine = oracle.start(Stack, config(3), partial(Descent, direction=direction))
        oracle.advance(engine, range(4))
    return log.text.count("optimizer_steps"), engine.stats()["memory"]["optimizer"]


def test_its_state_is_sharded_and_only_gathering_is_reported(ranks):
    whole = 4 * sum(param.numel() for param in Stack().parameters())
    said, sizes = zip(*ranks.run(2, cost, signs))
    assert said == (0, 0) and sum(sizes) == whole
    assert ranks.run(2, cost, normed_after_warm_up)[0][0] == 0
    assert ranks.run(2, cost, factored)[0][0] == 1


class Averaging(torch.optim.Optimizer):
    """Schedule-free SGD: the model holds one point for training, and another for evaluation."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.05, "training": True})

    @torch.no_grad()
    def move(self, training, weight):
        (group,) = self.param_groups
        for param in group["params"] if group["training"] != training else ():
            param.lerp_(self.state[param]["z"], weight)
        group["training"] = training

    def train(self):
        self.move(True, 0.5)

    def eval(self):
        self.move(False, -1.0)

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            z = self.state[param].setdefault("z", param.detach().clone())
            param.lerp_(z.sub_(param.grad, alpha=0.5), 0.25)


def evaluate_between_steps(settings):
    model = oracle.build(Stack, 0).to(oracle.device())
    optimizer, losses = Averaging(model), []
    if settings:
        _engine, optimizer, *_ = zeropp.initialize(
            model=model, optimizer=optimizer, config=settings
        )
    for step in range(3):
        optimizer.train()
        model(oracle.draw(model, step, 0)).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.eval()
        with torch.no_grad():
            losses.append(model(oracle.draw(model, 9, 0)).item())
    return losses


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_schedule_free_optimizer_moves_the_weights_for_evaluation(ranks, stage):
    for losses in ranks.run(2, evaluate_between_steps, config(stage)):
        assert losses == pytest.approx(evaluate_between_steps(None), abs=1e-5)


class Shampoo(torch.optim.Optimizer):
    def __init__(self, model, **defaults):
        super().__init__(model.parameters(), defaults)

    def step(self):
        pass


class Inheriting(Shampoo):
    pass


class Overriding(Shampoo):
    def step(self):
        pass


class Communicating(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})

    def step(self):
        dist.barrier()


class ClippedAdam(torch.optim.AdamW):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        super().step()


def ways():
    Overriding.__name__ = Communicating.__name__ = "Shampoo"
    optimizers = [Shampoo, Inheriting, Overriding, Communicating]
    optimizers += [
        partial(Shampoo, max_grad_norm=1.0),
        lambda model: ClippedAdam(model.parameters()),
    ]
    return [
        next(iter(oracle.start(Stack, config(1), each)._stepper.parts.values()))
        for each in optimizers
    ]


def test_a_known_name_gets_owners_unless_it_may_look_across_tensors(ranks):
    assert ranks.run(1, ways) == [[Stepping.WHOLE] * 2 + [Stepping.SHARDED] * 4]


def clipped_adam(model):
    return ClippedAdam(model.parameters(), lr=0.01, eps=1e-4)


def test_a_subclass_that_overrides_step_runs_it(ranks):
    oracle.check(ranks, 2, Stack, config(3), optimizer=clipped_adam)


def in_an_attribute(optimizer, param, state):
    vars(optimizer).setdefault("moments", {}).setdefault(id(param), param.grad.clone())
    return param.grad


def by_a_kernel(optimizer, param, state):
    return torch.Tensor.data_ptr(param.grad)  # as C++ would ask for it


class NeedsClosure(Descent):
    def step(self, closure):
        return closure()


def meet_the_limits(folder):
    with pytest.raises(UsageError, match="NeedsClosure needs a closure"):
        oracle.start(Stack, config(2), partial(NeedsClosure, direction=signs))
    engine = oracle.start(Stack, config(2), partial(Descent, direction=in_an_attribute))
    oracle.advance(engine, range(1))
    with pytest.raises(CheckpointError, match=r"Descent\.moments holds state outside"):
        engine.save_checkpoint(folder)
    engine = oracle.start(Stack, config(2), partial(Descent, direction=by_a_kernel))
    with pytest.raises(UsageError, match="native kernel. Set zeropp.optimizer_steps"):
        oracle.advance(engine, range(1))


def test_what_cannot_be_right_is_refused(ranks, tmp_path):
    ranks.run(2, meet_the_limits, tmp_path)
