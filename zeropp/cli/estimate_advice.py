"""The half of `zeropp estimate` that recommends settings, says why, and writes them."""

import argparse
import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from zeropp.cli.estimate_activations import Counter
from zeropp.config import Config
from zeropp.errors import ConfigError, UsageError
from zeropp.estimate import configs
from zeropp.estimate.activations import Activations, Batch, Way, ladder, way_of
from zeropp.estimate.advice import Advice, Choice, Cluster, Room, at_stage, recommend
from zeropp.estimate.configs import Settings
from zeropp.estimate.optimizers import traits
from zeropp.estimate.outline import Outline
from zeropp.estimate.tally import Estimate

_ACTIVATIONS_SHARE = 0.25
_DEVICE_SHARE = 0.9  # the rest is for CUDA, NCCL and the gaps in torch's allocator
_LARGEST_GROUP = 128  # each rank needs a head, and no model has more
_HOST_SHARE = 0.9  # the rest is for the system and the data loaders
_TOKENS, _FLOPS = 4096, 200e12  # a micro-batch, and what a recent GPU sustains in 16 bits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("to have settings recommended").add_argument
    add("--device-gb", type=gigabytes, help="the memory of one GPU")
    add("--host-gb", type=gigabytes, help="the memory of one node (default: enough)")
    add("--nvme-path", help="a folder on each node's NVMe drive, to use if the host is too small")
    add("--activations-gb", type=gigabytes, help="a rank's, if you have measured them")
    add("--step-seconds", type=float, help="a step's time on one node (default: a guess)")
    add("--write", metavar="FILE", help="write the recommended config to this new file")


def gigabytes(text: str) -> float:
    return float(text.upper().strip().removesuffix("B").removesuffix("G"))


def check_arguments(args: argparse.Namespace) -> None:
    for flag in ("host_gb", "nvme_path", "activations_gb", "step_seconds", "write"):
        if args.device_gb is None and getattr(args, flag) is not None:
            raise UsageError(f"--{flag.replace('_', '-')} needs --device-gb, a GPU's memory.")
    if args.activations_gb is not None and not 0 <= args.activations_gb < args.device_gb:
        raise UsageError("--activations-gb must be at least 0, and less than --device-gb.")


class Model(NamedTuple):
    outline: Callable[[Config], Outline]
    flops: float  # for a token: 2 a parameter in forward, 2 in backward, and 2 for its gradient
    counter: Callable[[Config, Batch, str | None], Counter]
    tensor_sizes: list[int]  # those above 1 that should be able to split it, inside a node
    description: str = ""  # empty for a count of parameters

    @property
    def sure_tensor_sizes(self) -> list[int]:
        """A count does not say whether the model has a plan."""
        return self.tensor_sizes if self.description else []


def plainest_config(own: Settings, ranks: int, optimizer: str, model: Model) -> Config:
    try:
        settings = configs.runnable(configs.merged(own, at_stage(1)), ranks, optimizer)
        config = configs.parse(settings, ranks)
        model.outline(config)  # which refuses a split that the model does not allow
    except ConfigError as error:
        raise ConfigError(
            f"Nothing is recommended, since your config cannot run on {ranks} ranks. {error}"
            + configs.smaller_batch_advice(own, ranks, model.tensor_sizes)
        ) from None
    return config


def advise(
    args: argparse.Namespace,
    estimate: Callable[[Settings], Estimate],
    cluster: Cluster,
    model: Model,
    own: Settings,
    counter: Counter | None,
) -> int:
    """`own` is the config that the advice goes into. Returns the status."""
    ranks = cluster.nodes * cluster.ranks_per_node
    plainest = plainest_config(own, ranks, args.optimizer, model)
    nvme_path = args.nvme_path or configs.nvme_path_of(own)
    estimate_once = functools.cache(lambda text: estimate(json.loads(text)))

    def complete(room: Room, settings: Settings) -> Settings:
        base = configs.with_tensor_size(own, room.tensors, plainest)
        base = configs.with_way(base, room.way, nvme_path, plainest) if room.way else base
        return configs.runnable(configs.merged(base, settings), ranks, args.optimizer)

    def advice_for(rooms: list[Room]) -> Advice:
        def estimate_in(room: Room, settings: Settings) -> Estimate:
            # The state is the same in every room, except that tiles keep a split head whole.
            alike = room if room.tensors > 1 else rooms[0]
            return estimate_once(json.dumps(complete(alike, settings)))

        return recommend(estimate_in, cluster, rooms)

    smaller_groups: list[tuple[str, str]] = []  # the last thing that was tried with each
    for rooms in _rooms(args, model, nvme_path, counter, way_of(plainest)):
        advice = advice_for(rooms)
        passed_over = smaller_groups + advice.passed_over
        smaller_groups += advice.passed_over[-1:]
        if advice.choice:
            break
    room = advice.room
    _explain(advice._replace(passed_over=passed_over), cluster, args)
    fused = traits(args.optimizer, plainest).has_kernel
    if args.nvme_path and not fused:
        print("This optimizer cannot keep its state on NVMe, so --nvme-path is not used for that.")
    if advice.choice is None:
        ways = ["give --nvme-path"] * (fused and not room.nvme_path)
        ways += ["use 8-bit state"] * (fused and plainest.zeropp.optimizer_state_bits != 8)
        ways += ["use flash attention"] * bool(counter and counter.attention == "eager")
        ways += ["shorten the micro-batch"] * bool(room.way)
        print(f"\nNothing fits: {', '.join([*ways, 'add nodes'])}, or train adapters.")
        if model.tensor_sizes and not model.sure_tensor_sizes:
            print("To have tensor parallelism tried too, give the model's config.json.")
        return 1
    config = complete(room, advice.choice.settings)
    if dropped := configs.left_out(own, config):
        print(f"  It leaves out your config's {', '.join(dropped)}.")
    for key, value in configs.consents(own, config).items():
        print(f"  It sets {key} to {json.dumps(value)}, without which your optimizer is refused.")
    text = json.dumps(config, indent=2)
    if args.write is None:
        print(f"\n{text}")
        return 0
    try:
        with open(args.write, "x") as file:
            print(text, file=file)
    except OSError as error:
        raise UsageError(f"Cannot write {args.write}: {error.strerror}. Name a new file.") from None
    print(f"\nWrote {args.write}.")
    return 0


