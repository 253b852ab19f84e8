"""The processes of this node's ranks, from their start until nothing of them is left.

Note [One SIGTERM a rank]
A script may save inside its handler, which a second SIGTERM would start again. Each rank has a
session of its own, so a signal to the launcher's process group reaches it only through us. But
SLURM and systemd signal every process of the job, and then we must not. We cannot see what a rank
was sent, so an idle process runs beside them, the canary. If it dies, they were signalled too.
"""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from zeropp.errors import UsageError

_CANARY = [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"]  # ends when we do
_CANARY_SECONDS = 0.5  # for whoever signals every process to get through their list
KILL_SECONDS = 60  # for the kernel and the GPU's driver to tear down a killed rank


class Ranks:
    def __init__(
        self, starts: dict[int, tuple[list[str], dict[str, str]]], wrapped: bool = False
    ) -> None:
        """Runs each rank's command with its variables. `wrapped` ones may be shell scripts."""
        self._wrapped = wrapped
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        for rank, (command, variables) in starts.items():
            self._processes[rank] = subprocess.Popen(command, env=variables, start_new_session=True)
        self._canary = subprocess.Popen(_CANARY, stdin=subprocess.PIPE, start_new_session=True)
        self._left = dict(self._processes)  # the ranks whose sessions may still have a process
        self._signal: int | None = None
        self._sent: set[tuple[int, int]] = set()  # process and signal
        self._swept: set[int] = set()  # the ranks whose children have been told to end
        self._stopped_at = self.deadline = math.inf
        self.killed: set[int] = set()

    def failure(self) -> tuple[int, int] | None:
        """A rank that has failed, and its return code."""
        failed = [(rank, code) for rank, each in self._processes.items() if (code := each.poll())]
        # One that was killed is more likely the cause than one that then raised an error.
        return min(failed, key=lambda failure: failure[1] > 0, default=None)

    def stop(self, number: int, seconds: float) -> None:
        """Have `advance` send that signal, and kill what is left `seconds` after the first call."""
        if self._signal is None:
            self._signal, self._stopped_at = number, time.monotonic()
        self.deadline = self._stopped_at + _CANARY_SECONDS + seconds

    def advance(self) -> bool:
        """Does what is due, without waiting. Returns whether the ranks are over."""
        running = {rank for rank, each in self._left.items() if each.poll() is None}
        ended = self._left.keys() - running
        for rank in ended:
            if not _members_of(self._left[rank].pid):  # the number may now go to another session
                del self._left[rank]
        if self._signal is None:  # a job that succeeds may leave an upload or a server running
            return not running and self.failure() is None
        now = time.monotonic()
        if now > self.deadline + KILL_SECONDS and self._left:
            raise UsageError(
                f"Ranks {sorted(self._left)} outlived SIGKILL for {KILL_SECONDS} s, so they are "
                "stuck in a driver or a file system. This node may need a reboot."
            )
        if now > self.deadline:
            self.killed.update(self._left)
            for process in self._left.values():
                _send(_members_of(process.pid), signal.SIGKILL)
        elif now > self._stopped_at + _CANARY_SECONDS:
            self._ask(running, self._signal)
        return not self._left

    def _ask(self, running: set[int], number: int) -> None:
        """A rank's children are told after it has ended: torch raises if a loader's worker dies.

        But a shell passes no signal on, and there the child is the real rank.
        """
        have_it = self._canary.poll() == -number
        for rank, process in self._left.items():
            if rank in running and (process.pid, number) not in self._sent and not have_it:
                pids = _members_of(process.pid) if self._wrapped else [process.pid]
                self._send_once(pids, number)
            elif rank not in running | self._swept and not (have_it and self._wrapped):
                self._swept.add(rank)
                self._send_once(_members_of(process.pid), signal.SIGTERM)

    def _send_once(self, pids: list[int], number: int) -> None:
        _send((pid for pid in pids if (pid, number) not in self._sent), number)
        self._sent.update((pid, number) for pid in pids)

    def close(self) -> None:
        self._canary.communicate()


def _send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _members_of(session: int) -> list[int]:
    """Its living processes. In a container there may be no one to collect the dead."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):  # it has just ended
            if os.getsid(pid) == session:
                status = Path(f"/proc/{pid}/status").read_bytes()
                if b"\nState:\tZ" not in status or b"\nThreads:\t1\n" not in status:
                    found.append(pid)
    return found
