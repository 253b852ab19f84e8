"""The part of `zeropp estimate` that works out activations, for each way to make them smaller."""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

from zeropp import log
from zeropp.cli.table import print_table
from zeropp.config import Config
from zeropp.errors import UsageError
from zeropp.estimate import activations
from zeropp.estimate.activations import Activations, Batch, Way
from zeropp.estimate.outline import GUESSED_VOCABULARY

_LONGEST = 10**9
_GUESSED_HEADS = 32
_KINDS = ["eager", "sdpa", "flash"]
_MATRICES = {
    "eager": "Eager attention makes a matrix of tokens by tokens for each head",
    "sdpa": "Padding or packing would add a mask of tokens by tokens, as a window does",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("to have activations worked out").add_argument
    add("--sequence-length", type=length, help="tokens in the longest sequence: 32768, or 32k")
    add("--micro-batch-size", type=int, help="sequences in one (default: the config's, or 1)")
    add("--attention", type=_attention, choices=_KINDS, help="(default: transformers' choice)")


def _attention(text: str) -> str:
    """Flash and flex attention, by any of their names, make no matrix of tokens by tokens."""
    text = text.strip().lower()
    return "flash" if "flash" in text or "flex" in text else text


def length(text: str) -> int:
    """As in the names of models, 32k is 32 × 1,024."""
    digits = text.strip().upper().replace(",", "")
    scale = {"K": 1 << 10, "M": 1 << 20}.get(digits[-1:], 1)
    return int(digits[:-1] if scale > 1 else digits) * scale


def check_arguments(args: argparse.Namespace) -> None:
    if args.sequence_length is not None and not 0 < args.sequence_length <= _LONGEST:
        raise UsageError(f"--sequence-length must be from 1 to {_LONGEST:,}.")
    for flag in ("micro_batch_size", "attention"):
        if getattr(args, flag) is not None and args.sequence_length is None:
            raise UsageError(f"--{flag.replace('_', '-')} needs --sequence-length.")


class Counter(NamedTuple):
    batch: Batch
    activations: Callable[[Way], Activations]
    can_share: Callable[[int], bool]  # whether a group of so many ranks can share a sequence
    description: str
    attention: str = "flash"


def guessing(parameters: float, config: Config, batch: Batch, attention: str | None) -> Counter:
    if attention == "eager":
        log.warn("A guess leaves out the matrices of eager attention, which may be far larger.")
    itemsize = config.element.itemsize if config.element else 4
    count = functools.partial(activations.guess, parameters, itemsize, batch)
    vocabulary = f"a vocabulary of {GUESSED_VOCABULARY:,}"
    like = f"a Llama of this size with {vocabulary} and flash attention"
    return Counter(batch, count, lambda size: size <= _GUESSED_HEADS, f"guessed for {like}")


def tracing(
    source: str, parameters: float, config: Config, batch: Batch, attention: str | None
) -> Counter:
    """For a config.json. A model that cannot be traced is guessed, with a warning."""
    import torch

    from zeropp.estimate.architectures import build_without_weights
    from zeropp.estimate.tracing import default_attention, trace
    from zeropp.sequence.fitness import check_modules

    build = functools.partial(build_without_weights, source, config.dtype or torch.float32)
    kind = attention or default_attention(build())
    traced = functools.cache(lambda way: trace(build(), batch, way, kind))

    def count(way: Way) -> Activations:
        return traced(way._replace(offload="cpu") if way.offload == "nvme" else way)

    def can_share(size: int) -> bool:
        try:
            check_modules(build(), size)
        except UsageError:
            return False
        return True

    try:
        for way in activations.ladder(Way(), on_nvme=False):
            count(way)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        log.warn(
            f"This model cannot be run on {batch.length:,} tokens without weights ({reason}), so "
            "its activations are guessed. Measure them, and give --activations-gb."
        )
        return guessing(parameters, config, batch, kind)
    whose = "" if attention else ", its default"
    description = f"found by running the model with {kind} attention{whose}"
    return Counter(batch, count, can_share, description, kind)


def print_activations(counter: Counter, own: Way) -> None:
    sequences, tokens = counter.batch
    print(f"\nActivations a rank for {sequences} x {tokens:,} tokens, {counter.description}")
    found = {way: counter.activations(way) for way in activations.ladder(own, on_nvme=False)}
    rows = [[way.name, *map(_gigabytes, each[:2])] for way, each in found.items()]
    print_table([["activations", "device", "offloaded"], *rows])
    if counter.attention in _MATRICES:
        print(f"{_MATRICES[counter.attention]}.")
        print("Flash attention makes none: load the model with it, and give --attention flash.")


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{1 if size >= 1e9 else 3}f} GB" if size else "-"
