"""A resumed run is the run that was never stopped."""

import itertools
import json
from pathlib import Path

import pytest
import tiny
import torch
from ranks import Log
from safetensors import safe_open
from saved_runs import (
    BF16,
    LOCO,
    THOROUGH,
    assert_same,
    plain_run,
    resume,
    start,
    train_and_save,
    weights,
)

FIXTURES = Path(__file__).parent / "fixtures"
QWZ, QGZ = {"zero_quantized_weights": True}, {"zero_quantized_gradients": True}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def modes(per_node):
    hpz = {"zero_hpz_partition_size": per_node}
    frozen = {"zero_quantized_nontrainable_weights": True}
    fp16 = {"fp16": {"enabled": True, "initial_scale_power": 16, "loss_scale_window": 2}}
    table = {  # stage, zero_optimization, the zeropp block, the rest
        "LoCo, stage 1": (1, LOCO, {}, {}),
        "LoCo, stage 2, fp16": (2, LOCO, {}, fp16),
        "LoCo on both hops": (3, LOCO, {"intra_node_bits": 4}, BF16),
        "LoCo, offload": (2, LOCO | OFFLOAD, {}, BF16),
        "qgZ": (3, QGZ, {}, BF16),
        "qwZ": (3, QWZ, {}, BF16),
        "hpZ": (3, hpz, {}, BF16),
        "8-bit frozen": (3, frozen | hpz, {}, BF16),
        "ZeRO++": (3, LOCO | QWZ | hpz | frozen, {}, BF16),
        "deltas, stage 1": (1, {}, {"weight_delta_bits": 4}, {}),
        "deltas, stage 2": (2, LOCO, {"weight_delta_bits": 4}, BF16),
        "deltas, stage 3": (3, LOCO | hpz, {"weight_delta_bits": 4}, BF16),
        "3 bits": (3, LOCO, {"weight_delta_bits": 3, "gradient_bits": 3}, BF16),
        "2 bits": (2, LOCO, {"weight_delta_bits": 2, "gradient_bits": 2}, BF16),
        "once a step": (3, LOCO | QWZ | hpz, {"cross_node_every": "step"}, BF16),
    }
    return {
        name: tiny.config(stage, zero, zeropp={"ranks_per_node": per_node, **ours}, **rest)
        for name, (stage, zero, ours, rest) in table.items()
    }


def resumes_identically(config, folder, async_save):
    unbroken, saving = start(config), start(config)
    expected = tiny.train(unbroken, range(10)), weights(unbroken)
    losses = tiny.train(saving, range(4))
    saving.save_checkpoint(folder, async_save=async_save)
    assert losses + tiny.train(saving, range(4, 10)) == expected[0]
    saving.wait_for_save()
    for engine in (start(config, seed=1), saving):  # a new engine, and a trained one
        engine.load_checkpoint(folder)
        assert losses + tiny.train(engine, range(4, 10)) == expected[0]
        assert_same(weights(engine), expected[1])
        for counter in ("global_steps", "global_samples", "micro_steps", "skipped_steps"):
            assert getattr(engine, counter) == getattr(unbroken, counter)
        assert engine.optimizer.scaler.state_dict() == unbroken.optimizer.scaler.state_dict()


QUICK = ["LoCo, stage 2, fp16", "ZeRO++", "deltas, stage 2"]
TOPOLOGIES = [(2, 2), (1, 4), (4, 1), (2, 3), (3, 2)] if THOROUGH else [(2, 2)]


@pytest.mark.parametrize("mode", modes(1) if THOROUGH else QUICK)
@pytest.mark.parametrize(("nodes", "per_node"), TOPOLOGIES)
@pytest.mark.slow
def test_same_ranks_resume_bit_identically(ranks, tmp_path, nodes, per_node, mode):
    two_micro_batches = {"train_batch_size": 2 * tiny.BATCH, "gradient_accumulation_steps": 2}
    config = modes(per_node)[mode] | two_micro_batches
    ranks.run(nodes * per_node, resumes_identically, config, tmp_path, mode.startswith("LoCo"))


def save_each_stage(folder):
    for stage in range(4):
        train_and_save(tiny.config(stage), folder / f"{torch.distributed.get_world_size()}-{stage}")


def resume_each(cases):
    return [resume(tiny.config(stage), folder) for folder, stage in cases]


