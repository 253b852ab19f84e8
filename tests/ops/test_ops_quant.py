import ops_reference as reference
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ops_reference import BITS, DTYPES, assert_same, awkward, heavy_tailed, misaligned
from ops_targets import seeded, statistical

from zeropp.formats import QUANT_GROUP, message_bytes
from zeropp.ops.quant import Feedback, Received, accumulate, quantize

dtypes = st.sampled_from(DTYPES)
kinds_received = st.sampled_from([None, *BITS, *DTYPES])


def make_received(kind, peers, groups, seed):
    if kind is None:
        return None
    if kind in DTYPES:
        return Received(torch.stack([awkward(groups, kind, seed + p) for p in range(peers)]), None)
    rows = [reference.encode(awkward(groups, torch.float32, seed + p), kind) for p in range(peers)]
    return Received(torch.stack(rows), kind)


def moved(received, device):
    return received and Received(received.rows.to(device), received.bits)


def messages(rows, numel, bits, device, fill=0xAB):
    return torch.full((rows, message_bytes(numel, bits)), fill, dtype=torch.uint8, device=device)


def send(values, bits, device, feedback=None):
    """What a peer decodes when `values` is sent as one chunk."""
    out = messages(1, len(values), bits, device)
    order = torch.zeros(1, dtype=torch.int32, device=device)
    quantize(values.to(device), out, bits, 1, order, feedback=feedback)
    decoded = torch.zeros(len(values), device=device)
    accumulate(decoded, decoded, received=Received(out, bits))
    return decoded.cpu()


def no_error(numel, device):
    return messages(1, numel, 8, device, fill=0)


def test_message_bytes():
    assert [message_bytes(128, bits) for bits in (8, 4, 3, 2)] == [144, 80, 64, 48]
    assert message_bytes(8 * 128, 4) == 8 * 66
    assert message_bytes(0, 4) == 0


def test_wire_format_is_as_documented(device):
    values = torch.zeros(QUANT_GROUP)
    values[:4] = torch.tensor([3.5, -0.5, 1.25, -3.5])
    out = messages(1, QUANT_GROUP, 4, device)
    quantize(values.to(device), out, 4, 1, torch.zeros(1, dtype=torch.int32, device=device))
    assert bytes(out[0].tolist()) == b"\xf7\x92" + bytes(62) + b"\x00\x3f" + bytes(14)


@pytest.mark.parametrize("bits", BITS)
@seeded
@given(st.data(), dtypes, kinds_received, st.integers(1, 11), st.integers(1, 4), st.booleans())
def test_quantize_gives_the_reference_bytes(device, bits, data, dtype, kind, groups, chunks, loco):
    seed, peers = data.draw(st.integers(0, 999)), data.draw(st.integers(1, 3))
    order = data.draw(st.permutations(range(chunks)))[: data.draw(st.integers(1, chunks))]
    error = messages(len(order), groups * QUANT_GROUP, 8, device, fill=0)
    for step, (beta, gain) in enumerate([(0.8, 1.0), (0.8, 1.0), (0.3, 0.5), (0.0, 3.0)]):
        values = awkward(groups * chunks, dtype, seed + 10 * step)
        received = make_received(kind, peers, groups * chunks, seed + 10 * step + 1)
        out, before = messages(len(order), groups * QUANT_GROUP, bits, device), error.cpu().clone()
        quantize(
            misaligned(values, device, step),
            out,
            bits,
            chunks,
            torch.tensor(order, dtype=torch.int32, device=device),
            received=moved(received, device),
            feedback=Feedback(error, beta, gain) if loco else None,
        )
        total = reference.add_received(values, received).reshape(chunks, -1)
        for row, chunk in enumerate(order):
            if loco:
                message, stored = reference.loco(total[chunk], bits, before[row], beta, gain)
                assert_same(error[row], stored)
                assert reference.decode(stored, groups * QUANT_GROUP, 8).isfinite().all()
            else:
                message = reference.encode(total[chunk], bits)
            assert_same(out[row], message)


