"""Llama 8B on long sequences: a card's peak memory, `zeropp estimate`'s, and simulated time.

    tests/cuda_lane/run -- tests/benchmarks/long_sequences.py [--only WORD ...]

transformers' model trains at full size on idle cards, where torch allocates as it would on real
ones and nothing is computed. The figures are rank 0's, at stage 3 in bf16, with one sequence in a
micro-batch. docs/gpu.md gives the assumed rates.
"""

import argparse
import json
import logging
import re
import tempfile
from pathlib import Path

import simulator

if __name__ == "__main__":
    simulator.restart_with_recorder()  # before the slow imports

import torch
import torch.distributed as dist
import transformers
from step_crews import print_header, print_row
from transformers import masking_utils

import zeropp.startup
from zeropp.estimate.activations import TILE_TOKENS, Batch, Way
from zeropp.estimate.architectures import build_without_weights
from zeropp.estimate.tracing import trace
from zeropp.sequence import fitness, slices
from zeropp.sequence.tiles import token_wise

LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128_256}
WAYS = [
    Way(),
    Way(True),
    Way(True, TILE_TOKENS),
    Way(True, TILE_TOKENS, "cpu"),
    Way(True, TILE_TOKENS, "cpu", 2),
    Way(True, TILE_TOKENS, "cpu", 4),
]


def answer_for_the_cards():
    """Whatever is read from an idle card is zero, so give the answers that real ones would."""
    masking_utils.find_packed_sequence_indices = lambda positions: None  # one document
    token_wise._try_on_a_sample = lambda call: True
    fitness.probe = lambda model, device: fitness.Traits(True, True)
    join = slices.Whole.join

    def join_one_document(group, rows, positions, mask):
        count = positions.shape[1]
        return join(group, rows, torch.arange(count)[None] + group.rank * count, mask)

    slices.Whole.join = join_one_document


def start(folder, way):
    model = build_without_weights(folder, torch.bfloat16)
    model.set_attn_implementation("sdpa")
    model.to_empty(device="cuda")
    if way.recompute:
        model.activation_checkpointing_enable()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 3},
        "sequence_parallel_size": way.group,
        "zeropp": {"offload_activations": {"device": way.offload}},
    }
    if way.tile_tokens:
        config["zeropp"]["tile_tokens"] = way.tile_tokens
    return zeropp.initialize(model=model.train(), config=config)[0]


def inputs(length, way):
    own = length // way.group
    tokens = torch.zeros(1, own, dtype=torch.long, device="cuda")
    if way.group == 1:
        return {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return {"input_ids": tokens, "shift_labels": tokens, "position_ids": tokens}


def measure(folder, way, lengths, ranks):
    """Return the first length's record, and each length's peak above that of a few tokens."""
    peaks = Path(folder, "peaks.json")

    def train():
        logging.disable(logging.WARNING)
        zeropp.init_distributed()
        engine, found = start(folder, way), []

        def step(batch):
            engine.backward(engine(**batch).loss)
            engine.step()

        batch = inputs(lengths[0], way)
        for _ in simulator.steps(warm_up=1):
            step(batch)
        found.append(torch.cuda.max_memory_allocated())
        for length in [*lengths[1:], 16]:
            torch.cuda.reset_peak_memory_stats()
            step(inputs(length, way))
            found.append(torch.cuda.max_memory_allocated())
        if dist.get_rank() == 0:
            peaks.write_text(json.dumps([each - found[-1] for each in found[:-1]]))

    return simulator.record(train, max(ranks, way.group), 1), json.loads(peaks.read_text())


def cells(folder, way, record, peaks, args):
    for length, peak in zip(args.tokens, peaks):
        estimated = trace(build_without_weights(folder, torch.bfloat16), Batch(1, length), way)
        yield f"{peak / 1e9:.2f} ({estimated.device / 1e9:.2f})"
    yield f"{(peaks[-1] - peaks[-2]) / (args.tokens[-1] - args.tokens[-2]) / 1e3:,.1f}"
    rates = [simulator.Rates(pcie=simulator.Rates().pcie * each) for each in (1, 0.5, 2)]
    timelines = [simulator.replay(record, each) for each in rates]
    yield "{:,.0f} ({:,.0f}; {:,.0f})".format(*(1e3 * each.seconds for each in timelines))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32_000, 96_000, 128_000])
    parser.add_argument("--cards", type=int, default=1, help="at least; a group takes its own")
    parser.add_argument("--only", nargs="+", default=[""], help="patterns for the rows' names")
    args = parser.parse_args()
    if len(args.tokens) < 2:
        parser.error("--tokens needs two lengths or more")

    answer_for_the_cards()
    print("GB of activations at the peak (estimated), and simulated ms (bus at half; at double).")
    titles = [f"{length:,} tokens" for length in args.tokens]
    print_header("", *titles, "kB a further token", f"ms at {args.tokens[0]:,}")
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaConfig(**LLAMA_8B, num_hidden_layers=args.layers).save_pretrained(folder)
        build_without_weights(folder)  # imports the model's code once, for all ranks
        ways = [way for way in WAYS if any(re.search(each, way.name) for each in args.only)]
        # All are measured first, as the estimate's backward starts CUDA, which no fork survives.
        measured = [measure(folder, way, args.tokens, args.cards) for way in ways]
        for way, found in zip(ways, measured):
            print_row(way.name, *cells(folder, way, *found, args))


if __name__ == "__main__":
    main()
