"""One rank of the demo: an ordinary training script, run once for each config."""

import json
import multiprocessing
import os
import statistics
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

import zeropp
from zeropp.cli.demo_model import GPT
from zeropp.errors import ZeroppError

TAG = "demo"
_HELD_OUT_WINDOWS = 512


class Job(NamedTuple):
    configs: dict[str, dict[str, Any]]  # by label; the last one is saved
    ranks: int
    steps: int
    on_gpus: bool
    scratch: Path  # holds the text, the rendezvous and the results
    checkpoint: Path


def _split(text: bytes, context: int) -> tuple[Tensor, Tensor]:
    """Windows to train on, and windows from every tenth stretch of the text to hold out."""
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    stretches = tokens.tensor_split(100)
    train = torch.cat([part for index, part in enumerate(stretches) if index % 10])
    held_out = torch.cat(stretches[::10]).unfold(0, context + 1, context)
    stride = -(-len(held_out) // _HELD_OUT_WINDOWS)
    return train.unfold(0, context + 1, 1), held_out[::stride]


def _loss(engine: Any, windows: Tensor) -> Tensor:
    windows = windows.to(engine.device, torch.long)
    loss: Tensor = engine(windows[:, :-1], windows[:, 1:])
    return loss


@torch.no_grad()
def _held_out_loss(engine: Any, windows: Tensor) -> float:
    share = max(1, len(windows) // engine.world_size)
    start = engine.global_rank * share % len(windows)
    loss = _loss(engine, windows[start : start + share])
    dist.all_reduce(loss)
    return loss.item() / engine.world_size


def _train(job: Job, label: str, save: bool) -> dict[str, float]:
    torch.manual_seed(0)
    model = GPT()
    train, held_out = _split((job.scratch / "text").read_bytes(), model.context)
    engine, *_ = zeropp.initialize(
        model=model, model_parameters=model.parameters(), config=job.configs[label]
    )
    first_loss = _held_out_loss(engine, held_out)

    sampler = torch.Generator().manual_seed(1 + engine.global_rank)
    before, seconds = engine.stats(), []
    with tqdm(total=job.steps, desc=label, unit="step", disable=engine.global_rank != 0) as bar:
        for _ in range(job.steps):
            start = time.perf_counter()
            for _ in range(engine.gradient_accumulation_steps()):
                size = (engine.train_micro_batch_size_per_gpu(),)
                loss = _loss(engine, train[torch.randint(len(train), size, generator=sampler)])
                engine.backward(loss)
                engine.step()
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            seconds.append(time.perf_counter() - start)
            bar.update()
    after = engine.stats()

    result = {
        "first_loss": first_loss,
        "last_loss": _held_out_loss(engine, held_out),
        "step_seconds": statistics.median(seconds),
        "memory": sum(after["memory"].values()),
    }
    for key in ("bytes_inside_node", "bytes_across_nodes"):
        result[key] = (after[key] - before[key]) / job.steps
    if save:
        engine.save_checkpoint(job.checkpoint, tag=TAG)
    engine.destroy()
    return result


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def main(job: Job, rank: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which a killed rank would leak
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(job.ranks), LOCAL_WORLD_SIZE=str(job.ranks))
    if not job.on_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # The model is too small to keep more than a few threads busy.
    torch.set_num_threads(min(4, max(1, len(os.sched_getaffinity(0)) // job.ranks)))
    try:
        rendezvous = f"file://{job.scratch / 'rendezvous'}"
        zeropp.init_distributed(init_method=rendezvous, rank=rank, world_size=job.ranks)
        *_, last = job.configs
        results = {label: _train(job, label, save=label == last) for label in job.configs}
    except ZeroppError as error:
        (job.scratch / f"error{rank}").write_text(str(error))
        sys.exit(1)
    if rank == 0:
        (job.scratch / "results").write_text(json.dumps(results))
    dist.destroy_process_group()
