"""Time and memory of a training step, beside DDP, FSDP2 and DeepSpeed, on 2 CPU ranks.

    python step.py {25M,250M,clipping,tensors,offload,quantizing,muon} [--rounds N] [--only ...]

Figures are medians with the range of the middle half. Each rank has one thread.
"""

import argparse
from functools import partial

from step_contenders import CONTENDERS, small_tensors, transformer
from step_crews import (
    Crew,
    installed,
    median,
    milliseconds,
    print_header,
    print_row,
    ratios,
    take_turns,
)

SMALL, LARGE = partial(transformer, 8, 512), partial(transformer, 20, 1024)
PEERS = {
    "zeropp 2": ["DDP", "DeepSpeed 2"],
    "zeropp 3": ["DDP", "FSDP2", "DeepSpeed 3"],
}


def together(make_model, names, rounds, size=2):
    """All contenders are alive at once and take a step in turn."""
    crews = {name: Crew(make_model, CONTENDERS[name], size) for name in names}
    samples = take_turns(crews, rounds)
    costs = {name: crew.costs() for name, crew in crews.items()}
    for crew in crews.values():
        crew.close()
    return samples, costs


def print_steps(make_model, groups, rounds):
    """Each group takes turns, and is compared with its first member."""
    print_header("", "ms a step", "times the first's", "MB added a rank")
    for names in filter(None, groups):
        samples, costs = together(make_model, names, rounds)
        for name, found in samples.items():
            ratio = "" if name == names[0] else ratios(found, samples[names[0]])
            print_row(name, milliseconds(found), ratio, f"{costs[name]['megabytes']:.0f}")


def small(pick, rounds):
    also = {
        "zeropp 2": ["forward and backward alone"],
        "zeropp 3": ["FSDP2, no resharding", "DeepSpeed 3, persistent"],
    }
    print_steps(SMALL, [pick(ours, *PEERS[ours], *also[ours]) for ours in PEERS], rounds or 20)


def large(pick, rounds):
    """In pairs, which take up to 20 GB."""
    print_steps(LARGE, [pick(ours, peer) for ours in PEERS for peer in PEERS[ours]], rounds or 5)


def quantizing(pick, rounds):
    stage_2 = pick("zeropp 2", "zeropp 2, LoCo and deltas")
    stage_3 = pick("zeropp 3", "zeropp 3, ZeRO++ and LoCo", "zeropp 3, LoCo and deltas")
    print_steps(SMALL, [stage_2, stage_3], rounds or 20)


def clipping(pick, rounds):
    """The config's clipping, and torch's function in the loop."""
    groups = [pick(name, f"{name}, clip_grad_norm_") for name in PEERS]
    print_steps(SMALL, groups, rounds or 30)


def muon(pick, rounds):
    """The first two run the same optimizer. The others build their own from the config."""
    given = "zeropp 3, torch's Muon", "DDP, torch's Muon"
    named = "zeropp 3, Muon", "DeepSpeed 2, Muon", "DeepSpeed 3, Muon"
    print_steps(SMALL, [pick(*given), pick(*named)], rounds or 6)


def tensors(pick, rounds):
    print_header("", "tensors", "ms of set-up", "ms a step", "ms added to one process's")
    for count in (1000, 2000, 4000, 8000):
        peers = ["DDP", "FSDP2"] if count == 2000 else []
        names = ["one process", *pick(*peers, "zeropp 3")]
        samples, costs = together(partial(small_tensors, count), names, rounds or 4)
        for name, found in samples.items():
            setup, added = costs[name]["setup"], median(found) - median(samples["one process"])
            print_row(name, count, round(1000 * setup), milliseconds(found), round(1000 * added))


def offload(pick, rounds):
    """One token a batch, since bf16 matmuls are slow on most CPUs and the update ignores it."""
    print_header("", "ranks", "ms in engine.step", "ms with forward and backward")
    names = [f"{who} {stage}, offload" for stage in (2, 3) for who in ("DeepSpeed", "zeropp")]
    for size in (1, 2):
        samples, _ = together(partial(SMALL, tokens=1), pick(*names), rounds or 6, size)
        for name, found in samples.items():
            print_row(name, size, milliseconds(found, "update"), milliseconds(found))


SUITES = {
    "25M": small,
    "250M": large,
    "clipping": clipping,
    "tensors": tensors,
    "offload": offload,
    "quantizing": quantizing,
    "muon": muon,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--rounds", type=int, help="turns for each contender")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="leave the others out")
    args = parser.parse_args()

    def pick(*names):
        return installed([name for name in names if name in (args.only or names)])

    SUITES[args.suite](pick, args.rounds)


if __name__ == "__main__":
    main()