def _rooms(
    args: argparse.Namespace, model: Model, nvme_path: str | None, counter: Counter | None, own: Way
) -> Iterator[list[Room]]:
    """Yield the rooms of each size of sequence group, and then of tensor group.

    The two do not combine. The larger ones are seldom asked for.
    """
    host = _HOST_SHARE * 1e9 * args.host_gb if args.host_gb else float("inf")
    larger = [n for n in model.sure_tensor_sizes if n > own.tensors and n % own.tensors == 0]
    more_split = [own._replace(tensors=size) for size in larger if own.group == 1]

    def seconds(way: Way) -> float:
        tokens, each = float(_TOKENS), model.flops
        if counter:  # backward takes twice the work of forward, and a recompute as much again
            tokens = math.prod(counter.batch) / own.group
            attention = 3 * counter.activations(way).attention_flops * way.tensors
            each = (each + attention) * (1 + way.recompute / 3)
        return float(args.step_seconds or each * tokens * args.micro_batches / own.tensors / _FLOPS)

    if counter is None or args.activations_gb is not None:
        given = args.activations_gb
        left = args.device_gb - (_ACTIVATIONS_SHARE * args.device_gb if given is None else given)
        room = Room(1e9 * left, host, nvme_path, seconds(own), Activations(0, 0, 0))
        yield from ([room._replace(tensors=way.tensors)] for way in (own, *more_split))
        return
    device, ranks = _DEVICE_SHARE * 1e9 * args.device_gb, args.nodes * args.ranks_per_node

    def rooms_of(start: Way, group: int | None = None) -> list[Room]:
        return [
            Room(device, host, nvme_path, seconds(way), counter.activations(way), way, way.tensors)
            for way in ladder(start, bool(nvme_path), group)
        ]

    yield rooms_of(own)
    for group in range(2 * own.group, min(ranks, _LARGEST_GROUP) + 1, own.group):
        if own.tensors == 1 and ranks % group == 0 and counter.can_share(group):
            yield rooms_of(own, group)
    yield from map(rooms_of, more_split)


def _explain(advice: Advice, cluster: Cluster, args: argparse.Namespace) -> None:
    room = advice.room
    if room.way:
        print(f"\nA device has {room.device / 1e9:.1f} GB for the model's state and activations.")
    else:
        print(
            f"\nAfter activations, a device has {room.device / 1e9:.1f} GB for the model's state."
        )
    if cluster.nodes > 1:
        guess = f"{_FLOPS / 1e12:g} TFLOP/s"
        guess = guess if args.sequence_length else f"{_TOKENS:,} tokens a micro-batch"
        how = f", at a guess of {guess}: see --step-seconds" * (args.step_seconds is None)
        print(f"A step computes for {room.seconds:.3g} s{how}.")
    for name, fault in advice.passed_over:
        print(f"  not {name}: it {fault}")
    if advice.choice:
        print(f"Recommended: {advice.choice.name}")
        print(*(f"  {line}" for line in _reasons(advice.choice, cluster, room)), sep="\n")


def _reasons(choice: Choice, cluster: Cluster, room: Room) -> list[str]:
    found, seconds = choice.found, cluster.link_seconds(choice.found)
    share = f", of which activations take {room.activations.device / 1e9:.1f}" * bool(room.way)
    lines = [f"It needs {room.on_device(found) / 1e9:.1f} GB of a device{share}."]
    for size, where in (
        (found.peak_on_host + room.offloaded("cpu"), "memory"),
        (found.on_nvme + room.offloaded("nvme"), "NVMe"),
    ):
        if size:
            lines.append(
                f"A node gives it {cluster.ranks_per_node * size / 1e9:.1f} GB of {where}."
            )
    if room.way and room.way.recompute:
        lines.append("No config turns recompute on: call model.activation_checkpointing_enable().")
    if room.way and room.way.group > 1:
        lines.append(
            f"{room.way.group} ranks share each sequence, so a step takes more micro-batches for "
            "its batch size, and they must come from the loader: see docs/long-sequences.md."
        )
    if room.tensors > 1:
        lines.append(
            f"{room.tensors} ranks share each layer, and must be given the same micro-batches, of "
            "which a step takes more for its batch size: see docs/tensor-parallel.md."
        )
    if seconds > room.seconds:
        lines.append(f"It takes {seconds:.3g} s on the link, the least of those that fit, so steps")
        lines.append("will wait for the link.")
    elif seconds:
        lines.append(f"It takes {seconds:.3g} s on the link, which compute can hide.")
    if not choice.lossy:
        return [*lines, "It is exact."]
    lines.append("It changes the arithmetic: compare a short run's loss with an exact one's.")
    return [*lines, "With enough --micro-batches a step, the link keeps up with exact settings."]
