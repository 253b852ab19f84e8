"""Makes the `Record` of this process, on idle cards.

recorder.cpp hears the calls of CUDA and NCCL. It cannot tell what a kernel costs, so Python wraps
the kernels of torch and of zeropp, and notes where on the recorder's tape each one belongs.
"""

import contextlib
import ctypes
import math
import os
import threading
import warnings
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch
from stand_in.library import library
from torch.utils._pytree import tree_map
from torch.utils.dlpack import from_dlpack

from simulator import costs, records
from zeropp.comm.ballots import Ballots
from zeropp.comm.control import Control
from zeropp.ops import native

_recorder = ctypes.CDLL(None)
_recorder.recorder_lines.restype = ctypes.c_long
_recorder.recorder_stop.restype = ctypes.c_char_p

# These launch nothing.
_NOT_WRAPPED = ("empty", "as_strided", "view", "_reshape_alias", "set_", "resize_", "record_stream")
# `2 ** tensor` calls this with a number on the card, which torch cannot hand to Python.
_NOT_WRAPPED += ("pow.Tensor_Tensor_out",)


def _launches():
    return library.stand_in_counter(b"launches")


def _stream():
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


class Recording:
    """`with Recording() as recording:` sets `recording.record` as it ends."""

    def __enter__(self):
        self._added = defaultdict(list)  # by the line of the tape that they come before
        self._thread = threading.local()
        self._undo = contextlib.ExitStack()
        self._wrap_torch()
        self._wrap_zeropp()
        self._unclaimed = -_launches()
        torch.cuda.reset_peak_memory_stats()
        _recorder.recorder_start()
        return self

    def __exit__(self, kind, *_):
        tape = _recorder.recorder_stop().decode()
        self._undo.close()
        if kind is not None:
            return
        if unclaimed := self._unclaimed + _launches():
            raise RuntimeError(
                f"{unclaimed} kernels were launched by neither torch's operators nor zeropp's ops, "
                "so their cost is unknown. Wrap what launches them, in simulator/recording.py."
            )
        self.record = records.Record(
            list(self._entries(tape.splitlines())),
            int(os.environ["RANK"]),
            int(os.environ["LOCAL_WORLD_SIZE"]),
            os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1",
            torch.cuda.max_memory_allocated(),
        )

    def end_step(self):
        self._added[_recorder.recorder_lines()].append(records.StepEnd(_stream()))

    def _launch(self, name, call, cost):
        """Make a `call`, and note what it launched. Kernels that it calls count as part of it."""
        if getattr(self._thread, "inside", False):
            return call()
        line, before, self._thread.inside = _recorder.recorder_lines(), _launches(), True
        try:
            result = call()
            if launches := _launches() - before:
                with torch._C.DisableTorchFunction():
                    kernel = records.Kernel(_stream(), name, *cost(result), launches)
                self._added[line].append(kernel)
                self._unclaimed -= launches
        finally:
            self._thread.inside = False
        return result

    def _wrap_torch(self):
        wrappers = self._undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
        registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that kernels are being overridden
            for qualified in [*registered, "aten::copy_"]:
                namespace, _, name = qualified.partition("::")
                base, _, overload = name.partition(".")
                if namespace == "aten" and not name.startswith(_NOT_WRAPPED):
                    op = getattr(getattr(torch.ops.aten, base), overload or "default")
                    wrapper = self._wrapper(op, base)
                    wrappers.impl(name, wrapper, "CUDA", with_keyset=True, allow_override=True)

    def _wrapper(self, op, name):
        real = torch.library.get_kernel(op, "CUDA")

        def run(keys, *args, **kwargs):
            args = _with_numbers_as_tensors(op, args)
            return self._launch(
                name,
                lambda: real.call_boxed(keys, *args, **kwargs),
                lambda result: costs.of_operator(op, args, kwargs, result),
            )

        return run

    def _wrap_zeropp(self):
        real_call, real_exchange, real_hold = native.Op.call, Control.exchange, Ballots.hold

        def call(op, name, device, *args, **options):
            def cost(_):
                return 0, costs.of_zeropp_kernel(name, tree_map(_open_capsule, args))

            self._launch(
                f"zeropp's {name}", lambda: real_call(op, name, device, *args, **options), cost
            )

        def exchange(control, sends, receives, *args, **options):
            if not threading.current_thread().name.startswith("zeropp-"):
                peers = (tuple(peer for peer, _ in each) for each in (sends, receives))
                self._added[_recorder.recorder_lines()].append(records.HostMessages(*peers))
            return real_exchange(control, sends, receives, *args, **options)

        def hold(ballots, ranks, *args, **options):
            outcome = real_hold(ballots, ranks, *args, **options)
            if outcome is not None:  # votes go up a tree with 8 branches, and the result down
                meeting = records.HostMeeting(
                    tuple(ranks), 2 * math.ceil(math.log2(len(ranks)) / 3)
                )
                self._added[_recorder.recorder_lines()].append(meeting)
            return outcome

        self._undo.enter_context(mock.patch.object(Ballots, "hold", hold))
        self._undo.enter_context(mock.patch.object(native.Op, "call", call))
        self._undo.enter_context(mock.patch.object(Control, "exchange", exchange))

    def _entries(self, lines):
        members, depth, group = _read_communicators(), 0, []
        for number, line in enumerate(lines):
            yield from self._added[number]
            match [int(word) if word.isdigit() else word for word in line.split()]:
                case "kernel", stream, name, nbytes:
                    yield records.Kernel(stream, name, 0, nbytes)
                case "copy", stream, to_host, nbytes:
                    yield records.Copy(stream, bool(to_host), nbytes)
                case "record", stream, event:
                    yield records.RecordEvent(stream, event)
                case "wait", stream, event:
                    yield records.WaitEvent(stream, event)
                case "host_waits_for_stream", stream:
                    yield records.HostWait(stream=stream)
                case "host_waits_for_event", event:
                    yield records.HostWait(event=event)
                case ["host_waits_for_card"]:
                    yield records.HostWait()
                case ["group_start" | "group_end" as word]:
                    depth += 1 if word == "group_start" else -1
                case "nccl", stream, kind, nbytes, name, peer:
                    group.append((stream, _call(kind, nbytes, str(name), members, peer)))
            if group and not depth:
                for stream in dict(group):
                    yield records.Collective(stream, tuple(c for s, c in group if s == stream))
                group = []
        yield from self._added[len(lines)]


