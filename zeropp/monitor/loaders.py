"""Timing every `DataLoader` of the process, and telling training's from an evaluation's.

Scripts and frameworks build their own loaders, which the engine never sees. So the wait for each
batch is timed at torch's iterator, and booked to that pass over the data. An evaluation's pass
begins and ends between two updates. Training's is still under way at an update, or was at the last.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from zeropp import torch_private
from zeropp.comm import stopwatch


class Pass:
    """One iterator over a `DataLoader`."""

    def __init__(self, workers: int) -> None:
        self.workers, self.exhausted = workers, False


_passes = weakref.WeakKeyDictionary[Any, Pass]()


def start_timing() -> None:
    torch_private.around_batches(_timed)


def under_way() -> set[Pass]:
    """The passes whose iterators are neither exhausted nor dropped."""
    iterators = (ref() for ref in _passes.keyrefs())  # a copy, as other threads may load too
    return {_passes[it] for it in iterators if it is not None and not _passes[it].exhausted}


@contextlib.contextmanager
def _timed(iterator: Any, workers: int) -> Iterator[None]:
    if not (stopwatch.detailed and torch.is_grad_enabled()):
        yield
        return
    current = _passes.setdefault(iterator, Pass(workers))
    current.exhausted = True  # unless a batch comes: persistent workers use one iterator again
    with stopwatch.waiting(current):
        yield
    current.exhausted = False
