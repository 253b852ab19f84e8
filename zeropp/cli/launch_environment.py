"""The variables that a hostfile's nodes are given, since ssh passes on next to none."""

import os
import re
from pathlib import Path

from zeropp import log
from zeropp.cli.launch_hostfile import meaningful_lines
from zeropp.errors import UsageError

_PREFIXES = (
    "NCCL_",
    "GLOO_",
    "UCX_",
    "MV2_",
    "MLFLOW_",
    "TORCH_",
    "PYTORCH_",
    "PYTHON",
    "ZEROPP_",
    "DS_",
    "DEEPSPEED_",
)
_NAMES = ("PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "OMP_NUM_THREADS", "XDG_CACHE_HOME")


def variables_for_nodes() -> dict[str, str]:
    ours = {k: v for k, v in os.environ.items() if k in _NAMES or k.startswith(_PREFIXES)}
    ours.pop("NCCL_HOSTID", None)  # NCCL tells nodes apart by it
    chosen = os.environ.get("DS_ENV_FILE")
    paths = [folder / (chosen or ".deepspeed_env") for folder in (Path.home(), Path.cwd())]
    files = [path for path in dict.fromkeys(paths) if os.path.exists(path)]
    if chosen and not files:
        raise UsageError(f"DS_ENV_FILE is {chosen!r}, but there is no such file here or in ~.")
    for file in files:
        ours |= _read(file)
    return ours


def _read(file: Path) -> dict[str, str]:
    variables = {}
    for place, line in meaningful_lines(file):
        found = re.fullmatch(r"""(?:export\s+)?([A-Za-z_]\w*)=(["']?)([^\0]*)\2""", line)
        if not found:  # the line is not shown: such files hold access tokens
            raise UsageError(f"{place} is not NAME=value.")
        name, quote, value = found.groups()
        if quote != "'" and re.search(r"\$[\w{(]", value):
            log.logger.warning(
                f"{place}: no shell reads this file, so {name} keeps its $ as written. Write the "
                "value out, or put it in single quotes if that is meant."
            )
        variables[name] = value
    return variables