def _with_numbers_as_tensors(op, args):
    """The dispatcher hands Python a number for a tensor that was made of one, so undo that."""
    numbers = [at for at, each in enumerate(args) if isinstance(each, (int, float))]
    args, schema = list(args), op._schema.arguments
    for at in numbers:
        if str(schema[at].type) == "Tensor":
            other = next(each for each in reversed(args) if isinstance(each, torch.Tensor))
            dtype = torch.result_type(other, args[at])
            args[at] = torch.tensor(args[at], dtype=dtype, device="cpu")
    return args


def _open_capsule(value):
    return from_dlpack(value) if type(value).__name__ == "PyCapsule" else value


def _read_communicators():
    """The job's ranks in each communicator, in its own order."""
    listed, path = defaultdict(list), Path(os.environ["CUDA_LANE_RUN"], "communicators")
    for line in path.read_text().splitlines() if path.exists() else ():
        name, *numbers = line.split()
        listed[name].append(tuple(map(int, numbers)))
    return {name: tuple(rank for *_, rank in sorted(each)) for name, each in listed.items()}


def _call(kind, nbytes, communicator, members, peer):
    ranks, own = members[communicator], int(os.environ["RANK"])
    if kind in ("Send", "Recv"):
        ranks = (own, ranks[peer]) if kind == "Send" else (ranks[peer], own)
    elif kind in ("AllGather", "ReduceScatter", "AlltoAll"):  # NCCL counts one rank's row
        nbytes *= len(ranks)
    return records.Call(kind, nbytes, communicator, ranks)
