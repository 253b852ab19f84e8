"""The tables and the plot of convergence.py."""

import math
import statistics
from collections import defaultdict

from convergence_tasks import TASKS
from link_modes import MODES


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


def bits_of(run):
    """None where that is not what the mode is about."""
    if run["mode"] == "accumulate-4":
        return MODES["exact"].bits / 4
    return MODES[run["mode"]].bits if run["mode"] in MODES else run.get("bits")


def compare(runs, modes):
    """{title: {mode: its runs}}, each with its `rise` in percent over the exact run of its seed.

    Exact training gives the same result on any number of nodes.
    """

    def pair(run):
        return run["task"], run["optimizer"], run["seed"]

    tuned = [run for run in runs if run["rate"] == TASKS[run["task"]].rates[run["optimizer"]]]
    exact = {pair(run): run["loss"] for run in tuned if run["mode"] == "exact"}
    tables = defaultdict(lambda: defaultdict(list))
    for run in sorted(tuned, key=lambda run: modes.index(run["mode"])):
        if baseline := exact.get(pair(run)):
            rise = 100 * (run["loss"] / baseline - 1)
            tables[title_of(run)][run["mode"]].append(run | {"rise": rise})
    return tables


def print_table(title, table):
    print(
        f"\n{title}\n\n| Mode | Bits | Seeds | Loss | Above exact ± s.e. | Lowest, highest seed |"
    )
    print("|---|---|---|---|---|---|")
    for name, runs in table.items():
        rises, bits = [run["rise"] for run in runs], bits_of(runs[0])
        loss, rise = statistics.mean(run["loss"] for run in runs), f"{statistics.mean(rises):+.2f}%"
        if len(runs) > 1:
            rise += f" ± {statistics.stdev(rises) / math.sqrt(len(runs)):.2f}"
        gaps = " | " if name == "exact" else f"{rise} | {min(rises):+.2f}%, {max(rises):+.2f}%"
        print(f"| `{name}` | {f'{bits:.3g}' if bits else ''} | {len(runs)} | {loss:.4f} | {gaps} |")


def plot(tables, path):
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "zeropp"})
    figure, axes = pyplot.subplots(figsize=(9, 5.5), layout="constrained")
    named = {}
    for index, (title, table) in enumerate(tables.items()):
        points = []
        for name, runs in table.items():
            rises = [run["rise"] for run in runs]
            mean = statistics.mean(rises)
            if bits := bits_of(runs[0]):
                points.append((bits, mean, mean - min(rises), max(rises) - mean))
                named[name] = bits
            elif name == "one-node":
                axes.axhline(mean, color=f"C{index}", linestyle="--", linewidth=1)
                axes.annotate(name, (0.01, 1.15 * mean), xycoords=("axes fraction", "data"))
        x, y, *spread = zip(*points)
        axes.errorbar(x, y, spread, fmt="osD^"[index % 4], label=title, elinewidth=0.6, alpha=0.85)
    for limit in (0, 1, 2):
        axes.axhline(limit, color="grey", linestyle=":", linewidth=1)
    axes.set(xscale="log", xlabel="Bits a parameter a step between two nodes")
    axes.set(ylabel="Held-out loss above exact (%): mean and range of seeds")
    axes.set_yscale("symlog", linthresh=3, linscale=2)  # the baselines lie far above
    axes.set(yticks=[-1, 0, 1, 2, 3, 5, 10, 20], ylim=(-1.2, 30))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    labels = defaultdict(list)  # modes that send about as many bits share one
    for name, bits in sorted(named.items(), key=lambda item: item[1]):
        labels[next((near for near in labels if bits < 1.1 * near), bits)].append(name)
    above = axes.secondary_xaxis("top")
    above.set_ticks(list(labels), map("\n".join, labels.values()), rotation=90, fontsize=8)
    above.minorticks_off()
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def report(runs, modes, picture):
    print_tuning(runs)
    tables = compare(runs, modes)
    for title, table in tables.items():
        print_table(title, table)
    if picture:
        plot(tables, picture)
