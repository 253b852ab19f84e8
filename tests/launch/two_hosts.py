"""Two hosts on one machine, each with its own network, name and OpenSSH server.

They are laid out as awkwardly as real ones. A host's own name points at loopback, as on Debian.
Its first interface is a docker0 with the same address on both. Only `cable` joins the two, and
there is no default route, so nothing else can be reached.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

ADDRESSES = {"gpu08": "10.0.0.1", "gpu09": "10.0.0.2"}
SSHD = "/usr/sbin/sshd"
ON_CPU = {
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": Path(__file__).parents[2],
    # The hosts have a home of their own, where the ops would be built all over again.
    "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache",
} | {k: v for k, v in os.environ.items() if k in ("ZEROPP_CACHE_DIR", "TORCH_EXTENSIONS_DIR")}

_BOOT = """
hostname {name}
mount --bind {name}.hosts /etc/hosts
mount -t tmpfs tmpfs /run
mkdir /run/sshd
ip link set lo up
ip link add docker0 type veth peer name container
ip address add 172.17.0.1/16 dev docker0
ip link set docker0 up
ip link set container up
echo ready
exec sleep infinity
"""


class Hosts:
    def __init__(self, folder):
        self.folder = folder
        self._holders, self._started = {}, []

    def start(self, host, *command, env=None, cwd=None, **options):
        """A process on `host`, whose `ssh` knows the throw-away key and no other."""
        ours = {"PATH": f"{self.folder}:{os.environ['PATH']}", "HOME": self.folder}
        env = os.environ | ours | (env or {})
        enter = ["nsenter", f"--target={self._holders[host].pid}", "--net", "--uts", "--mount"]
        process = subprocess.Popen(
            [*enter, f"--wd={cwd or self.folder}", *map(str, command)],
            env={name: str(value) for name, value in env.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )
        self._started.append(process)
        return process

    def run(self, host, *command, **options):
        return output_of(self.start(host, *command, **options))

    def boot(self):
        for name in ADDRESSES:
            lines = [f"{'127.0.1.1' if n == name else at} {n}\n" for n, at in ADDRESSES.items()]
            (self.folder / f"{name}.hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
            holder = subprocess.Popen(
                ["unshare", "--net", "--uts", "--mount", "sh", "-ec", _BOOT.format(name=name)],
                cwd=self.folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            if (said := holder.stdout.readline().strip()) != "ready":
                holder.kill()
                pytest.skip(f"two hosts on one machine need root, for namespaces: {said}")
            self._holders[name] = holder
        other = self._holders["gpu09"].pid
        self.run("gpu08", *f"ip link add cable type veth peer name cable netns {other}".split())
        for name, address in ADDRESSES.items():
            self.run(name, "ip", "address", "add", f"{address}/24", "dev", "cable")
            self.run(name, "ip", "link", "set", "cable", "up")

    def serve_ssh(self):
        ssh, folder = shutil.which("ssh"), self.folder
        if not (ssh and os.path.exists(SSHD)):
            pytest.skip("needs OpenSSH: apt-get install openssh-server")
        for key in ("host_key", "user_key"):
            self.run("gpu08", "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        (folder / "known_hosts").write_text("* " + (folder / "host_key.pub").read_text())
        (folder / "ssh_config").write_text(
            f"IdentityFile {folder}/user_key\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {folder}/known_hosts\nHost alias08\nHostName gpu08\n"
        )
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {ssh} -F {folder}/ssh_config "$@"\n')
        (folder / "ssh").chmod(0o755)
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nPidFile none\n"
            f"StrictModes no\nPasswordAuthentication no\nPermitUserRC no\nSetEnv HOME={folder}\n"
        )
        for name in ADDRESSES:
            self.run(name, SSHD, "-f", folder / "sshd_config")
        wait_for(lambda: self.start("gpu08", "ssh", "gpu09", "true").wait() == 0)

    def processes(self):
        """The command line of everything that runs on the two hosts, by process id."""
        networks = {os.readlink(f"/proc/{h.pid}/ns/net") for h in self._holders.values()}
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(entry / "ns/net") in networks:
                    found[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ")
        return found

    def kill_all_but(self, kept=()):
        for pid in self.processes().keys() - set(kept):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        while self._started:
            with self._started.pop():
                pass


def output_of(process):
    """Both streams of a process that must succeed."""
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stdout + stderr
    return stdout, stderr


def wait_for(condition):
    """If it never holds, the test times out."""
    while not condition():
        time.sleep(0.1)


@contextlib.contextmanager
def two_hosts(folder):
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}: apt-get install iproute2 util-linux")
    hosts = Hosts(folder)
    try:
        hosts.boot()
        yield hosts
    finally:
        hosts.kill_all_but()


def slurm_task(number, node, local_rank, tasks_per_node, size, nodes="gpu[08-09]", job=4242):
    """What srun gives a task."""
    step = {"ID": 0, "NUM_TASKS": size, "TASKS_PER_NODE": tasks_per_node, "NODELIST": nodes}
    task = {"PROCID": number, "NODEID": node, "LOCALID": local_rank, "NTASKS": size, "JOB_ID": job}
    named = task | {f"STEP_{name}": value for name, value in step.items()}
    return {f"SLURM_{name}": str(value) for name, value in named.items()}
