"""Ending the wait for ranks that have gone past a call, and will never make it.

Note [The lookout]
A script may call on rank 0 alone what needs all ranks. If the others go on to another call of
zeropp's, all disagree at once. But often they go on to a barrier of the script's own, where they
wait for rank 0 as it waits for them. So a thread on each rank keeps a lookout. A rank whose
agreement drags on says so in the job's store, with how many collectives the script has made there.
A rank that has made more, and is stuck in the last, has passed that point. Its lookout joins the
agreement in its name, and so fails it. A rank that is only slow is never stuck further on.
"""

import atexit
import contextlib
import itertools
import json
import math
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from zeropp import log, torch_private
from zeropp.comm.collective import Action
from zeropp.comm.control import Control, Presence
from zeropp.comm.lane import Lane
from zeropp.errors import RankError
from zeropp.plan.grid import Ranks

_LOOK_SECONDS = 2.0
_TORCH_DISTRIBUTED = dist.distributed_c10d.__file__
# gloo counts sends too. So in a call that one rank can finish long before another, such as a
# broadcast, a higher count would prove nothing.
_MEETINGS = {"barrier", "monitored_barrier", "all_reduce", "all_gather", "destroy_process_group"}


class _Claim(NamedTuple):
    collectives: float  # that the waiting rank has made
    ranks_per_node: int  # which decides the rounds of the agreement
    serial: list[int]  # changes at each look, for as long as the rank waits


class Lookout:
    def __init__(
        self, name: str, presence: Presence, lane: Lane, control: Callable[[int, float], Control]
    ) -> None:
        self._presence, self._lane, self._make_control = presence, lane, control
        self._store: Any = dist.PrefixStore(f"zeropp/{name}", torch_private.default_store())
        self._group, self._rank = dist.group.WORLD, dist.get_rank()
        self._script = threading.get_ident()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="zeropp-lookout", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closed.set()
        self._thread.join(_LOOK_SECONDS)

    def _watch(self) -> None:
        before = None
        heard: dict[Ranks, _Claim] = {}
        # The store dies with the rank that hosts it, and some backends count no collectives.
        with contextlib.suppress(RuntimeError):
            for look in itertools.count():
                ended = self._closed.wait(_LOOK_SECONDS) or dist.group.WORLD is not self._group
                if ended or self._lane.failure:
                    return
                presence, stuck = self._presence, self._stuck_in()
                now, latest = (presence.agreements, presence.waiting_for, stuck), presence.latest
                if now != before or latest is None:
                    heard = {}
                elif ranks := presence.waiting_for:
                    claim = _Claim(self._collectives(), latest.ranks_per_node, [self._rank, look])
                    self._store.set(_key(ranks), json.dumps(claim))
                elif stuck and not self._lane.has_jobs():
                    self._answer(stuck, latest, heard)
                before = now

    def _collectives(self) -> float:
        ending = self._stuck_in() == "destroy_process_group"
        return math.inf if ending else torch_private.collectives_made(self._group)

    def _stuck_in(self) -> str | None:
        """The script's call, if that is one which no rank can finish before all have made it."""
        innermost = sys._current_frames().get(self._script)
        for frame, _ in traceback.walk_stack(innermost) if innermost else ():
            if frame.f_code.co_filename == _TORCH_DISTRIBUTED:
                of_all = frame.f_locals.get("group") in (None, self._group)
                return (
                    frame.f_code.co_name if of_all and frame.f_code.co_name in _MEETINGS else None
                )
        return None

    def _answer(self, stuck: str, latest: Control, heard: dict[Ranks, _Claim]) -> None:
        for ranks in self._presence.met | {latest.ranks(inside_node=True)}:
            if not self._store.check([_key(ranks)]):
                continue
            claim = _Claim(*json.loads(self._store.get(_key(ranks))))
            is_fresh, heard[ranks] = heard.get(ranks, claim) != claim, claim
            if is_fresh and claim.collectives < self._collectives() and self._stuck_in() == stuck:
                control = self._make_control(claim.ranks_per_node, latest.timeout_seconds)
                try:
                    control.agree(Action.SCRIPTS_OWN(stuck), ranks=ranks)
                except RankError as error:
                    log.logger.error(str(error))  # the script is in no call that could raise it
                    self._lane.fail(error)
                    return


def _key(ranks: Ranks) -> str:
    return f"waiting for {ranks}"
