"""How the launchers of a job's nodes find each other and number their ranks, before each attempt.

Note [The master's port]
One port serves twice. The first node listens on it until every other launcher has connected. Those
connections stay open, to tell all nodes when the job must stop. The first node then hands the port
to a new store, at which the ranks meet. So a restarted job finds no key of the attempt before.
"""

import contextlib
import itertools
import json
import select
import socket
import time
import uuid
from typing import Any, NamedTuple

import torch.distributed as dist

from zeropp.cli.launch_signals import Signals
from zeropp.comm.deadline import first_line
from zeropp.comm.interfaces import is_own
from zeropp.errors import UsageError

POLL_SECONDS = 0.1
_MEETING_SECONDS = 600
_LONGEST_LINE = 2**16
# A node that is silent for two minutes is lost.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 30, socket.TCP_KEEPCNT: 3}


class Request(NamedTuple):
    """What one node's flags say."""

    host: str
    node_rank: int | None
    ranks: int
    num_nodes: int
    max_restarts: int


class Seat(NamedTuple):
    """A node's part in one attempt."""

    node: int
    first_rank: int
    world_size: int
    port: int
    run_id: str
    restarts: int  # so far


class Line:
    """A connection to another launcher. Each message is a line of JSON."""

    def __init__(self, connection: socket.socket, host: str) -> None:
        self.host, self.is_open = host, True
        self._socket, self._unread = connection, b""
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def send(self, kind: str, value: Any = None) -> None:
        with contextlib.suppress(OSError):  # `receive` finds out
            self._socket.sendall(json.dumps({kind: value}).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        """The next message, by its kind, or nothing. Closes a line that is broken or not ours."""
        try:
            if self.is_open and b"\n" not in self._unread:
                self._unread += (arrived := self._socket.recv(_LONGEST_LINE))
                if not arrived or len(self._unread) > _LONGEST_LINE:
                    raise ConnectionError
            if b"\n" in self._unread:
                message, _, self._unread = self._unread.partition(b"\n")
                return dict(json.loads(message))
        except BlockingIOError:
            pass
        except (OSError, ValueError, TypeError):
            self.close()
        return {}

    def close(self) -> None:
        self._socket.close()
        self.is_open, self._unread = False, b""


class Meeting(NamedTuple):
    seat: Seat
    lines: list[Line]  # to every other node from the first, and to the first from any other
    stores: list[dist.TCPStore]  # on the first node, the ranks'. Dropping it frees the port


def meet(ours: Request, address: str, port: int, restarts: int, signals: Signals) -> Meeting | None:
    """Waits for all nodes. Returns None if a signal comes first."""
    if ours.num_nodes == 1:
        return _seat_all(ours, {}, port, restarts)
    if ours.node_rank == 0 or (ours.node_rank is None and is_own(address)):
        try:
            listener = _listen(port)
        except OSError as error:  # with no --node_rank, another launcher here may be the first
            if ours.node_rank == 0:
                raise _unusable(port, error) from error
        else:
            with listener:
                guests = _welcome(listener, ours, signals)
            return None if signals.first else _seat_all(ours, guests, port, restarts)
    return _join(ours, address, port, signals)


def _listen(port: int) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=4096, dualstack_ipv6=both)


def _unusable(port: int, error: Exception) -> UsageError:
    return UsageError(
        f"The ranks cannot meet at port {port}: {first_line(error)}\nGive another --master_port."
    )


def _welcome(listener: socket.socket, ours: Request, signals: Signals) -> dict[Line, Request]:
    lines: list[Line] = []
    guests: dict[Line, Request] = {}
    deadline = time.monotonic() + _MEETING_SECONDS
    while len(guests) < ours.num_nodes - 1 and not signals.first:
        if time.monotonic() > deadline:
            present = ", ".join(each.host for each in (ours, *guests.values()))
            raise UsageError(
                f"Only {len(guests) + 1} of {ours.num_nodes} nodes came in {_MEETING_SECONDS} s: "
                f"{present}. Check that the others have started, and can reach --master_addr."
            )
        if select.select([listener], [], [], POLL_SECONDS)[0]:
            connection, (address, *_) = listener.accept()
            lines.append(Line(connection, address))
        for line in lines:
            if len(guests) < ours.num_nodes - 1 and (request := line.receive().get("request")):
                guests[line] = Request(*request)
                line.host = guests[line].host
        lines = [line for line in lines if line.is_open]
        guests = {line: request for line, request in guests.items() if line.is_open}
    for line in set(lines) - guests.keys():
        line.close()
    return guests


def _disagreement(ours: Request, others: list[Request]) -> str | None:
    numbered = {0: ours}
    for other in others:
        for flag in ("num_nodes", "max_restarts"):
            if (theirs := getattr(other, flag)) != getattr(ours, flag):
                return (
                    f"--{flag} is {getattr(ours, flag)} on {ours.host} and {theirs} on "
                    f"{other.host}. Give every node the same."
                )
        if other.node_rank in numbered:
            return (
                f"Both {numbered[other.node_rank].host} and {other.host} have --node_rank "
                f"{other.node_rank}. Give each node its own."
            )
        if other.node_rank is not None:
            numbered[other.node_rank] = other
    return None


def _seat_all(ours: Request, guests: dict[Line, Request], port: int, restarts: int) -> Meeting:
    try:
        if problem := _disagreement(ours, list(guests.values())):
            raise UsageError(problem)
        store = _open_store(port)
    except UsageError as error:
        for line in guests:
            line.send("refusal", str(error))
        raise
    numbered = {request.node_rank: line for line, request in guests.items()}
    # By name, so that a node finds its own files of a checkpoint again after a restart.
    others = (line for line in guests if guests[line].node_rank is None)
    free = iter(sorted(others, key=lambda line: line.host))
    lines = [numbered.get(node) or next(free) for node in range(1, ours.num_nodes)]
    ends = list(itertools.accumulate((guests[line].ranks for line in lines), initial=ours.ranks))
    seat = Seat(0, 0, ends[-1], store.port, str(uuid.uuid4()), restarts)
    for node, line in enumerate(lines, start=1):
        line.send("seat", seat._replace(node=node, first_rank=ends[node - 1]))
    return Meeting(seat, lines, [store])


def _open_store(port: int) -> dist.TCPStore:
    try:
        return dist.TCPStore("localhost", port, is_master=True, wait_for_workers=False)
    except dist.DistError as error:
        raise _unusable(port, error) from error


def _join(ours: Request, address: str, port: int, signals: Signals) -> Meeting | None:
    line, problem = None, "no answer"
    deadline = time.monotonic() + _MEETING_SECONDS
    while not signals.first:
        if time.monotonic() > deadline:
            raise UsageError(
                f"The nodes did not meet at {address}:{port} in {_MEETING_SECONDS} s ({problem}). "
                "Check that all have started, and that --master_addr is an address of the first "
                "that this one can reach."
            )
        if line is None or not line.is_open:
            try:
                line, problem = (
                    Line(socket.create_connection((address, port), 3), address),
                    "no answer",
                )
                line.send("request", ours)
            except (OSError, UnicodeError) as error:  # even its name may not exist yet
                problem = str(error)
        time.sleep(5 * POLL_SECONDS if line is None or not line.is_open else POLL_SECONDS)
        message = line.receive() if line else {}
        if "refusal" in message:
            raise UsageError(message["refusal"])
        if line and "seat" in message:
            return Meeting(Seat(*message["seat"]), [line], [])
        if line and message:  # a connection to a free port of this host can be to itself
            line.close()
    return None
