"""Saving, loading and consolidating. The format is described in docs/checkpoints.md."""

from zeropp.checkpoint.background import PendingSave
from zeropp.checkpoint.loading import load
from zeropp.checkpoint.saving import save
from zeropp.checkpoint.state import TrainingState
from zeropp.checkpoint.weights import gather_state_dict, save_weights

__all__ = ["PendingSave", "TrainingState", "gather_state_dict", "load", "save", "save_weights"]
