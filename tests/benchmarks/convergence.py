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
import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from convergence_tasks import TASKS
from link_modes import MODES as LINK_MODES

import zeropp

# A control that is known to be worse: exact training on one node's share of each batch.
MODES = LINK_MODES | {"one-node": LINK_MODES["exact"]}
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

    config = mode.config(stage=2, ranks_per_node=1)
    if name in IN_BF16:
        config["bf16"] = {"enabled": True, **IN_BF16[name][0]}
        config["zeropp"] |= IN_BF16[name][1]
    if not mode.local_steps:  # where units take turns
        # One unit for the small model: fewer messages, and the same groups.
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 1_000_000
    config |= {"train_batch_size": len(batches[0]), "gradient_clipping": 1, "optimizer": optimizer}
    engine, *_ = zeropp.initialize(
        model=model,
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, schedule),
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


def title_of(run):
    return f"{TASKS[run['task']].title}, {run['optimizer']}, {run['nodes']} nodes"


def print_tuning(runs):
    losses = defaultdict(dict)
    for run in runs:
        if run["mode"] == "exact" and run["seed"] == 0:
            losses[title_of(run)][run["rate"]] = run["loss"]
    for title, by_rate in losses.items():
        listed = ", ".join(f"{loss:.4f} at {rate:g}" for rate, loss in sorted(by_rate.items()))
        print(f"{title}, exact: {listed}")


def compare(runs):
    """At the tuned rates: {title: {mode: [(loss, percent above the exact run of that seed)]}}"""
    tuned = [run for run in runs if run["rate"] == TASKS[run["task"]].rates[run["optimizer"]]]
    exact = {(title_of(run), run["seed"]): run["loss"] for run in tuned if run["mode"] == "exact"}
    tables = defaultdict(lambda: defaultdict(list))
    for run in sorted(tuned, key=lambda run: list(MODES).index(run["mode"])):
        if baseline := exact.get((title_of(run), run["seed"])):
            rise = 100 * (run["loss"] / baseline - 1)
            tables[title_of(run)][run["mode"]].append((run["loss"], rise))
    return tables


def print_table(title, table):
    print(
        f"\n{title}\n\n| Mode | Seeds | Loss ± s.d. | Above exact ± s.e. | Lowest, highest seed |"
    )
    print("|---|---|---|---|---|")
    for name, pairs in table.items():
        losses, rises = zip(*pairs)
        loss, rise = f"{statistics.mean(losses):.4f}", f"{statistics.mean(rises):+.2f}%"
        if len(pairs) > 1:
            loss += f" ± {statistics.stdev(losses):.4f}"
            rise += f" ± {statistics.stdev(rises) / math.sqrt(len(pairs)):.2f}"
        gaps = " | " if name == "exact" else f"{rise} | {min(rises):+.2f}%, {max(rises):+.2f}%"
        print(f"| `{name}` | {len(pairs)} | {loss} | {gaps} |")


def plot(tables, path):
    from matplotlib import pyplot

    names = [name for name in list(MODES)[1:] if any(name in table for table in tables.values())]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "zeropp"})
    figure, axes = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    for index, (title, table) in enumerate(tables.items()):
        shift = 0.2 * (index - (len(tables) - 1) / 2)
        points = [
            (rise, row + shift) for row, name in enumerate(names) for _, rise in table.get(name, [])
        ]
        axes.scatter(*zip(*points), label=title, marker="osD^"[index % 4], alpha=0.8)
    for limit, style in ((0, "-"), (0.5, ":"), (1, "--")):
        axes.axvline(limit, color="grey", linestyle=style, linewidth=1)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel("Held-out loss above exact training (%), one point a seed")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def report(args):
    runs = read_runs(args.results)
    print_tuning(runs)
    tables = compare(runs)
    for title, table in tables.items():
        print_table(title, table)
    if args.plot:
        plot(tables, args.plot)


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
