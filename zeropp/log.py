"""The package's logger. What all ranks would say alike, only rank 0 says."""

import logging
import os
import sys

logger = logging.getLogger("zeropp")
if not logger.handlers:
    _handler = logging.StreamHandler(sys.stderr)
    _handler.setFormatter(logging.Formatter("[zeropp] %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False

_said: set[str] = set()
# Innermost launcher first: torchrun may run under mpirun, and either under SLURM.
_RANK_NAMES = ("RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def _is_first_rank() -> bool:
    dist = sys.modules.get("torch.distributed")  # slow to import, and then there is no group
    if dist and dist.is_initialized():
        return bool(dist.get_rank() == 0)
    return next(filter(None, map(os.environ.get, _RANK_NAMES)), "0") == "0"


def info(message: str) -> None:
    if _is_first_rank():
        logger.info(message)


def warn(message: str) -> None:
    if _is_first_rank():
        logger.warning(message)


def warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warn(message)
