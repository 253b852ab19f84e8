"""Held-out loss of each way of crossing nodes, against exact training, on real ranks.

    torchrun --standalone --nproc-per-node 2 convergence.py train runs.jsonl input.txt
    torchrun ... train runs.jsonl input.txt --modes exact --seeds 1 --rates 0.004 0.008 0.016
    python convergence.py report runs.jsonl --plot convergence.svg

Every rank plays a node. A seed fixes the first weights and the batches, so each run is compared
with the exact run of its own seed and optimizer. The second command is how the rates in
convergence_tasks.py were chosen. Runs that the results file already holds are skipped.
"""

import argparse
import itertools
import json
import math
import time
from pathlib import Path

import convergence_report
import torch
import torch.distributed as dist
from convergence_tasks import TASKS
from link_modes import MODES as LINK_MODES
from step_contenders import with_power_sgd

import zeropp

# Exact training that sends less: on one node's share of each batch, and in a quarter as many steps
# of four batches each. The last is DDP with torch's PowerSGD hook, at rank 4.
BASELINES = ["one-node", "accumulate-4", "powersgd"]
MODES = LINK_MODES | dict.fromkeys(BASELINES, LINK_MODES["exact"])
# These compute in bf16. The second has the fewest bytes of state.
IN_BF16 = {
    "bf16": ({}, {}),
    "bf16-smallest": ({"bf16_master_weights_and_grads": True}, {"optimizer_state_bits": 8}),
}
MODES |= dict.fromkeys(IN_BF16, LINK_MODES["exact"])


def read_runs(results):
    lines = results.read_text().splitlines() if results.exists() else []
    return [json.loads(line) for line in lines]


def own_share(windows):
    return windows[dist.get_rank() :: dist.get_world_size()]


def held_out_loss(model, task, tokens):
    """The mean over windows spread evenly through `tokens`."""
    windows = tokens.unfold(0, task.context + 1, task.context)
    chosen = torch.linspace(0, len(windows) - 1, task.held_out_windows).long()
    with torch.no_grad():
        parts = own_share(windows[chosen]).split(4 * task.batch)
        total = sum(model(part).double() * len(part) for part in parts)
    dist.all_reduce(total)
    return total.item() / task.held_out_windows


def optimizer_block(task, name, rate):
    params = {"lr": rate, "betas": [0.9, 0.99], "weight_decay": task.weight_decay}
    if name == "Muon":  # `rate` is for the hidden matrices alone
        params["adam_lr"] = task.rates["AdamW"]
    return {"type": name, "params": params}


def train_with_power_sgd(model, settings, schedule, windows, batches):
    """Returns the bits that it sends, which depend on the model's shapes."""
    wrapped, state = with_power_sgd(model)
    optimizer = torch.optim.AdamW(model.parameters(), **settings, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    for batch in batches:
        wrapped(windows[own_share(batch)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return LINK_MODES["exact"].bits / state.compression_stats()[0]


def train(task, optimizer, name, seed, tokens):
    mode = MODES[name]
    torch.manual_seed(seed)
    model = task.build(int(tokens.max()) + 1, task.context)
    cut = len(tokens) * 9 // 10
    windows, held_out = tokens[:cut].unfold(0, task.context + 1, 1), tokens[cut:]
    batches = torch.randint(len(windows), (task.steps, task.batch))
    if name == "one-node":
        batches = batches[:, :: dist.get_world_size()]
    losses = {"first_loss": held_out_loss(model, task, held_out)} if name == "exact" else {}

    def schedule(step):
        cosine = (1 + math.cos(math.pi * step / task.steps)) / 2
        return min((step + 1) / task.warmup, 1) * (0.05 + 0.95 * cosine)

    if name == "powersgd":
        bits = train_with_power_sgd(model, optimizer["params"], schedule, windows, batches)
        return {"loss": held_out_loss(model, task, held_out), "bits": bits}

    accumulation = 4 if name == "accumulate-4" else 1
    config = mode.config(stage=2, ranks_per_node=1) | {"gradient_accumulation_steps": accumulation}
    if name in IN_BF16:
        config["bf16"] = {"enabled": True, **IN_BF16[name][0]}
        config["zeropp"] |= IN_BF16[name][1]
    if not mode.local_steps:  # where units take turns
        # One unit for the small model: fewer messages, and the same groups.
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 1_000_000
    config |= {"gradient_clipping": 1, "optimizer": optimizer}
    config["train_batch_size"] = accumulation * len(batches[0])
    engine, *_ = zeropp.initialize(
        model=model,
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: schedule(accumulation * step)
        ),
        config=config,
    )
    for batch in batches:
        engine.backward(engine(windows[own_share(batch)]))
        engine.step()
    engine.synchronize()
    losses["loss"] = held_out_loss(engine, task, held_out)
    engine.destroy()
    return losses


def train_missing(args):
    zeropp.init_distributed()
    task, nodes = TASKS[args.task], dist.get_world_size()
    tokens = task.tokenize(args.text.read_text())
    done = read_runs(args.results)
    rates = args.rates or [task.rates[args.optimizer]]
    for rate, name, seed in itertools.product(rates, args.modes, range(args.seeds)):
        run = {"task": args.task, "nodes": nodes, "optimizer": args.optimizer, "rate": rate}
        run |= {"mode": name, "seed": seed}
        if any(run.items() <= earlier.items() for earlier in done):
            continue
        start = time.perf_counter()
        run |= train(task, optimizer_block(task, args.optimizer, rate), name, seed, tokens)
        if dist.get_rank() == 0:
            line = json.dumps(run | {"seconds": round(time.perf_counter() - start)})
            print(line, flush=True)
            with args.results.open("a") as results:
                print(line, file=results)
    dist.destroy_process_group()


def report(args):
    convergence_report.report(read_runs(args.results), list(MODES), args.plot)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    training = commands.add_parser("train")
    training.set_defaults(command=train_missing)
    training.add_argument("results", type=Path)
    training.add_argument("text", type=Path, help="its last tenth is held out")
    training.add_argument("--task", choices=TASKS, default="gpt")
    training.add_argument("--optimizer", choices=["AdamW", "Muon"], default="AdamW")
    training.add_argument("--rates", nargs="+", type=float, help="in place of the tuned one")
    training.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    training.add_argument("--seeds", type=int, default=3)
    reporting = commands.add_parser("report")
    reporting.set_defaults(command=report)
    reporting.add_argument("results", type=Path)
    reporting.add_argument("--plot", type=Path, help="needs matplotlib")
    args = parser.parse_args()
    args.command(args)


if __name__ == "__main__":
    main()
