"""Undoing what transformers does to keep ranks in lockstep for DeepSpeed's stage 3.

Here ranks may differ (Note [Ranks that differ]), so a model behaves as it does under DDP.
"""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any
from unittest import mock

from torch import nn

from zeropp.comm.collective import Action
from zeropp.integrations.wrapping import wrap
from zeropp.params.engine_manager import GatheringManager
from zeropp.state.managers import manager_of

_IS_STAGE_3 = "is_deepspeed_zero3_enabled"
_ORDER = 2  # above an offer, which a rank that stands in may still be making: see `Mesh.together`


def adapt_generation(generation: ModuleType) -> None:
    wrap(generation.GenerationMixin, "_has_unfinished_sequences", _goes_on)


def _goes_on(
    original: Any, model: nn.Module, this_peer_finished: bool, synced_gpus: bool, device: Any
) -> bool:
    """`synced_gpus` has an all-reduce before each token, which would hang a rank that is alone.

    If all ranks generate, those that have finished still join the gathers, which are quicker than
    pulls. They do not run the model as `synced_gpus` has them do, since that overruns their caches.
    """
    generation = sys.modules["transformers.generation.utils"]
    if synced_gpus and not generation.is_fsdp_managed_module(model):
        sharded = (param for param in model.parameters() if hasattr(param, "ds_id"))
        if manager := next(map(manager_of, sharded), None):
            runtime = manager.runtime if isinstance(manager, GatheringManager) else None
            while manager.mesh.together(Action.GENERATE(), _ORDER, not this_peer_finished):
                if not (this_peer_finished and runtime and runtime.stand_in(model)):
                    return True
            return not this_peer_finished
        synced_gpus = not getattr(generation, _IS_STAGE_3)()  # which is about another model
    return bool(original(model, this_peer_finished, synced_gpus, device))


def restore_layer_drop() -> None:
    """At stage 3, speech models such as wav2vec2 run the layers that LayerDrop should skip."""
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.models.") and _IS_STAGE_3 in vars(module):
            _restore_layer_drop_in(module)


@functools.cache
def _restore_layer_drop_in(module: ModuleType) -> None:
    def as_under_ddp(original: Any, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(module, _IS_STAGE_3, lambda: False):
            return original(*args, **kwargs)

    for each in vars(module).values():
        is_layer = (
            isinstance(each, type) and issubclass(each, nn.Module) and "forward" in vars(each)
        )
        if is_layer and "synced_gpus" in inspect.unwrap(each.forward).__code__.co_varnames:
            wrap(each, "forward", as_under_ddp)
