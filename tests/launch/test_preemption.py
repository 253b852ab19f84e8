"""A job that is told to stop gets to save, and one that fails is started again."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import interrupted_training
import pytest
import torch
from two_hosts import ON_CPU, wait_for
from wide_cases import wide_test

pytestmark = pytest.mark.slow

LAUNCH = [sys.executable, "-m", "zeropp", "launch"]
DEEPSPEED = [sys.executable, "-m", "zeropp.integrations", "deepspeed"]
# A launcher that would kill the ranks at once if it took a stop for a failure.
IMPATIENT = [
    sys.executable,
    "-c",
    "import sys, zeropp.cli.launch_job as job, zeropp.cli.main as main\n"
    "job._SECONDS_AFTER_FAILURE = 0; sys.exit(main.main())",
    "launch",
]
TRAIN = interrupted_training.__file__
TWO_NODES = "gpu08 slots=1\ngpu09 slots=1\n"


@pytest.fixture
def start(tmp_path):
    """Starts a command on this host, in a process group of its own."""
    jobs, env = [], os.environ | {name: str(value) for name, value in ON_CPU.items()}

    def start(*command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        jobs.append(
            subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True, **pipes)
        )
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
        job.wait()


def descendants(pid):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int((entry / "stat").read_text().rpartition(")")[2].split()[1]) == pid:
                found += [int(entry.name), *descendants(int(entry.name))]
    return found


def is_running(pid):
    with contextlib.suppress(OSError):
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def check_resumption(launch, folder, story):
    """Each entry is a mishap, the launcher's status, and the steps that the attempts began at."""
    for mishap, status, began in story:
        job = launch("--max_restarts=1", TRAIN, mishap)
        stdout, stderr = job.communicate()
        assert (job.returncode, stdout.split()) == (status, began), stderr
    found, wanted = torch.load(folder / "weights.pt"), interrupted_training.unbroken_weights()
    torch.testing.assert_close(dict(found), dict(wanted), rtol=0, atol=1e-5)


def test_a_job_that_is_interrupted_ends_at_the_weights_of_an_unbroken_run(start, tmp_path):
    story = [("saving:3", 143, ["0"]), ("async:5", 143, ["3"]), ("killed:8", 0, ["5", "6"])]
    check_resumption(lambda *rest: start(*LAUNCH, "--num_gpus=2", *rest), tmp_path, story)


@wide_test
def test_so_does_one_on_two_hosts_under_the_deepspeed_command(sshd, hosts, tmp_path):
    def launch(*rest):
        return hosts.start("gpu08", *DEEPSPEED, "-H", "hosts", *rest, cwd=tmp_path, env=ON_CPU)

    (tmp_path / "hosts").write_text(TWO_NODES)
    check_resumption(launch, tmp_path, [("handler:3", 143, ["0"]), ("killed:8", 0, ["3", "6"])])
    assert not [line for line in hosts.processes().values() if sys.executable in line]


# Rank 0 is done at once, and fails. Rank 1 saves until the test lets it finish.
SAVES = """
import os, pathlib, signal, subprocess, sys, time
rank, got = os.environ["RANK"], []
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, lambda number, _: got.append(number))
worker = subprocess.Popen(["sleep", "170"])
os.write(1, b"%d\\n" % os.getpid())
while not got:
    time.sleep(0.02)
if rank == "0":
    sys.exit(1)
pathlib.Path("saving").touch()
while not os.path.exists("finish"):
    time.sleep(0.02)
print("saved after", got, "worker", worker.poll())
"""


def begin_saves(launch, folder, *flags):
    (folder / "script.py").write_text(SAVES)
    job = launch(*flags, "--max_restarts=3", "script.py")
    return job, [int(job.stdout.readline()) for _ in range(2)]


def finish_saves(job, folder, meanwhile=lambda: None):
    wait_for((folder / "saving").exists)
    time.sleep(0.7)  # for a wrong signal to arrive
    meanwhile()
    time.sleep(0.7)
    (folder / "finish").touch()
    return job.wait(), job.stdout.read(), job.stderr.read()


@pytest.mark.parametrize("whom", ["process group", "every process"])
def test_each_rank_gets_one_sigterm_and_its_time(start, tmp_path, whom):
    job, _ = begin_saves(lambda *rest: start(*IMPATIENT, *rest), tmp_path, "--num_gpus=2")
    wait_for(lambda: len(descendants(job.pid)) == 5)
    everyone = descendants(job.pid)
    send([-job.pid] if whom == "process group" else [job.pid, *everyone], signal.SIGTERM)
    status, stdout, stderr = finish_saves(job, tmp_path, meanwhile=job.terminate)
    worker = None if whom == "process group" else -15
    assert (status, stdout) == (143, f"saved after [15] worker {worker}\n"), stderr
    assert "The ranks have 600 s" in stderr and "restart" not in stderr
    assert not any(map(is_running, everyone))


