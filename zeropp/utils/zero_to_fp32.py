"""Full fp32 weights from a zeropp or DeepSpeed checkpoint, under DeepSpeed's names and flags."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from zeropp.checkpoint.consolidation import consolidate, lazy_state_dict, materialize
from zeropp.checkpoint.folder import open_checkpoint
from zeropp.errors import ZeroppError
from zeropp.log import warn

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: str | os.PathLike[str],
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    """The whole state dict on the CPU. With `lazy_mode`, `.contiguous()` reads each value."""
    checkpoint = open_checkpoint(checkpoint_dir, tag)
    state = lazy_state_dict(checkpoint, torch.float32, exclude_frozen=exclude_frozen_parameters)
    return state if lazy_mode else materialize(state)


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes pytorch_model.bin or model.safetensors, or numbered shards and their index."""
    consolidate(
        open_checkpoint(checkpoint_dir, tag),
        output_dir,
        safetensors=safe_serialization,
        max_shard_size=sys.maxsize if max_shard_size is None else max_shard_size,
        exclude_frozen=exclude_frozen_parameters,
    )


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: str | os.PathLike[str], tag: str | None = None
) -> nn.Module:
    """Moves the model to the CPU, loads the weights non-strictly, and returns it."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    missing, unexpected = model.cpu().load_state_dict(state, strict=False)
    if missing or unexpected:
        warn(f"Not in the checkpoint: {missing}. Not in the model: {unexpected}.")
    return model


def _main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m zeropp.utils.zero_to_fp32", description=__doc__)
    parser.add_argument("checkpoint_dir", help="the folder given to save_checkpoint")
    parser.add_argument("output_dir", help="the folder to write to")
    parser.add_argument("--max_shard_size", default="5GB", help="of one file (default: 5GB)")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors")
    parser.add_argument("-t", "--tag", help="default: the one that the file 'latest' names")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="leave them out")
    parser.add_argument("-d", "--debug", action="store_true", help="show an error's traceback")
    args = vars(parser.parse_args(argv))
    debug = args.pop("debug")
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**args)
    except ZeroppError as error:
        if debug:
            raise
        sys.exit(f"zero_to_fp32: {error}")


if __name__ == "__main__":
    _main()
