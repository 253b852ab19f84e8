"""MMEngine's runner, whose checkpoints hold the history of each logged number."""

import functools
import sys

import torch


def apply() -> None:
    if "mmengine.logging" in sys.modules:
        _allow_histories(sys.modules["mmengine.logging"].HistoryBuffer)


@functools.cache
def _allow_histories(history: type) -> None:
    torch.serialization.add_safe_globals([history])  # two arrays and a length
    history()  # registers the class's statistics: a resumed run may never construct one
