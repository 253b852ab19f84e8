"""`zeropp launch --hostfile`: what the ranks are given, and how a job ends."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
from two_hosts import ON_CPU, output_of, wait_for

from zeropp.cli.main import main

pytestmark = pytest.mark.slow

TWO_NODES = "gpu08 slots=1\ngpu09 slots=1\n"


@pytest.fixture
def launch(sshd, hosts, tmp_path):
    """Starts a job from an awkwardly named folder, which is also `launch.folder`."""

    def start(hostfile, script, *arguments, on="gpu08", env=None):
        for name, text in {"hostfile": hostfile, "script.py": script}.items():
            if not (start.folder / name).exists():  # or another node may be reading it
                (start.folder / name).write_text(text)
        command = [sys.executable, "-m", "zeropp", "launch", "--hostfile=hostfile", *arguments]
        return hosts.start(on, *command, cwd=start.folder, env=ON_CPU | (env or {}))

    start.folder = tmp_path / "it's a $folder"
    start.folder.mkdir()
    return start


REPORT = """
import json, os, socket, sys
names = os.environ["PYTHON_REPORTS"].split()
values = [socket.gethostname(), *map(os.environ.get, names), os.getcwd(), *sys.argv[1:]]
os.write(1, json.dumps(values).encode() + b"\\n")
"""


def reports(*jobs):
    return sorted(json.loads(line) for job in jobs for line in output_of(job)[0].splitlines())


def test_ranks_get_their_gpus_folder_arguments_and_variables(launch, tmp_path):
    (tmp_path / ".deepspeed_env").write_text("AT_HOME=a=b\nIN_BOTH=home\n")
    (launch.folder / ".deepspeed_env").write_text("# note\n\nexport IN_BOTH='x $y; \"z\"'\r\n")
    names = "RANK WORLD_SIZE CUDA_VISIBLE_DEVICES AT_HOME IN_BOTH NCCL_DEBUG NCCL_HOSTID PRIVATE"
    env = {"NCCL_DEBUG": "WARN", "NCCL_HOSTID": "mine", "PRIVATE": "1", "IN_BOTH": "shell"}
    env |= {"MLFLOW_RUN_ID": "7", "MV2_USE_CUDA": "1"}
    names += " MLFLOW_RUN_ID MV2_USE_CUDA NCCL_LAUNCH_ORDER_IMPLICIT"
    env |= {"HOME": tmp_path, "PYTHON_REPORTS": names}
    hostfile = "# rack 2\ngpu09 slots=3  # new\n\ndown slots=8\ngpu08\tslots=1\n"
    text = ["two words", "", "$HOME `id` 'a' \"b\" ; *\nü", "--hostfile", "--"]
    flags = ["--exclude=down@gpu09:1", "--no_local_rank"]
    job = launch(hostfile, REPORT, *flags, "script.py", *text, env=env)
    same = ["a=b", 'x $y; "z"', "WARN", None, None, "7", "1", "1", str(launch.folder), *text]
    assert reports(job) == [
        ["gpu08", "2", "3", None, *same],
        ["gpu09", "0", "3", "0,2", *same],
        ["gpu09", "1", "3", "0,2", *same],
    ]


@pytest.mark.parametrize(
    ("flags", "host", "gpus", "over_ssh"),
    [
        (["--include=gpu09:3"], "gpu09", "3", True),
        (["--num_nodes=1", "--num_gpus=1"], "gpu08", None, False),
    ],
)
def test_one_node_is_reached_by_ssh_unless_it_is_this_one(launch, flags, host, gpus, over_ssh):
    env = {"PYTHON_REPORTS": "WORLD_SIZE CUDA_VISIBLE_DEVICES PRIVATE", "PRIVATE": "1"}
    job = launch("gpu08 slots=4\ngpu09 slots=4", REPORT, *flags, "--module", "script", env=env)
    private = None if over_ssh else "1"
    assert reports(job) == [[host, "1", gpus, private, str(launch.folder), "--local_rank=0"]]


def test_no_ssh_starts_only_this_node(launch):
    flags = ["--no_ssh", "--master_addr=gpu08", "--master_port=1234", "script.py"]
    env = {"PYTHON_REPORTS": "RANK WORLD_SIZE MASTER_PORT"}
    jobs = [
        launch("a slots=1\nb slots=2", REPORT, f"--node_rank={number}", *flags, on=host, env=env)
        for number, host in enumerate(["gpu08", "gpu09"])
    ]
    assert [report[:4] for report in reports(*jobs)] == [
        [host, str(rank), "3", "1234"] for rank, host in enumerate(["gpu08", "gpu09", "gpu09"])
    ]


WAIT = """
import os, signal, socket, sys, time
def on_sigterm(*_):
    open(socket.gethostname() + ".was_asked", "w").close()
    sys.exit(1)
signal.signal(signal.SIGTERM, on_sigterm)
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
os.write(1, f"{socket.gethostname()} {os.getpid()}\\n".encode())
for _ in range(1700):  # a signal that comes just before a sleep is handled only after it
    time.sleep(0.1)
