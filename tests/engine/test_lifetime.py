"""What is left of an engine that was destroyed or dropped, or whose model a newer one took."""

import copy
import gc
import io
import multiprocessing
import time
import weakref
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import Stack, adamw, config
from ranks import Log
from staging import CPU

import zeropp
from zeropp.optim import fused_updater


def gradients_outlive_their_engine(stage):
    old = oracle.start(Stack, config(stage))
    oracle.advance(old, range(1))
    totals = [weakref.ref(each.total.read()) for each in old._runtime.model.gradients]
    zeropp.initialize(model=old.module, optimizer=adamw(old.module), config=config(stage))
    gc.collect()
    return {total() is not None for total in totals}


@pytest.mark.parametrize("stage", [1, 3])
def test_a_retired_engine_frees_its_gradients(ranks, stage):
    assert ranks.run(2, gradients_outlive_their_engine, stage) == [{False}] * 2


def set_overflow():
    engine = oracle.start(Stack, config(2))
    engine.optimizer.overflow = True
    before = engine.optimizer.overflow
    oracle.advance(engine, range(1))
    return before, engine.optimizer.overflow, engine.was_step_applied()


def test_overflow_can_be_set_and_lasts_until_the_next_step(ranks):
    assert ranks.run(2, set_overflow) == [(True, False, True)] * 2


def overlapped(stage, **top):
    return config(stage, zero={"offload_optimizer": CPU}, zeropp={"overlap_step": True}, **top)


def slow_steps():
    """So that a use which does not wait finds the old weights."""
    step = fused_updater.fused_step

    def slowly(*args, **kwargs):
        time.sleep(0.02)
        step(*args, **kwargs)

    return mock.patch.object(fused_updater, "fused_step", slowly)


def on_host(tensors):
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors}


def end_and_go_on(first, second, end, optimizer):
    model = oracle.build(Stack, 0)
    own = optimizer(model)
    engine = zeropp.initialize(model=model, optimizer=own, config=first)[0]
    norms = oracle.advance(engine, range(2))
    if end == "destroy":
        engine.destroy()
    if end == "interlude":  # another optimizer has the model for a while
        zeropp.initialize(model=model, optimizer=oracle.sgd(model), config=second)
    if end != "replace":
        del engine
        gc.collect()
    assert len(own.state_dict()["state"]) == len(list(model.parameters()))
    engine = zeropp.initialize(model=model, optimizer=own, config=second)[0]
    return norms + oracle.advance(engine, range(2, 4)), oracle.weights(engine)


@pytest.mark.parametrize("end", ["destroy", "drop", "replace", "interlude"])
@pytest.mark.parametrize("optimizer", [adamw, oracle.sgd, oracle.adafactor, oracle.joint])
@pytest.mark.parametrize(("stage", "next_stage"), [(0, 3), (2, 1), (3, 2)])
def test_the_next_engine_carries_on(ranks, stage, next_stage, optimizer, end):
    first = overlapped(stage) if optimizer is adamw else config(stage)
    found = ranks.run(2, end_and_go_on, first, config(next_stage), end, optimizer)
    oracle.assert_same(found, oracle.train_plain(Stack, 2, config(0), optimizer, steps=4))


@pytest.mark.parametrize("end", ["destroy", "drop"])
@pytest.mark.parametrize("stage", [2, 3])
def test_an_end_rounds_no_master(ranks, stage, end):
    settings = config(stage, bf16={"enabled": True})
    found = ranks.run(2, end_and_go_on, settings, settings, end, adamw)
    unbroken = ranks.run(2, oracle.train_sharded, Stack, settings, adamw, 4)[0]
    oracle.assert_same(found, unbroken, tolerance=0)


def scales_across_engines():
    def start(model, optimizer, power):
        fp16 = {"enabled": True, "initial_scale_power": power, "hysteresis": 1}
        return zeropp.initialize(None, model, optimizer, config=config(2, fp16=fp16))[0]

    model = oracle.build(Stack, 0)
    optimizer = adamw(model)
    oracle.advance(start(model, optimizer, 30), range(3))  # which all overflow
    return [start(model, optimizer, power).optimizer.loss_scale for power in (30, 8)]


def test_the_next_engine_keeps_the_loss_scale_unless_its_config_differs(ranks):
    assert ranks.run(2, scales_across_engines) == [[2**27, 2**8]] * 2


