"""Taking in a model's packed weights (Note [Packed weights]), and saying what stays whole."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from zeropp import log, torch_private
from zeropp.comm.mesh import Mesh
from zeropp.plan import packed
from zeropp.state import managers, parameter
from zeropp.training.adoption import replicate

_FEW_BUFFER_BYTES = 2**20  # most models have some small buffers, which are not worth a message
_MANY_BYTES = 2**26


def take_in(name: str, param: nn.Parameter, owner: nn.Module, mesh: Mesh, shards: bool) -> None:
    """Prepare a packed weight of the module `owner` for the engine. Collective.

    If the engine `shards` weights (stage 3), the parts that can be sharded become parameters. The
    parts that stay whole get rank 0's values.
    """
    device = mesh.world.device
    if packed.awaits_quantizing(param):
        param.data = param.data.cpu()  # an 8-bit weight is quantized only as it leaves the host
        param.to(device)
    if torch_private.is_wrapper(param) and param.device != device:
        moved = param.to(device)
        param.data = moved  # which moves the wrapper, but not what it holds
        vars(param).update(vars(moved))
    _undo_repacking(param, owner)
    drop_aliases(param, owner)
    if shards:
        make_parameters(param)
    for part in packed.parts(param):
        if part.why_whole or not shards:
            make_whole(part.tensor)
            replicate(name + part.suffix, part.tensor, mesh)
    if not shards:
        restore_alias(owner)


def _undo_repacking(param: nn.Parameter, owner: nn.Module) -> None:
    """An evaluation on some CPUs leaves a 4-bit weight in a layout that only inference can use."""
    state: Any = getattr(param, "quant_state", None)
    if not getattr(state, "packing_format_for_cpu", False):
        return
    # bitsandbytes undoes that for a state dict. But it would quantize the scales again in the
    # weight's dtype, and it leaves those that are not quantized transposed.
    dtype, state.original_dtype = state.original_dtype, torch.float32
    owner.state_dict()
    state.dtype = dtype
    if state.absmax.dim() == 2:
        state.absmax = state.absmax.T.reshape(-1).float()


def ready_for_release(param: nn.Parameter, owner: nn.Module) -> dict[Any, str]:
    """Before `initialize`: return the parts that can be sharded now, with their name suffixes."""
    # Two kinds must wait for `initialize`: a weight that is not quantized yet, and a wrapper, which
    # uses its parts below `__torch_function__`, where a released part cannot ask for its values.
    if packed.awaits_quantizing(param) or torch_private.is_wrapper(param):
        return {}
    drop_aliases(param, owner)
    make_parameters(param)
    parts = (part for part in packed.parts(param) if not part.why_whole)
    return {part.tensor: part.suffix for part in parts if not managers.manager_of(part.tensor)}


def drop_aliases(param: Any, owner: nn.Module) -> None:
    """bitsandbytes' 8-bit layers compute with `CB`, a second tensor over the weight's memory.

    It would keep the whole weight alive, so replace it by a property that reads the weight's data.
    The first forward would also move the scales from the weight to the layer, so give them to both.
    """
    if not (packed.is_bitsandbytes(param) and hasattr(param, "CB")):
        return
    param.CB = None
    state: Any = getattr(owner, "state", None)
    if hasattr(state, "SCB"):
        state.SCB = param.SCB = state.SCB if param.SCB is None else param.SCB
        vars(state).update(CB=None, layer_parameters=torch_private.registries(owner)[0])
        if not hasattr(state, "with_alias"):
            state.__class__ = _without_alias(state.__class__)


@functools.cache
def _without_alias(state_class: type) -> type:
    # Not the weight itself, whose `to` takes fewer arguments than backward gives it.
    data = property(lambda state: state.layer_parameters["weight"].data, lambda state, _: None)
    return type(state_class.__name__, (state_class,), {"CB": data, "with_alias": state_class})


def restore_alias(owner: nn.Module) -> None:
    """Undo `drop_aliases` once the weight is whole: the original state class can be pickled."""
    state: Any = getattr(owner, "state", None)
    if hasattr(state, "with_alias"):
        state.__class__ = state.with_alias
        state.CB = vars(state).pop("layer_parameters")["weight"].data


def make_parameters(param: nn.Parameter) -> None:
    """Only a parameter can be released, so each part that is to be sharded becomes one."""
    for part in packed.parts(param):
        if not part.why_whole and not isinstance(part.tensor, nn.Parameter):
            setattr(part.holder, part.attribute, nn.Parameter(part.tensor, requires_grad=False))


def make_whole(part: Any) -> None:
    """Unshard `part`, if `Init`, a loader or an earlier stage-3 engine has sharded it."""
    if manager := managers.manager_of(part):
        parameter.bind(part, manager.hand_over(part).clone())
        parameter.unmark(part)
        managers.drop_manager(part)


def say_whole(size: int, rest: str) -> None:
    say = log.warn if size >= _MANY_BYTES else log.info  # Trainer shows only warnings
    say(f"{size:,} bytes stay whole {rest}.")


def report_whole(module: nn.Module) -> None:
    """At stage 3, log the packed weights' parts and the buffers that stay whole on every rank."""
    whole: dict[str, dict[str, int]] = defaultdict(dict)
    for name, param in module.named_parameters():
        for part in packed.parts(param):
            if part.why_whole:
                whole[part.why_whole][name + part.suffix] = part.nbytes
    buffers = {name: b.nbytes for name, b in module.named_buffers() if b.layout == torch.strided}
    if sum(buffers.values()) > _FEW_BUFFER_BYTES:
        whole["buffers: to shard one, make it a parameter with requires_grad=False"] = buffers
    for why, sizes in whole.items():
        largest = sorted(sizes, key=lambda name: -sizes[name])
        listed = ", ".join(f"{name} ({sizes[name]:,})" for name in largest[:3])
        listed += f" and {len(sizes) - 3} more" * (len(sizes) > 3)
        say_whole(sum(sizes.values()), f"on every rank ({why}): {listed}")
    if any(map(torch_private.is_wrapper, module.parameters())):
        log.info(
            "Most of torchao's layers keep a dequantized copy of their weight from forward to "
            "backward, which is whole on every rank. Gradient checkpointing avoids that."
        )
