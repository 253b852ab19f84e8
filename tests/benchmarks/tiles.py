"""What tiles cost: the loss op beside torch's, and a step with and without `tile_tokens`.

    python tests/benchmarks/tiles.py loss
    python tests/benchmarks/tiles.py step [--family gemma2] [--no-recompute]
    tests/cuda_lane/run -- tests/benchmarks/tiles.py simulated

The model has Llama 8B's proportions, and its real widths only when it is simulated. Contenders take
turns, and each one's fastest run counts.
"""

import argparse
import sys
import time
from functools import partial

if "simulated" in sys.argv:
    import simulator

    simulator.restart_with_recorder()  # before the slow imports

import torch
from torch.nn import functional as F

from zeropp.ops.loss import DTYPES, cross_entropy
from zeropp.sequence.tiles.models import set_tile_tokens

DEVICE = torch.device("cuda" if torch.cuda.device_count() else "cpu")
VOCABULARY = 128_256


def fastest(contenders, rounds):
    """Each contender prepares a function to time. The first round only warms up."""
    times = [[] for _ in contenders]
    for _ in range(1 + rounds):
        for prepare, own in zip(contenders, times):
            run = prepare()
            torch.get_device_module(DEVICE).synchronize()
            start = time.perf_counter()
            run()
            torch.get_device_module(DEVICE).synchronize()
            own.append(time.perf_counter() - start)
    return [min(each[1:]) for each in times]


def time_loss(args):
    print("| Logits | The op, ms | torch, ms | torch after `.float()`, ms |\n|---|---|---|---|")
    rows = args.tokens or 256
    labels, weights = (
        torch.randint(VOCABULARY, (rows,), device=DEVICE),
        torch.ones(rows, device=DEVICE),
    )

    def ours(logits):
        return partial(cross_entropy, logits.clone(), labels, weights)

    def torchs(logits, dtype):
        leaf = logits.clone().requires_grad_()
        return lambda: F.cross_entropy(leaf.to(dtype), labels, reduction="sum").backward()

    for dtype in DTYPES:
        logits = (3 * torch.randn(rows, VOCABULARY, device=DEVICE)).to(dtype)
        theirs = [partial(torchs, logits, each) for each in (dtype, torch.float32)]
        own, *others = fastest([partial(ours, logits), *theirs], args.rounds)
        cells = [f"{1e3 * each:.1f} ({each / own:.1f}x)" for each in others]
        print(f"| {dtype} | {1e3 * own:.1f} | {' | '.join(cells)} |")


def make_model(family, layers, recompute, shrink):
    """`shrink` divides the widths. The vocabulary shrinks with the layers, to keep its share."""
    import transformers

    config = transformers.AutoConfig.for_model(
        family,
        num_hidden_layers=layers,
        hidden_size=4096 // shrink,
        intermediate_size=14336 // shrink,
        num_attention_heads=32 // shrink,
        num_key_value_heads=max(8 // shrink, 1),
        head_dim=128,
        vocab_size=VOCABULARY * layers // 32 // shrink,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if recompute:
        model.activation_checkpointing_enable()
    return model


def time_step(args):
    model = make_model(args.family, args.layers, args.recompute, shrink=8).to(DEVICE)
    tokens = torch.randint(model.config.vocab_size, (1, args.tokens or 2048), device=DEVICE)

    def step():
        model(tokens, labels=tokens).loss.backward()

    def prepare(tile):
        set_tile_tokens(model, tile)
        model.zero_grad()
        return step

    plain, tiled = fastest(
        [partial(prepare, None), partial(prepare, args.tile or 512)], args.rounds
    )
    print(f"{plain:.3f} s untiled, {tiled:.3f} s in tiles: {tiled / plain - 1:+.1%}")


def simulate_steps(args):
    import transformers.modeling_utils  # noqa: F401 (once, for all the cases)

    def train(family, recompute, length, tile):
        with torch.device("meta"):
            model = make_model(family, args.layers, bool(recompute), shrink=1).bfloat16()
        if recompute == "reentrant":
            model.activation_checkpointing_enable({"use_reentrant": True})
        set_tile_tokens(model.to_empty(device="cuda"), tile)
        tokens = torch.zeros(1, length, dtype=torch.long, device="cuda")
        for _ in simulator.steps():
            model(tokens, labels=tokens).loss.backward()
            model.zero_grad()

    def cost(*case):
        plain, tiled = (
            simulator.replay(simulator.record(partial(train, *case, tile), 1, 1), simulator.Rates())
            for tile in (None, args.tile or 4096)
        )
        return f"{tiled.seconds / plain.seconds - 1:+.1%}"

    print("| Family | Recompute | 8,192 tokens | 16,384 | 32,768 |\n|---|---|---|---|---|")
    for case in [("llama", True), ("gemma2", True), ("llama", "reentrant"), ("llama", False)]:
        cells = [*case, *(cost(*case, length) for length in (8192, 16384, 32768))]
        print("|", " | ".join(map(str, cells)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    modes = {"loss": time_loss, "step": time_step, "simulated": simulate_steps}
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--family", default="llama")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--tile", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--recompute", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    modes[args.mode](args)


if __name__ == "__main__":
    main()
