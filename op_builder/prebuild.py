"""Compiling ahead of time, for `zeropp build` and for setup.py."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import cache, cuda
from .builder import CUDAOpBuilder, OpBuilder
from .ops import ALL_OPS
from .toolchain import BuildError


def default_ops() -> list[str]:
    """Every op, less the CUDA ones on a machine without nvcc."""
    try:
        cuda.find_nvcc()
    except BuildError as error:
        cache.logger.warning(f"Leaving out the CUDA ops: {error}")
        return [name for name, op in ALL_OPS.items() if not issubclass(op, CUDAOpBuilder)]
    return list(ALL_OPS)


def _switch(*variables: str) -> bool | None:
    """On if any of the variables is 1, else off if any is 0, else unset."""
    values = {name: os.environ[name] for name in variables if os.environ.get(name)}
    for name, value in values.items():
        if value not in ("0", "1"):
            raise BuildError(f'{name} is "{value}". Set it to 1 or 0.')
    return "1" in values.values() if values else None


def ops_asked_for() -> list[str]:
    """The ops that the environment wants in the wheel. An op's own switch beats the general one."""
    general = default_ops() if _switch("ZEROPP_BUILD_OPS", "DS_BUILD_OPS") else []
    names = []
    for name, op in ALL_OPS.items():
        own = _switch(
            f"ZEROPP_BUILD_{name.upper()}", *map("DS_BUILD_{}".format, op.deepspeed_names)
        )
        if own or (own is None and name in general):
            names.append(name)
    return names


def build_all(builders: Sequence[OpBuilder], folder: Path) -> list[cache.Build]:
    # An op has one slow source and a few quick ones, so a single Ninja leaves cores idle.
    with ThreadPoolExecutor(1 if os.environ.get("MAX_JOBS") else 3) as pool:
        return list(pool.map(lambda builder: builder.build(folder), builders))
