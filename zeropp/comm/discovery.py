"""Turning the variables that srun and mpirun set into those that torchrun sets."""

import multiprocessing
import os
import re
import zlib
from typing import NamedTuple

from zeropp import log
from zeropp.comm.interfaces import is_own, resolve
from zeropp.errors import UsageError

DEFAULT_PORT = 29500
_JOB_PORTS = range(15000, DEFAULT_PORT)  # below those that Linux gives to outgoing connections
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers a batch script and salloc's shell from here

# Rank, world size, local rank and local world size, in Open MPI, MVAPICH, MPICH and Intel MPI.
_MPI_NAMES = [
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    [f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
]


class _Task(NamedTuple):
    """This process, as its launcher describes it."""

    launcher: str
    number: int  # the launcher's own count, which need not go node by node
    rank: int
    size: int
    local_rank: int
    local_size: int | None
    node: int | None
    job: str  # the same in all tasks, and different in other jobs; empty if unknown


def discover(
    port: int = DEFAULT_PORT, rank: int = -1, world_size: int = -1, needs_master: bool = True
) -> bool:
    """If srun or mpirun started this rank, export torchrun's variables and return True.

    Variables that are set already are kept. Ranks that something else has numbered, such as
    torchrun under srun or the caller through `rank` and `world_size`, are left alone.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return False
    rank = rank if rank >= 0 else _number("RANK", -1)
    world_size = world_size if world_size > 0 else _number("WORLD_SIZE", -1)
    task = _mpi_task() or _slurm_task()
    if task is None:
        if rank < 0 and world_size < 0:
            _explain_running_alone()
        return False
    if rank < 0 and world_size not in (-1, 1, task.size):
        raise UsageError(
            f"WORLD_SIZE is {world_size}, but {task.launcher} started {task.size} tasks. Start "
            "one task for each GPU and unset WORLD_SIZE, or run torchrun in each task."
        )
    if rank not in (-1, task.number, task.rank):
        # RANK differs from the launcher's. With the other variables set too, that may be the user's
        # own numbering. Without them, it is left over from the shell that started the tasks.
        no_master = needs_master and not os.environ.get("MASTER_ADDR")
        if task.size > 1 and (world_size < 0 or (world_size == task.size and no_master)):
            raise UsageError(
                f"RANK is {rank}, but this is task {task.number} of {task.launcher}. A RANK that "
                "was exported before the tasks started is the same in all of them. Unset RANK, or "
                "set RANK, WORLD_SIZE and MASTER_ADDR inside each task."
            )
        return False
    if world_size not in (-1, task.size):
        return False

    found = {
        "RANK": task.rank if rank < 0 else rank,
        "WORLD_SIZE": task.size,
        "LOCAL_RANK": task.local_rank,
        "LOCAL_WORLD_SIZE": task.local_size,
        "LOCAL_SIZE": task.local_size,  # DeepSpeed's name
        "GROUP_RANK": task.node,
    }
    if needs_master:
        if port == DEFAULT_PORT and task.job:  # jobs that share a node must not share a port
            port = _JOB_PORTS[zlib.crc32(task.job.encode()) % len(_JOB_PORTS)]
        os.environ["MASTER_ADDR"] = os.environ.get("MASTER_ADDR") or _master(task)
        os.environ["MASTER_PORT"] = os.environ.get("MASTER_PORT") or str(port)
    for name, value in found.items():
        if value is not None and not os.environ.get(name):
            os.environ[name] = str(value)
    if needs_master and task.size > 1:
        place = "{MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ)
        log.info(f"The {task.size} tasks of {task.launcher} meet at {place}, as one job.")
    return True


def task_on_node() -> int:
    """Return the local rank that srun or mpirun gave this task, even outside a job; else 0."""
    # A task that spawns its own ranks also chooses their GPUs.
    if multiprocessing.parent_process():
        return 0
    names = [*(names[2] for names in _MPI_NAMES), "SLURM_LOCALID"]
    return next((_number(name) for name in names if os.environ.get(name)), 0)


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, "")
    if not text and default is not None:
        return default
    try:
        return int(text)
    except ValueError:
        raise UsageError(
            f"{name} is {repr(text) if text else 'not set'}, where the launcher should have left "
            "a number. Pass its variables on unchanged, also into a container."
        ) from None


def _mpi_task() -> _Task | None:
    for names in _MPI_NAMES:
        if names[0] in os.environ and names[2] in os.environ:
            rank, size, local_rank = map(_number, names[:3])
            local_size = _number(names[3], 0) or None
            ids = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID")
            job = next(filter(None, map(os.environ.get, ids)), "")
            return _Task("mpirun", rank, rank, size, local_rank, local_size, None, job)
    return None


def _slurm_task() -> _Task | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too. Only srun sets the step's variables.
    size, step = _number("SLURM_STEP_NUM_TASKS", 1), _number("SLURM_STEP_ID", 0)
    if size == 1 or not 0 <= step < _FIRST_SPECIAL_STEP or _typed_into_srun_shell():
        return None
    counts = _tasks_per_node(os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    number, node, local_rank = map(_number, ("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID"))
    if sum(counts) != size or node >= len(counts) or local_rank >= counts[node]:
        raise UsageError(
            f"SLURM_STEP_TASKS_PER_NODE does not fit task {local_rank} of node {node}, in a step "
            f"of {size} tasks. Pass srun's variables on unchanged, also into a container."
        )
    # Hops need a node's ranks to be neighbours, which a cyclic distribution's tasks are not.
    rank = sum(counts[:node]) + local_rank
    job = f"{os.environ.get('SLURM_JOB_ID')}.{step}"
    return _Task("srun", number, rank, size, local_rank, counts[node], node, job)


def _typed_into_srun_shell() -> bool:
    """`srun --pty bash` may have several tasks, but only the first runs what the user types.

    Such a command has a terminal, and the shell has given it a Unix process group of its own.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.getpgrp() == os.getsid(0):
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _tasks_per_node(text: str) -> list[int]:
    """`2(x3),1` means three nodes of two tasks, then a node of one."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def _first_host(nodes: str) -> str:
    """`rack[2-3]-gpu[08,11-12],login` starts with `rack2-gpu08`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _master(task: _Task) -> str:
    """The address of rank 0's node."""
    if task.local_size == task.size:
        return "127.0.0.1"
    if task.launcher == "srun":
        host = _first_host(os.environ.get("SLURM_STEP_NODELIST", ""))
        if resolve(host) is None:
            raise UsageError(
                f"SLURM calls the first node {host!r}, which is not a host name here. Export "
                "MASTER_ADDR as that node's address before srun."
            )
        return host
    # MPI does not say where rank 0 is. It is nearly always on mpirun's host, so assume that, and
    # have rank 0 check it.
    hosts = [host for host in _hosts_of_mpirun() if resolve(host)]
    # Every node may have the same address on a bridge such as docker0, so try local addresses last.
    hosts.sort(key=is_own)
    if not hosts or (task.rank == 0 and not is_own(hosts[0])):
        raise UsageError(
            "mpirun does not tell the ranks which node rank 0 is on. Name that node with "
            "`mpirun -x MASTER_ADDR=HOST`, or in MPICH and Intel MPI `-genv MASTER_ADDR HOST`."
        )
    return hosts[0]


def _hosts_of_mpirun() -> list[str]:
    contact = os.environ.get("OMPI_MCA_orte_hnp_uri", "")  # noqa: SIM112
    if found := re.search(r"tcp://([\d.,]+):", contact):
        return found[1].split(",")  # Open MPI 4: one address for each interface
    if found := re.fullmatch(r"prterun-(.+)-\d+@\d+", os.environ.get("PMIX_NAMESPACE", "")):
        return [found[1]]  # Open MPI 5
    return [_first_host(os.environ.get("SLURM_JOB_NODELIST", ""))]


def _explain_running_alone() -> None:
    if _number("SLURM_NTASKS", 1) > 1 and os.environ.get("SLURM_STEP_NUM_TASKS") != "1":
        log.warn_once(
            f"This allocation has {os.environ['SLURM_NTASKS']} tasks, but srun did not start this "
            "program in them, so it is one rank. To use them all, put srun before the command."
        )
    elif _number("PMI_SIZE", 1) > 1:
        raise UsageError(
            f"PMI_SIZE is {os.environ['PMI_SIZE']}, but this MPI launcher does not say which tasks "
            "share a node. Set RANK, WORLD_SIZE, LOCAL_RANK and MASTER_ADDR in each task, or set "
            "WORLD_SIZE=1 to keep the tasks apart."
        )
