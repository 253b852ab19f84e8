"""The models of the step benchmarks, and each library set up to train them as fast as it can.

A contender takes a model and returns `backward(batch)` and `update()`. All do the same work:
AdamW unless they name Muon, with gradients averaged over the ranks and clipped to norm 1.
"""

from functools import partial

import torch
from link_modes import MODES
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from zeropp import CombinedOptimizer, initialize
from zeropp.cli.demo_model import GPT
from zeropp.plan.matrices import hidden_matrices

LEARNING_RATE = 1e-4
CONFIG = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0}
ADAMW = {"optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": 0.01}}}
MUON = {"optimizer": ADAMW["optimizer"] | {"type": "Muon"}}


def transformer(layers, width, tokens=128):
    """A model that returns its loss, and this rank's batch."""
    return GPT(layers, width, width // 64, tokens), torch.randint(256, (2, 1, tokens)).unbind()


class SmallTensors(nn.Module):
    """Blocks of 20 tensors, each of at most 4,096 values."""

    def __init__(self, tensors, width=64):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(*(nn.Linear(width, width) for _ in range(10)))
            for _ in range(tensors // 20)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + 0.1 * block(x)
        return x.square().mean()


def small_tensors(tensors):
    return SmallTensors(tensors), [torch.randn(8, 64)]


def _backward_of(model):
    return lambda batch: model(*batch).backward()


def _adamw(model):
    return torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)


def _torch_muon(model):
    hidden = hidden_matrices(model)
    matrices, others = (
        [p for p in model.parameters() if (p in hidden) is use] for use in (True, False)
    )
    adamw = torch.optim.AdamW(others, LEARNING_RATE, fused=True)
    return CombinedOptimizer([torch.optim.Muon(matrices, LEARNING_RATE, 0.01), adamw])


def _torch_update(model, build=_adamw):
    parameters, optimizer = list(model.parameters()), build(model)

    def update():
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return update


def compute_alone(model):
    return _backward_of(model), model.zero_grad


def unsharded(model, dtype=None):
    model.to(dtype)
    return _backward_of(model), _torch_update(model)


def ddp(model, compress=False, optimizer=_adamw):
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if compress:
        wrapped.register_comm_hook(None, fp16_compress_hook)
    return _backward_of(wrapped), _torch_update(model, optimizer)


def with_power_sgd(model):
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=1024)
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
    wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return wrapped, state


def power_sgd(model):
    wrapped, _ = with_power_sgd(model)
    return _backward_of(wrapped), _torch_update(model)


def fsdp2(model, reshard=True, dtype=None):
    device = next(model.parameters()).device
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    shard = partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    for block in model.blocks:
        shard(block, reshard_after_forward=reshard)
    shard(model, reshard_after_forward=False)
    return _backward_of(model), _torch_update(model)


def _engine_calls(engine):
    return lambda batch: engine.backward(engine(*batch)), engine.step


def deepspeed(model, stage, cpu_adam=False, config=None, **zero):
    import deepspeed as peer

    # Its default bucket, 5e8 elements, is allocated afresh every step and costs a third more time.
    zero = {"stage": stage, "reduce_bucket_size": 4_000_000, "overlap_comm": True} | zero
    config = CONFIG | (config or {}) | {"zero_optimization": zero}
    if "optimizer" in config:
        optimizer = None
    elif cpu_adam:
        optimizer = peer.ops.adam.DeepSpeedCPUAdam(model.parameters(), LEARNING_RATE)
    else:
        optimizer = _adamw(model)
    return _engine_calls(
        peer.initialize(None, model, optimizer, model.parameters(), config=config)[0]
    )


def ours(model, stage, mode="exact", config=None, optimizer=lambda model: None, **zero):
    # An overlapped step would end in the next contender's turn.
    settings = MODES[mode].config(stage, ranks_per_node=None, overlap_step=False)
    config = CONFIG | ADAMW | (config or {}) | settings
    config["zero_optimization"] |= zero
    return _engine_calls(initialize(model=model, optimizer=optimizer(model), config=config)[0])


def ours_clipping_in_the_loop(model, stage):
    backward, step = ours(model, stage, config={"gradient_clipping": 0})
    parameters = list(model.parameters())

    def update():
        nn.utils.clip_grad_norm_(parameters, 1.0)
        step()

    return backward, update


OFFLOAD = {"config": {"bf16": {"enabled": True}}, "offload_optimizer": {"device": "cpu"}}

CONTENDERS = {
    "forward and backward alone": compute_alone,
    "one process": unsharded,
    "DDP": ddp,
    "DDP, fp16 hook": partial(ddp, compress=True),
    "FSDP2": fsdp2,
    "FSDP2, no resharding": partial(fsdp2, reshard=False),
    "DeepSpeed 2": partial(deepspeed, stage=2),
    "DeepSpeed 3": partial(deepspeed, stage=3),
    "DeepSpeed 3, persistent": partial(
        deepspeed, stage=3, stage3_param_persistence_threshold=10**9
    ),
    "DeepSpeed 2, offload": partial(deepspeed, stage=2, cpu_adam=True, **OFFLOAD),
    "DeepSpeed 3, offload": partial(deepspeed, stage=3, cpu_adam=True, **OFFLOAD),
    "zeropp 2": partial(ours, stage=2),
    "zeropp 3": partial(ours, stage=3),
    "zeropp 2, clip_grad_norm_": partial(ours_clipping_in_the_loop, stage=2),
    "zeropp 3, clip_grad_norm_": partial(ours_clipping_in_the_loop, stage=3),
    "zeropp 2, offload": partial(ours, stage=2, **OFFLOAD),
    "zeropp 3, offload": partial(ours, stage=3, **OFFLOAD),
    "zeropp 2, LoCo and deltas": partial(ours, stage=2, mode="g4-loco-d4"),
    "zeropp 3, ZeRO++ and LoCo": partial(ours, stage=3, mode="zeropp-loco"),
    "zeropp 3, LoCo and deltas": partial(ours, stage=3, mode="g4-loco-d4"),
    "zeropp 2, local steps": partial(ours, stage=2, mode="local-2"),
    "DDP, PowerSGD hook": power_sgd,
    "DDP, torch's Muon": partial(ddp, optimizer=_torch_muon),
    "zeropp 3, torch's Muon": partial(ours, stage=3, optimizer=_torch_muon),
    "zeropp 3, Muon": partial(ours, stage=3, config=MUON),
    "DeepSpeed 2, Muon": partial(deepspeed, stage=2, config=MUON),
    "DeepSpeed 3, Muon": partial(deepspeed, stage=3, config=MUON, reduce_scatter=False),
}
