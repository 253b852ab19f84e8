import copy
import io

import pytest
import torch
from ops_reference import DTYPES, assert_same, heavy_tailed, misaligned

from zeropp.errors import UsageError
from zeropp.ops.adagrad import DeepSpeedCPUAdagrad
from zeropp.ops.adam import DeepSpeedCPUAdam, FusedAdam
from zeropp.ops.lion import DeepSpeedCPULion, FusedLion
from zeropp.ops.step import ADAMW, Segment, add_squared_norm, fused_step, rule_for

SIZES = [1, 7, 128, 129, 0, 1000]
OURS = [DeepSpeedCPUAdam, FusedAdam, DeepSpeedCPULion, FusedLion, DeepSpeedCPUAdagrad]
ADAM = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-5, "weight_decay": 0.1}
LION = {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.1}
ADAGRAD = {"lr": 0.1, "eps": 1e-5, "weight_decay": 0.1}


class PlainLion(torch.optim.Optimizer):
    def __init__(self, params, **defaults):
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (beta1, beta2), lr = group["betas"], group["lr"]
            for p in (p for p in group["params"] if p.grad is not None):
                m = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
                p.mul_(1 - lr * group["weight_decay"]).sub_(lr * m.lerp(p.grad, 1 - beta1).sign())
                m.lerp_(p.grad, 1 - beta2)


def parameters(device="cpu", dtype=torch.float32, sizes=SIZES):
    return [heavy_tailed(size, size).to(device, dtype).requires_grad_() for size in sizes]


def two_groups(params):
    return [{"params": params[:2], "lr": 0.05, "foreign": "key"}, {"params": params[2:]}]


def train(optimizer, steps):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        for index, p in enumerate(params):
            gradient = heavy_tailed(p.numel(), 100 * step + index).view(p.shape).to(p)
            p.grad = None if (step + index) % 4 == 0 else gradient
        optimizer.step()


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=1e-6, check_device=False)


@pytest.mark.parametrize(
    ("ours", "options", "plain", "shared"),
    [
        (DeepSpeedCPUAdam, {}, torch.optim.AdamW, ADAM),
        (DeepSpeedCPUAdam, {"adamw_mode": False}, torch.optim.Adam, ADAM),
        (FusedAdam, {}, torch.optim.AdamW, ADAM),
        (FusedAdam, {"adam_w_mode": False}, torch.optim.Adam, ADAM),
        (DeepSpeedCPULion, {}, PlainLion, LION),
        (FusedLion, {}, PlainLion, LION),
        (DeepSpeedCPUAdagrad, {}, torch.optim.Adagrad, ADAGRAD),
    ],
)
def test_optimizers_match_torch(device, ours, options, plain, shared):
    sizes = SIZES + [3] * 60  # more than one launch holds
    actual, expected = parameters(device, sizes=sizes), parameters(sizes=sizes)
    train(ours(two_groups(actual), **shared, **options), range(10))
    train(plain(two_groups(expected), **shared), range(10))
    assert_near(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("plain", "options"),
    [
        (torch.optim.Adam, ADAM),
        (torch.optim.Adam, ADAM | {"decoupled_weight_decay": True}),
        (torch.optim.AdamW, ADAM),
        (torch.optim.Adagrad, ADAGRAD | {"lr_decay": 0.1}),
    ],
)
def test_fused_step_matches_torch_on_its_segments_alone(device, dtype, plain, options):
    params, offsets = parameters(), [0, 3, 128, 256, 385, 512]
    optimizer = plain(two_groups(params), **options)
    rule, expected = rule_for(optimizer), torch.full((1520,), 7.0)
    for p, offset in zip(params, offsets):
        expected[offset : offset + len(p)] = p.detach()
    master, low = misaligned(expected, device, 4), misaligned(expected.to(dtype), device)
    state, counts = [torch.zeros_like(master) for _ in rule.state_keys], [0] * len(params)
    for step in range(6):
        grad, segments = (heavy_tailed(len(master), step) * 64).to(dtype), []
        for index, (p, offset) in enumerate(zip(params, offsets)):
            p.grad = None
            if (step + index) % 3:
                counts[index] += 1
                p.grad = grad[offset : offset + len(p)].float() / 64
                group = optimizer.param_groups[index >= 2]
                segments.append(Segment(offset, len(p), rule.coefficients(group, counts[index])))
        optimizer.step()
        fused_step(rule, segments, master, grad.to(device), state, grad_scale=1 / 64, copy=low)
    for p, offset in zip(params, offsets):
        expected[offset : offset + len(p)] = p.detach()
        for key, flat in zip(rule.state_keys, state):
            assert_near(flat[offset : offset + len(p)], optimizer.state[p][key])
    assert_near(master, expected)
    assert_same(low, master.to(dtype))


def test_without_bias_correction(device):
    p = torch.zeros(3, device=device, requires_grad=True)
    p.grad = torch.ones_like(p)
    FusedAdam([p], lr=1.0, betas=(0.5, 0.99), eps=0, bias_correction=False).step()
    assert_near(p.detach(), torch.full((3,), -0.5 / 0.1))


