"""Simulates a steady step of a script, whose step must be in `for _ in simulator.steps():`.

tests/cuda_lane/run -- -m simulator --ranks 16 --nodes 2 --gbit 100 --trace step.json SCRIPT ...
"""

import argparse
import runpy
import sys
from pathlib import Path

from simulator import Rates, record, replay, restart_with_recorder
from simulator.rates import GBIT

_LINES_SHOWN = 8


def parse():
    parser = argparse.ArgumentParser("simulator", description=__doc__)
    parser.add_argument("--ranks", type=int, default=8, help="in all nodes together")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--gbit", type=float, default=400, help="of each node's network")
    parser.add_argument("--every-rank", action="store_true", help="for ranks that are not alike")
    parser.add_argument("--trace", help="a file for the Chrome trace")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.script.is_file():
        parser.error(f"there is no script {args.script}")
    if args.gbit <= 0:
        parser.error("--gbit must be above 0")
    return args


def main():
    args = parse()
    restart_with_recorder()
    import zeropp.startup  # noqa: F401 (once, for all ranks)

    def train():
        sys.argv = [str(args.script), *args.arguments]
        sys.path.insert(0, str(args.script.resolve().parent))
        runpy.run_path(str(args.script), run_name="__main__")

    recorded = record(train, args.ranks, args.nodes, range(args.ranks if args.every_rank else 1))
    rates = Rates(network=args.gbit * GBIT)
    timeline = replay(recorded, rates)
    print("Assumed:", ", ".join(f"{name} {rate:g}" for name, rate in rates._asdict().items()))
    peak = max(each.peak_bytes for each in recorded) / 2**30
    print(f"A simulated step takes {1e3 * timeline.seconds:.3f} ms, and {peak:.2f} GiB of a card.")
    for title, found in (("busy", timeline.busy()), ("idle, waiting for", timeline.idle())):
        print(f"{1e3 * found.total():.3f} ms of rank 0's compute stream are {title}:")
        for name, seconds in found.most_common(_LINES_SHOWN):
            print(f"{1e3 * seconds:12.3f}  {name}")
    if args.trace:
        timeline.write_trace(args.trace)


main()
