"""Writes each rank's data file, then makes them the checkpoint in one step.

Data files have new names at every save, so nothing that an existing manifest names is touched
until the new manifest has replaced it. Whenever a save stops, one of the two is whole.
"""

import contextlib
import functools
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from zeropp.checkpoint import manifest
from zeropp.checkpoint.folder import LATEST, remove_others, replacing, tag_folder
from zeropp.checkpoint.manifest import Entry, File, Manifest
from zeropp.checkpoint.stored import DTYPE_NAMES, Spec, raw
from zeropp.checkpoint.writers import safetensors_header
from zeropp.errors import CheckpointError

Share = Callable[[str, Any], list[Any]]  # an all-gather of Python values
T = TypeVar("T")


def together(share: Share, what: str, action: Callable[[], T]) -> list[T]:
    """Every rank's result. If the action fails on one rank, all raise, so that none hangs."""
    result, cause, message = None, None, None
    try:
        result = action()
    except Exception as error:
        cause = error
        message = str(error) if isinstance(error, CheckpointError) else repr(error)
    outcomes = share(what, (result, message))
    failures = [(rank, text) for rank, (_, text) in enumerate(outcomes) if text is not None]
    if failures:
        rank, text = failures[0]
        where = "" if len(failures) == len(outcomes) else f" (on rank {rank})"
        raise CheckpointError(text + where) from cause
    return [result for result, _ in outcomes]


class Slice(NamedTuple):
    key: str  # in the manifest
    dtype: torch.dtype
    shape: tuple[int, ...]  # of the whole tensor
    start: int
    length: int
    values: Callable[[], Tensor]


@dataclass
class Plan:
    """All that one rank needs to finish a save; it refers to no engine."""

    directory: Path
    tag: str
    file_name: str
    slices: list[Slice]
    description: dict[str, Any]  # the manifest, but for its files and tensors
    commits: bool  # one rank for each file system
    node_local: bool
    save_latest: bool

    @property
    def folder(self) -> Path:
        return tag_folder(self.directory, self.tag)

    def copy_values(self) -> None:
        """From here on, training may change the tensors that the slices were cut from."""
        self.slices = [
            s._replace(values=s.values().to("cpu", copy=True).detach) for s in self.slices
        ]


def carry_out(plan: Plan, share: Share) -> None:
    try:
        written = together(share, "write a checkpoint", functools.partial(_write_data, plan))
        together(share, "commit a checkpoint", functools.partial(_commit, plan, written))
    except CheckpointError:
        _withdraw(plan)
        raise
    together(share, "publish a checkpoint", functools.partial(_publish, plan, written))


_Written = tuple[File, list[tuple[Any, ...]]]


def _write_data(plan: Plan) -> _Written:
    slices = {f"{part.key}@{part.start}": part for part in plan.slices}
    specs = {name: Spec(part.dtype, (part.length,)) for name, part in slices.items()}
    header, offsets = safetensors_header(specs)
    rows = []
    with replacing(plan.folder / plan.file_name) as file:
        file.write(header)
        for name, offset in offsets.items():
            key, dtype, shape, start, length, values = slices[name]
            file.write(data := raw(values()))
            rows.append(
                (key, DTYPE_NAMES[dtype], [*shape], start, length, offset, zlib.crc32(data))
            )
        size = file.tell()
    header_crc = zlib.crc32(header)
    return File(
        name=plan.file_name, size=size, header_size=len(header), header_crc32=header_crc
    ), rows


def _commit(plan: Plan, written: list[_Written]) -> None:
    if not plan.commits:
        return
    tensors: dict[str, Entry] = {}
    for rank, (file, rows) in enumerate(written):
        if not plan.node_local and not (plan.folder / file.name).exists():
            raise CheckpointError(
                f"Rank 0 cannot see the file of rank {rank} in {plan.folder}. Give all ranks one "
                "folder on a shared file system, or set checkpoint.use_node_local_storage."
            )
        for key, dtype, shape, start, length, offset, crc in rows:
            if key not in tensors:
                tensors[key] = Entry(dtype=dtype, shape=shape, pieces=[])
            tensors[key].pieces.append((start, length, rank, offset, crc))
    contents = Manifest(**plan.description, files=[file for file, _ in written], tensors=tensors)
    manifest.interpret(contents, plan.folder)  # never replace a checkpoint by one that cannot load
    with replacing(plan.folder / manifest.NAME) as target:
        target.write(contents.text())


def _withdraw(plan: Plan) -> None:
    """Gives back the space of a failed save, unless this node did commit it."""
    path = plan.folder / manifest.NAME
    with contextlib.suppress(OSError):
        if not (path.exists() and plan.file_name.encode() in path.read_bytes()):
            (plan.folder / plan.file_name).unlink(missing_ok=True)
            plan.folder.rmdir()  # succeeds for the last rank, if the tag was new


def _publish(plan: Plan, written: list[_Written]) -> None:
    if not plan.commits:
        return
    if plan.save_latest:
        with replacing(plan.directory / LATEST) as file:
            file.write(plan.tag.encode())
    keep = {manifest.NAME, *(file.name for file, _ in written)}
    remove_others(plan.folder, f"{manifest.DATA_FILE}|{re.escape(manifest.NAME)}", keep)