@pytest.mark.parametrize("ours", OURS)
def test_zero_tiny_and_non_finite_gradients_stay_in_their_elements(device, ours):
    p = torch.ones(6, device=device, requires_grad=True)
    p.grad = torch.tensor([0, 1e-42, float("nan"), 1, float("inf"), -1], device=device)
    ours([p], lr=0.5).step()
    assert p[0] == 1 and p[1].isfinite() and p[2].isnan()
    assert_near(p.detach()[[3, 5]], torch.tensor([0.5, 1.5]))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_step_gives_the_same_bits_on_every_target_and_thread_count(device, threads):
    w, g, m, v = heavy_tailed(4 * 40001).view(4, -1)
    master, grad, *state = (tensor.to(device, copy=True) for tensor in (w, g, m, v.abs_()))
    segment = Segment(0, len(w), ADAMW.coefficients(ADAM, 1))
    fused_step(ADAMW, [segment], master, grad, state, threads=threads)
    m = m + (g - m) * (1 - 0.8)
    v = v * 0.95 + g * (1 - 0.95) * g
    direction = m / (v.double().sqrt().float() * (1 - 0.95) ** -0.5 + 1e-5)
    assert_same(master, w * (1 - 0.01 * 0.1) - direction * (0.01 / (1 - 0.8)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fp32_state", [True, False])
def test_16_bit_parameters_step_in_fp32_and_round_once(device, dtype, fp32_state):
    (low,), grad = parameters(device, dtype, [300]), heavy_tailed(300).to(device, dtype)
    wide = low.detach().float().requires_grad_()
    low.grad, wide.grad = grad, grad.float()
    optimizer = DeepSpeedCPUAdam([low], **ADAM, fp32_optimizer_states=fp32_state)
    optimizer.step()
    DeepSpeedCPUAdam([wide], **ADAM).step()
    assert_same(low, wide.to(dtype))
    assert optimizer.state[low]["exp_avg"].dtype == (torch.float32 if fp32_state else dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ours", OURS)
def test_a_saved_or_copied_optimizer_carries_on_exactly(ours, dtype):
    params = parameters(dtype=dtype)
    optimizer = ours(two_groups(params), weight_decay=0.1)
    train(optimizer, range(3))
    file, copied = io.BytesIO(), copy.deepcopy(optimizer)
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    loaded = ours(two_groups(copy.deepcopy(params)))
    loaded.load_state_dict(torch.load(file))
    for each in (optimizer, loaded, copied):
        train(each, range(3, 6))
        for actual, expected in zip(each.param_groups[1]["params"], params[2:]):
            assert_same(actual, expected)


def test_adam_carries_on_from_torchs_state():
    expected = parameters()
    plain = torch.optim.AdamW(expected, **ADAM)
    train(plain, range(3))
    actual = copy.deepcopy(expected)
    optimizer = DeepSpeedCPUAdam(actual)
    optimizer.load_state_dict(plain.state_dict())
    train(optimizer, range(3, 6))
    train(plain, range(3, 6))
    assert_near(actual, expected)


def test_closures_schedulers_and_channels_last():
    def trained(make):
        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        inputs, optimizer = torch.randn(2, 3, 5, 5), make(model.parameters(), **ADAM)
        schedule, losses = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []

        def closure():
            optimizer.zero_grad()
            loss = model(inputs).square().mean()
            loss.backward()
            return loss

        for _ in range(4):
            with torch.no_grad():
                losses.append(optimizer.step(closure))
            schedule.step()
        return [*losses, *model.parameters()]

    assert_near(trained(FusedAdam), trained(torch.optim.AdamW))


def test_autograd_sees_that_a_step_changed_the_weights():
    (p,) = parameters(sizes=[4])
    loss, p.grad = (p * p).sum(), torch.ones(4)
    FusedAdam([p]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amsgrad": True}, "does not support amsgrad"),
        ({"lr": -1}, "lr is -1"),
        ({"betas": (0.9, 1.0)}, "betas are"),
    ],
)
def test_unsupported_settings_raise(options, message):
    with pytest.raises(UsageError, match=message):
        DeepSpeedCPUAdam(parameters(), **options)
    with pytest.raises(UsageError, match=message):
        FusedAdam([{"params": parameters(), **options}])


def test_sparse_gradients_raise():
    embedding = torch.nn.Embedding(4, 2, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(UsageError, match="needs dense gradients"):
        DeepSpeedCPUAdagrad(embedding.parameters()).step()


def test_there_is_no_rule_for_what_the_kernel_would_get_wrong():
    class OwnStep(FusedAdam):
        def step(self, closure=None):
            return None

    class OwnName(FusedAdam):
        pass

    params = parameters()
    assert rule_for(OwnName(params)) is ADAMW
    for optimizer in (
        torch.optim.SGD(params),
        torch.optim.Adam(params, amsgrad=True),
        torch.optim.AdamW([{"params": params, "maximize": True}]),
        torch.optim.Adagrad(params, initial_accumulator_value=1),
        type("Subclass", (torch.optim.AdamW,), {})(params),
        OwnStep(params),
    ):
        assert rule_for(optimizer) is None


def squared_norm(values, device, threads=None):
    total = torch.zeros(1, dtype=torch.float64, device=device)
    add_squared_norm(misaligned(values, device), total, threads=threads)
    return total.item()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [0, 1, 129, 1024, 5000, 300_001])
def test_squared_norm(device, dtype, size):
    values = heavy_tailed(size).to(dtype)
    total = squared_norm(values, device, threads=1)
    assert total == pytest.approx(values.double().square().sum().item(), rel=1e-13)
    assert total == squared_norm(values, device, threads=3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_squared_norm_is_finite_exactly_when_the_values_are(device, dtype):
    limits = torch.finfo(dtype)
    for value in (limits.max, limits.tiny / 4):
        total = squared_norm(torch.full((300,), value, dtype=dtype), device)
        assert total == pytest.approx(300 * value**2, rel=1e-13, abs=0)
    for bad in ("inf", "-inf", "nan"):
        values = torch.ones(300, dtype=dtype)
        values[-1] = float(bad)
        assert not squared_norm(values, device) < float("inf")


def test_squared_norm_adds_to_the_total(device):
    total = torch.ones(1, dtype=torch.float64, device=device)
    add_squared_norm(torch.full((2, 2), 3.0, device=device), total)
    assert total.item() == 37
