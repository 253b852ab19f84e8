"""Finding out whether all ranks have come to a call that each could also make alone.

Note [Together or alone]
A read is quickest as a collective, but one rank alone may want it. So the caller holds a ballot.
Votes are summed up a tree of the ranks' servers, and the sum comes back down. If all ranks come in
time, that is the only message, and it takes the place of the collective's agreement.

Otherwise a caller hurries the ballot, and the server of each absent rank votes for it, by saying
where its script is. The caller goes alone if some rank has provably gone past: it has begun a later
collective of ours or of the script's, or is waiting at a call that has precedence. If the others
may only be slow, it votes again until its patience runs out. It then has none until the ranks next
meet, so a run of lone reads is quick. Every rank votes once in each ballot, so all see the same
sum, and either all go on together or none does.

The end of the script is such a call, with the highest order: see Note [Staying to the end].
"""

import asyncio
import concurrent.futures
import contextlib
import hashlib
import json
import math
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

from zeropp.comm.collective import Collective
from zeropp.comm.script import Script
from zeropp.comm.server import Server, as_line, hang_up, until_connection_ends
from zeropp.comm.tally import Party, Tally, Verdict, is_passed, judge
from zeropp.plan.grid import Ranks

LAST_ORDER = 1 << 30  # that of a rank which has nothing left to do

_FAN_OUT = 8
_FIRST_HOLD, _LONGEST_HOLD = 0.02, 0.25  # seconds that a caller waits before it hurries a ballot
_PATIENCE = 2.0  # seconds, for each rank that is waiting
_LOOK_SECONDS = 0.2
_BUSY_SECONDS = 1.0  # after a pull, for which a rank counts as still at work on its lone call


class Unanswered(Exception):
    """A rank has died, or has not come within the timeout."""


@dataclass
class _Caller:
    circle: "_Circle"
    digest: str
    order: int
    flags: int
    patient: bool
    patience: float
    doubt: float  # the same, while some rank seems to be blocked in a collective of the script's
    longest: float  # the most that the party may wait before it goes alone
    hold: float
    collectives: int  # of the script's own, since the ranks last went on together
    came: float = field(default_factory=time.monotonic)
    heard: float = field(default_factory=time.monotonic)  # when the wait last made sense
    calm: float = field(default_factory=time.monotonic)  # when no rank last seemed to be blocked
    outcome: concurrent.futures.Future[int | None] = field(
        default_factory=concurrent.futures.Future
    )


