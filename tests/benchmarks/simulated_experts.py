"""A simulated step of Qwen3-30B-A3B in bf16, at stage 3, with and without expert parallelism.

    tests/cuda_lane/run -- tests/benchmarks/simulated_experts.py [--layers 48] [--tokens 4096]

Idle cards route nothing, so the counts of tokens are given. They are even, or skewed so that the
experts of rank 0, which is recorded, get twice their share. Stage 3 multiplies equal groups of rows
in one batched product, which is the best that it could do. docs/gpu.md gives the assumed rates.
"""

import argparse
import itertools
import logging
import math
import os
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import simulator
from simulator.rates import GBIT

if __name__ == "__main__":
    simulator.restart_with_recorder()  # before the slow imports

import numpy as np
import torch
import torch.distributed as dist
from step_crews import print_header, print_row
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import zeropp.startup
from zeropp.experts.routes import Route
from zeropp.plan.tokens import ExpertLayer

LAYER = ExpertLayer(experts=128, top_k=8, width=2048)
SHAPE = {"hidden_size": LAYER.width, "num_experts": LAYER.experts, "vocab_size": 151936}
SHAPE |= {"num_experts_per_tok": LAYER.top_k, "moe_intermediate_size": 768, "norm_topk_prob": True}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "use_cache": False}
SEQUENCE, CARDS = 4096, 8
RATES = {1: [400], 2: [400, 100]}  # of the network, in Gbit/s, by the number of nodes


def even_groups(experts, states, chosen, weights):
    order = chosen.flatten().argsort()
    rows = states.index_select(0, order // LAYER.top_k).view(LAYER.experts, -1, LAYER.width)
    rows = experts._apply_gate(rows @ experts.gate_up_proj.mT) @ experts.down_proj.mT
    rows = torch.empty_like(rows).flatten(0, 1).index_copy_(0, order, rows.flatten(0, 1))
    return (rows.view(*chosen.shape, -1) * weights[..., None]).sum(1)


def first_k(scores, k, dim):
    """In place of `torch.topk`, which asks more of a card than the stand-in knows."""
    return scores[:, :k].clone(), torch.zeros_like(scores[:, :k], dtype=torch.long)


def given_counts(tokens, skew, share_counts=Route._share_counts):
    """Return a `Route._share_counts` that does its work, and then answers with expected counts."""

    def share(route, chosen):
        share_counts(route, chosen)
        size = route._moduli[0]
        loads = np.array([skew] + [(size - skew) / (size - 1)] * (size - 1)) / size  # of each rank
        counts = []
        for modulus in route._moduli[:-1]:
            shares = loads.reshape(-1, modulus).sum(0)
            counts += [tokens * LAYER.chance_of_any(round(x * LAYER.experts)) for x in shares]
        each = LAYER.experts // size
        counts += list(np.repeat(loads, each) * tokens * LAYER.top_k / each)
        return np.tile(np.array(counts, dtype=int), (size, 1))

    return share


def train(size, layers, cases, folder):
    logging.disable(logging.WARNING)
    zeropp.init_distributed()
    ALL_EXPERTS_FUNCTIONS["eager"], torch.topk = even_groups, first_k
    with torch.device("meta"):
        shape = Qwen3MoeConfig(**SHAPE, num_hidden_layers=layers, experts_implementation="eager")
        model = Qwen3MoeForCausalLM(shape).bfloat16()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 3},
        "expert_parallel": {"enabled": size > 1, "autoep_size": size},
    }
    engine = zeropp.initialize(model=model.to_empty(device="cuda"), config=config)[0]
    for number, (tokens, skew) in enumerate(cases):
        length = min(tokens, SEQUENCE)
        batch = torch.empty(tokens // length, length, dtype=torch.long, device="cuda")
        with mock.patch.object(Route, "_share_counts", given_counts(tokens, skew)):
            for _ in simulator.steps(warm_up=0 if number else 2):
                before = engine.stats()
                # With no mask to make, transformers reads nothing from the card.
                logits = engine(input_ids=batch, attention_mask=None, use_cache=True).logits
                engine.backward(
                    torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.flatten())
                )
                engine.step()
        if dist.get_rank() == 0:
            sent = sum(n - before[key] for key, n in engine.stats().items() if "token_" in key)
            if size > 1 and skew == 1:
                expected = (
                    layers
                    * LAYER.traffic(tokens, engine._runtime.model.meshes.experts.hops, 2).total()
                )
                assert math.isclose(sent, expected, rel_tol=0.005), (sent, expected)
            record = Path(os.environ["SIMULATOR_RECORD"]).read_bytes()
            Path(folder, str(number)).write_bytes(pickle.dumps((record, sent)))


def print_rows(nodes, size, args):
    cases = list(itertools.product(args.tokens, [1, 2] if size > 1 and args.skewed else [1]))
    with tempfile.TemporaryDirectory() as folder:
        simulator.record(lambda: train(size, args.layers, cases, folder), nodes * CARDS, nodes)
        for number, (tokens, skew) in enumerate(cases):
            record, sent = pickle.loads(Path(folder, str(number)).read_bytes())
            rates = [simulator.Rates(network=gbit * GBIT) for gbit in RATES[nodes]]
            times = [simulator.replay([pickle.loads(record)], each).seconds for each in rates]
            cells = "; ".join(f"{1e3 * each:,.1f}" for each in times), f"{sent / 1e9:.2f}"
            print_row(nodes * CARDS, size, tokens, "skewed" if skew > 1 else "even", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096], help="of a rank")
    parser.add_argument("--nodes", type=int, nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 8, 16], help="1 is stage 3")
    parser.add_argument("--even-only", dest="skewed", action="store_false")
    args = parser.parse_args()
    print_header(
        "Cards", "`autoep_size`", "Tokens", "Loads", "ms at 400; 100 Gbit/s", "GB of tokens"
    )
    for nodes, size in itertools.product(args.nodes, args.sizes):
        if size <= nodes * CARDS:
            print_rows(nodes, size, args)


if __name__ == "__main__":
    main()
