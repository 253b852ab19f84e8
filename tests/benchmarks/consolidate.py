"""Time and memory of consolidating a 2 GB model, beside DeepSpeed's zero_to_fp32.

With DeepSpeed importable, and 6 GB free in FOLDER:

    DS_ACCELERATOR=cpu python tests/benchmarks/consolidate.py prepare FOLDER
    DS_ACCELERATOR=cpu python tests/benchmarks/consolidate.py measure FOLDER
"""

import argparse
import collections
import importlib
import itertools
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"stage": 3},
    "zero_allow_untested_optimizer": True,
}
LIBRARIES, FORMS = ("deepspeed", "zeropp"), ("safetensors", "bin")


def save(library, folder):
    """Two ranks at stage 3. SGD, since neither converter reads optimizer state."""
    library = importlib.import_module(library)
    library.init_distributed("gloo")
    width = 2048
    blocks = [
        nn.Sequential(nn.Linear(width, 4 * width), nn.Linear(4 * width, width)) for _ in range(14)
    ]
    model = nn.Sequential(nn.Embedding(16384, width), *blocks)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    engine, *_ = library.initialize(model=model, optimizer=optimizer, config=CONFIG)
    engine.save_checkpoint(folder)


def megabytes(field):
    return (
        int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
    )


def convert(library, source, out, form):
    module = importlib.import_module(f"{library}.utils.zero_to_fp32")
    imported, start = megabytes("VmRSS"), time.perf_counter()
    module.convert_zero_checkpoint_to_fp32_state_dict(
        source, out, safe_serialization=form == "safetensors"
    )
    print(json.dumps([time.perf_counter() - start, megabytes("VmHWM") - imported]))


def prepare(folder):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    for library in LIBRARIES:
        subprocess.run([*launch, __file__, "save", library, Path(folder, library)], check=True)


def measure(folder, repeats="3"):
    out = Path(folder, "out")
    for path in Path(folder).glob("*/global_step0/*"):  # into the page cache
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
    results = collections.defaultdict(list)
    # Interleaved, since the cost of fresh memory drifts on a virtual machine.
    for _, form, library in itertools.product(range(int(repeats)), FORMS, LIBRARIES):
        command = [__file__, "convert", library, Path(folder, library), out, form]
        start = time.perf_counter()
        done = subprocess.run([sys.executable, *command], check=True, capture_output=True)
        seconds = time.perf_counter() - start
        results[form, library].append((seconds, *json.loads(done.stdout.splitlines()[-1])))
        assert sum(path.stat().st_size for path in out.iterdir()) > 2e9
        shutil.rmtree(out)
    print("median (range) of: command s | conversion s | MB beyond the imports")
    for (form, library), runs in results.items():
        cells = [f"{statistics.median(c):.1f} ({min(c):.1f}-{max(c):.1f})" for c in zip(*runs)]
        print(f"{form:12} {library:10}", " | ".join(cells))


if __name__ == "__main__":
    steps = {step.__name__: step for step in (prepare, measure, save, convert)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("arguments", nargs="+")
    args = parser.parse_args()
    steps[args.step](*args.arguments)
