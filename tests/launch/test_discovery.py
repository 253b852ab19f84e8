"""What `init_distributed` makes of each launcher's variables, up to the point of connecting."""

import os
import socket
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import Log
from two_hosts import slurm_task

import zeropp
from zeropp.errors import RankError, UsageError

PLACE = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]
# Other hosts, which are only looked up. Neither table nor routes are the machine's.
KNOWN = {"gpu08": "10.0.0.1", "rack2-gpu08": "10.0.0.1", "here": "127.0.0.1"}


class ConnectingError(Exception):
    pass


def look_up(host, *_, **__):
    if host not in KNOWN and host not in KNOWN.values():
        raise socket.gaierror(host)
    return [(socket.AF_INET, 0, 0, "", (KNOWN.get(host, host), 0))]


def exported(variables, **arguments):
    """The variables with which it would join other ranks, or None if it stays alone."""
    with (
        mock.patch.dict(os.environ, variables | {"DS_ACCELERATOR": "cpu"}, clear=True),
        mock.patch("socket.getaddrinfo", look_up),
        mock.patch("socket.socket.connect", side_effect=OSError("no route")),
        mock.patch.object(dist, "is_initialized", return_value=False),
        mock.patch.object(dist, "rendezvous", side_effect=ConnectingError),
        mock.patch.object(dist, "init_process_group") as start,
    ):
        try:
            zeropp.init_distributed(**arguments)
        except ConnectingError:
            return dict(os.environ)
    assert start.call_args.kwargs["world_size"] == 1
    return None


def place(variables, **arguments):
    found = exported(variables, **arguments)
    return [int(found[name]) for name in PLACE]


def open_mpi(*values, prefix="OMPI"):
    names = ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"]
    return {f"{prefix}_COMM_WORLD_{name}": str(value) for name, value in zip(names, values)}


def mpich(*values):
    return dict(
        zip(["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"], map(str, values))
    )


def test_the_last_of_512_tasks():
    found = exported(slurm_task(511, 63, 7, "8(x64)", 512, "gpu[08-71]"))
    assert [found[name] for name in [*PLACE, "GROUP_RANK"]] == ["511", "512", "7", "8", "63"]


def test_cyclic_tasks_on_uneven_nodes_are_numbered_node_by_node():
    dealt = [(0, 0), (1, 0), (2, 0), (0, 1), (1, 1)]
    places = [place(slurm_task(number, *at, "2(x2),1", 5)) for number, at in enumerate(dealt)]
    assert places == [[0, 5, 0, 2], [2, 5, 0, 2], [4, 5, 0, 1], [1, 5, 1, 2], [3, 5, 1, 2]]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu08,gpu09", "gpu08"),
        ("gpu[08,11-12],login", "gpu08"),
        ("gpu08,node[1-3,7]", "gpu08"),
        ("rack[2-3]-gpu[08-09]", "rack2-gpu08"),
    ],
)
def test_the_master_is_the_first_node_of_the_step(nodes, first):
    task = slurm_task(1, 1, 0, "1(x2)", 2, nodes) | {"SLURM_JOB_NODELIST": "here"}
    assert exported(task)["MASTER_ADDR"] == first


def test_a_port_is_shared_by_the_tasks_of_a_job_and_not_by_jobs():
    def port(variables, **arguments):
        return exported(variables, **arguments)["MASTER_PORT"]

    task = slurm_task(0, 0, 0, "2", 2)
    assert port(task) == port(slurm_task(1, 0, 1, "2", 2))
    others = [task, task | {"SLURM_JOB_ID": "4243"}, task | {"SLURM_STEP_ID": "1"}]
    others += [open_mpi(0, 2, 0, 2) | {"PMIX_NAMESPACE": job} for job in ("77", "78")]
    assert len(set(map(port, others))) == 5
    assert port(task, distributed_port=1234) == "1234"
    assert port(task | {"MASTER_PORT": "29500"}) == "29500"


@pytest.mark.parametrize(
    "task", [open_mpi(5, 8, 1, 4), open_mpi(5, 8, 1, 4, prefix="MV2"), mpich(5, 8, 1, 4)]
)
def test_each_mpi_is_read_before_the_slurm_step_that_holds_its_daemons(task):
    daemon = slurm_task(1, 1, 0, "1(x2)", 2) | {"SLURM_JOB_NODELIST": "gpu[08-09]"}
    assert place(task | daemon) == [5, 8, 1, 4]
    assert exported(task | daemon)["MASTER_ADDR"] == "gpu08"


def test_open_mpi_5_names_the_host_of_mpirun():
    task = open_mpi(1, 2, 0, 1) | {"PMIX_NAMESPACE": "prterun-rack2-gpu08-5190@1"}
    assert exported(task)["MASTER_ADDR"] == "rack2-gpu08"


