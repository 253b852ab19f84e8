"""Writes fixtures/deepspeed with the real DeepSpeed, and what it says they hold.

DS_ACCELERATOR=cpu torchrun --standalone --nproc-per-node 2 make_deepspeed_fixtures.py
"""

import argparse
import json
import shutil
from pathlib import Path

import deepspeed
import numpy as np
import tiny
import torch
from deepspeed.utils import safe_get_full_fp32_param
from safetensors.torch import save_file

BF16 = {"bf16": {"enabled": True}}
SPLIT = {"sub_group_size": 40, "stage3_param_persistence_threshold": 0}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
CASES = {
    "stage1": tiny.config(1),
    "stage2": tiny.config(2, {"round_robin_gradients": True}),
    "stage2-aligned": tiny.config(2, {"parameter_alignment": True, **OFFLOAD}),
    "stage3": tiny.config(3, SPLIT),
    "stage1-bf16": tiny.config(1, **BF16, data_types={"grad_accum_dtype": "fp32"}),
    "stage2-elastic": tiny.config(2, {"elastic_checkpoint": True}, **BF16),
    "stage2-fp16": tiny.config(2, fp16={"enabled": True, "initial_scale_power": 7}),
    "stage3-bf16": tiny.config(3, **BF16),
    "stage3-no-frozen": tiny.config(3),
}


def contents(model):
    found = {name: buffer.clone() for name, buffer in model.named_buffers()}
    for name, param in model.named_parameters(remove_duplicate=False):
        # Only where it is needed: under round_robin_gradients the getter mixes parameters up.
        if param.requires_grad and param.dtype != torch.float32:
            found[name] = safe_get_full_fp32_param(param).clone()
        else:
            with deepspeed.zero.GatheredParameters(param):
                found[name] = param.detach().clone()
    return found


def write(folder, config):
    model = tiny.Tiny()
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=tiny.groups(model), config=config
    )
    tiny.train(engine, range(3))
    client_state = {
        "epoch": 7,
        "best": np.float64(0.25),
        "seen": np.arange(3, dtype=np.uint32),
        "grid": torch.arange(6).reshape(2, 3).t(),
        "args": argparse.Namespace(lr=0.02),
    }
    engine.save_checkpoint(
        folder, client_state=client_state, exclude_frozen_parameters="no-frozen" in folder.name
    )
    expected = contents(model)
    losses = tiny.train(engine, range(3, 9))
    if engine.global_rank == 0:
        for script in folder.glob("*.py"):  # DeepSpeed's own converters
            script.unlink()
        save_file(expected, folder / "expected.safetensors", {"losses": json.dumps(losses)})


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # slow on most CPUs, but it runs
    for case, settings in CASES.items():
        target = Path(__file__).parent / "fixtures" / "deepspeed" / case
        if torch.distributed.get_rank() == 0:
            shutil.rmtree(target, ignore_errors=True)
        torch.distributed.barrier()
        write(target, settings)