def go_on_in_plain_torch(optimizer):
    engine = oracle.start(Stack, config(2), optimizer)
    oracle.advance(engine, range(2))
    model, returned = engine.module, engine.optimizer
    engine.destroy()
    for index in range(2):
        (model(oracle.draw(model, 2, index)) / 2).backward()
    returned.step()
    returned.zero_grad()
    assert model.head.bias.grad is None
    torch.save(returned.optimizer.state_dict(), io.BytesIO()) if dist.get_rank() else None
    return on_host((name, param.detach()) for name, param in model.named_parameters())


@pytest.mark.parametrize("optimizer", [adamw, oracle.sgd, oracle.adafactor, oracle.joint])
def test_torch_steps_on_from_the_state_of_a_destroyed_engine(ranks, optimizer):
    _, expected = oracle.train_plain(Stack, 2, config(0), optimizer)
    torch.testing.assert_close(ranks.run(2, go_on_in_plain_torch, optimizer), [expected] * 2)


def step_with_no_engine():
    engine = oracle.start(Stack, config(3))
    engine.destroy()
    with pytest.raises(zeropp.errors.UsageError, match="engine was destroyed"):
        engine.optimizer.step()
    zeropp.initialize(model=engine.module, optimizer=adamw(engine.module), config=config(2))
    with pytest.raises(zeropp.errors.UsageError, match="newer engine"):
        engine.optimizer.optimizer.step()


def test_a_step_that_cannot_train_raises(ranks):
    ranks.run(2, step_with_no_engine)


def save_through_another_engine(stage, how, folder):
    engine = oracle.start(Stack, config(stage))
    norms = oracle.advance(engine, range(2))
    if how == "destroyed":
        engine.destroy()
    else:
        engine = zeropp.initialize(model=engine.module, config=config(stage))[0]
    gc.collect()
    engine.save_checkpoint(folder)
    engine = oracle.start(Stack, config(stage))
    engine.load_checkpoint(folder)
    return norms + oracle.advance(engine, range(engine.global_steps, 3)), oracle.weights(engine)


@pytest.mark.parametrize("how", ["destroyed", "for inference"])
@pytest.mark.parametrize("stage", [1, 3])
def test_any_engine_of_a_model_saves_its_optimizer(ranks, tmp_path, stage, how):
    found = ranks.run(2, save_through_another_engine, stage, how, tmp_path)
    oracle.assert_same(found, oracle.train_plain(Stack, 2, config(0)))


def drop_on_one_rank_first():
    engine = oracle.start(Stack, config(2))
    model, norms = engine.module, oracle.advance(engine, range(1))
    if dist.get_rank() == 0:
        del engine
        gc.collect()
    plain = oracle.start(lambda: model, config(3))
    return norms, oracle.weights(plain)


def test_ranks_need_not_collect_a_dropped_engine_together(ranks):
    expected = oracle.train_plain(Stack, 2, config(0), steps=1)
    oracle.assert_same(ranks.run(2, drop_on_one_rank_first), expected)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def into_a_released_parameter(model):
    with zeropp.zero.Init():
        other = torch.nn.Linear(13, 17, device=oracle.device())
    with torch.no_grad():
        return other.weight.mul_(0).add_(model.head.weight).clone()


USES = {
    "an operation": lambda model: model.head.weight * 1,
    "data": lambda model: model.head.weight.data.clone(),
    "a list": lambda model: torch.cat([param.flatten() for param in model.parameters()]),
    "a keyword": lambda model: torch.clone(input=model.head.weight),
    "numbers": lambda model: torch.tensor(model.head.bias.tolist()),
    "a deep copy": lambda model: copy.deepcopy(model).head.weight,
    "a pickle": lambda model: reloaded(model).head.weight,
    "a state dict": lambda model: model.head.state_dict()["weight"].clone(),
    "a submodule": lambda model: model.embed(torch.arange(9, device=oracle.device())),
    "a write": lambda model: model.head.weight.data.mul_(0.5).clone(),
    "an assignment": lambda model: setattr(
        model.head.bias, "data", torch.ones_like(model.head.bias)
    ),
    "an operand at stage 3": into_a_released_parameter,
}