def test_ranks_that_outstay_the_grace_are_killed(start, tmp_path):
    flags = ["--num_gpus=2", "--grace_seconds=0.5"]
    job, ranks = begin_saves(lambda *rest: start(*LAUNCH, *rest), tmp_path, *flags)
    job.terminate()
    stdout, stderr = job.communicate()
    assert (job.returncode, stdout) == (143, "") and not any(map(is_running, ranks))
    assert "after 0.5 s. If they were still saving, raise --grace_seconds" in stderr


def test_a_shell_script_is_waited_for_with_its_children(start, tmp_path):
    (tmp_path / "run.sh").write_text(f'#!/bin/sh\n"{sys.executable}" "$1"\necho unreachable\n')
    (tmp_path / "run.sh").chmod(0o755)
    flags = ["--num_gpus=2", "--no_python", "--no_local_rank", "./run.sh"]
    job, _ = begin_saves(lambda *rest: start(*IMPATIENT, *flags, rest[-1]), tmp_path)
    job.terminate()
    assert finish_saves(job, tmp_path)[:2] == (143, "saved after [15] worker -15\n")


@pytest.fixture
def over_ssh(sshd, hosts, tmp_path):
    (tmp_path / "hosts").write_text(TWO_NODES)
    return lambda *rest: hosts.start(
        "gpu08", *LAUNCH, "--hostfile=hosts", *rest, cwd=tmp_path, env=ON_CPU
    )


def test_ssh_outlasts_a_sigterm_to_every_process(over_ssh, hosts, tmp_path):
    job, _ = begin_saves(over_ssh, tmp_path)
    ours = [pid for pid, line in hosts.processes().items() if sys.executable in line]
    send({job.pid, *descendants(job.pid), *ours}, signal.SIGTERM)
    status, stdout, stderr = finish_saves(job, tmp_path)
    assert (status, stdout) == (143, "saved after [15] worker None\n"), stderr
    assert not any(map(is_running, ours))


def test_a_second_ctrl_c_kills_the_ranks_of_every_node(over_ssh, tmp_path):
    job, ranks = begin_saves(over_ssh, tmp_path)
    job.send_signal(signal.SIGINT)
    wait_for((tmp_path / "saving").exists)
    job.send_signal(signal.SIGINT)
    assert (job.communicate()[0], job.returncode) == ("", 130)
    assert not any(map(is_running, ranks))


# Rank 1 always fails, and only the launchers can tell rank 0. Both leave a child behind.
FAILS = """
import os, subprocess, sys, time
rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
child = subprocess.Popen(["sleep", "170"], preexec_fn=os.setpgrp)
os.write(1, f"{attempt} {rank} {child.pid}\\n".encode())
if rank == "0":
    open(f"began{attempt}", "w").close()
    time.sleep(170)
while not os.path.exists(f"began{attempt}"):
    time.sleep(0.02)
sys.exit(7)
"""


@pytest.fixture
def node(start):
    """Starts one of two nodes that meet on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--num_nodes=2", "--num_gpus=1", "--master_addr=127.0.0.1", f"--master_port={port}"]
    return lambda *rest: start(*LAUNCH, *flags, *rest)


def test_nodes_started_by_hand_restart_together_until_the_restarts_are_spent(node, tmp_path):
    (tmp_path / "script.py").write_text(FAILS)
    jobs = [node("--max_restarts=2", "script.py") for _ in range(2)]
    outputs = [job.communicate() for job in jobs]
    lines = sorted(line.split() for stdout, _ in outputs for line in stdout.splitlines())
    assert [line[:2] for line in lines] == [[attempt, rank] for attempt in "012" for rank in "01"]
    assert [job.returncode for job in jobs] == [7, 7]
    assert not any(is_running(line[2]) for line in lines)
    for _, stderr in outputs:
        assert stderr.count("exited with status 7") == 3 and "(restart 2 of 2)" in stderr


def test_a_lost_node_can_be_replaced_and_a_signal_to_one_stops_all(node, tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, time; print(os.environ['TORCHELASTIC_RESTART_COUNT']); time.sleep(170)"
    )
    flags = ["--max_restarts=3", "script.py"]
    first, second = (node(f"--node_rank={number}", *flags) for number in range(2))
    assert [job.stdout.readline() for job in (first, second)] == ["0\n", "0\n"]
    second.kill()
    second = node("--node_rank=1", *flags)
    assert [job.stdout.readline() for job in (first, second)] == ["1\n", "1\n"]
    second.terminate()
    stdout, stderr = first.communicate()
    assert (stdout, first.returncode, second.wait()) == ("", 143, 143)
    assert "lost the launcher on" in stderr


def test_nodes_whose_flags_disagree_start_nothing(node):
    jobs = [node(f"--max_restarts={number}", __file__) for number in range(2)]
    for job in jobs:
        assert "Give every node the same" in job.communicate()[1] and job.returncode == 1
