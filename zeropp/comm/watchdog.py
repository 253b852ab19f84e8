"""A look each second, on the server's thread, at whether this rank is stuck for good.

It looks for two kinds of trouble. One is a collective that was launched on a guess and will never
finish: see Note [Agree once]. The other is a call that the other ranks have gone past.

Note [Ranks that went past a call]
A script may call on rank 0 alone what needs all ranks. If the others go on to another call of
zeropp's, all disagree at once. But often they go on to a barrier of the script's own, where they
wait for rank 0 as it waits for them. So a rank whose agreement drags on says so in the job's store,
with how many collectives its script has made on the default process group. A rank that has made
more, and is stuck in the last, has passed that point. Its watchdog joins the agreement in its name,
and so fails it. A rank that is only slow is never stuck further on.
"""

import asyncio
import itertools
import json
import math
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

from zeropp import log
from zeropp.comm.agreement import Agreement
from zeropp.comm.collective import Action
from zeropp.comm.control import Control, Presence
from zeropp.comm.job_queue import JobQueue
from zeropp.comm.job_store import JobStore
from zeropp.comm.script import Script
from zeropp.errors import RankError
from zeropp.plan.grid import Ranks

_LOOK_SECONDS = 1.0
# The calls that no rank can finish before all have made them. gloo counts sends too, so in a call
# that one rank can finish long before another, such as a broadcast, a higher count proves nothing.
_MEETINGS = {"barrier", "monitored_barrier", "all_reduce", "all_gather", "destroy_process_group"}


class _Claim(NamedTuple):
    """What a rank posts in the job's store while its agreement drags on."""

    collectives: float  # how many its script has made
    ranks_per_node: int  # which decides the rounds of the agreement
    serial: list[int]  # changes at each look, for as long as the rank waits


class Watchdog:
    def __init__(
        self,
        store: JobStore,
        agreement: Agreement,
        presence: Presence,
        queue: JobQueue,
        script: Script,
        control: Callable[[int, float], Control],
    ) -> None:
        self._store, self._agreement, self._presence = store, agreement, presence
        self._queue, self._make_control = queue, control
        self._script, self._rank = script, dist.get_rank()
        self._seen: object = None  # how things stood at the last look
        self._heard: dict[Ranks, _Claim] = {}

    async def watch(self) -> None:
        """Keep looking, until the queue has failed."""
        for look in itertools.count():
            await asyncio.sleep(_LOOK_SECONDS)
            if self._queue.failure:
                return
            try:
                self._agreement.check_guesses()
                if not self._script.has_left:
                    self._check_passed_calls(look)
            except RankError as error:
                log.logger.error(str(error))  # the script is in no call that could raise it
                self._queue.fail(error)
            except RuntimeError:  # the script may be destroying the process group just now
                continue

    def _check_passed_calls(self, look: int) -> None:
        """See Note [Ranks that went past a call]."""
        presence, stuck = self._presence, self._stuck_in()
        before, self._seen = self._seen, (presence.agreements, presence.waiting_for, stuck)
        if self._seen != before or (latest := presence.latest) is None:
            self._heard = {}
        elif ranks := presence.waiting_for:
            claim = _Claim(self._collectives(), latest.ranks_per_node, [self._rank, look])
            self._store.set(_key(ranks), json.dumps(claim))
        elif stuck and not self._queue.has_jobs():
            for ranks in presence.met | {latest.ranks(inside_node=True)}:
                self._answer(ranks, stuck, latest.timeout_seconds)

    def _collectives(self) -> float:
        ending = self._stuck_in() == "destroy_process_group"
        script = self._script
        return math.inf if ending and script.is_calling_on_all_ranks() else script.collectives()

    def _stuck_in(self) -> str | None:
        """Return the name of the call in `_MEETINGS` that the script is in."""
        name = self._script.call()
        return name if name in _MEETINGS else None

    def _answer(self, ranks: Ranks, stuck: str, timeout_seconds: float) -> None:
        """Raise if one of `ranks` is still waiting at a call that this rank has passed."""
        if not (text := self._store.get(_key(ranks))):
            return
        claim = _Claim(*json.loads(text))
        is_fresh, self._heard[ranks] = self._heard.get(ranks, claim) != claim, claim
        is_past = is_fresh and claim.collectives < self._collectives() and self._stuck_in() == stuck
        if is_past and self._script.is_calling_on_all_ranks():
            control = self._make_control(claim.ranks_per_node, timeout_seconds)
            control.agree(Action.SCRIPTS_OWN(stuck), ranks=ranks)


def _key(ranks: Ranks) -> str:
    return f"waiting for {ranks}"
