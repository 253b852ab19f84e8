"""What a test in the CUDA lane can ask of the stand-in. docs/gpu.md describes the lane."""

import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from stand_in.library import library

COUNTERS = (
    "host_waits",  # times that the host blocked on a stream, an event or the card
    "launches",  # zeropp's kernels, and one for each of torch's operators that has a CUDA kernel
    "collectives",  # NCCL calls; a group of calls, such as an all-to-all, counts as one
    # Those launched beside another communicator's, with no stream, event, host wait or
    # NCCL_LAUNCH_ORDER_IMPLICIT to order them. That can deadlock.
    "unordered_collectives",
    "communicators",  # made by NCCL
    "to_device",  # bytes over the bus
    "to_host",
    "pageable_bytes",  # the bytes of those two that were not in pinned memory
    "device_bytes",  # allocated by CUDA, which is beneath torch's caches
    "pinned_bytes",
)


@contextmanager
def counting():
    """`with counting() as counts:` sets `counts.launches` and the other COUNTERS as it ends.

    They count what all threads of this process did inside the block.
    """
    before = {name: library.stand_in_counter(name.encode()) for name in COUNTERS}
    counts = SimpleNamespace()
    yield counts
    for name in COUNTERS:
        setattr(counts, name, library.stand_in_counter(name.encode()) - before[name])


@contextmanager
def running_ahead():
    """In here no kernel or copy waits for NCCL, so the host gets as far as it would on a GPU.

    They compute on whatever is in memory, so this is for tests of collectives that never finish.
    """
    library.stand_in_run_ahead(True)
    try:
        yield
    finally:
        library.stand_in_run_ahead(False)


def take_faults():
    """The text of the faults of all the run's processes so far, which then fail nothing."""
    with Path(os.environ["CUDA_LANE_RUN"], "faults").open("r+") as log:
        text = log.read()
        if text:
            log.truncate(0)
    return text
