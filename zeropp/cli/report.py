"""`zeropp report`: what is installed, and whether each op can run. It compiles nothing."""

import argparse
import platform
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import zeropp
from zeropp.cli.table import print_table
from zeropp.op_builder import ALL_OPS, BuildError, CPUAdamBuilder, cache, cuda, toolchain
from zeropp.ops import instruction_set


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hide_operator_status", action="store_true", help="leave out the ops")
    parser.add_argument(
        "--hide_errors_and_warnings", action="store_true", help="leave out reasons and fixes"
    )


def _compiler() -> str:
    compiler = toolchain.find_compiler()
    return f"{compiler.version}, {compiler.command[0]}"


def _nvcc() -> str:
    toolkit = cuda.find_toolkit()
    return f"{cuda.dotted(toolkit.version)}, {toolkit.nvcc}"


def _or_missing(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except BuildError:
        return "not found"


def _gpus() -> str:
    driver = cuda.find_driver()
    if driver is None or not driver.cards:
        return "none"
    cards = ", ".join(map(cuda.dotted, driver.cards))
    unused = "" if torch.cuda.is_available() else "; this torch cannot use them"
    return f"compute capability {cards}, driver for CUDA {cuda.dotted(driver.version)}{unused}"


def _nccl() -> str:
    if not dist.is_nccl_available():
        return "not in this torch"
    return ".".join(map(str, torch.cuda.nccl.version()))


def _cpu() -> str:
    if CPUAdamBuilder().status()[0] in ("prebuilt", "cached"):
        return f"{platform.machine()}, the ops use {instruction_set()}"
    return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()} as torch sees it"


def run(args: argparse.Namespace) -> int:
    torch_kind = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    print_table(
        [
            ("zeropp", f"{zeropp.__version__}, {Path(zeropp.__file__).parent}"),
            ("Python", f"{platform.python_version()}, {sys.executable}"),
            ("torch", f"{torch.__version__}, {torch_kind}"),
            ("compiler", _or_missing(_compiler)),
            ("nvcc", _or_missing(_nvcc)),
            ("NCCL", _nccl()),
            ("GPUs", _gpus()),
            ("CPU", _cpu()),
            ("op cache", ", ".join(map(str, cache.readable_folders()))),
        ]
    )
    if args.hide_operator_status:
        return 0
    rows = []
    problems: dict[str, list[str]] = {}
    for name, op in ALL_OPS.items():
        state, detail = op().status()
        if state == "unavailable":
            problems.setdefault(detail, []).append(name)
        rows.append((name, state, "" if state == "unavailable" else detail))
    print()
    print_table(rows)
    if not args.hide_errors_and_warnings:
        for reason, names in problems.items():
            print(f"\n{', '.join(names)}: {reason}")
    return 0
