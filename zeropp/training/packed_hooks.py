"""Hooks on the layers that have packed weights, which do things that plain layers do not."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from zeropp import log, torch_private
from zeropp.plan import packed
from zeropp.training.hooks import Attribute, Hook, keep_out_of_copies
from zeropp.training.runtime import Runtime
from zeropp.training.saved_tensors import hook_contexts

_REAL_BIAS = "_zeropp_bias"
_MAY_REPACK = "support_avx512bf16_for_cpu"


def hook_packed_layers(runtime: Runtime) -> list[Hook]:
    """Hook the layers of bitsandbytes, and at stage 3 every layer that has a packed weight."""
    model = runtime.model
    return [
        hook
        for module in model.module.modules()
        if not isinstance(module, torch.jit.ScriptModule)  # which takes no hooks, and needs none
        and not all(map(packed.is_plain, module.parameters(recurse=False)))
        for hook in _hook_layer(runtime, module)
    ]


def _hook_layer(runtime: Runtime, layer: nn.Module) -> Iterator[Hook]:
    own = dict(layer.named_parameters(recurse=False))
    if own.get("bias") in runtime.model.homes and any(map(packed.is_bitsandbytes, own.values())):
        yield layer.register_forward_pre_hook(_swap_in_bias_view)
        yield layer.register_forward_hook(_restore_bias, prepend=True, always_call=True)
    if getattr(layer, _MAY_REPACK, False) and runtime.model.policy.device.type == "cpu":
        yield _prevent_repacking(layer)
    if runtime.model.policy.resident:
        return

    @torch.compiler.disable
    def after(called: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if called is layer:  # and not a deep copy of it, which shares this function
            hook_contexts(runtime, (args, kwargs), output)

    yield keep_out_of_copies(layer)
    # Prepended: if the layer is a unit's module, the unit's hook ends the call that `after` needs.
    yield layer.register_forward_hook(after, prepend=True, with_kwargs=True)


def _swap_in_bias_view(layer: nn.Module, args: Any) -> None:
    """Replace the layer's bias, for one call, by a view through which gradients pass.

    bitsandbytes casts the bias by assigning to its `.data`, which would take it out of its bucket.
    """
    table = torch_private.registries(layer)[0]
    bias = vars(layer)[_REAL_BIAS] = table["bias"]
    table["bias"] = bias.view_as(bias)


def _restore_bias(layer: nn.Module, args: Any, output: Any) -> None:
    if _REAL_BIAS in vars(layer):  # not if an earlier hook has raised
        torch_private.registries(layer)[0]["bias"] = vars(layer).pop(_REAL_BIAS)


def _prevent_repacking(layer: nn.Module) -> Hook:
    """In evaluation on some CPUs, a 4-bit layer gives its weight and scales another shape.

    That rounds the scales to bf16 for good, so training would go on with another model, and its
    checkpoint would fit no freshly quantized one. At stage 3 the shapes are also the bucket's.
    """
    log.warn_once(
        "bitsandbytes' AVX-512 kernel for inference repacks 4-bit weights and rounds their "
        "scales for good, so evaluation takes the slower path that training does. To use that "
        "kernel, load the trained weights into a model that no engine has."
    )
    return Attribute(layer, _MAY_REPACK, False)
