"""Starting this node's ranks through torchrun, with `deepspeed` meaning zeropp."""

import argparse
import contextlib
import logging
import os
import re
import signal
import sys
import threading
import time

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from zeropp.comm.interfaces import address_seen_from, is_own
from zeropp.errors import UsageError
from zeropp.integrations import _enable_in_children


def run_here(args: argparse.Namespace) -> int:
    if not (args.module or args.no_python or os.path.exists(args.script)):
        raise UsageError(f"There is no script {args.script!r}. For a module, add --module.")
    ranks = _choose_devices(args)
    command = [f"--nproc-per-node={ranks}", *_rendezvous(args)]
    command += ["--module"] * args.module + ["--no-python"] * args.no_python
    # torchrun expands ${local_rank} in a script's arguments, and $$ to $.
    command += ["--", args.script] + ["--local_rank=${local_rank}"] * (not args.no_local_rank)
    command += [argument.replace("$", "$$") for argument in args.script_args]

    _enable_in_children()
    os.environ.update(LOCAL_SIZE=str(ranks), ZEROPP_LAUNCHER_PID=str(os.getpid()))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // ranks)))
    logging.disable(logging.ERROR)  # torchrun would bury the rank's own traceback
    _obey_signals_without_ranks()
    try:
        torchrun.run(torchrun.parse_args(command))
    except SignalException as stop:
        print(f"zeropp launch: stopped all ranks on {stop.sigval.name}.", file=sys.stderr)
        return 128 + stop.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        code = failure.exitcode
        how = f"exited with status {code}" if code > 0 else f"got {signal.Signals(-code).name}"
        print(f"zeropp launch: rank {rank} {how}, so all were stopped.", file=sys.stderr)
        return code if code > 0 else 128 - code
    except (OSError, RendezvousError, torch.distributed.DistError) as error:
        raise UsageError(f"The ranks could not be started: {error}") from error
    return 0


def _obey_signals_without_ranks() -> None:
    """Once its ranks are done, torchrun waits for the other nodes for up to five minutes.

    It waits in C++, where Python's signal handlers do not run, so a thread must end the process.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)

    def watch() -> None:
        number = 0
        while number not in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            (number,) = os.read(reader, 1)
        with contextlib.suppress(ChildProcessError):  # raised when no rank is left
            while True:
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                time.sleep(0.1)
        time.sleep(2)  # torchrun ends by itself if it can
        os._exit(128 + number)

    threading.Thread(target=watch, daemon=True).start()


def _choose_devices(args: argparse.Namespace) -> int:
    """The number of ranks on this node, with CUDA_VISIBLE_DEVICES narrowed to match."""
    gpus = torch.cuda.device_count()
    selection = args.include or args.exclude
    if selection is None:
        ranks: int = max(gpus, 1) if args.num_gpus is None else args.num_gpus
        if ranks < 1 or ranks > gpus > 0:
            raise UsageError(f"--num_gpus is {ranks}, but this node has {gpus} GPUs.")
        return ranks
    if not re.fullmatch(r"localhost:\d+(,\d+)*", selection):
        raise UsageError(
            f"{selection!r} does not name GPUs of this node, as localhost:0,1 does. Other nodes "
            "need --hostfile."
        )
    named = sorted({int(slot) for slot in selection.removeprefix("localhost:").split(",")})
    # As in DeepSpeed, these are the node's own numbers, whatever was visible before.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
    rest = [slot for slot in visible.split(",") if slot and slot not in map(str, named)]
    chosen = list(map(str, named)) if args.include else rest
    if not chosen:
        raise UsageError(f"--exclude {selection} leaves no GPU to run on.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
    return len(chosen)


def _rendezvous(args: argparse.Namespace) -> list[str]:
    nodes = 1 if args.num_nodes is None else args.num_nodes
    if not 0 <= (args.node_rank or 0) < nodes:
        raise UsageError(f"--node_rank {args.node_rank or 0} is not one of --num_nodes {nodes}.")
    if nodes > 1 and not args.master_addr:
        raise UsageError("Several nodes need --master_addr, the address of the first.")
    address, port = args.master_addr or "127.0.0.1", args.master_port or 29500
    if nodes == 1 and not args.master_port:
        return ["--standalone", f"--local-addr={address}"]
    if nodes > 1 and args.node_rank is None:
        # torchrun knows a node only by its name, which may lead to another address or to none.
        first = is_own(address)
        return [
            f"--nnodes={nodes}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={'localhost' if first else address}:{port}",
            f"--local-addr={address if first else address_seen_from('localhost', address)}",
        ]
    static = {"node-rank": args.node_rank or 0, "master-addr": address, "master-port": port}
    return [f"--nnodes={nodes}", *(f"--{name}={value}" for name, value in static.items())]
