"""What each group has of its own under local steps, which only the same layout can resume from.

The rest of such a checkpoint is an ordinary one: the groups' mean weights, and the optimizer's
state of the first group.
"""

import dataclasses
from typing import Any

from zeropp import log
from zeropp.checkpoint.optimizer_state import on_device
from zeropp.checkpoint.state import TrainingState
from zeropp.checkpoint.stored import Checkpoint, reading


def record_of(rank: int) -> str:
    return f"group/{rank}"


def _layout(state: TrainingState) -> Any:
    """None without local steps."""
    stepper, model = state.stepper, state.model
    if stepper is None or stepper.exchanger is None or model.policy.local_steps is None:
        return None
    buckets = [(b.slots[0].name, b.numel) for b in stepper.exchanger.anchors]
    pieces = [(piece.slot.name, piece.start, piece.length) for piece in stepper.pieces]
    ranks = model.mesh.world.size, model.group.shards
    return [ranks, model.policy.shard_depth, model.policy.local_steps.model_dump(), buckets, pieces]


def own_record(state: TrainingState, run: dict[str, Any]) -> dict[str, Any]:
    assert state.stepper is not None and state.stepper.exchanger is not None
    optimizer = [state.stepper.updater.read_state(piece) for piece in state.stepper.pieces]
    exchanger = state.stepper.exchanger.state_dict()
    return {"layout": _layout(state), "run": run, "optimizer": optimizer, "exchanger": exchanger}


@dataclasses.dataclass
class SavedGroup:
    """Reads when made. `record` must be dropped unless every rank has one."""

    record: dict[str, Any] | None
    was_local: bool

    @staticmethod
    def read(checkpoint: Checkpoint, state: TrainingState, wanted: bool) -> "SavedGroup":
        layout, name = _layout(state), record_of(state.model.mesh.world.rank)
        with reading(checkpoint.folder):
            found = checkpoint.records.get(name) if layout and wanted else None
            record = found() if found else None
            fits = record is not None and record["layout"] == layout
        return SavedGroup(record if fits else None, record_of(0) in checkpoint.records)

    def restore_weights(self, state: TrainingState) -> None:
        """After the mean has been loaded. Collective."""
        if self.was_local and self.record is None:
            log.warn(
                "This checkpoint is of local steps, and is loaded with another layout or without "
                "its optimizer. Every rank starts from the mean of its groups' weights."
            )
        if state.stepper and state.stepper.exchanger:
            state.stepper.exchanger.restart()
            if self.record:
                state.stepper.exchanger.load_state_dict(self.record["exchanger"])

    def restore_optimizer(self, state: TrainingState) -> None:
        if self.record and (stepper := state.stepper):
            for piece, own in zip(stepper.pieces, self.record["optimizer"], strict=True):
                device = state.model.homes[piece.slot.param].bucket.master.device
                stepper.updater.write_state(piece, on_device(own, device))
