"""Time and memory of a step with tensor parallelism over 2 CPU ranks, beside FSDP2 and DeepSpeed.

    python tensor_step.py [--ranks 2 4] [--stages 2 3] [--rounds N] [--tokens N]

The model is transformers' Llama in fp32. Every contender splits the same weights in the same way,
shards what is left to a rank over the other groups, clips to norm 1 and steps AdamW. The last
columns show that they did the same work. Each rank has one thread.
"""

import argparse
import warnings
from collections import defaultdict
from functools import partial

import torch
import torch.distributed as dist
from step_contenders import ADAMW, CONFIG, LEARNING_RATE
from step_crews import (
    Crew,
    Rank,
    installed,
    milliseconds,
    print_header,
    print_row,
    ratios,
    take_turns,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from transformers import LlamaConfig, LlamaForCausalLM

import zeropp

SIZE = 2
SHAPE = {"num_hidden_layers": 6, "hidden_size": 512, "intermediate_size": 1408, "vocab_size": 4096}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "use_cache": False}
STYLES = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "embedding_rowwise": partial(RowwiseParallel, input_layouts=Replicate()),
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
}


def make_model(tokens):
    model, rank = LlamaForCausalLM(LlamaConfig(**SHAPE)), dist.get_rank()
    batches = torch.randint(SHAPE["vocab_size"], (dist.get_world_size() // SIZE, 1, tokens))
    # `Rank` rolls a batch by the rank, but a group must have the same one.
    return model, [batches[rank // SIZE].roll(-rank, -1)]


def _backward_of(model, backward):
    def run(batch):
        loss = model(input_ids=batch[0], labels=batch[0]).loss
        backward(loss)
        LossRank.latest = loss.detach()

    return run


class LossRank(Rank):
    latest = None

    def loss(self):
        return float(self.latest)


def ours(model, stage):
    config = CONFIG | ADAMW | {"zero_optimization": {"stage": stage}}
    config["tensor_parallel"] = {"autotp_size": SIZE}
    engine = zeropp.initialize(model=model, config=config)[0]
    return _backward_of(engine, engine.backward), engine.step


def deepspeed(model, stage):
    import deepspeed as peer

    # It would compile this op, which only its inference uses.
    peer.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {"stage": stage, "reduce_bucket_size": 4_000_000, "overlap_comm": True}
    config = CONFIG | {"zero_optimization": zero}
    config["tensor_parallel"] = {"autotp_size": SIZE, "vocab_parallel_embedding": True}
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    engine = peer.initialize(model=model, optimizer=optimizer, config=config)[0]
    return _backward_of(engine, engine.backward), engine.step


def fsdp2(model, reshard):
    warnings.filterwarnings("ignore", ".*returned a view tensor")  # the logits, which nothing edits
    shape = dist.get_world_size() // SIZE, SIZE
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
    plan = {pattern: STYLES[style]() for pattern, style in model.tp_plan.items()}
    parallelize_module(model, mesh["tensor"], plan)
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh["data"], reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh["data"], reshard_after_forward=False)
    # The norms' weights lie on the data axis alone, and one fused call takes one mesh.
    by_mesh = defaultdict(list)
    for param in model.parameters():
        by_mesh[param.device_mesh].append(param)
    groups = list(by_mesh.values())
    optimizer = torch.optim.AdamW([{"params": each} for each in groups], LEARNING_RATE, fused=True)

    def update():
        norms = [get_total_norm([p.grad for p in each], foreach=True) for each in groups]
        norm = torch.stack([each.full_tensor() for each in norms]).norm()
        for each in groups:
            clip_grads_with_norm_(each, 1.0, norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return _backward_of(model, torch.Tensor.backward), update


# Those of a stage take turns, and are compared with the first.
CONTENDERS = {
    stage: {
        f"zeropp {stage}": partial(ours, stage=stage),
        "FSDP2" + ", no resharding" * (stage < 3): partial(fsdp2, reshard=stage == 3),
        f"DeepSpeed {stage}": partial(deepspeed, stage=stage),
    }
    for stage in (2, 3)
}


def print_rows(ranks, contenders, args):
    make = partial(make_model, args.tokens)
    names = installed([name for name in contenders if name.split()[0].strip(",") in args.only])
    crews = {name: Crew(make, contenders[name], ranks, kind=LossRank) for name in names}
    samples = take_turns(crews, args.rounds)
    for name, crew in crews.items():
        ratio = "" if name == names[0] else ratios(samples[name], samples[names[0]])
        costs = f"{crew.costs()['megabytes']:.0f}", f"{crew.call('loss')[0]:.4f}"
        print_row(f"{ranks // SIZE} × {SIZE}", name, milliseconds(samples[name]), ratio, *costs)
        crew.close()


def main():
    libraries = ["zeropp", "FSDP2", "DeepSpeed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--stages", type=int, nargs="+", choices=CONTENDERS, default=[2, 3])
    parser.add_argument("--rounds", type=int, default=12, help="turns for each contender")
    parser.add_argument("--tokens", type=int, default=128, help="of a group")
    parser.add_argument("--only", nargs="+", choices=libraries, default=libraries)
    args = parser.parse_args()
    print_header("Ranks", "", "ms a step", "times the first's", "MB added a rank", "last loss")
    for ranks in args.ranks:
        for stage in args.stages:
            print_rows(ranks, CONTENDERS[stage], args)


if __name__ == "__main__":
    main()
