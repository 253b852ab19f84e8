"""A rank that runs out of memory is told why, and what it is told helps."""

import contextlib
import copy
import gc
import io
import pickle
import sys
import types
import weakref
from functools import partial
from unittest import mock

import oracle
import pytest
import torch
from memory_limits import MIB, advice, edits_in, followed, held, on_new_ranks, only
from oracle import Block, Stack, config, sgd
from torch import nn

import zeropp
from zeropp.comm.job_queue import JobQueue
from zeropp.config import load_config
from zeropp.monitor.memory import Job, report
from zeropp.monitor.memory.shortage import read_shortage
from zeropp.monitor.memory.state_advice import StatePlans
from zeropp.plan.grid import Grid

MICRO, STEPS = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
ACTIVATIONS, STATE = "The cause is the activations.", "The cause is the model's state."
ADAM = {"optimizer": {"type": "AdamW"}}


# Real shortages


class Wide(nn.Module):
    """With `tokens`, a sample has more activations than the model has weights."""

    def __init__(self, width, hidden, depth):
        super().__init__()
        self.blocks, self.width = (
            nn.Sequential(*(Block(width, hidden) for _ in range(depth))),
            width,
        )

    def forward(self, x):
        return self.blocks(x).square().mean()


def one_step(make, settings, tokens, room, optimizer=oracle.configured):
    """Return the error's text, or None if `initialize` and a step fit in `room` bytes."""
    oracle.advance(oracle.start(Stack, settings, optimizer), range(1))  # loads kernels and threads
    try:
        with only(room):
            engine = oracle.start(make, settings, optimizer)
            for _ in range(settings[STEPS]):
                x = torch.ones(settings[MICRO], tokens, engine.width, device=engine.device)
                engine.backward(engine(x))
                engine.step()
    except RuntimeError as error:
        return str(error)
    assert engine.global_steps == 1
    return None


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
def test_an_oversized_batch_is_named_and_the_advice_makes_the_step_fit(stage):
    make, settings = partial(Wide, 4, 1024, 4), config(stage, **ADAM, **{MICRO: 8})
    (text,) = on_new_ranks(1, one_step, make, settings, 1024, 96 * MIB)
    assert f"in forward. {ACTIVATIONS}" in text and "shape [8, 1024, 4]" in text
    assert 24 * MIB < held(text)["activations, and all the rest"] < 100 * MIB
    smaller = followed(settings, advice(text)[0])
    assert smaller[MICRO] * smaller[STEPS] == 8
    assert on_new_ranks(1, one_step, make, smaller, 1024, 96 * MIB) == [None]


def adamax(model):
    """It has no kernel, so it allocates its state in its first step."""
    return torch.optim.Adamax(model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "phase"), [(oracle.configured, "initialize"), (adamax, "the step")]
)
def test_too_much_state_is_named_and_the_advice_makes_the_step_fit(tmp_path, optimizer, phase):
    make = partial(Wide, 512, 512, 32)  # 64 MiB of weights
    settings = config(0, **(ADAM if optimizer is oracle.configured else {}), **{MICRO: 1})
    room = 224 * MIB
    texts = on_new_ranks(2, one_step, make, settings, 1, room, optimizer)
    for rank, text in enumerate(texts):
        assert f"Rank {rank} " in text and f"in {phase}. {STATE}" in text
    leaner = followed(settings, advice(texts[0])[0], tmp_path)
    assert on_new_ranks(2, one_step, make, leaner, 1, room, optimizer) == [None] * 2


def search_for_a_batch_size():
    from accelerate.utils import find_executable_batch_size

    engine = oracle.start(partial(Wide, 4, 1024, 4), config(3, **ADAM, **{MICRO: 2}))
    texts, sizes = [], [2, 16]

    @partial(find_executable_batch_size, starting_batch_size=64, reduce_batch_size_fn=sizes.pop)
    def step(size):
        engine.zero_grad()
        try:
            engine.backward(engine(torch.ones(size, 1024, 4, device=engine.device)))
        except RuntimeError as error:
            texts.append(str(error))
            raise
        engine.step()

    engine.backward(engine(torch.ones(2, 1024, 4, device=engine.device)))
    engine.step()
    with only(128 * MIB):
        step()
    return texts, engine.global_steps


