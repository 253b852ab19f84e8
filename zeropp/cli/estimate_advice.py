"""The half of `zeropp estimate` that recommends settings, says why, and writes them."""

import argparse
import contextlib
import json
from collections.abc import Callable

from zeropp.config.review import BATCH_KEYS
from zeropp.errors import ConfigError, UsageError
from zeropp.estimate.advice import Advice, Choice, Cluster, Room, Settings, recommend
from zeropp.estimate.tally import Estimate

_ACTIVATIONS_SHARE = 0.25
_HOST_SHARE = 0.9  # the rest is for the system and the data loaders
_TOKENS, _FLOPS = 4096, 200e12  # a micro-batch, and what a recent GPU sustains in 16 bits
# The starts of the keys that a recommendation decides, in each block.
_DECIDED = {
    "zero_optimization": "offload cpu_off zero_quantized_g zero_quantized_w zeropp zero_hpz mics",
    "zeropp": "gradient_bits intra_node weight_delta cross_node shard_size local_steps",
}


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
    parameters: int,
    own: Settings,
    fused: bool,
) -> int:
    """`own` is the config into which the recommended settings go. Returns the exit status.

    Only a `fused` optimizer can keep its state on NVMe or in 8 bits.
    """

    def estimate_if_allowed(settings: Settings) -> Estimate | None:
        with contextlib.suppress(ConfigError):  # such as local steps beside bf16 masters
            return estimate(_merged(own, settings))
        return None

    room = _room(args, parameters)
    if room.nvme_path and not fused:
        print("This optimizer cannot keep its state on NVMe, so --nvme-path is not used.")
        room = room._replace(nvme_path=None)
    advice = recommend(estimate_if_allowed, cluster, room)
    _explain(advice, cluster, room, guessed=args.step_seconds is None)
    if advice.choice is None:
        ways = ["give --nvme-path"] * (fused and not args.nvme_path) + ["use 8-bit state"] * fused
        print(f"\nNothing fits: {', '.join([*ways, 'add nodes'])}, or train adapters.")
        return 1
    config = _merged(own, advice.choice.settings)
    for block in _DECIDED:
        if dropped := _block(own, block).keys() - _block(config, block).keys():
            print(f"  It leaves out your config's {', '.join(sorted(dropped))}.")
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
        lines.append("will wait for the link.")
    elif seconds:
        lines.append(f"It takes {seconds:.3g} s on the link, which compute can hide.")
    if not choice.lossy:
        return [*lines, "It is exact."]
    lines.append("It changes the arithmetic: compare a short run's loss with an exact one's.")
    return [*lines, "With enough --micro-batches a step, the link keeps up with exact settings."]


def with_micro_batches(own: Settings, count: int | None) -> Settings:
    """`own` with a batch size if it has none, and with `count` micro-batches if that is given."""
    total, micro, steps = BATCH_KEYS
    if not own.keys() & {total, micro}:
        own = {micro: 1} | own
    if count is None:
        return own
    return {key: own[key] for key in own if key != total or micro not in own} | {steps: count}


def _block(config: Settings, name: str) -> Settings:
    return block if isinstance(block := config.get(name), dict) else {}


def _merged(own: Settings, recommended: Settings) -> Settings:
    merged = {key: value for key, value in own.items() if key not in _DECIDED}
    for name, decided in _DECIDED.items():
        starts = tuple(decided.split())
        kept = {
            key: value for key, value in _block(own, name).items() if not key.startswith(starts)
        }
        if block := kept | _block(recommended, name):
            merged[name] = block
    return merged
