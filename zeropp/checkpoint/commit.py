"""Writes each rank's data file, then makes them the checkpoint in one step.

Note [One commit]
A bucket has no rename and no lock, and a file that is being replaced may be left cut short. So each
save has an ID in the names of its files, and touches nothing of another save. Once all data is
stored, rank 0 writes the manifest as `commit-ID.json`, whose checksum shows whether it is whole.
Only then does it replace `manifest.json` by the same text. A reader takes `manifest.json`, unless
that is missing, is cut short, or names a save whose first data file is gone: then it takes the
whole commit file with the highest ID. Whenever a save stops, the old checkpoint or the new one is
whole. Nodes with disks of their own get a copy for tools to read, but loading follows rank 0's.

Note [Delete only what is older]
Files with another ID may belong to the replaced checkpoint, to a killed save, or to a save that
another job is making right now. Nothing tells the last two apart, so the IDs decide: a save that
has committed deletes lower IDs, and never higher ones. A lower save that is still running sees the
higher commit file and raises an error. If it had looked already, then all its data was there to be
listed, and its first data file is deleted before any other, after which readers pass it over.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from zeropp import log
from zeropp.checkpoint import cleanup, files, manifest, save_ids
from zeropp.checkpoint.data_file import DataFile
from zeropp.checkpoint.files import Location
from zeropp.checkpoint.folder import read_latest, read_manifest, tag_folder, write_latest
from zeropp.checkpoint.manifest import Listing
from zeropp.comm.collective import Action, Collective
from zeropp.errors import CheckpointError, RankError

Share = Callable[[Collective, Any], list[Any]]  # an all-gather of Python values
T = TypeVar("T")


def together(share: Share, what: Collective, action: Callable[[], T]) -> list[T]:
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

    directory: Location
    tag: str
    save_id: str
    data: DataFile
    first_on_disk: bool  # one rank for each file system
    node_local: bool
    save_latest: bool
    keep: int | None  # how many checkpoints stay in `directory`

    @property
    def folder(self) -> Location:
        return tag_folder(self.directory, self.tag)

    @property
    def commits(self) -> bool:
        return self.data.rank == 0

    @property
    def commit_file(self) -> Location:
        return self.folder / save_ids.commit_name(self.save_id)


def new_save_id(directory: Location, tag: str) -> str:
    """On rank 0. It is above all others in the tag, and those of the checkpoint before."""
    with files.writing(folder := tag_folder(directory, tag)):
        names = [*files.entries(folder)]
    with contextlib.suppress(OSError, CheckpointError):  # this save will mend a damaged `latest`
        if (latest := read_latest(directory)) and latest != tag:
            names += files.entries(tag_folder(directory, latest))
    return save_ids.new(tag, after=save_ids.owners(names).values())


def carry_out(plan: Plan, share: Share) -> None:
    """Collective. See Note [One commit]."""

    def step(action: Action, work: Callable[..., T], *args: Any) -> list[T]:
        return together(share, action(), functools.partial(work, plan, *args))

    listings = together(share, Action.LAY_OUT(), plan.data.listing)
    step(Action.CHECK_SAVE, _check, listings)
    checksums = None

    @functools.cache
    def text() -> bytes:
        return manifest.assemble(listings, checksums).text()

    try:
        checksums = step(Action.WRITE_SAVE, _write_data)
        step(Action.COMMIT_SAVE, _commit, listings, text)
    except CheckpointError:
        # While the commit file may exist, a reader may be given this save, so its data must stay.
        if checksums is None or step(Action.WITHDRAW_SAVE, _withdraw)[0]:
            step(Action.GIVE_UP_SAVE, _remove_data)
        raise
    try:
        copy = step(Action.PUBLISH_SAVE, _publish, text)[0]
        own_disk = plan.node_local and step(Action.COPY_SAVE, _write_copy, copy)[plan.data.rank]
    except CheckpointError as error:
        if not step(Action.LOOK_AT_SAVE, _is_current)[0]:
            raise
        raise CheckpointError(
            f"{error} The checkpoint itself is whole, and loads under the tag {plan.tag!r}."
        ) from error
    _tidy(plan, share, len(listings), own_disk)


def _check(plan: Plan, listings: list[Listing]) -> None:
    """Before any data: a checkpoint that could not be loaded must not replace one that can."""
    if plan.commits:
        draft = manifest.assemble(listings, None)
        draft.text()
        manifest.interpret(draft, plan.folder)


def _write_data(plan: Plan) -> list[int]:
    return plan.data.write(plan.folder)


def _commit(plan: Plan, listings: list[Listing], text: Callable[[], bytes]) -> None:
    if not plan.commits:
        return
    with files.writing(plan.commit_file):
        names = files.entries(plan.folder)
        # A network file system may answer with a listing that it has cached.
        unseen = (
            rank
            for rank, (file, *_) in enumerate(listings[: 1 if plan.node_local else None])
            if file.name not in names and not (plan.folder / file.name).is_file()
        )
        missing = next(unseen, None)
        if missing is not None:
            names = files.entries(plan.folder)  # whoever deleted it has committed by now
    if any(other > plan.save_id for other in save_ids.commits(names)):
        raise CheckpointError(
            f"Another job saved to {plan.folder} at the same time. Its checkpoint is kept, and "
            "this one is not. Give each job its own folder or tag."
        )
    if missing is not None:
        raise CheckpointError(
            f"Rank 0 cannot see the file of rank {missing} in {plan.folder}. Give all ranks one "
            "folder on a shared file system, or set checkpoint.use_node_local_storage."
        )
    files.put(plan.commit_file, text())


def _withdraw(plan: Plan) -> bool:
    """On rank 0: whether the commit file is gone for certain."""
    with contextlib.suppress(OSError):
        if plan.commits:
            plan.commit_file.unlink(missing_ok=True)
            return True
    return False


def _remove_data(plan: Plan) -> None:
    with contextlib.suppress(OSError):  # the next save removes what is left
        (plan.folder / plan.data.name).unlink(missing_ok=True)
        plan.folder.rmdir()  # succeeds for the last rank, if the tag was new


def _publish(plan: Plan, text: Callable[[], bytes]) -> bytes:
    """On rank 0. Returns the manifest, if other nodes need a copy."""
    if plan.commits:
        _write_fixed_names(plan, text())
    return text() if plan.commits and plan.node_local else b""


def _write_copy(plan: Plan, text: bytes) -> bool:
    """Returns whether this rank looks after a disk other than rank 0's."""
    if plan.commits or not plan.first_on_disk:
        return False
    # A node can be set to use its own disk and yet share rank 0's, and must then leave it alone.
    if save_ids.commits(files.entries(plan.folder))[:1] >= [plan.save_id]:
        return False
    _write_fixed_names(plan, text)
    return True


