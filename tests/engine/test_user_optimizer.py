"""What a script does to its own optimizer and to `param.grad`, against plain PyTorch."""

import oracle
import pytest
import torch
from oracle import Stack, config, sgd
from ranks import Log
from torch import nn

import zeropp

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


class Sharded:
    """The calls of a training script, so that one script runs here and in `Plain`."""

    def __init__(self, settings, optimizer):
        self.engine = oracle.start(Stack, settings, optimizer)
        self.model, self.optimizer = self.engine.module, self.engine.optimizer.optimizer

    def loss(self, batch):
        return self.engine(oracle.draw(self.model, batch, self.engine.global_rank))

    def backward(self, loss):
        self.engine.backward(loss)

    def step(self):
        self.engine.step()

    def weights(self):
        return oracle.weights(self.engine)


class Plain:
    def __init__(self, settings, optimizer):
        self.model = oracle.build(Stack, 0).to(oracle.device())
        self.optimizer = optimizer(self.model)
        self.micro_batches, self.count = settings["gradient_accumulation_steps"], 0

    def loss(self, batch):
        return sum(self.model(oracle.draw(self.model, batch, rank)) for rank in range(2)) / 2

    def backward(self, loss):
        (loss / self.micro_batches).backward()

    def step(self):
        self.count += 1
        if self.count % self.micro_batches == 0:
            self.optimizer.step()
            self.model.zero_grad()

    def weights(self):
        return {name: param.detach().cpu() for name, param in self.model.named_parameters()}


def train(run, batches):
    for batch in batches:
        run.backward(run.loss(batch))
        run.step()


def play(kind, script, settings, optimizer):
    with Log() as log:
        run = kind(settings, optimizer)
        script(run)
    return run.weights(), log.text


def check(ranks, script, settings, optimizer=sgd):
    """`script` must give plain PyTorch's weights on two ranks. Returns what rank 0 was told."""
    results = ranks.run(2, play, Sharded, script, settings, optimizer)
    expected, _ = play(Plain, script, settings, optimizer)
    for weights, _ in results:
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
    return results[0][1]


# Gradients


def stop_gradients(run):
    block = run.model.blocks[1]
    for batch in range(4):
        loss = run.loss(batch)
        run.model.head.weight.requires_grad_(batch != 1)
        run.backward(loss)
        run.model.head.weight.requires_grad_(True)
        if batch in (0, 3):  # in the middle of a step, and at its end
            block.up.weight.grad = None
            del block.down.bias.grad
        run.step()


@pytest.mark.parametrize(("stage", "zero"), [(0, {}), (1, {}), (2, OFFLOAD), (3, {})])
def test_a_gradient_set_to_none_or_frozen_after_forward_is_dropped(ranks, stage, zero):
    assert "param.grad" not in check(ranks, stop_gradients, config(stage, 2, zero=zero))


def norm_without_a_gradient():
    run = Sharded(config(2), sgd)
    run.backward(run.loss(0))
    for param in run.model.parameters():
        if param is not run.model.embed.weight:
            param.grad = None
    left = zeropp.utils.safe_get_full_grad(run.model.embed.weight).norm().item()
    run.step()
    return run.engine.get_global_grad_norm(), left


def test_a_dropped_gradient_leaves_the_norm(ranks):
    for norm, left in ranks.run(2, norm_without_a_gradient):
        assert norm == pytest.approx(left)
        assert left > 0


def clear_by_hand_between_micro_batches(run):
    for batch in range(2):
        if isinstance(run, Sharded):
            for param in run.model.parameters():
                param.grad = None
        train(run, [batch])


def test_setting_none_keeps_counted_micro_batches_as_zero_grad_does(ranks):
    check(ranks, clear_by_hand_between_micro_batches, config(2, 2))


def clip_by_hand(run):
    run.backward(run.loss(0))
    nn.utils.clip_grad_norm_(run.model.parameters(), 0.01)
    run.step()


def test_clipping_by_hand_works_at_stage_0(ranks):
    assert "param.grad" not in check(ranks, clip_by_hand, config(0))


def hook_after_accumulation(run):
    run.model.head.bias.register_post_accumulate_grad_hook(lambda param: None)
    train(run, [0])


def look_at_gradients_after_the_step(run):
    run.engine.compile(backend="eager")
    run.backward(run.loss(0))
    train(run, [1])
    run.model.zero_grad()
    nn.utils.clip_grad_norm_(run.model.parameters(), 0.01)


@pytest.mark.parametrize("stage", [2, 3])
def test_edits_that_cannot_reach_a_gradient_are_reported(ranks, stage):
    def said(script):
        return ranks.run(1, play, Sharded, script, config(stage), sgd)[0][1]

    assert "clip_grad_norm_" in said(clip_by_hand)
    assert "register_post_accumulate_grad_hook" in said(hook_after_accumulation)
    assert "param.grad" not in said(look_at_gradients_after_the_step)


def train_a_critic(settings, direct):
    """The loop of a GAN: the actor's loss runs through the critic, which drops that share."""
    actor, critic = Sharded(settings, sgd), Sharded(settings, sgd)
    with Log() as log:
        for batch in range(-direct, 4):
            critic.model.zero_grad()
            critic.loss(batch).backward() if direct else critic.backward(critic.loss(batch))
            critic.step()
            actor.backward(actor.loss(batch) + critic.loss(9))
            actor.step()
    return critic.weights(), "starts again" in log.text


@pytest.mark.parametrize(
    ("stage", "zero", "direct"), [(0, {}, 0), (1, {}, 1), (2, OFFLOAD, 0), (3, {}, 0)]
)
def test_zero_grad_drops_stray_gradients_and_keeps_counted_ones(ranks, stage, zero, direct):
    # With `loss.backward()` the first strays come as a surprise, and cost one micro-batch.
    settings = config(stage, 2, zero=zero)
    expected, _ = play(Plain, lambda run: train(run, range(4)), settings, sgd)
    results = ranks.run(2, train_a_critic, settings, direct)
    for weights, _ in results:
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
    assert results[0][1] == direct


def step_on_nan(bf16):
    run = Sharded(config(2, clip=1.0, bf16=bf16), oracle.adamw)
    run.backward(run.loss(0) * float("nan"))
    run.step()
    return run.engine.was_step_applied(), run.weights()["head.bias"].isnan().all().item()


@pytest.mark.parametrize(
    ("bf16", "applied"),
    [
        ({"enabled": True}, False),
        ({"enabled": True, "check_grad_overflow": False}, True),
        ({"enabled": False, "check_grad_overflow": False}, False),
    ],
)
def test_bf16_can_leave_out_the_overflow_check(ranks, bf16, applied):
    assert ranks.run(1, step_on_nan, bf16) == [(applied, applied)]
