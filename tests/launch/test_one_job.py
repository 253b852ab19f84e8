"""However its ranks are started, a job on two hosts has the losses that torchrun gives."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from two_hosts import output_of, slurm_task

TRAIN = Path(__file__).with_name("report_training.py")
ON_CPU = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "PYTHONPATH": Path(__file__).parents[2]}
# Host, RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE and GROUP_RANK.
TWO_AND_ONE = [["gpu08", 0, 3, 0, 2, 0], ["gpu08", 1, 3, 1, 2, 0], ["gpu09", 2, 3, 0, 1, 1]]


def reports(stdout):
    return sorted(map(json.loads, stdout.splitlines()), key=lambda report: report["place"][1])


@pytest.fixture(scope="module")
def under_torchrun(booted):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    flags = ["--local-addr=127.0.0.1", "--nproc-per-node=3"]
    one_task = slurm_task(0, 0, 0, "1(x2)", 2)  # torchrun under srun must stay torchrun
    stdout, _ = booted.run("gpu08", *torchrun, *flags, TRAIN, env=ON_CPU | one_task)
    assert [report["place"][1:3] for report in reports(stdout)] == [[0, 3], [1, 3], [2, 3]]
    return [report["losses"] for report in reports(stdout)]


def check(stdout, places, losses):
    assert [report["place"] for report in reports(stdout)] == places
    for report, expected in zip(reports(stdout), losses, strict=True):
        assert report["losses"] == pytest.approx(expected, rel=1e-5)
        assert report["interface"] == "cable"


def test_srun_with_uneven_nodes_and_cyclic_placement(hosts, under_torchrun):
    placed = [("gpu08", 0, 0), ("gpu09", 1, 0), ("gpu08", 0, 1)]
    tasks = [
        hosts.start(host, sys.executable, TRAIN, env=ON_CPU | slurm_task(number, *at, "2,1", 3))
        for number, (host, *at) in enumerate(placed)
    ]
    stdout, stderr = map("".join, zip(*map(output_of, tasks)))
    check(stdout, TWO_AND_ONE, under_torchrun)
    assert stderr.count("The 3 tasks of srun meet at gpu08:") == 1


def mpirun(*flags):
    if not shutil.which("ompi_info"):
        pytest.skip("needs Open MPI: apt-get install openmpi-bin")
    exports = [flag for name in ON_CPU for flag in ("-x", name)]
    return ["mpirun", "--allow-run-as-root", "--bind-to", "none", *exports, *flags]


def test_mpirun_with_no_master_addr(sshd, hosts, under_torchrun):
    command = mpirun("-n", "3", "-H", "gpu08:2,gpu09:1")
    stdout, stderr = hosts.run("gpu08", *command, sys.executable, TRAIN, env=ON_CPU)
    check(stdout, TWO_AND_ONE, under_torchrun)
    assert "one after another" not in stderr


def test_mpirun_that_deals_ranks_round_the_nodes_is_told_so(sshd, hosts, under_torchrun):
    flags = ["--map-by", "node", "-x", "NCCL_SOCKET_IFNAME=^lo,docker0"]
    command = mpirun("-n", "3", "-H", "gpu08:2,gpu09:1", *flags)
    stdout, stderr = hosts.run("gpu08", *command, sys.executable, TRAIN, env=ON_CPU)
    places = [["gpu08", 0, 3, 0, 2, 0], ["gpu09", 1, 3, 0, 1, 1], ["gpu08", 2, 3, 1, 2, 0]]
    check(stdout, places, under_torchrun)
    assert stderr.count("not numbered one after another") == 1
