"""Communication. Like `deepspeed.comm`, it also answers to the names of `torch.distributed`."""

from typing import Any

import torch.distributed as dist

from zeropp.comm.bootstrap import get_local_rank, init_distributed

__all__ = ["get_local_rank", "init_distributed"]


def __getattr__(name: str) -> Any:
    if not name.startswith("_") and callable(getattr(dist, name, None)):
        return getattr(dist, name)
    raise AttributeError(f"neither zeropp.comm nor torch.distributed has {name!r}")
