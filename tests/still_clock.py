"""A clock for the speed report's tests, on which only planted delays take any time.

Real seconds would also count whatever else the machine is doing. This clock is one for all ranks.
It jumps to the end of a delay once no thread of theirs can go on, so each rank books the delay to
whatever it is then blocked in, just as it would a long sleep.
"""

import contextlib
import fcntl
import os
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from zeropp.comm import job_queue, mesh, stopwatch

_LOOKS = 3  # in a row, as one look can miss a thread that wakes another and then sleeps


class _Clock:
    def __init__(self, path, pids):
        self._path, self._pids, self._now = path, pids, np.memmap(path, np.float64)

    def perf_counter(self):
        return self._now.item()

    def sleep(self, seconds):
        if not seconds:
            return
        end = self.perf_counter() + seconds
        with open(self._path) as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)  # other sleepers block here, and so stand still too
            if self.perf_counter() < end:
                while any(map(_is_busy, _LOOKS * self._pids)):
                    time.sleep(0.001)
                self._now[0] = end


def _is_busy(pid):
    """Whether a thread other than the caller runs, or would if it had a core."""
    python = Path(f"/proc/{pid}/comm").read_text().strip()  # gloo's threads have other names
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            name, _, rest = (task / "stat").read_text().partition("(")[2].rpartition(") ")
            if name == python and rest[0] != "S" and int(task.name) != threading.get_native_id():
                return True
    return False


@contextlib.contextmanager
def still_clock():
    """Yields the `sleep` that plants a delay. Collective. A GPU's events tell the real time."""
    if torch.cuda.is_available():
        yield time.sleep
        return
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(bytes(8))
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, (file.name, os.getpid()))
        clock = _Clock(ranks[0][0], [pid for _, pid in ranks])
        stilled = SimpleNamespace(**vars(time) | {"perf_counter": clock.perf_counter})
        with contextlib.ExitStack() as patches:
            for module in stopwatch, mesh, job_queue:  # those that measure; timeouts stay real
                patches.enter_context(mock.patch.object(module, "time", stilled))
            yield clock.sleep
        dist.barrier()


def about(seconds):
    """Matches a time that was read inside `still_clock`."""
    return pytest.approx(seconds, rel=0.5 if torch.cuda.is_available() else None)
