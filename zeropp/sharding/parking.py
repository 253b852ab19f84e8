"""Moving state off the device for a while, such as during a phase of generation."""

from collections.abc import Iterable

import torch
from torch import Tensor

from zeropp.sharding import policy


class Parking:
    """Empties storages in place, so that every view of them is whole again after `restore`."""

    def __init__(self) -> None:
        self._parked: list[tuple[torch.UntypedStorage, Tensor]] = []

    def park(self, tensors: Iterable[Tensor], pin_memory: bool) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.nbytes() and policy.has_own_memory(tensor.device):
                place = policy.choose_place(tensor.device, "cpu", pin_memory)
                copy = place.zeros(storage.nbytes(), torch.uint8)
                copy.untyped_storage().copy_(storage)
                storage.resize_(0)
                self._parked.append((storage, copy))

    def restore(self) -> None:
        while self._parked:
            storage, copy = self._parked[-1]
            storage.resize_(copy.numel())
            storage.copy_(copy.untyped_storage())
            self._parked.pop()
