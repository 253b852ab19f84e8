"""`save_pretrained` of transformers and PEFT, for a model whose weights are spread over ranks.

Both run on every rank, and copy some tensors of the state dict before rank 0 writes it. Copying a
stage-3 weight gathers it, so either all ranks must copy all that is saved, or no rank any.
"""

import functools
import sys
from typing import Any

import torch.distributed as dist

from zeropp.errors import UsageError
from zeropp.integrations import consolidated
from zeropp.integrations.wrapping import wrap
from zeropp.state.parameter import is_absent, is_released


def apply() -> None:
    """To those of the two that have been imported, as the model's own has by now."""
    for name in ("transformers.modeling_utils", "peft.peft_model"):
        if name in sys.modules:
            _apply_to(sys.modules[name])


@functools.cache
def _apply_to(module: Any) -> None:
    if module.__name__ == "peft.peft_model":
        wrap(module.PeftModel, "save_pretrained", _leave_to_the_rank_with_weights)
        wrap(module.PeftModel, "save_pretrained", _from_consolidated_weights)
        wrap(module, "get_peft_model_state_dict", _with_values)
    else:
        wrap(module.PreTrainedModel, "save_pretrained", _leave_to_the_rank_with_weights)


def _from_consolidated_weights(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if "state_dict" not in kwargs and consolidated.is_current(model) and dist.get_world_size() > 1:
        state = consolidated.state_of(model)
        if state is None and dist.get_rank() == 0:
            raise UsageError(
                "After _consolidated_16bit_state_dict, rank 0 saves the adapter from its result, "
                "which the script has dropped. Keep it until save_pretrained has returned."
            )
        kwargs["state_dict"] = state and dict(state)
    return original(model, *args, **kwargs)


def _leave_to_the_rank_with_weights(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """`state_dict=accelerator.get_state_dict(model)` is None on all ranks but the first."""
    given_none = "state_dict" in kwargs and kwargs["state_dict"] is None
    if given_none and any(map(is_released, model.parameters())) and dist.get_world_size() > 1:
        if dist.get_rank() == 0:
            raise UsageError(
                "save_pretrained got state_dict=None for a stage-3 model. On every rank, pass "
                "state_dict=accelerator.get_state_dict(model), or leave the argument out."
            )
        return None
    return original(model, *args, **kwargs)


def _with_values(original: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """PEFT takes empty tensors for aliases of one, and would copy all but the first."""
    state = original(*args, **kwargs)
    return {name: value.clone() if is_absent(value) else value for name, value in state.items()}