@pytest.mark.slow
def test_accelerates_search_for_a_batch_size_still_works():
    pytest.importorskip("accelerate")
    ((texts, steps),) = on_new_ranks(1, search_for_a_batch_size)
    assert (len(texts), steps) == (2, 2)
    for text in texts:
        assert "the largest that has fitted [2, 1024, 4]" in text
        assert "Give the model 2 at a time" in advice(text)[0]


# Every way in which an error leaves


def exhaust(*_):
    torch.empty(1 << 50, dtype=torch.uint8, device=oracle.device())


def error_of(call, *args):
    with pytest.raises(RuntimeError) as caught:
        call(*args)
    return caught.value


def failing(module, when="forward"):
    """A context, since a hook's handle is one."""
    return getattr(module, f"register_{when}_hook")(exhaust)


def fail_in_every_way(stage):
    engine = oracle.start(Stack, config(stage), sgd)
    oracle.advance(engine, range(1))
    model, batch, errors = engine.module, oracle.draw(engine, 50, 0), []
    with failing(model.blocks[1]):
        errors += [error_of(engine, batch), error_of(model, batch)]
    with failing(model.blocks[1], "full_backward"):
        for backward in engine.backward, torch.Tensor.backward:
            errors.append(error_of(backward, engine(batch)))
            engine.zero_grad()
    engine.backward(engine(batch))
    with mock.patch.object(engine._stepper, "survey", exhaust):
        errors.append(error_of(engine.step))
    engine.zero_grad()
    errors.append(plain := error_of(exhaust))
    torchs = str(plain)
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        sys.excepthook(type(plain), plain, plain.__traceback__)
    assert "The largest unit" in printed.getvalue()
    for error in errors:
        assert type(error) is type(plain) and len(error.args) == 1
        assert str(error).startswith(torchs[:40]) and str(error).count("[zeropp]") == 1
    oracle.advance(engine, range(1, 3))
    return [str(error) for error in errors], oracle.weights(engine)


@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_each_phase_is_explained_once_and_training_goes_on(ranks, stage):
    expected = oracle.train_plain(Stack, 2, config(stage), sgd)[1]
    phases = ["forward"] * 2 + ["backward"] * 2 + ["the step", "the script's own code"]
    for texts, weights in ranks.run(2, fail_in_every_way, stage):
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
        for phase, text in zip(phases, texts, strict=True):
            assert f" in {phase}. " in text and "The largest unit is blocks.0" in text


def report_on(make, settings, optimizer=oracle.configured, other=None, batch=None, grad=True):
    engines = [oracle.start(make, settings, optimizer)]
    if other:
        engines.append(oracle.start(other, config(0), oracle.configured))
    engine = engines[0]
    batch = torch.ones(4, 1, engine.width) if batch is None else batch
    with failing(engine.blocks[1].up), torch.set_grad_enabled(grad):
        text = str(error_of(engine, batch.to(engine.device)))
    stats = [each.stats()["memory"] for each in engines]
    for each in engines:
        each.destroy()
    return text, stats


@pytest.mark.slow
def test_the_table_is_what_the_engines_hold():
    make, settings = partial(Wide, 512, 512, 4), config(3, **ADAM, bf16={"enabled": True})
    batch = torch.ones(4, 1, 512, dtype=torch.bfloat16)
    for text, (own, other) in on_new_ranks(2, report_on, make, settings, other=make, batch=batch):
        table, unit = held(text), 2 * (2 * 512 * 512 + 4 * 512)
        close = partial(pytest.approx, abs=MIB / 100)
        assert table["weights"] == close(own["weights"])
        assert table["gradients"] == close(own["gradients"])
        assert table["optimizer state and masters"] == close(own["optimizer"] + own["masters"])
        assert table["other engines"] == close(other["weights"])
        assert unit <= table["gathered units"] + MIB / 100 <= 3.1 * unit
        assert f"is blocks.0, with {unit / MIB:.2f} MiB" in text


