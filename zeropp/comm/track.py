"""One of a stream queue's tracks: jobs in order, on a stream or on two.

Note [Overlapping jobs]
A collective over several hops takes them in turn, so on one stream the network would stand idle
while a bucket crosses NVLink. A job may therefore name the buckets that it `uses`. If the job
before it did so too, and they have none in common, it runs beside that one on the track's other
stream. NCCL keeps each communicator's calls in order, so the two jobs form a pipeline.

A job still starts after all but the previous one, and ends after that one too. So a wait for a job
covers all earlier ones, as it does on one stream.
"""

from collections.abc import Collection
from typing import Literal

import torch

Uses = Collection[object] | None
Aside = bool | Literal["tokens"]  # names a track: the first, that of reductions, or that of tokens


class Track:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.streams = [torch.Stream(device, priority=-1)]  # that of the latest job comes first
        self._used: set[int] | None = None  # by id, so as to keep no dropped engine alive
        self._overlaps = False

    def begin_job(self, uses: Uses) -> torch.Stream:
        """Return the stream for the next job."""
        used, self._used = self._used, None if uses is None else set(map(id, uses))
        self._overlaps = False
        if self._used is not None:
            if len(self.streams) == 1:
                self.streams = [*self.streams, torch.Stream(self._device, priority=-1)]
            own, other = self.streams
            if used is not None and used.isdisjoint(self._used):
                self.streams, self._overlaps = [other, own], True
            else:  # the next job may start on the other stream, while this one runs
                other.wait_stream(own)
        return self.streams[0]

    def end_job(self) -> torch.Event:
        """Return an event that follows the job and all earlier ones."""
        if self._overlaps:
            self.streams[0].wait_stream(self.streams[1])
        return self.streams[0].record_event()
