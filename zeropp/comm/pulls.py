"""Asking other ranks' servers for their shards, whatever their scripts are doing.

Note [Pulls]
A rank that must go alone pulls what it needs over the host network, and launches nothing on NCCL.
No peer can step without it, so a faster peer still has the values of the puller's step. A slower
one may not have them yet. So a pull says which collectives the puller has begun, and the server
waits until its own rank has begun them too, and has finished `writing` what follows from them.

On a GPU the server only copies, on a stream of its own, after the event that marks those writes.
The rank's other streams may be stuck behind a collective that waits for the puller.

Note [Dropped too early]
A peer's `main` may return, and free its engine, while rank 0 is still saving. So what an
`Offer` serves is kept until every rank has dropped it. Its finalizer waits a moment for that, so
ranks that all delete an engine have their memory back at once.
"""

import asyncio
import contextlib
import json
import math
import os
import resource
import socket
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeropp import log
from zeropp.comm.ballots import Ballots, Unanswered
from zeropp.comm.job_queue import refuse_forked_child
from zeropp.comm.server import Server, as_line
from zeropp.errors import UsageError
from zeropp.plan.grid import Ranks

# As many may come in from other ranks, and the script needs descriptors too.
_MOST_CONNECTIONS = min(max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, 32), 512)
_CHUNK_BYTES = 1 << 20  # sent before the server turns to anything else
_POLL_SECONDS, _STUCK_SECONDS = 0.002, 2.0
# Lone reads are reported once they have taken this long, and this share of the time since the
# first, at this many different points of training.
_SLOW_SECONDS, _SLOW_SHARE, _OFTEN = 10.0, 0.2, 10


class Answer(NamedTuple):
    facts: Any  # anything that JSON can hold
    tensors: Sequence[Tensor] = ()  # flat, and on the host


class Request(NamedTuple):
    rank: int  # torch's
    source: int
    arguments: Sequence[Any]


Source = Callable[..., Awaitable[Answer]]  # runs on the server's thread; may raise `UsageError`


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(_POLL_SECONDS)


def mark_device(device: torch.device) -> Callable[[], bool]:
    """Return a test, for any thread, of whether the work now on the current stream is done."""
    if device.type != "cuda":
        return lambda: True
    return torch.cuda.current_stream(device).record_event().query


class Offer:
    """While its owner holds this, `ranks` may pull from its sources: Note [Dropped too early]."""

    def __init__(self, name: str, ranks: Ranks) -> None:
        self.name, self.ranks = name, ranks
        self.sources: list[Source] = []

    def add(self, source: Source) -> int:
        """Return the number of `source`, which must not lead to this offer: none would be freed."""
        self.sources.append(source)
        return len(self.sources) - 1


