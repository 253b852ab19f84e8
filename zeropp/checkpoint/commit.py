"""Writes each rank's data file, then makes them the checkpoint in one step.

Note [One commit]
Each save has a random ID in the names of its files, so it touches nothing that an existing
manifest names. Rank 0 first *claims* the save by making an empty file. Once all data is on disk it
writes the manifest into that file and renames it. This rename is the only commit, also when each
node has its own disk: the other nodes then get a copy for tools to read, but loading follows
rank 0's. Whenever a save stops, the old checkpoint or the new one is whole.

Note [Cancel before deleting]
Files with another ID may belong to the replaced checkpoint, to a killed save, or to a save that
another job is making right now. Locks would tell them apart, but many cluster file systems have
none. So after its commit a save lists the files, deletes their claims, and only then reads the
manifest. A save without its claim can no longer commit, so every listed file that this manifest
does not name is garbage for good. The cancelled save raises an error.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

from zeropp.checkpoint import manifest
from zeropp.checkpoint.data_file import DataFile
from zeropp.checkpoint.folder import LATEST, make_folder, replacing, sync, tag_folder, writing
from zeropp.checkpoint.manifest import Listing
from zeropp.errors import CheckpointError, RankError

Share = Callable[[str, Any], list[Any]]  # an all-gather of Python values
T = TypeVar("T")

# Data files, claims, and what a killed writer leaves of a data file, a manifest's copy or `latest`.
_FILE_OF_A_SAVE = re.compile(
    r"\.?rank\d+-([0-9a-f]{16})\.safetensors(?:\.\w+\.partial)?"
    r"|\.(?:manifest\.json|latest)\.([0-9a-f]+)(?:_\w+)?\.partial"
)


def together(share: Share, what: str, action: Callable[[], T]) -> list[T]:
    """Every rank's result. If the action fails on one rank, all raise, so that none hangs."""
    result, cause, message = None, None, None
    try:
        result = action()
    except RankError:
        raise  # the others cannot be told, and trying would take a second timeout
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


@dataclass
class Plan:
    """All that one rank needs to finish a save; it refers to no engine."""

    directory: Path
    tag: str
    save_id: str
    data: DataFile
    description: dict[str, Any]  # the manifest, but for its files and tensors
    first_on_disk: bool  # one rank for each file system
    node_local: bool
    save_latest: bool

    @property
    def folder(self) -> Path:
        return tag_folder(self.directory, self.tag)

    @property
    def commits(self) -> bool:
        return self.data.rank == 0

    @property
    def claim(self) -> Path:
        return self.claim_of(self.save_id)

    def claim_of(self, save_id: str) -> Path:
        return self.folder / f".{manifest.NAME}.{save_id}.partial"


def carry_out(plan: Plan, share: Share) -> None:
    """Collective. See Note [One commit]."""

    def step(verb: str, action: Callable[..., T], *args: Any) -> list[T]:
        return together(share, f"{verb} a checkpoint", functools.partial(action, plan, *args))

    listings = together(share, "lay out a checkpoint", plan.data.listing)
    step("claim", _claim, listings)
    # A node can be set to use its own disk and yet share rank 0's, and must then leave it alone.
    own_disk = not plan.commits and plan.first_on_disk and not os.path.exists(plan.claim)
    try:
        checksums = step("write", _write_data)
        step("commit", _commit, listings, checksums)
        copied = None
        # This repeats if another job commits meanwhile, as our copy may have overwritten theirs.
        while plan.node_local and (newer := step("read back", _read_if_newer, copied)[0]):
            step("publish", _write_copy, copied := newer, own_disk)
    except CheckpointError as error:
        _give_up(plan, step("give up", _withdraw_claim)[0], error)
    found = _list_saves(plan)
    everywhere = set[str]().union(*share("list earlier checkpoints", set(found.values())))
    current = step("protect", _cancel_saves, everywhere)[0]
    for path, owner in found.items():
        if owner not in current:
            with contextlib.suppress(OSError):
                path.unlink()
    share("finish a checkpoint", None)


def _claim(plan: Plan, listings: list[Listing]) -> None:
    if plan.commits:
        # Before any data: a checkpoint that could not be loaded must not replace one that can.
        draft = manifest.assemble(plan.description, listings, None)
        draft.text()
        manifest.interpret(draft, plan.folder)
        with writing(plan.folder / manifest.NAME):
            make_folder(plan.folder)
            plan.claim.touch(exist_ok=False)


