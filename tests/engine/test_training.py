"""What users do around the model: accumulating, scheduling, editing weights."""

import contextlib
import copy
from functools import partial

import oracle
import pytest
import torch
from oracle import Stack, adamw, check, config, sgd
from ranks import Log
from weight_edits import (
    edit_by_loading,
    edit_by_setter,
    edit_in_place,
    edit_inside_forward,
    edit_on_one_rank,
    edit_then_run,
    edit_through_kept_views,
)

import zeropp
from zeropp import utils
from zeropp.ops.adagrad import DeepSpeedCPUAdagrad
from zeropp.ops.adam import DeepSpeedCPUAdam
from zeropp.ops.lion import DeepSpeedCPULion
from zeropp.zero import GatheredParameters

stages = pytest.mark.parametrize("stage", [1, 2, 3])


def accumulate(stage, count, style):
    managed = {"managed_gradient_accumulation": style != "unmanaged"}
    engine = oracle.start(Stack, config(stage, count, **managed), sgd)
    norms = []
    for step in range(2):
        for micro in range(count):
            last = micro == count - 1
            if style == "by hand":
                engine.set_gradient_accumulation_boundary(False)
            with engine.no_sync() if style == "no_sync" and not last else contextlib.nullcontext():
                loss = engine(oracle.draw(engine, step, engine.global_rank * count + micro))
                loss.backward() if style == "direct" else engine.backward(loss)
            if style == "by hand":
                engine.set_gradient_accumulation_boundary(last)
            if last or style not in ("by hand", "unmanaged"):
                engine.step()
                assert engine.was_step_applied() == last
                engine.zero_grad()
        norms.append(engine.get_global_grad_norm())
    assert (engine.global_steps, engine.global_samples) == (2, 2 * 2 * 4 * count)
    return norms, oracle.weights(engine)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize(
    ("count", "style"),
    [
        (4, "counted"),
        (2, "no_sync"),
        (3, "by hand"),
        (2, "direct"),
        (1, "direct"),
        (2, "unmanaged"),
    ],
)
def test_every_way_of_accumulating_gives_one_update(ranks, stage, count, style):
    expected = oracle.train_plain(Stack, 2, config(stage, count), sgd, steps=2)
    oracle.assert_same(ranks.run(2, accumulate, stage, count, style), expected)


def grouped(model):
    weights = [p for p in model.parameters() if p.dim() > 1]
    rest = [p for p in model.parameters() if p.dim() == 1]
    groups = [{"params": weights}, {"params": []}, {"params": rest, "lr": 0.03, "weight_decay": 0}]
    model.trainer = torch.optim.AdamW(groups, lr=0.01, eps=1e-4, weight_decay=0.2)
    rules = [lambda step: 0.5**step, lambda step: 0, lambda step: 1 + step]
    model.schedule = torch.optim.lr_scheduler.LambdaLR(model.trainer, rules)
    return model.trainer


def scheduled(stage):
    model = oracle.build(Stack, 0)
    engine, optimizer, _, scheduler = zeropp.initialize(
        model=model, optimizer=grouped(model), lr_scheduler=model.schedule, config=config(stage)
    )
    norms = oracle.advance(engine, range(3))
    assert scheduler is model.schedule and optimizer.param_groups is model.trainer.param_groups
    assert engine.get_lr() == pytest.approx([0.00125, 0, 0.12])
    return norms, oracle.weights(engine)


@stages
@pytest.mark.filterwarnings("error")
def test_groups_keep_their_own_rates_under_a_torch_scheduler(ranks, stage):
    expected = oracle.train_plain(
        Stack, 2, config(stage), grouped, between=lambda m, _: m.schedule.step()
    )
    oracle.assert_same(ranks.run(2, scheduled, stage), expected)


def with_an_empty_group(scheduled_first):
    model = oracle.build(Stack, 0)
    optimizer = torch.optim.AdamW([{"params": [], "lr": 2.0}, {"params": model.parameters()}], 1.0)
    schedule = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.5**step)
    scheduler = schedule(optimizer) if scheduled_first else None
    engine, optimizer, *_ = zeropp.initialize(model=model, optimizer=optimizer, config=config(2))
    engine.lr_scheduler = scheduler or schedule(optimizer)
    oracle.advance(engine, range(1))
    return engine.get_lr(), engine.lr_scheduler.base_lrs


def test_empty_groups_go_as_in_deepspeed_unless_a_scheduler_counts_on_them(ranks):
    assert ranks.run(2, with_an_empty_group, False)[0] == ([0.5], [1.0])
    assert ranks.run(2, with_an_empty_group, True)[0] == ([1.0, 0.5], [2.0, 1.0])


