"""Opening an `Offloader`'s saved-tensor hooks: around a model's calls, or around a `with` block."""

import contextlib
import functools
from typing import Any

import torch
from torch import nn

from zeropp import log, torch_private
from zeropp.comm.bootstrap import local_device
from zeropp.plan.policy import choose_place
from zeropp.training import hooks
from zeropp.training.activations import Census, Offloader, is_offloader
from zeropp.training.model import ShardedModel
from zeropp.training.saved_tensors import hooks_beneath_stage_3

_MOST_OF_ONE_OPERATION = 7  # saved tensors, as of fused attention. More are a compiled graph's.


def _may_open() -> bool:
    """Ours would hide any hooks that are open already, such as a recompute's."""
    if not torch.is_grad_enabled() or torch_private.autograd_is_running() or torch.jit.is_tracing():
        return False
    return torch_private.saved_tensor_hooks_allowed() and hooks_beneath_stage_3() is None


def hook_activations(model: ShardedModel, offloader: Offloader) -> list[hooks.Hook]:
    """Offload what is saved during the outermost call of any of the model's modules.

    Call it after `hook_units`, so that stage 3 opens its hooks inside these.
    """
    context, opener = offloader.hooks(), [0]
    pair = context.pack_hook, context.unpack_hook

    @torch.compiler.disable
    def enter(called: nn.Module, *_: Any) -> None:
        if _may_open():
            opener[0], offloader.census = id(called), Census()
            context.__enter__()
        elif called is model.module:
            _say_if_displaced(called)

    @torch.compiler.disable
    def leave(called: nn.Module, *_: Any) -> None:
        if not opener[0] or torch_private.autograd_is_running():
            return
        # Ctrl-C skips this hook. The module's next call then finds the pair open, and closes it.
        if opener[0] == id(called) and hooks_beneath_stage_3() == pair:
            opener[0] = 0
            context.__exit__()
            if called is model.module:
                _say_if_one_graph(called, offloader.census)
        offloader.send_idle()  # such as the module's local variables

    added: list[hooks.Hook] = []
    modules = [model.module, *(module for _, module in hooks.hookable_entries(model))]
    for module in dict.fromkeys(modules):
        # Inside a compiled model the pair is open already, and a hook would break the graph.
        wrap = hooks.unless_traced if module is not model.module else lambda hook: hook
        before, after = (hooks.ours(wrap(hook)) for hook in (enter, leave))
        if not isinstance(module, torch.jit.ScriptModule):
            added.append(hooks.keep_out_of_copies(module))
        # A ScriptModule's own `register_forward_hook` raises, but it calls hooks added this way.
        added.append(nn.Module.register_forward_pre_hook(module, before, prepend=True))
        added.append(nn.Module.register_forward_hook(module, after, always_call=True))
    return added


def _say_if_displaced(root: nn.Module) -> None:
    theirs = hooks_beneath_stage_3()
    is_forward = torch.is_grad_enabled() and not torch_private.autograd_is_running()
    if is_forward and theirs is not None and not is_offloader(theirs):
        log.warn_once(
            f"offload_activations does nothing while {type(root).__name__} runs under other "
            "saved-tensor hooks, such as those of save_on_cpu, of TRL's activation_offloading, or "
            "of a checkpoint around the whole model. Leave one of the two out."
        )


def _say_if_one_graph(root: nn.Module, census: Census) -> None:
    if census.most_by_one_node > max(census.total / 2, _MOST_OF_ONE_OPERATION):
        log.warn_once(
            f"offload_activations saves little or no memory, as most of {type(root).__name__} is "
            "one compiled graph, whose activations cannot move until it has made them all. Compile "
            "its blocks one by one, as engine.compile() does, and not the whole by torch.compile."
        )


def offloading_to_host(pin_memory: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Offload what is saved inside the block, unless an engine or another block already does."""
    offloader = _host_offloader(local_device(), pin_memory)
    if offloader is None or torch.compiler.is_dynamo_compiling() or not _may_open():
        return contextlib.nullcontext()
    return offloader.hooks()


@functools.cache
def _host_offloader(device: torch.device, pin_memory: bool) -> Offloader | None:
    place = choose_place(device, "cpu", pin_memory)
    return Offloader(device, place) if place.offloaded else None
