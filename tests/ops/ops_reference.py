"""The kernels' arithmetic and wire format in plain torch, and data that is hard on them."""

import torch

GROUP = 128
BITS = (8, 4, 3, 2)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
NAN_SCALE = 0x7FC0
SIGNS = torch.tensor([1.0 - 2 * (i * i * 0x9E3779B1 >> 31 & 1) for i in range(GROUP)])


def nearest_scale(x):
    """The bits of the nearest bfloat16, with ties away from zero."""
    return (x.view(torch.int32) + 0x8000) >> 16


def scale_value(scales):
    return (scales << 16).view(torch.float32)


def hadamard(x):
    for stride in (1, 2, 4, 8, 16, 32, 64):
        a, b = x.reshape(len(x), -1, 2, stride).unbind(2)
        x = torch.stack([a + b, a - b], 2).reshape(len(x), GROUP)
    return x


def rotated_codes(x, peak, bits, unbiased):
    def total(integers):
        return integers.sum(1, keepdim=True).float()

    def quotient(number, divisors):  # `number / divisors` would round a reciprocal first
        return torch.full_like(divisors, number) / divisors

    factor = quotient(255, peak.clamp(min=2.0**-120))
    y = hadamard((x.double() * factor).round() * SIGNS)
    step = {2: 1.2421875, 3: 0.7265625}[bits]
    multiplier = quotient(2**17 * GROUP / step, total(y.abs())).clamp(max=32767).round()
    codes = (y * multiplier / 2**17).floor().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    odd = 2 * codes + 1
    fit = total(y * y) / total(y * odd) if unbiased else total(y * odd) / total(odd * odd)
    return codes, nearest_scale(fit * (2 / GROUP) / factor)


def quantize_groups(x, bits, unbiased=True):
    """Codes [groups, 128] and the bits of scales [groups, 1]."""
    x = x.float().reshape(-1, GROUP)
    peak = x.abs().amax(1, keepdim=True)
    if bits < 4:
        codes, scales = rotated_codes(x, peak, bits, unbiased)
    else:
        scales = nearest_scale(peak * (1 / (2 ** (bits - 1) - 1))).clamp(min=0x80)
        codes = (x * (1 / scale_value(scales))).round()
    blank = (peak < 2.0**-126) | ~peak.isfinite()
    scales = torch.where(blank, torch.where(peak.isfinite(), 0, NAN_SCALE).int(), scales)
    return torch.where(blank, 0, codes).int(), scales


def dequantize_groups(codes, scales, bits):
    return (hadamard(codes + 0.5) * SIGNS if bits < 4 else codes) * scale_value(scales)


def to_message(codes, scales, bits):
    stream = codes.reshape(-1, 1) >> torch.arange(bits) & 1
    code_bytes = (stream.reshape(-1, 8) << torch.arange(8)).sum(1).to(torch.uint8)
    used = torch.cat([code_bytes, scales.flatten().to(torch.int16).view(torch.uint8)])
    return torch.cat([used, used.new_zeros(-len(used) % 16)])


def from_message(message, numel, bits):
    code_bytes, rest = message[: numel // 8 * bits], message[numel // 8 * bits :]
    stream = (code_bytes.reshape(-1, 1) >> torch.arange(8) & 1).reshape(-1, bits)
    codes = (stream << torch.arange(bits)).sum(1) - (stream[:, -1] << bits)
    scales = rest.view(torch.int16)[: numel // GROUP].int()
    return codes.int().reshape(-1, GROUP), scales.reshape(-1, 1)


def encode(x, bits, unbiased=True):
    return to_message(*quantize_groups(x, bits, unbiased), bits)


def decode(message, numel, bits):
    return dequantize_groups(*from_message(message, numel, bits), bits).flatten()


def add_received(values, received):
    total = values.float()
    for row in received.rows if received else ():
        total = total + (row if received.bits is None else decode(row, len(values), received.bits))
    return total


def loco(gradient, bits, stored, beta, gain):
    """One step of LoCo on one chunk: the message to send, and the error to store."""
    g = gradient.reshape(-1, GROUP)
    old_codes, old_scales = from_message(stored, g.numel(), 8)
    old_scale = scale_value(old_scales) * gain
    error = old_codes * old_scale
    x = torch.where((g != 0).any(1, keepdim=True), g + error, 0)
    codes, scales = quantize_groups(x, bits)
    error = error * beta + (x - dequantize_groups(codes, scales, bits)) * (1 - beta)
    new_codes, new_scales = quantize_groups(error.where(error.isfinite().all(1, True), 0), 8)
    unsent = (x.abs().amax(1, keepdim=True) < 2.0**-126) | (scales == NAN_SCALE)
    kept_scales = torch.where(old_scale < 2.0**120, nearest_scale(old_scale), 0)
    new_codes = torch.where(unsent, old_codes, new_codes)
    new_scales = torch.where(unsent, kept_scales, new_scales)
    return to_message(codes, scales, bits), to_message(new_codes, new_scales, 8)


def heavy_tailed(numel, seed=0):
    """Student's t with 3 degrees of freedom, as gradients are."""
    normal = torch.randn(4, numel, generator=torch.Generator().manual_seed(seed))
    return normal[0] / normal[1:].square().mean(0).sqrt()


def awkward(groups, dtype, seed=0):
    """Ordinary groups among ones that are zero, sparse, tiny, denormal, huge, Inf and NaN."""
    x = heavy_tailed(groups * GROUP, seed).reshape(groups, GROUP)
    limits = torch.finfo(dtype)
    kinds = torch.randint(14, (groups,), generator=torch.Generator().manual_seed(seed))
    for index, (group, kind) in enumerate(zip(x, kinds.tolist())):
        spot = (37 * index + seed) % GROUP
        if kind < 2:
            group *= 0  # with both signs
            group[spot] = kind
        elif kind < 5:
            group *= limits.tiny * (1e-2, 1, 1e3)[kind - 2]
        elif kind < 9:
            group[spot] = (limits.max, float("inf"), -float("inf"), float("nan"))[kind - 5]
    return x.flatten().to(dtype)


def assert_same(actual, expected):
    """Equal in dtype, shape and value, with NaN where there should be NaN."""
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def misaligned(tensor, device, shift=1):
    """A copy that starts `shift` elements into its storage and ends with it."""
    padded = tensor.new_empty(shift + tensor.numel(), device=device)
    return padded[shift:].view(tensor.shape).copy_(tensor)
