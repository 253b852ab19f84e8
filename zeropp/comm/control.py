"""The host-side channel on which ranks check that they are about to do the same thing.

Note [Agree first]
Every collective follows `agree`, which compares a hash of what each rank means to do. A mismatch
is then an error on every rank that says what each wanted, rather than a hang, an abort inside
the backend, or two buffers of one size swapped unnoticed. Note [Agree once] has the exception.

Note [Few sockets]
Everything here is point to point, in rounds that double the ranks heard from: first around the
node, then among the ranks with the same local rank. So a rank talks to about 2 log2(ranks) others,
and gloo, which is told to connect lazily, opens no socket to the rest. Ranks of one host talk
through shared memory instead.
"""

import contextlib
import copy
import functools
import hashlib
import os
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from zeropp.comm.collective import Action, Collective
from zeropp.comm.deadline import first_line, if_only_slow, within
from zeropp.comm.history import History
from zeropp.comm.report import report_ranks
from zeropp.comm.shared_memory import SharedMemory
from zeropp.errors import RankError
from zeropp.plan.grid import Ranks, as_ranks

Value = TypeVar("Value")

Messages = Sequence[tuple[int, Any]]  # each a rank, and a host tensor or a bytearray

_VOTE, _LENGTH = struct.Struct("5q"), struct.Struct("q")
_NEVER = 2**62
_AGREE_TAG, _DATA_TAG, _OBJECT_TAG, _HANG_UP_TAG, FIRST_FREE_TAG = range(1, 6)
_LAZY_CONNECTIONS = "TORCH_GLOO_LAZY_INIT"

_DISAGREE = (
    "Ranks disagree on what to do next:\n{}\nEvery rank must make these calls, in the same order "
    "and on the same engine: backward, step, saving and loading a checkpoint, and edits of sharded "
    "weights. Forwards and reads may differ."
)
_SILENT = (
    "A rank stopped answering:\n{}\nEither it died (see its log), or it skipped a call that every "
    "rank must make (backward, step, saving or loading a checkpoint, or an edit). If it is only "
    "slow, raise zeropp.timeout_seconds in the config (now {:g}), or call engine.set_timeout."
)
_UNCONNECTED = (
    "The ranks could not connect to each other: {}\nCheck that all of them reach zeropp.initialize "
    "or zero.Init, and set GLOO_SOCKET_IFNAME to the network interface that joins the nodes. {}"
)


def connect_within(seconds: float, connect: Callable[[], Value]) -> Value:
    """Make a call that starts a backend or opens gloo's sockets, or raise `RankError` in time."""
    try:
        return within(seconds, connect)
    except RuntimeError as error:
        raise RankError(_UNCONNECTED.format(first_line(error), if_only_slow(seconds))) from error


def new_host_group(timeout_seconds: float) -> Any:
    """Return a gloo process group of all ranks, which connect when they first talk. Collective."""
    if dist.get_world_size() == 1:
        return None
    # Engines with other timeouts will connect through this process group, so give it a long one.
    longest = max(timedelta(seconds=timeout_seconds), dist.default_pg_timeout)

    def make() -> Any:
        with _new_threads_wait_their_turn():
            return dist.new_group(backend="gloo", timeout=longest)

    with _connecting_lazily():
        return connect_within(timeout_seconds, make)


@contextlib.contextmanager
def _connecting_lazily() -> Iterator[None]:
    """torch reads this option only from the environment. Restore it for the user's own groups."""
    before = os.environ.get(_LAZY_CONNECTIONS)
    os.environ[_LAZY_CONNECTIONS] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_LAZY_CONNECTIONS]
        else:
            os.environ[_LAZY_CONNECTIONS] = before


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


@dataclass
class Presence:
    """The state of this rank's agreements, which `Control.agree` keeps for the watchdog to read."""

    latest: "Control | None" = None
    agreements: int = 0
    waiting_for: Ranks | None = None
    met: set[Ranks] = field(default_factory=set)  # every set of ranks that it has agreed with


