"""Runs a job's ranks on idle cards, and collects the records of some of them."""

import ctypes
import gc
import hashlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing import connection
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_MOST_CARDS = 64  # in a node
_RECORD_FILE = "SIMULATOR_RECORD"  # a variable, set for the ranks that are recorded


def restart_with_recorder():
    """Start this program again with idle cards and the recorder, unless it has them."""
    if "CUDA_LANE" not in os.environ:
        sys.exit("Start it in the CUDA lane: tests/cuda_lane/run -- ...")
    recorder, preloaded = str(_build_recorder()), os.environ["LD_PRELOAD"]
    if recorder not in preloaded:
        wanted = {"CUDA_LANE_IDLE": "1", "CUDA_LANE_CARDS": str(_MOST_CARDS)}
        wanted["LD_PRELOAD"] = f"{recorder}:{preloaded}"
        os.execve(sys.executable, sys.orig_argv, os.environ | wanted)


def _build_recorder():
    source, cuda = Path(__file__).with_name("recorder.cpp"), Path(os.environ["CUDA_HOME"])
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    built = Path(sys.prefix, f"recorder-{digest}.so")
    if not built.exists():
        scratch = built.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O1", "-Wall", "-Werror", "-shared", "-fPIC"]
        flags += [f"-isystem{folder}/include" for folder in (cuda, cuda.parent / "nccl")]
        subprocess.run(["c++", *flags, source, "-o", scratch], check=True)
        scratch.replace(built)
    return built


def steps(count=1, warm_up=2):
    """`for _ in steps():` around a training step has `count` steady steps measured.

    The steps that `warm_up` are not recorded. One more is recorded, to fill the streams.
    """
    yield from range(warm_up)
    numbers = range(warm_up, warm_up + 1 + count)
    if _RECORD_FILE not in os.environ:
        yield from numbers
        return
    from simulator.recording import Recording

    with Recording() as recording:
        for number in numbers:
            yield number
            recording.end_step()
    Path(os.environ[_RECORD_FILE]).write_bytes(pickle.dumps(recording.record))


def record(train, ranks, nodes=1, recorded=(0,)):
    """Call `train()` in a process for each rank, as torchrun would, and return the records.

    It must loop over `steps()`. This process must not have used CUDA, as the ranks are forked.
    """
    import torch._dynamo  # or every rank's first optimizer imports it
    import torch.distributed as dist

    if ranks < 1 or nodes < 1 or ranks % nodes or not set(recorded) <= set(range(ranks)):
        raise ValueError(f"Cannot put {ranks} ranks on {nodes} equal nodes, and record {recorded}.")
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as server:
        files, port = {rank: Path(folder, str(rank)) for rank in recorded}, server.getsockname()[1]

        def run(rank):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # outlive no parent
            server.close()
            os.environ.update(_variables(rank, ranks, ranks // nodes, port))
            if rank in files:
                os.environ[_RECORD_FILE] = str(files[rank])
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            train()

        processes = [fork.Process(target=run, args=(rank,)) for rank in range(ranks)]
        gc.freeze()  # or each rank's collector would walk, and so copy, all that is imported
        for process in processes:
            process.start()
        try:
            _store = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=server.detach())
            _wait_for(processes)
        finally:
            for process in processes:
                process.kill()
                process.join()
        if not all(file.exists() for file in files.values()):
            raise RuntimeError(
                "Nothing was recorded: put the step in `for _ in simulator.steps():`"
            )
        return [pickle.loads(file.read_bytes()) for file in files.values()]


def _variables(rank, ranks, per_node, port):
    node, local_rank = divmod(rank, per_node)
    variables = {"RANK": rank, "WORLD_SIZE": ranks, "GROUP_RANK": node, "NCCL_HOSTID": node}
    variables |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": per_node}
    variables |= {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(per_node)))}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"TORCHELASTIC_USE_AGENT_STORE": True}
    return {name: str(value) for name, value in variables.items()}


def _wait_for(processes):
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        for sentinel in connection.wait(running):
            rank = running.pop(sentinel)
            processes[rank].join()
            if processes[rank].exitcode:
                raise RuntimeError(f"Rank {rank} failed, with status {processes[rank].exitcode}.")
