"""Settings and a model for the tests of ranks that read alone."""

import copy

import oracle
import torch
from oracle import LOCO, Stack, config
from staging import CPU, separate_host_memory
from torch import nn

BF16 = {"bf16": {"enabled": True}}
NODES = {"ranks_per_node": 2}
HPZ = {"zero_hpz_partition_size": 2}
QUANTIZED = {"zero_quantized_weights": True, "zero_quantized_nontrainable_weights": True}
NVME = {"device": "nvme"}
DELTAS = NODES | {"weight_delta_bits": 4}
MODES = {  # ranks, and settings
    "plain": (3, config(3)),
    "bf16": (3, config(3, **BF16)),
    "quantized": (3, config(3, zero=QUANTIZED, **BF16)),
    "offload": (3, config(3, zero={"offload_param": CPU, "offload_optimizer": CPU}, **BF16)),
    "NVMe": (3, config(3, zero={"offload_param": NVME, "offload_optimizer": NVME}, **BF16)),
    "two hops": (4, config(3, zeropp=NODES, **BF16)),
    "hpZ": (4, config(3, zero=HPZ, **BF16)),
    "ZeRO++": (4, config(3, zero=HPZ | QUANTIZED | LOCO, zeropp=NODES, **BF16)),
    "deltas": (4, config(3, zeropp=DELTAS, **BF16)),
    "offloaded deltas": (4, config(3, zero={"offload_optimizer": CPU}, zeropp=DELTAS, **BF16)),
    "hybrid": (4, config(3, zeropp={"shard_size": 2})),
}


class Mixed(Stack):
    """Tied, frozen, empty and packed weights."""

    def __init__(self):
        super().__init__()
        self.head.weight = self.embed.weight
        self.blocks[1].up.requires_grad_(False)
        self.blocks[2].nothing = nn.Parameter(torch.zeros(0, 3), requires_grad=False)
        self.blocks[0].codes = nn.Parameter(torch.randint(99, (300,)).short(), requires_grad=False)


def start(settings, folder, optimizer=oracle.adamw, make=Mixed, **more):
    settings = copy.deepcopy(settings)
    for block in settings["zero_optimization"].values():
        if block == NVME:
            block["nvme_path"] = str(folder)
    with separate_host_memory():
        return oracle.start(make, settings, optimizer, **more)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
