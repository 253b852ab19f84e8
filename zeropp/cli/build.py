"""`zeropp build`: compiles ops into the cache, with no GPU needed."""

import argparse
import os

from zeropp.op_builder import ALL_OPS, BuildError, cache, cuda, prebuild


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ops", nargs="*", metavar="OP", help=f"any of {', '.join(ALL_OPS)} (default: all)"
    )
    parser.add_argument(
        "--cuda-arch",
        metavar="LIST",
        help='compute capabilities, such as "8.0;9.0+PTX" (default: TORCH_CUDA_ARCH_LIST, '
        "else the visible cards, else the common ones)",
    )


def run(args: argparse.Namespace) -> int:
    if unknown := [name for name in args.ops if name not in ALL_OPS]:
        raise BuildError(f'There is no op "{unknown[0]}". The ops are {", ".join(ALL_OPS)}.')
    if args.cuda_arch:
        cuda.parse_archs(args.cuda_arch)  # refuse a typo before anything is compiled
        os.environ["TORCH_CUDA_ARCH_LIST"] = args.cuda_arch
    names = args.ops or (list(ALL_OPS) if args.cuda_arch else prebuild.default_ops())
    builds = prebuild.build_all([ALL_OPS[name]() for name in names], cache.writable_folder())
    for name, build in zip(names, builds):
        print(f"{name}: {build.library}")
    return 0
