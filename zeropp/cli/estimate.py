"""`zeropp estimate`: memory a rank and bytes a step for each setting, and which to use."""

import argparse
import contextlib
import re
from functools import partial
from pathlib import Path

from zeropp.cli import estimate_activations, estimate_advice
from zeropp.cli.estimate_advice import Model
from zeropp.cli.table import print_table
from zeropp.config import load_config, read_config
from zeropp.errors import ConfigError, UsageError
from zeropp.estimate import configs, expert_sizes
from zeropp.estimate.activations import Batch, way_of
from zeropp.estimate.advice import LOCO, Cluster, at_stage
from zeropp.estimate.configs import Settings
from zeropp.estimate.expert_sizes import in_groups
from zeropp.estimate.optimizers import NAMES, OWNED_STATE, is_configured, optimizer_of
from zeropp.estimate.outline import outline_of_count, with_adapters
from zeropp.estimate.tally import USUAL_TOKENS, Estimate, estimate

_SUFFIXES = {"": 1, "K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
_POSITIVE = "nodes ranks_per_node micro_batches micro_batch_size link_gbps device_gb host_gb"
_POSITIVE += " step_seconds"
_GUESSED_KEY_HEADS = 8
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
    add("--optimizer", type=_optimizer, choices=NAMES, help="(default: the config's, or Adam)")
    add("--config", help="a DeepSpeed config: it gets a row, and recommendations build on it")
    add(
        "--adapters", metavar="COUNT", help="freeze the model, and train so many more, as LoRA does"
    )
    estimate_activations.add_arguments(parser)
    estimate_advice.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    for flag in _POSITIVE.split():
        if (value := getattr(args, flag)) is not None and not 0 < value <= 2**20:
            raise UsageError(f"--{flag.replace('_', '-')} must be above 0 and at most {2**20}.")
    estimate_activations.check_arguments(args)
    estimate_advice.check_arguments(args)
    cluster = Cluster(args.nodes, args.ranks_per_node, args.link_gbps)
    ranks, given = args.nodes * args.ranks_per_node, read_config(args.config or {})
    own_dtype = configs.dtype_of(given, ranks) if args.config else "bf16"
    args.dtype = args.dtype or own_dtype
    own = configs.with_micro_batch_size(configs.in_dtype(given, args.dtype), args.micro_batch_size)
    own = configs.with_micro_batches(own, args.micro_batches)
    args.micro_batches = configs.micro_batches_of(own, ranks)
    in_every_row = {"gradient_accumulation_steps": args.micro_batches}
    in_every_row |= {key: own[key] for key in own.keys() & {"optimizer"}}
    plain = configs.parse(configs.in_dtype(in_every_row, args.dtype), ranks)
    args.optimizer = optimizer = args.optimizer or optimizer_of(plain)
    in_a_node = [n for n in range(2, args.ranks_per_node + 1) if args.ranks_per_node % n == 0]
    model = _model(args.model, args.adapters, optimizer, in_a_node)

    micro_batch_size = 1
    with contextlib.suppress(ConfigError):  # which is told below
        micro_batch_size = configs.parse(own, ranks).train_micro_batch_size_per_gpu

    def estimate_for(settings: Settings) -> Estimate:
        config = configs.parse(configs.runnable(settings, ranks, optimizer), ranks)
        tokens = USUAL_TOKENS
        if args.sequence_length:
            tokens = args.sequence_length * micro_batch_size
        place = args.nodes, args.ranks_per_node
        return estimate(model.outline(config), config, *place, optimizer, tokens)

    rows, notes = [], []
    if given.get("train_batch_size") and "train_batch_size" not in own:
        notes.append(
            "Your flags for micro-batches take the place of the config's train_batch_size."
        )
    for name, settings in _settings(args.ranks_per_node, args.dtype).items():
        with contextlib.suppress(ConfigError):  # such as NVMe for an optimizer with no kernel
            found = estimate_for(configs.in_dtype(settings | in_every_row, args.dtype))
            rows.append(_row(name, found, cluster))
    stage_3 = configs.in_dtype(at_stage(3) | in_every_row, args.dtype)
    layers = model.outline(plain).expert_layers
    by_size = expert_sizes.compare(layers, ranks, lambda n: estimate_for(stage_3 | in_groups(n)))
    rows += [_row(f"3, experts over {n}", each, cluster) for n, each in by_size.items() if n > 1]
    best = expert_sizes.best(by_size)
    for size in model.sure_tensor_sizes:
        with contextlib.suppress(ConfigError):
            found = estimate_for(configs.with_tensor_size(stage_3, size, plain))
            rows.append(_row(f"3, tensors over {size}", found, cluster))
    if args.config:
        try:
            rows.append(_row(args.config, estimate_for(own), cluster))
            load_config(own, ranks, allow_auto=True)  # for its warnings
        except ConfigError as error:
            why = f"{error}{configs.smaller_batch_advice(own, ranks, model.tensor_sizes)}"
            notes.append(f"Your config has no row, since it cannot run on {ranks} ranks. {why}")
    print(
        f"{model.outline(plain).parameters:,} parameters in {args.dtype} with {optimizer}, on "
        f"{args.nodes} x {args.ranks_per_node} ranks; micro-batches a step: {args.micro_batches}"
    )
    print(model.description)
    print_table([_HEADER, *rows])
    print(_LEGEND.format(args.link_gbps), *notes, sep="\n")
    guess = f" At a guess of {USUAL_TOKENS:,} tokens a micro-batch: see --sequence-length."
    guess *= not args.sequence_length
    if model.sure_tensor_sizes:
        print(f"With tensors over N, a step has N times the micro-batches.{guess}")
    if layers:
        advice = best.advice if best else "expert_parallel would send no less than stage 3."
        print(advice + guess)
    counter = None
    if args.sequence_length:
        config = estimate_advice.plainest_config(own, ranks, optimizer, model)
        batch = Batch(config.train_micro_batch_size_per_gpu, args.sequence_length)
        counter = model.counter(config, batch, args.attention)
        estimate_activations.print_activations(counter, way_of(config))
    if args.device_gb is None:
        print("Give --device-gb, a GPU's memory, to have settings recommended.")
        return 0
    if optimizer != optimizer_of(plain) and not is_configured(optimizer, plain):
        print(f"These settings are for {optimizer}: name it in the config, or pass it yourself.")
    if best and best.gain >= expert_sizes.MUCH and "expert_parallel" not in own:
        own = own | in_groups(best.size)
    return estimate_advice.advise(args, estimate_for, cluster, model, own, counter)


def _row(name: str, found: Estimate, cluster: Cluster) -> list[str]:
    sizes = [found.on_device, found.memory["errors"], found.in_flight, found.offloaded]
    sizes += [found.on_nvme, found.bytes_inside_node, found.bytes_across_nodes]
    seconds = cluster.link_seconds(found)
    return [name, *map(_bytes, sizes), f"{seconds:.3g} s" if seconds else "-"]


def _optimizer(text: str) -> str:
    wanted = text.strip().lower().replace("adamw8", "adam8")
    return next((name for name in NAMES if name.lower() == wanted), text)


def _settings(ranks_per_node: int, dtype: str) -> dict[str, Settings]:
    offload, nvme = {"offload_optimizer": {"device": "cpu"}}, {"device": "nvme", "nvme_path": "."}
    zeropp = LOCO | {"zero_quantized_weights": True, "zero_hpz_partition_size": ranks_per_node}
    settings = {f"stage {number}": at_stage(number) for number in range(4)} | {
        "2, offload optimizer": at_stage(2, offload),
        "3, offload optimizer": at_stage(3, offload),
        "3, offload both": at_stage(3, offload | {"offload_param": {"device": "cpu"}}),
        "3, both on NVMe": at_stage(3, {"offload_optimizer": nvme, "offload_param": nvme}),
        "3, 8-bit state": (coded := at_stage(3, optimizer_state_bits=8)),
    }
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


def _model(source: str, adapters: str | None, optimizer: str, tensor_sizes: list[int]) -> Model:
    owned = optimizer in OWNED_STATE
    if (count := _count(source)) is not None:
        counter = partial(estimate_activations.guessing, count)
        sizes = [size for size in tensor_sizes if _GUESSED_KEY_HEADS % size == 0]
        base = Model(partial(outline_of_count, count, owned=owned), 6 * count, counter, sizes)
    elif Path(source).exists():
        base = _described_model(source, optimizer, tensor_sizes)
    else:
        raise UsageError(f"{source!r} is neither a parameter count, such as 7B, nor a path.")
    if adapters is None:
        return base
    if (trained := _count(adapters)) is None:
        raise UsageError(f"--adapters is {adapters!r}. Give a parameter count, such as 40M.")
    return base._replace(
        outline=lambda config: with_adapters(base.outline(config), trained, config, owned),
        flops=base.flops * 4 / 6 + 6 * trained,
    )


def _described_model(source: str, optimizer: str, tensor_sizes: list[int]) -> Model:
    from zeropp.estimate import architectures, experts, modules, tensors  # these import torch

    module = architectures.build_without_weights(source)
    active, description = experts.active_parameters(module), f"as {type(module).__name__}"
    if not getattr(module.config, "architectures", None):
        description += ' (to count another class, name it in "architectures")'
    if active < sum(param.numel() for param in module.parameters()):
        description += f", of which a token uses {active:,}"
    outline = partial(modules.outline_of_module, module, optimizer=optimizer)
    counter = partial(estimate_activations.tracing, source, active)
    sizes = [size for size in tensor_sizes if tensors.can_split(module, size)]
    return Model(outline, 6 * active, counter, sizes, f"counted {description}\n")


def _bytes(size: int) -> str:
    scale, unit = (1e9, "GB") if size >= 1e9 else (1e6, "MB")
    return f"{size / scale:.1f} {unit}" if size else "-"