def ask_for_settings(stage):
    engine = oracle.start(Stack, config(stage, accumulation=3, steps_per_print=7))
    engine.set_train_micro_batch_size(5)
    with pytest.raises(AttributeError, match="Neither zeropp's engine nor its model has 'get_mom'"):
        engine.get_mom()
    sharded = ("", "_partition_gradients", "_partition_weights")
    return (
        [getattr(engine, f"zero_optimization{part}")() for part in sharded],
        (engine.get_batch_info(), engine.steps_per_print(), engine.wall_clock_breakdown()),
    )


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_the_engine_answers_for_its_settings(ranks, stage):
    sharded, settings = ranks.run(2, ask_for_settings, stage)[0]
    assert sharded == [True] * stage + [False] * (3 - stage)
    assert settings == ((30, 5, 3), 7, False)


def optimizer_of(kind, settings, model):
    return kind(model.parameters(), **settings)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.Adam, {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}),
        (torch.optim.AdamW, {"lr": 0.01, "eps": 1e-4, "amsgrad": True}),
        (torch.optim.Adagrad, {"lr": 0.05, "eps": 1e-4, "initial_accumulator_value": 0.1}),
        (torch.optim.RMSprop, {"lr": 0.003, "eps": 1e-3, "centered": True}),
        (torch.optim.NAdam, {"lr": 0.01, "eps": 1e-4}),
        (DeepSpeedCPUAdam, {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}),
        (DeepSpeedCPUAdagrad, {"lr": 0.01, "eps": 1e-4}),
        (DeepSpeedCPULion, {"lr": 0.001}),
    ],
)
def test_element_wise_optimizers_match_themselves_unsharded(ranks, kind, settings):
    if torch.cuda.is_available() and kind.__name__.startswith("DeepSpeedCPU"):
        pytest.skip("the unsharded twin would need its parameters on the CPU")
    check(ranks, 2, Stack, config(2, clip=0.3), optimizer=partial(optimizer_of, kind, settings))


@stages
@pytest.mark.parametrize(
    "edit",
    [
        edit_in_place,
        edit_on_one_rank,
        edit_then_run,
        edit_inside_forward,
        edit_through_kept_views,
        edit_by_setter,
        edit_by_loading,
    ],
)
def test_edits_reach_the_next_forward_and_outlive_the_next_step(ranks, stage, edit):
    check(ranks, 2, Stack, config(stage), optimizer=sgd, between=edit, steps=2)


def edit_16_bit_weights(stage):
    engine = oracle.start(
        Stack,
        config(stage, bf16={"enabled": True}),
        partial(optimizer_of, torch.optim.AdamW, {"lr": 0}),
    )
    before = oracle.weights(engine)
    engine.module.blocks[1].up.weight.data[3] = 2.0
    oracle.advance(engine, range(1))
    return before, oracle.weights(engine)


@stages
def test_an_edit_of_16_bit_weights_reaches_the_masters_and_rounds_no_others(ranks, stage):
    for before, after in ranks.run(2, edit_16_bit_weights, stage):
        torch.testing.assert_close(
            before, dict(oracle.build(Stack, 0).state_dict()), rtol=0, atol=0
        )
        before["blocks.1.up.weight"][3] = 2.0
        torch.testing.assert_close(after, before, rtol=0, atol=0)


def look_inside(stage):
    engine = oracle.start(Stack, config(stage))
    weight = engine.module.blocks[1].up.weight
    assert utils.safe_get_full_grad(weight) is None
    engine.backward(engine(oracle.draw(engine, 0, engine.global_rank)))
    grad = utils.safe_get_full_grad(weight)
    if stage == 0:
        torch.testing.assert_close(weight.grad, grad)
    utils.safe_set_full_grad(weight, torch.ones(29, 13))
    local = utils.safe_get_local_grad(weight)
    engine.step()
    first = utils.safe_get_full_optimizer_state(weight, "exp_avg")
    utils.safe_set_full_optimizer_state(weight, grad, "exp_avg")
    utils.safe_set_local_fp32_param(weight, local * 3)
    with GatheredParameters(engine.module.parameters()):
        with GatheredParameters([weight, weight]):
            kept = weight.detach()
        assert weight.shape == (29, 13)
    engine(oracle.draw(engine, 0, 0))
    found = grad, first, utils.safe_get_full_optimizer_state(weight, "exp_avg"), kept
    return [tensor.cpu() for tensor in found]


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_getters_and_setters_see_whole_tensors(ranks, stage):
    model = oracle.build(Stack, 0).to(oracle.device())
    (model(oracle.draw(model, 0, 0)) + model(oracle.draw(model, 0, 1))).div(2).backward()
    grad = model.blocks[1].up.weight.grad.cpu()
    for result in ranks.run(2, look_inside, stage):
        torch.testing.assert_close(
            result, [grad, torch.full((29, 13), 0.1), grad, torch.full((29, 13), 3.0)]
        )


