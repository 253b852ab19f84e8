"""Step time against the speed of the link between two nodes of one rank, for the 25M model.

    sudo python step_link.py [--mbit 400 1000 2500 10000] [--plot docs/images/link.png]

"Waiting" is the share of a step that the training thread spends off the CPU.
"""

import argparse
import subprocess

from namespaces import CABLE, NamespacesUnavailableError, two_nodes
from step import SMALL
from step_contenders import CONTENDERS
from step_crews import Crew, installed, median, milliseconds, print_header, print_row, take_turns

# The colour and line of each in the plot.
STYLES = {
    "FSDP2": ("#d55e00", "--"),
    "FSDP2, no resharding": ("#d55e00", ":"),
    "DeepSpeed 3": ("#cc79a7", "--"),
    "DDP": ("#777777", "--"),
    "DDP, fp16 hook": ("#777777", ":"),
    "zeropp 3": ("#56b4e9", "-"),
    "zeropp 3, ZeRO++ and LoCo": ("#0072b2", "-"),
    "zeropp 3, LoCo and deltas": ("#009e73", "-"),
}


def limit(nodes, mbit):
    """Change the rate under running ranks, which were warmed up at full speed."""
    for node in nodes:
        shape = f"tbf rate {mbit}mbit burst 128kb limit 16mb"
        subprocess.run(f"tc -n {node} qdisc replace dev {CABLE} root {shape}".split(), check=True)


def measure(rates, rounds, names):
    results = {}
    with two_nodes() as cluster:
        crews = {
            name: Crew(SMALL, CONTENDERS[name], nodes=cluster.nodes) for name in installed(names)
        }
        print_header("Mbit/s", *crews, f"{names[0]} waiting")
        for mbit in rates:
            limit(cluster.nodes, mbit)
            samples = results[mbit] = take_turns(crews, rounds)
            waiting = median(samples[names[0]], "waiting")
            print_row(mbit, *(milliseconds(samples[name]) for name in crews), f"{waiting:.0%}")
        print_row("MB a rank", *(f"{crew.costs()['megabytes']:.0f}" for crew in crews.values()), "")
        for crew in crews.values():
            crew.close()
    return results


def plot(results, path):
    from matplotlib.figure import Figure

    rates = sorted(results)
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name in results[rates[0]]:
        colour, line = STYLES[name]
        seconds = [median(results[rate][name]) for rate in rates]
        label = name.replace(" 3", " stage 3")
        axes.plot(rates, seconds, line, color=colour, marker="o", markersize=4, label=label)
    axes.set(xscale="log", ylim=0, xlabel="Link between the nodes, Gbit/s")
    axes.set(ylabel="Seconds a step (lower is better)")
    axes.set_title("25M parameters in fp32, 2 nodes of 1 CPU rank", loc="left")
    axes.set_xticks(rates, [f"{rate / 1000:g}" for rate in rates])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, nargs="+", default=[400, 1000, 2500, 10000])
    parser.add_argument("--rounds", type=int, default=3, help="turns for each, at least 2")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(STYLES))
    parser.add_argument("--plot", help="write a picture here; needs matplotlib")
    args = parser.parse_args()
    try:
        results = measure(args.mbit, args.rounds, args.contenders)
    except NamespacesUnavailableError as error:
        print(f"Skipped. {error}")
        return
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
