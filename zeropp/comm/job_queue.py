"""Running communication beside compute: a worker thread on CPU, a side stream on CUDA.

Note [The job queue]
Jobs run one at a time, in the order given, each after the compute queued before it. Compute may
touch what a job reads or writes only after `wait` on that job or a later one.

On CUDA this needs no `record_stream`. Memory that a job allocates is reused only by later jobs,
which start after the compute that read it. Memory that compute allocated stays referenced by the
job's ticket, which its owner keeps until it has waited. Lasting buffers are freed behind a `fence`.

A stream queue has further tracks for the jobs that are submitted `aside`. All of the above holds
within each track, and only `drain` orders one after the other. Two neighbours on a track may also
run at once, if they say what they use: see Note [Overlapping jobs].
"""

import atexit
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent import futures
from queue import SimpleQueue
from typing import Any

import torch

from zeropp import torch_private
from zeropp.comm import launch_order, stopwatch
from zeropp.comm.track import Aside, Track, Uses
from zeropp.errors import RankError, UsageError

Job = Callable[[], Any]
# Calling a ticket orders later compute after its job, and returns the job's number and result.
Ticket = Callable[[], tuple[int, Any]]

_EXIT_GRACE_SECONDS = 2


def refuse_forked_child(parent: int) -> None:
    """Raise in a fork of process `parent`: it lacks our threads, and would wait for ever."""
    if os.getpid() != parent:
        raise UsageError(
            "A forked process, such as a DataLoader's worker, used a model whose weights only its "
            "parent can fetch. Use it in the parent, or give the child a copy.deepcopy of it."
        )


class JobQueue(ABC):
    has_own_thread = False  # if not, a job runs inside `submit`

    def __init__(self) -> None:
        self.process = os.getpid()
        self.failure: RankError | None = None  # once set, no further job runs
        self.failed_jobs = 0  # jobs that raised any other error, such as out of memory
        self.wait_seconds = 0.0
        self.tell_peers: Callable[[RankError], None] = lambda _: None
        self.on_failure: Callable[[], None] = lambda: None
        self._submitted = self._started = self._finished = 0
        self._unreported: deque[tuple[int, Exception]] = deque()  # each with its job's number

    @abstractmethod
    def submit(self, job: Job, aside: Aside = False, uses: Uses = None) -> Ticket: ...

    def has_jobs(self) -> bool:
        """From any thread: whether the host has yet to finish some job."""
        return self._finished < self._submitted

    def wait(self, ticket: Ticket) -> Any:
        """Order later compute after the ticket's job, and return its result, or None if it raised.

        An error is raised by the first wait for its job or a later one. That is the same wait on
        every rank, however far ahead each one's queue has run, so they can all catch it and go on.
        """
        refuse_forked_child(self.process)
        start = time.perf_counter()
        with stopwatch.waiting():
            number, result = ticket()
        self.wait_seconds += time.perf_counter() - start
        error: Exception | None = self.failure
        while self._unreported and self._unreported[0][0] <= number:
            _, unreported = self._unreported.popleft()
            error = error or unreported
        if error:
            raise error
        return result

    def drain(self, *, host: bool = False) -> None:
        """Order compute, and with `host` this thread too, after every job so far."""
        self.wait(self.submit(lambda: None))

    def confirm_results(self) -> None:  # noqa: B027 (a thread's `wait` has seen the job end)
        """Raise if a job that compute has waited for is aborted, and so leaves garbage.

        The host must wait for the device to know. Call it before weights are given to a script.
        """

    def fence(self) -> None:  # noqa: B027 (a thread's queue keeps what its jobs use alive)
        """Make it safe for compute to free what queued jobs use. For any thread; never raises."""

    def fail(self, error: RankError) -> None:
        """From any thread: record that the ranks are out of step for good, and run no more jobs."""
        if self.failure is None:
            self.failure = error
            self.tell_peers(error)
            self.on_failure()

    def close(self) -> None:  # noqa: B027 (only a thread needs closing)
        """Stop the worker thread, if the queue has one."""

    def _execute(self, job: Job) -> tuple[int, Any]:
        self._started += 1
        try:
            return self._started, self._attempt(job)
        finally:
            self._finished += 1

    def _attempt(self, job: Job) -> Any:
        if self.failure is not None:
            return None
        try:
            return torch_private.without_autograd(job)
        except RankError as error:
            self.fail(error)
        except BaseException as error:
            self.failed_jobs += 1
            if not isinstance(error, Exception):
                raise
            self._unreported.append((self._started, error))
        return None


