"""A simulated step of Llama 8B in bf16: zeropp beside FSDP2 and compute alone.

    tests/cuda_lane/run -- tests/benchmarks/simulated_step.py [--traces FOLDER] [--only WORD ...]

All keep fp32 masters, send bf16, clip to norm 1 and step AdamW. Every rank is a process, and
rank 0 is recorded. docs/gpu.md gives the assumed rates.
"""

import argparse
import logging
import pickle
import re
from functools import partial
from pathlib import Path

import simulator
from simulator.rates import GBIT

if __name__ == "__main__":
    simulator.restart_with_recorder()  # before the slow imports

import torch
import torch.distributed as dist
from llama import SHAPES, Llama
from llama_step import ADAMW, torch_step
from step_crews import print_header, print_row
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import zeropp.startup

NETWORKS = (400, 100, 10)  # in Gbit/s
LOCO = {"zero_quantized_gradients": True, "zeropp_loco_param": {}}


def make_model(shape, dtype):
    with torch.device("meta"):
        model = Llama(shape).to(dtype)
    return model.to_empty(device="cuda")


def forward_and_backward(shape, _per_node):
    if dist.get_rank():
        return None
    model = make_model(shape, torch.bfloat16)

    def step(batch):
        model(*batch).backward()
        model.zero_grad()

    return step


