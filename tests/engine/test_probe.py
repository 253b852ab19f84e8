"""Telling by experiment how an unknown optimizer may be sharded. See Note [The probe]."""

import copy
import random
from functools import partial
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
import whole_optimizers as whole
from oracle import Stack, config

from zeropp import log
from zeropp.errors import UsageError
from zeropp.optim.probe import Finding, probe

ELEMENTWISE, TENSORWISE, JOINT = Finding(False, False), Finding(True, False), Finding(True, True)


class Descent(torch.optim.Optimizer):
    """Its name says nothing, and `direction(grad, all_grads, step)` makes it what it is."""

    def __init__(self, model, direction, lr=0.05):
        super().__init__(model.parameters(), {"lr": lr})
        self.direction, self.steps = direction, 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        (group,) = self.param_groups
        grads = [param.grad for param in group["params"]]
        for param in group["params"]:
            param -= group["lr"] * self.direction(param.grad, grads, self.steps)


def sign(grad, *_):
    return grad.sign()


def noisy(grad, *_):
    return grad * (1 + 0.01 * torch.randn_like(grad) + 0.01 * random.random())


def normed(grad, *_):
    return grad / (grad.norm() + 0.1)


def noisy_and_normed(grad, *_):
    return noisy(normed(grad))


def normed_every_fifth_step(grad, _, step):
    return grad if step % 5 else normed(grad)


def centred_rows(grad, *_):
    return grad - grad.mean(1, keepdim=True) if grad.dim() == 2 else grad


def needs_a_shape(grad, *_):
    return grad if len(grad) in (13, 17, 29) else grad.T @ grad @ None


def clipped_together(grad, grads, _):
    return grad / max(1.0, torch.nn.utils.get_total_norm(grads))


def by_their_number(grad, grads, _):
    return grad / len(grads)


FINDINGS = {
    sign: ELEMENTWISE,
    noisy: ELEMENTWISE,
    normed: TENSORWISE,
    noisy_and_normed: TENSORWISE,
    normed_every_fifth_step: TENSORWISE,
    centred_rows: TENSORWISE,
    needs_a_shape: TENSORWISE,
    clipped_together: JOINT,
    by_their_number: Finding(False, True),
}


@pytest.mark.parametrize("direction", FINDINGS)
@pytest.mark.parametrize("lr", [0.05, 0.0], ids=["training", "warming up"])
def test_the_probe_finds_what_matters(direction, lr):
    assert probe(Descent(Stack(), direction, lr), torch.device("cpu")) == FINDINGS[direction]


@pytest.mark.parametrize(
    ("library", "name", "finding"),
    [
        ("torch.optim", "NAdam", ELEMENTWISE),
        ("torch.optim", "Adafactor", TENSORWISE),
        ("transformers.optimization", "Adafactor", TENSORWISE),
        ("bitsandbytes.optim", "AdamW32bit", ELEMENTWISE),
        ("bitsandbytes.optim", "AdamW8bit", TENSORWISE),
        ("torchao.optim", "AdamW8bit", TENSORWISE),
        ("torchao.optim", "AdamW4bit", TENSORWISE),
    ],
)
@pytest.mark.slow
def test_the_probe_needs_no_name_for_real_optimizers(library, name, finding):
    optimizer = getattr(pytest.importorskip(library), name)(whole.Wide().parameters())
    assert probe(optimizer, torch.device("cpu")) == finding


class Langevin(Descent):
    """It has a generator and a small module of its own."""

    def __init__(self, model):
        super().__init__(model, None)
        self.generator, self.squash = torch.Generator().manual_seed(0), torch.nn.PReLU()

    def step(self):
        for param in self.param_groups[0]["params"]:
            noise = torch.randn(param.shape, generator=self.generator)
            param.data -= 0.05 * (self.squash(param.grad) + noise)


def test_an_optimizers_own_generator_and_modules_do_not_mislead_it():
    assert probe(Langevin(Stack()), torch.device("cpu")) == ELEMENTWISE


def test_a_square_preconditioner_is_never_built_for_a_large_slice():
    def preconditioned(grad, *_):
        lengths.append(len(grad))
        return normed(grad)

    lengths = []
    assert (
        probe(Descent(torch.nn.Linear(256, 256), preconditioned), torch.device("cpu")) == TENSORWISE
    )
    assert max(lengths) < 100


def test_the_probe_leaves_no_trace():
    model, calls = Stack(), []
    optimizer = whole.Lookahead(Descent(model, noisy))
    optimizer.base.register_step_post_hook(lambda *_: calls.append("hook"))
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    assert probe(optimizer, torch.device("cpu")) == ELEMENTWISE
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before[1]) and random.getstate() == before[2]
    assert (optimizer.count, optimizer.base.steps, optimizer.state, calls) == (0, 0, {}, [])
    assert all(param.grad is None for param in model.parameters())


def test_an_unknown_optimizer_gets_whole_tensors_if_it_needs_them(ranks):
    oracle.check(ranks, 2, Stack, config(3), optimizer=partial(Descent, direction=centred_rows))


def outcome(direction, stage=1, name="Descent"):
    """The refusal or the warnings of `initialize`."""
    optimizer = partial(type(name, (Descent,), {}), direction=direction)
    with mock.patch.object(log, "warn") as warn:
        try:
            oracle.start(Stack, config(stage), optimizer)
        except UsageError as error:
            return f"refused: {error}"
    return " ".join(call.args[0] for call in warn.call_args_list)


def test_a_joint_statistic_is_refused_on_every_rank_but_runs_at_stage_0(ranks):
    for message in ranks.run(2, outcome, clipped_together):
        assert message.startswith("refused: Descent updates a tensor by what it finds in others")
    optimizer = partial(Descent, direction=clipped_together)
    oracle.check(ranks, 2, Stack, config(0), optimizer=optimizer)


def averaged_over_ranks(grad, *_):
    dist.all_reduce(grad)
    return grad


def test_a_distributed_muon_is_refused_and_does_not_hang(ranks):
    for message in ranks.run(2, outcome, averaged_over_ranks, name="DistributedMuon"):
        assert message.startswith("refused: DistributedMuon communicates with other ranks")


def failing(*_):
    raise KeyError("hessian")


def test_an_optimizer_that_cannot_be_tried_runs_as_before_with_a_warning(ranks):
    message = ranks.run(2, outcome, failing)[0]
    assert message.startswith("Tried on small tensors, Descent raised KeyError ('hessian')")
    assert "assumes that it updates each element alone" in message


def creeping_together(*args):
    return 1e-6 * clipped_together(*args)


def test_an_optimizer_that_starts_too_slowly_to_tell_is_not_taken_for_sound(ranks):
    message = ranks.run(2, outcome, creeping_together)[0]
    assert message.startswith("Tried on small tensors, Descent hardly moved them")
