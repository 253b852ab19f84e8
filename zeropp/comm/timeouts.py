"""Which timeout applies: the config's, or else one that the user gave to the process group."""

import os
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from zeropp import torch_private
from zeropp.config import ConfigSource, load_config, read_config
from zeropp.errors import ConfigError, UsageError

_DEFAULT_SECONDS = 600.0

# A process group cannot tell a timeout that the user gave from torch's default, if they are equal.
_given: "weakref.WeakKeyDictionary[Any, timedelta]" = weakref.WeakKeyDictionary()


def configured(source: ConfigSource | None) -> float | None:
    """Return a config's `timeout_seconds`, which is needed before the rest can be checked.

    A faulty config gives None. `initialize` reports the fault, once it can tell the other ranks.
    """
    try:
        block = read_config(source or {}).get("zeropp")
        if not isinstance(block, dict) or block.get("timeout_seconds") is None:
            return None
        alone = {"zeropp": {"timeout_seconds": block["timeout_seconds"]}}
        return load_config(alone, 1, allow_auto=True).zeropp.timeout_seconds
    except ConfigError:
        return None


def from_environment() -> timedelta | None:
    """Return the timeout in DEEPSPEED_TIMEOUT, which is in minutes."""
    if not (minutes := os.environ.get("DEEPSPEED_TIMEOUT", "").strip()):
        return None
    if not (minutes.isdecimal() and 0 < int(minutes[:9]) <= 10**6):
        raise UsageError(f"DEEPSPEED_TIMEOUT is {minutes[:20]!r}. Give minutes, from 1 to 1000000.")
    return timedelta(minutes=int(minutes))


def remember(timeout: timedelta | None) -> None:
    """Note the timeout that `init_distributed` was given for the present process group."""
    if timeout and dist.is_initialized():
        _given[dist.group.WORLD] = timeout


def default_seconds() -> float:
    """Return the timeout if the config has none: 600 s, or a longer one that the user gave."""
    group = dist.group.WORLD
    only_nccl = dist.get_backend() == "nccl"
    torchs = dist.constants.default_pg_nccl_timeout if only_nccl else dist.default_pg_timeout
    found = [torch_private.group_timeout(group, d) for d in torch_private.group_devices(group)]
    chosen = [_given.get(group), *(each for each in found if each != torchs)]
    return max([_DEFAULT_SECONDS, *(each.total_seconds() for each in chosen if each)])


def arrival_seconds() -> float:
    """Return the first connection's default timeout. It is long, as ranks may start far apart."""
    return max(default_seconds(), dist.default_pg_timeout.total_seconds())
