"""Running one command on each node over ssh, as a job that ends whole.

Note [Stopping a node]
ssh passes no signal on, and a remote command outlives its connection. So each node runs
launch_node.py, which sends its command each byte of its standard input as a signal, and SIGTERM
when that input ends, as it does if this process is killed. The command and its variables go down
the same pipe first, as JSON: no shell interprets them, and `ps` shows no access token.
"""

import contextlib
import json
import os
import queue
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from zeropp.cli import launch_node
from zeropp.cli.launch_meeting import POLL_SECONDS
from zeropp.cli.launch_ranks import KILL_SECONDS
from zeropp.cli.launch_signals import Signals, announce_grace, say, shell_status
from zeropp.comm.interfaces import address_seen_from
from zeropp.errors import UsageError

# Never ask for a password, and give up on a node that is silent for two minutes.
_OPTIONS = [
    "BatchMode=yes",
    "ConnectTimeout=120",
    "ServerAliveInterval=30",
    "ServerAliveCountMax=4",
]
_SSH_FAILED = 255
_SECONDS_AFTER_INSISTING = 10
# A scheduler may signal every process here, and the ranks need their output while they save.
_IGNORING_SIGTERM = ["/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh"]


def address_of(host: str, peer: str) -> str:
    """The address at which `peer` should reach `host`. Either may be an alias in ssh's config."""
    return address_seen_from(_real_name(host), _real_name(peer))


def _ssh() -> str:
    if path := shutil.which("ssh"):
        return path
    raise UsageError(
        "--hostfile needs ssh, which is not on PATH. Install OpenSSH's client, or run the command "
        "on each node with --no_ssh, --node_rank and --master_addr."
    )


def _real_name(host: str) -> str:
    settings = subprocess.run([_ssh(), "-G", host], capture_output=True, text=True, check=False)
    pairs = (line.partition(" ") for line in settings.stdout.splitlines())
    return next((value for name, _, value in pairs if name == "hostname"), host)


def run_on_nodes(commands: dict[str, list[str]], variables: dict[str, str], grace: float) -> int:
    """Run each host's command in this folder. Returns the status of the first to fail, or 0."""
    ssh, signals = _ssh(), Signals()
    nodes = {}
    for host, command in commands.items():
        order = {"folder": os.getcwd(), "variables": variables, "command": command}
        nodes[host] = _Connection(ssh, host, order)
    while True:
        statuses = {host: node.process.poll() for host, node in nodes.items()}
        failure = next(((host, status) for host, status in statuses.items() if status), None)
        if failure or signals.first or None not in statuses.values():
            break
        time.sleep(POLL_SECONDS)
    if signals.first:
        announce_grace(signals.first, grace)
    _stop(list(nodes.values()), signals, grace)
    if signals.first:
        say(f"stopped all nodes on {signals.first.name}.")
        return 128 + signals.first
    return _report(*failure) if failure else 0


class _Connection:
    def __init__(self, ssh: str, host: str, order: dict[str, Any]) -> None:
        # -I keeps this folder, which has an inspect.py, off the module path.
        remote = shlex.join([sys.executable, "-I", launch_node.__file__])
        self.process = subprocess.Popen(
            [*_IGNORING_SIGTERM, ssh, "-T", *(f"-o{option}" for option in _OPTIONS), host, remote],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C must not cut the connection either
        )
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._outbox.put(json.dumps(order).encode() + b"\n")
        threading.Thread(target=self._write, daemon=True).start()

    def send_signal(self, number: int) -> None:
        self._outbox.put(bytes([number]))

    def _write(self) -> None:
        """A long order fills the pipe until ssh has connected."""
        assert self.process.stdin
        with contextlib.suppress(OSError):  # ssh has ended
            while True:
                unsent = self._outbox.get()
                while unsent:
                    unsent = unsent[self.process.stdin.write(unsent) :]


def _stop(nodes: list[_Connection], signals: Signals, grace: float) -> None:
    """The nodes keep to the grace by themselves. One that does not answer is left behind."""
    for node in nodes:
        node.send_signal(signal.SIGTERM)
    deadline, insisted = time.monotonic() + grace + 2 * KILL_SECONDS, False
    while any(node.process.poll() is None for node in nodes) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        if signals.insisted and not insisted:
            deadline, insisted = time.monotonic() + _SECONDS_AFTER_INSISTING, True
            for node in nodes:
                node.send_signal(signal.SIGINT)
    for node in nodes:
        node.process.kill()


def _report(host: str, status: int) -> int:
    if status == _SSH_FAILED:
        say(
            f"ssh to {host} ended with status {status}, so all nodes were stopped. Unless a rank "
            f"failed there, check that `ssh {host} true` works and asks no question."
        )
    else:
        say(f"{host} ended with status {shell_status(status)}, so all nodes were stopped.")
    return shell_status(status)
