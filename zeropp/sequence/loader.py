"""The loader that turns the batches of a group's ranks into slices of one batch at a time."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zeropp.comm.collective import Action
from zeropp.comm.sequence_group import existing_group
from zeropp.comm.world import current_world
from zeropp.errors import UsageError
from zeropp.sequence.slices import cut

_NO_BATCH = object()


class UlyssesSPDataLoaderAdapter:
    """Yields this rank's slice of the batch of each rank of its group, in the order of ranks.

    Every rank must load different data. Names that it lacks are looked up on the loader.
    """

    def __init__(
        self, dl: Any, sp_rank: int, sp_group: Any, sp_world_size: int, device: Any
    ) -> None:
        world = current_world()
        group = existing_group(world, sp_world_size)
        ranks = dist.get_process_group_ranks(dist.group.WORLD if sp_group is None else sp_group)
        if group is None or (sp_rank, ranks) != (group.rank, list(group.ranks)):
            raise UsageError(
                f"Rank {sp_rank} of {sp_world_size}, among ranks {ranks}, is not a place in a "
                "sequence group. Call UlyssesSPAttentionHF.register_with_transformers first, with "
                "a size above 1, and take all three from the mpu that it returns."
            )
        self.dl: Any = dl.dl if isinstance(dl, UlyssesSPDataLoaderAdapter) else dl
        self.sp_rank, self.sp_group, self.sp_world_size = sp_rank, sp_group, sp_world_size
        self.device = world.device if device is None else torch.device(device)
        self._group, self._skipped_turns = group, 0
        self._epoch: Iterator[dict[str, Any]] | None = None

    def __len__(self) -> int:
        return max(len(self.dl) * self.sp_world_size - self._skipped_turns, 0)

    def __getattr__(self, name: str) -> Any:
        if name == "dl" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dl, name)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._epoch = self._slices()
        return self._epoch

    def __next__(self) -> dict[str, Any]:
        return next(self._epoch or iter(self))

    def skipping(self, count: int, skip: Callable[[Any, int], Any]) -> "UlyssesSPDataLoaderAdapter":
        """Return a loader of all but the first `count` slices. `skip` does that for a plain one."""
        rest = copy.copy(self)
        batches, rest._skipped_turns = divmod(count + self._skipped_turns, self.sp_world_size)
        rest.dl, rest._epoch = skip(self.dl, batches), None
        return rest

    def _slices(self) -> Iterator[dict[str, Any]]:
        group, batches, first_turn = self._group, iter(self.dl), self._skipped_turns
        for own in itertools.chain(batches, itertools.repeat(_NO_BATCH)):
            has_one = own is not _NO_BATCH
            # accelerate's loaders say when a batch is the last, and it then takes a step at once.
            is_last = getattr(self.dl, "end_of_dataloader", False)
            for turn in range(first_turn, group.size):
                said = has_one, _on_host(own) if has_one and turn == group.rank else None
                heard = group.mesh.all_gather_object(Action.SHARE_BATCH(), said)
                if not any(has for has, _ in heard):
                    return
                if is_last:
                    self.dl.end_of_dataloader = turn == group.size - 1
                if heard[turn][0]:  # the ranks' loaders may differ in length
                    yield cut(heard[turn][1], group, self.device)
            first_turn = 0


def _on_host(batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return None  # which `cut` refuses, on every rank of the group
    # A view would be pickled with all of its storage, which may be the whole dataset.
    return {k: v.to("cpu", copy=True) if isinstance(v, Tensor) else v for k, v in batch.items()}
