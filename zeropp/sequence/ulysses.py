"""Turning sequence parallelism on for a model: by DeepSpeed's call, or by the config."""

import dataclasses
import os
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from zeropp.comm.latest_groups import latest
from zeropp.comm.mesh import Mesh
from zeropp.comm.sequence_group import sequence_group
from zeropp.comm.world import current_world
from zeropp.errors import UsageError
from zeropp.sequence import fitness, forwards
from zeropp.sequence.loader import UlyssesSPDataLoaderAdapter


class SequenceMpu:
    """The groups of a job with sequence parallelism, for `initialize` and for the script."""

    def __init__(self, job: Mesh, size: int, disable_in_eval: bool, adds_loss: bool) -> None:
        self.sequence_group = latest.sequence_group = sequence_group(job, size)
        self._settings = forwards.Settings(self.sequence_group, disable_in_eval, adds_loss)

    def get_sequence_parallel_group(self) -> Any:
        return self.sequence_group.process_group

    def get_sequence_parallel_world_size(self) -> int:
        return self.sequence_group.size

    def get_sequence_parallel_rank(self) -> int:
        return self.sequence_group.rank

    def get_data_parallel_group(self) -> Any:
        """One rank of each sequence group."""
        return self.sequence_group.across_groups

    def get_data_parallel_world_size(self) -> int:
        return dist.get_world_size(self.sequence_group.across_groups)

    def get_data_parallel_rank(self) -> int:
        return dist.get_rank(self.sequence_group.across_groups)

    def get_sequence_data_parallel_group(self) -> Any:
        return dist.group.WORLD

    def get_sequence_data_parallel_world_size(self) -> int:
        return dist.get_world_size()

    def get_sequence_data_parallel_rank(self) -> int:
        return dist.get_rank()

    def sequence_mean(self, loss: Tensor, shift_labels: Tensor) -> Tensor:
        """Turn the mean `loss` of this rank's labels into the whole sequence's. Collective.

        The result has only this rank's part of the gradient, as the engine adds the group's parts.
        """
        return forwards.whole_mean(self.sequence_group, loss, shift_labels)

    def slices_of(self, loader: Any) -> UlyssesSPDataLoaderAdapter:
        group = self.sequence_group
        return UlyssesSPDataLoaderAdapter(loader, group.rank, group.process_group, group.size, None)

    def adopt(self, model: nn.Module, for_engine: bool = False) -> None:
        """Let `model` run on slices."""
        forwards.hook(model, dataclasses.replace(self._settings, in_engine=for_engine))


class UlyssesSPAttentionHF:
    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str | None,
        sequence_parallel_size: int,
        micro_batch_size: int | None = None,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> SequenceMpu | None:
        """Return the `mpu` to pass to `initialize`, or None for a size of 1. Collective.

        Each batch may have any size and length, so those arguments are not needed.
        """
        size = sequence_parallel_size
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise UsageError(f"sequence_parallel_size must be a whole number from 1, not {size!r}.")
        if size == 1:
            return None
        model = model_name_or_path if isinstance(model_name_or_path, nn.Module) else None
        config = _config_of(model_name_or_path)
        own = getattr(config, "_attn_implementation", None)
        if model is not None and own and core_attn_implementation not in (None, own):
            raise UsageError(
                f"core_attn_implementation is {core_attn_implementation!r}, but the model was "
                f"loaded with attn_implementation={own!r}. Make them the same, or pass None."
            )
        if model is None:
            fitness.check_config(config, size)
        mpu = SequenceMpu(Mesh.of_hosts(current_world()), size, disable_in_eval, adds_loss=False)
        if model is not None:
            mpu.adopt(model)
        return mpu


def _config_of(source: Any) -> Any:
    if isinstance(source, str | os.PathLike):
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(source)
    return source if hasattr(source, "get_text_config") else getattr(source, "config", None)
