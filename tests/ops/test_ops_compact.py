"""State in 8 bits, and stochastic rounding. See Note [Codes of state]."""

from itertools import pairwise

import pytest
import torch
from ops_reference import heavy_tailed
from ops_targets import statistical

from zeropp.errors import UsageError
from zeropp.ops.step import ADAGRAD, ADAMW, LION, SQUARES, Codes, Segment, fused_step, recode

GROUPS = [{"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}]
FIRST = LION.coefficients(GROUPS[0], 1)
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


def grid(values, squares, extra_bits=0):
    """The values as they are coded, and the distance between the codes around each."""
    x = (values.double().sqrt() if squares else values.double()).cpu().view(-1, 128)
    extra = torch.as_tensor(extra_bits).double().view(-1, 1)
    top = (2 - 2 ** (extra - 4)) * 2 ** (8 * 2**extra - 2)  # 124 with no extra bits
    scale = 2 ** (x.abs().amax(1, keepdim=True) / top).log2().ceil().clamp(min=-126)
    binade = 2 ** (x.abs() / scale).clamp(min=1).log2().floor()
    return x.flatten(), (scale * binade * 2**extra / (32 if squares else 16)).flatten()


def extra_bits_of(codes):
    return codes.scales.view(torch.int16).cpu() & 7


def nearest_codes(values, squares, extra_bits):
    exact, step = grid(values, squares, extra_bits)
    least = step * (exact > 0) if squares else -torch.inf  # no root is rounded to zero
    return ((exact / step).round() * step).clamp(min=least)


def worst_relative_errors(found, exact):
    return ((found - exact) / exact).nan_to_num().abs().view(-1, 128).amax(1)


@pytest.mark.parametrize("squares", [False, True])
@pytest.mark.parametrize("size", [1e-7, 1, 1e9])
def test_values_get_the_nearest_code_and_then_stay(device, squares, size):
    values = heavy_tailed(128 * 40, 1).view(5, 8, 128)
    values[0] = values[0].sign() + values[0]
    values[:, :, 1::50] *= torch.tensor([1, 1e-2, 1e-5, 1e-8, 1e-8]).view(5, 1, 1)
    values[4, :, 1] = 1e18 / size
    values = values.flatten().to(device) * size
    values[::7] = 0
    values = values.square() if squares else values
    codes = encoded(values, squares)
    found, extra_bits = decoded(codes, squares), extra_bits_of(codes)
    assert len(extra_bits.unique()) >= 4
    (exact, step), coded = grid(values, squares, extra_bits), grid(found, squares)[0]
    nearest = nearest_codes(values, squares, extra_bits)
    assert (coded != nearest).float().mean() < 1e-3  # those that are ties
    assert ((coded - nearest).abs() <= step).all()
    errors = [worst_relative_errors(nearest_codes(values, squares, n), exact) for n in range(5)]
    torch.testing.assert_close(
        worst_relative_errors(coded, exact), torch.stack(errors).amin(0), rtol=1e-4, atol=0
    )
    found[::128] = 0  # which takes the peak from some groups
    assert torch.equal(decoded(encoded(found, squares), squares), found)


@pytest.mark.parametrize("squares", [False, True])
def test_every_value_with_3_bits_of_exponent_is_kept_exactly(device, squares):
    """Release 7a514c4 had no other codes, and saved them as these values."""
    values = heavy_tailed(128 * 40, 2) * torch.logspace(0, -5, 128).repeat(40)
    values = nearest_codes(values.square() if squares else values, squares, 0).float()
    values = (values.square() if squares else values).to(device)
    assert torch.equal(decoded(encoded(values, squares), squares), values)


@pytest.mark.parametrize("squares", [False, True])
def test_every_code_of_every_width_is_its_tiny_float(device, squares):
    exponents, extra = torch.cartesian_prod(torch.tensor([1, 2, 60, 127]), torch.arange(5)).T
    exponents, extra = (each.repeat_interleave(2)[:, None] for each in (exponents, extra))
    codes = torch.arange(-128, 128).clamp(min=-127 - squares).repeat(20).view(-1, 128)
    level, steps = codes + 128 if squares else codes.abs(), 2 ** (4 + squares - extra)
    binade = level // steps
    size = (level % steps / steps + (binade > 0)).double() * 2.0 ** (
        binade.clamp(min=1) - 1
    ).double()
    value = (size * 2.0 ** (exponents - 127).double()).float()
    scales = (exponents << 7 | extra).flatten().short().view(torch.bfloat16)
    stored = Codes(codes.flatten().to(device, torch.uint8), scales.to(device))
    wanted = value.square() if squares else value * codes.sign()
    assert torch.equal(decoded(stored, squares).cpu(), wanted.flatten())


def test_zeros_stay_and_a_nan_spoils_only_its_group(device):
    values = torch.zeros(256, device=device)
    values[200] = torch.nan
    found = decoded(encoded(values, False), False).cpu()
    assert not found[:128].any() and found[128:].isnan().all()


def step_once(rule, device, seed, dtype, cuts=(0, 1000)):
    weights, grad = (heavy_tailed(1024, n).to(device, torch.bfloat16) for n in (1, 2))
    grad[[200, 300, 400, 520]] = grad.new_tensor([1e4, 1e8, 1e13, 1e19])  # for each width
    squares = [key in SQUARES for key in rule.state_keys]
    start = [heavy_tailed(1024, 3 + n).to(device) ** (1 + each) for n, each in enumerate(squares)]
    state = [decoded(encoded(*each), each[1]).bfloat16().float() for each in zip(start, squares)]
    for each in state:
        each[1000:] = 0
    state = [decoded(encoded(*each), each[1]) for each in zip(state, squares)]
    if dtype is torch.uint8:
        state = [encoded(*each) for each in zip(state, squares)]
    weights = weights.float() if seed is None else weights
    fifth = rule.coefficients(GROUPS[0], 5)
    segments = [Segment(a, b - a, fifth, seed and seed + a) for a, b in pairwise(cuts)]
    fused_step(rule, segments, weights, grad, state)
    extra_bits = [0] * len(state)
    if dtype is torch.uint8:
        extra_bits = list(map(extra_bits_of, state))
        state = [decoded(*each) for each in zip(state, squares)]
    return [each.float().cpu() for each in (weights, *state)], [0, *extra_bits]


@statistical
@RULES
def test_a_step_rounds_to_a_neighbour_and_is_right_on_average(device, rule):
    exact, _ = step_once(rule, device, None, torch.float32)
    runs = [step_once(rule, device, 1 + 7919 * seed, torch.uint8) for seed in range(64)]
    keys, widths = ("weights", *rule.state_keys), runs[0][1]
    for key, extra_bits, wanted, *found in zip(keys, widths, exact, *(run[0] for run in runs)):
        wanted, step = grid(wanted, key in SQUARES, extra_bits)
        if key == "weights":
            step = 2 ** (wanted.abs().log2().floor() - 7)
        errors = torch.stack([(grid(each, key in SQUARES)[0] - wanted) / step for each in found])
        assert errors.abs().max() < 1
        assert errors.mean(0).square().mean().sqrt() < 0.07  # half a step over the root of 64 runs


@statistical
def test_a_weight_and_its_two_moments_are_rounded_independently(device):
    """Else the errors of a moment and its root would bias their quotient."""
    exact, _ = step_once(ADAMW, device, None, torch.float32)
    runs = [step_once(ADAMW, device, 1 + 7919 * seed, torch.uint8)[0] for seed in range(64)]
    went_up = torch.stack(
        [torch.stack(run).abs() > torch.stack(exact).abs() for run in runs]
    ).float()
    centred = (went_up - went_up.mean(0)).transpose(0, 1).flatten(1)
    assert torch.corrcoef(centred).triu(1).abs().max() < 0.05


@RULES
def test_a_group_that_is_not_finite_stays_so_and_spares_its_neighbours(device, rule):
    gradients = noisy_gradients(3, steps=3)
    wanted = moves(rule, device, gradients.flatten(1), coded=True)[2]
    gradients[1, 1, 5] = torch.nan
    found = moves(rule, device, gradients.flatten(1), coded=True)[2]
    for key, *states in zip(rule.state_keys, wanted, found):
        clean, spoilt = (decoded(each, key in SQUARES).view(3, 128) for each in states)
        assert torch.equal(spoilt[::2], clean[::2]) and spoilt[1].isnan().all()


def test_the_noise_depends_on_no_cut_or_target(device, monkeypatch):
    found = step_once(ADAMW, device, 3, torch.uint8, cuts=(0, 128, 640, 1000))
    monkeypatch.setenv("ZEROPP_ISA", "portable")
    expected = step_once(ADAMW, torch.device("cpu"), 3, torch.uint8)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def moves(rule, device, gradients, coded, groups=GROUPS, seed=0):
    """How far each weight goes in the last two thirds of the steps, and its largest step."""
    size = gradients.shape[1]
    weights = torch.zeros(size, device=device)
    state = [blank(size, device) if coded else torch.zeros_like(weights) for _ in rule.state_keys]
    path = []
    for step, grad in enumerate(gradients.to(device), start=1):
        segment = Segment(
            0, size, rule.coefficients(groups[0], step), 7919 * step + seed if coded else None
        )
        fused_step(rule, [segment], weights, grad, state)
        path.append(weights.clone())
    path = torch.stack(path).cpu()
    return path[len(path) // 3] - path[-1], path.diff(dim=0).abs().amax(0), state


def noisy_gradients(groups, steps=300):
    noise = torch.randn(steps, groups, 128, generator=torch.Generator().manual_seed(0))
    return 1e-3 * (1 + noise)


@statistical
@RULES
def test_a_value_far_below_its_groups_peak_trains_as_in_fp32(device, rule):
    # Lion's codes span less. The last spike's square overflows.
    ratios = torch.tensor([1, 1e3, 1e4, 1e6, 1e9] + [1e15, 1e30] * (rule is not LION))
    spiked, few_small, all_sizes = noisy_gradients(3 * len(ratios)).chunk(3, dim=1)
    spiked[20, :, 0] *= ratios
    lasting = ratios.clamp(max=1e15 if rule is not LION else 1e7).view(-1, 1)
    few_small[:, :, 8:] *= lasting
    all_sizes *= lasting ** torch.linspace(0, 1, 128)
    gradients = torch.cat([spiked, few_small, all_sizes], dim=1).flatten(1)
    # The bounds on the noisiest of these 2,688 weights hold for about one seed in eight.
    runs = (moves(rule, device, gradients, coded, seed=31) for coded in (False, True))
    (wanted, usual, _), (found, largest, _) = runs
    moving = wanted > 0.003
    assert moving.view(-1, 128)[:, 1:].all()  # a spike all but stops its own weight, in fp32 too
    assert ((found - wanted).abs()[~moving] < 1e-3).all()
    shares = (found / wanted).where(moving, 1.0)
    assert ((shares > 0.5) & (shares < 2)).all()
    assert ((shares.view(-1, 128).mean(1) - 1).abs() < 0.1).all()
    assert (shares - 1).square().mean().sqrt() < 0.16  # Adam's is 0.144, over 300 seeds
    assert (largest <= 3 * usual.max()).all()


@pytest.mark.parametrize("rule", [ADAMW, ADAGRAD], ids=["Adam", "Adagrad"])
def test_a_group_widens_only_for_values_that_need_it(device, rule):
    gradients = noisy_gradients(4, steps=30)
    gradients[:, 1, ::2] = 0  # weights that are not used
    gradients[:, 2] *= 3e-5
    gradients[:, 2, ::2] *= 1e-9  # so far below eps that their roots do not matter
    gradients[:, 3, 0] *= 1e6
    for codes in moves(rule, device, gradients.flatten(1), coded=True)[2]:
        assert extra_bits_of(codes).tolist() == [0, 0, 0, 2]


@statistical
def test_a_group_narrows_again_once_a_spike_is_forgotten(device):
    gradients = noisy_gradients(1)
    gradients[5, 0, 0] = 1e3
    groups = [GROUPS[0] | {"betas": (0.8, 0.9)}]
    for steps, extra_bits in ((10, 2), (300, 0)):
        state = moves(ADAMW, device, gradients[:steps, 0], True, groups)[2]
        assert [extra_bits_of(codes).item() for codes in state] == [extra_bits] * 2


@statistical
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_updates_too_small_for_bf16_add_up(device, dtype):
    weights = torch.full((1024,), 1.5, dtype=torch.bfloat16, device=device)
    grad = torch.ones_like(weights)
    grad[::2] = 0
    state = [blank(1024, device) if dtype is torch.uint8 else torch.zeros_like(grad) for _ in "mv"]
    for step in range(1, 301):  # each moves a weight by an eighth of bf16's step
        segment = Segment(0, 1024, ADAMW.coefficients(GROUPS[0], step), 4099 * step)
        fused_step(ADAMW, [segment], weights, grad, state)
    weights = weights.float().cpu()
    assert (weights[::2] == 1.5).all() and weights[1::2].mean() == pytest.approx(1.2, abs=0.006)


@pytest.mark.parametrize(
    ("segment", "size", "message"),
    [
        (Segment(0, 8, FIRST), 256, "needs a seed"),
        (Segment(8, 8, FIRST, 0), 256, "not whole groups"),
        (Segment(0, 8, FIRST, 0), 128, "as many codes"),
    ],
)
def test_codes_that_do_not_fit_are_refused(device, segment, size, message):
    weights = torch.zeros(256, device=device)
    with pytest.raises(UsageError, match=message):
        fused_step(LION, [segment], weights, weights.clone(), [blank(size, device)])


def test_state_that_is_only_half_coded_is_refused(device):
    weights, grad, moment = torch.zeros(3, 128, device=device)
    for state in ([moment, blank(128, device)], [blank(128, device), moment]):
        with pytest.raises(UsageError, match="Either all of the optimizer's state is coded"):
            fused_step(ADAMW, [Segment(0, 128, FIRST, 0)], weights, grad, state)
