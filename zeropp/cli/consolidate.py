"""`zeropp consolidate`: ordinary weight files from a zeropp or DeepSpeed checkpoint."""

import argparse

from zeropp.checkpoint.consolidation import FLOATS, consolidate
from zeropp.checkpoint.folder import open_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="the folder given to save_checkpoint, or a tag's folder")
    parser.add_argument("out", help="the folder to write to")
    parser.add_argument("--tag", help="default: the one that the file 'latest' names")
    parser.add_argument("--model-rank", type=int, help="whose part to write, if saved with an mpu")
    parser.add_argument("--dtype", choices=FLOATS, default="fp32", help="default: fp32")
    parser.add_argument(
        "--format",
        choices=["safetensors", "bin"],
        default="safetensors",
        help="default: safetensors",
    )
    parser.add_argument("--max-shard-size", default="5GB", help="of one file (default: 5GB)")
    parser.add_argument("--exclude-frozen", action="store_true", help="leave out frozen parameters")


def run(args: argparse.Namespace) -> int:
    written = consolidate(
        open_checkpoint(args.checkpoint, args.tag, args.model_rank),
        args.out,
        dtype=FLOATS[args.dtype],
        safetensors=args.format == "safetensors",
        max_shard_size=args.max_shard_size,
        exclude_frozen=args.exclude_frozen,
    )
    print(*written, sep="\n")
    return 0
