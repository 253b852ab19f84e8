"""This node's part of a job: start the ranks, stop them when one fails, and start them again.

The ranks get torchrun's variables. torchrun itself kills a node's other ranks 30 s after one
fails, tells no other node, and restarts ranks at a store that still has the old ones' keys.
"""

import argparse
import os
import re
import shutil
import signal
import socket
import sys
import time

import torch

from zeropp.cli.launch_meeting import POLL_SECONDS, Request, Seat, meet
from zeropp.cli.launch_peers import Cause, Peers
from zeropp.cli.launch_ranks import KILL_SECONDS, Ranks
from zeropp.cli.launch_signals import Signals, announce_grace, say, shell_status
from zeropp.errors import UsageError
from zeropp.integrations import _enable_in_children

# Once a rank has failed no checkpoint can be committed, and the others may hang in a collective.
_SECONDS_AFTER_FAILURE = 30
_SECONDS_BEFORE_RESTART = 1  # a signal that killed the ranks may still be on its way to us


def run_here(args: argparse.Namespace) -> int:
    if args.no_python and not shutil.which(args.script):
        raise UsageError(
            f"{args.script!r} is no executable on PATH. For a file here, write ./NAME."
        )
    if not (args.module or args.no_python or os.path.exists(args.script)):
        raise UsageError(f"There is no script {args.script!r}. For a module, add --module.")
    ours = _request(args)
    address = args.master_addr or "127.0.0.1"
    port = args.master_port or (29500 if ours.num_nodes > 1 else 0)
    _enable_in_children()
    signals, restarts = Signals(), 0
    while not signals.first and (meeting := meet(ours, address, port, restarts, signals)):
        seat, peers = meeting.seat, Peers(meeting)
        cause = _attend(_start_ranks(args, ours, address, seat), peers, seat, signals, args)
        if cause is None:
            return 0
        # Over ssh only the node that noticed speaks and fails, so that the user is sent to it.
        speaks = cause.node == seat.node or not args.over_ssh
        if cause.signal or seat.restarts == args.max_restarts:
            if speaks:
                say(f"{cause.text}." if cause.signal else f"{cause.text}, so all were stopped.")
            return cause.status if speaks else 0
        restarts = seat.restarts + 1
        if speaks:
            say(f"{cause.text}, so all start again (restart {restarts} of {args.max_restarts}).")
        time.sleep(_SECONDS_BEFORE_RESTART)
    assert signals.first
    say(f"stopped on {signals.first.name}, with no rank running.")
    return 128 + signals.first


def _attend(
    ranks: Ranks, peers: Peers, seat: Seat, signals: Signals, args: argparse.Namespace
) -> Cause | None:
    """Waits for one attempt to end on every node. Returns why it was stopped, if it was."""
    host, announced = socket.gethostname(), args.over_ssh
    while True:
        if number := signals.first:
            text = f"stopped all ranks on {number.name} to the launcher on {host}"
            peers.stop(Cause(seat.node, 128 + number, text, number))
        if failure := ranks.failure():
            rank, code = failure
            how = f"exited with status {code}" if code > 0 else f"got {_name_of(-code)}"
            peers.stop(Cause(seat.node, shell_status(code), f"rank {rank} on {host} {how}"))
        if cause := peers.cause:
            grace = 0 if signals.insisted else _grace_after(cause, args.grace_seconds)
            ranks.stop(cause.signal or signal.SIGTERM, grace)
            if cause.signal and not announced:
                announce_grace(cause.signal, grace)
                announced = True
        over = ranks.advance()
        finished = peers.advance(over)
        # A cause that has only just come must first be acted on.
        if finished and (cause or not peers.cause):
            break
        if over and (signals.insisted or time.monotonic() > ranks.deadline + KILL_SECONDS):
            break
        time.sleep(POLL_SECONDS)
    ranks.close()
    peers.close(finished)
    if ranks.killed and cause and cause.signal and not signals.insisted:
        say(
            f"killed ranks {sorted(ranks.killed)} on {host} after {args.grace_seconds:g} s. If "
            "they were still saving, raise --grace_seconds."
        )
    return peers.cause


def _grace_after(cause: Cause, grace_seconds: float) -> float:
    # A rank that ends as if by SIGTERM may have done its part of a save that others still finish.
    if cause.signal or cause.status == 128 + signal.SIGTERM:
        return grace_seconds
    return min(grace_seconds, _SECONDS_AFTER_FAILURE)


def _name_of(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")


def _start_ranks(args: argparse.Namespace, ours: Request, address: str, seat: Seat) -> Ranks:
    defaults = {
        "OMP_NUM_THREADS": max(1, len(os.sched_getaffinity(0)) // ours.ranks),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
        "NCCL_LAUNCH_ORDER_IMPLICIT": 1,  # see comm/launch_order.py
    }
    shared = {
        "MASTER_ADDR": address,
        "MASTER_PORT": seat.port,
        "WORLD_SIZE": seat.world_size,
        "LOCAL_SIZE": ours.ranks,  # DeepSpeed's name
        "LOCAL_WORLD_SIZE": ours.ranks,
        "GROUP_RANK": seat.node,
        "GROUP_WORLD_SIZE": ours.num_nodes,
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": seat.world_size,
        "TORCHELASTIC_RUN_ID": seat.run_id,
        "TORCHELASTIC_RESTART_COUNT": seat.restarts,
        "TORCHELASTIC_MAX_RESTARTS": args.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # so rank 0 opens no store of its own
        "ZEROPP_LAUNCHER_PID": os.getpid(),
    }
    python = [] if args.no_python else [sys.executable, "-u", "-m" if args.module else "--"]
    starts = {}
    for local in range(ours.ranks):
        rank = seat.first_rank + local
        own = {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local}
        variables = {**defaults, **os.environ, **shared, **own}
        flag = [] if args.no_local_rank else [f"--local_rank={local}"]
        command = [*python, args.script, *flag, *args.script_args]
        starts[rank] = command, {name: str(value) for name, value in variables.items()}
    try:
        return Ranks(starts, wrapped=args.no_python)
    except OSError as error:
        raise UsageError(f"The ranks could not be started: {error}") from error


def _request(args: argparse.Namespace) -> Request:
    nodes = 1 if args.num_nodes is None else args.num_nodes
    if not 0 <= (args.node_rank or 0) < nodes:
        raise UsageError(f"--node_rank {args.node_rank or 0} is not one of --num_nodes {nodes}.")
    if nodes > 1 and not args.master_addr:
        raise UsageError("Several nodes need --master_addr, the address of the first.")
    ranks = _choose_devices(args)
    return Request(socket.gethostname(), args.node_rank, ranks, nodes, args.max_restarts)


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
