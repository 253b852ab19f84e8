"""`zeropp inspect`: what a checkpoint holds, and whether every byte of it is intact."""

import argparse

from tqdm import tqdm

from zeropp.checkpoint.folder import open_rows
from zeropp.checkpoint.stored import Checkpoint, reading
from zeropp.cli.table import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="the folder given to save_checkpoint, or a tag's folder")
    parser.add_argument("--tag", help="default: the one that the file 'latest' names")
    parser.add_argument("--tensors", action="store_true", help="list every weight")


def run(args: argparse.Namespace) -> int:
    rows = open_rows(args.checkpoint, args.tag)
    for model_rank, checkpoint in enumerate(rows):
        if len(rows) > 1:
            print("\n" * bool(model_rank) + f"Model-parallel rank {model_rank} of {len(rows)}")
        _inspect(checkpoint, args.tensors)
    return 0


def _inspect(checkpoint: Checkpoint, lists_tensors: bool) -> None:
    with reading(checkpoint.folder):
        print_table(_summary(checkpoint))
    if lists_tensors:
        print()
        rows = [
            [name, kind, str(w.dtype).removeprefix("torch."), str(list(w.shape))]
            for name, kind in checkpoint.kinds.items()
            for w in [checkpoint.weight(name)]
        ]
        print_table(rows + [[a, "tied to", b, ""] for a, b in checkpoint.aliases.items()])
    # The tensors in ranks' own indexes are too many to hold at once.
    sections = [lambda: checkpoint.tensors, *checkpoint.indexes.values()]
    total = sum(stored.nbytes for section in sections for stored in section().values())
    bar = tqdm(desc="Verifying", total=total, unit="B", unit_scale=True, leave=False, disable=None)
    with bar:
        for section in sections:
            for stored in section().values():
                stored.verify(0, stored.numel)
                bar.update(stored.nbytes)
    for record in checkpoint.records.values():
        record()
    print(f"\nVerified {total:,} bytes in {len(checkpoint.files)} files.")


def _summary(checkpoint: Checkpoint) -> list[list[str]]:
    def count(kind: str) -> str:
        sizes = [checkpoint.weight(n).numel for n, k in checkpoint.kinds.items() if k == kind]
        return f"{sum(sizes):,} elements in {len(sizes)} tensors"

    run = checkpoint.records["run"]()
    keys = sorted({key for states in checkpoint.moments().values() for key in states})
    sections = [lambda: checkpoint.section("local/"), *checkpoint.indexes.values()]
    local_bytes = sum(stored.nbytes for section in sections for stored in section().values())
    return [
        ["Folder", str(checkpoint.folder)],
        ["Written by", checkpoint.origin],
        ["Saved at", f"stage {checkpoint.stage}, world size {checkpoint.world_size}"],
        ["Progress", ", ".join(f"{name} {value}" for name, value in run["progress"].items())],
        ["Trained", count("trained")],
        ["Frozen", "excluded when saving" if checkpoint.frozen_excluded else count("frozen")],
        ["Buffers", count("buffer")],
        ["Tied", ", ".join(f"{a} = {b}" for a, b in checkpoint.aliases.items()) or "none"],
        ["Optimizer state", ", ".join(keys) or "none"],
        ["Scheduler", "none" if run.get("scheduler") is None else "saved"],
        ["For these ranks only", f"{local_bytes:,} bytes"],
        ["Client state", ", ".join(map(str, checkpoint.records["client/0"]())) or "none"],
    ]
