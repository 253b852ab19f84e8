"""The main job on the CUDA path and NCCL, against plain PyTorch and against CPU ranks."""

import re
import subprocess
import sys
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import LOCO, Stack, config, sgd
from ranks import Ranks
from stand_in import counting, take_faults
from torch import nn

from zeropp import torch_private

CPU = {"device": "cpu"}
OFFLOAD = {"offload_optimizer": CPU, "offload_param": CPU}
FP16 = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 1}


@pytest.fixture(scope="module", params=[(1, 1), (1, 2), (2, 2)], ids=["1", "2", "2x2"])
def layout(request):
    """The number of ranks, and how many are on a node. Tests are grouped by it, to share ranks."""
    nodes, per_node = request.param
    return nodes * per_node, per_node


@pytest.fixture(scope="module")
def cpu_ranks():
    pool = Ranks(CUDA_VISIBLE_DEVICES="")
    yield pool
    pool.stop()


def settings_for(per_node, stage, zero=None, ours=None, **top):
    zero = dict(zero or {})
    if zero.pop("hpZ", False):
        zero["zero_hpz_partition_size"] = per_node
    return config(stage, 2, 0.5, zero, zeropp={"ranks_per_node": per_node, **(ours or {})}, **top)


def train_on_nccl(settings, optimizer=sgd):
    engine = oracle.start(Stack, settings, optimizer)
    with counting() as counts:
        norms = oracle.advance(engine, range(3))
    assert engine.device == torch.device("cuda", dist.get_rank())
    assert counts.collectives > 0 or engine.world_size == 1
    return norms, oracle.weights(engine)


def distance(result, expected):
    """Between two runs' weights, relative to how far training moved them."""
    start = oracle.build(Stack, 0).state_dict()
    flat = [torch.cat([(run[n] - start[n]).flatten() for n in start]) for run in (result, expected)]
    return ((flat[0] - flat[1]).norm() / flat[1].norm()).item()


EXACT = {
    "stage 0": (0, {}),
    "stage 1": (1, {}),
    "stage 2": (2, {}),
    "stage 3": (3, {}),
    "stage 2, offload": (2, {"offload_optimizer": CPU}),
    "stage 3, offload": (3, OFFLOAD),
    "hpZ": (3, {"hpZ": True}),
}


@pytest.mark.parametrize("mode", EXACT)
@pytest.mark.sample
def test_exact_modes_match_pytorch(ranks, layout, mode):
    size, per_node = layout
    settings = settings_for(per_node, *EXACT[mode])
    # AdamW runs our kernel, and SGD shows a gradient of the wrong size.
    optimizer = oracle.adamw if mode.startswith(("stage 1", "stage 3")) else sgd
    expected = oracle.train_plain(Stack, size, settings, optimizer)
    oracle.assert_same(ranks.run(size, train_on_nccl, settings, optimizer), expected)


@pytest.mark.parametrize(
    ("stage", "precision", "bound"),
    [
        (2, {"fp16": FP16}, 0.004),
        (3, {"fp16": FP16}, 0.004),
        (3, {"bf16": {"enabled": True}}, 0.03),
    ],
    ids=["fp16, stage 2", "fp16, stage 3", "bf16"],
)
@pytest.mark.sample
def test_16_bit_types_follow_fp32_within_their_rounding(ranks, layout, stage, precision, bound):
    size, per_node = layout
    settings = settings_for(per_node, stage, **precision)
    expected_norms, expected = oracle.train_plain(Stack, size, settings, sgd)
    for norms, weights in ranks.run(size, train_on_nccl, settings):
        assert 1e-5 < distance(weights, expected) < bound
        assert norms == pytest.approx(expected_norms, rel=bound)


ALL_OF_ZEROPP = LOCO | OFFLOAD | {"hpZ": True, "zero_quantized_weights": True}
LOSSY = {
    "LoCo": (2, LOCO, {}),
    "deltas": (2, LOCO, {"weight_delta_bits": 4}),
    "everything": (3, ALL_OF_ZEROPP, {"weight_delta_bits": 4, "cross_node_every": "step"}),
}


@pytest.mark.parametrize("mode", LOSSY)
@pytest.mark.sample
def test_lossy_modes_lose_what_they_lose_on_cpu_ranks(ranks, cpu_ranks, layout, mode):
    size, per_node = layout
    settings = settings_for(per_node, *LOSSY[mode])
    exact = oracle.train_plain(Stack, size, settings, sgd)[1]
    on_cpu = cpu_ranks.run(size, oracle.train_sharded, Stack, settings, sgd)[0][1]
    for _, weights in ranks.run(size, train_on_nccl, settings):
        assert distance(weights, on_cpu) < 1e-4
        assert distance(weights, exact) < 0.2
        assert size == 1 or distance(weights, exact) > 1e-3, "nothing was quantized"