def use_after_each_step(settings):
    engine, seen = oracle.start(Stack, settings), {}
    with slow_steps(), Log() as log:
        for step, (name, use) in enumerate(USES.items()):
            oracle.advance(engine, [step])
            if (result := use(engine.module)) is not None:
                assert type(result) in (torch.Tensor, torch.nn.Parameter), name
                seen[name] = result.detach().cpu()
        assert "cannot overlap" not in log.text
        view = engine.module.head.bias.data
        oracle.advance(engine, [20])
        seen["a view from before"] = view.to("cpu", copy=True)
        del view
        oracle.advance(engine, [21])
        assert engine.module.head.bias.shape == (17,) and engine.module.head.bias.grad is None
        waits = type(engine.module.head.bias) is not torch.nn.Parameter
        assert waits == bool(settings["zeropp"]["overlap_step"])
        head = engine.module.head  # and nothing else
        del engine
        gc.collect()
        return seen | on_host(head.state_dict().items())


@pytest.mark.parametrize(("stage", "bf16"), [(0, False), (1, True), (2, False)])
@pytest.mark.slow
def test_any_use_of_a_parameter_waits_for_an_overlapped_step(ranks, stage, bf16):
    settings = overlapped(stage, bf16={"enabled": bf16})
    with mock.patch.dict(settings, zeropp={"overlap_step": False}):
        expected = ranks.run(2, use_after_each_step, settings)
    torch.testing.assert_close(
        ranks.run(2, use_after_each_step, settings), expected, rtol=0, atol=0
    )


def read_on_one_rank():
    engine = oracle.start(Stack, overlapped(2))
    with slow_steps():
        oracle.advance(engine, range(3))
        seen = on_host(engine.module.state_dict().items()) if dist.get_rank() == 0 else None
        dist.barrier()
    engine.destroy()
    return seen


@pytest.mark.skipif(torch.cuda.is_available(), reason="there the thread that trains publishes")
def test_one_rank_may_read_an_overlapped_step_alone(ranks):
    _, expected = oracle.train_plain(Stack, 2, config(0))
    torch.testing.assert_close(ranks.run(2, read_on_one_rank)[0], expected)


def use_in_a_forked_child(settings):
    engine = oracle.start(Stack, settings)
    batch, (ours, theirs) = oracle.draw(engine.module, 9, 0), multiprocessing.Pipe()

    def answer(use):
        try:
            theirs.send(use())
        except zeropp.errors.UsageError as error:
            theirs.send("forked process" in str(error) and "refused")

    bias, answers = engine.module.head.bias, []
    uses = [
        lambda: engine(batch).item(),
        lambda: bias.sum().item(),
        lambda: engine.optimizer.state[bias]["exp_avg"].sum().item(),
    ]
    for step, use in enumerate(uses):
        with slow_steps():
            oracle.advance(engine, [step])
            child = multiprocessing.get_context("fork").Process(target=answer, args=[use])
            child.start()
            try:
                answered = ours.recv() if ours.poll(60) else "hang"
            finally:
                child.kill()
            answers.append(answered in ("refused", use()))
    return answers


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA refuses a forked child by itself")
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_forked_child_gets_an_answer_or_an_error(ranks, stage, overlaps):
    settings = overlapped(stage) if overlaps else config(stage)
    assert ranks.run(2, use_in_a_forked_child, settings) == [[True] * 3] * 2


def count(loop, top):
    engine = oracle.start(Stack, config(2, 4, **top))

    def backward():
        engine.backward(engine(oracle.draw(engine.module, 0, 0)))

    for call in loop.split():
        if call == "quietly":
            with engine.no_sync():
                backward()
        else:
            {
                "backward": backward,
                "step": engine.step,
                "drop": engine.zero_grad,
                "last": lambda: engine.set_gradient_accumulation_boundary(True),
                "halve": lambda: engine.set_train_micro_batch_size(2),
            }[call]()
    return engine.global_steps, engine.micro_steps, engine.global_samples


@pytest.mark.parametrize(
    ("loop", "managed", "expected"),
    [
        ("backward backward step " * 4, True, (1, 4, 32)),  # two losses of each micro-batch
        ("backward step last backward step", True, (1, 2, 16)),
        ("quietly quietly last backward step", True, (1, 3, 24)),
        ("backward step backward step halve backward step backward step", True, (1, 4, 24)),
        ("backward backward step backward step", False, (2, 3, 24)),
        ("backward drop backward step", False, (1, 1, 8)),
    ],
)
@pytest.mark.every_case
def test_the_counters_count_what_ran(ranks, loop, managed, expected):
    assert ranks.run(2, count, loop, {"managed_gradient_accumulation": managed})[0] == expected
