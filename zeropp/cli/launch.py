"""`zeropp launch`: DeepSpeed's flags, for this node's ranks or for a hostfile's nodes."""

import argparse
import math
import os
import sys

from zeropp import log
from zeropp.cli.launch_environment import variables_for_nodes
from zeropp.cli.launch_hostfile import Node, limit, read_hostfile, select
from zeropp.cli.launch_job import run_here
from zeropp.cli.launch_ssh import address_of, run_on_nodes
from zeropp.comm.interfaces import is_own
from zeropp.errors import UsageError

_DEEPSPEED_HOSTFILE = "/job/hostfile"
_GRACE_SECONDS = "600"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    ranks = parser.add_mutually_exclusive_group().add_argument
    ranks("--num_gpus", "--num_accelerators", type=count, help="ranks a node (default: one a GPU)")
    ranks("-i", "--include", metavar="HOST:0,1@HOST", help="use only these GPUs and nodes")
    ranks("-e", "--exclude", metavar="HOST:2,3@HOST", help="use all GPUs and nodes but these")
    add("--num_nodes", type=count, help="without a hostfile, run this same command on each of them")
    add("--node_rank", type=int, help="this node's number (default: any that is free)")
    add("--master_addr", help="the first node's address")
    add("--master_port", type=int, help="default: a free one on one node, else 29500")
    add(
        "--max_restarts",
        type=int,
        default=0,
        metavar="N",
        help="start a failed job again, up to N times",
    )
    add(
        "--grace_seconds",
        type=float,
        default=os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or _GRACE_SECONDS,
        metavar="S",
        help="how long the ranks may take to save and exit after a signal (default: %(default)s)",
    )
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("--module", action="store_true", help="run the script as `python -m` does")
    kind("--no_python", action="store_true", help="the script is an executable")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank=N to the script")
    add("--no_ssh", action="store_true", help="start only the hostfile's node number --node_rank")
    add("-H", "--hostfile", help="start the nodes in this file of `HOST slots=GPUS` lines over ssh")
    add("--launcher", default="ssh", type=str.lower, help=argparse.SUPPRESS)
    add("--over_ssh", action="store_true", help=argparse.SUPPRESS)
    add("script")
    add("script_args", nargs=argparse.REMAINDER)


def count(text: str) -> int | None:
    """DeepSpeed writes -1 for "not given"."""
    return None if int(text) == -1 else int(text)


def run(args: argparse.Namespace) -> int:
    if args.launcher not in ("ssh", "pdsh"):  # DeepSpeed's default, pdsh, is ssh in parallel
        raise UsageError(
            f"--launcher {args.launcher} is not supported. Leave it out to use ssh, or start the "
            "script with srun or mpirun itself: see docs/clusters.md."
        )
    if not 0 <= (args.master_port or 0) < 2**16:
        raise UsageError(f"--master_port {args.master_port} is not a port: give 1 to 65535.")
    if args.max_restarts < 0:
        raise UsageError(f"--max_restarts is {args.max_restarts}: give 0 or more.")
    if not 0 <= args.grace_seconds < math.inf:
        raise UsageError(f"--grace_seconds is {args.grace_seconds:g}: give a number, 0 or more.")
    if args.hostfile is not None:
        return _run_hostfile(args)
    if os.path.exists(_DEEPSPEED_HOSTFILE) and args.num_nodes is None:
        log.warn(
            f"Only this node is used. For the nodes that DeepSpeed would start by default, add "
            f"--hostfile {_DEEPSPEED_HOSTFILE}."
        )
    return run_here(args)


def _run_hostfile(args: argparse.Namespace) -> int:
    nodes = read_hostfile(args.hostfile)
    for flag, selection in (("--include", args.include), ("--exclude", args.exclude)):
        if selection:
            nodes = select(nodes, flag, selection)
    nodes = limit(nodes, args.num_nodes, args.num_gpus)
    variables = variables_for_nodes()
    if args.no_ssh and args.node_rank not in range(len(nodes)):
        raise UsageError(f"--no_ssh needs this node's --node_rank, from 0 to {len(nodes) - 1}.")
    if not args.no_ssh and args.node_rank is not None:
        raise UsageError(
            "--hostfile starts every node, so --node_rank has no meaning. To start only this "
            "node, add --no_ssh."
        )
    if args.no_ssh or (len(nodes) == 1 and is_own(nodes[0].host)):
        command = _command_for(args.node_rank or 0, nodes, args.master_addr, args)
        os.execve(command[0], command, os.environ | variables)
    master = args.master_addr
    if len(nodes) > 1:
        master = master or address_of(nodes[0].host, nodes[1].host)
        ranks = sum(node.ranks for node in nodes)
        log.info(f"Starting {ranks} ranks on {len(nodes)} nodes, which meet at {master}.")
    args.over_ssh = True
    commands = {node.host: _command_for(i, nodes, master, args) for i, node in enumerate(nodes)}
    return run_on_nodes(commands, variables, args.grace_seconds)


def _command_for(
    number: int, nodes: list[Node], master: str | None, args: argparse.Namespace
) -> list[str]:
    """What a user would type on that node, having no hostfile."""
    _, ranks, gpus = nodes[number]
    flags = [f"--include=localhost:{','.join(map(str, gpus))}" if gpus else f"--num_gpus={ranks}"]
    flags += [f"--num_nodes={len(nodes)}", f"--node_rank={number}"]
    flags += [f"--master_addr={master}"] * bool(master)
    flags += [f"--master_port={args.master_port}"] * bool(args.master_port)
    flags += [f"--max_restarts={args.max_restarts}", f"--grace_seconds={args.grace_seconds}"]
    switches = ("module", "no_python", "no_local_rank", "over_ssh")
    flags += [f"--{name}" for name in switches if vars(args)[name]]
    return [sys.executable, "-m", "zeropp", "launch", *flags, args.script, *args.script_args]