"""


def left_running(hosts):
    return [line for line in hosts.processes().values() if sys.executable in line]


@pytest.mark.parametrize(
    ("target", "sent", "status", "message", "asked"),
    [
        ("gpu09", signal.SIGUSR1, 7, "gpu09 ended with status 7", ["gpu08"]),
        ("launcher", signal.SIGINT, 130, "stopped all nodes on SIGINT", ["gpu08", "gpu09"]),
        ("launcher", signal.SIGKILL, -9, "", ["gpu08", "gpu09"]),
    ],
    ids=["a rank fails", "Ctrl-C", "the launcher is killed"],
)
def test_a_job_ends_on_every_node(launch, hosts, target, sent, status, message, asked):
    job = launch(TWO_NODES, WAIT, "script.py")
    pids = dict(job.stdout.readline().split() for _ in range(2)) | {"launcher": job.pid}
    os.kill(int(pids[target]), sent)
    assert job.wait() == status
    if sent == signal.SIGKILL:  # nobody is there to wait for the nodes
        wait_for(lambda: not left_running(hosts))
    assert left_running(hosts) == []
    assert message in job.stderr.read()
    assert sorted(path.stem for path in launch.folder.glob("*.was_asked")) == asked


DONE_AT_ONCE = """
import os, time
os.write(1, b"%d\\n" % os.getpid())
time.sleep(170 * int(os.environ["RANK"]))
"""


def test_a_node_whose_ranks_are_done_stops_waiting_for_the_others(launch, hosts):
    flags = ["--no_ssh", "--master_addr=gpu08", "script.py"]
    first = launch(TWO_NODES, DONE_AT_ONCE, "--node_rank=0", *flags)
    launch(TWO_NODES, DONE_AT_ONCE, "--node_rank=1", *flags, on="gpu09")
    rank = first.stdout.readline().strip()
    wait_for(lambda: not os.path.exists(f"/proc/{rank}"))
    time.sleep(1)  # for the launcher to get from the rank's end to its wait
    first.terminate()
    assert first.wait() == 128 + signal.SIGTERM


def test_a_variable_that_no_shell_will_expand_is_pointed_out(launch):
    (launch.folder / "chosen").write_text("A='$meant'\nB=$B:/opt\n")
    env = {"DS_ENV_FILE": "chosen", "PYTHON_REPORTS": "A B"}
    stdout, stderr = output_of(launch("gpu08 slots=1", REPORT, "script.py", env=env))
    assert json.loads(stdout)[1:3] == ["$meant", "$B:/opt"]
    assert re.findall(r"(\w+) keeps its \$", stderr) == ["B"]


def test_a_host_that_cannot_be_reached_is_named(launch, hosts):
    job = launch("gpu08 slots=1\n10.0.0.3 slots=1", WAIT, "script.py")
    assert job.wait() == 255
    assert left_running(hosts) == []
    assert "check that `ssh 10.0.0.3 true` works" in job.stderr.read()


def test_a_node_that_lacks_the_folder_is_named(launch, hosts):
    hosts.run("gpu09", "mount", "-t", "tmpfs", "tmpfs", launch.folder.parent)
    job = launch(TWO_NODES, WAIT, "script.py")
    assert job.wait() == 1
    assert left_running(hosts) == []
    assert f"gpu09 cannot enter {launch.folder}" in job.stderr.read()


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({}, ["--hostfile=hsots"], "hsots cannot be read"),
        ({"hosts": "# none"}, [], "hosts names no host"),
        ({"hosts": "a slots=1\nb"}, [], "Line 2 of hosts is 'b'"),
        ({"hosts": "a slots=0"}, [], "Line 1 of hosts"),
        ({"hosts": "-v slots=1"}, [], "Line 1 of hosts"),
        ({"hosts": "a slots=1\na slots=2"}, [], "names a again"),
        ({}, ["--include=a,b"], "Put @ between hosts"),
        ({}, ["--exclude=c"], "a host of the hostfile (a, b)"),
        ({}, ["--include=a@b:0,2"], "GPU 2 of b, which has slots 0 to 1"),
        ({}, ["--exclude=a@b:0@b:1"], "leaves no GPU"),
        ({}, ["--num_nodes=3"], "there are 2 to choose from"),
        ({}, ["--num_gpus=3"], "b has slots=2"),
        ({}, ["--node_rank=0"], "add --no_ssh"),
        ({}, ["--no_ssh"], "needs this node's --node_rank, from 0 to 1"),
        ({".deepspeed_env": "A=1\nsecret"}, [], ".deepspeed_env is not NAME=value"),
        ({}, [], "needs ssh, which is not on PATH"),
    ],
)
def test_wrong_input_starts_nothing(files, flags, message, tmp_path, monkeypatch, capsys):
    for name, text in ({"hosts": "a slots=4\nb slots=2"} | files).items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    with (
        mock.patch.dict(os.environ, {"HOME": str(tmp_path), "PATH": str(tmp_path)}, clear=True),
        mock.patch("socket.getaddrinfo", side_effect=AssertionError),
        mock.patch.object(subprocess, "Popen", side_effect=AssertionError),
        mock.patch.object(os, "execve", side_effect=AssertionError),
    ):
        assert main(["launch", "--hostfile=hosts", *flags, __file__]) == 1
    stderr = capsys.readouterr().err
    assert message in stderr and "secret" not in stderr