def hand_over(first, second):
    engine = oracle.start(Stack, config(first), partial(optimizer_of, torch.optim.SGD, {"lr": 0.1}))
    model = engine.module
    norms = oracle.advance(engine, range(1))
    evaluator = zeropp.initialize(model=model, config=config(first))[0]
    twin, batch = copy.deepcopy(model), oracle.draw(model, 0, 0)
    with torch.no_grad():
        torch.testing.assert_close(twin(batch), evaluator(batch))
    norms += oracle.advance(engine, range(1, 2))
    newer = zeropp.initialize(
        model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config(second)
    )[0]
    with pytest.raises(zeropp.ZeroppError, match="newer engine"):
        engine.step()
    norms += oracle.advance(newer, range(2, 3))
    final = oracle.weights(newer)
    newer.destroy()
    model(batch).backward()
    return norms, final


@pytest.mark.parametrize(("first", "second"), [(3, 3), (3, 1), (2, 3)])
def test_a_model_can_be_copied_shared_and_initialized_again(ranks, first, second):
    expected = oracle.train_plain(
        Stack, 2, config(first), partial(optimizer_of, torch.optim.SGD, {"lr": 0.1})
    )
    oracle.assert_same(ranks.run(2, hand_over, first, second), expected)


def continue_plain_training():
    model = oracle.build(Stack, 0).to(oracle.device())
    optimizer = adamw(model)
    (model(oracle.draw(model, 0, 0)) + model(oracle.draw(model, 0, 1))).div(2).backward()
    optimizer.step()
    engine = zeropp.initialize(model=model, optimizer=optimizer, config=config(3))[0]
    oracle.advance(engine, range(1, 3))
    return oracle.weights(engine)


def test_an_optimizer_keeps_the_state_it_came_with(ranks):
    expected = oracle.train_plain(Stack, 2, config(3))[1]
    torch.testing.assert_close(
        ranks.run(2, continue_plain_training)[0], expected, rtol=0, atol=1e-5
    )


def from_the_config():
    settings = config(2, optimizer={"type": "AdamW", "params": {"lr": 0.01}}, steps_per_print=1)
    settings["scheduler"] = {
        "type": "WarmupLR",
        "params": {"warmup_num_steps": 4, "warmup_type": "linear"},
    }
    data = torch.randint(17, (16, 6), generator=torch.Generator().manual_seed(0))
    with Log() as log:
        engine, _, loader, _ = zeropp.initialize(model=Stack(), training_data=data, config=settings)
        for batch in loader:
            engine.backward(engine(batch.to(engine.device)))
            engine.step()
    return engine.global_steps, engine.get_lr(), log.text


def test_optimizer_scheduler_and_loader_come_from_the_config(ranks):
    steps, rates, text = ranks.run(2, from_the_config)[0]
    assert (steps, rates) == (2, [pytest.approx(0.0025)])
    assert "step 2: lr 0.0025" in text


def critic_norms(settings):
    """The loop of a GAN: one loss runs through both models, and the critic's share is dropped."""
    actor, critic = (oracle.start(Stack, settings, sgd) for _ in range(2))
    for micro in range(2):
        batch = oracle.draw(actor, 0, 2 * actor.global_rank + micro)
        actor.backward(actor(batch) + critic(batch))
        actor.step()
        critic.step()
    norms = [critic.get_global_grad_norm(), actor.get_global_grad_norm()]
    for clear in (critic.module.zero_grad, critic.optimizer.optimizer.zero_grad):
        actor.backward(actor(batch) + critic(batch))
        clear()
        critic.set_gradient_accumulation_boundary(True)
        critic.step()
        norms.append(critic.get_global_grad_norm())
    critic.backward(critic(batch))
    copy.deepcopy(critic.module).zero_grad()
    critic.step()
    assert critic.get_global_grad_norm() > 0
    return norms


@pytest.mark.parametrize(("stage", "fp16"), [(1, False), (2, True), (3, False)])
@pytest.mark.slow
def test_a_second_engine_shares_a_backward_and_any_zero_grad_reaches_it(ranks, stage, fp16):
    settings = config(stage, 2, fp16={"enabled": fp16, "loss_scale": 64})
    expected = oracle.train_plain(Stack, 2, settings, sgd, steps=1)[0][0]
    for norms in ranks.run(2, critic_norms, settings):
        assert norms == pytest.approx([expected, expected, 0, 0], rel=2e-3 if fp16 else 1e-5)
