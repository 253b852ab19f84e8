"""Running one command on each node over ssh, as a job that ends whole.

Note [Stopping a node]
ssh passes no signal on, and a remote command outlives its connection. So each node runs
launch_node.py, which stops its command once its standard input ends. We close that input to stop
a node, and the kernel closes it for us if this process is killed. The command and its variables
go down the same pipe, as JSON: no shell interprets them, and `ps` shows no access token.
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

from zeropp.cli import launch_node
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


def run_on_nodes(commands: dict[str, list[str]], variables: dict[str, str]) -> int:
    """Run each host's command in this folder. Returns the status of the first to fail, or 0."""
    # A host and its status, or None and a signal. This queue is safe in a signal handler.
    events: queue.SimpleQueue[tuple[str | None, int]] = queue.SimpleQueue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda received, _: events.put((None, received)))

    def attend(host: str, connection: "subprocess.Popen[bytes]") -> None:
        order = {"folder": os.getcwd(), "variables": variables, "command": commands[host]}
        assert connection.stdin
        with contextlib.suppress(OSError, ValueError):  # ssh has ended, or is being stopped
            connection.stdin.write(json.dumps(order).encode() + b"\n")
        events.put((host, connection.wait()))

    connections = []
    try:
        for host in commands:
            connections.append(_connect(host))
            threading.Thread(target=attend, args=(host, connections[-1]), daemon=True).start()
        outcomes = (events.get() for _ in commands)
        failure = next((outcome for outcome in outcomes if outcome[1]), None)
    finally:
        _stop(connections)
    return _report(*failure) if failure else 0


def _connect(host: str) -> "subprocess.Popen[bytes]":
    # -I keeps this folder, which has an inspect.py, off the module path.
    remote = shlex.join([sys.executable, "-I", launch_node.__file__])
    return subprocess.Popen(
        [_ssh(), "-T", *(f"-o{option}" for option in _OPTIONS), host, remote],
        stdin=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,  # Ctrl-C must not cut the connection before the node has stopped
    )


def _stop(connections: "list[subprocess.Popen[bytes]]") -> None:
    for connection in connections:
        assert connection.stdin
        connection.stdin.close()
    deadline = time.monotonic() + launch_node.GRACE_SECONDS + 5
    for connection in connections:
        try:
            connection.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            connection.kill()


def _report(host: str | None, status: int) -> int:
    if host is None:
        message, status = f"stopped all nodes on {signal.Signals(status).name}.", 128 + status
    elif status == _SSH_FAILED:
        message = (
            f"ssh to {host} ended with status {status}, so all nodes were stopped. Unless a rank "
            f"failed there, check that `ssh {host} true` works and asks no question."
        )
    else:
        status = status if status > 0 else 128 - status
        message = f"{host} ended with status {status}, so all nodes were stopped."
    print(f"zeropp launch: {message}", file=sys.stderr)
    return status
