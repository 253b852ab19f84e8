"""Sequence parallelism under accelerate and Trainer: one size for both sides, and resuming."""

import sys
from typing import Any

import accelerate

from zeropp.config.values import number_if_written_as_one
from zeropp.errors import ConfigError, UsageError
from zeropp.integrations.wrapping import wrap
from zeropp.sequence.loader import UlyssesSPDataLoaderAdapter

_KEY = "sequence_parallel_size"


def apply() -> None:
    for name in ("accelerate", "accelerate.accelerator", "accelerate.data_loader"):
        wrap(sys.modules[name], "skip_first_batches", _skip)


def apply_to_trainer(module: Any) -> None:
    wrap(module, "skip_first_batches", _skip)
    wrap(module.Trainer, "_inner_training_loop", _check_loss)


def _skip(original: Any, dataloader: Any, num_batches: int = 0) -> Any:
    """accelerate would rebuild the loader inside the adapter, and so give whole batches."""
    if isinstance(dataloader, UlyssesSPDataLoaderAdapter):
        return dataloader.skipping(num_batches, original)
    return original(dataloader, num_batches)


def _configured(config: dict[str, Any]) -> int:
    size = number_if_written_as_one(config.get(_KEY))
    return size if isinstance(size, int) and size > 1 else 1


def size_of(owner: Any) -> int:
    """`owner` is an Accelerator, or Trainer's arguments."""
    return getattr(getattr(owner, "parallelism_config", None), "sp_size", 1)


def follow_config(config: dict[str, Any], args: Any) -> None:
    """Trainer slices its batches only if its arguments say so."""
    if (size := _configured(config)) > 1 and getattr(args, "parallelism_config", None) is None:
        args.parallelism_config = accelerate.ParallelismConfig(sp_size=size, sp_backend="deepspeed")


def count_batches(config: dict[str, Any], owner: Any, ranks: int) -> int:
    """Return how many different micro-batches `ranks` work on at once."""
    size, configured = size_of(owner), _configured(config)
    if configured not in (1, size):
        raise ConfigError(
            f"The config's {_KEY} is {configured}, but accelerate's sp_size is {size}. Pass "
            f"parallelism_config=ParallelismConfig(sp_size={configured}), as that cuts the batches."
        )
    if size == 1:
        return ranks
    theirs = owner.parallelism_config
    if ranks % size or theirs.data_parallel_size not in (1, ranks // size):
        raise ConfigError(
            f"ParallelismConfig has sp_size {size} and {theirs.data_parallel_size} data-parallel "
            f"groups, but there are {ranks} ranks. Give an sp_size that divides them, and leave "
            "dp_replicate_size and dp_shard_size out."
        )
    if theirs.data_parallel_size == 1:  # accelerate takes the config's total batch from it
        theirs.dp_replicate_size = ranks // size
    return ranks // size


def _check_loss(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """On slices Trainer would ignore the first two, and scale the noise by a slice's length."""
    asked = {
        "compute_loss_func": getattr(trainer, "compute_loss_func", None),
        "label_smoothing_factor": trainer.args.label_smoothing_factor,
        "neftune_noise_alpha": trainer.args.neftune_noise_alpha,
    }
    if size_of(trainer.accelerator) > 1 and (name := next(filter(asked.get, asked), None)):
        raise UsageError(
            f"Trainer does not apply {name} to the whole sequence under sequence parallelism. "
            "Leave one of the two out."
        )
    return original(trainer, *args, **kwargs)
