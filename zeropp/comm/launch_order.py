"""Whether NCCL may run two communicators at once.

Two GPUs that start two communicators' kernels in opposite orders can deadlock. Separate streams
promise no order, so NCCL 2.26 can add one: each kernel starts after the one that the host launched
before it has started. That is off by default, and NCCL reads the switch once in a process.
"""

import functools
import os

import torch
import torch.distributed as dist

VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
_SINCE_NCCL = (2, 26)


@functools.cache
def ask_for_order() -> bool:
    """Turn the switch on, unless it is too late or the user has set it. Return whether it is on."""
    if not dist.is_initialized():
        os.environ.setdefault(VARIABLE, "1")
    return os.environ.get(VARIABLE, "").strip() == "1"


def is_ordered() -> bool:
    return ask_for_order() and torch.cuda.nccl.version() >= _SINCE_NCCL
