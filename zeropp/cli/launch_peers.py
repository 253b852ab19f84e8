"""How the launchers of a job's nodes end an attempt together, and for the same reason."""

import socket
from typing import NamedTuple

from zeropp.cli.launch_meeting import Line, Meeting


class Cause(NamedTuple):
    """Why an attempt is being stopped."""

    node: int  # where it was noticed
    status: int
    text: str
    signal: int | None = None  # if a launcher got one: the job is not wanted any more


class Peers:
    """The first node passes each cause on. When all ranks are over, its own is the verdict."""

    def __init__(self, meeting: Meeting) -> None:
        self._meeting, self._node = meeting, meeting.seat.node
        self._awaited = set(meeting.lines)  # those that have not yet said their last word
        self._reported = False
        self.cause: Cause | None = None

    def stop(self, cause: Cause) -> None:
        """The first cause counts, unless a signal follows: that may have killed a rank first."""
        if self.cause is None or (cause.signal and not self.cause.signal):
            self.cause = cause
            for line in self._meeting.lines:
                line.send("stop", cause)

    def advance(self, ranks_are_over: bool) -> bool:
        """Reads the news, without waiting. Returns whether the attempt is over on every node."""
        for line in self._meeting.lines:
            self._read(line)
        if ranks_are_over and self._node > 0 and not self._reported:
            self._reported = True
            self._meeting.lines[0].send("over")
        return ranks_are_over and not self._awaited

    def _read(self, line: Line) -> None:
        while message := line.receive():
            if "stop" in message:
                self.stop(Cause(*message["stop"]))
                continue
            self._awaited.discard(line)
            if verdict := message.get("verdict"):
                self.cause = Cause(*verdict)
        if not line.is_open and line in self._awaited:
            self._awaited.remove(line)
            text = f"{socket.gethostname()} lost the launcher on {line.host}"
            self.stop(Cause(self._node, 1, text))

    def close(self, finished: bool) -> None:
        self._meeting.stores.clear()  # before the verdict, which may send the nodes to this port
        for line in self._meeting.lines:
            if finished and self._node == 0:
                line.send("verdict", self.cause)
            line.close()