def _write_data(plan: Plan) -> list[int]:
    return plan.data.write(plan.folder)


def _commit(plan: Plan, listings: list[Listing], checksums: list[list[int]]) -> None:
    if not plan.commits:
        return
    for rank, (file, _) in enumerate(listings):
        if not plan.node_local and not (plan.folder / file.name).exists():
            raise CheckpointError(
                f"Rank 0 cannot see the file of rank {rank} in {plan.folder}. Give all ranks one "
                "folder on a shared file system, or set checkpoint.use_node_local_storage."
            )
    with writing(path := plan.folder / manifest.NAME):
        with plan.claim.open("r+b") as target:  # which does not bring back a deleted claim
            target.write(manifest.assemble(plan.description, listings, checksums).text())
            target.flush()
            os.fsync(target.fileno())
        plan.claim.replace(path)
    sync(plan.folder)
    _write_latest(plan)


class _Copy(NamedTuple):
    save_id: str
    text: bytes


def _read_if_newer(plan: Plan, copied: _Copy | None) -> _Copy | None:
    """On rank 0: its manifest, unless the other nodes have been given that one."""
    if not plan.commits:
        return None
    text = manifest.read_text(plan.folder)
    return None if copied and text == copied.text else _Copy(min(_ids(plan.folder, text)), text)


def _write_copy(plan: Plan, copy: _Copy, own_disk: bool) -> None:
    if own_disk:
        with replacing(plan.folder / manifest.NAME, mark=f"{copy.save_id}_") as file:
            file.write(copy.text)
        _write_latest(plan)


def _write_latest(plan: Plan) -> None:
    if plan.save_latest:
        with replacing(plan.directory / LATEST, mark=f"{plan.save_id}_") as file:
            file.write(plan.tag.encode())


_Fate = Literal["failed", "committed", "overtaken", "unknown"]


def _withdraw_claim(plan: Plan) -> _Fate:
    """On rank 0: what became of a save that has raised an error."""
    if not plan.commits:
        return "unknown"
    try:
        with contextlib.suppress(FileNotFoundError):
            plan.claim.unlink()
            return "failed"
        return "committed" if plan.save_id in _ids(plan.folder) else "overtaken"
    except (OSError, CheckpointError):
        return "unknown"


def _give_up(plan: Plan, fate: _Fate, error: CheckpointError) -> NoReturn:
    if fate in ("failed", "overtaken"):
        with contextlib.suppress(OSError):
            (plan.folder / plan.data.name).unlink(missing_ok=True)
            plan.folder.rmdir()  # succeeds for the last rank, if the tag was new
    if fate == "overtaken":
        raise CheckpointError(
            f"Another job saved to {plan.folder} at the same time. Its checkpoint is kept, and "
            "this one is not. Give each job its own folder or tag."
        ) from error
    if fate == "committed":
        raise CheckpointError(
            f"{error} The checkpoint itself is whole, and loads under the tag {plan.tag!r}."
        ) from error
    raise error


def _owner(name: str) -> str:
    """The ID of the save that made this file, or nothing."""
    match = _FILE_OF_A_SAVE.fullmatch(name)
    return match[1] or match[2] if match else ""


def _ids(folder: Path, text: bytes | None = None) -> set[str]:
    """Those that a manifest names: several if the first release wrote it, one for each rank."""
    return {_owner(file.name) for file in manifest.parse(folder, text).files}


def _list_saves(plan: Plan) -> dict[Path, str]:
    """The files on this disk that saves to this tag have made, each with its save's ID."""
    found: dict[Path, str] = {}
    if plan.first_on_disk:
        with contextlib.suppress(OSError):  # what matters is already in place
            found = {path: owner for path in plan.folder.iterdir() if (owner := _owner(path.name))}
            for path in plan.directory.glob(f".{LATEST}.*"):
                if (owner := _owner(path.name)) in found.values():  # not of a save to another tag
                    found[path] = owner
    return found


def _cancel_saves(plan: Plan, save_ids: set[str]) -> set[str]:
    """On rank 0: returns the IDs to keep. See Note [Cancel before deleting]."""
    if not plan.commits:
        return set()
    try:
        for save_id in save_ids:
            plan.claim_of(save_id).unlink(missing_ok=True)
        return _ids(plan.folder)
    except (OSError, CheckpointError):
        return save_ids
