import math

import pytest
import torch
from ops_targets import INSTRUCTION_SETS, LIBRARY

from zeropp.errors import UsageError
from zeropp.ops.loss import DTYPES, cross_entropy


def draw(rows, classes, dtype=torch.float32, spread=4.0):
    generator = torch.Generator().manual_seed(classes)
    logits = (spread * torch.randn(rows, classes, generator=generator)).to(dtype)
    labels = torch.randint(classes, (rows,), generator=generator)
    labels[:3] = torch.tensor([0, -100, classes - 1])
    return logits, labels, torch.randn(rows, generator=generator)


def reference(logits, labels, weights, **options):
    logits = logits.double().requires_grad_()
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none", **options)
    losses.backward(weights.double())
    return losses.detach(), logits.grad


def run(device, logits, labels, weights, **options):
    logits = logits.to(device, copy=True)
    losses = cross_entropy(logits, labels.to(device), weights.to(device), **options)
    return losses.cpu(), logits.cpu()


def assert_matches(results, expected, weights):
    """The gradient is within its dtype's rounding, but for the label's, which is a difference."""
    (losses, gradient), limits = results, torch.finfo(results[1].dtype)
    torch.testing.assert_close(losses.double(), expected[0], rtol=3e-7, atol=5e-7, equal_nan=True)
    is_label = expected[1] * weights[:, None] < 0
    floor = max(limits.tiny * limits.eps, 1e-25) + 3e-7 * is_label * weights.abs()[:, None]
    allowed = (limits.eps / 2 + 4e-6) * expected[1].abs() + floor
    assert torch.equal(gradient.isnan(), expected[1].isnan())
    assert not ((gradient - expected[1]).abs() > allowed).any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("classes", [1, 127, 128, 2048, 2049, 4500])
def test_losses_and_gradients_are_torchs(device, dtype, classes):
    case = draw(5, classes, dtype)
    assert_matches(run(device, *case), reference(*case), case[2])


@pytest.mark.parametrize("shift", [-1e4, 0, 1e4])
def test_logits_may_be_far_from_zero_and_from_each_other(device, shift):
    logits, labels, weights = draw(4, 2200, spread=40)
    case = logits + shift, labels, weights
    assert_matches(run(device, *case), reference(*case), weights)


def test_masked_classes_count_for_nothing_and_other_infinities_reach_the_gradient(device):
    logits, labels, weights = draw(8, 2200)
    labels[:] = 2100
    logits[0, :2048] = logits[1, ::7] = logits[2, 2100] = logits[3] = -math.inf
    logits[4, 5], logits[5, 2199], logits[6, :2048] = math.inf, math.nan, math.nan
    losses, gradient = run(device, logits, labels, weights)
    assert_matches((losses, gradient), reference(logits, labels, weights), weights)
    assert gradient[3:7].isnan().all() and losses[7].isfinite()


def test_a_loss_scale_in_the_weights_keeps_small_fp16_gradients(device):
    logits = torch.full((1, 300), -20.0, dtype=torch.float16)
    logits[0, 0], labels = 0, torch.tensor([1])
    assert not run(device, logits, labels, torch.ones(1))[1][0, 2:].any()
    scaled = run(device, logits, labels, torch.tensor([2.0**15]))[1]
    assert scaled[0, 2].item() == pytest.approx(2**15 * math.exp(-20), rel=1e-3)


def test_any_label_can_be_the_ignored_one(device):
    logits, _, weights = draw(4, 50)
    case = logits, torch.tensor([3, 0, 3, 49]), weights
    assert_matches(run(device, *case, ignore_index=3), reference(*case, ignore_index=3), weights)


def test_without_weights_the_logits_stay(device):
    logits, labels, weights = draw(4, 300)
    there = logits.to(device, copy=True)
    losses = cross_entropy(there, labels.to(device))
    assert torch.equal(there.cpu(), logits)
    assert torch.equal(losses.cpu(), run(device, logits, labels, weights)[0])


def test_rows_may_be_slices_of_longer_ones(device):
    logits, labels, weights = draw(4, 200, torch.bfloat16)
    wide = torch.nn.functional.pad(logits, (1, 2), value=7).to(device)
    cross_entropy(wide[:, 1:-2], labels.to(device), weights.to(device))
    gradient = run(device, logits, labels, weights)[1]
    assert torch.equal(wide.cpu(), torch.nn.functional.pad(gradient, (1, 2), value=7))
    assert cross_entropy(wide[:0], labels[:0].to(device)).shape == (0,)


def test_every_target_writes_the_same_bytes(device):
    classes = torch.arange(3 * 2300).view(3, 2300)
    logits = (classes * classes % 1009 - 500) / 64
    losses, gradient = run(
        device, logits, torch.tensor([0, 1000, 2299]), torch.tensor([1, -3, 0.1])
    )
    assert [each.view(torch.int32).sum().item() for each in (losses, gradient)] == [
        3283732690,
        1285683312984,
    ]


@pytest.mark.skipif(bool(LIBRARY), reason="too large for an instrumented build")
def test_threads_change_nothing_in_a_real_vocabulary(monkeypatch):
    monkeypatch.setenv("ZEROPP_ISA", INSTRUCTION_SETS[-1])
    case, results = draw(5, 128256), []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        results.append(run("cpu", *case))
    assert all(map(torch.equal, *results))
    assert_matches(results[0], reference(*case), case[2])


@pytest.mark.parametrize("label", [-1, 50, 2**32])
def test_a_label_out_of_range_is_refused_before_anything_is_written(device, label):
    if device.type == "cuda":
        pytest.skip("the kernel traps, which ends the process's use of the GPU")
    logits, labels, weights = draw(4, 50)
    labels[3], before = label, logits.clone()
    with pytest.raises(UsageError, match=f"A label is {label}, but the logits have 50 classes"):
        cross_entropy(logits, labels, weights)
    assert torch.equal(logits, before)


def test_wrong_arguments_are_named(device):
    logits, labels, weights = (each.to(device) for each in draw(4, 50))
    for arguments, message in [
        ((logits.double(), labels), "logits must be float32, bfloat16 or float16"),
        ((logits[None], labels), "logits must have 2 dimensions"),
        ((logits[:, ::2], labels), "logits must be contiguous"),
        ((logits[:1].expand(4, 50), labels), "must not overlap"),
        ((logits[:, :0], labels), "logits has 0 classes"),
        ((logits, labels.int()), "labels must be int64"),
        ((logits, labels[:3]), "3 labels for 4 rows"),
        ((logits, labels, weights.half()), "weights must be 4 float32 values"),
    ]:
        with pytest.raises(UsageError, match=message):
            cross_entropy(*arguments)
