"""A folder of checkpoints: tags, `latest`, and replacing a file in one step."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from zeropp.checkpoint import from_deepspeed, manifest
from zeropp.checkpoint.stored import Checkpoint, reading
from zeropp.errors import CheckpointError

LATEST = "latest"


def tag_folder(directory: Path, tag: str) -> Path:
    path = PurePosixPath(tag)
    sound = path.parts and tag.isprintable() and tag == tag.strip() and len(tag) < 256
    if not sound or path.is_absolute() or ".." in path.parts or path.parts[0] == LATEST:
        raise CheckpointError(
            f"{tag[:100]!r} cannot be a tag: it must name a folder inside {directory}, "
            f"other than {LATEST!r}."
        )
    return directory / path


def find(directory: Path, tag: object = None) -> Path | None:
    """The tag's folder; without one, that of `latest`, or else `directory` if it is a tag's."""
    latest = directory / LATEST
    with reading(latest):
        if tag is None and latest.is_file():
            with latest.open(encoding="utf-8") as file:
                tag = file.read(1024).strip()
        if tag is not None:
            return tag_folder(directory, str(tag))
        here = (directory / manifest.NAME).is_file() or from_deepspeed.is_present(directory)
    return directory if here else None


def open_checkpoint(directory: str | os.PathLike[str], tag: object = None) -> Checkpoint:
    folder = find(Path(directory), tag)
    if folder is None:
        raise CheckpointError(f"{directory} has no file {LATEST!r}. Give a tag, or a tag's folder.")
    with reading(folder):
        if (folder / manifest.NAME).is_file():
            return manifest.read(folder)
        if from_deepspeed.is_present(folder):
            return from_deepspeed.read(folder)
        cause = "its save did not finish" if folder.is_dir() else "there is no such folder"
    raise CheckpointError(f"{folder / manifest.NAME} is missing: {cause}.")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{path} cannot be written: {error.strerror or error}.") from error


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True, mark: str = "") -> Iterator[BinaryIO]:
    """A file that appears under `path` whole, or not at all. `mark` is in its name till then."""
    partial = path.with_name(f".{path.name}.{mark}{secrets.token_hex(4)}.partial")
    with writing(path):
        make_folder(path.parent)
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            sync(path.parent)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some network and FUSE file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_others(folder: Path, pattern: str, keep: set[str]) -> None:
    """Removes the files that match, and what killed writers of such files left."""
    for path in folder.iterdir():
        if path.name not in keep and re.fullmatch(
            rf"{pattern}|\.({pattern})\.\w+\.partial", path.name
        ):
            with contextlib.suppress(OSError):  # what matters is already in place
                path.unlink()
