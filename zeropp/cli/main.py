"""Picks a subcommand. Each is a module here with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

import zeropp
from zeropp.errors import ZeroppError

COMMANDS = {
    "demo": "train a small GPT with 4-bit gradients and weights beside an exact run",
    "launch": "start a training script on several ranks",
    "check": "validate a config and say what it will do",
    "estimate": "predict memory a rank and bytes a step, and recommend settings",
    "consolidate": "turn a sharded checkpoint into ordinary weight files",
    "inspect": "list and verify a checkpoint",
    "build": "compile the native ops ahead of time",
    "report": "show the tools, the devices and the state of each native op",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="zeropp")
    parser.add_argument("--version", action="version", version=f"zeropp {zeropp.__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", metavar="COMMAND")
    try:
        for name, summary in COMMANDS.items():
            subparser = subparsers.add_parser(name, help=summary, description=summary)
            if name in argv[:1]:  # only the chosen command is imported
                command = importlib.import_module(f"zeropp.cli.{name}")
                command.add_arguments(subparser)
        args = parser.parse_args(argv)
        if args.subcommand is None:
            parser.print_help(sys.stderr)
            return 2
        return int(command.run(args))
    except ZeroppError as error:
        print(f"zeropp {argv[0]}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
