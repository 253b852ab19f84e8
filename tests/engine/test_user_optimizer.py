"""What a script does to its own optimizer and to `param.grad`, against plain PyTorch."""

import copy
import gc
import weakref
from collections import defaultdict
from functools import partial

import oracle
import pytest
import torch
from oracle import Stack, adamw, config, sgd
from ranks import Log
from staging import separate_host_memory
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import zeropp
from zeropp.errors import UsageError
from zeropp.ops.adam import FusedAdam

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


class Sharded:
    """The calls of a training script, so that one script runs here and in `Plain`."""

    def __init__(self, settings, optimizer):
        with separate_host_memory():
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
@pytest.mark.slow
def test_a_gradient_set_to_none_or_frozen_after_forward_is_dropped(ranks, stage, zero):
    check(ranks, stop_gradients, config(stage, 2, zero=zero))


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


def assign_before_backward(run):
    norm = run.model.blocks[0].norm
    for batch in range(4):
        norm.bias.grad = torch.full_like(norm.bias, 0.01)
        run.backward(run.loss(batch))
        run.model.blocks[1].norm.bias.grad = norm.weight.grad.clone()
        run.step()


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_backward_adds_to_an_assigned_gradient(ranks, stage):
    check(ranks, assign_before_backward, config(stage, 2))


def step_with_no_backward(run):
    for batch in range(3):
        for param in run.model.head.parameters():
            param.grad = torch.full_like(param, 0.01 * batch)
        run.step()


@pytest.mark.parametrize("stage", [1, 3])
def test_assigned_gradients_are_enough_for_a_step(ranks, stage):
    assert "no backward" not in check(ranks, step_with_no_backward, config(stage))


def cast_there_and_back(run):
    train(run, [0])
    run.model.double().float()
    train(run, [1, 2, 3])


def test_a_model_that_is_cast_there_and_back_trains_on(ranks):
    check(ranks, cast_there_and_back, config(2, 2))


def assign_data_in_compiled_blocks(run):
    def shrink(module, inputs):
        module.weight.data = module.weight.data * 0.9

    for block in run.model.blocks:
        block.up.register_forward_pre_hook(shrink)
    if isinstance(run, Sharded):
        run.engine.compile(backend="aot_eager")
    for batch in range(2):
        run.backward(run.model(oracle.draw(run.model, batch, 0)))
        run.step()


@pytest.mark.slow
def test_a_compiled_module_may_assign_to_its_data(ranks):
    check(ranks, assign_data_in_compiled_blocks, config(3))


def compile_with_gradients_shown(run):
    run.backward(run.loss(0))
    if isinstance(run, Sharded):
        run.engine.compile(backend="eager")
    train(run, [1, 2, 3])


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.slow
def test_a_model_compiles_in_the_middle_of_accumulation(ranks, stage):
    check(ranks, compile_with_gradients_shown, config(stage))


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
@pytest.mark.slow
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


# Optimizers that run their own step


class Lookahead(torch.optim.Optimizer):
    """As most are written: no `Optimizer.__init__`, a counter, and state beside the inner one's."""

    def __init__(self, base):
        self.base, self.state, self.count = base, defaultdict(dict), 0
        self.fast_state = base.state

    @property
    def param_groups(self):
        return self.base.param_groups

    def step(self):
        self.base.step()
        self.count += 1
        for param in self.param_groups[0]["params"] if self.count % 2 == 0 else ():
            # It has the name of one of SGD's own.
            slow = self.state[param].setdefault("momentum_buffer", param.detach().clone())
            param.data.copy_(slow.lerp_(param.data, 0.5))
        self.base.zero_grad()


class Together(torch.optim.Optimizer):
    """One optimizer for the matrices, and another for the rest."""

    def __init__(self, model):
        params = list(model.parameters())
        self.parts = [
            torch.optim.SGD([p for p in params if p.dim() > 1], lr=0.05, momentum=0.9),
            FusedAdam([p for p in params if p.dim() == 1], lr=0.01, eps=1e-4),
        ]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self):
        for part in self.parts:
            part.step()


class Homemade(torch.optim.Optimizer):
    """It assigns to `.data`, reads tags and names, and keeps one count for all parameters."""

    def __init__(self, model):
        model.head.weight.lr_scale = 3.0
        super().__init__(model.named_parameters(), {"lr": 0.05})
        self.param_groups[0]["scales"] = [1 + n % 3 for n, _ in enumerate(model.parameters())]

    def step(self):
        self.state["count"] = self.state.get("count", 0) + 1
        (group,) = self.param_groups
        lists = group["param_names"], group["params"], group["scales"]
        for name, param, scale in zip(*lists, strict=True):
            if param.requires_grad and "norm" not in name:
                rate = group["lr"] * getattr(param, "lr_scale", 1.0) / self.state["count"]
                param.data = param.data - rate * scale * param.grad


