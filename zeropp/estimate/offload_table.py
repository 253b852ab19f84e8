"""The table of DeepSpeed's `estimate_zero*` functions, with this engine's figures."""

from collections.abc import Callable
from typing import Any

from zeropp.config import Config, load_config
from zeropp.errors import UsageError
from zeropp.estimate.outline import Outline
from zeropp.estimate.tally import estimate


def print_offload_choices(
    outline: Callable[[Config], Outline], stage: int, ranks_per_node: int, nodes: int, margin: float
) -> None:
    if min(nodes, ranks_per_node) < 1:
        raise UsageError("num_nodes and num_gpus_per_node must be at least 1.")
    offloadable, rows = ["offload_optimizer", "offload_param"][: stage - 1], []
    for count in reversed(range(len(offloadable) + 1)):
        zero: dict[str, Any] = {key: {"device": "cpu"} for key in offloadable[:count]}
        settings = {"bf16": {"enabled": True}, "zero_optimization": zero | {"stage": stage}}
        config = load_config(settings, nodes * ranks_per_node, allow_auto=True)
        model = outline(config)
        found = estimate(model, config, nodes, ranks_per_node)
        host, device = margin * ranks_per_node * found.offloaded, found.peak_on_device
        names = ", ".join(zero) or "none"
        rows.append(f"{host / 2**30:6.2f} GiB | {device / 2**30:6.2f} GiB | {names}")
    millions = model.parameters / 1e6
    print(f"Model states of {millions:.0f}M parameters at stage {stage}, in bf16 with Adam,")
    print(f"on {nodes} x {ranks_per_node} GPUs. Activations are not included.")
    print("  per node |    per GPU | offloaded to the CPU", *rows, sep="\n")
