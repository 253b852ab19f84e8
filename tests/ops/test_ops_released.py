"""Arbitrary codes decode to the very bits that release 7a514c4 gives. Never change a digest.

    PYTHONPATH=CHECKOUT python tests/ops/test_ops_released.py

prints those of the release in CHECKOUT.
"""

import hashlib
from functools import partial

import pytest
import torch

from zeropp.ops.partition import decode, encode, land
from zeropp.ops.step import Codes, recode

GROUPS = 32
SIZE = GROUPS * 128


def arbitrary(count):
    return torch.tensor(list(hashlib.shake_128(b"codes").digest(count)), dtype=torch.uint8)


def scales(largest, step):
    """The bits of zero, NaN and the least normal number, and then of every size."""
    spread = torch.arange(GROUPS - 3) * (largest - 0x100) // (GROUPS - 4) // step * step + 0x100
    return torch.cat([torch.tensor([0, 0x7FC0, 0x80]), spread]).short()


def decoded_message(bits, dtype, device):
    parts = arbitrary(SIZE * bits // 8), scales(0x7B01, 1).view(torch.uint8)
    message, out = torch.cat(parts).to(device), torch.zeros(SIZE, dtype=dtype, device=device)
    if bits == 1:
        land(message[None], 0, 1, torch.zeros_like(out), out, None)
    else:
        decode(message[None], out, bits)
    return out


def decoded_state(squares, device):
    powers_of_two = scales(0x5C00 if squares else 0x7C00, 0x80).view(torch.bfloat16)
    codes = Codes(arbitrary(SIZE).to(device), powers_of_two.to(device))
    recode(out := torch.empty(SIZE, device=device), codes, squares=squares, encodes=False)
    return out


def encoded_again(bits, dtype, device):
    """At 8 and 4 bits the encoders, too, write the release's bytes."""
    message = torch.empty(SIZE * bits // 8 + 2 * GROUPS, dtype=torch.uint8, device=device)
    encode(decoded_message(3, dtype, device), message, bits)
    return message


def digest(tensor):
    canonical = tensor.cpu().masked_fill(tensor.isnan().cpu(), 1)  # NaNs differ in their payloads
    return hashlib.sha256(bytes(canonical.view(torch.uint8).tolist())).hexdigest()[:12]


CASES = {
    "1 bit": (partial(decoded_message, 1, torch.float32), "8303426dd9f6"),
    "2 bits": (partial(decoded_message, 2, torch.float32), "a3635651be45"),
    "3 bits": (partial(decoded_message, 3, torch.float32), "6d60ce6574a0"),
    "4 bits": (partial(decoded_message, 4, torch.float32), "d822dd8edee3"),
    "8 bits": (partial(decoded_message, 8, torch.float32), "8506b4eaced6"),
    "2 bits to bf16": (partial(decoded_message, 2, torch.bfloat16), "42a300b3665f"),
    "8 bits to bf16": (partial(decoded_message, 8, torch.bfloat16), "071039414cd9"),
    "moments": (partial(decoded_state, False), "13f5bda2617c"),
    "squares": (partial(decoded_state, True), "1eebf2dbef7d"),
    "bf16 to 4 bits": (partial(encoded_again, 4, torch.bfloat16), "c5e7030d3004"),
    "fp32 to 8 bits": (partial(encoded_again, 8, torch.float32), "981378fb98ed"),
}


@pytest.mark.parametrize("name", CASES)
def test_codes_mean_what_they_did_in_the_release(device, name):
    compute, expected = CASES[name]
    assert digest(compute(device)) == expected


if __name__ == "__main__":
    for name, (compute, _) in CASES.items():
        print(name, digest(compute("cpu")))
