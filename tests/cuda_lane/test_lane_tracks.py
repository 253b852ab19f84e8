"""Jobs that overlap on a track. A wait that is missing shows as a race, which fails the test."""

import gc
import weakref
from functools import partial
from unittest import mock

import torch
from stand_in import take_faults

from zeropp.comm import launch_order
from zeropp.comm.job_queue import StreamQueue


class Bucket:
    def __init__(self):
        self.values = torch.zeros(4, device="cuda")


def add_to(*buckets):
    for bucket in buckets:
        bucket.values.add_(1)
    return torch.cuda.current_stream().cuda_stream


def streams_of_jobs(ordered):
    """Each job writes to all that it may: its own buckets, and those of all but the last job."""
    queue, (a, b, c) = StreamQueue(torch.device("cuda", 0)), (Bucket() for _ in range(3))
    jobs = [
        (None, [a, b, c]),
        ([a], [a, c]),
        ([b], [b]),
        ([a], [a, c]),
        ([a, b], [a, b]),
        ([c], [c]),
        (None, [a, b, c]),
        ([a], [a]),
        ([b], [b, c]),
    ]
    with mock.patch.object(launch_order, "is_ordered", lambda: ordered):
        tickets = [queue.submit(partial(add_to, *written), uses=uses) for uses, written in jobs]
    queue.wait(tickets[-1])
    add_to(a, b, c)
    streams = list(map(queue.wait, tickets))
    return [int(stream != streams[0]) for stream in streams]


def test_only_neighbours_with_no_bucket_in_common_overlap(ranks):
    assert ranks.run(1, streams_of_jobs, True) == [[0, 0, 1, 0, 0, 1, 1, 1, 0]]
    assert ranks.run(1, streams_of_jobs, False) == [[0] * 9]


def hide_a_use():
    queue, hidden = StreamQueue(torch.device("cuda", 0)), Bucket()
    named = [Bucket(), Bucket()]
    with mock.patch.object(launch_order, "is_ordered", lambda: True):
        for index in range(2):
            queue.submit(partial(add_to, hidden), uses=[named[index]])
    queue.drain(host=True)
    last = weakref.ref(named.pop())
    gc.collect()
    return last() is None


def test_they_do_run_at_once_and_the_queue_keeps_no_bucket_alive(ranks):
    assert ranks.run(1, hide_a_use) == [True]
    assert "races" in take_faults()