def compute_alone(shape, per_node):
    """A step with no communication: torch's norm and fused AdamW run on one rank's flat shard."""
    if not (compute := forward_and_backward(shape, per_node)):
        return None
    with torch.device("meta"):
        numel = sum(param.numel() for param in Llama(shape).parameters())
    shard = nn.Parameter(torch.empty(numel // dist.get_world_size(), device="cuda"))
    shard.grad = torch.empty_like(shard)
    optimizer = torch.optim.AdamW([shard], **ADAMW, fused=True)

    def step(batch):
        compute(batch)
        torch.linalg.vector_norm(shard.grad)
        optimizer.step()

    return step


def ours(shape, per_node, stage, hpz=False, zero=(), **settings):
    zero = {"stage": stage, "zero_hpz_partition_size": per_node if hpz else 1, **dict(zero)}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": zero,
        "zeropp": settings,
    }
    engine = zeropp.initialize(model=make_model(shape, torch.bfloat16), config=config)[0]

    def step(batch):
        engine.backward(engine(*batch))
        engine.step()

    return step


def fsdp2(shape, per_node, hybrid, reshard, ahead):
    """`ahead` is how many blocks are prefetched by hand. With 0, FSDP2 does as it likes."""
    size = dist.get_world_size()
    axes = {"copies": size // per_node, "shards": per_node} if hybrid else {"shards": size}
    mesh = init_device_mesh("cuda", tuple(axes.values()), mesh_dim_names=tuple(axes))
    for group in mesh.get_all_groups():
        dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
    # Its hosts never meet, so the other ranks have done their part once the groups are connected.
    if dist.get_rank():
        return None
    model = make_model(shape, torch.float32)
    shard = partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    # As in torchtitan, the ends are units too, and the head stays gathered for its backward.
    for module in [model.embed, *model.blocks]:
        shard(module, reshard_after_forward=reshard)
    shard([model.norm, model.head], reshard_after_forward=False)
    shard(model)
    units = [model.embed, *model.blocks, model.head]
    for at, unit in enumerate(units) if ahead else ():
        unit.set_modules_to_forward_prefetch(units[at + 1 :][:ahead])
        unit.set_modules_to_backward_prefetch(units[:at][::-1][:ahead])
    return torch_step(model, model)


def fsdp2_settings(hybrid, reshard):
    return [partial(fsdp2, hybrid=hybrid, reshard=reshard, ahead=ahead) for ahead in (0, 1, 2)]


# Each row shows the fastest of its settings.
ALONE = {"forward and backward alone": [forward_and_backward], "compute alone": [compute_alone]}
ANYWHERE = ALONE | {
    "stage 2": [partial(ours, stage=2)],
    "stage 3": [partial(ours, stage=3)],
    "FSDP2, fully sharded": fsdp2_settings(hybrid=False, reshard=True),
    "FSDP2, no resharding": fsdp2_settings(hybrid=False, reshard=False),
}
ACROSS_NODES = {
    "stage 3, hpZ": [partial(ours, stage=3, hpz=True)],
    "stage 3, hybrid": [partial(ours, stage=3, shard_size="node")],
    "stage 3, LoCo and deltas": [partial(ours, stage=3, zero=LOCO, weight_delta_bits=4)],
    "FSDP2, hybrid": fsdp2_settings(hybrid=True, reshard=True),
    "FSDP2, hybrid, no resharding": fsdp2_settings(hybrid=True, reshard=False),
}
CONTENDERS = ANYWHERE | ACROSS_NODES


def record(contender, shape, tokens, per_node, nodes):
    def train():
        logging.disable(logging.WARNING)
        if getattr(contender, "func", None) is ours:
            zeropp.init_distributed()
        else:  # without the ordered launches that zeropp asks for
            dist.init_process_group("nccl")
        batch = torch.empty(2, 1, tokens, dtype=torch.long, device="cuda").unbind()
        if step := contender(shape, per_node):
            for _ in simulator.steps():
                step(batch)

    return simulator.record(train, nodes * per_node, nodes)


def records_of(name, nodes, args):
    """The records of each of a row's settings. With `--records`, they are made only once."""
    shape = SHAPES[args.shape]
    shape = shape._replace(layers=args.layers or shape.layers)
    job = shape, args.tokens, args.cards, nodes
    saved = args.records and args.records / file_name(f"{name} {list(shape)} {job[1:]}", "pickle")
    if saved and saved.exists():
        return pickle.loads(saved.read_bytes())
    made = [record(contender, *job) for contender in CONTENDERS[name]]
    if saved:
        args.records.mkdir(parents=True, exist_ok=True)
        saved.write_bytes(pickle.dumps(made))
    return made


def file_name(text, suffix):
    return "-".join(re.findall(r"\w+", text)) + "." + suffix


def fastest(settings, rates):
    timelines = (simulator.replay(records, rates) for records in settings)
    return min(timelines, key=lambda timeline: timeline.seconds)


def columns(all_nodes):
    """The title of each column, its nodes and its rates."""
    for nodes in all_nodes:
        if nodes == 1:
            yield "1 node", 1, simulator.Rates()
        for gbit in NETWORKS if nodes > 1 else ():
            yield f"{nodes} nodes, {gbit} Gbit/s", nodes, simulator.Rates(network=gbit * GBIT)


def print_table(title, rows, shown, cell):
    print(f"\n{title}:\n")
    print_header("", *(heading for heading, _, _ in shown))
    for name, by_nodes in rows.items():
        cells = (
            cell(by_nodes[nodes], rates, f"{name} {heading}") if nodes in by_nodes else ""
            for heading, nodes, rates in shown
        )
        print_row(name, *cells)


def milliseconds(timeline):
    return f"{1e3 * timeline.seconds:,.0f}"


def time_and_idle(traces, settings, rates, label):
    timeline = fastest(settings, rates)
    if traces:
        timeline.write_trace(traces / file_name(label, "json"))
    return f"{milliseconds(timeline)} ({1e3 * timeline.idle().total():,.0f})"


def half_and_double(link, settings, rates, _label):
    changed = (rates._replace(**{link: getattr(rates, link) * factor}) for factor in (0.5, 2))
    return "; ".join(milliseconds(fastest(settings, each)) for each in changed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", choices=SHAPES, default="8B")
    parser.add_argument("--layers", type=int, help="in place of the shape's")
    parser.add_argument("--tokens", type=int, default=4096, help="of a rank")
    parser.add_argument("--cards", type=int, default=8, help="in a node")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", nargs="+", default=[""], help="patterns for the rows' names")
    parser.add_argument("--one-rate", action="store_true", help="skip half and double each link")
    parser.add_argument("--traces", type=Path, help="a folder for a Chrome trace of each cell")
    parser.add_argument("--records", type=Path, help="a folder that keeps records for later runs")
    args = parser.parse_args()

    rows = {
        name: {n: records_of(name, n, args) for n in args.nodes if n > 1 or name in ANYWHERE}
        for name in CONTENDERS
        if any(re.search(pattern, name) for pattern in args.only)
    }
    shown = list(columns(args.nodes))
    title = "Simulated ms a step, and in brackets those in which the compute stream is idle"
    print_table(title, rows, shown, partial(time_and_idle, args.traces))
    if args.one_rate:
        return
    rows = {name: each for name, each in rows.items() if name not in ALONE}
    for link, those in ("nvlink", shown), ("network", [each for each in shown if each[1] > 1]):
        if those:
            title = f"With {link} at half its rate, and at double"
            print_table(title, rows, those, partial(half_and_double, link))


if __name__ == "__main__":
    main()
