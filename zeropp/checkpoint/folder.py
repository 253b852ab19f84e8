"""A folder of checkpoints: its tags, `latest`, and which save a tag holds."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import PurePosixPath

from zeropp.checkpoint import files, from_deepspeed, manifest, save_ids
from zeropp.checkpoint.files import Location
from zeropp.checkpoint.remote import Remote
from zeropp.checkpoint.stored import Checkpoint, reading
from zeropp.errors import CheckpointError

LATEST = "latest"


def tag_folder(directory: Location, tag: str) -> Location:
    path = PurePosixPath(tag)
    sound = path.parts and tag.isprintable() and tag == tag.strip() and len(tag) < 256
    if not sound or path.is_absolute() or ".." in path.parts or path.parts[0] == LATEST:
        raise CheckpointError(
            f"{tag[:100]!r} cannot be a tag: it must name a folder inside {directory}, "
            f"other than {LATEST!r}."
        )
    return directory / path


def write_latest(directory: Location, tag: str, save_id: str, rank: int) -> None:
    """The tag is written under another name first, which stands in while `latest` is replaced."""
    path, stand_in = directory / LATEST, directory / save_ids.next_latest_name(save_id, rank)
    with files.writing(path):
        with files.creating(stand_in) as file:
            file.write(tag.encode())
        with contextlib.suppress(FileNotFoundError):  # a later save has set `latest` and tidied up
            files.move(stand_in, path)
    with contextlib.suppress(OSError):
        for name, owner in save_ids.owners(files.entries(directory)).items():
            if name.startswith(f".{LATEST}.") and owner < save_id:
                (directory / name).unlink(missing_ok=True)


def read_latest(directory: Location) -> str | None:
    """A tag is written by one call, so a killed writer leaves all of it or nothing."""
    with reading(directory / LATEST):
        if tag := _read_tag(directory / LATEST):
            return tag
        stand_ins = (directory / name for name in save_ids.next_latests(files.entries(directory)))
        # A save that runs now may have finished with its stand-in since the first look.
        return next(filter(None, map(_read_tag, stand_ins)), None) or _read_tag(directory / LATEST)


def _read_tag(path: Location) -> str | None:
    with contextlib.suppress(*files.ABSENT, IsADirectoryError):
        if isinstance(path, Remote):
            return path.read_bytes()[:1024].decode("utf-8-sig").strip()
        with path.open(encoding="utf-8-sig") as file:
            return file.read(1024).strip()
    return None


def find_tag(directory: Location, tag: object = None) -> str | None:
    """`tag`; without one, that of `latest`, or else "." if `directory` is a tag's own folder."""
    if (tag := read_latest(directory) if tag is None else tag) is not None:
        tag_folder(directory, str(tag))
        return str(tag)
    with reading(directory):
        names = files.entries(directory)
    here = manifest.NAME in names or save_ids.commits(names) or from_deepspeed.is_among(names)
    return "." if here else None


def read_manifest(folder: Location) -> tuple[bytes, manifest.Manifest] | None:
    """That of the save which the tag holds. See Note [One commit] in `commit.py`."""

    def candidates() -> Iterator[Location]:
        yield folder / manifest.NAME
        for save_id in save_ids.commits(files.entries(folder)):
            yield folder / save_ids.commit_name(save_id)

    rejected = None
    with reading(folder):
        for path in candidates():
            text = manifest.read_file(path)
            if text is not None and manifest.is_whole(text):
                parsed = manifest.parse(path, text)
                if all((folder / file.name).is_file() for file in parsed.files[:1]):
                    return text, parsed
            if path.name == manifest.NAME:
                rejected = text
    # Nothing stands in for it, so using it raises the error that says what is wrong.
    return (
        None if rejected is None else (rejected, manifest.parse(folder / manifest.NAME, rejected))
    )


def open_checkpoint(
    place: str | os.PathLike[str] | Remote, tag: object = None, model_rank: int | None = None
) -> Checkpoint:
    """Return what one model-parallel rank saved. With no `model_rank`, there must be only one."""
    rows = open_rows(place, tag)
    if model_rank not in (range(len(rows)) if len(rows) > 1 else (None, 0)):
        raise CheckpointError(
            f"{rows[0].folder} has a part of the model for each of {len(rows)} model-parallel "
            f"ranks, which only the model's own code can join. Choose one from 0 to {len(rows) - 1}"
            ", with `zeropp consolidate --model-rank`."
        )
    return rows[model_rank or 0]


def open_rows(place: str | os.PathLike[str] | Remote, tag: object = None) -> list[Checkpoint]:
    """Return what each model-parallel rank saved."""
    directory = files.locate(place)
    if (found := find_tag(directory, tag)) is None:
        raise CheckpointError(f"{directory} has no file {LATEST!r}. Give a tag, or a tag's folder.")
    folder = directory / found
    if ours := read_manifest(folder):
        with reading(folder / manifest.NAME):
            return manifest.interpret(ours[1], folder)
    with reading(folder):
        if from_deepspeed.is_among(names := files.entries(folder)):
            return [from_deepspeed.read(folder)]
    cause = "its save did not finish" if names else "there is no such folder, or it is empty"
    raise CheckpointError(f"{folder / manifest.NAME} is missing: {cause}.")