BATCH_SCRIPT = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0", "SLURM_NTASKS": "8"}


@pytest.mark.parametrize(
    ("variables", "arguments", "is_told"),
    [
        (BATCH_SCRIPT, {}, True),
        (slurm_task(0, 0, 0, "8", 8) | {"SLURM_STEP_ID": "4294967290"}, {}, True),  # salloc
        (slurm_task(0, 0, 0, "1", 1), {}, False),
        (slurm_task(1, 0, 1, "2", 2), {"auto_mpi_discovery": False}, False),
        (open_mpi(1, 2, 1, 2), {"auto_mpi_discovery": False}, False),
        (slurm_task(0, 0, 0, "2", 2) | {"WORLD_SIZE": "1"}, {}, False),
    ],
)
def test_what_stays_one_rank(variables, arguments, is_told):
    with Log() as log:
        assert exported(variables, **arguments) is None
    assert ("put srun before the command" in log.text) == is_told


@pytest.mark.parametrize(
    ("variables", "arguments", "cards", "chosen", "expected"),
    [
        (slurm_task(3, 0, 3, "4", 4) | {"WORLD_SIZE": "1"}, {}, 4, 0, 3),
        (open_mpi(1, 2, 1, 2), {"auto_mpi_discovery": False}, 4, 0, 1),
        (open_mpi(1, 2, 1, 2), {"auto_mpi_discovery": False}, 4, 2, 2),
        (slurm_task(3, 0, 3, "4", 4) | {"WORLD_SIZE": "1"}, {}, 1, 0, 0),
    ],
)
def test_the_tasks_of_a_sweep_get_a_gpu_each(variables, arguments, cards, chosen, expected):
    set_devices = [chosen]
    gpus = {
        "is_available": lambda: True,
        "device_count": lambda: cards,
        "current_device": lambda: set_devices[-1],
        "set_device": lambda device: set_devices.append(device.index),
    }
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch.multiple(torch.cuda, **gpus),
        mock.patch.object(dist, "is_initialized", return_value=False),
        mock.patch.object(dist, "init_process_group"),
    ):
        zeropp.init_distributed(**arguments)
        assert set_devices[-1] == zeropp.comm.get_local_rank() == expected


def test_what_the_user_has_set_stays():
    task = slurm_task(1, 1, 0, "2(x2)", 4)
    assert place(task | {"WORLD_SIZE": "4"}) == [2, 4, 0, 2]
    assert place(task | {"WORLD_SIZE": "4", "RANK": "1"}) == [1, 4, 0, 2]
    assert place(task, rank=1, world_size=4) == [1, 4, 0, 2]
    by_hand = {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "here"}
    assert exported(task | by_hand)["RANK"] == "3"
    assert exported(task | {"MASTER_ADDR": "here"})["MASTER_ADDR"] == "here"
    assert "LOCAL_RANK" not in exported(task, init_method="file:///x", rank=9, world_size=32)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (mpich(1, 2, 0, 1), "-genv MASTER_ADDR HOST"),
        (
            open_mpi(0, 2, 0, 1) | {"OMPI_MCA_orte_hnp_uri": "7.0;tcp://10.0.0.1:9"},
            "-x MASTER_ADDR",
        ),
        (slurm_task(1, 1, 0, "1(x2)", 2, "n[1-2]"), "'n1', which is not a host name"),
        (slurm_task(1, 1, 0, "1(x2)", 2) | {"WORLD_SIZE": "16"}, "is 16, but srun started 2"),
        (slurm_task(1, 1, 0, "", 2), "SLURM_STEP_TASKS_PER_NODE does not fit"),
        (slurm_task("", 1, 0, "1(x2)", 2), "SLURM_PROCID is not set"),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, "does not say which tasks share a node"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "has no MASTER_ADDR"),
        (open_mpi(1, 2, 1, 2) | {"RANK": "0"}, "RANK is 0, but this is task 1 of mpirun"),
        (
            slurm_task(1, 0, 1, "2", 2) | {"RANK": "0", "WORLD_SIZE": "2"},
            "RANK is 0, but this is task 1 of srun.*Unset RANK",
        ),
    ],
)
def test_what_cannot_be_worked_out_is_named(variables, message):
    with pytest.raises(UsageError, match=message):
        exported(variables)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with (
            mock.patch.dict(os.environ, slurm_task(0, 0, 0, "2", 2), clear=True),
            pytest.raises(RankError, match=rf"(?s)meet at 127.0.0.1:{port}.*set MASTER_PORT"),
        ):
            zeropp.init_distributed(distributed_port=port, timeout=timedelta(seconds=5))
