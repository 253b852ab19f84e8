"""`zeropp demo`: trains a small GPT twice, exactly and with 4-bit codes, and compares."""

import argparse
import json
import multiprocessing
import signal
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file

from zeropp import urls
from zeropp.cli import demo_rank
from zeropp.cli.demo_config import exact_twin, shown_config
from zeropp.cli.demo_model import GPT, generate
from zeropp.cli.table import print_table
from zeropp.config import load_config
from zeropp.errors import RankError, UsageError
from zeropp.op_builder import ALL_OPS, CUDAOpBuilder, FusedAdamBuilder
from zeropp.ops import instruction_set
from zeropp.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

_SHORTEST_TEXT = 2_000
# Tiles and NVMe, which only a --config can ask for. The engine then builds them itself.
_UNUSED_OPS = {"cross_entropy", "cross_entropy_cuda", "async_io"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=int, default=4, help="processes to train on (default: 4)")
    add("--nodes", type=int, help="nodes to pretend they are on (default: 2 if ranks are even)")
    add("--steps", type=int, default=300, help="optimizer steps of each run (default: 300)")
    add("--text", type=Path, metavar="FILE", help="text to learn (default: Python's own manual)")
    add("--config", type=Path, metavar="FILE", help="a ds config, whose keys replace the demo's")
    add("--out", type=Path, default=Path("zeropp-demo"), help="folder for the trained model")


def _read_text(path: Path | None) -> bytes:
    if path is None:  # without the indentation, which a small model would learn to repeat for ever
        return " ".join(" ".join(topics.values()).split()).encode()
    try:
        text = path.read_bytes()
    except OSError as error:
        raise UsageError(f"--text {path} cannot be read: {error.strerror}.") from None
    if len(text) < _SHORTEST_TEXT:
        raise UsageError(f"--text {path} has {len(text)} bytes. Give at least {_SHORTEST_TEXT}.")
    return text


def _prepare_out(out: Path) -> None:
    if urls.is_url(out):
        raise UsageError("--out is a URL. Name a local folder.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise UsageError(f"--out {out} cannot be written: {error.strerror}.") from None
    if any(out.iterdir()) and not (out / "checkpoint" / demo_rank.TAG).exists():
        raise UsageError(f"--out {out} holds files that are not the demo's. Name a new folder.")


def _can_use_gpus(ranks: int) -> bool:
    gpus = torch.cuda.device_count()
    if 0 < gpus < ranks:
        print(f"There are fewer GPUs than ranks. Pass --ranks {gpus} to use them.")
    return gpus >= ranks and FusedAdamBuilder().is_compatible(verbose=True)


def _start_fork_server() -> None:
    """Ranks are forked from one process, so that they do not each spend seconds on imports."""
    forkserver.set_forkserver_preload(["torch._dynamo"])  # which any torch optimizer imports
    # Ranks inherit the ignored signal, so Ctrl-C reaches only this process, which then ends them.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    forkserver.ensure_running()
    signal.signal(signal.SIGINT, handler)


def _run_ranks(job: demo_rank.Job) -> None:
    context = multiprocessing.get_context("forkserver")
    ranks = [context.Process(target=demo_rank.main, args=(job, rank)) for rank in range(job.ranks)]
    try:
        for process in ranks:
            process.start()
        running = {process.sentinel: rank for rank, process in enumerate(ranks)}
        while running:
            rank = running.pop(wait(list(running))[0])  # type: ignore[arg-type]
            ranks[rank].join()
            if status := ranks[rank].exitcode:
                error = job.scratch / f"error{rank}"
                cause = error.read_text() if error.exists() else f"It ended with status {status}."
                raise RankError(f"Rank {rank} failed. {cause}")
    finally:
        alive = context.active_children()
        for child in alive:
            child.kill()
        for child in alive:
            child.join()


def _print_results(results: dict[str, dict[str, float]]) -> None:
    lines = [
        ("held-out loss at the start", "first_loss", 1, "{:.4f}"),
        ("held-out loss at the end", "last_loss", 1, "{:.4f}"),
        ("sent across nodes, a rank a step", "bytes_across_nodes", 1e-3, "{:,.0f} kB"),
        ("sent inside a node, a rank a step", "bytes_inside_node", 1e-3, "{:,.0f} kB"),
        ("model state and buffers, a rank", "memory", 1e-6, "{:.2f} MB"),
        ("step time, median", "step_seconds", 1e3, "{:.0f} ms"),
    ]
    rows = [["", *results, "change"]]
    for title, key, unit, form in lines:
        values = [result[key] for result in results.values()]
        change = f"{values[-1] / values[0] - 1:+.2%}" if values[0] else ""
        rows.append([title, *(form.format(value * unit) for value in values), change])
    rows.append(["instruction set", *[instruction_set()] * len(results), ""])
    print()
    print_table(rows)


def _print_sample(weights: Path, text: bytes) -> None:
    model = GPT()
    model.load_state_dict(load_file(weights))
    sample = generate(model, text[: model.context // 2], length=200).decode(errors="replace")
    printable = "".join(char if char.isprintable() else " " for char in sample)
    print(f"\nA sample from {weights}, loaded into plain PyTorch:\n")
    print(textwrap.indent(textwrap.fill(printable), "    "))


def run(args: argparse.Namespace) -> int:
    nodes = 2 - args.ranks % 2 if args.nodes is None else args.nodes
    if min(args.ranks, nodes, args.steps) < 1:
        raise UsageError("--ranks, --nodes and --steps must each be at least 1.")
    if args.ranks % nodes:
        raise UsageError(f"{args.ranks} ranks do not split evenly over {nodes} nodes.")
    text, gpus = _read_text(args.text), _can_use_gpus(args.ranks)
    config = shown_config(args.config, args.steps, nodes, args.ranks // nodes, gpus)
    settings = load_config(config, args.ranks)  # so that a mistake is told once, and at once
    _prepare_out(args.out)

    _start_fork_server()
    with ThreadPoolExecutor() as pool:  # side by side, rather than as the ranks come to need them
        used = [op for name, op in ALL_OPS.items() if name not in _UNUSED_OPS]
        ops = [op() for op in used if gpus or not issubclass(op, CUDAOpBuilder)]
        list(pool.map(lambda op: op.load(), ops))
    per_node = settings.zeropp.ranks_per_node or args.ranks
    print(
        f"Training a GPT of {sum(p.numel() for p in GPT().parameters()):,} parameters on "
        f"{len(text):,} bytes of text: stage {settings.zero_optimization.stage}, "
        f"{str(settings.dtype or torch.float32).removeprefix('torch.')}, "
        f"{args.ranks // per_node} × {per_node} {'GPU' if gpus else 'CPU'} ranks.",
        flush=True,
    )
    configs = {"exact": exact_twin(config), "yours" if args.config else "4 bits": config}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "text").write_bytes(text)
        job = demo_rank.Job(configs, args.ranks, args.steps, gpus, scratch, args.out / "checkpoint")
        _run_ranks(job)
        _print_results(json.loads((scratch / "results").read_text()))
    convert_zero_checkpoint_to_fp32_state_dict(job.checkpoint, args.out, safe_serialization=True)
    _print_sample(args.out / "model.safetensors", text)
    return 0