class Pulls:
    """See Note [Pulls]."""

    def __init__(
        self,
        server: Server,
        ballots: Ballots,
        rank: int,
        device: torch.device,
        is_waiting: Callable[[], bool],
    ) -> None:
        """`is_waiting` tells the server's thread whether the script is waiting for other ranks."""
        self._is_waiting = is_waiting
        self._server, self._ballots, self._rank, self._device = server, ballots, rank, device
        self._process = os.getpid()
        self._offers = weakref.WeakValueDictionary[str, Offer]()
        self._sources: dict[str, tuple[Ranks, list[Source]]] = {}  # until all have dropped them
        self._connections: dict[int, socket.socket] = {}  # the latest used comes last
        self._writers = 0
        # For each set of ranks: from which position on a puller needs some writes, and their test.
        self._marks: dict[Ranks, deque[tuple[int, Callable[[], bool]]]] = {}
        self._stream: torch.cuda.Stream | None = None
        self.bytes, self.seconds = 0, 0.0
        self._first_pull, self._occasions, self._latest_position = 0.0, 0, -1
        self._has_warned = False
        server.services["pulls"] = self._serve
        ballots.on_dropped_by_all = self._withdraw

    # Offering

    def offer(self, name: str, ranks: Ranks) -> Offer:
        """Return the offer of this `name`, which lasts while any of `ranks` holds it."""
        if (offer := self._offers.get(name)) is None:
            offer = self._offers[name] = Offer(name, ranks)
            self._sources[name] = ranks, offer.sources
            weakref.finalize(offer, self._drop, name, ranks).atexit = False
        return offer

    def is_served(self, offer: Offer) -> bool:
        """Whether some rank may yet pull from `offer`."""
        return offer.name in self._sources and self._server.is_running

    def _drop(self, name: str, ranks: Ranks) -> None:
        if self._server.is_running and os.getpid() == self._process:
            self._ballots.drop(name, ranks)
        if not self._server.is_running:
            self._withdraw(name)

    def _withdraw(self, name: str) -> None:
        self._sources.pop(name, None)

    @contextlib.contextmanager
    def writing(self, ranks: Ranks) -> Iterator[None]:
        """Hold back pulls while this rank changes what it offers, as all `ranks` do here."""
        before = self._ballots.position(ranks)
        self._writers += 1
        try:
            yield
        finally:
            # With no collective in the block, only a puller beyond the next is known to be past it.
            since = max(self._ballots.position(ranks), before + 1)
            marks = self._marks.setdefault(ranks, deque(maxlen=4))
            if marks and marks[-1][0] == since:
                marks.pop()
            marks.append((since, mark_device(self._device)))
            self._writers -= 1

    # On the server's thread

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def is_given_up() -> bool:
            return reader.at_eof() or writer.is_closing()

        while True:
            name, positions, source, arguments = json.loads(await reader.readuntil())
            if not await self._comes_to(name, positions, source, is_given_up):
                return
            try:
                facts, tensors = await self._answer(name, positions, source, arguments)
            except Exception as error:  # the puller raises it
                writer.write(as_line(str(error) or repr(error), None, []))
                continue
            sizes = [(str(each.dtype).removeprefix("torch."), len(each)) for each in tensors]
            writer.write(as_line(None, facts, sizes))
            for memory in map(_memory_of, tensors):
                for start in range(0, len(memory), _CHUNK_BYTES):
                    writer.write(memory[start : start + _CHUNK_BYTES])
                    await writer.drain()
            tensors = memory = ()  # type: ignore[assignment]

    async def _comes_to(
        self, name: str, positions: dict[str, int], source: int, is_given_up: Callable[[], bool]
    ) -> bool:
        """Wait until this rank is where the puller is. Return False if that stops waiting first."""

        def has_source() -> bool:
            return name in self._sources and source < len(self._sources[name][1])

        while not (self._has_caught_up(positions) and has_source()):
            if is_given_up():
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True

    async def _answer(
        self, name: str, positions: dict[str, int], source: int, arguments: list[Any]
    ) -> Answer:
        ranks, sources = self._sources[name]
        position, marks = self._ballots.position(ranks, positions), self._marks.get(ranks, ())
        for is_done in [is_done for since, is_done in list(marks) if since <= position]:
            await until(is_done)
        if self._device.type == "cuda" and self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
            torch.cuda.set_stream(self._stream)  # for this thread only
        return await sources[source](*arguments)

    async def unless_stuck(self, condition: Callable[[], bool]) -> bool:
        """Wait for the script to bring `condition` about. Return False if it is not going to."""
        moved = time.monotonic()
        while not condition():
            moved = moved if self._is_waiting() else time.monotonic()
            if time.monotonic() - moved > _STUCK_SECONDS:
                return False
            self._ballots.pulls_ahead += 1
            try:
                await asyncio.sleep(10 * _POLL_SECONDS)
            finally:
                self._ballots.pulls_ahead -= 1
        return True

    def _has_caught_up(self, theirs: dict[str, int]) -> bool:
        leads = [own - theirs.get(name, own) for name, own in self._ballots.positions.items()]
        # A rank that is ahead, or is voting, waits for the puller and changes nothing meanwhile.
        is_waiting = max(leads) > 0 or self._ballots.has_caller
        return min(leads) >= 0 and (is_waiting or not self._writers)

    # On the script's thread

    def pull(self, offer: Offer, requests: Sequence[Request], seconds: float) -> list[Answer]:
        """Return the answer to each request, which may also be for this rank.

        Raises `Unanswered` if a rank is dead, or is silent for `seconds`.
        """
        refuse_forked_child(self._process)
        start, answers = time.monotonic(), {}
        # Ranks that all pull start at different peers.
        order = sorted(range(len(requests)), key=lambda at: requests[at].rank < self._rank)
        writers, self._writers = self._writers, 0  # or two ranks could wait for each other
        self._ballots.pulled_at = math.inf
        try:
            for first in range(0, len(order), _MOST_CONNECTIONS):
                batch = order[first : first + _MOST_CONNECTIONS]
                asked = [self._ask(offer, requests[at], seconds) for at in batch]
                for at, connection in zip(batch, asked, strict=True):
                    answers[at] = self._receive(connection, requests[at].rank)
        except BaseException as error:
            self.close()  # the connections may hold half an answer
            if isinstance(error, OSError | EOFError):
                raise Unanswered from error
            raise
        finally:
            self._writers, self._ballots.pulled_at = writers, time.monotonic()
        self._note_cost(start, self._ballots.position(offer.ranks))
        return [answers[at] for at in range(len(requests))]

    def _ask(self, offer: Offer, request: Request, seconds: float) -> socket.socket:
        rank, source, arguments = request
        connection = self._connections.pop(rank, None) or self._server.dial(rank, "pulls", seconds)
        self._connections[rank] = connection
        if len(self._connections) > _MOST_CONNECTIONS:
            self._connections.pop(next(iter(self._connections))).close()
        connection.settimeout(seconds)
        connection.sendall(as_line(offer.name, self._ballots.positions, source, arguments))
        return connection

    def _receive(self, connection: socket.socket, rank: int) -> Answer:
        refusal, facts, sizes = json.loads(_read_line(connection))
        if refusal is not None:
            raise UsageError(f"Rank {self._rank} is reading alone, but on rank {rank}: {refusal}")
        with torch.inference_mode(False):
            tensors = [torch.empty(n, dtype=getattr(torch, t), device="cpu") for t, n in sizes]
        for memory in map(_memory_of, tensors):
            self.bytes += len(memory) * (rank != self._rank)
            while memory:
                if not (received := connection.recv_into(memory)):
                    raise EOFError
                memory = memory[received:]
        return Answer(facts, tensors)

    def _note_cost(self, start: float, position: int) -> None:
        now = time.monotonic()
        self.seconds += now - start
        self._first_pull = self._first_pull or start
        self._occasions += position != self._latest_position
        self._latest_position, elapsed = position, now - self._first_pull
        is_slow = self.seconds >= max(_SLOW_SECONDS, _SLOW_SHARE * elapsed)
        if is_slow and self._occasions >= _OFTEN and not self._has_warned:
            self._has_warned = True
            log.logger.warning(  # on whichever rank it is
                f"Rank {self._rank} has spent {self.seconds:.0f} of the last {elapsed:.0f} seconds "
                f"pulling {self.bytes / 1e9:.2g} GB from other ranks over the host network, for "
                "forwards or reads that they did not make with it. Make those on every rank, and "
                "use the result on one, or make them less often."
            )

    def close(self) -> None:
        """Close the connections to other ranks' servers. The next pull opens them again."""
        while self._connections:
            self._connections.popitem()[1].close()


def _memory_of(tensor: Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data if len(tensor) else memoryview(b"")


def _read_line(connection: socket.socket) -> bytes:
    """Read a line and no more, so that the bytes after it can go straight into tensors."""
    line = b""
    while not line.endswith(b"\n"):
        if not (ahead := connection.recv(1 << 16, socket.MSG_PEEK)):
            raise EOFError
        line += connection.recv(ahead.find(b"\n") + 1 or len(ahead))
    return line