@pytest.mark.timeout(3600)
@pytest.mark.slow
def test_any_world_size_and_stage_carry_on_as_plain_pytorch(ranks, tmp_path):
    losses, model, _ = plain_run(9)
    for size in (4, 3, 2, 1):
        ranks.run(size, save_each_stage, tmp_path)
    worst = 0
    for size in (1, 2, 3, 4):
        cases = [
            (tmp_path / f"{saved_size}-{saved_stage}", stage)
            for saved_size, saved_stage, stage in itertools.product((1, 2, 3, 4), *[range(4)] * 2)
            if THOROUGH or (saved_stage, stage) == ((size + saved_size) % 4, saved_size - 1)
        ]
        for resumed, found in ranks.run(size, resume_each, cases)[-1]:
            assert resumed == pytest.approx(losses[3:], abs=1e-5, rel=0)
            torch.testing.assert_close(found, model.state_dict(), atol=1e-5, rtol=0)
            worst = max(worst, *((found[k] - v).abs().max() for k, v in model.state_dict().items()))
    print(f"largest difference in a weight: {worst:.1e}")


def test_fixtures_of_format_1_still_resume(ranks):
    losses, model, _ = plain_run(9)
    cases = [(FIXTURES / "zeropp" / f"stage{stage}", 3 - stage) for stage in range(4)]
    for resumed, found in ranks.run(3, resume_each, cases)[0]:
        assert resumed == pytest.approx(losses[3:], abs=1e-5, rel=0)
        torch.testing.assert_close(found, model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("case", "config", "tolerance"),
    [
        ("stage1", tiny.config(3), 1e-5),
        ("stage2", tiny.config(2), 1e-5),
        ("stage2-aligned", tiny.config(1), 1e-5),
        ("stage3", tiny.config(3, OFFLOAD), 1e-5),
        ("stage2-fp16", tiny.config(2, fp16={"enabled": True}), 2e-3),
        ("stage1-bf16", tiny.config(2, **BF16), 2e-2),
        ("stage2-elastic", tiny.config(3, **BF16), 2e-2),
        ("stage3-bf16", tiny.config(3, **BF16), 2e-2),
    ],
)
@pytest.mark.slow
def test_deepspeeds_run_on_2_ranks_carries_on_on_3(ranks, case, config, tolerance):
    folder = FIXTURES / "deepspeed" / case
    with safe_open(folder / "expected.safetensors", "pt") as file:
        expected = json.loads(file.metadata()["losses"])
    losses, _ = ranks.run(3, resume, config, folder)[0]
    print(f"largest difference in a loss: {max(abs(a - b) for a, b in zip(losses, expected)):.1e}")
    assert losses == pytest.approx(expected, abs=tolerance, rel=0)


def resume_elsewhere(folder):
    config = tiny.config(3, LOCO)
    fresh, trained = start(config), start(config)
    tiny.train(trained, range(2))
    with Log() as log:
        fresh.load_checkpoint(folder)
    trained.load_checkpoint(folder)
    assert tiny.train(fresh, range(3, 7)) == tiny.train(trained, range(3, 7))
    return log.text


@pytest.mark.slow
def test_loco_errors_restart_from_zero_on_other_ranks(ranks, tmp_path):
    ranks.run(3, train_and_save, tiny.config(3, LOCO), tmp_path)
    assert "LoCo's errors restart from zero" in ranks.run(2, resume_elsewhere, tmp_path)[0]


def own_optimizer(make, stage, folder, loads):
    model = tiny.Tiny(seed=int(loads))
    model.spare = torch.nn.Parameter(torch.ones(3))  # never gets a gradient, so has no state
    optimizer = make[0]([*tiny.groups(model), {"params": []}], lr=0.05, **make[1])
    config = {"train_batch_size": tiny.BATCH, "zero_allow_untested_optimizer": True}
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)
    config |= {"zero_optimization": {"stage": stage}}
    engine = start(config, model=model, optimizer=optimizer, lr_scheduler=scheduler)
    if loads:
        engine.load_checkpoint(folder)
    else:
        tiny.train(engine, range(3))
        engine.save_checkpoint(folder)
    return tiny.train(engine, range(3, 9))


@pytest.mark.parametrize(
    "make",
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.NAdam, {"eps": 1e-5}),
        (torch.optim.Adam, {"eps": 1e-5, "amsgrad": True}),
        (torch.optim.Adagrad, {"eps": 1e-5}),
    ],
)
@pytest.mark.slow
def test_client_optimizers_and_schedulers_carry_on(ranks, tmp_path, make):
    expected = ranks.run(2, own_optimizer, make, 3, tmp_path, False)[0]
    assert ranks.run(2, own_optimizer, make, 0, tmp_path, True)[0] == pytest.approx(
        expected, abs=1e-5
    )
