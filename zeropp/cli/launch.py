"""`zeropp launch`: torchrun behind DeepSpeed's flags, with `deepspeed` meaning zeropp."""

import argparse
import logging
import os
import re
import signal
import sys

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from zeropp.errors import UsageError
from zeropp.integrations import _enable_in_children


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    ranks = parser.add_mutually_exclusive_group().add_argument
    ranks("--num_gpus", "--num_accelerators", type=int, help="ranks here (default: one a GPU)")
    ranks("-i", "--include", metavar="localhost:0,1", help="use only these GPUs")
    ranks("-e", "--exclude", metavar="localhost:2,3", help="use all GPUs but these")
    add("--num_nodes", type=int, default=1, help="run this same command on each of them")
    add("--node_rank", type=int, help="this node's number (default: any that is free)")
    add("--master_addr", help="the first node's address")
    add("--master_port", type=int, help="default: a free one on one node, else 29500")
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("--module", action="store_true", help="run the script as `python -m` does")
    kind("--no_python", action="store_true", help="the script is an executable")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank=N to the script")
    add("--no_ssh", action="store_true", help=argparse.SUPPRESS)
    add("-H", "--hostfile", "--launcher", dest="remote", help=argparse.SUPPRESS)
    add("script")
    add("script_args", nargs=argparse.REMAINDER)


def run(args: argparse.Namespace) -> int:
    if args.remote is not None:
        raise UsageError(
            "--hostfile and --launcher are not supported: zeropp starts no remote process. Run "
            "the command on each node, with --num_nodes, --node_rank and --master_addr."
        )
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


def _choose_devices(args: argparse.Namespace) -> int:
    """The number of ranks on this node, with CUDA_VISIBLE_DEVICES narrowed to match."""
    gpus = torch.cuda.device_count()
    selection = args.include or args.exclude
    if selection is None:
        ranks: int = max(gpus, 1) if args.num_gpus in (None, -1) else args.num_gpus
        if ranks < 1 or ranks > gpus > 0:
            raise UsageError(f"--num_gpus is {ranks}, but this node has {gpus} GPUs.")
        return ranks
    if not re.fullmatch(r"localhost:\d+(,\d+)*", selection):
        raise UsageError(f"{selection!r} does not name GPUs of this node, as localhost:0,1 does.")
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
    nodes = 1 if args.num_nodes == -1 else args.num_nodes
    if not 0 <= (args.node_rank or 0) < nodes:
        raise UsageError(f"--node_rank {args.node_rank or 0} is not one of --num_nodes {nodes}.")
    if nodes > 1 and not args.master_addr:
        raise UsageError("Several nodes need --master_addr, the address of the first.")
    if not 0 <= (args.master_port or 0) < 2**16:
        raise UsageError(f"--master_port {args.master_port} is not a port: give 1 to 65535.")
    address, port = args.master_addr or "127.0.0.1", args.master_port or 29500
    if nodes == 1 and not args.master_port:
        return ["--standalone", f"--local-addr={address}"]
    if nodes > 1 and args.node_rank is None:
        return [f"--nnodes={nodes}", "--rdzv-backend=c10d", f"--rdzv-endpoint={address}:{port}"]
    static = {"node-rank": args.node_rank or 0, "master-addr": address, "master-port": port}
    return [f"--nnodes={nodes}", *(f"--{name}={value}" for name, value in static.items())]