def stop_and_resume(settings, folder, async_save):
    unbroken = oracle.start(Stack, settings)
    oracle.advance(unbroken, range(2))
    unbroken.save_checkpoint(folder, async_save=async_save)
    expected = oracle.advance(unbroken, range(2, 4)), oracle.weights(unbroken)
    unbroken.wait_for_save()
    resumed = oracle.start(Stack, settings)
    resumed.load_checkpoint(folder)
    return (oracle.advance(resumed, range(2, 4)), oracle.weights(resumed)), expected


@pytest.mark.parametrize(
    ("mode", "top", "async_save"),
    [("deltas", {"fp16": FP16}, True), ("everything", {"bf16": {"enabled": True}}, False)],
    ids=["fp16, async", "bf16, offload"],
)
@pytest.mark.sample
def test_a_resumed_run_is_the_unbroken_one(ranks, layout, tmp_path, mode, top, async_save):
    size, per_node = layout
    settings = settings_for(per_node, *LOSSY[mode], **top)
    for resumed, expected in ranks.run(size, stop_and_resume, settings, tmp_path, async_save):
        oracle.assert_same([resumed], expected, tolerance=0)


class Probe(nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(300))

    def forward(self, gradient):
        return (self.weight.float() * gradient).sum()


def step_on_a_gradient_of_40_000(settings):
    engine = oracle.start(Probe, settings, lambda m: torch.optim.SGD(m.parameters(), lr=2**-10))
    engine.backward(engine(torch.full((300,), 40_000.0, device=engine.device)))
    engine.step()
    return engine.was_step_applied(), set(oracle.weights(engine)["weight"].tolist())


@pytest.mark.parametrize(("size", "stage"), [(2, 0), (2, 1), (2, 2), (2, 3), (4, 3)])
def test_fp16_gradients_whose_mean_fits_do_not_overflow(ranks, size, stage):
    fp16 = {"enabled": True, "loss_scale": 1}
    settings = config(stage, fp16=fp16, zeropp={"ranks_per_node": 2})
    results = ranks.run(size, step_on_a_gradient_of_40_000, settings)
    assert results == [(True, {-40_000 / 1024})] * size


class Impatient(torch.Stream):
    @classmethod
    def of(cls, stream):
        return cls(stream.stream_id, stream.device_index, stream.device_type)

    def wait_event(self, _):
        pass

    wait_stream = wait_event


def train_without_waits(of_compute):
    """Drops the waits of the stream where the model computes, or those of the lane's."""
    engine = oracle.start(Stack, config(3))
    if of_compute:
        compute = Impatient.of(torch.cuda.current_stream())
        patch = mock.patch.object(torch_private, "current_stream", lambda _: compute)
    else:
        track = engine._manager.mesh.world.queue._tracks[False]
        patch = mock.patch.object(track, "streams", list(map(Impatient.of, track.streams)))
    with patch:  # no step, since a race may leave garbage in the norm
        engine.backward(engine(oracle.draw(engine, 0, 0)))


@pytest.mark.parametrize("of_compute", [True, False], ids=["of compute", "of communication"])
def test_a_removed_stream_wait_is_a_race(ranks, of_compute):
    ranks.run(2, train_without_waits, of_compute)
    ranks.stop()
    assert " races " in take_faults()


def run_demo(folder, *prefix):
    # The demo would choose its precision by the device.
    (folder / "bf16.json").write_text('{"bf16": {"enabled": true}}')
    (folder / "text").write_text("five wizards box the quick brown fox. " * 100)
    command = [*prefix, sys.executable, "-m", "zeropp", "demo", "--ranks", "4", "--nodes", "2"]
    command += ["--steps", "6", "--config", "bf16.json", "--text", "text"]
    text = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = re.findall(r"held-out loss at the \w+ +([\d.]+) +([\d.]+)", text)
    return text, [float(loss) for row in rows for loss in row]


@pytest.mark.timeout(600)
def test_the_demo_learns_what_it_learns_on_cpu_ranks(tmp_path, pytestconfig):
    if not pytestconfig.option.every_case:
        pytest.skip("left to --every-case, since the test of `.ci/gpu smoke` also runs the demo")
    text, losses = run_demo(tmp_path)
    cpu_text, cpu_losses = run_demo(tmp_path, "env", "CUDA_VISIBLE_DEVICES=")
    print(losses, cpu_losses)
    assert "2 × 2 GPU ranks" in text and "2 × 2 CPU ranks" in cpu_text
    assert max(losses[2:]) < 0.8 * min(losses[:2])
    assert losses == pytest.approx(cpu_losses, rel=2**-8)  # bf16's rounding
