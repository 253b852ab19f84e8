"""The random numbers that dropout draws on a slice of a sequence."""

import contextlib
import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    generator: torch.Generator = torch.cuda.default_generators[device.index]
    return generator


def state_of(device: torch.device) -> Tensor:
    return _generator(device).get_state()


@contextlib.contextmanager
def replaying(device: torch.device, state: Tensor) -> Iterator[None]:
    generator, before = _generator(device), state_of(device)
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(before)


@contextlib.contextmanager
def own_stream(device: torch.device, rank: int) -> Iterator[None]:
    """Draw from a stream that only `rank` has.

    Ranks are usually seeded alike, and would drop the same places of each slice and the same scores
    of each rank's heads. The script's stream moves on by one draw, however long the slice was, so
    ranks that shuffle their data by it stay in step. If nothing was drawn, it stays as it was.
    """
    generator, before = _generator(device), state_of(device)
    digest = hashlib.blake2b(b"%d " % rank + bytes(before.tolist()), digest_size=7).digest()
    seeded = generator.manual_seed(int.from_bytes(digest, "little")).get_state()
    try:
        yield
    finally:
        used = not torch.equal(generator.get_state(), seeded)
        generator.set_state(before)
        if used:
            torch.rand(1, device=device)
