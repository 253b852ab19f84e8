"""From a checkpoint to ordinary weights, a chunk at a time and without reading optimizer state."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import ByteSize, TypeAdapter, ValidationError
from torch import Tensor
from tqdm import tqdm

from zeropp.checkpoint.files import Location, entries, locate, replacing
from zeropp.checkpoint.stored import Checkpoint, Spec, Stored
from zeropp.checkpoint.writers import (
    Contents,
    WriteBehind,
    in_file_order,
    write_safetensors,
    write_torch,
)
from zeropp.errors import CheckpointError
from zeropp.log import warn
from zeropp.ops.partition import reassemble
from zeropp.plan.packed import packed_names

FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, eq=False)
class Weight(Spec):
    """A stored tensor in the dtype that was asked for, read only when needed."""

    stored: Stored

    def chunks(self) -> Iterator[Tensor]:
        for chunk in self.stored.chunks():
            if chunk.dtype != self.dtype:
                source, chunk = chunk, torch.empty_like(chunk, dtype=self.dtype)
                reassemble([source], [0], chunk)
            yield chunk

    def contiguous(self) -> Tensor:
        if self.dtype == self.stored.dtype:
            return self.stored.whole()
        self.stored.verify(0, self.numel)
        out = torch.empty(self.numel, dtype=self.dtype, device="cpu")
        done = 0
        for chunk in self.stored.chunks():
            reassemble([chunk], [done], out)
            done += len(chunk)
        return out.view(self.shape)


def lazy_state_dict(
    checkpoint: Checkpoint, dtype: torch.dtype, *, exclude_frozen: bool = False
) -> dict[str, Any]:
    """A `Weight` for each tensor, the same one for tied names, and the modules' extra state."""
    if checkpoint.frozen_excluded and not exclude_frozen:
        warn(f"{checkpoint.folder} was saved without frozen parameters, so the result has none.")
    state: dict[str, Any] = {}
    packed = packed_names(checkpoint.kinds)  # their dtypes only say how their bits are stored
    for name, kind in checkpoint.kinds.items():
        stored = checkpoint.weight(name)
        # Buffers are never narrowed: rotary frequencies and running statistics need their bits.
        cast = stored.dtype in FLOATS.values() and (kind != "buffer" or dtype == torch.float32)
        cast &= name not in packed
        if kind != "frozen" or not exclude_frozen:
            state[name] = Weight(dtype if cast else stored.dtype, stored.shape, stored)
    state |= {alias: state[name] for alias, name in checkpoint.aliases.items() if name in state}
    return state | checkpoint.records["extra_state"]()


def materialize(state: dict[str, Any]) -> dict[str, Any]:
    read = functools.cache(Weight.contiguous)  # tied names get one tensor
    return {name: read(v) if isinstance(v, Weight) else v for name, v in state.items()}


def storable(state: dict[str, Any]) -> dict[str, Spec]:
    """What safetensors can hold of a state dict."""
    if others := [name for name, value in state.items() if not isinstance(value, Spec)]:
        warn(f"Left out, as safetensors holds only tensors (a .bin file would not): {others}")
    return {name: value for name, value in state.items() if isinstance(value, Spec)}


def consolidate(
    checkpoint: Checkpoint,
    out: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.float32,
    safetensors: bool = True,
    max_shard_size: int | str = "5GB",
    exclude_frozen: bool = False,
) -> list[Location]:
    """Writes the files that `from_pretrained` reads. After an error `out` is as it was."""
    folder = locate(out)
    state = lazy_state_dict(checkpoint, dtype, exclude_frozen=exclude_frozen)
    shards = _split(storable(state) if safetensors else state, _parse_size(max_shard_size))
    stem, suffix = ("model", "safetensors") if safetensors else ("pytorch_model", "bin")
    files = {f"{stem}.{suffix}": shards[0]}
    if len(shards) > 1:
        files = {f"{stem}-{i:05}-of-{len(shards):05}.{suffix}": s for i, s in enumerate(shards, 1)}
    names, total = list(files), sum(w.nbytes for shard in shards for w in _weights(shard))
    with contextlib.ExitStack() as stack:  # the files appear once all are written
        progress = stack.enter_context(
            tqdm(desc="Consolidating", total=total, unit="B", unit_scale=True)
        )

        def contents(shard: dict[str, Any]) -> Contents:
            for weight in in_file_order(_weights(shard)):
                yield weight, weight.chunks
                progress.update(weight.nbytes)

        if len(shards) > 1:
            names.append(f"{stem}.{suffix}.index.json")
            places = {key: name for name, shard in files.items() for key in shard}
            index = {"metadata": {"total_size": total}, "weight_map": places}
            file = stack.enter_context(replacing(folder / names[-1], durable=False))
            file.write(json.dumps(index, indent=2).encode())
        for name, shard in files.items():
            file = stack.enter_context(replacing(folder / name, durable=False))
            write = write_safetensors if safetensors else write_torch
            with WriteBehind(file) as behind:
                write(behind, shard, contents(shard))
            file.close()  # frees an upload's buffer
    # from_pretrained would prefer an earlier single file to the new index.
    _remove_others(folder, rf"{stem}(-\d+-of-\d+)?\.{suffix}(\.index\.json)?", set(names))
    return [folder / name for name in names]


def _remove_others(folder: Location, pattern: str, keep: set[str]) -> None:
    """Removes the files that match, and what killed writers of such files left."""
    with contextlib.suppress(OSError):  # what matters is already in place
        for name in entries(folder).keys() - keep:
            if re.fullmatch(rf"{pattern}|\.({pattern})\.\w+\.partial", name):
                (folder / name).unlink(missing_ok=True)


def _weights(state: dict[str, Any]) -> list[Weight]:
    return list(dict.fromkeys(value for value in state.values() if isinstance(value, Weight)))


def _split(state: dict[str, Any], limit: int) -> list[dict[str, Any]]:
    """Tied names stay in one file."""
    shards: list[dict[str, Any]] = [{}]
    homes, size = {}, 0
    for weight in _weights(state):
        if size and size + weight.nbytes > limit:
            shards.append({})
            size = 0
        homes[id(weight)] = shards[-1]
        size += weight.nbytes
    for name, value in state.items():
        homes.get(id(value), shards[0])[name] = value
    return shards


def _parse_size(size: int | str) -> int:
    try:
        return TypeAdapter(ByteSize).validate_python(size)
    except ValidationError:
        raise CheckpointError(f"max_shard_size is {size!r}; write it like '5GB'.") from None
