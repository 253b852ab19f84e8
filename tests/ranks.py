"""A pool of real ranks, started once and reused by many tests."""

import gc
import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

GRACE_SECONDS = 20  # for the other ranks to answer, after one has failed
_context = multiprocessing.get_context("forkserver")
_ALWAYS_IMPORTED = ["pytest", "torch", "torch._dynamo", "zeropp.startup"]
_SLOW_TO_IMPORT = ["transformers.modeling_utils", "peft", "bitsandbytes"]


class Failure:
    """What a rank raised, or how it died."""

    def __init__(self, kinds, message, trace="", status=None):
        self.kinds, self.message, self.trace, self.status = kinds, message, trace, status

    def __repr__(self):
        return self.trace or self.message


class Ranks:
    def __init__(self, per_host=None, **environment):
        """With `per_host`, only so many neighbours count as one host, and share memory."""
        self._per_host = per_host
        self._environment = environment  # variables to set in each rank before it starts CUDA
        self._workers = []
        self._folder = tempfile.TemporaryDirectory(prefix="zeropp-ranks-")
        self._group = None  # (size, rendezvous file) of the group that the workers are in
        self._groups_made = 0

    def run(self, size, function, *args, **kwargs):
        """Call a module-level `function` on `size` ranks; returns each rank's result."""
        results = self.attempt(size, function, *args, **kwargs)
        failures = [f"rank {r}: {x}" for r, x in enumerate(results) if isinstance(x, Failure)]
        assert not failures, "\n".join(failures)
        return results

    def attempt(self, size, function, *args, **kwargs):
        """The same, but a rank that raises or dies gives a `Failure`."""
        while len(self._workers) < size:
            _context.set_forkserver_preload(_shared_imports())
            ours, theirs = _context.Pipe()
            process = _context.Process(
                target=_serve, args=(theirs, self._per_host, self._environment), daemon=False
            )
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        if self._group is None or self._group[0] != size:
            self._groups_made += 1
            self._group = size, os.path.join(self._folder.name, str(self._groups_made))
        try:
            for rank, (_, pipe) in enumerate(self._workers[:size]):
                pipe.send((rank, *self._group, pickle.dumps((function, args, kwargs))))
            results = self._collect(size)
        except BaseException:
            self.stop()
            raise
        if any(isinstance(result, Failure) for result in results):
            self.stop()
        return results

    def _collect(self, size):
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers[:size])}
        results = [Failure([], "still running after another rank failed")] * size
        deadline = None
        while waiting and (deadline is None or time.monotonic() < deadline):
            for pipe in wait(list(waiting), timeout=0.5):
                rank = waiting.pop(pipe)
                try:
                    results[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    process = self._workers[rank][0]
                    process.join(GRACE_SECONDS)
                    results[rank] = Failure([], "died", status=process.exitcode)
                if isinstance(results[rank], Failure) and deadline is None:
                    deadline = time.monotonic() + GRACE_SECONDS
        return results

    def stop(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers, self._group = [], None


def _shared_imports():
    """What the fork server imports, once for all ranks, if the collected tests have imported it."""
    if torch.version.cuda:  # those libraries look at the cards, after which no fork can use them
        return _ALWAYS_IMPORTED
    return _ALWAYS_IMPORTED + [name for name in _SLOW_TO_IMPORT if name in sys.modules]


def freeze_imports():
    """Keeps the garbage collector from walking the objects that exist now, which stay anyway."""
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 10)  # Python's default: see .ci/quick_imports.pth


def _serve(pipe, per_host, environment):
    freeze_imports()
    os.environ.update(environment)
    torch.set_num_threads(1)
    joined = None
    while True:
        try:
            rank, size, rendezvous, call = pipe.recv()
        except EOFError:
            return
        try:
            if rendezvous != joined:
                if per_host:
                    os.environ["GROUP_RANK"] = str(rank // per_host)
                _join(rank, size, rendezvous)
                joined = rendezvous
            function, args, kwargs = pickle.loads(call)
            reply = pickle.dumps(function(*args, **kwargs))
        except BaseException as error:
            kinds = [kind.__name__ for kind in type(error).__mro__]
            reply = pickle.dumps(Failure(kinds, str(error), traceback.format_exc()))
        pipe.send_bytes(reply)
        gc.collect(1)


def _join(rank, size, rendezvous):
    if dist.is_initialized():
        dist.destroy_process_group()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")  # as `zeropp launch` does
    cards = torch.cuda.device_count()
    if cards:
        torch.cuda.set_device(rank % cards)
        torch.backends.cudnn.allow_tf32 = False
    backend = "nccl" if cards >= size else "gloo"
    dist.init_process_group(backend, f"file://{rendezvous}", rank=rank, world_size=size)


class Log(logging.Handler):
    """`with Log() as log:` collects what zeropp says on this rank in `log.text`."""

    text = ""

    def emit(self, record):
        self.text += record.getMessage() + "\n"

    def __enter__(self):
        from zeropp import log

        log._said.clear()
        log.logger.addHandler(self)
        return self

    def __exit__(self, *_):
        logging.getLogger("zeropp").removeHandler(self)
