"""The loader that `initialize(training_data=...)` returns."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

from zeropp.errors import UsageError


class _ReshufflingSampler(DistributedSampler[int]):
    """Moves to the next epoch by itself. `set_epoch` still chooses the next order."""

    def __iter__(self) -> Iterator[int]:
        indices = super().__iter__()
        self.epoch += 1
        yield from indices


def build_loader(
    dataset: Dataset[Any],
    batch_size: int,
    rank: int,
    world_size: int,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    *,
    sampler: Sampler[int] | None = None,
    drop_last: bool = False,
    pin_memory: bool = False,
    num_workers: int = 0,
) -> DataLoader[Any]:
    """Micro-batches of this rank's share of `dataset`, as many on every rank."""
    if isinstance(dataset, IterableDataset | DataLoader) or not isinstance(dataset, Sized):
        raise UsageError(
            f"training_data is a {type(dataset).__name__}, which cannot be split between ranks "
            "by index. Pass a dataset with a length, or leave training_data out and give each "
            "rank a DataLoader of its own."
        )
    if sampler is None:
        sampler = _ReshufflingSampler(dataset, world_size, rank)
    loader = DataLoader(
        dataset,
        batch_size,
        sampler=sampler,
        collate_fn=collate_fn,
        drop_last=drop_last,
        pin_memory=pin_memory,
        num_workers=num_workers,
    )
    # DeepSpeed's name for it, on which scripts call `set_epoch`.
    loader.data_sampler = sampler
    return loader


class RepeatingLoader:
    """An iterator that starts `loader` again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)
