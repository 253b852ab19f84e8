"""However its ranks are started, a job on two hosts has the losses that torchrun gives."""

import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from two_hosts import ON_CPU, output_of, slurm_task
from wide_cases import wide_test

pytestmark = pytest.mark.slow

TRAIN = Path(__file__).with_name("report_training.py")
TRAINER = TRAIN.with_name("report_trainer.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
# Host, RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE and GROUP_RANK.
TWO_AND_ONE = [["gpu08", 0, 3, 0, 2, 0], ["gpu08", 1, 3, 1, 2, 0], ["gpu09", 2, 3, 0, 1, 1]]


def reports(stdout):
    return sorted(map(json.loads, stdout.splitlines()), key=lambda report: report["place"][1])


@pytest.fixture(scope="module")
def under_torchrun(booted):
    one_task = slurm_task(0, 0, 0, "1(x2)", 2)  # torchrun under srun must stay torchrun
    stdout, _ = booted.run("gpu08", *TORCHRUN, "--nproc-per-node=3", TRAIN, env=ON_CPU | one_task)
    assert [report["place"][1:3] for report in reports(stdout)] == [[0, 3], [1, 3], [2, 3]]
    return [report["losses"] for report in reports(stdout)]


def check(stdout, places, losses):
    assert [report["place"] for report in reports(stdout)] == places
    for report, expected in zip(reports(stdout), losses, strict=True):
        assert report["losses"] == pytest.approx(expected, rel=1e-5)
        assert report["interface"] == "cable"
    gaps = [abs(a - b) for r, e in zip(reports(stdout), losses) for a, b in zip(r["losses"], e)]
    print(f"largest difference from torchrun's losses: {max(gaps):.1e}")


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


def test_a_hostfile_whose_first_host_is_an_alias(sshd, hosts, under_torchrun, tmp_path):
    (tmp_path / "hostfile").write_text("alias08 slots=2\ngpu09 slots=1\n")
    launch = [sys.executable, "-m", "zeropp", "launch", "--hostfile", tmp_path / "hostfile"]
    stdout, stderr = hosts.run("gpu08", *launch, TRAIN, env=ON_CPU)
    check(stdout, TWO_AND_ONE, under_torchrun)
    assert "3 ranks on 2 nodes, which meet at 10.0.0.1" in stderr


def test_nodes_that_number_themselves_meet_at_an_address_with_no_name(hosts):
    flags = ["--num_nodes=2", "--num_gpus=1", "--master_addr=10.0.0.1"]
    launch = [sys.executable, "-m", "zeropp", "launch", *flags, TRAIN]
    nodes = [hosts.start(host, *launch, env=ON_CPU) for host in ("gpu08", "gpu09")]
    found = reports("".join(output_of(node)[0] for node in nodes))
    assert [report["place"][1:3] for report in found] == [[0, 2], [1, 2]]


ONE_EACH = [["gpu08", 0, 2, 0], ["gpu09", 1, 2, 0]]


@pytest.fixture(scope="module")
def trainer_under_torchrun(booted):
    if not all(map(find_spec, ["accelerate", "transformers"])):
        pytest.skip("needs accelerate and transformers")
    stdout, _ = booted.run("gpu08", *TORCHRUN, "--nproc-per-node=2", TRAINER, env=ON_CPU)
    assert [len(report["losses"]) for report in reports(stdout)] == [4, 4]
    return [report["losses"] for report in reports(stdout)]


def test_trainer_under_srun(hosts, trainer_under_torchrun):
    tasks = [
        hosts.start(host, sys.executable, TRAINER, env=ON_CPU | slurm_task(n, n, 0, "1(x2)", 2))
        for n, host in enumerate(["gpu08", "gpu09"])
    ]
    check("".join(output_of(task)[0] for task in tasks), ONE_EACH, trainer_under_torchrun)


@wide_test
def test_trainer_under_mpirun(sshd, hosts, trainer_under_torchrun):
    command = mpirun("-n", "2", "-H", "gpu08,gpu09")
    stdout, _ = hosts.run("gpu08", *command, sys.executable, TRAINER, env=ON_CPU)
    check(stdout, ONE_EACH, trainer_under_torchrun)