def explain_under_watch():
    engine = oracle.start(Stack, config(3, **ADAM), oracle.configured)
    batch, real, devices, saved = oracle.draw(engine, 0, 0), report.Report.text, [], []

    class Allocations(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, _, args=(), kwargs=None):
            devices.append(func)
            return func(*args, **(kwargs or {}))

    def watched(*args):
        with Allocations(), mock.patch.object(JobQueue, "wait", devices.append):
            return real(*args)

    def fail(_, __, output):
        saved.append(weakref.ref(output))
        exhaust()

    gc.disable()
    try:
        with engine.blocks[1].register_forward_hook(fail):
            with mock.patch.object(report.Report, "text", watched):
                try:
                    engine(batch)
                except RuntimeError as error:
                    assert advice(str(error))
            assert (devices, saved[0]()) == ([], None)
            with mock.patch.object(report.Report, "text", side_effect=MemoryError):
                assert "[zeropp]" not in str(error_of(engine, batch))
    finally:
        gc.enable()
    for other in RuntimeError("something else"), torch.OutOfMemoryError("two", "arguments"):
        args = other.args
        with engine.blocks[1].register_forward_hook(mock.Mock(side_effect=other)):
            assert error_of(engine, batch).args == args


@pytest.mark.slow
def test_a_report_computes_nothing_keeps_nothing_and_hides_no_error(ranks):
    ranks.run(1, explain_under_watch)


def capture_the_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    engine, *_ = zeropp.initialize(model=model, config=config(1, **ADAM))
    x = torch.ones(2, 4, device=engine.device)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert not any(each._forward_hooks for each in copies)
    captured = [torch.compile(model, backend="eager", fullgraph=True), torch.jit.trace(model, x)]
    captured.append(torch.export.export(model, (x,)).module())
    for each in [*copies, *captured]:
        torch.testing.assert_close(each(x), engine(x))
    torch.testing.assert_close(torch.jit.script(model)(x), engine(x))
    with failing(model[1]):
        assert "in forward" in str(error_of(engine, x))
    engine.destroy()
    assert not {"__getstate__", "__prepare_scriptable__"} & vars(model).keys()


@pytest.mark.slow
def test_below_stage_3_the_model_can_still_be_copied_and_captured(ranks):
    ranks.run(1, capture_the_model)


@pytest.mark.slow
def test_an_evaluation_is_told_only_what_applies_to_it(ranks):
    make, batch = partial(Wide, 4, 8, 2), torch.ones(64, 1, 4)
    ((text, _),) = ranks.run(1, report_on, make, config(1, **ADAM), batch=batch, grad=False)
    assert "Give this forward a batch of" in advice(text)[0]
    assert STEPS not in text and "Recompute" not in text and not edits_in(advice(text)[0])


def fail_with_a_new_micro_batch():
    engine = oracle.start(partial(Wide, 4, 8, 2), config(1, **ADAM), oracle.configured)
    engine.set_train_micro_batch_size(2)
    engine.set_train_batch_size(4)
    with failing(engine.blocks[1]):
        return str(error_of(engine, torch.ones(2, 1, 4, device=engine.device)))


@pytest.mark.slow
def test_the_advice_keeps_the_batch_that_the_script_has_set_since(ranks):
    (text,) = ranks.run(1, fail_with_a_new_micro_batch)
    assert edits_in(advice(text)[0]) == {MICRO: 1, STEPS: 4}


def fail_in_a_forwards_own_backward():
    """A tiled loss takes its gradients in the forward, and so does a gradient penalty."""

    def differentiate(*_):
        leaf = torch.ones((), requires_grad=True)
        leaf.register_hook(exhaust)
        torch.autograd.grad(2 * leaf, leaf)

    engine = oracle.start(partial(Wide, 4, 8, 2), config(1, **ADAM), oracle.configured)
    for _ in range(2):
        engine.backward(engine(torch.ones(4, 1, 4, device=engine.device)))
        engine.step()
    with engine.blocks[1].register_forward_hook(differentiate):
        return str(error_of(engine, torch.ones(4, 9, 4, device=engine.device)))


