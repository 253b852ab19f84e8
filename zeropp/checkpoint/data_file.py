"""One rank's file of a checkpoint: where each slice goes, and what the manifest says of it."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeropp.checkpoint import files, manifest, save_ids
from zeropp.checkpoint.manifest import File, Listing, Row
from zeropp.checkpoint.stored import DTYPE_NAMES, Spec, raw
from zeropp.checkpoint.writers import safetensors_header
from zeropp.errors import CheckpointError
from zeropp.plan.grid import Grid

# Above this many pieces on all ranks together, each rank lists its own local state.
MAX_LOCAL_PIECES = 10_000


class Slice(NamedTuple):
    key: str  # in the manifest
    dtype: torch.dtype
    shape: tuple[int, ...]  # of the whole tensor
    start: int
    length: int
    values: Callable[[], Tensor]

    def row(self, offset: int) -> Row:
        return self.key, DTYPE_NAMES[self.dtype], self.shape, self.start, self.length, offset


class DataFile:
    """All but the checksums is known before a byte is written."""

    def __init__(
        self, save_id: str, grid: Grid, slices: list[Slice], description: dict[str, Any]
    ) -> None:
        """`description` is the row's manifest, but for its files and tensors."""
        self.name, self.rank = save_ids.data_name(save_id, grid.rank), grid.rank
        self._place, self._model_rank = grid.data_rank, grid.model_rank
        self._description = None if self._place else description
        self._slices = {f"{part.key}@{part.start}": part for part in slices}
        local = [name for name in self._slices if name.startswith("local/")]
        self._indexed = local if len(local) * grid.size > MAX_LOCAL_PIECES else []
        self._index_size = 0
        specs = {name: Spec(part.dtype, (part.length,)) for name, part in self._slices.items()}
        if self._indexed:
            # The offsets depend on the index's size, so it gets room for the longest numbers.
            longest = (self._slices[name].row(1 << 60) for name in local)
            self._index_size = len(manifest.index_text(self._place, longest, None))
            specs[self._index_name] = Spec(torch.uint8, (self._index_size,))  # last in the file
        self._header, self._offsets = safetensors_header(specs)
        self._size = len(self._header) + sum(spec.nbytes for spec in specs.values())
        indexed = set(self._indexed)
        self._listed = [name for name in self._slices if name not in indexed]

    @property
    def _index_name(self) -> str:
        return f"{manifest.INDEXES}{self._place}@0"

    def _rows(self, names: Iterable[str]) -> list[Row]:
        return [self._slices[name].row(self._offsets[name]) for name in names]

    def _index(self, checksums: list[int]) -> bytes:
        text = manifest.index_text(self._place, self._rows(self._indexed), checksums)
        return text.ljust(self._index_size)

    def listing(self) -> Listing:
        rows, size = self._rows(self._listed), self._index_size
        if size > manifest.MAX_BYTES:
            raise CheckpointError(manifest.TOO_LARGE.format(size, manifest.MAX_BYTES))
        if size:
            offset = self._offsets[self._index_name]
            rows.append((f"{manifest.INDEXES}{self._place}", "U8", (size,), 0, size, offset))
        crc = zlib.crc32(self._header)
        file = File(
            name=self.name, size=self._size, header_size=len(self._header), header_crc32=crc
        )
        return Listing(file, rows, self._model_rank, self._description)

    def copy_values(self) -> None:
        """From here on, training may change the tensors that the slices were cut from."""
        for name, part in self._slices.items():
            self._slices[name] = part._replace(values=part.values().to("cpu", copy=True).detach)

    def forget_values(self) -> None:
        self._slices.clear()

    def write(self, folder: files.Location) -> list[int]:
        """Returns the checksum of each row of the listing."""
        checksums = {}
        with files.writing(path := folder / self.name), files.creating(path) as file:
            file.write(self._header)
            for name in self._offsets:
                if part := self._slices.get(name):
                    file.write(data := raw(part.values()))
                    checksums[name] = zlib.crc32(data)
            listed = [checksums[name] for name in self._listed]
            if self._indexed:
                file.write(index := self._index([checksums[name] for name in self._indexed]))
                listed.append(zlib.crc32(index))
        return listed
