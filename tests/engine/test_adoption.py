"""What `initialize` does with layouts of weights, and with parameters that it does not train."""

import copy

import oracle
import pytest
import torch
from oracle import Stack, config, sgd
from torch import nn

import zeropp
from zeropp.errors import UsageError

CONVOLUTIONS = [
    (lambda: nn.Conv2d(4, 3, 3), (2, 4, 5, 5), torch.channels_last),
    (lambda: nn.Conv2d(4, 3, 1), (2, 4, 5, 5), torch.channels_last),
    (lambda: nn.Conv2d(1, 4, 3), (2, 1, 5, 5), torch.channels_last),
    (lambda: nn.ConvTranspose2d(4, 3, 3), (2, 4, 5, 5), torch.channels_last),
    (lambda: nn.Conv3d(4, 3, 2), (2, 4, 5, 5, 5), torch.channels_last_3d),
    (lambda: nn.Conv2d(4, 3, 1), (2, 4, 5, 5), torch.contiguous_format),
]


def compare_convolutions(stage):
    for make, shape, layout in CONVOLUTIONS:
        plain = oracle.build(make, 0).to(oracle.device(), memory_format=layout)
        model, x = copy.deepcopy(plain), torch.randn(shape, device=oracle.device())
        zeropp.initialize(model=model, config=config(stage))
        # On CUDA the layout is that of cuDNN, which the lane does not have.
        torch.testing.assert_close(model(x), plain(x), check_stride=x.is_cpu)
        torch.testing.assert_close(model(x[0]), plain(x[0]))
        torch.testing.assert_close(model(input=x), plain(x))


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.slow
def test_convolutions_return_the_layout_of_their_weights(ranks, stage):
    ranks.run(2, compare_convolutions, stage)


def all_but_the_head(model):
    return sgd(nn.ModuleList([model.embed, model.blocks]))


@pytest.mark.parametrize("stage", [2, 3])
def test_parameters_outside_the_optimizer_stay_as_they_are(ranks, stage):
    expected = oracle.train_plain(Stack, 2, config(stage), all_but_the_head)[1]
    found = ranks.run(2, oracle.train_sharded, Stack, config(stage), all_but_the_head)[0][1]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def clip_them_all(stage):
    engine = oracle.start(Stack, config(stage), all_but_the_head)
    engine.backward(engine(oracle.draw(engine.module, 0, engine.global_rank)))
    with pytest.raises(UsageError, match=r"The gradient of head\.weight was used, but"):
        nn.utils.clip_grad_norm_(engine.module.parameters(), 1.0)
    engine.step()
    return engine.module.head.weight.grad


@pytest.mark.parametrize("stage", [1, 3])
def test_their_gradients_are_refused_as_each_rank_would_clip_by_its_own(ranks, stage):
    assert ranks.run(2, clip_them_all, stage) == [None] * 2


def move_to_channels_last():
    with zeropp.zero.Init():
        model = nn.Conv2d(2, 3, 2)
    return model.to(memory_format=torch.channels_last).weight.ds_status.name


def test_a_sharded_model_takes_a_memory_format_without_being_gathered(ranks):
    assert ranks.run(2, move_to_channels_last) == ["NOT_AVAILABLE"] * 2


def step_the_head_apart(stage, frozen_at_first):
    model = oracle.build(Stack, 0)
    model.head.requires_grad_(not frozen_at_first)
    first, second = all_but_the_head(model), sgd(model.head)
    engine = zeropp.initialize(model=model, optimizer=first, config=config(stage))[0]
    model.head.requires_grad_(True)
    engine.backward(engine(oracle.draw(model, 0, engine.global_rank)))
    with pytest.raises(UsageError, match=r"SGD would step head.weight.*optimizer=\[first, second"):
        second.step()
    sgd(nn.Linear(1, 1)).step()  # which has nothing to do with the engine
    engine = zeropp.initialize(model=model, optimizer=[first, second], config=config(stage))[0]
    return oracle.advance(engine, range(3)), oracle.weights(engine)


@pytest.mark.parametrize(("stage", "frozen_at_first"), [(0, False), (2, True), (3, False)])
def test_an_optimizer_of_the_scripts_own_is_refused_until_it_is_passed(
    ranks, stage, frozen_at_first
):
    results = ranks.run(2, step_the_head_apart, stage, frozen_at_first)
    oracle.assert_same(results, oracle.train_plain(Stack, 2, config(stage), sgd))


def step_the_head_apart_alone():
    model = oracle.build(Stack, 0)
    engine = zeropp.initialize(model=model, optimizer=all_but_the_head(model), config=config(2))[0]
    engine.backward(engine(oracle.draw(model, 0, 0)))
    sgd(model.head).step()
    engine.step()
    return {name: param.detach().cpu() for name, param in model.named_parameters()}


def test_on_one_rank_below_stage_3_it_has_the_right_gradients(ranks):
    expected = oracle.train_plain(Stack, 1, config(2), sgd, steps=1)[1]
    torch.testing.assert_close(ranks.run(1, step_the_head_apart_alone)[0], expected)