class Control:
    """Messages between the ranks' CPUs. Each mesh has its own channel, and so its own timeout.

    Two engines may name their collectives alike, so ranks also agree on the mesh's `number`.
    """

    def __init__(
        self,
        group: Any,
        ranks_per_node: int,
        timeout_seconds: float,
        number: int = 0,
        shared_memory: SharedMemory | None = None,
        presence: Presence | None = None,
    ) -> None:
        self.presence = presence or Presence()
        self._group, self.timeout_seconds, self.number = group, timeout_seconds, number
        self.ranks_per_node, self._shared_memory = ranks_per_node, shared_memory
        # Ask the process group, not torch's globals: the watchdog may build a `Control` while the
        # script is in `destroy_process_group`.
        self.rank: int = group.rank() if group else 0
        size: int = group.size() if group else 1
        self.has_peers, local_rank = size > 1, self.rank % ranks_per_node
        self._everyone: Ranks = range(size)
        self._node: Ranks = range(self.rank - local_rank, self.rank - local_rank + ranks_per_node)
        same_local_rank = range(local_rank, size, ranks_per_node)
        in_node = _doubling_rounds(self._node, self.rank)
        self._across_nodes = _doubling_rounds(same_local_rank, self.rank)
        self._rounds = in_node + self._across_nodes
        self._vetoes: list[Any] = []  # messages that may never be read, and must stay alive
        # For the report, if an exchange fails: what was last agreed on, and by which ranks.
        self.doing = Action.START()
        self._involved: Ranks = self._everyone

    def ranks(self, inside_node: bool = False) -> Ranks:
        return self._node if inside_node else self._everyone

    def within(self, ranks: Ranks, ranks_per_node: int) -> "Control":
        """Return a channel among `ranks` only. Each `ranks_per_node` of them share a node."""
        inner, place = copy.copy(self), ranks.index(self.rank)
        inner._everyone = inner._involved = ranks
        inner.ranks_per_node, first = ranks_per_node, place - place % ranks_per_node
        inner._node = as_ranks(ranks[first : first + ranks_per_node])
        inner._rounds, inner._across_nodes = _doubling_rounds(ranks, self.rank), []
        return inner

    def connect(self, others: Iterable[int] = ()) -> None:
        """Open the sockets to this rank's partners in the rounds, and to `others`.

        Each of `others` must list this rank too. gloo would open the sockets at first use, but it
        connects under the process group's timeout rather than ours, and a fault in the network
        should show before training starts.
        """
        peers = sorted({*others, *(rank for partners in self._rounds for rank in partners)})
        sends, receives = ([(peer, bytearray(1)) for peer in peers] for _ in range(2))
        connect_within(
            self.timeout_seconds, lambda: self._wait(self._post(sends, receives, _DATA_TAG))
        )

    def agree(
        self,
        what: Collective,
        flags: int = 0,
        ranks: Ranks | None = None,
        history: History | None = None,
    ) -> int:
        """Check that `ranks` are all about to do `what`. Return the bitwise OR of their `flags`.

        With a `history`, they must also have recorded the same number of calls in it.
        """
        self.doing, self._involved = what, ranks or self._everyone
        everyone, position = self._involved == self._everyone, history.length if history else 0
        hashed = hashlib.blake2b(b"%d %d " % (self.number, position) + what.encode(), digest_size=7)
        lowest = highest = int.from_bytes(hashed.digest(), "little")
        # Ranks also find the earliest position that any is at, so that an error names the call
        # where they parted. A node's history and the job's count differently, so each has a field.
        reached = position if history else _NEVER
        in_job, in_node = (reached, _NEVER) if everyone else (_NEVER, reached)
        heard = bytearray(_VOTE.size)
        presence = self.presence
        presence.latest, presence.waiting_for = self, self._involved
        presence.agreements += 1
        presence.met.add(self._involved)
        for to, source in self._rounds if everyone else _doubling_rounds(self._involved, self.rank):
            said = bytearray(_VOTE.pack(lowest, highest, in_job, in_node, flags))
            self.exchange([(to, said)], [(source, heard)], _AGREE_TAG)
            vote = _VOTE.unpack(heard)
            lowest, highest, flags = min(lowest, vote[0]), max(highest, vote[1]), flags | vote[4]
            in_job, in_node = min(in_job, vote[2]), min(in_node, vote[3])
        presence.waiting_for = None
        if lowest != highest:
            if not everyone:
                self._veto_across_nodes()
            if parting := history and history.at(in_job if everyone else in_node):
                self.doing = parting.what
            raise RankError(_DISAGREE.format(self._report()))
        return flags

    def _veto_across_nodes(self) -> None:
        """This node's ranks disagree, so fail the other nodes' present or next agreement too."""
        veto = _VOTE.pack(0, 1, _NEVER, _NEVER, 0)
        shared = self._shared_memory
        with contextlib.suppress(RuntimeError):  # the other ranks may be dead
            for to, source in self._across_nodes:
                sends, receives = [(to, bytearray(veto))], [(source, bytearray(veto))]
                # A simulated node may be on this host. Its ring has room, so this does not block.
                if shared and to in shared.ranks:
                    shared.transfer(sends, [], _AGREE_TAG, self.timeout_seconds)
                    sends = []
                self._vetoes += self._post(sends, receives, _AGREE_TAG)

    def all_reduce_object(self, value: Value, merge: Callable[[Value, Value], Value]) -> Value:
        """Merge every rank's `value`. Some arrive twice, so `merge` must be a union, not a sum."""
        for to, source in self._rounds:
            said, length = bytearray(pickle.dumps(value)), bytearray(_LENGTH.size)
            own_length = bytearray(_LENGTH.pack(len(said)))
            self.exchange([(to, own_length)], [(source, length)], _OBJECT_TAG)
            heard = bytearray(*_LENGTH.unpack(length))
            self.exchange([(to, said)], [(source, heard)], _OBJECT_TAG)
            value = merge(value, pickle.loads(heard))
        return value

    def all_gather_object(self, value: Value) -> list[Value]:
        """Return every rank's `value`, in the order of ranks."""
        by_rank = self.all_reduce_object({self.rank: value}, lambda ours, theirs: theirs | ours)
        return [by_rank[rank] for rank in self._everyone]

    def exchange(
        self, sends: Messages, receives: Messages, tag: int = _DATA_TAG, by_network: bool = False
    ) -> None:
        """Send and receive in place, through shared memory where a rank is on this host."""
        shared = None if by_network else self._shared_memory
        near = shared.ranks if shared else ()
        far_sends = [each for each in sends if each[0] not in near]
        far_receives = [each for each in receives if each[0] not in near]
        try:
            pending = self._post(far_sends, far_receives, tag)
            if shared:
                if pending:
                    sends = [each for each in sends if each[0] in near]
                    receives = [each for each in receives if each[0] in near]
                shared.transfer(sends, receives, tag, self.timeout_seconds)
            self._wait(pending)
        except RuntimeError as error:
            raise self.silence(self.doing, self._involved) from error

    def silence(self, doing: Collective, involved: Ranks) -> RankError:
        """Return the error for a wait in vain, with what each `involved` rank was doing."""
        self.doing, self._involved = doing, involved
        return RankError(_SILENT.format(self._report(), self.timeout_seconds))

    def hang_up(self, why: str) -> None:
        """Close this rank's connections, so that all exchanges with it fail, and report `why`."""
        if self._shared_memory:
            self._shared_memory.close()
        with contextlib.suppress(RuntimeError):  # gloo closes every socket when a wait times out
            unsent = self._post([], [(self._rounds[0][1], bytearray(1))], _HANG_UP_TAG)
            unsent[0].wait(timedelta(milliseconds=1))
        self.doing = Action.STOP(why)
        self._report()

    def _post(self, sends: Messages, receives: Messages, tag: int) -> list[Any]:
        pending = [self._group.recv([_as_tensor(data)], rank, tag) for rank, data in receives]
        return pending + [self._group.send([_as_tensor(data)], rank, tag) for rank, data in sends]

    def _wait(self, pending: list[Any]) -> None:
        for work in pending:
            work.wait(timedelta(seconds=self.timeout_seconds))

    def _report(self) -> str:
        return report_ranks(self._group, self.doing, self._involved)


def _as_tensor(data: Tensor | bytearray) -> Tensor:
    return data if isinstance(data, Tensor) else torch.frombuffer(data, dtype=torch.uint8)


@functools.cache
def _doubling_rounds(circle: Ranks, rank: int) -> list[tuple[int, int]]:
    """Return each round's (destination, source), after which `rank` has heard from all `circle`."""
    place = circle.index(rank)
    distances = [2**power for power in range((len(circle) - 1).bit_length())]
    return [(circle[(place + far) % len(circle)], circle[place - far]) for far in distances]
