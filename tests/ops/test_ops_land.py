"""The kernels of local steps: the 1-bit code, and landing a round of messages."""

import pytest
import torch
from ops_reference import heavy_tailed

from zeropp.formats import message_bytes
from zeropp.ops.partition import decode, encode, land

SIZE = 128 * 19


def rotation():
    """Orthogonal: fixed sign flips, then a Hadamard transform."""
    places = torch.arange(128)
    flips = 1 - 2 * ((places * places * 0x9E3779B1) >> 31 & 1)
    parities = sum((places[:, None] & places) >> bit & 1 for bit in range(7))
    return flips[:, None] * (1 - 2 * (parities % 2)).double() / 128**0.5


def stands_for(difference, message, bits):
    if bits > 1:
        decode(message[None], values := torch.empty_like(difference), bits)
        return values.cpu()
    rotated = difference.cpu().double().view(-1, 128) @ rotation()
    return (rotated.sign() * rotated.abs().mean(1, keepdim=True) @ rotation().T).float().flatten()


def one_round(device, bits, own):
    anchor = heavy_tailed(SIZE, 0).to(device)
    masters = [anchor + 0.1 * heavy_tailed(SIZE, seed).to(device) for seed in (1, 2, 3)]
    for master in masters:
        master[:128] = anchor[:128]
    messages = torch.full((3, message_bytes(SIZE, bits)), 255, dtype=torch.uint8, device=device)
    for master, message in zip(masters, messages):
        encode(master, message, bits, base=anchor)
    sent = [stands_for(m - anchor, message, bits) for m, message in zip(masters, messages)]
    before = anchor.cpu().clone(), masters[own].cpu().clone()
    copy = torch.empty_like(anchor, dtype=torch.bfloat16)
    land(messages, own, bits, masters[own], anchor, copy)
    assert torch.equal(copy, masters[own].bfloat16())
    return sent, before, (anchor.cpu(), masters[own].cpu(), messages.cpu())


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_landing_follows_the_scheme(device, bits):
    sent, before, (anchor, master, _) = one_round(device, bits, 1)
    mean = sum(sent) / 3
    for found, start, wanted in zip((anchor, master), before, (mean, mean - sent[1])):
        assert (found - start - wanted).norm() < 4e-3 * wanted.norm()  # the scale is a bf16
        assert torch.equal(found[:128], start[:128])
    assert torch.equal(one_round(device, bits, 2)[2][0], anchor)


def test_every_target_gives_the_same_bytes(device, monkeypatch):
    found = one_round(device, 1, 0)[2]
    monkeypatch.setenv("ZEROPP_ISA", "portable")
    torch.testing.assert_close(found, one_round(torch.device("cpu"), 1, 0)[2], rtol=0, atol=0)
