"""When ranks must agree before a collective: each time, or only until it has become routine.

Note [Agree once]
On NCCL the training thread itself launches collectives, and an exchange between hosts before each
would starve the GPU. So a routine call is launched at once if it is the one that the `History`
expects. A rank that wants anything else launches nothing, and waits to agree. If all depart alike,
as for an evaluation, they agree and go on. Otherwise the ones that went ahead are stuck in a
collective that will never finish, and the watchdog of each answers for it from the history. All
then raise and abort their communicators, and no two mismatched collectives were ever launched.
An aborted collective leaves garbage in its output, so ranks agree again before a script is given
the result of a guessed call: at the end of each forward and backward.

Nodes may differ in the calls that stay inside them. So a node has a history of all its calls, and
the whole job has a history of the calls that cross nodes. A call that crosses nodes is checked
against both.

Note [NCCL waits in silence]
A queued collective waits for ever for a rank that has died, stalled or aborted its communicators.
So a rank that fails leaves its error in the job's store, and the watchdog of a rank whose device is
stuck looks there. If it finds nothing, it gives up at the timeout.
"""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from zeropp.comm.control import Control
from zeropp.comm.history import Call, History
from zeropp.comm.job_queue import StreamQueue
from zeropp.comm.job_store import JobStore
from zeropp.errors import RankError
from zeropp.plan.grid import Ranks

# A job may have parts, such as the buckets of a batch. Each rank sets a bit for each part that it
# needs, and the job is given the union of all ranks' bits.
Parts = int
ALL_PARTS = -1
PartialJob = Callable[[Parts], Any]

_FAILURE_KEY = "failure"


class Agreement:
    """Ranks agree on every call. A queue that has its own thread can afford that."""

    def carry_out(
        self, control: Control, call: Call, inside_node: bool, wanted: Parts, job: PartialJob
    ) -> Any:
        """Inside a queued job: agree on `call`, then run the parts of `job` that any rank wants."""
        if control.has_peers:
            wanted = control.agree(call.what, wanted, control.ranks(inside_node))
        return job(wanted) if wanted else None

    def carry_out_agreed(
        self, control: Control, call: Call, inside_node: bool, job: PartialJob
    ) -> Any:
        """Inside a queued job: run `job`, for whose `call` a ballot has vouched."""
        return job(ALL_PARTS)

    def record(self, call: Call, ranks: Ranks) -> None:
        """Note a `call` that all `ranks` are known to make."""

    def add_node(self, node: Ranks) -> None:
        """Prepare for calls that only the ranks of `node` take part in. Collective."""

    def take_guessed(self) -> Ranks:
        """Return the largest set of ranks that a guessed call has involved, and reset it."""
        return range(0)

    def relearn(self, ranks: Ranks) -> None:
        """Have `ranks`, which must all call it, agree on each routine call once more."""

    def check_guesses(self) -> None:
        """From the watchdog: raise if a call that was launched on a guess will never finish."""


