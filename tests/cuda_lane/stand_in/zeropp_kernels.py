"""Runs zeropp's CUDA kernels: the real CUDA op checks and launches, and the CPU op computes."""

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.dlpack import from_dlpack, to_dlpack

from stand_in.library import library
from stand_in.tensors import CPU, locate_faults, on_cpu, record_access

# Which of its arguments each function of the ops writes. A new function needs a line here.
_WRITES = {
    "accumulate": lambda args: args[1],
    "copy": lambda args: args[2],
    "cross_entropy": lambda args: (args[4:], None if args[3] is None else args[0]),
    "decode": lambda args: args[1],
    "encode": lambda args: args[1],
    "fingerprint": lambda args: args[1],
    "land": lambda args: args[3:],
    "quantize": lambda args: (args[1], args[6]),
    "recode": lambda args: args[1] if args[3] else args[0],
    "squared_norm": lambda args: args[1],
    "step": lambda args: [(weights, state, copy) for weights, _, state, copy in args[1]],
}


def _open_capsule(value):
    return from_dlpack(value) if type(value).__name__ == "PyCapsule" else value


def _record_accesses(name, args):
    for writes, values in ((False, args), (True, _WRITES[name](args))):
        for value in tree_leaves(values):
            if isinstance(value, torch.Tensor):
                record_access(value, f"zeropp's {name}", writes=writes)
    locate_faults()


def install(native):
    real_call = native.Op.call

    def call(op, name, device, *args, **options):
        library.stand_in_promise_results(True)
        try:
            real_call(op, name, device, *args, **options)
        finally:
            library.stand_in_promise_results(False)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            args = tree_map(_open_capsule, args)
            _record_accesses(name, args)  # a CPU op's too: it can race a copy of pinned memory
            if device.type == "cuda":
                capsules = tree_map_only(torch.Tensor, lambda x: to_dlpack(on_cpu(x)), args)
                real_call(op, name, CPU, *capsules, threads=1)

    native.Op.call = call
