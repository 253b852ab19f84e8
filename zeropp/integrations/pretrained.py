"""`save_pretrained` of transformers and PEFT, for a model whose weights are spread over ranks.

Only the rank that writes reads the tensors. A stage-3 weight is read much faster by all ranks than
by one, so what will be saved is gathered first, into host memory, by all that make the call.
"""

import importlib
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor, nn

from zeropp.comm.bootstrap import is_first_rank
from zeropp.integrations.wrapping import wrap
from zeropp.params.loaded import make_whole
from zeropp.state.parameter import is_absent, is_released
from zeropp.state.sharded import on_host


def adapt_transformers(modeling: Any) -> None:
    wrap(modeling.PreTrainedModel, "save_pretrained", _gather_for_the_writer)
    wrap(modeling.PreTrainedModel, "save_pretrained", _leave_to_the_rank_with_weights)


def adapt_peft(module: Any) -> None:
    wrap(module.PeftModel, "save_pretrained", _leave_to_the_rank_with_weights)
    wrap(module, "get_peft_model_state_dict", _with_values)


def _leave_to_the_rank_with_weights(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """`state_dict=accelerator.get_state_dict(model)` is None on all ranks but the first."""
    given_none = "state_dict" in kwargs and kwargs["state_dict"] is None
    if given_none and any(map(is_released, model.parameters())) and not is_first_rank():
        return None
    return original(model, *args, **kwargs)


def _gather_for_the_writer(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    make_whole(model)
    if not any(map(is_released, model.parameters())):
        return original(model, *args, **kwargs)
    state = kwargs.pop("state_dict", None)
    state = dict(model.state_dict() if state is None else state)
    has_adapter = getattr(model, "_hf_peft_config_loaded", False)  # then only that is saved
    saved = model.get_adapter_state_dict(state_dict=state) if has_adapter else state
    # By parameter, so that tied weights stay one tensor, which is how transformers knows them.
    absent = {id(value.source): value for value in saved.values() if is_absent(value)}
    if absent and not kwargs.get("is_main_process", is_first_rank()):
        for value in absent.values():
            on_host(value)
        return None
    wholes = {key: on_host(value) for key, value in absent.items()}
    state |= {n: wholes.get(id(v.source), v) for n, v in state.items() if is_absent(v)}
    # Not as an argument, which is ignored if the model is quantized.
    with mock.patch.object(model, "state_dict", lambda *_, **__: dict(state)):
        return original(model, *args, **kwargs)


def save_whole_adapters(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `Trainer.save_model`, which gathers what is trained and has rank 0 save alone.

    PEFT saves more: embeddings that were resized, adapters that are frozen, and the output of a
    prompt's encoder.
    """
    model, peft = trainer.model, sys.modules.get("peft")
    if not (
        peft and isinstance(model, peft.PeftModel) and any(map(is_released, model.parameters()))
    ):
        return original(trainer, *args, **kwargs)
    state, save = model.state_dict(), model.save_pretrained
    adapters = {
        name: peft.get_peft_model_state_dict(model, state_dict=state, adapter_name=name)
        for name in model.peft_config
    }
    prompts = {name: adapter.get("prompt_embeddings") for name, adapter in adapters.items()}
    wholes = _gather_adapters(model, *adapters.values())
    more = {n: wholes[v.source] for n, v in state.items() if is_absent(v) and v.source in wholes}

    def save_pretrained(*args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
        # Only rank 0 is given any, but with `save_on_each_node` every node's first rank writes.
        return save(*args, state_dict=state | more | (state_dict or {}), **kwargs)

    ours = {"save_pretrained": save_pretrained, "get_prompt_embedding_to_save": prompts.get}
    with mock.patch.dict(vars(model), ours):
        return original(trainer, *args, **kwargs)


def load_saved_embeddings(
    original: Any, engine: Any, checkpoint_path: str, *args: Any, **kwargs: Any
) -> None:
    """Around `deepspeed_load_checkpoint`. Of a PEFT model, the engine has saved no frozen weight.

    PEFT's file has the embeddings if they were resized, and their new rows were drawn at random.
    """
    original(engine, checkpoint_path, *args, **kwargs)
    if not (path := Path(checkpoint_path, "adapter_model.safetensors")).exists():
        return
    frozen = {n: p for n, p in engine.module.named_parameters() if not p.requires_grad}
    with importlib.import_module("safetensors").safe_open(path, "pt") as file:
        for name in sorted(frozen.keys() & file.keys()):
            frozen[name].copy_(file.get_tensor(name))


def _with_values(original: Any, model: nn.Module, *args: Any, **kwargs: Any) -> dict[str, Any]:
    adapter = original(model, *args, **kwargs)
    wholes = _gather_adapters(model, adapter)
    return {n: wholes.get(v.source, v) if is_absent(v) else v for n, v in adapter.items()}


def _gather_adapters(model: nn.Module, *adapters: dict[str, Any]) -> dict[nn.Parameter, Tensor]:
    """Their released weights, on every rank that asks, since adapters are small."""
    sources = {value.source for each in adapters for value in each.values() if is_absent(value)}
    return {p: on_host(p) for p in model.parameters() if is_released(p) and p in sources}
