"""`zeropp estimate`: memory a rank and bytes a step for each setting, with no cluster."""

import argparse
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zeropp.cli.table import print_table
from zeropp.config import load_config, read_config
from zeropp.errors import UsageError
from zeropp.estimate import OWNED_STATE, estimate, optimizer_of, stand_in

_SUFFIXES = {"": 1, "K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
_NARROW_MASTERS = "bf16_master_weights_and_grads"
_FUSED_ONLY = "3, both on NVMe", "3, 8-bit state", "3, 8-bit state, bf16 masters"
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
    add("--micro-batches", type=int, default=1, help="accumulated in a step (default: 1)")
    add("--dtype", choices=["bf16", "fp16", "fp32"], default="bf16", help="(default: bf16)")
    add("--optimizer", choices=["Adam", *OWNED_STATE], help="(default: the config's, or Adam)")
    add("--config", help="add a row for this DeepSpeed config, with the flags' dtype and batch")


def run(args: argparse.Namespace) -> int:
    for flag in ("nodes", "ranks_per_node", "micro_batches", "link_gbps"):
        if not 0 < getattr(args, flag) <= 2**20:
            raise UsageError(f"--{flag.replace('_', '-')} must be above 0 and at most {2**20}.")
    ranks, settings = args.nodes * args.ranks_per_node, _settings(args.ranks_per_node)
    if args.config:
        settings[args.config] = read_config(args.config)
    configs = {
        name: load_config(_in_dtype(each, args.dtype), ranks, allow_auto=True)
        for name, each in settings.items()
    }
    optimizer = args.optimizer or optimizer_of(configs[args.config or "stage 0"])
    model = _model(args.model, matrices=optimizer in OWNED_STATE)
    rows = [
        ["setting", "device", "errors", "in flight", "host", "NVMe", "inside", "across", "link"]
    ]
    for name, config in configs.items():
        needs_bf16 = name == _FUSED_ONLY[-1] and args.dtype != "bf16"
        if needs_bf16 or (name in _FUSED_ONLY and optimizer != "Adam"):
            continue
        config = config.model_copy(update={"gradient_accumulation_steps": args.micro_batches})
        found = estimate(model, config, args.nodes, args.ranks_per_node, optimizer=optimizer)
        sizes = [found.on_device, found.memory["errors"], found.in_flight, found.offloaded]
        sizes += [found.on_nvme, found.bytes_inside_node, found.bytes_across_nodes]
        seconds = 8 * args.ranks_per_node * found.bytes_across_nodes / (1e9 * args.link_gbps)
        rows.append([name, *map(_bytes, sizes), f"{seconds:.3g} s" if seconds else "-"])
    print(
        f"{sum(param.numel() for param in model.parameters()):,} parameters in {args.dtype} with "
        f"{optimizer}, on {args.nodes} x {args.ranks_per_node} ranks; micro-batches a step: "
        f"{args.micro_batches}\n"
    )
    print_table(rows)
    print(_LEGEND.format(args.link_gbps))
    return 0


def _in_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    blocks = {key: config.get(key) for key in ("bf16", "fp16")}
    kept = {key: block if isinstance(block, dict) else {} for key, block in blocks.items()}
    return config | {
        key: (kept[key] if key == dtype else {}) | {"enabled": key == dtype} for key in kept
    }


def _settings(ranks_per_node: int) -> dict[str, dict[str, Any]]:
    def stage(number: int, zero: dict[str, Any], **ours: Any) -> dict[str, Any]:
        return {"zero_optimization": {"stage": number, **zero}, "zeropp": ours}

    offload = {"offload_optimizer": {"device": "cpu"}}
    nvme, narrow = {"device": "nvme", "nvme_path": "."}, {"bf16": {_NARROW_MASTERS: True}}
    loco = {"zero_quantized_gradients": True, "zeropp_loco_param": {"err_beta": 0.8}}
    zeropp = loco | {"zero_quantized_weights": True, "zero_hpz_partition_size": ranks_per_node}
    return {
        **{f"stage {number}": stage(number, {}) for number in range(4)},
        "2, offload optimizer": stage(2, offload),
        "3, offload optimizer": stage(3, offload),
        "3, offload both": stage(3, offload | {"offload_param": {"device": "cpu"}}),
        "3, both on NVMe": stage(3, {"offload_optimizer": nvme, "offload_param": nvme}),
        "3, 8-bit state": stage(3, {}, optimizer_state_bits=8),
        "3, 8-bit state, bf16 masters": stage(3, {}, optimizer_state_bits=8) | narrow,
        "2, LoCo": stage(2, loco),
        "3, ZeRO++, LoCo": stage(3, zeropp),
        "3, LoCo, deltas": stage(3, loco, weight_delta_bits=4),
        "3, LoCo, deltas, cross once": stage(3, loco, weight_delta_bits=4, cross_node_every="step"),
        "3, shards in a node": stage(3, {}, shard_size="node"),
        "3, local steps": stage(3, {}, local_steps={}),
    }


def _model(source: str, matrices: bool) -> nn.Module:
    if count := re.fullmatch(r"(\d[\d_,]*\.?\d*(?:E\+?\d+)?)([KMBT]?)", source.upper()):
        return stand_in(
            float(re.sub("[_,]", "", count[1])) * _SUFFIXES[count[2]], matrices=matrices
        )
    if not Path(source).exists():
        raise UsageError(f"{source!r} is neither a parameter count, such as 7B, nor a path.")
    try:
        import transformers
    except ImportError:
        raise UsageError(
            "Reading a model's config needs `pip install transformers`. Or give a parameter count."
        ) from None
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        # The named architecture has the head, which `AutoModel` leaves out.
        build = transformers.AutoModel.from_config
        if config.architectures:
            build = getattr(transformers, config.architectures[0])
        with torch.device("meta"):
            model: nn.Module = build(config)
    except Exception as error:
        raise UsageError(
            f"transformers cannot build a model from {source}: {error}\n"
            "Give its parameter count instead."
        ) from error
    return model


def _bytes(size: int) -> str:
    scale, unit = (1e9, "GB") if size >= 1e9 else (1e6, "MB")
    return f"{size / scale:.1f} {unit}" if size else "-"
