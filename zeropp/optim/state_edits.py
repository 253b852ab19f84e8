"""Writing entries of a torch-style `optimizer.state` into the updaters, and removing them."""

from collections.abc import Iterable, Mapping
from typing import Any

from zeropp.errors import UsageError
from zeropp.optim.nesting import StateTable
from zeropp.optim.updaters import State, Updater, is_elementwise, unflattened
from zeropp.plan.layout import Piece, Slot
from zeropp.state.bucket import Bucket
from zeropp.state.shards import Layout, ShardGroup


class StateEditor:
    def __init__(
        self,
        updater_of: dict[Slot, Updater],
        pieces: list[Piece],
        buckets: list[Bucket],
        shards: ShardGroup,
    ) -> None:
        self._updater_of, self._shards = updater_of, shards
        self.homes = {slot.param: (slot, bucket) for bucket in buckets for slot in bucket.slots}
        self._pieces = {piece.slot.param: piece for piece in pieces}

    def piece_of(self, slot: Slot) -> Piece:
        """Return the piece of a parameter whose state this rank has, which may be empty."""
        return self._pieces.get(slot.param, Piece(slot, 0, 0, 0))

    def layout_of(self, key: str, slot: Slot) -> Layout:
        """Return how a parameter's element-wise state is sharded over the ranks."""
        _, bucket = self.homes[slot.param]
        return self._shards.layout(key, slot, bucket.numel, self._updater_of[slot].owner_of(slot))

    def put(
        self,
        table: StateTable,
        entries: Mapping[Any, Any],
        removed: Mapping[Any, Any] | None = None,
    ) -> None:
        """Take this rank's pieces of `entries`, after forgetting the keys that are `removed`.

        `removed` maps a parameter to the names to forget, or to None for all of its state. No entry
        may be a view of state that is overwritten. Collective, if any tensor is sharded in another
        way than its updater's.
        """
        cut: dict[Any, State] = {}
        for param, state in entries.items():
            if state and param in self.homes:
                slot, _ = self.homes[param]
                self._check_fits(slot, state)
                own = self._updater_of[slot].cut_state(slot, self.layout_of("state", slot), state)
                cut[param] = {table.label(key): value for key, value in own.items()}
        for key, names in (removed or {}).items():
            self._remove(table, key, names)
        for key, state in entries.items():
            if isinstance(key, str):
                table.share(key, state)
            elif key in cut and (piece := self._pieces.get(key)):
                updater = self._updater_of[piece.slot]
                updater.write_state(piece, updater.read_state(piece) | cut.pop(key))

    def replace(self, table: StateTable, entries: Mapping[Any, Any]) -> None:
        self.put(table, entries, dict.fromkeys([*self._pieces, *table.shared_keys]))

    def _check_fits(self, slot: Slot, state: State) -> None:
        for key in self._updater_of[slot].state_keys or ():
            if is_elementwise(state.get(key)) and state[key].shape != slot.shape:
                raise UsageError(
                    f"The optimizer was given an {key} of shape {tuple(state[key].shape)} for "
                    f"{slot.name}, which is {tuple(slot.shape)}."
                )

    def _remove(self, table: StateTable, key: Any, names: Iterable[Any] | None) -> None:
        if isinstance(key, str):
            table.unshare(key)
        elif key in table.params and (piece := self._pieces.get(key)):
            gone = None if names is None else {table.label(name) for name in names}
            state = self._updater_of[piece.slot].read_state(piece)
            kept = {
                label: value
                for label, value in state.items()
                if not (table.owns(label) if gone is None else unflattened(label) in gone)
            }
            self._updater_of[piece.slot].write_state(piece, kept)
