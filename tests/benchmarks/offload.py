"""Memory, disk speed and overlap of offload, on one CPU rank. Each figure has a process to itself.

python offload.py billion FOLDER    # build, train, save and consolidate 1.1B parameters on NVMe
python offload.py memory FOLDER     # 270M parameters in linear layers, with and without NVMe
python offload.py resident FOLDER   # resident memory at each stage of a run, by the layers' size
python offload.py disk FOLDER       # the step's bytes a second, beside fio's
python offload.py overlap           # how much of the step hides beneath the next forward
python offload.py state             # bytes a parameter and step time, by precision
"""

import argparse
import json
import multiprocessing
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from llama import SHAPES, Llama
from torch import nn

import zeropp
from zeropp.cli.main import main as command

BF16 = {"enabled": True}
NARROW = BF16 | {"bf16_master_weights_and_grads": True}
PRECISIONS = {
    "fp32 state": {"bf16": BF16},
    "8-bit state": {"bf16": BF16, "zeropp": {"optimizer_state_bits": 8}},
    "bf16 state and masters": {"bf16": NARROW | {"bf16_optimizer_states": True}},
    "8-bit state, bf16 masters": {"bf16": NARROW, "zeropp": {"optimizer_state_bits": 8}},
}


def apart(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def process_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def peak_gb():
    return process_bytes("VmHWM") / 1e9


def on_nvme(folder):
    place = {"device": "nvme", "nvme_path": str(folder)}
    return {"offload_optimizer": place, "offload_param": place}


def config_of(zero, **top):
    config = {"train_batch_size": 1, "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}}
    return config | {"zero_optimization": {"stage": 3, **zero}, **top}


def start(build, zero, **top):
    config = config_of(zero, **top)
    with zeropp.zero.Init(config=config):
        model = build()
    return zeropp.initialize(model=model, config=config)[0]


def linear_layers(count=16, width=4096):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


def backward(engine, rows=1):
    layer = engine.module[0]
    inputs = torch.randn(rows, layer.in_features, dtype=layer.weight.dtype)
    engine.backward(engine(inputs).square().mean())


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def billion(args):
    shape = SHAPES["1B"]
    engine = start(lambda: Llama(shape), on_nvme(args.folder), bf16=BF16)
    count = sum(param.ds_numel for param in engine.parameters())
    print(f"built {count:,} parameters: peak {peak_gb():.2f} GB", flush=True)
    tokens = torch.randint(shape.vocabulary, (1, 33))
    for _ in range(3):
        engine.backward(loss := engine(tokens[:, :-1], tokens[:, 1:]))
        engine.step()
        print(f"loss {loss.item():.3f}: peak {peak_gb():.2f} GB", flush=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as saved:
        engine.save_checkpoint(saved)
        print(f"saved: peak {peak_gb():.2f} GB", flush=True)
        command(["consolidate", saved, f"{saved}/model"])
        print(f"consolidated: peak {peak_gb():.2f} GB")


def peak_of_training(zero):
    engine = start(linear_layers, zero)
    for _ in range(3):
        backward(engine)
        engine.step()
    return peak_gb()


def memory(args):
    plain, offloaded = (apart(peak_of_training, zero) for zero in ({}, on_nvme(args.folder)))
    print(f"peak {plain:.2f} GB plain, {offloaded:.2f} GB on NVMe: {offloaded / plain:.1%}")


def resident_by_phase(folder, width):
    """For a model of 512 MB: the MB above an idle engine's after each phase, and at its peak."""
    idle = start(lambda: linear_layers(2, 8), on_nvme(folder))
    backward(idle)
    idle.step()
    config, base, found = config_of(on_nvme(folder)), process_bytes("VmRSS"), []

    def note(phase):
        now, peak = ((process_bytes(field) - base) >> 20 for field in ("VmRSS", "VmHWM"))
        found.append(f"{phase} {now} ({peak})")
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak

    with zeropp.zero.Init(config=config):
        model = linear_layers(2**27 // width**2, width)
    note("Init")
    engine = zeropp.initialize(model=model, config=config)[0]
    note("initialize")
    for _ in range(3):
        backward(engine)
        engine.step()
    note("3 steps")
    with tempfile.TemporaryDirectory(dir=folder) as saved:
        engine.save_checkpoint(saved)
        note("save")
        engine.load_checkpoint(saved)
        note("load")
    return ", ".join(found)


def resident(args):
    for width in args.widths:
        found = apart(resident_by_phase, args.folder, width)
        print(f"layers of {4 * width**2 / 2**20:g} MB: {found}", flush=True)


def fio(folder, reads):
    """Bytes a second with our requests' size and depth, and our share of reads."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        options = "--name=peer --direct=1 --ioengine=libaio --bs=1M --iodepth=8 --size=4G --rw=rw"
        more = [f"--filename={file.name}", f"--rwmixread={reads}", "--loops=2"]
        words = ["fio", *options.split(), *more, "--output-format=json"]
        (job,) = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)["jobs"]
    return job["read"]["bw_bytes"] + job["write"]["bw_bytes"]


def disk(args):
    engine = start(linear_layers, on_nvme(args.folder), zeropp={"overlap_step": False})
    store = engine._runtime.model.buckets[0].working
    for _ in range(4):
        backward(engine)
        engine.empty_partition_cache()
        store.disk.flush()
        before = engine.stats()["bytes_moved_on_nvme"]
        seconds = timed(engine.step)
        moved = engine.stats()["bytes_moved_on_nvme"] - before
        peer = fio(args.folder, reads=round(100 * 20 / 32))  # of 32 bytes a parameter
        rates = f"{moved / seconds / 1e9:.2f} GB/s, fio {peer / 1e9:.2f}"
        print(f"step {seconds:.2f} s: {rates}: {moved / seconds / peer:.0%}", flush=True)


def cycle(overlaps, rows):
    """The median seconds of a step, and of that with the next forward. Each has one core."""
    torch.set_num_threads(1)
    offload = {"offload_optimizer": {"device": "cpu"}}
    engine = start(lambda: linear_layers(32, 2048), offload, zeropp={"overlap_step": overlaps})
    inputs, times = torch.randn(rows, 2048), []
    loss = engine(inputs).sum()
    for _ in range(12):
        engine.backward(loss)
        engine.empty_partition_cache()
        began = time.perf_counter()
        step = timed(engine.step)
        loss = engine(inputs).sum()
        times.append((step, time.perf_counter() - began))
    return [statistics.median(each) for each in zip(*times[2:])]


def overlap(args):
    (step, both), (returned, overlapped) = (apart(cycle, on, args.rows) for on in (False, True))
    print(f"one after the other: step {1e3 * step:.0f} ms, forward {1e3 * (both - step):.0f} ms")
    print(f"overlapped: both {1e3 * overlapped:.0f} ms, step() returns in {1e3 * returned:.0f} ms")
    print(f"hidden: {(both - overlapped) / step:.0%} of the step")


def state_and_step(top):
    engine, times = start(lambda: linear_layers(8), {}, **top), []
    for _ in range(8):
        backward(engine)
        engine.empty_partition_cache()
        times.append(timed(engine.step))
    held = engine.stats()["memory"] | {"buffers": 0}
    count = sum(param.ds_numel for param in engine.parameters())
    return sum(held.values()) / count, statistics.median(times[2:])


def state(args):
    for name, top in PRECISIONS.items():
        size, seconds = apart(state_and_step, top)
        print(f"{name}: {size:.2f} bytes a parameter, step {1e3 * seconds:.0f} ms", flush=True)


if __name__ == "__main__":
    figures = {each.__name__: each for each in (billion, memory, resident, disk, overlap, state)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("figure", choices=figures)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(tempfile.gettempdir()))
    parser.add_argument("--rows", type=int, default=16, help="make the forward as long as the step")
    parser.add_argument("--widths", type=int, nargs="+", default=[512, 2048, 4096])
    arguments = parser.parse_args()
    figures[arguments.figure](arguments)
