"""The updaters of several optimizers, as one. No bucket mixes two optimizers' parameters."""

from collections.abc import Iterator

import torch
from torch import Tensor

from zeropp.optim.updaters import State, Updater
from zeropp.plan.layout import Piece, Slot
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.store import Store


class SideBySide(Updater):
    def __init__(self, buckets: dict[Updater, list[Bucket]]) -> None:
        self._buckets = buckets
        self._by_slot = {s: each for each, own in buckets.items() for b in own for s in b.slots}
        self.pieces = [piece for each in buckets for piece in each.pieces]
        self.threads = next(iter(buckets)).threads

    def check_usage(self) -> None:
        for each in self._buckets:
            each.check_usage()

    def keys_of(self, slot: Slot) -> tuple[str, ...] | None:
        return self._by_slot[slot].keys_of(slot)

    def owner_of(self, slot: Slot) -> int | None:
        return self._by_slot[slot].owner_of(slot)

    def replicates(self, slot: Slot) -> bool:
        return self._by_slot[slot].replicates(slot)

    def has_state(self, piece: Piece) -> bool:
        return self._by_slot[piece.slot].has_state(piece)

    def check_saveable(self) -> None:
        for each in self._buckets:
            each.check_saveable()

    def cut_state(self, slot: Slot, bucket: Bucket, state: State) -> State:
        return self._by_slot[slot].cut_state(slot, bucket, state)

    def master_stores(self) -> list[Store]:
        return [store for each in self._buckets for store in each.master_stores()]

    def suspect_edits(self) -> Tensor | None:
        flags = [flag for each in self._buckets if (flag := each.suspect_edits()) is not None]
        return torch.stack(flags).any() if flags else None

    def follow_edits(self, suspicious: bool) -> None:
        for each in self._buckets:
            each.follow_edits(suspicious)

    def update(
        self, sums: dict[Bucket, Gradients], active: set[Slot], grad_scale: float
    ) -> Iterator[Bucket]:
        for each, own in self._buckets.items():
            yield from each.update({b: sums[b] for b in own if b in sums}, active, grad_scale)

    def stores(self) -> list[Store]:
        return [store for each in self._buckets for store in each.stores()]

    def read_state(self, piece: Piece) -> State:
        return self._by_slot[piece.slot].read_state(piece)

    def outline_state(self, piece: Piece) -> State:
        return self._by_slot[piece.slot].outline_state(piece)

    def read_elements(self, piece: Piece, key: str, start: int, length: int) -> Tensor:
        return self._by_slot[piece.slot].read_elements(piece, key, start, length)

    def write_state(self, piece: Piece, state: State) -> None:
        self._by_slot[piece.slot].write_state(piece, state)

    def write_elements(self, piece: Piece, key: str, start: int, values: Tensor) -> None:
        self._by_slot[piece.slot].write_elements(piece, key, start, values)