class ThreadQueue(JobQueue):
    has_own_thread = True

    def __init__(self) -> None:
        super().__init__()
        self._jobs: SimpleQueue[tuple[Job, futures.Future[Any]] | None] = SimpleQueue()
        # A daemon, unlike an executor's thread: a rank that raised must exit even mid-collective.
        self._thread = threading.Thread(target=self._serve, name="zeropp-queue", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def submit(self, job: Job, aside: Aside = False, uses: Uses = None) -> Ticket:
        future: futures.Future[Any] = futures.Future()
        self._submitted += 1
        self._jobs.put((job, future))
        return future.result

    def close(self) -> None:
        atexit.unregister(self.close)
        self._jobs.put(None)
        self._thread.join(_EXIT_GRACE_SECONDS)

    def _serve(self) -> None:
        while entry := self._jobs.get():
            job, future = entry
            future.set_result(self._execute(job))
            del entry, job, future  # or their buffers stay out of the pool until the next job


class StreamQueue(JobQueue):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._tracks: dict[Aside, Track] = {False: Track(device)}
        self._compute = torch_private.current_stream(device)  # as of the latest job
        self._launching = False

    def submit(self, job: Job, aside: Aside = False, uses: Uses = None) -> Ticket:
        refuse_forked_child(self.process)
        if aside not in self._tracks:
            self._tracks[aside] = Track(self._device)
        track, self._compute = self._tracks[aside], torch_private.current_stream(self._device)
        # Jobs that overlap run two communicators at once, which only ordered launches make safe.
        stream = track.begin_job(uses if uses and launch_order.is_ordered() else None)
        stream.wait_stream(self._compute)
        self._launching, self._submitted = True, self._submitted + 1
        try:
            # The job runs on this thread, so compute may run dry while the ranks agree on it.
            with stopwatch.waiting(), stream:
                result = self._execute(job)
        finally:
            self._launching, done = False, track.end_job()

        # The default argument keeps the job, and so the buffers that it reads, alive.
        def ticket(_inputs: Job = job) -> Any:
            torch_private.current_stream(self._device).wait_event(done)
            return result

        return ticket

    def _streams(self) -> list[torch.Stream]:
        return [stream for track in list(self._tracks.values()) for stream in track.streams]

    def confirm_results(self) -> None:
        torch_private.current_stream(self._device).synchronize()
        if self.failure:
            raise self.failure

    def fence(self) -> None:
        for stream in self._streams():
            self._compute.wait_stream(stream)

    def drain(self, *, host: bool = False) -> None:
        for aside, track in self._tracks.items():
            self.wait(self.submit(lambda: None, aside))
            last = track.streams[0]
        # The last job waited for compute, which had waited for the other track. So the host need
        # only synchronize with the last stream.
        if host:

            def finished() -> tuple[int, None]:
                last.synchronize()
                return self._started, None

            self.wait(finished)

    def is_busy(self) -> bool:
        """From any thread: whether some job has yet to be launched, or to finish on the device."""
        return self._launching or self.is_device_busy()

    def is_device_busy(self) -> bool:
        return not all(each.query() for each in self._streams())


def make_queue(device: torch.device) -> JobQueue:
    return ThreadQueue() if device.type == "cpu" else StreamQueue(device)
