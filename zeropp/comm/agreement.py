"""When ranks must agree before a collective: each time, or only until it has become routine.

Note [Agree once]
On NCCL the training thread itself launches collectives, and an exchange between hosts before each
would starve the GPU. So a routine call is launched at once if it is the one that the `History`
expects. A rank that wants anything else launches nothing, and waits to agree. If all depart alike,
as for an evaluation, they agree and go on. Otherwise the ones that went ahead are stuck in a
collective that will never finish, and a sentry thread on each answers for it from the history. All
then raise and abort their communicators, and no two mismatched collectives were ever launched.
An aborted collective leaves anything in its output, so ranks agree again before a script is given
what came of a guess: at the end of each forward and backward.

Nodes may differ in the calls that stay inside them. So a node has a history of all its calls, and
the job one of those that cross nodes. Such a call must get past both.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from zeropp import log, torch_private
from zeropp.comm.control import Control
from zeropp.comm.deadline import within
from zeropp.comm.history import Call, History
from zeropp.comm.lane import StreamLane
from zeropp.errors import RankError
from zeropp.plan.grid import Ranks

# A bit for each part of a job that is wanted. The job is given the parts that any rank wants.
Parts = int
ALL_PARTS = -1
PartialJob = Callable[[Parts], Any]

_LOOK_SECONDS = 1.0  # how often a rank that is stuck asks the job's store
_STORE_SECONDS = 2.0


class Agreement:
    """Ranks agree on every call. A lane that has its own thread can afford that."""

    def carry_out(
        self, control: Control, call: Call, inside_node: bool, wanted: Parts, job: PartialJob
    ) -> Any:
        """Inside a lane job. If no rank wants any part of `job`, it is skipped."""
        wanted = control.agree(call.what, wanted, control.ranks(inside_node))
        return job(wanted) if wanted else None

    def add_node(self, node: Ranks) -> None:
        """From now on there may be calls that stay inside `node`. Collective."""

    def take_guessed(self) -> Ranks:
        """The most ranks with which a call was launched on a guess, since this was last asked."""
        return range(0)

    def relearn(self) -> None:
        """Agree on each routine call once more, as some may no longer be needed. Collective."""

    def close(self) -> None:
        """Give back what it holds of the process."""


class LearntAgreement(Agreement):
    """See Note [Agree once]."""

    def __init__(self, lane: StreamLane, device: torch.device, name: str) -> None:
        self._lane, self._device = lane, device
        self._store: Any = dist.PrefixStore(f"zeropp/{name}", torch_private.default_store())
        self._everyone = History(range(dist.get_world_size()))
        self._nodes: list[History] = []  # smallest first; engines may be told different sizes
        self._talking = threading.RLock()  # held by whichever thread speaks for this rank
        self._latest: tuple[Control, Call, bool] | None = None
        self._calls = 0
        self._guessed: Ranks = range(0)
        self._departure: tuple[str, int] | None = None  # for the sentry to post, if it drags on
        self._closed = threading.Event()
        self._sentry = threading.Thread(target=self._watch, name="zeropp-sentry", daemon=True)
        self._sentry.start()

    def add_node(self, node: Ranks) -> None:
        if len(node) > 1 and all(each.ranks != node for each in (*self._nodes, self._everyone)):
            self._nodes = sorted([*self._nodes, History(node)], key=lambda each: len(each.ranks))

    def take_guessed(self) -> Ranks:
        guessed, self._guessed = self._guessed, range(0)
        return guessed

    def relearn(self) -> None:
        for history in (*self._nodes, self._everyone):
            history.forget()

    def close(self) -> None:
        self._closed.set()
        self._sentry.join(_STORE_SECONDS)

    # On the thread that trains

    def carry_out(
        self, control: Control, call: Call, inside_node: bool, wanted: Parts, job: PartialJob
    ) -> Any:
        ranks = control.ranks(inside_node)
        if len(ranks) == 1:
            return job(wanted) if wanted else None
        with self._talking:
            if self._lane.failure:
                raise self._lane.failure
            self._latest, self._calls = (control, call, inside_node), self._calls + 1
            wanted = self._check(control, call, ranks, wanted)
            if not call.routine:  # it may talk to other hosts, so the sentry must not
                return self._launch(job, wanted)
        return self._launch(job, wanted)

    def _launch(self, job: PartialJob, wanted: Parts) -> Any:
        try:
            return job(wanted) if wanted else None
        except dist.DistBackendError as error:
            with self._talking:  # the sentry may be the cause, and then knows the real one
                raise self._lane.failure or self._silence() from error

    def _check(self, control: Control, call: Call, ranks: Ranks, wanted: Parts) -> Parts:
        own = self._everyone
        for node in self._nodes:
            if node.ranks == ranks:
                own = node
            elif _is_within(node.ranks, ranks):
                self._pass(node, control, call._replace(routine=True), ALL_PARTS)
        return self._pass(own, control, call, wanted)

    def _pass(self, history: History, control: Control, call: Call, wanted: Parts) -> Parts:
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

    # On the sentry's thread

    def _watch(self) -> None:
        torch.cuda.set_device(self._device)
        calls, since, finished, posted = 0, time.monotonic(), True, False
        while not (self._closed.wait(_LOOK_SECONDS) or self._lane.failure):
            if calls != self._calls:
                calls, since, finished, posted = self._calls, time.monotonic(), False, False
            elif departure := self._departure:
                posted = posted or self._post(*departure)
            elif not finished and self._talking.acquire(blocking=False):
                try:
                    finished = not self._lane.is_busy()
                    if not finished and calls == self._calls:
                        self._look_for_trouble(time.monotonic() - since)
                except RankError as error:
                    log.logger.error(str(error))  # the script may be stuck in a call of its own
                    self._lane.fail(error)
                finally:
                    self._talking.release()

    def _post(self, key: str, position: int) -> bool:
        with contextlib.suppress(RuntimeError):  # the store dies with the rank that hosts it
            within(_STORE_SECONDS, lambda: self._store.append(key, f"{position} "))
        return True

    def _look_for_trouble(self, seconds_stuck: float) -> None:
        assert self._latest is not None
        control = self._latest[0]
        for history in (*self._nodes, self._everyone):
            if any(position < history.length for position in self._departures(history)):
                # Its position is not that of the rank that departed, so this can only raise.
                control.agree(self._latest[1].what, 0, history.ranks, history)
        if seconds_stuck > control.timeout_seconds:
            raise self._silence()

    def _departures(self, history: History) -> list[int]:
        """Where ranks that have left the routine are waiting."""

        def read(key: str = _key(history)) -> list[int]:
            return list(map(int, self._store.get(key).split())) if self._store.check([key]) else []

        with contextlib.suppress(RuntimeError):
            return within(_STORE_SECONDS, read)
        return []


@functools.cache
def _is_within(inner: Ranks, outer: Ranks) -> bool:
    return set(inner) <= set(outer)


def _key(history: History) -> str:
    return f"departures from {history.ranks} since {history.agreed}"
