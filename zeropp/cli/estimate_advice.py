"""The half of `zeropp estimate` that recommends settings, says why, and writes them."""

import argparse
import json
from collections.abc import Callable

from zeropp.errors import ConfigError, UsageError
from zeropp.estimate import configs
from zeropp.estimate.advice import Advice, Choice, Cluster, Room, at_stage, recommend
from zeropp.estimate.configs import Settings
from zeropp.estimate.optimizers import traits
from zeropp.estimate.tally import Estimate

_ACTIVATIONS_SHARE = 0.25
_HOST_SHARE = 0.9  # the rest is for the system and the data loaders
_TOKENS, _FLOPS = 4096, 200e12  # a micro-batch, and what a recent GPU sustains in 16 bits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("to have settings recommended").add_argument
    add("--device-gb", type=gigabytes, help="the memory of one GPU")
    add("--host-gb", type=gigabytes, help="the memory of one node (default: enough)")
    add("--nvme-path", help="a folder on each node's NVMe drive, to use if the host is too small")
    add("--activations-gb", type=gigabytes, help="a rank's (default: a quarter of the GPU)")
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


def advise(
    args: argparse.Namespace,
    estimate: Callable[[Settings], Estimate],
    cluster: Cluster,
    flops: float,
    own: Settings,
) -> int:
    """`own` is the config that the advice goes into, and `flops` a token's. Returns the status."""
    ranks = cluster.nodes * cluster.ranks_per_node

    def complete(settings: Settings) -> Settings:
        return configs.runnable(configs.merged(own, settings), ranks, args.optimizer)

    try:
        plainest = configs.parse(complete(at_stage(1)), ranks)
    except ConfigError as error:
        raise ConfigError(
            f"Nothing is recommended, since your config cannot run on {ranks} ranks. {error}"
        ) from None
    room = _room(args, flops, args.nvme_path or configs.nvme_path_of(own))
    advice = recommend(lambda settings: estimate(complete(settings)), cluster, room)
    _explain(advice, cluster, room, guessed=args.step_seconds is None)
    fused = traits(args.optimizer, plainest).has_kernel
    if args.nvme_path and not fused:
        print("This optimizer cannot keep its state on NVMe, so --nvme-path is not used for that.")
    if advice.choice is None:
        ways = ["give --nvme-path"] * (fused and not room.nvme_path)
        ways += ["use 8-bit state"] * (fused and plainest.zeropp.optimizer_state_bits != 8)
        print(f"\nNothing fits: {', '.join([*ways, 'add nodes'])}, or train adapters.")
        return 1
    config = complete(advice.choice.settings)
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


def _room(args: argparse.Namespace, flops: float, nvme_path: str | None) -> Room:
    activations = args.activations_gb
    if activations is None:
        activations = _ACTIVATIONS_SHARE * args.device_gb
    host = _HOST_SHARE * 1e9 * args.host_gb if args.host_gb else float("inf")
    seconds = args.step_seconds or flops * _TOKENS * args.micro_batches / _FLOPS
    return Room(1e9 * (args.device_gb - activations), host, nvme_path, seconds)


def _explain(advice: Advice, cluster: Cluster, room: Room, guessed: bool) -> None:
    print(f"\nAfter activations, a device has {room.device / 1e9:.1f} GB for the model's state.")
    if cluster.nodes > 1:
        how = f", at a guess of {_TOKENS:,} tokens a micro-batch: see --step-seconds" * guessed
        print(f"A step computes for {room.seconds:.3g} s{how}.")
    for name, fault in advice.passed_over:
        print(f"  not {name}: it {fault}")
    if advice.choice:
        print(f"Recommended: {advice.choice.name}")
        print(*(f"  {line}" for line in _reasons(advice.choice, cluster, room)), sep="\n")


def _reasons(choice: Choice, cluster: Cluster, room: Room) -> list[str]:
    found, seconds = choice.found, cluster.link_seconds(choice.found)
    lines = [f"It needs {found.peak_on_device / 1e9:.1f} GB of a device."]
    for size, where in ((found.peak_on_host, "memory"), (found.on_nvme, "NVMe")):
        if size:
            lines.append(
                f"A node gives it {cluster.ranks_per_node * size / 1e9:.1f} GB of {where}."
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