def _write_fixed_names(plan: Plan, text: bytes) -> None:
    files.put(plan.folder / manifest.NAME, text)
    if plan.save_latest:
        write_latest(plan.directory, plan.tag, plan.save_id, plan.data.rank)


def _is_current(plan: Plan) -> bool:
    with contextlib.suppress(CheckpointError):
        if plan.commits and (found := read_manifest(plan.folder)):
            return found[1].files[0].name == plan.data.name
    return False


def _tidy(plan: Plan, share: Share, world_size: int, own_disk: bool) -> None:
    """Collective. See Note [Delete only what is older]. A failure here costs only space."""
    garbage = cleanup.Garbage([], [], [])

    def begin(kept: set[str] | None) -> None:
        nonlocal garbage
        garbage = cleanup.find(plan.directory, plan.tag, plan.save_id, kept)
        _remove(plan, garbage.heads)

    def choose() -> tuple[set[str] | None, list[str]] | None:
        if not plan.commits:
            return None
        with files.writing(plan.directory):
            begin(kept := _tags_to_keep(plan))
        return kept, garbage.bodies

    def remove(kept: set[str] | None, of_rank_0: list[str]) -> None:
        if own_disk:
            begin(kept)
        # Where all ranks see the files, each deletes its part: there are as many files as ranks.
        _remove(
            plan, garbage.bodies if plan.node_local else of_rank_0[plan.data.rank :: world_size]
        )

    try:
        chosen = together(share, Action.CHOOSE_GARBAGE(), choose)[0]
        assert chosen is not None
        together(share, Action.DELETE_GARBAGE(), functools.partial(remove, *chosen))
    except CheckpointError as error:
        log.warn(f"{plan.folder} is saved, but older files remain and take space: {error}")
    for folder in garbage.folders:
        with contextlib.suppress(OSError):  # it also holds the user's files
            (plan.directory / folder).rmdir()
    share(Action.FINISH_SAVE(), None)


def _tags_to_keep(plan: Plan) -> set[str] | None:
    if plan.keep is None:
        return None
    return cleanup.tags_to_keep(plan.directory, plan.tag, plan.save_id, plan.keep)


def _remove(plan: Plan, paths: list[str]) -> None:
    for path in paths:
        with files.writing(plan.directory / path):
            (plan.directory / path).unlink(missing_ok=True)
