"""Where bf16 delta replicas are after 1,000 steps too small for bf16 to hold.

    torchrun --standalone --nproc-per-node 4 replica_drift.py

Exits with an error if ranks differ, or if a replica is more than 1.1 times as far (RMS) from the
fp32 masters as the masters rounded to bf16 are.
"""

import sys

import torch
import torch.distributed as dist
from link_modes import Mode
from torch import nn

import zeropp
from zeropp.utils import safe_get_full_fp32_param

STEPS = 1000
LIMIT = 1.1


def flatten(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def drift(bits):
    torch.manual_seed(0)
    config = Mode(delta_bits=bits).config(stage=2, ranks_per_node=dist.get_world_size() // 2) | {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
    }
    model = nn.Sequential(nn.Linear(31, 67), nn.LayerNorm(67), nn.GELU(), nn.Linear(67, 31))
    engine, *_ = zeropp.initialize(model=model, config=config)
    first = flatten(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    for inputs in torch.randn(STEPS, 4, 31, dtype=torch.bfloat16):
        engine.backward((engine(inputs) - inputs).square().mean())
        engine.step()

    # At stage 2 the parameters are the replica.
    replica = flatten(model.parameters())
    master = flatten(map(safe_get_full_fp32_param, model.parameters()))
    engine.destroy()
    replicas = [torch.empty_like(replica.view(torch.uint8)) for _ in range(dist.get_world_size())]
    dist.all_gather(replicas, replica.view(torch.uint8))
    identical = all(torch.equal(other, replicas[0]) for other in replicas)
    rounding = (master.bfloat16() - master).norm()
    return identical, (replica - master).norm() / rounding, (first - master).norm() / rounding


def main():
    zeropp.init_distributed()
    passed = True
    for bits in (4, 3, 2):
        identical, distance, unmoved = drift(bits)
        passed &= identical and bool(distance <= LIMIT)
        if dist.get_rank() == 0:
            print(
                f"{bits} bits: identical on all ranks: {identical}; distance {distance:.4f} times "
                f"plain rounding's (a replica that never moved: {unmoved:.1f})",
                flush=True,
            )
    dist.destroy_process_group()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
