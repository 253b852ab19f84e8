"""How far a run has come."""

from dataclasses import dataclass


@dataclass
class Progress:
    global_steps: int = 0  # updates, the skipped ones included
    global_samples: int = 0
    micro_steps: int = 0
    skipped_steps: int = 0
