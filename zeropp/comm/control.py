"""The host-side channel on which ranks check that they are about to do the same thing.

Note [Agree first]
Every collective follows `agree`, which compares a hash of what each rank means to do. A mismatch
is then an error on every rank that says what each wanted, rather than a hang, an abort inside
the backend, or two buffers of one size swapped unnoticed.
"""

import contextlib
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from zeropp.comm.lane import Lane
from zeropp.errors import RankError

DEFAULT_TIMEOUT_SECONDS = 600.0
_REPORT_SECONDS = 2.0
_AGREE_TAG, _DATA_TAG = 1, 2

_DISAGREE = (
    "Ranks disagree on what to do next:\n{}\nEvery rank must make the same calls in the same "
    "order: forward, backward, step, saving, loading and gathering. At stage 3 they must also run "
    "the same units the same number of times, so generate with synced_gpus=True, and mark a module "
    "inside which ranks branch with zeropp.utils.set_z3_leaf_modules."
)
_SILENT = (
    "A rank stopped answering:\n{}\nEither it died (see its log), or it skipped a call that every "
    "rank must make (saving, loading, gathering, or a forward at stage 3). If it is only slow, "
    "raise zeropp.timeout_seconds in the config (now {:g}), or call engine.set_timeout."
)


@contextlib.contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Threads started in here do not preempt others when they wake.

    gloo's socket thread spins on a lock that a sender holds. If it has preempted that very
    sender, as it does when cores are few, it burns its whole time slice.
    """
    changed = False
    with contextlib.suppress(OSError):  # some sandboxes refuse, which only costs latency
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class Control:
    """Point-to-point messages between hosts, over a gloo group of our own."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.timeout_seconds = DEFAULT_TIMEOUT_SECONDS
        self.ranks_per_node = self.size
        self._doing, self._involved = "start", range(self.size)
        if self.size > 1:
            try:
                with _new_threads_wait_their_turn():
                    self.group = dist.new_group(backend="gloo")
            except RuntimeError as error:
                raise RankError(
                    "The ranks could not connect to each other. Check that all of them reach "
                    "zeropp.initialize, and set GLOO_SOCKET_IFNAME to the network interface "
                    "that joins the nodes."
                ) from error
            store = dist.distributed_c10d._get_default_store()
            self._reports = dist.PrefixStore(f"zeropp/{self.group.group_name}", store)

    def agree(self, what: str, flag: bool = False, among: int | None = None) -> bool:
        """Check that the ranks are all about to `what`; returns whether any of them set `flag`.

        If `what` involves only `among` neighbours inside a node, other nodes are not asked.
        """
        if self._lane.mishaps:  # a job that failed on some ranks only has left them out of step
            what += f", after {self._lane.mishaps} failed transfers"
        inner = self.ranks_per_node
        first = self.rank - self.rank % inner
        circles = [range(first, first + inner), range(self.rank % inner, self.size, inner)]
        self._doing, self._involved = what, range(self.size)
        if among is not None and inner % among == 0:
            circles, self._involved = circles[:1], circles[0]
        digest = int.from_bytes(hashlib.blake2b(what.encode(), digest_size=7).digest(), "little")
        known = [digest, -digest, int(flag)]
        for circle in circles:
            known = self._maxima(known, circle)
        if known[0] != -known[1]:
            raise RankError(_DISAGREE.format(self._report()))
        return bool(known[2])

    def _maxima(self, known: list[int], circle: range) -> list[int]:
        place, distance = circle.index(self.rank), 1
        while distance < len(circle):  # each round doubles the ranks heard from
            said = torch.tensor(known, device="cpu")
            heard = torch.empty_like(said)
            to, source = circle[(place + distance) % len(circle)], circle[place - distance]
            self.exchange([(to, said)], [(source, heard)], _AGREE_TAG)
            known = list(map(max, known, heard.tolist()))
            distance *= 2
        return known

    def exchange(
        self,
        sends: Iterable[tuple[int, Tensor]],
        receives: Iterable[tuple[int, Tensor]],
        tag: int = _DATA_TAG,
    ) -> None:
        """Send and receive host tensors in place, each paired with its rank."""
        try:
            pending = [self.group.recv([tensor], rank, tag) for rank, tensor in receives]
            pending += [self.group.send([tensor], rank, tag) for rank, tensor in sends]
            for work in pending:
                work.wait(timedelta(seconds=self.timeout_seconds))
        except RuntimeError as error:
            raise RankError(_SILENT.format(self._report(), self.timeout_seconds)) from error

    def _report(self) -> str:
        """What each rank was waiting for. It goes through the store: the group may be broken."""
        doing = {self.rank: self._doing}
        with contextlib.suppress(RuntimeError):  # the store can die with the rank that hosts it
            self._reports.set(str(self.rank), self._doing)
            deadline = time.monotonic() + _REPORT_SECONDS
            while len(doing) < len(self._involved) and time.monotonic() < deadline:
                time.sleep(0.02)
                for rank in set(self._involved) - set(doing):
                    if self._reports.check([str(rank)]):
                        doing[rank] = self._reports.get(str(rank)).decode()
            time.sleep(0.2)  # lets the others read before the store's host exits
        ranks_by_state = defaultdict(list)
        for rank in self._involved:
            state = (
                f"waiting to {doing[rank]}" if rank in doing else "gone, or not in a zeropp call"
            )
            ranks_by_state[state].append(rank)
        return "\n".join(f"  {_name(ranks)}: {state}" for state, ranks in ranks_by_state.items())


def _name(ranks: list[int], most: int = 8) -> str:
    rest = f" and {len(ranks) - most} more" if len(ranks) > most else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:most]))}{rest}"