@pytest.mark.parametrize("bits", [3, 2])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_largest_sums_of_a_rotation_fit_its_16_bits(device, bits, dtype):
    waves = reference.hadamard(torch.eye(QUANT_GROUP)) * reference.SIGNS  # each rotates to a spike
    values = torch.cat([waves[::9], -waves[1::9]]).flatten().to(dtype)
    expected = reference.decode(reference.encode(values, bits), len(values), bits)
    assert_same(send(values, bits, device), expected)


@seeded
@given(st.data(), dtypes, dtypes, kinds_received, st.integers(1, 19), st.booleans())
def test_accumulate(device, data, dtype, out_dtype, kind, groups, add):
    first = data.draw(st.integers(0, groups - 1))
    count, seed = data.draw(st.integers(1, groups - first)), data.draw(st.integers(0, 999))
    values, old = awkward(groups, dtype, seed), awkward(count, out_dtype, seed + 9)
    received = make_received(kind, 2, groups, seed + 1)
    out = misaligned(old, device, seed % 3)
    options = {"received": moved(received, device), "start": first * QUANT_GROUP, "add": add}
    accumulate(values.to(device), out, scale=1 / 3, **options)
    total = reference.add_received(values, received)[first * QUANT_GROUP :][: len(old)] * (1 / 3)
    assert_same(out, (old + total if add else total).to(out_dtype))


def test_accumulate_in_place_from_strided_rows(device):
    values, rows = heavy_tailed(4 * QUANT_GROUP), heavy_tailed(15 * QUANT_GROUP, 1).reshape(3, -1)
    buffer = values.to(device, copy=True)
    received = Received(rows.to(device)[::2, QUANT_GROUP:], None)
    accumulate(buffer, buffer[2 * QUANT_GROUP :], received=received, start=2 * QUANT_GROUP)
    values[2 * QUANT_GROUP :] = (values + rows[0, QUANT_GROUP:] + rows[2, QUANT_GROUP:])[
        2 * QUANT_GROUP :
    ]
    assert_same(buffer, values)


def test_nothing_to_send_or_receive(device):
    values = heavy_tailed(QUANT_GROUP).to(device)
    no_rows = messages(0, QUANT_GROUP, 4, device)
    quantize(values, no_rows, 4, 1, torch.zeros(0, dtype=torch.int32, device=device))
    out = torch.empty_like(values)
    accumulate(values, out, received=Received(no_rows, 4))
    assert_same(out, values)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("peak", [1e-35, 1e-20, 1.0, 1e20, torch.finfo().max])
def test_rounding_is_within_half_a_step_at_any_magnitude(device, bits, peak):
    values = torch.linspace(-1, 1, QUANT_GROUP) * peak
    half_step = peak / (2**bits - 2)
    assert (send(values, bits, device) - values).abs().max() <= half_step * (1 + 2**-8)


@pytest.mark.parametrize(("bits", "squared_error"), [(3, 0.038), (2, 0.133)])
@pytest.mark.parametrize("magnitude", [1e-33, 1.0, 1e33])
@statistical
def test_rotated_codes_are_unbiased_and_as_good_as_for_a_gaussian(
    device, bits, squared_error, magnitude
):
    values = heavy_tailed(200 * QUANT_GROUP)
    decoded = send(values * magnitude, bits, device) / magnitude
    assert (decoded - values).square().sum() <= squared_error * values.square().sum()
    along = (decoded * values).view(-1, QUANT_GROUP).sum(1) / values.square().view(
        -1, QUANT_GROUP
    ).sum(1)
    assert (along - 1).abs().max() < 2**-7


@pytest.mark.parametrize(("bits", "squared_error"), [(3, 0.038), (2, 0.133)])
@statistical
def test_regular_patterns_do_not_defeat_the_rotation(device, bits, squared_error):
    waves = reference.hadamard(torch.eye(QUANT_GROUP))  # the first is constant
    errors = (send(waves.flatten(), bits, device).view_as(waves) - waves).square().mean(1)
    assert errors.max() < 2 * squared_error


