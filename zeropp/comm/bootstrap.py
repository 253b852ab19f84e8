"""Starting torch.distributed and choosing this rank's device."""

import os
import socket
from datetime import timedelta
from typing import Any
from urllib.parse import urlparse

import torch
import torch.distributed as dist

from zeropp import log
from zeropp.comm import launch_order, timeouts
from zeropp.comm.control import connect_within
from zeropp.comm.deadline import connect_nccl_within, first_line, if_only_slow, within
from zeropp.comm.discovery import discover, task_on_node
from zeropp.comm.interfaces import choose_gloo_interface
from zeropp.comm.roll_call import Roll, call_roll
from zeropp.errors import RankError, UsageError
from zeropp.op_builder.cuda import why_not_cuda
from zeropp.plan.grid import Grid

_GRACE_SECONDS = 2  # for torch's own timeout to come first, whose error counts the missing ranks
# From this release on, NCCL connects as a process group is made, and ignores `set_device`.
_CONNECTS_AT_ONCE = "2.15.0.dev0"


def get_local_rank() -> int:
    if "LOCAL_RANK" not in os.environ:  # scripts use it as the number of their GPU
        return local_device().index or 0
    return max(0, int(os.environ["LOCAL_RANK"]))


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def has_peers() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def grid_of_job() -> Grid:
    """Return a grid with all ranks in one row. Unlike `current_world`, this is not collective."""
    return Grid.of_one_row(dist.get_rank(), dist.get_world_size())


def uses_gpu() -> bool:
    return torch.cuda.is_available() and os.environ.get("DS_ACCELERATOR") != "cpu"


def local_device() -> torch.device:
    """`cuda:LOCAL_RANK` if there is a GPU; ranks share cards when there are too few."""
    if not uses_gpu():
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        index = get_local_rank()
    else:  # the script may have chosen; if not, the tasks of a sweep must not all take GPU 0
        bound = getattr(dist.group.WORLD, "bound_device_id", None)
        index = torch.cuda.current_device() or (bound and bound.index) or task_on_node()
    return torch.device("cuda", index % torch.cuda.device_count())


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Join the launcher's process group, or make one of a single rank. Safe to call again.

    `timeout` becomes the process group's. The wait for the other ranks to start is bounded by
    `config`'s timeout instead, if it has one.
    """
    timeout = timeout or timeouts.from_environment()
    if not dist.is_initialized() and auto_mpi_discovery:
        needs_master = init_method in (None, "env://") and dist_backend != "mpi"
        discover(distributed_port, rank, world_size, needs_master)
    device = local_device()
    if device.type == "cuda":
        if reason := why_not_cuda():
            raise UsageError(reason)
        torch.cuda.set_device(device)
        launch_order.ask_for_order()
    backend = dist_backend or ("nccl" if device.type == "cuda" else "gloo")
    if dist.is_initialized():
        _choose_interface_unaided(dist.get_world_size())
    elif dist_init_required is False:
        raise UsageError(
            "dist_init_required is False, but torch.distributed is not initialised. "
            "Call torch.distributed.init_process_group first, or leave the argument out."
        )
    elif init_method is None and max(world_size, int(os.environ.get("WORLD_SIZE") or 1)) == 1:
        alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group(backend, **alone, timeout=timeout, device_id=_card_for(backend))
    elif backend == "mpi":  # it finds the other ranks by itself
        dist.init_process_group(backend, timeout=timeout)
    else:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        seconds = (
            timeouts.configured(config) or (timeout or dist.default_pg_timeout).total_seconds()
        )
        _join(backend, init_method or "env://", rank, world_size, timeout, seconds)
    timeouts.remember(timeout)


def _join(
    backend: str, url: str, rank: int, size: int, timeout: timedelta | None, seconds: float
) -> None:
    """Start the default process group with `timeout`, waiting up to `seconds` for its ranks."""
    store, rank, size, roll = _meet(url, rank, size, seconds)
    os.environ.setdefault("GROUP_RANK", str(roll.hosts.index(socket.gethostname())))
    if roll.master:
        choose_gloo_interface(roll.master)
    elif len(roll.hosts) > 1:
        _choose_interface_unaided(size)
    if backend == "nccl" and roll.why_not_nccl:
        backend = "gloo"
        log.warn_once(
            f"{roll.why_not_nccl}, which NCCL refuses, so data travels through host memory over "
            "gloo. Start one rank a GPU for full speed."
        )
    # Set the store up as `init_process_group` does when it makes the store itself.
    store.set_timeout(timeout or dist.default_pg_timeout)
    store = dist.PrefixStore("default_pg", store)
    options: dict[str, Any] = {"store": store, "rank": rank, "world_size": size, "timeout": timeout}
    card = _card_for(backend)
    connect = connect_nccl_within if card else connect_within
    connect(seconds, lambda: dist.init_process_group(backend, **options, device_id=card))


def _card_for(backend: str) -> torch.device | None:
    """Return the default process group's `device_id`, without which torch would guess a GPU.

    Older releases follow `set_device` and get none. With one, they would hang a script that makes
    a gloo group of some ranks: the others wait for those in a split of NCCL's communicator.
    """
    needed = "nccl" in backend and uses_gpu() and torch.__version__ >= _CONNECTS_AT_ONCE
    return local_device() if needed else None


def _meet(url: str, rank: int, size: int, seconds: float) -> tuple[dist.Store, int, int, Roll]:
    """Wait for all ranks at the job's store. Return the store, rank, world size and `Roll`."""
    master, place = urlparse(url).hostname or "", url
    if url == "env://":
        needed = ["MASTER_ADDR"] + ["RANK"] * (rank < 0) + ["WORLD_SIZE"] * (size < 0)
        if missing := [name for name in needed if not os.environ.get(name)]:
            raise UsageError(
                f"This is one of several ranks, but it has no {' and no '.join(missing)}. Start it "
                "with zeropp launch, torchrun, srun or mpirun, or set RANK, WORLD_SIZE, LOCAL_RANK "
                "and MASTER_ADDR (the address of rank 0's node) in each process."
            )
        master = os.environ["MASTER_ADDR"]
        place = f"{master}:{os.environ['MASTER_PORT']}"
    timeout, device = timedelta(seconds=seconds), local_device()

    def meet() -> tuple[dist.Store, int, int, Roll]:
        store, own_rank, ranks = next(dist.rendezvous(url, rank, size, timeout=timeout))
        store.set_timeout(timeout)
        return store, own_rank, ranks, call_roll(store, own_rank, ranks, device, master)

    try:
        return within(seconds + _GRACE_SECONDS, meet)
    except dist.DistError as error:
        raise RankError(
            f"The ranks could not meet at {place}: {first_line(error)}\nIf the port is in "
            "use, set MASTER_PORT to a free one. Otherwise check that every rank has started, with "
            "a RANK of its own, and that MASTER_ADDR is an address of rank 0's node that the other "
            f"nodes can reach. {if_only_slow(seconds)}"
        ) from error


def _choose_interface_unaided(size: int) -> None:
    """Choose gloo's interface from the environment alone, when no roll call named the master."""
    master = os.environ.get("MASTER_ADDR", "")
    if "LOCAL_WORLD_SIZE" in os.environ:
        several_nodes = int(os.environ["LOCAL_WORLD_SIZE"]) < size
    else:
        several_nodes = size > 1 and bool(master)
    if several_nodes and not master.startswith(("localhost", "127.")):
        choose_gloo_interface(master)
