"""The generators that dropout draws from: replayed, shared among ranks, or a rank's own."""

import contextlib
import hashlib
from collections.abc import Iterator

import torch


def generators_of(device: torch.device) -> list[torch.Generator]:
    """Those that code on `device` may draw from: the host's, and last the device's own."""
    cards = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *cards]


class RandomState:
    """The state of `device`'s generators, as it is now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states = [generator.get_state() for generator in generators_of(device)]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Draw from this state in here, and go on afterwards as if nothing had been drawn."""
        current = RandomState(self._device)
        self._set()
        try:
            yield
        finally:
            current._set()

    def _set(self) -> None:
        for generator, state in zip(generators_of(self._device), self._states, strict=True):
            generator.set_state(state)


@contextlib.contextmanager
def own_stream(device: torch.device, rank: int) -> Iterator[None]:
    """Draw from a stream that only `rank` has.

    Ranks are usually seeded alike, and would drop the same places of each slice and the same scores
    of each rank's heads. The script's stream moves on by one draw, however long the slice was, so
    ranks that shuffle their data by it stay in step. If nothing was drawn, it stays as it was.
    """
    generator = generators_of(device)[-1]
    before = generator.get_state()
    digest = hashlib.blake2b(b"%d " % rank + bytes(before.tolist()), digest_size=7).digest()
    seeded = generator.manual_seed(int.from_bytes(digest, "little")).get_state()
    try:
        yield
    finally:
        used = not torch.equal(generator.get_state(), seeded)
        generator.set_state(before)
        if used:
            torch.rand(1, device=device)