@pytest.mark.parametrize(("bits", "step"), [(3, 0.734375), (2, 1.25)])
@pytest.mark.parametrize("power", [0, 1, 2])
@statistical
def test_rotating_in_16_bits_is_as_accurate_as_in_doubles(device, bits, step, power):
    """With the steps of release 7a514c4, which rotated in fp32. The power weighs the tails."""
    normal = torch.randn(2, 2000, QUANT_GROUP, generator=torch.Generator().manual_seed(0))
    x = normal[0] * (power * normal[1]).exp()
    y = reference.hadamard(x.double() * reference.SIGNS)
    top = 2 ** (bits - 1)
    levels = (y / (step * y.abs().mean(1, keepdim=True))).floor().clamp(-top, top - 1) + 0.5
    fitted = levels * ((y * y).sum(1) / (y * levels).sum(1))[:, None]
    found = send(x.flatten(), bits, device).view_as(x)
    ours, exact = (
        ((a - b).norm(dim=1) / b.norm(dim=1)).square().mean() for a, b in ((found, x), (fitted, y))
    )
    assert ours < 1.002 * exact


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("bad", [float("inf"), -float("inf"), float("nan")])
def test_an_overflow_arrives_and_leaves_the_error_alone(device, bits, bad):
    values, error = heavy_tailed(2 * QUANT_GROUP), no_error(2 * QUANT_GROUP, device)
    send(values, bits, device, Feedback(error, 0.8))
    before = reference.decode(error[0].cpu(), 2 * QUANT_GROUP, 8)
    values[5] = bad
    decoded = send(values, bits, device, Feedback(error, 0.8))
    assert not decoded[5].isfinite() and decoded[QUANT_GROUP:].isfinite().all()
    assert_same(
        reference.decode(error[0].cpu(), 2 * QUANT_GROUP, 8)[:QUANT_GROUP], before[:QUANT_GROUP]
    )


@pytest.mark.parametrize("bits", BITS)
def test_no_gradient_sends_zeros_and_keeps_the_error_at_the_new_scale(device, bits):
    error = no_error(QUANT_GROUP, device)
    send(heavy_tailed(QUANT_GROUP), bits, device, Feedback(error, 0.8))
    before = reference.decode(error[0].cpu(), QUANT_GROUP, 8)
    assert before.any()
    assert not send(torch.zeros(QUANT_GROUP), bits, device, Feedback(error, 0.8, gain=0.25)).any()
    assert_same(reference.decode(error[0].cpu(), QUANT_GROUP, 8), before / 4)


@statistical
def test_error_feedback_stops_a_constant_gradient_from_drifting(device):
    gradient, steps = heavy_tailed(8 * QUANT_GROUP), 200
    feedback = Feedback(no_error(len(gradient), device), 0.8)
    total = sum(send(gradient, 4, device, feedback) for _ in range(steps))
    plain_drift = steps * (send(gradient, 4, device) - gradient).norm()
    assert (total - steps * gradient).norm() < plain_drift / 8


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_bytes_do_not_depend_on_the_thread_count(device, monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    chunk = 131 * QUANT_GROUP
    values = awkward(3 * 131, torch.bfloat16)
    out, error = messages(3, chunk, 4, device), messages(3, chunk, 8, device, fill=0)
    order = torch.tensor([2, 0, 1], dtype=torch.int32)
    quantize(values.to(device), out, 4, 3, order.to(device), feedback=Feedback(error, 0.8))
    for row, gradient in enumerate(values.float().reshape(3, -1)[order]):
        message, stored = reference.loco(gradient, 4, no_error(chunk, "cpu")[0], 0.8, 1.0)
        assert_same(out[row], message)
        assert_same(error[row], stored)
