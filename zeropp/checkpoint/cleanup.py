"""Finds what a committed save has made needless: see Note [Delete only what is older].

Only listings are read, and only files with a save's ID in their names are ever chosen, besides the
manifests of expired tags.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from zeropp.checkpoint import files, manifest, save_ids
from zeropp.checkpoint.files import Location
from zeropp.checkpoint.folder import read_latest, tag_folder


class Garbage(NamedTuple):
    """Paths inside the folder of checkpoints, to be removed in this order."""

    heads: list[str]  # without these, no reader takes the rest for a checkpoint
    bodies: list[str]
    folders: list[str]


class _Tag(NamedTuple):
    name: str
    owners: dict[str, str]  # see `save_ids.owners`
    has_manifest: bool

    @property
    def age(self) -> tuple[str, int]:
        """Higher is newer. The tags of formats 1 and 2 are in the order of their steps."""
        save_id = max(save_ids.commits(self.owners) or self.owners.values())
        return save_id, int(re.sub(r"\D", "", self.name)) if save_id == save_ids.OLD else 0


def tags_to_keep(directory: Location, tag: str, save_id: str, count: int) -> set[str]:
    """Of the older ones: enough to make `count` with the new one, and that of `latest`."""
    older = list(_older_tags(directory, tag, save_id))
    committed = sorted((each for each in older if each.has_manifest), key=lambda each: each.age)
    kept = {each.name for each in committed[::-1][: count - 1]}
    if (latest := read_latest(directory)) and latest != tag:
        # Compared by their files, since `latest` may name a link.
        named = save_ids.owners(files.entries(tag_folder(directory, latest)))
        kept |= {each.name for each in older if each.owners.keys() & named}
    return kept


def find(directory: Location, tag: str, save_id: str, kept: Collection[str] | None) -> Garbage:
    """The tag's own older saves and, unless `kept` is None, the older tags that it leaves out."""
    garbage = Garbage([], [], [])

    def add(folder: str, names: Collection[str]) -> None:
        for name in sorted(names):
            is_head = name.startswith(("commit-", "rank0-"))
            (garbage.heads if is_head else garbage.bodies).append(f"{folder}/{name}")

    owners = save_ids.owners(files.entries(tag_folder(directory, tag)))
    add(tag, [name for name, owner in owners.items() if owner < save_id])
    for each in () if kept is None else _older_tags(directory, tag, save_id):
        if each.name not in (kept or ()):
            if each.has_manifest and manifest.is_ours(directory / each.name / manifest.NAME):
                garbage.heads.append(f"{each.name}/{manifest.NAME}")
            add(each.name, each.owners)
            path = PurePosixPath(each.name)
            garbage.folders.extend(map(str, [path, *path.parents[:-1]]))
    return garbage


def _older_tags(directory: Location, tag: str, save_id: str) -> Iterator[_Tag]:
    """The folders in which all saves began before this one, and were made under that very name.

    That leaves out a checkpoint that the user has copied or renamed, and other runs in subfolders.
    """
    own = PurePosixPath(tag)
    for path, names in _walk(directory, PurePosixPath(), len(own.parts)):
        owners = save_ids.owners(names)
        older = all(o < save_id and save_ids.is_for(o, str(path)) for o in owners.values())
        if owners and older and path != own:
            yield _Tag(str(path), owners, manifest.NAME in names)


def _walk(
    directory: Location, path: PurePosixPath, depth: int
) -> Iterator[tuple[PurePosixPath, Collection[str]]]:
    """No deeper than the new tag is, as the folder may also hold a dataset."""
    try:
        names = files.entries(directory / path)
    except PermissionError:  # such as lost+found
        return
    if path.parts:
        yield path, names
    for name, is_folder in names.items():
        if is_folder and len(path.parts) < depth:
            yield from _walk(directory, path / name, depth)
