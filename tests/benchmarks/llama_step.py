"""A training step of a Llama-shaped model on GPUs: zeropp beside plain torch and FSDP2.

    python tests/benchmarks/llama_step.py [--ranks N] [--shape tiny] [--only WORD]

All compute in bf16, keep fp32 master weights, clip to norm 1 and step AdamW. They start from the
same weights and repeat one batch, so their last losses should agree. Each has new processes.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from functools import partial

import torch
import torch.distributed as dist
from llama import SHAPES, Llama
from torch import multiprocessing, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.multiprocessing.spawn import ProcessException

import zeropp

ADAMW = {"lr": 1e-4, "weight_decay": 0.01}
CPU = {"device": "cpu", "pin_memory": True}
WARM_UP_STEPS, ROUNDS = 2, 3


def torch_step(model, forward):
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, **ADAMW, fused=True)

    def step(batch):
        loss = forward(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def plain(model, _sequences):
    if dist.get_world_size() > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return torch_step(model, torch.autocast("cuda", torch.bfloat16)(model))


def fsdp2(model, _sequences, **options):
    options["mesh"] = init_device_mesh("cuda", (dist.get_world_size(),))
    options["mp_policy"] = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for module in [*model.blocks, model]:
        fully_shard(module, **options)
    return torch_step(model, model)


def ours(model, sequences, **zero):
    config = {
        "train_micro_batch_size_per_gpu": sequences,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": zero,
    }
    engine = zeropp.initialize(model=model, config=config)[0]

    def step(batch):
        loss = engine(*batch)
        engine.backward(loss)
        engine.step()
        return loss

    return step


CONTENDERS = {
    "plain torch": plain,
    "zeropp 2": partial(ours, stage=2),
    "zeropp 3": partial(ours, stage=3),
    "FSDP2": fsdp2,
    "zeropp 2, offload": partial(ours, stage=2, offload_optimizer=CPU),
    "zeropp 3, offload": partial(ours, stage=3, offload_optimizer=CPU, offload_param=CPU),
    "FSDP2, offload": partial(fsdp2, offload_policy=CPUOffloadPolicy()),
}


def timed_round(step, batch, steps):
    """Seconds a step, and the last loss. The host runs ahead between steps, as in training."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        loss = step(batch)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps, loss.item()


def measure(rank, name, args, rendezvous):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(args.ranks), LOCAL_WORLD_SIZE=str(args.ranks))
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // args.ranks))
    torch.cuda.set_device(rank)
    # FSDP2 sums the norm of offloaded gradients on the CPU.
    dist.init_process_group("cuda:nccl,cpu:gloo", rendezvous, rank=rank, world_size=args.ranks)
    shape = SHAPES[args.shape]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Llama(shape)
        torch.manual_seed(1 + rank)
        tokens = torch.randint(shape.vocabulary, (args.sequences, args.tokens + 1))
    batch = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    step = CONTENDERS[name](model, args.sequences)
    timed_round(step, batch, WARM_UP_STEPS)
    torch.cuda.reset_peak_memory_stats()
    seconds, losses = zip(*(timed_round(step, batch, args.steps) for _ in range(ROUNDS)))
    if rank == 0:
        median, peak = statistics.median(seconds), torch.cuda.max_memory_allocated() / 2**30
        spread = f"{1e3 * min(seconds):.0f} to {1e3 * max(seconds):.0f}"
        rate = batch[0].numel() / median
        print_row(
            name, f"{1e3 * median:.0f}", spread, f"{rate:,.0f}", f"{peak:.2f}", f"{losses[-1]:.4f}"
        )
    dist.destroy_process_group()


def print_row(name, *cells):
    print(f"{name:20}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def run_apart(name, args):
    """Whether the row was measured. If it runs out of memory, the others are still wanted."""
    with tempfile.TemporaryDirectory() as folder:
        job = name, args, f"file://{folder}/rendezvous"
        try:
            multiprocessing.start_processes(measure, job, args.ranks, start_method="forkserver")
        except ProcessException as error:
            print(error, file=sys.stderr)
            return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count())
    parser.add_argument("--shape", choices=SHAPES, default="1B")
    parser.add_argument("--sequences", type=int, default=4, help="in each rank's batch")
    parser.add_argument("--tokens", type=int, default=2048, help="in a sequence")
    parser.add_argument("--steps", type=int, default=3, help=f"in each of {ROUNDS} timed rounds")
    parser.add_argument("--only", nargs="+", default=[""], help="words to look for in rows' names")
    args = parser.parse_args()
    if not 1 <= args.ranks <= torch.cuda.device_count():
        parser.error(f"each rank needs a GPU, and torch sees {torch.cuda.device_count()}")
    with torch.device("meta"):
        size = sum(param.numel() for param in Llama(SHAPES[args.shape]).parameters())
    print(
        f"{size:,} parameters, {args.sequences} × {args.tokens} tokens a rank, "
        f"{args.ranks} × {torch.cuda.get_device_name()}, torch {torch.__version__}"
    )
    print_row("", "ms a step", "range", "tokens/s a GPU", "peak GiB", "last loss")
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])
    chosen = [name for name in CONTENDERS if any(word in name for word in args.only)]
    failed = [name for name in chosen if not run_apart(name, args)]
    sys.exit(f"These failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
