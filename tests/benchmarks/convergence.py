"""Held-out loss of each way of crossing nodes, against exact training, on real ranks.

    torchrun --standalone --nproc-per-node 2 convergence.py train runs.jsonl input.txt
    python convergence.py report runs.jsonl --plot convergence.svg

Every rank plays a node. A seed fixes the first weights and the batches, so each run is compared
with the exact run of its own seed. Runs that the results file already holds are skipped.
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
from link_modes import MODES

import zeropp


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


def train(task, mode, seed, tokens):
    torch.manual_seed(seed)
    model = task.build(int(tokens.max()) + 1, task.context)
    cut = len(tokens) * 9 // 10
    windows, held_out = tokens[:cut].unfold(0, task.context + 1, 1), tokens[cut:]
    batches = torch.randint(len(windows), (task.steps, task.batch))
    losses = {} if mode.gradient_bits else {"first_loss": held_out_loss(model, task, held_out)}

    def schedule(step):
        cosine = (1 + math.cos(math.pi * step / task.steps)) / 2
        return min((step + 1) / task.warmup, 1) * (0.05 + 0.95 * cosine)

    config = mode.config(stage=2, ranks_per_node=1)
    # One unit for the small model: fewer messages, and the same groups.
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 1_000_000
    config |= {"train_batch_size": task.batch, "gradient_clipping": 1.0}
    optimizer = torch.optim.AdamW(model.parameters(), task.lr, betas=(0.9, 0.99))
    engine, *_ = zeropp.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, schedule),
        config=config,
    )
    for batch in batches:
        engine.backward(engine(windows[own_share(batch)]))
        engine.step()
    losses["loss"] = held_out_loss(engine, task, held_out)
    engine.destroy()
    return losses


def train_missing(args):
    zeropp.init_distributed()
    task, nodes = TASKS[args.task], dist.get_world_size()
    tokens = task.tokenize(args.text.read_text())
    done = read_runs(args.results)
    for name, seed in itertools.product(args.modes, range(args.seeds)):
        run = {"task": args.task, "nodes": nodes, "mode": name, "seed": seed}
        if any(run.items() <= earlier.items() for earlier in done):
            continue
        start = time.perf_counter()
        run |= train(task, MODES[name], seed, tokens)
        if dist.get_rank() == 0:
            line = json.dumps(run | {"seconds": round(time.perf_counter() - start)})
            print(line, flush=True)
            with args.results.open("a") as results:
                print(line, file=results)
    dist.destroy_process_group()


def compare(runs):
    """{title: {mode: [(loss, percent above the exact run of that seed)]}}"""
    exact = {(r["task"], r["nodes"], r["seed"]): r["loss"] for r in runs if r["mode"] == "exact"}
    tables = defaultdict(lambda: defaultdict(list))
    for run in sorted(runs, key=lambda run: list(MODES).index(run["mode"])):
        if baseline := exact.get((run["task"], run["nodes"], run["seed"])):
            title = f"{TASKS[run['task']].title}, {run['nodes']} nodes"
            tables[title][run["mode"]].append((run["loss"], 100 * (run["loss"] / baseline - 1)))
    return tables


def print_table(title, table):
    print(f"\n{title}\n\n| Mode | Seeds | Loss ± s.d. | Above exact | Lowest, highest seed |")
    print("|---|---|---|---|---|")
    for name, pairs in table.items():
        losses, rises = zip(*pairs)
        spread = f" ± {statistics.stdev(losses):.4f}" if len(losses) > 1 else ""
        print(
            f"| `{name}` | {len(pairs)} | {statistics.mean(losses):.4f}{spread} "
            f"| {statistics.mean(rises):+.2f}% | {min(rises):+.2f}%, {max(rises):+.2f}% |"
        )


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
    bits = [MODES[name].gradient_bits + (MODES[name].weight_bits or 16) for name in names]
    axes.set_yticks(range(len(names)), [f"{n} ({b} bits)" for n, b in zip(names, bits)])
    axes.invert_yaxis()
    axes.set_xlabel("Held-out loss above exact training (%), one point a seed")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def report(args):
    tables = compare(read_runs(args.results))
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
