"""Starting torch.distributed and choosing this rank's device."""

import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from zeropp import log
from zeropp.errors import UsageError

_LAUNCHER_NAMES = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
}


def get_local_rank() -> int:
    return max(0, int(os.environ.get("LOCAL_RANK", "0")))


def local_device() -> torch.device:
    """`cuda:LOCAL_RANK` if there is a GPU; ranks share cards when there are too few."""
    if not torch.cuda.is_available() or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:  # no launcher says, so the script has chosen
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", get_local_rank() % torch.cuda.device_count())


def _is_loopback(host: str) -> bool:
    try:
        return socket.gethostbyname(host).startswith("127.")
    except OSError:  # gloo falls back to loopback for a name that does not resolve
        return True


def _choose_gloo_interface() -> None:
    """gloo listens where the host's name points, which other nodes often cannot reach."""
    size = os.environ.get("WORLD_SIZE")
    one_host = os.environ.get("LOCAL_WORLD_SIZE", size) == size
    one_host |= os.environ.get("MASTER_ADDR", "localhost").startswith(("localhost", "127."))
    if one_host or "GLOO_SOCKET_IFNAME" in os.environ or not _is_loopback(socket.gethostname()):
        return
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    wanted = [name for name in os.environ.get("NCCL_SOCKET_IFNAME", "").split(",") if name]
    chosen = [name for name, *_ in routes if name.startswith(tuple(w.lstrip("=") for w in wanted))]
    chosen += [name for name, destination, *_ in routes if destination == "00000000"]
    if chosen:
        os.environ["GLOO_SOCKET_IFNAME"] = chosen[0]
        log.info(f"This host's name points at loopback, so GLOO_SOCKET_IFNAME is now {chosen[0]}.")


def _default_backend(device: torch.device) -> str:
    if device.type == "cpu":
        return "gloo"
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > torch.cuda.device_count():
        log.warn_once(
            "This node has more ranks than GPUs, which NCCL refuses, so data travels through "
            "host memory over gloo. Start one rank a GPU for full speed."
        )
        return "gloo"
    return "nccl"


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
    """Join the launcher's process group, or make one of a single rank. Safe to call again."""
    if not dist.is_initialized() and auto_mpi_discovery:
        for ours, theirs in _LAUNCHER_NAMES.items():
            if theirs in os.environ:
                os.environ.setdefault(ours, os.environ[theirs])
    _choose_gloo_interface()
    device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise UsageError(
            "dist_init_required is False, but torch.distributed is not initialised. "
            "Call torch.distributed.init_process_group first, or leave the argument out."
        )
    backend = dist_backend or _default_backend(device)
    if init_method is None and max(world_size, int(os.environ.get("WORLD_SIZE", "1"))) == 1:
        dist.init_process_group(
            backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout
        )
        return
    os.environ.setdefault("MASTER_PORT", str(distributed_port))
    dist.init_process_group(backend, init_method, timeout, world_size=world_size, rank=rank)
