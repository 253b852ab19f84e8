"""Two nodes on one machine: network namespaces joined by one virtual cable.

Ranks of a node talk over its loopback device, so the cable carries exactly the traffic between
nodes, and the kernel counts and shapes it. Needs iproute2 and the right to make namespaces.

    with two_nodes(rate="1gbit") as cluster:
        cluster.run([sys.executable, "train.py"], ranks_per_node=2)
"""

import contextlib
import os
import subprocess
import time
from pathlib import Path

CABLE = "cable"
ADDRESSES = ("10.0.0.1", "10.0.0.2")
PORT = 29500  # always free: the namespaces are new and private


class NamespacesUnavailableError(RuntimeError):
    """This machine or user cannot make the namespaces; a benchmark says so and skips."""


class Cluster:
    def __init__(self, nodes):
        self.nodes = nodes

    def run(self, command, ranks_per_node, env=None):
        """Runs `command` once a rank, with torchrun's variables. One failure stops all ranks."""
        common = {
            **os.environ,
            "MASTER_ADDR": ADDRESSES[0],
            "MASTER_PORT": PORT,
            "WORLD_SIZE": len(self.nodes) * ranks_per_node,
            "LOCAL_WORLD_SIZE": ranks_per_node,
            "GLOO_SOCKET_IFNAME": CABLE,
            "OMP_NUM_THREADS": 1,
            **(env or {}),
        }
        ranks = []
        try:
            for rank in range(len(self.nodes) * ranks_per_node):
                node, local = divmod(rank, ranks_per_node)
                variables = {**common, "RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": node}
                ranks.append(
                    subprocess.Popen(
                        ["ip", "netns", "exec", self.nodes[node], *command],
                        env={name: str(value) for name, value in variables.items()},
                    )
                )
            while (codes := {process.poll() for process in ranks}) != {0}:
                if failures := codes - {0, None}:
                    raise subprocess.CalledProcessError(failures.pop(), command)
                time.sleep(0.1)
        finally:
            for process in ranks:
                process.kill()
                process.wait()


@contextlib.contextmanager
def two_nodes(rate=None):
    """Yields a Cluster. `rate` limits each direction of the cable, in tc's units ("100mbit")."""
    nodes = [f"zeropp-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as cleanup:
        for node in nodes:
            _configure(f"ip netns add {node}")
            cleanup.callback(_configure, f"ip netns delete {node}")
        _configure(f"ip -n {nodes[0]} link add {CABLE} type veth peer {CABLE} netns {nodes[1]}")
        for node, address in zip(nodes, ADDRESSES, strict=True):
            _configure(f"ip -n {node} address add {address}/24 dev {CABLE}")
            _configure(f"ip -n {node} link set {CABLE} up")
            _configure(f"ip -n {node} link set lo up")
            if rate:
                # The burst holds one 64 KiB segment; the queue is long so that TCP sees no loss.
                shape = f"tbf rate {rate} burst 128kb limit 16mb"
                _configure(f"tc -n {node} qdisc add dev {CABLE} root {shape}")
        yield Cluster(nodes)


def cable_bytes():
    """Bytes that crossed so far, both directions summed, headers included. Call it in a rank."""
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        device, _, counters = line.partition(":")
        if device.strip() == CABLE:
            received, *_, sent = counters.split()[:9]
            return int(received) + int(sent)
    raise RuntimeError("cable_bytes() works only in a rank that Cluster.run started.")


def _configure(command):
    try:
        subprocess.run(command.split(), check=True, capture_output=True, text=True)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", str(error)).strip()
        raise NamespacesUnavailableError(
            f"`{command}` failed: {cause}. Two nodes on one machine need Linux, iproute2 and "
            "root (in a container, the NET_ADMIN and SYS_ADMIN capabilities)."
        ) from error
