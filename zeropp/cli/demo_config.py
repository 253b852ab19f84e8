"""The demo's two configs: the one on show, and its exact twin."""

import copy
from pathlib import Path
from typing import Any

from zeropp.config import read_config

_LEARNING_RATE = 8e-3
_MICRO_BATCH = 8
_LOSSY = {
    "zero_optimization": (
        "zero_quantized_gradients",
        "zeropp_loco_param",
        "zero_quantized_weights",
        "zero_quantized_nontrainable_weights",
    ),
    "zeropp": ("gradient_bits", "intra_node_bits", "weight_delta_bits", "local_steps"),
}


def _cpu_has_fast_bf16() -> bool:
    # Without these instructions a bf16 matmul can be 20 times slower than an fp32 one.
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def _fill_auto(block: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Gives each "auto" the demo's value, or drops it so that the default applies."""
    filled = {}
    for key, value in block.items():
        if isinstance(value, dict):
            filled[key] = _fill_auto(value, values)
        elif value != "auto" or key in values:
            filled[key] = values[key] if value == "auto" else value
    return filled


def shown_config(
    path: Path | None, steps: int, nodes: int, ranks_per_node: int, gpus: bool
) -> dict[str, Any]:
    """What the manual recommends for a slow link, with CPU-Adam.

    Each top-level key of a user's file replaces the demo's.
    """
    schedule = {"warmup_num_steps": max(1, steps // 10), "total_num_steps": max(3, steps)}
    config: dict[str, Any] = {
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": _LEARNING_RATE, "betas": [0.9, 0.95]}},
        "scheduler": {"type": "WarmupCosineLR", "params": {**schedule, "warmup_type": "linear"}},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "cpu"},
            "zero_quantized_gradients": True,
            "zeropp_loco_param": {"err_beta": 0.8, "reset_T": 1024},
        },
    }
    automatic = {"lr": _LEARNING_RATE, "warmup_max_lr": _LEARNING_RATE, **schedule}
    theirs = {} if path is None else _fill_auto(read_config(path), automatic)
    if nodes > 1 and "zero_optimization" not in theirs:  # deltas need a replica in each node
        config["zeropp"] = {"weight_delta_bits": 4, "cross_node_every": "step"}
    config |= theirs
    if not {"train_batch_size", "train_micro_batch_size_per_gpu"} & config.keys():
        config["train_micro_batch_size_per_gpu"] = _MICRO_BATCH
    if not any(config.get(key) for key in ("fp16", "bf16", "bfloat16")):
        config["bf16"] = {"enabled": gpus or _cpu_has_fast_bf16()}
    if isinstance(config.setdefault("zeropp", {}), dict):
        config["zeropp"].setdefault("ranks_per_node", ranks_per_node)
    return config


def exact_twin(config: dict[str, Any]) -> dict[str, Any]:
    exact = copy.deepcopy(config)
    for block, keys in _LOSSY.items():
        if isinstance(exact.get(block), dict):
            exact[block] = {key: value for key, value in exact[block].items() if key not in keys}
    return exact