class ByRows(torch.optim.Optimizer):
    """Not element-wise, under a name that says nothing of it."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            size = param.grad.abs().mean(-1)
            mean = self.state[param].setdefault("rows", torch.ones_like(size)).lerp_(size, 0.5)
            param -= 0.01 * param.grad / mean.unsqueeze(-1)


def lookahead(model):
    return Lookahead(sgd(model))


def six_steps(run):
    train(run, range(6))


@pytest.mark.parametrize(("stage", "zero"), [(0, {}), (0, OFFLOAD), (2, OFFLOAD), (3, {})])
@pytest.mark.parametrize("optimizer", [lookahead, Together, Homemade, ByRows])
def test_wrappers_and_homemade_optimizers_match_themselves(ranks, optimizer, stage, zero):
    check(ranks, six_steps, config(stage, zero=zero), optimizer)


def retag_and_clamp_gradients(run):
    def clamp(optimizer, args, kwargs):
        for param in optimizer.param_groups[0]["params"]:
            param.grad.clamp_(-0.01, 0.01)

    train(run, range(2))
    run.model.head.weight.lr_scale = 0.5
    with register_optimizer_step_pre_hook(clamp):
        train(run, range(2, 4))


@pytest.mark.parametrize("optimizer", [Homemade, adamw])
def test_later_tags_are_seen_and_step_hooks_edit_gradients(ranks, optimizer):
    check(ranks, retag_and_clamp_gradients, config(3), optimizer)


def resume(stages, optimizer, folder):
    first, second = (Sharded(config(stage), optimizer) for stage in stages)
    train(first, range(3))
    first.engine.save_checkpoint(folder)
    second.engine.load_checkpoint(folder)
    train(second, range(3, 6))
    return second.weights()


@pytest.mark.parametrize(
    ("optimizer", "stages"), [(lookahead, (0, 3)), (Homemade, (2, 0)), (ByRows, (3, 1))]
)
def test_their_state_is_in_checkpoints(ranks, tmp_path, optimizer, stages):
    expected, _ = play(Plain, six_steps, config(0), optimizer)
    for weights in ranks.run(2, resume, stages, optimizer, tmp_path):
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


def resume_a_column(folder):
    """The state of each row of a column has as many elements as the parameter."""
    model = nn.Linear(1, 5, bias=False)
    engine = zeropp.initialize(model=model, optimizer=ByRows(model), config=config(0))[0]
    for _ in range(2):
        engine.backward(engine(torch.ones(1, device=engine.device)).sum())
        engine.step()
        engine.save_checkpoint(folder)
        engine.load_checkpoint(folder)
    return engine._stepper.state_stores()[0].read().tolist()


def test_a_vector_as_long_as_its_parameter_stays_a_vector(ranks, tmp_path):
    assert ranks.run(1, resume_a_column, tmp_path) == [[1.0] * 5]


class BesideItsGroups(torch.optim.Optimizer):
    def __init__(self, model, copies=False):
        super().__init__(model.parameters(), {"lr": 0.05})
        self.params = list(model.parameters())
        self.slow = [param.detach().clone() for param in self.params if copies]

    def step(self):
        for param in self.params:
            if param.grad is not None:
                param.data -= 0.05 * param.grad


@pytest.mark.parametrize("stage", [0, 3])
def test_an_optimizer_may_keep_parameters_beside_its_groups(ranks, stage):
    check(ranks, six_steps, config(stage), partial(BesideItsGroups, copies=True))


def wrap_lbfgs():
    with pytest.raises(UsageError, match="cannot run LBFGS"):
        Sharded(config(1), lambda model: Lookahead(torch.optim.LBFGS(model.parameters())))


def test_a_refused_optimizer_is_refused_inside_a_wrapper_too(ranks):
    ranks.run(1, wrap_lbfgs)


# Step hooks


def hook_the_step(run):
    def slow_down(optimizer, args, kwargs):
        optimizer.param_groups[0]["lr"] *= 0.5

    def clamp(optimizer, args, kwargs):
        run.model.head.weight.data.clamp_(-0.1, 0.1)

    def shrink(optimizer, args, kwargs):
        optimizer.param_groups[0]["params"][0].data.mul_(0.9)

    returned = run.engine.optimizer if isinstance(run, Sharded) else run.optimizer
    returned.register_step_pre_hook(slow_down)
    with run.optimizer.register_step_post_hook(clamp), register_optimizer_step_post_hook(shrink):
        train(run, range(4))
    train(run, range(4, 6))


@pytest.mark.parametrize(("stage", "optimizer"), [(0, sgd), (2, adamw), (3, adamw), (3, sgd)])
def test_step_hooks_run_once_around_each_update(ranks, stage, optimizer):
    check(ranks, hook_the_step, config(stage, 2), optimizer)


def wrap_step(optimizer):
    step = optimizer.step

    def halve_the_rate():
        step()
        optimizer.param_groups[0]["lr"] /= 2

    optimizer.step = halve_the_rate
    return optimizer


def wrap_then_step_both_ways(run):
    wrap_step(run.optimizer)
    train(run, range(2))
    run.backward(run.loss(2))
    run.optimizer.step()
    run.optimizer.zero_grad()
    train(run, [3])


def wrapped_adamw(model):
    return wrap_step(adamw(model))


@pytest.mark.parametrize("optimizer", [adamw, wrapped_adamw])
def test_a_step_that_is_wrapped_on_the_instance_runs_once_for_each_update(ranks, optimizer):
    check(ranks, wrap_then_step_both_ways, config(3), optimizer)


def change_what_the_step_cannot_follow():
    def step_after(change, optimizer=adamw):
        run = Sharded(config(2), optimizer)
        with Log() as log:
            change(run.optimizer)
            train(run, [0])
        return log.text

    def regroup(optimizer):
        group = optimizer.param_groups[0]
        optimizer.param_groups.append(group | {"params": [group["params"].pop()], "lr": 0})

    assert not step_after(lambda each: torch.optim.lr_scheduler.StepLR(each, 1))
    for message, change in {
        "rearranged": regroup,
        "did not call the earlier one": lambda each: vars(each).update(step=print),
        "maximize was set": lambda each: each.param_groups[0].update(maximize=True),
        "closure": lambda each: each.register_step_pre_hook(lambda *_: ((), {"closure": print})),
        r"exp_avg of shape \(3,\)": lambda each: each.state[
            each.param_groups[0]["params"][0]
        ].update(exp_avg=torch.ones(3)),
    }.items():
        with pytest.raises(UsageError, match=message):
            step_after(change)
    with pytest.raises(UsageError, match="SGD was stepped apart"):
        step_after(lambda each: each.base.step(), lookahead)


def test_changes_that_the_step_cannot_follow_are_reported(ranks):
    ranks.run(1, change_what_the_step_cannot_follow)


# The optimizer's state


def fused_adam(model):
    return FusedAdam(model.parameters(), lr=1e-2, eps=1e-4)


def plain_state_dict(optimizer):
    model = oracle.build(Stack, 5).to(oracle.device())
    trainer = optimizer(model)
    model(oracle.draw(model, 77, 0)).backward()
    trainer.step()
    trainer.param_groups[0]["lr"] = 0.02
    return trainer.state_dict()


def edit_state(run, optimizer):
    own, bias = run.optimizer, run.model.head.bias
    returned = run.engine.optimizer if isinstance(run, Sharded) else own
    edits = [
        lambda: own.load_state_dict(plain_state_dict(optimizer)),
        lambda: own.state.pop(run.model.embed.weight),
        lambda: own.state[bias].update(step=torch.tensor(50.0)),
        lambda: own.state.__setitem__(bias, {}),
        lambda: own.state.clear(),  # noqa: PLW0108  (`state` is replaced meanwhile)
        lambda: returned.load_state_dict(plain_state_dict(optimizer)),
        lambda: setattr(own, "state", defaultdict(dict)),
        lambda: returned.state.clear(),  # noqa: PLW0108
    ]
    for batch, edit in enumerate(edits):
        if isinstance(run, Sharded):
            run.engine.offload_states()
        edit()
        train(run, [batch])


@pytest.mark.parametrize(
    ("stage", "zero", "optimizer"),
    [(0, {}, sgd), (1, {}, adamw), (2, OFFLOAD, adamw), (3, {}, fused_adam), (3, {}, sgd)],
)
def test_loading_and_editing_the_state_reaches_the_engine(ranks, stage, zero, optimizer):
    check(ranks, partial(edit_state, optimizer=optimizer), config(stage, zero=zero), optimizer)


def clear_the_slow_weights(run):
    train(run, range(3))
    run.optimizer.state.clear()
    train(run, range(3, 6))


def test_clearing_a_wrapper_keeps_the_inner_state(ranks):
    check(ranks, clear_the_slow_weights, config(2), lookahead)


def reload_own_state_dict(run):
    train(run, range(2))
    run.optimizer.load_state_dict(copy.deepcopy(run.optimizer).state_dict())
    for state in run.optimizer.state.values():
        state["exp_avg"].mul_(1)
    train(run, range(2, 4))


def test_a_copy_of_the_optimizer_has_its_state(ranks):
    check(ranks, reload_own_state_dict, config(2), adamw)


def write_the_state_back(run):
    own, params = run.optimizer, list(run.model.parameters())

    def reload_after_a_look():
        own.state[params[0]].get("step")
        own.load_state_dict(own.state_dict())

    edits = [
        lambda: own.state.update({p: dict(own.state[p]) for p in params}),
        lambda: own.state.update({p: own.state.pop(p) for p in params}),
        lambda: setattr(own, "state", copy.copy(own.state)),
        lambda: setattr(own, "state", defaultdict(dict, own.state.items())),
        reload_after_a_look,
        lambda: own.state.update({p: {} for p in params}),  # this one does reset
    ]
    train(run, [9])
    for batch, edit in enumerate(edits):
        edit()
        train(run, [batch])


@pytest.mark.parametrize(("stage", "optimizer"), [(0, adamw), (2, sgd), (3, adamw)])
@pytest.mark.slow
def test_state_that_is_read_and_written_back_is_kept(ranks, stage, optimizer):
    check(ranks, write_the_state_back, config(stage), optimizer)


def moments_in_16_bits(folder):
    run, saved = Sharded(config(3, bf16={"enabled": True}), adamw), plain_state_dict(adamw)
    moment = partial(zeropp.utils.safe_get_full_optimizer_state, run.model.embed.weight, "exp_avg")
    run.optimizer.load_state_dict(saved)
    assert torch.equal(moment().cpu(), saved["state"][0]["exp_avg"].cpu())
    run.engine.save_checkpoint(folder)
    run.optimizer.state = defaultdict(dict)  # which must not outlast the load that follows
    run.engine.load_checkpoint(folder)
    run.engine.optimizer.state_dict()
    assert torch.equal(moment().cpu(), saved["state"][0]["exp_avg"].cpu())


def test_loaded_moments_are_not_rounded_to_the_models_dtype(ranks, tmp_path):
    ranks.run(2, moments_in_16_bits, tmp_path)


def hand_the_optimizer_on():
    run = Sharded(config(2), adamw)
    model, optimizer, stepper = run.model, run.optimizer, weakref.ref(run.engine._stepper)
    train(run, [0])
    moment = optimizer.state[model.head.weight]["exp_avg"].tolist()
    newer = zeropp.initialize(model=model, optimizer=optimizer, config=config(1))[0]
    run.engine.destroy()
    assert optimizer.state[model.head.weight]["exp_avg"].tolist() == moment
    optimizer.load_state_dict(plain_state_dict(adamw))
    assert zeropp.utils.safe_get_full_optimizer_state(model.head.bias, "exp_avg").any()
    loaded = int(optimizer.state[model.head.bias]["step"])
    newer.destroy()
    model(oracle.draw(model, 0, 0)).backward()
    optimizer.step()
    assert optimizer.state[model.head.bias]["step"] == loaded + 1
    del run
    gc.collect()
    assert stepper() is None


def test_an_optimizer_serves_its_newest_engine_and_then_the_script(ranks):
    ranks.run(1, hand_the_optimizer_on)


def resume_from_state_dicts(stage, zero, order):
    first, second = (
        Sharded(config(stage, zero=zero, bf16={"enabled": True}), adamw) for _ in range(2)
    )
    train(first, range(2))
    with zeropp.zero.GatheredParameters(list(first.model.parameters())):
        model = copy.deepcopy(first.model.state_dict())
    first.engine.optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    second.engine.optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer = copy.deepcopy(first.engine.optimizer.state_dict())
    before = second.weights()
    with Log() as log:
        for part in order:
            if part == "model":
                second.model.load_state_dict(model)
            else:
                second.engine.optimizer.load_state_dict(optimizer)
        if "model" not in order:
            torch.testing.assert_close(second.weights(), before, rtol=0, atol=0)
        for run in (first, second):
            train(run, range(2, 4))
    return first.weights(), second.weights(), log.text


@pytest.mark.parametrize(("stage", "zero"), [(1, OFFLOAD), (3, {})])
@pytest.mark.parametrize("order", [("model", "optimizer"), ("optimizer", "model")])
@pytest.mark.slow
def test_the_returned_state_dict_has_the_masters(ranks, stage, zero, order):
    for unbroken, resumed, said in ranks.run(2, resume_from_state_dicts, stage, zero, order):
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
        assert "left out" not in said


def test_loading_the_optimizer_alone_leaves_the_weights(ranks):
    assert "left out" in ranks.run(2, resume_from_state_dicts, 2, {}, ["optimizer"])[0][2]
