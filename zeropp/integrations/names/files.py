"""What libraries use to write an ordinary file from a model or a checkpoint."""

import io
import os
from typing import Any

import torch

from zeropp import torch_private
from zeropp.checkpoint.folder import open_checkpoint
from zeropp.state.parameter import is_absent


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Parameters are views of flat buffers, and `torch.save` would write each buffer whole."""
    clones: dict[Any, torch.Tensor] = {}

    def clone(tensor: Any) -> torch.Tensor:
        # Tied weights stay one tensor, which is how `save_pretrained` knows them. Asking a stage-3
        # weight for its address would gather it and keep it so.
        start = id(tensor.source) if is_absent(tensor) else tensor.data_ptr()
        view = (start, tensor.shape, tensor.stride(), tensor.dtype)
        if view not in clones:
            clones[view] = tensor.detach().to(device, copy=True)
        return clones[view]

    return torch_private.tree_map_only(torch.Tensor, clone, item)


# Lightning's converter gives these two to `torch.load`, for the stage and the client state. So
# they are files in memory, made from what our own reader has found.


def get_optim_files(checkpoint_dir: str | os.PathLike[str]) -> list[io.BytesIO]:
    stage = open_checkpoint(checkpoint_dir).stage
    return [_saved({"optimizer_state_dict": {"zero_stage": stage}})]


def get_model_state_file(checkpoint_dir: str | os.PathLike[str], zero_stage: int) -> io.BytesIO:
    return _saved(open_checkpoint(checkpoint_dir).records.get("client/0", dict)())


def _saved(value: Any) -> io.BytesIO:
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file
