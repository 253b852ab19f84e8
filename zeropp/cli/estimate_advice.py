"""The half of `zeropp estimate` that recommends settings, says why, and writes them."""

import argparse
import json
from collections.abc import Callable

from zeropp.errors import UsageError
from zeropp.estimate.advice import Advice, Choice, Cluster, Room, Settings, recommend
from zeropp.estimate.tally import Estimate

_ACTIVATIONS_SHARE = 0.25
_HOST_SHARE = 0.9  # the rest is for the system and the data loaders
_TOKENS, _FLOPS = 4096, 200e12  # a micro-batch, and what a recent GPU sustains in 16 bits
_DECIDED_HERE = ("zero_optimization", "zeropp")
_KEPT_IN_ZERO = ("gather_16bit_weights_on_model_save", "leaf_module")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("to have settings recommended").add_argument
    add("--device-gb", type=float, help="the memory of one GPU")
    add("--host-gb", type=float, help="the memory of one node (default: enough)")
    add("--nvme-path", help="a folder on each node's NVMe drive, to use if the host is too small")
    add("--activations-gb", type=float, help="a rank's (default: a quarter of the GPU)")
    add("--step-seconds", type=float, help="a step's time on one node (default: a guess)")
    add("--write", metavar="FILE", help="write the recommended config to this new file")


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
    parameters: int,
    own: Settings,
) -> int:
    """`own` is the config into which the recommended settings go. Returns the exit status."""
    room = _room(args, parameters)
    advice = recommend(estimate, cluster, room)
    _explain(advice, cluster, room, guessed=args.step_seconds is None)
    if advice.choice is None:
        nvme = "" if args.nvme_path else "give --nvme-path, "
        print(f"\nNothing fits: {nvme}add nodes, train adapters, or try the rows with 8-bit state.")
        return 1
    text = json.dumps(_merged(own, advice.choice.settings, args.micro_batches), indent=2)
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


def _room(args: argparse.Namespace, parameters: int) -> Room:
    activations = args.activations_gb
    if activations is None:
        activations = _ACTIVATIONS_SHARE * args.device_gb
    host = _HOST_SHARE * 1e9 * args.host_gb if args.host_gb else float("inf")
    seconds = args.step_seconds or 6 * parameters * _TOKENS * args.micro_batches / _FLOPS
    return Room(1e9 * (args.device_gb - activations), host, args.nvme_path, seconds)


def _explain(advice: Advice, cluster: Cluster, room: Room, guessed: bool) -> None:
    print(f"\nAfter activations, a device has {room.device / 1e9:.1f} GB for the model's state.")
    if cluster.nodes > 1:
        how = f", at a guess of {_TOKENS:,} tokens a micro-batch: see --step-seconds" * guessed
        print(f"A step computes for {room.seconds:.3g} s{how}.")
    for choice, fault in advice.passed_over:
        print(f"  not {choice.name}: it {fault}")
    if advice.choice:
        print(f"Recommended: {advice.choice.name}")
        print(*(f"  {line}" for line in _reasons(advice.choice, cluster, room)), sep="\n")


def _reasons(choice: Choice, cluster: Cluster, room: Room) -> list[str]:
    found, seconds = choice.found, cluster.link_seconds(choice.found)
    lines = [f"It needs {found.peak_on_device / 1e9:.1f} GB of a device."]
    for size, where in ((found.offloaded, "memory"), (found.on_nvme, "NVMe")):
        if size:
            lines.append(
                f"A node gives it {cluster.ranks_per_node * size / 1e9:.1f} GB of {where}."
            )
    if seconds > room.seconds:
        lines.append(f"It takes {seconds:.3g} s on the link, the least of those that fit, so steps")
        lines.append("will wait for the link. More micro-batches a step would hide it.")
    elif seconds:
        lines.append(f"It takes {seconds:.3g} s on the link, which compute can hide.")
    lossy = "It changes the arithmetic: compare a short run's loss with an exact one's."
    return [*lines, lossy if choice.lossy else "It is exact."]


def _merged(own: Settings, recommended: Settings, micro_batches: int) -> Settings:
    merged = {key: value for key, value in own.items() if key not in _DECIDED_HERE} | recommended
    if isinstance(zero := own.get("zero_optimization"), dict):
        kept = {key: value for key, value in zero.items() if key.endswith(_KEPT_IN_ZERO)}
        merged["zero_optimization"] = merged["zero_optimization"] | kept
    if not own.keys() & {"train_batch_size", "train_micro_batch_size_per_gpu"}:
        batch = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": micro_batches}
        merged = batch | merged
    return merged