class LearntAgreement(Agreement):
    """Ranks agree only on calls that their history does not predict. See Note [Agree once]."""

    def __init__(self, queue: StreamQueue, store: JobStore) -> None:
        self._queue, self._store = queue, store
        queue.tell_peers = lambda error: store.set(_FAILURE_KEY, str(error))
        self._everyone = History(range(dist.get_world_size()))
        self._nodes: list[History] = []  # smallest first; engines may be told different sizes
        self._control_lock = threading.RLock()  # held while a thread uses the host connections
        self._latest: tuple[Control, Call, bool] | None = None
        self._calls = 0
        self._guessed: Ranks = range(0)
        # While this rank waits to agree on an unexpected call: its history's key in the job's
        # store, and the call's position. The watchdog posts them if the wait drags on.
        self._departure: tuple[str, int] | None = None
        # For the watchdog only: the last call that it saw, since when, and what it has done so far.
        self._watched, self._since = 0, 0.0
        self._is_finished, self._has_posted = True, False

    def add_node(self, node: Ranks) -> None:
        if len(node) > 1 and all(each.ranks != node for each in (*self._nodes, self._everyone)):
            self._nodes = sorted([*self._nodes, History(node)], key=lambda each: len(each.ranks))

    def take_guessed(self) -> Ranks:
        guessed, self._guessed = self._guessed, range(0)
        return guessed

    def relearn(self, ranks: Ranks) -> None:
        for history in (*self._nodes, self._everyone):
            if _is_within(history.ranks, ranks):  # a wider one is also kept by ranks that go on
                history.forget()

    # On the thread that trains

    def carry_out(
        self, control: Control, call: Call, inside_node: bool, wanted: Parts, job: PartialJob
    ) -> Any:
        ranks = control.ranks(inside_node)
        if len(ranks) == 1:
            return job(wanted) if wanted else None
        with self._control_lock:
            if self._queue.failure:
                raise self._queue.failure
            self._latest, self._calls = (control, call, inside_node), self._calls + 1
            wanted = self._check(control, call, ranks, wanted)
            # A job that is not routine may use the host connections, so it runs under the lock that
            # keeps the watchdog off them.
            if not call.routine:
                return self._launch(job, wanted)
        return self._launch(job, wanted)

    def carry_out_agreed(
        self, control: Control, call: Call, inside_node: bool, job: PartialJob
    ) -> Any:
        with self._control_lock:
            if self._queue.failure:
                raise self._queue.failure
            self._latest, self._calls = (control, call, inside_node), self._calls + 1
            self.record(call, control.ranks(inside_node))
            if not call.routine:
                return self._launch(job, ALL_PARTS)
        return self._launch(job, ALL_PARTS)

    def record(self, call: Call, ranks: Ranks) -> None:
        with self._control_lock:
            for history in (*self._nodes, self._everyone):
                if _is_within(history.ranks, ranks):
                    history.add(call if history.ranks == ranks else call._replace(routine=True))
                    history.agreed = history.length

    def _launch(self, job: PartialJob, wanted: Parts) -> Any:
        try:
            return job(wanted) if wanted else None
        except dist.DistBackendError as error:
            # If the watchdog aborted NCCL, it records the real cause before it frees the lock.
            with self._control_lock:
                raise self._queue.failure or self._silence() from error

    def _check(self, control: Control, call: Call, ranks: Ranks, wanted: Parts) -> Parts:
        """Check `call` against the history of each node within `ranks`, then that of `ranks`."""
        own = self._everyone
        for node in self._nodes:
            if node.ranks == ranks:
                own = node
            elif _is_within(node.ranks, ranks):
                self._check_against(node, control, call._replace(routine=True), ALL_PARTS)
        return self._check_against(own, control, call, wanted)

    def _check_against(
        self, history: History, control: Control, call: Call, wanted: Parts
    ) -> Parts:
        """Agree on `call` unless `history` expects it, and record it. Return the parts to run."""
        expected = history.routine_call()
        if call == expected:
            history.add(call)
            self._guessed = max(self._guessed, history.ranks, key=len)
            return ALL_PARTS  # other ranks may have something to send, and cannot be asked
        self._departure = (_key(history), history.length) if expected else None
        try:
            wanted = control.agree(call.what, wanted, history.ranks, history)
        finally:
            self._departure = None
        history.add(call, in_full=wanted == ALL_PARTS)
        history.agreed = history.length
        return wanted

    def _silence(self) -> RankError:
        assert self._latest is not None
        control, call, inside_node = self._latest
        return control.silence(call.what, control.ranks(inside_node))

    # On the watchdog's thread

    def check_guesses(self) -> None:
        if self._watched != self._calls:
            self._watched, self._since = self._calls, time.monotonic()
            self._is_finished = self._has_posted = False
        elif departure := self._departure:
            self._since = time.monotonic()  # the agreement keeps its own time
            # The wait has lasted since the last look, so peers may have gone ahead on a guess.
            if not self._has_posted:
                self._store.append(departure[0], b"%d " % departure[1])
            self._has_posted = True
        elif not self._is_finished and self._control_lock.acquire(blocking=False):
            try:
                self._is_finished = not self._queue.is_busy()
                if not self._is_finished and self._watched == self._calls:
                    self._look_for_trouble()
            except RankError as error:
                self._queue.fail(error)  # under the lock, so that `_launch` finds the real cause
                raise
            finally:
                self._control_lock.release()
        elif not self._is_finished and self._queue.is_device_busy():
            self._give_up_if_due()  # the job that holds the lock may be waiting for the device
        else:
            self._since = time.monotonic()

    def _look_for_trouble(self) -> None:
        assert self._latest is not None
        control = self._latest[0]
        for history in (*self._nodes, self._everyone):
            departures = map(int, self._store.get(_key(history)).split())
            if any(position < history.length for position in departures):
                # A peer left the routine at an earlier call. Join its agreement, which fails, so
                # that every rank gets the same error.
                control.agree(self._latest[1].what, 0, history.ranks, history)
        self._give_up_if_due()

    def _give_up_if_due(self) -> None:
        """See Note [NCCL waits in silence]."""
        assert self._latest is not None
        if failure := self._store.get(_FAILURE_KEY):
            raise RankError(failure.decode())
        if time.monotonic() - self._since > self._latest[0].timeout_seconds:
            raise self._silence()


@functools.cache
def _is_within(inner: Ranks, outer: Ranks) -> bool:
    return set(inner) <= set(outer)


def _key(history: History) -> str:
    return f"departures from {history.ranks} since {history.agreed}"
