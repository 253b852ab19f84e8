"""What one engine holds of a rank's memory right now. Only sizes are read, so nothing waits."""

from collections import Counter

import torch
from torch import nn

from zeropp.monitor.stores import stores_by_kind
from zeropp.params.engine_manager import EngineManager
from zeropp.training.unit import UnitState

WEIGHTS, GRADIENTS, STATE = "weights", "gradients", "optimizer state and masters"
GATHERED, BUFFERS, OFFLOADED = "gathered units", "buffers", "offloaded activations"


def holdings(manager: EngineManager, on_host: bool) -> Counter[str]:
    """Return the bytes of each kind, on the host or else on the GPU."""
    model = manager.runtime.model
    stores = stores_by_kind(model, manager.stepper)

    def is_here(device: torch.device) -> bool:
        return device.type != "meta" and (device.type == "cpu") == on_host

    def add_up(kind: str) -> int:
        return sum(each.nbytes for each in stores[kind] if not each.disk and is_here(each.device))

    buffers = (buffer for buffer in model.module.buffers() if is_here(buffer.device))
    held = Counter(
        {
            WEIGHTS: add_up("weights"),
            GRADIENTS: add_up("gradients"),
            STATE: add_up("masters") + add_up("optimizer"),
            GATHERED: 0,
            BUFFERS: sum(buffer.numel() * buffer.element_size() for buffer in buffers),
        }
    )
    if on_host and manager.offloader and not model.policy.activations_place.disk:
        held[OFFLOADED] = manager.offloader.arena.nbytes
    if not is_here(model.mesh.world.device):
        return held

    held[WEIGHTS] += model.whole_bytes
    for each in model.gradients:
        held[GRADIENTS] += sum(grad.nbytes for grad in each.arrived.values())
        held[BUFFERS] += sum(error.nbytes for error in each.reducer.errors.values())
    for unit in model.units:
        for bucket in unit.buckets:
            held[GATHERED] += sum(whole.nbytes for whole in bucket.pinned.values())
            is_gathered = unit.state not in (UnitState.RELEASED, UnitState.PINNED)
            if is_gathered and not bucket.gathers_in_place:
                held[GATHERED] += bucket.plan.used_numel * bucket.dtype.itemsize
    return held


def plain_weights_on_host(module: nn.Module) -> int:
    """Return the bytes of the weights that no engine and no `zero.Init` has sharded."""
    plain = (param for param in module.parameters() if type(param) is nn.Parameter)
    return sum(param.numel() * param.element_size() for param in plain if param.is_cpu)
