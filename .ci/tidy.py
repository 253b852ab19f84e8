"""Runs clang-tidy on each source of the CPU ops, with the flags that its builder gives it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from zeropp.op_builder import ALL_OPS, CUDAOpBuilder

commands = {}
for op in ALL_OPS.values():
    if not issubclass(op, CUDAOpBuilder):
        for step in op()._plan().steps[:-1]:
            *flags, _, source, _, _ = step.command[1:]  # ... -c SOURCE -o OBJECT
            # A source that is compiled for several instruction sets is checked for the last.
            commands[source] = ["clang-tidy", "--quiet", "--warnings-as-errors=*", source, "--"]
            commands[source] += flags

with ThreadPoolExecutor(os.cpu_count()) as pool:
    failures = sum(status != 0 for status in pool.map(subprocess.call, commands.values()))
print(f"clang-tidy: {failures} of {len(commands)} sources have findings")
sys.exit(bool(failures))
