"""Edits to weights have the effect that they have in plain PyTorch, and no other."""

import copy

import oracle
import pytest
import torch
from oracle import Block, Stack, config, sgd
from torch import nn

import zeropp
from zeropp.errors import UsageError

BF16 = {"bf16": {"enabled": True}}
CPU = {"device": "cpu"}
STAGE_3_MODES = {
    "plain": {},
    "hpZ": {"zero_hpz_partition_size": 2},
    "offload": {"offload_param": CPU, "offload_optimizer": CPU},
}


class ClampsItsScale(Block):
    """The clamp changes nothing until training has moved the scale."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(13))

    def forward(self, x):
        self.scale.data.clamp_(0.9995, 1.0005)
        return super().forward(x) * self.scale


class Clamped(Stack):
    def __init__(self):
        super().__init__(block=ClampsItsScale)


class MomentumEncoder(Stack):
    """The target starts as a copy, so its first update changes nothing."""

    def __init__(self):
        super().__init__()
        self.target = copy.deepcopy(self.blocks).requires_grad_(False)
        self.updated_in = None

    def run(self, x):
        if self.updated_in != self.step_number:  # the oracle runs every rank's batch in turn
            self.updated_in = self.step_number
            for target, online in zip(self.target.parameters(), self.blocks.parameters()):
                target.data.lerp_(online.data, 0.5)
        return super().run(x) + self.target[0](x)


@pytest.mark.parametrize("mode", STAGE_3_MODES)
@pytest.mark.parametrize("make", [Clamped, MomentumEncoder])
def test_an_edit_in_forward_is_kept_though_the_first_changed_nothing(ranks, make, mode):
    size = 4 if mode == "hpZ" else 2
    oracle.check(ranks, size, make, config(3, zero=STAGE_3_MODES[mode]), optimizer=sgd, steps=4)


def perturb_and_restore(forward, backward, batch):
    params = list(forward.module.parameters())
    backups = [param.data.clone() for param in params]
    for param in params:
        param.data.add_(0.05)
    with torch.no_grad():
        forward(batch)
    for param, backup in zip(params, backups):
        param.data.copy_(backup)
    backward(forward(batch))


def swap_while_gathered(forward, backward, batch):
    weight = forward.module.head.weight
    with zeropp.zero.GatheredParameters(weight):
        backup = weight.detach().clone()
        weight.data.zero_()
    with torch.no_grad():
        forward(batch)
    with zeropp.zero.GatheredParameters(weight):
        weight.data.copy_(backup)
    backward(forward(batch))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("loop", [perturb_and_restore, swap_while_gathered])
@pytest.mark.slow
def test_weights_that_are_changed_and_restored_keep_their_masters(ranks, loop, stage):
    settings = config(stage, **BF16)
    untouched = ranks.run(2, oracle.train_sharded, Stack, settings)[0]
    swapped = ranks.run(2, oracle.train_sharded, Stack, settings, loop=loop)
    oracle.assert_same(swapped, untouched, tolerance=0)


def export_swapped_weights(stage, folder):
    zero = {"stage3_gather_16bit_weights_on_model_save": True}
    engine = oracle.start(Stack, config(stage, zero=zero, **BF16))
    oracle.advance(engine, range(1))
    before, weight = oracle.weights(engine), engine.module.head.weight
    backup = weight.data.clone()
    weight.data = backup / 2
    engine.save_16bit_model(folder, "swapped.bin")
    weight.data.copy_(backup)
    torch.testing.assert_close(oracle.weights(engine), before, rtol=0, atol=0)
    assert torch.equal(torch.load(folder / "swapped.bin")["head.weight"], backup.cpu() / 2)


@pytest.mark.parametrize("stage", [2, 3])
def test_exporting_swapped_weights_keeps_the_masters(ranks, stage, tmp_path):
    ranks.run(2, export_swapped_weights, stage, tmp_path)


def masters_around_a_swap_in_an_8_bit_replica():
    zero = {"zero_hpz_partition_size": 2, "zero_quantized_weights": True}
    engine = oracle.start(Stack, config(3, zero=zero, **BF16))
    oracle.advance(engine, range(1))
    before = oracle.weights(engine)
    swap_while_gathered(engine, lambda loss: None, oracle.draw(engine.module, 1, 0))
    torch.testing.assert_close(oracle.weights(engine), before, rtol=0, atol=0)


def test_a_swap_keeps_the_masters_behind_a_quantized_replica(ranks):
    ranks.run(4, masters_around_a_swap_in_an_8_bit_replica)


class EditsNothing(Block):
    def forward(self, x):
        with torch.no_grad():
            self.up.weight.clamp_(-100, 100)
        self.down.weight.data.mul_(1)
        return super().forward(x)


def idle_edits():
    return Stack(block=EditsNothing)


@pytest.mark.parametrize("precision", [{}, BF16], ids=["fp32", "bf16"])
@pytest.mark.slow
def test_an_edit_that_changes_nothing_keeps_the_masters_under_8_bit_gathers(ranks, precision):
    settings = config(3, zero={"zero_quantized_weights": True}, **precision)
    untouched = ranks.run(2, oracle.train_sharded, Stack, settings)[0]
    edited = ranks.run(2, oracle.train_sharded, idle_edits, settings)
    oracle.assert_same(edited, untouched, tolerance=0)


class Binarized(Block):
    """Straight-through: forward and backward use the signs, and the weight takes the gradient."""

    begun = True

    def forward(self, x):
        weight = self.up.weight.double()
        if self.begun:
            weight.data.sign_()
        return x + self.down((x.double() @ weight.T).float().tanh())


def binarized():
    return Stack(block=Binarized)


def test_backward_uses_a_cast_as_it_was_edited(ranks):
    oracle.check(ranks, 2, binarized, config(3), optimizer=sgd)


def begin_to_edit_casts_late(by_autograd):
    engine = oracle.start(binarized, config(3), sgd)
    for block in engine.module.blocks:
        block.begun = False
    oracle.advance(engine, range(2))
    engine.module.blocks[1].begun = True
    with pytest.raises(UsageError, match="edited a cast of a stage-3 weight"):
        if by_autograd:
            torch.autograd.grad(engine(oracle.draw(engine, 0, 0)), engine.module.embed.weight)
        else:
            oracle.advance(engine, range(1))


@pytest.mark.parametrize("by_autograd", [False, True])
def test_casts_that_are_first_edited_after_the_first_step_are_refused(ranks, by_autograd):
    ranks.run(2, begin_to_edit_casts_late, by_autograd)


def local_piece_after_an_edit(stage):
    engine = oracle.start(Stack, config(stage, **BF16))
    oracle.advance(engine, range(1))
    engine.module.head.weight.data.fill_(3)
    return zeropp.utils.safe_get_local_fp32_param(engine.module.head.weight).cpu()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_local_piece_shows_an_edit_at_once(ranks, stage):
    pieces = torch.cat(ranks.run(2, local_piece_after_an_edit, stage))
    assert pieces.tolist() == [3] * 17 * 13
