"""`zeropp estimate`: memory a rank and bytes a step for each setting, and which to use."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from zeropp.cli import estimate_advice
from zeropp.cli.table import print_table
from zeropp.config import Config, load_config, read_config
from zeropp.config.review import BATCH_KEYS, review
from zeropp.config.values import number_if_written_as_one
from zeropp.errors import UsageError
from zeropp.estimate.advice import LOCO, Cluster, Settings, at_stage
from zeropp.estimate.outline import Outline, outline_of_count, with_adapters
from zeropp.estimate.tally import OWNED_STATE, Estimate, estimate, optimizer_of

_SUFFIXES = {"": 1, "K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
_OPTIMIZERS = ["Adam", *OWNED_STATE]
_POSITIVE = "nodes ranks_per_node micro_batches link_gbps device_gb host_gb step_seconds"
_HEADER = ["setting", "device", "errors", "in flight", "host", "NVMe", "inside", "across", "link"]
_LEGEND = """
Memory a rank, without activations
  device     weights, masters, gradients, optimizer state and errors
  errors     the part of that which LoCo's errors take
  in flight  add about this much for the layers being computed, gathered and reduced
  host       offloaded state
  NVMe       state in files
Sent by a rank in a step
  inside     to ranks of its own node
  across     to other nodes
  link       the time that a node's bytes take at {:g} Gbit/s"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a parameter count (7B, 1.3e9), or a Hugging Face config.json or its folder")
    add("--nodes", type=int, default=1, help="(default: 1)")
    add("--ranks-per-node", type=int, default=8, help="(default: 8)")
    add("--link-gbps", type=float, default=100, help="a node's link, in Gbit/s (default: 100)")
    add("--micro-batches", type=int, help="accumulated in a step (default: the config's, or 1)")
    add("--dtype", choices=["bf16", "fp16", "fp32"], help="(default: the config's, or bf16)")
    add(
        "--optimizer", type=_optimizer, choices=_OPTIMIZERS, help="(default: the config's, or Adam)"
    )
    add("--config", help="a DeepSpeed config: it gets a row, and recommendations build on it")
    add(
        "--adapters", metavar="COUNT", help="freeze the model, and train so many more, as LoRA does"
    )
    estimate_advice.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    for flag in _POSITIVE.split():
        if (value := getattr(args, flag)) is not None and not 0 < value <= 2**20:
            raise UsageError(f"--{flag.replace('_', '-')} must be above 0 and at most {2**20}.")
    estimate_advice.check_arguments(args)
    cluster = Cluster(args.nodes, args.ranks_per_node, args.link_gbps)
    ranks, own = args.nodes * args.ranks_per_node, read_config(args.config or {})
    args.dtype = args.dtype or (_dtype_of(own, ranks) if args.config else "bf16")
    own = estimate_advice.with_micro_batches(_in_dtype(own, args.dtype), args.micro_batches)
    args.micro_batches = _micro_batches_of(own, ranks)

    def load(settings: Settings) -> Config:
        config = load_config(_in_dtype(settings, args.dtype), ranks, allow_auto=True)
        return config.model_copy(update={"gradient_accumulation_steps": args.micro_batches})

    optimizer = args.optimizer or optimizer_of(load(own))
    outline = _outliner(args.model, args.adapters, optimizer)

    def estimate_for(settings: Settings) -> Estimate:
        config = load(settings)
        return estimate(outline(config), config, args.nodes, args.ranks_per_node, optimizer)

    settings = _settings(args.ranks_per_node, args.dtype, fused=optimizer == "Adam")
    settings |= {args.config: own} if args.config else {}
    rows = [_row(name, estimate_for(each), cluster) for name, each in settings.items()]
    parameters = outline(load({})).parameters
    print(
        f"{parameters:,} parameters in {args.dtype} with {optimizer}, on {args.nodes} x "
        f"{args.ranks_per_node} ranks; micro-batches a step: {args.micro_batches}\n"
    )
    print_table([_HEADER, *rows])
    print(_LEGEND.format(args.link_gbps))
    if args.device_gb is None:
        print("Give --device-gb, a GPU's memory, to have settings recommended.")
        return 0
    if optimizer != optimizer_of(load(own)):
        print(f"These settings are for {optimizer}: name it in the config, or pass it yourself.")
    fused = optimizer == "Adam"
    return estimate_advice.advise(args, estimate_for, cluster, parameters, own, fused)