class _Circle:
    """A set of ranks that hold ballots, and this rank's edges in their tree."""

    def __init__(self, ranks: Ranks, rank: int, collectives: int) -> None:
        self.ranks, self.name = ranks, name_of(ranks)
        place = ranks.index(rank)
        self.parent = ranks[(place - 1) // _FAN_OUT] if place else None
        self.children = list(ranks[place * _FAN_OUT + 1 :][:_FAN_OUT])
        self.writers: dict[int, asyncio.StreamWriter] = {}
        self.unsent: dict[int, list[bytes]] = {}  # to neighbours that have yet to connect
        self.collectives = collectives  # the script's count when the ranks last went on together
        self.alone_at: tuple[int, int] | None = None  # where this rank last went alone
        self.lone_calls: tuple[str, ...] = ()  # the digests of the last few calls there
        self.spent = 0.0  # the longest patience that has run out there
        self.dropped: set[str] = set()  # by this rank, but perhaps not by all
        self.is_broken = False
        self.latest: Tally | None = None
        self.number = 0  # of the ballot in progress, which the fields below describe
        self.tallies: list[Tally] = []
        self.is_hurried = self.has_voted = False
        self.voter: _Caller | None = None  # for whom this rank has voted
        self.timer: asyncio.TimerHandle | None = None

    @property
    def neighbours(self) -> list[int]:
        return self.children if self.parent is None else [self.parent, *self.children]

    def send(self, ranks: list[int], *message: object) -> None:
        line = as_line(*message)
        for rank in ranks:
            if (writer := self.writers.get(rank)) is None:
                self.unsent.setdefault(rank, []).append(line)
            elif not writer.is_closing():
                writer.write(line)


def name_of(ranks: Ranks) -> str:
    return f"{ranks[0]}+{zlib.crc32(str(list(ranks)).encode()):x}"


class Ballots:
    """See Note [Together or alone]."""

    def __init__(self, server: Server, script: Script, rank: int) -> None:
        self._server, self._script, self._rank = server, script, rank
        self._circles: dict[Ranks, _Circle] = {}
        self.positions: dict[str, int] = {}  # the collectives begun with each set of ranks, by name
        self._caller: _Caller | None = None
        self._unheard: dict[str, int] = {}  # the positions at which `drop` last waited in vain
        self.pulled_at = -math.inf  # when this rank last pulled; infinite while it does
        self.pulls_ahead = 0  # peers' pulls that wait for values which this rank has yet to make
        self.on_dropped_by_all: Callable[[str], None] = lambda _: None
        server.services["ballots"] = self._meet_child

    # On the script's thread

    def add(self, ranks: Ranks) -> None:
        """Prepare for ballots and collectives among `ranks`, which must all call it."""
        if len(ranks) > 1 and ranks not in self._circles:
            circle = _Circle(ranks, self._rank, self._script.collectives())
            self.positions = self.positions | {circle.name: 0}
            self._circles = self._circles | {ranks: circle}
            if circle.parent is not None:
                self._server.soon(lambda: self._server.spawn(self._meet_parent(circle)))

    def count(self, ranks: Ranks) -> None:
        """Note that this rank has begun a collective with `ranks`."""
        if circle := self._circles.get(ranks):
            self.positions[circle.name] += 1

    def hold(
        self,
        ranks: Ranks,
        what: Collective,
        order: int,
        flags: int,
        patient: bool | float,
        seconds: float,
        has_failed: Callable[[], object],
    ) -> int | None:
        """Return the OR of the `flags` if all `ranks` have come to `what`, or else None.

        Raises `Unanswered` if a rank is dead, or nothing has happened for `seconds`.
        """
        circle, collectives = self._circles[ranks], self._script.collectives()
        here = self.position(ranks), collectives
        text = b"%s %d %d " % (circle.name.encode(), here[0], order) + what.encode()
        in_a_run = circle.alone_at == here
        circle.spent *= in_a_run
        patience = _PATIENCE if isinstance(patient, bool) else patient
        caller = _Caller(
            circle,
            hashlib.blake2b(text, digest_size=8).hexdigest(),
            order,
            flags,
            patient is True,
            patience=0.0 if patience <= circle.spent else patience,
            doubt=0.0 if circle.spent else _PATIENCE,
            longest=seconds / 2,
            hold=0.0 if in_a_run else _FIRST_HOLD,
            collectives=collectives - circle.collectives,
        )
        self._server.soon(self._arrive, caller)
        try:
            outcome = self._await(caller, seconds, has_failed)
        except BaseException:
            self._server.soon(self._withdraw, caller)
            raise
        if outcome is None:
            circle.alone_at, circle.lone_calls = here, (caller.digest, *circle.lone_calls[:2])
        else:
            circle.collectives = collectives
        return outcome

    def _await(
        self, caller: _Caller, seconds: float, has_failed: Callable[[], object]
    ) -> int | None:
        while True:
            with contextlib.suppress(concurrent.futures.TimeoutError):
                return caller.outcome.result(_LOOK_SECONDS)
            is_late = time.monotonic() - caller.heard > seconds
            if is_late or has_failed() or not self._server.is_running:
                raise Unanswered

    # On any thread

    @property
    def has_caller(self) -> bool:
        return self._caller is not None

    def position(self, ranks: Ranks, positions: dict[str, int] | None = None) -> int:
        """How many collectives this rank, or the one with `positions`, has begun with `ranks`."""
        circle = self._circles.get(ranks)
        return (positions or self.positions)[circle.name] if circle else 0

    def drop(self, name: str, ranks: Ranks) -> None:
        """Tell `ranks` that this one has dropped `name`, and wait a moment for all of them to."""
        if (circle := self._circles.get(ranks)) is None:
            self.on_dropped_by_all(name)
            return
        circle.dropped.add(name)
        first, deadline = circle.number + 1, time.monotonic() + _PATIENCE
        collectives, pause = self._script.collectives() - circle.collectives, 0.001
        while name in circle.dropped and not circle.is_broken and time.monotonic() < deadline:
            self._server.soon(lambda: self._hurry(circle, circle.number))
            # The collector may call this anywhere, even in a job that the peers are waiting for.
            if not self._script.is_this_thread or self._caller or self._unheard == self.positions:
                return
            time.sleep(pause := min(2 * pause, _LOOK_SECONDS))
            tally = circle.latest if circle.number > first else None
            if tally and (tally.parties or is_passed(tally, self.positions, collectives)):
                return
        if circle.is_broken:
            self.on_dropped_by_all(name)
        elif name in circle.dropped:
            self._unheard = dict(self.positions)

    # On the server's thread

    async def _meet_parent(self, circle: _Circle) -> None:
        assert circle.parent is not None
        try:
            streams = await self._server.open(circle.parent, "ballots", circle.name, self._rank)
        except (OSError, EOFError):
            self._break(circle)
        else:
            with contextlib.closing(streams[1]):
                await self._listen(circle, circle.parent, *streams)

    async def _meet_child(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, name: str, rank: int
    ) -> None:
        while not (found := [each for each in self._circles.values() if each.name == name]):
            await asyncio.sleep(_FIRST_HOLD)  # the child's script is a little ahead of ours
        await self._listen(found[0], rank, reader, writer)

    async def _listen(
        self, circle: _Circle, rank: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        circle.writers[rank] = writer
        writer.write(b"".join(circle.unsent.pop(rank, ())))
        with until_connection_ends():
            while not circle.is_broken:
                kind, content = json.loads(await reader.readuntil())
                if kind == "hurry":
                    self._hurry(circle, content, rank)
                elif rank == circle.parent:
                    self._finish(circle, Tally.from_json(content))
                else:
                    circle.tallies.append(Tally.from_json(content))
                    self._vote_if_due(circle)
        self._break(circle)

    def _break(self, circle: _Circle) -> None:
        """A neighbour is gone. Hanging up on the others spreads the news through the tree."""
        circle.is_broken = True
        for name in list(circle.dropped):
            self.on_dropped_by_all(name)
        for writer in circle.writers.values():
            hang_up(writer)
        if (caller := self._caller) and caller.circle is circle:
            self._caller = None
            caller.outcome.set_exception(Unanswered())

    def _arrive(self, caller: _Caller) -> None:
        self._caller, circle = caller, caller.circle
        if circle.is_broken:
            self._break(circle)
        elif not circle.has_voted:  # if it has, the caller must wait for the next ballot
            self._enter(caller)

    def _withdraw(self, caller: _Caller) -> None:
        if self._caller is caller:
            self._caller = None

    def _enter(self, caller: _Caller) -> None:
        circle = caller.circle
        circle.timer = self._server.loop.call_later(caller.hold, self._hurry, circle, circle.number)
        caller.hold = min(max(2 * caller.hold, _FIRST_HOLD), _LONGEST_HOLD)
        self._vote_if_due(circle)

    def _hurry(self, circle: _Circle, number: int, source: int | None = None) -> None:
        if number == circle.number and not circle.is_hurried:
            circle.is_hurried = True
            circle.send([rank for rank in circle.neighbours if rank != source], "hurry", number)
            self._vote_if_due(circle)

    def _vote_if_due(self, circle: _Circle) -> None:
        is_here = self._caller is not None and self._caller.circle is circle
        if circle.has_voted or len(circle.tallies) < len(circle.children):
            return
        if not (is_here or circle.is_hurried):
            return
        circle.has_voted, circle.voter = True, self._caller if is_here else None
        tally = self._own_vote(circle, is_here)
        for theirs in circle.tallies:
            tally = tally.merge(theirs)
        if circle.parent is None:
            self._finish(circle, tally)
        else:
            circle.send([circle.parent], "tally", tally)

    def _own_vote(self, circle: _Circle, is_here: bool) -> Tally:
        positions = {name: (count, count) for name, count in self.positions.items()}
        parties, dropped = {}, list(circle.dropped)
        if caller := self._caller:  # even one that waits with other ranks may have precedence
            waited = time.monotonic() - caller.came
            fields = caller.order, 1, self._rank, caller.flags, waited, caller.patience
            parties[caller.digest] = Party(self.position(circle.ranks), *fields, caller.circle.name)
        if is_here:
            return Tally(parties, positions, dropped, {})
        script, call = self._script, self._script.call()
        if script.has_left or call == "destroy_process_group":
            return Tally(parties, positions, dropped, {}, left=True)
        made = script.collectives() - circle.collectives
        is_sure = call is not None or not script.counts_sends
        is_busy = time.monotonic() - self.pulled_at < _BUSY_SECONDS
        busy = dict.fromkeys(circle.lone_calls if is_busy else (), 1)
        surely_made = made if is_sure else -1
        return Tally(parties, positions, dropped, busy, surely_made, made, call is not None)

    def _finish(self, circle: _Circle, tally: Tally) -> None:
        circle.send(circle.children, "tally", tally)
        if circle.timer:
            circle.timer.cancel()
        for name in tally.dropped:
            self.on_dropped_by_all(name)
            circle.dropped.discard(name)
        voter, circle.latest = circle.voter, tally
        circle.number += 1
        circle.tallies, circle.voter, circle.timer = [], None, None
        circle.is_hurried = circle.has_voted = False
        if voter is not None and voter is self._caller:
            self._conclude(voter, tally)
        if (caller := self._caller) and caller.circle is circle:
            self._enter(caller)

    def _conclude(self, caller: _Caller, tally: Tally) -> None:
        """Let the caller go on, together or alone, unless it is to vote again."""
        circle, party, now = caller.circle, tally.parties[caller.digest], time.monotonic()
        verdict = judge(tally, caller.digest, len(circle.ranks), self.positions, caller.collectives)
        is_last = caller.order == LAST_ORDER
        if verdict is not Verdict.DOUBTFUL or is_last:
            caller.calm = now
        if len(tally.parties) > 1 or is_last:  # another rank is still at work, on calls of its own
            caller.heard = now
        gives_up = now - caller.calm > min(caller.doubt * party.size, caller.longest)
        # Ranks that all make one call in a loop, and have fallen out of step, wait to meet again.
        all_make_it = party.size + tally.busy.get(caller.digest, 0) == len(circle.ranks)
        patience = math.inf if all_make_it else party.patience * party.size
        if not caller.patient:
            gives_up |= party.waited >= min(patience, caller.longest)
        # Edits send no message, so only its pull shows that a peer has gone past this read.
        gives_up |= self.pulls_ahead > 0 and caller.order == 0
        if gives_up and verdict is not Verdict.ALONE:
            circle.spent = max(circle.spent, caller.patience)
        if verdict is Verdict.TOGETHER:
            self._caller = None
            self.count(circle.ranks)
            caller.outcome.set_result(party.flags)
        elif verdict is Verdict.ALONE or gives_up or (tally.left and not is_last):
            self._caller = None
            caller.outcome.set_result(None)
