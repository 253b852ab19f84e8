"""Timing contenders in turns. Each has ranks of its own, so none inherits another's heap."""

import ctypes
import importlib
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch._dynamo  # or every rank's first optimizer imports it
import torch.distributed as dist
from namespaces import CABLE

WARM_UP_STEPS = 2  # DDP, DeepSpeed and zeropp all learn an order from the first step
_CLONE_NEWNET = 0x40000000


class Rank:
    """One rank's model and contender. A `Crew` calls its methods."""

    def __init__(self, make_model, contender):
        self._baseline = _megabytes("RssAnon")
        torch.manual_seed(0)
        model, batch = make_model()
        # On idle cards, NCCL's barrier would not wait.
        self._hosts = dist.new_group(backend="gloo") if dist.get_backend() == "nccl" else None
        torch.manual_seed(1 + dist.get_rank())
        self._batch = [tensor.roll(dist.get_rank(), -1) for tensor in batch]
        dist.barrier(self._hosts)
        start = time.perf_counter()
        self._backward, self._update = contender(model)
        self._setup_seconds = time.perf_counter() - start
        self.time_steps(WARM_UP_STEPS)
        Path("/proc/self/clear_refs").write_text("5")  # the peak is training's, not set-up's

    def time_steps(self, count):
        """For each step: its seconds, those of its update, and the share spent off the CPU."""
        samples = []
        for _ in range(count):
            dist.barrier(self._hosts)
            start, busy = time.perf_counter(), time.thread_time()
            self._backward(self._batch)
            middle = time.perf_counter()
            self._update()
            end, busy = time.perf_counter(), time.thread_time() - busy
            samples.append(
                {"step": end - start, "update": end - middle, "waiting": 1 - busy / (end - start)}
            )
        return samples

    def costs(self):
        added = _megabytes("VmHWM") - _megabytes("RssFile") - self._baseline
        return {"megabytes": added, "setup": self._setup_seconds}


def _megabytes(field):
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024 / 1e6


def _serve(pipe, rank, size, store, node, backend, kind, args):
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}
    if node:
        with open(f"/run/netns/{node}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter the namespace {node}")
        place |= {"LOCAL_RANK": 0, "GROUP_RANK": rank, "GLOO_SOCKET_IFNAME": CABLE}
    os.environ.update({name: str(value) for name, value in place.items()})
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    worker = kind(*args)
    pipe.send(None)
    while True:
        method, args = pipe.recv()
        pipe.send(getattr(worker, method)(*args))


class Crew:
    """The ranks of one contender: a rank in each of `nodes`, or `size` of them on loopback."""

    def __init__(self, make_model, contender, size=2, nodes=None, kind=Rank, backend="gloo"):
        context = multiprocessing.get_context("fork")  # the imports are paid for once
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            where = (rank, size, f"{self._folder.name}/store", nodes and nodes[rank])
            args = (theirs, *where, backend, kind, (make_model, contender))
            self._processes.append(context.Process(target=_serve, args=args, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        self._answers()

    def call(self, method, *args):
        """Every rank's answer."""
        for pipe in self._pipes:
            pipe.send((method, args))
        return self._answers()

    def _answers(self):
        return [pipe.recv() for pipe in self._pipes]

    def time_steps(self, count):
        """A step lasts until its slowest rank is done."""
        return [_worst(step) for step in zip(*self.call("time_steps", count))]

    def costs(self):
        return _worst(self.call("costs"))

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _worst(by_rank):
    return {key: max(each[key] for each in by_rank) for key in by_rank[0]}


def take_turns(crews, rounds, steps=1):
    """Each crew's samples. The order of the turns reverses every round."""
    samples, names = defaultdict(list), list(crews)
    for _ in range(rounds):
        for name in names:
            samples[name] += crews[name].time_steps(steps)
        names.reverse()
    return samples


def installed(names):
    """Leaves DeepSpeed out, aloud, where it is not installed."""
    if any(name.startswith("DeepSpeed") for name in names):
        os.environ["DS_ACCELERATOR"] = "cpu"
        try:
            importlib.import_module("deepspeed")
        except ImportError:
            print("DeepSpeed is left out. To compare with it: pip install deepspeed")
            return [name for name in names if not name.startswith("DeepSpeed")]
    return list(names)


def median(samples, key="step"):
    return statistics.median(sample[key] for sample in samples)


def spread(values, form):
    """The median, and the range of the middle half."""
    low, middle, high = statistics.quantiles(values, method="inclusive")
    return f"{middle:{form}} ({low:{form}}-{high:{form}})"


def milliseconds(samples, key="step"):
    return spread([1000 * sample[key] for sample in samples], ".0f")


def ratios(samples, others, key="step"):
    """Taken round by round, so that drift in the machine's speed cancels."""
    return spread([one[key] / other[key] for one, other in zip(samples, others)], ".2f")


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))