@pytest.mark.slow
def test_a_backward_inside_a_forward_is_reported_with_that_forwards_batch(ranks):
    (text,) = ranks.run(1, fail_in_a_forwards_own_backward)
    assert "shape [4, 9, 4], and the largest that has fitted [4, 1, 4]" in text
    assert " in forward. " in text and text.count("[zeropp]") == 1


# Advice for clusters of GPUs, from the plans alone

ZERO, HPZ = "zero_optimization.", "zero_hpz_partition_size"
ON_HOST = {"device": "cpu"}


def job_on_gpus(model, client, settings, ranks):
    world = types.SimpleNamespace(device=torch.device("cuda"), ranks_per_node=min(ranks, 8))
    hosts = types.SimpleNamespace(world=world)
    return Job(model, client, load_config(settings, ranks), hosts, Grid.of_one_row(0, ranks))


@pytest.mark.parametrize(
    ("ranks", "zero", "ours", "share", "expected"),
    [
        (8, {"stage": 0}, {}, 0.75, {ZERO + "stage": 1}),
        (512, {"stage": 2}, {}, 0.75, {ZERO + "stage": 3}),
        (64, {"stage": 3}, {"shard_size": "node"}, 0.75, {"zeropp.shard_size": None}),
        (512, {"stage": 3, HPZ: 8}, {}, 0.75, {ZERO + HPZ: None}),
        (512, {"stage": 3}, {}, 0.9, {ZERO + "stage3_prefetch_bucket_size": 0}),
        # On one rank a stage shards nothing. This optimizer needs consent to step on the host.
        (
            1,
            {"stage": 0},
            {},
            0.75,
            {ZERO + "offload_optimizer.device": "cpu", "zero_force_ds_cpu_optimizer": False},
        ),
        (
            1,
            {"stage": 2, "offload_optimizer": ON_HOST},
            {},
            0.5,
            {ZERO + "stage": 3, ZERO + "offload_param.device": "cpu"},
        ),
    ],
)
def test_the_advice_for_state_is_the_least_change_that_frees_enough(
    ranks, zero, ours, share, expected
):
    with torch.device("meta"):
        model = Wide(4096, 16384, 32)
    client = torch.optim.AdamW(model.parameters())
    settings = {MICRO: 1, "bf16": {"enabled": True}, "zero_optimization": zero, "zeropp": ours}
    settings["zero_force_ds_cpu_optimizer"] = "offload_optimizer" not in zero
    before = StatePlans(job_on_gpus(model, client, settings, ranks), on_host=False)
    line = next(before.advice(share * before.nbytes))
    assert edits_in(line) == expected
    after = StatePlans(job_on_gpus(model, client, followed(settings, line), ranks), on_host=False)
    assert after.nbytes <= share * before.nbytes


@pytest.mark.parametrize(("optimizer", "has_kernel"), [(oracle.adamw, True), (adamax, False)])
def test_a_full_host_is_told_of_nvme_only_if_the_optimizer_can_use_it(optimizer, has_kernel):
    with torch.device("meta"):
        model = Wide(4096, 16384, 4)
    client, settings = optimizer(model), config(2, zero={"offload_optimizer": ON_HOST})
    plans = StatePlans(job_on_gpus(model, client, settings, 8), on_host=True)
    lines = "\n".join(plans.advice(0))
    assert ('offload_optimizer.device to "nvme"' in lines) == has_kernel
    assert ("optimizer_state_bits" in lines) == has_kernel


def test_the_figures_of_cudas_error_are_read():
    error = torch.OutOfMemoryError(
        "CUDA out of memory. Tried to allocate 512.00 MiB. GPU 3 has a total capacity of 80.00 GiB "
        "of which 256.00 MiB is free. Process 7 has 20.00 GiB memory in use. Of the allocated "
        "memory 50.00 GiB is allocated by PyTorch, and 9.00 GiB is reserved by PyTorch but "
        "unallocated."
    )
    on_host, *sizes = read_shortage(error, torch.device("cuda:3"))
    assert not on_host and [size / 2**30 for size in sizes] == [0.5, 50, 80, 9, 20.75]
    for elsewhere in "cuda:0", "cpu":  # GPU 3 may be a reward model's, and has none of our state
        assert read_shortage(error, torch.device(elsewhere)) is None
