"""State in 8 bits, and stochastic rounding. See Note [Codes of state]."""

from itertools import pairwise

import pytest
import torch
from ops_reference import heavy_tailed

from zeropp.errors import UsageError
from zeropp.ops.step import ADAGRAD, ADAMW, LION, SQUARES, Codes, Segment, fused_step, recode

GROUPS = [{"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}]
RULES = pytest.mark.parametrize("rule", [ADAMW, LION, ADAGRAD], ids=["Adam", "Lion", "Adagrad"])


def blank(size, device):
    codes = torch.zeros(size, dtype=torch.uint8, device=device)
    return Codes(codes, torch.zeros(size // 128, dtype=torch.bfloat16, device=device))


def encoded(values, squares):
    recode(values, codes := blank(len(values), values.device), squares=squares, encodes=True)
    return codes


def decoded(codes, squares):
    values = torch.empty_like(codes.codes, dtype=torch.float32)
    recode(values, codes, squares=squares, encodes=False)
    return values


def grid(values, squares):
    """The values as they are coded, and the distance between the codes around each."""
    x = (values.double().sqrt() if squares else values.double()).cpu().view(-1, 128)
    scale = 2 ** (x.abs().amax(1, keepdim=True) / 124).log2().ceil()
    binade = 2 ** (x.abs() / scale).clamp(min=1).log2().floor()
    return x.flatten(), (scale * binade / (32 if squares else 16)).flatten()


@pytest.mark.parametrize("squares", [False, True])
@pytest.mark.parametrize("size", [1e-12, 1, 1e9])
def test_values_get_the_nearest_code_and_then_stay(device, squares, size):
    values = heavy_tailed(128 * 40, 1).to(device) * size
    values[::7], values[1::50] = 0, values[1::50] * 1e-5
    values = values.square() if squares else values
    found = decoded(encoded(values, squares), squares)
    exact, step = grid(values, squares)
    least = step * (exact > 0) if squares else -torch.inf  # no root is rounded to zero
    nearest = ((exact / step).round() * step).clamp(min=least)
    assert (grid(found, squares)[0] != nearest).float().mean() < 1e-3  # those that are ties
    assert ((grid(found, squares)[0] - nearest).abs() <= step).all()
    found[::128] = 0  # which takes the peak from some groups
    assert torch.equal(decoded(encoded(found, squares), squares), found)


def test_zeros_stay_and_a_nan_spoils_only_its_group(device):
    values = torch.zeros(256, device=device)
    values[200] = torch.nan
    found = decoded(encoded(values, False), False).cpu()
    assert not found[:128].any() and found[128:].isnan().all()


def step_once(rule, device, seed, dtype, cuts=(0, 1000)):
    weights, grad = (heavy_tailed(1024, n).to(device, torch.bfloat16) for n in (1, 2))
    squares = [key in SQUARES for key in rule.state_keys]
    start = [heavy_tailed(1024, 3 + n).to(device) ** (1 + each) for n, each in enumerate(squares)]
    state = [decoded(encoded(*each), each[1]).bfloat16().float() for each in zip(start, squares)]
    for each in state:
        each[1000:] = 0
    state = [decoded(encoded(*each), each[1]) for each in zip(state, squares)]
    if dtype is torch.uint8:
        state = [encoded(*each) for each in zip(state, squares)]
    weights = weights.float() if seed is None else weights
    segments = [Segment(a, b - a, 0, 5, seed and seed + a) for a, b in pairwise(cuts)]
    fused_step(rule, GROUPS, segments, weights, grad, state)
    if dtype is torch.uint8:
        state = [decoded(*each) for each in zip(state, squares)]
    return [each.float().cpu() for each in (weights, *state)]


@RULES
def test_a_step_rounds_to_a_neighbour_and_is_right_on_average(device, rule):
    exact = step_once(rule, device, None, torch.float32)
    runs = [step_once(rule, device, 1 + 7919 * seed, torch.uint8) for seed in range(64)]
    for key, wanted, *found in zip(("weights", *rule.state_keys), exact, *runs):
        wanted, step = grid(wanted, key in SQUARES)
        if key == "weights":
            step = 2 ** (wanted.abs().log2().floor() - 7)
        errors = torch.stack([(grid(each, key in SQUARES)[0] - wanted) / step for each in found])
        assert errors.abs().max() < 1
        assert errors.mean(0).square().mean().sqrt() < 0.07  # half a step over the root of 64 runs


def test_the_noise_depends_on_no_cut_or_target(device, monkeypatch):
    found = step_once(ADAMW, device, 3, torch.uint8, cuts=(0, 128, 640, 1000))
    monkeypatch.setenv("ZEROPP_ISA", "portable")
    expected = step_once(ADAMW, torch.device("cpu"), 3, torch.uint8)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_updates_too_small_for_bf16_add_up(device, dtype):
    weights = torch.full((1024,), 1.5, dtype=torch.bfloat16, device=device)
    grad = torch.ones_like(weights)
    grad[::2] = 0
    state = [blank(1024, device) if dtype is torch.uint8 else torch.zeros_like(grad) for _ in "mv"]
    for step in range(1, 301):  # each moves a weight by an eighth of bf16's step
        fused_step(ADAMW, GROUPS, [Segment(0, 1024, 0, step, 4099 * step)], weights, grad, state)
    weights = weights.float().cpu()
    assert (weights[::2] == 1.5).all() and weights[1::2].mean() == pytest.approx(1.2, abs=0.006)


@pytest.mark.parametrize(
    ("segment", "size", "message"),
    [
        (Segment(0, 8, 0, 1), 256, "needs a seed"),
        (Segment(8, 8, 0, 1, 0), 256, "not whole groups"),
        (Segment(0, 8, 0, 1, 0), 128, "as many codes"),
    ],
)
def test_codes_that_do_not_fit_are_refused(device, segment, size, message):
    weights = torch.zeros(256, device=device)
    with pytest.raises(UsageError, match=message):
        fused_step(LION, GROUPS, [segment], weights, weights.clone(), [blank(size, device)])