def _row(name: str, found: Estimate, cluster: Cluster) -> list[str]:
    sizes = [found.on_device, found.memory["errors"], found.in_flight, found.offloaded]
    sizes += [found.on_nvme, found.bytes_inside_node, found.bytes_across_nodes]
    seconds = cluster.link_seconds(found)
    return [name, *map(_bytes, sizes), f"{seconds:.3g} s" if seconds else "-"]


def _optimizer(text: str) -> str:
    wanted = text.strip().lower().replace("adamw", "adam")
    return next((name for name in _OPTIMIZERS if name.lower() == wanted), text)


def _dtype_of(own: Settings, ranks: int) -> str:
    config, found = review({k: own[k] for k in own.keys() - {*BATCH_KEYS}}, ranks, allow_auto=True)
    in_bf16 = config.bf16.enabled or {"bf16.enabled", "fp16.enabled"} & {*found.auto}
    return "fp16" if config.fp16.enabled else "bf16" if in_bf16 else "fp32"


def _micro_batches_of(own: Settings, ranks: int) -> int:
    total, micro, steps = (number_if_written_as_one(own.get(key)) for key in BATCH_KEYS)
    if type(steps) is not int and type(total) is type(micro) is int and micro:
        steps = total // (micro * ranks)
    return max(steps, 1) if type(steps) is int else 1


def _in_dtype(config: Settings, dtype: str) -> Settings:
    blocks = {key: config.get(key) for key in ("bf16", "fp16")}
    kept = {key: block if isinstance(block, dict) else {} for key, block in blocks.items()}
    others = {key: value for key, value in config.items() if key not in kept}
    return others | ({dtype: kept[dtype] | {"enabled": True}} if dtype in kept else {})


def _settings(ranks_per_node: int, dtype: str, fused: bool) -> dict[str, Settings]:
    """Only the `fused` optimizers keep their state on NVMe or in 8 bits."""
    offload, nvme = {"offload_optimizer": {"device": "cpu"}}, {"device": "nvme", "nvme_path": "."}
    zeropp = LOCO | {"zero_quantized_weights": True, "zero_hpz_partition_size": ranks_per_node}
    settings = {f"stage {number}": at_stage(number) for number in range(4)} | {
        "2, offload optimizer": at_stage(2, offload),
        "3, offload optimizer": at_stage(3, offload),
        "3, offload both": at_stage(3, offload | {"offload_param": {"device": "cpu"}}),
    }
    if fused:
        settings["3, both on NVMe"] = at_stage(
            3, {"offload_optimizer": nvme, "offload_param": nvme}
        )
        settings["3, 8-bit state"] = coded = at_stage(3, optimizer_state_bits=8)
        if dtype == "bf16":
            narrow = {"bf16": {"bf16_master_weights_and_grads": True}}
            settings["3, 8-bit state, bf16 masters"] = coded | narrow
    deltas = partial(at_stage, 3, LOCO, weight_delta_bits=4)
    return settings | {
        "2, LoCo": at_stage(2, LOCO),
        "3, ZeRO++, LoCo": at_stage(3, zeropp),
        "3, LoCo, deltas": deltas(),
        "3, LoCo, deltas, cross once": deltas(cross_node_every="step"),
        "3, shards in a node": at_stage(3, shard_size="node"),
        "3, local steps": at_stage(3, local_steps={}),
    }


def _count(text: str) -> float | None:
    count = re.fullmatch(r"(\d[\d_,]*\.?\d*(?:E\+?\d+)?) ?([KMBT]?)", text.strip().upper())
    return float(re.sub("[_,]", "", count[1])) * _SUFFIXES[count[2]] if count else None


def _outliner(source: str, adapters: str | None, optimizer: str) -> Callable[[Config], Outline]:
    owned = optimizer in OWNED_STATE
    if (count := _count(source)) is not None:
        outline = partial(outline_of_count, count, owned=owned)
    elif Path(source).exists():
        from zeropp.estimate.modules import build_without_weights, outline_of_module  # slow

        outline = partial(outline_of_module, build_without_weights(source), optimizer=optimizer)
    else:
        raise UsageError(f"{source!r} is neither a parameter count, such as 7B, nor a path.")
    if adapters is None:
        return outline
    if (trained := _count(adapters)) is None:
        raise UsageError(f"--adapters is {adapters!r}. Give a parameter count, such as 40M.")
    return lambda config: with_adapters(outline(config), trained, config, owned)


def _bytes(size: int) -> str:
    scale, unit = (1e9, "GB") if size >= 1e9 else (1e6, "MB")
    return f"{size / scale:.1f} {unit}" if size else "-"
