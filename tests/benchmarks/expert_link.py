"""A tiny Qwen3-MoE on two nodes: the bytes between them, and a step's time at 1 Gbit/s.

    sudo python expert_link.py [bytes] [time] [--hidden 32]

It has 4 layers of 32 experts of width 256, with hidden size 32 and 2 experts to a token, in fp32.
Each rank takes 64 tokens. Bytes are the kernel's count of both directions, headers included.
"""

import argparse
import sys
from functools import partial

import torch
import torch.distributed as dist
from link_bytes import settled_bytes
from namespaces import NamespacesUnavailableError, two_nodes
from step_contenders import ADAMW, CONFIG, compute_alone, deepspeed, fsdp2
from step_crews import (
    Crew,
    Rank,
    installed,
    median,
    milliseconds,
    print_header,
    print_row,
    take_turns,
)
from torch import nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import zeropp

SHAPE = {"hidden_size": 32, "num_experts": 32, "moe_intermediate_size": 256, "vocab_size": 128}
SHAPE |= {"num_experts_per_tok": 2, "num_hidden_layers": 4, "use_cache": False}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = Qwen3MoeForCausalLM(Qwen3MoeConfig(**SHAPE))
        self.config = self.lm.config  # where DeepSpeed looks

    @property
    def blocks(self):
        return self.lm.model.layers

    def forward(self, tokens):
        return self.lm(input_ids=tokens, labels=tokens).loss


def make_model():
    return Loss(), [torch.randint(128, (dist.get_world_size(), 1, 64))[dist.get_rank()]]


def ours(model, size, stage=3):
    config = CONFIG | ADAMW | {"zero_optimization": {"stage": stage}}
    config["zeropp"] = {"ranks_per_node": dist.get_world_size() // 2}
    config["expert_parallel"] = {"enabled": size > 1, "autoep_size": size}
    engine = zeropp.initialize(model=model, config=config)[0]
    return lambda batch: engine.backward(engine(*batch)), engine.step


def theirs(model, stage):
    # The nodes are on one machine, where its shared memory would go around the link.
    sys.modules["deepspeed"].ops.__compatible_ops__["deepspeed_shm_comm"] = False
    block = {"enabled": True, "autoep_size": 2, "preset_model": "qwen3_moe"}
    block |= {"moe_layer_pattern": r"lm\.model\.layers\.\d+\.mlp", "use_grouped_mm": False}
    # It sorts the experts into groups only for an optimizer that it builds.
    adamw = {"type": "AdamW", "params": ADAMW["optimizer"]["params"] | {"torch_adam": True}}
    adamw["params"]["fused"] = True
    return deepspeed(model, stage, config={"expert_parallel": block, "optimizer": adamw})


CONTENDERS = {
    "zeropp 3, split experts": partial(ours, size=2),
    "zeropp 3": partial(ours, size=1),
    "FSDP2": fsdp2,
    "DeepSpeed 1, split experts": partial(theirs, stage=1),
    "DeepSpeed 2, split experts": partial(theirs, stage=2),
    "forward and backward alone": compute_alone,
}


class CountingRank(Rank):
    def bytes_of_a_step(self, steps=3):
        before = settled_bytes()
        self.time_steps(steps)
        return (settled_bytes() - before) / steps


def count_bytes():
    print_header("Ranks", "`autoep_size`", "MB a step", "Times fewer")
    with two_nodes() as cluster:
        for per_node, sizes in (1, [1, 2]), (2, [1, 2, 4]):
            nodes, sent = sorted(cluster.nodes * per_node), {}
            for size in sizes:
                crew = Crew(make_model, partial(ours, size=size), len(nodes), nodes, CountingRank)
                sent[size] = crew.call("bytes_of_a_step")[0]
                crew.close()
                print_row(
                    f"2 × {per_node}",
                    size,
                    f"{sent[size] / 1e6:.2f}",
                    f"{sent[1] / sent[size]:.1f}",
                )


def time_steps(rounds=9):
    print_header("", "ms a step", "Times the first", "ms of the main thread's CPU")
    with two_nodes("1gbit") as cluster:
        names = installed(CONTENDERS)
        crews = {name: Crew(make_model, CONTENDERS[name], nodes=cluster.nodes) for name in names}
        samples = take_turns(crews, rounds)
        for name, crew in crews.items():
            ratio = median(samples[name]) / median(samples[names[0]])
            busy = [{"step": each["step"] * (1 - each["waiting"])} for each in samples[name]]
            print_row(name, milliseconds(samples[name]), f"{ratio:.2f}", milliseconds(busy))
            crew.close()


def main():
    parts = {"bytes": count_bytes, "time": time_steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=" or ".join(parts))
    parser.add_argument("--hidden", type=int, default=SHAPE["hidden_size"])
    args = parser.parse_args()
    SHAPE["hidden_size"] = args.hidden
    try:
        for name in args.parts or parts:
            parts[name]()
    except NamespacesUnavailableError as error:
        print(f"Skipped. {error}")


if __name__ == "__main__":
    main()
