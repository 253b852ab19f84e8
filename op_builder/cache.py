"""Where compiled ops are kept. A build is found whole or not at all."""

import fcntl
import glob
import hashlib
import json
import logging
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .toolchain import BuildError

LIBRARY = "op.so"
PREBUILT = Path(__file__).resolve().parent / "prebuilt"
_RECORD = "build.json"
_ABANDONED_AFTER_SECONDS = 24 * 3600  # far longer than any build takes

# Not zeropp.log: that imports torch and silences all ranks but one, and any rank may build.
logger = logging.getLogger("zeropp")


class Build(NamedTuple):
    library: Path
    facts: dict[str, Any]  # which tools made it, and for which cards


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def preferred_folder() -> Path:
    if chosen := os.environ.get("ZEROPP_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    base = os.environ.get("TORCH_EXTENSIONS_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(base), "zeropp").absolute()


def _spare_folder() -> Path:
    return Path(os.environ.get("TMPDIR") or "/tmp", f"zeropp-{os.getuid()}").absolute()


def _is_private(folder: Path) -> bool:
    """Anyone can create the spare folder's name, and we run the code that we find in it."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def readable_folders() -> list[Path]:
    spare = _spare_folder()
    return [preferred_folder(), spare] if _is_private(spare) else [preferred_folder()]


def _why_unwritable(folder: Path, mode: int = 0o777) -> str | None:
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error.strerror
    return None


def writable_folder() -> Path:
    preferred, spare = preferred_folder(), _spare_folder()
    if (reason := _why_unwritable(preferred)) is None:
        return preferred
    problem = f"The op cache {preferred} cannot be written ({reason})"
    fix = "Set ZEROPP_CACHE_DIR to a folder that you can write."
    if _why_unwritable(spare, mode=0o700) or not _is_private(spare):
        raise BuildError(f"{problem}, and {spare} is not a private, writable folder. {fix}")
    logger.warning(f"{problem}, so {spare} is used. {fix}")
    return spare


def _records(folder: Path, key: str) -> list[Path]:
    # Unlike Path.glob, this finds nothing in a folder that may not be read, and does not raise.
    records = [folder / name for name in glob.glob(f"{key}-*/{_RECORD}", root_dir=folder)]
    return sorted(records, key=os.path.getmtime, reverse=True)


def builds_in(folders: Iterable[Path], key: str) -> Iterator[Build]:
    """The undamaged builds of one version of an op, newest first. Half a library would crash."""
    for record in (path for folder in folders for path in _records(folder, key)):
        with suppress(OSError, ValueError, KeyError, TypeError):
            facts = json.loads(record.read_text())
            library = record.with_name(LIBRARY)
            if facts.pop("checksum") == hashlib.sha256(library.read_bytes()).hexdigest():
                yield Build(library, facts)


@contextmanager
def workspace(folder: Path, key: str) -> Iterator[Path]:
    """An empty folder, held by one process at a time. The kernel unlocks for a killed holder.

    NFS and Lustre can be mounted so that a lock holds only within a node. Each node then builds for
    itself, so the folder is named after the node, and other nodes' folders may be in use.
    """
    ours = f".{key}.tmp{_node_name()}-"
    lock = os.open(folder / f".{key}.lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        # Where a file system has no locks each process builds for itself, which is still safe.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            long_ago = time.time() - _ABANDONED_AFTER_SECONDS
            for other in folder.glob(f".{key}.tmp*"):
                if other.name.startswith(ours) or other.stat().st_mtime < long_ago:
                    shutil.rmtree(other, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=ours, dir=folder) as scratch:
            yield Path(scratch)
    finally:
        os.close(lock)


def _node_name() -> str:
    """Containers on different nodes may have one host name, but their kernels' boot ids differ."""
    boot_id = ""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return digest(socket.gethostname(), boot_id)


def publish(library: Path, folder: Path, key: str, facts: dict[str, Any]) -> Build:
    """Move a build into the cache, unless another node was first.

    A whole build is never replaced: on NFS that would crash the processes that have loaded it.
    """
    checksum = hashlib.sha256(library.read_bytes()).hexdigest()
    staged, home = library.with_name("staged"), folder / f"{key}-{digest(facts)}"
    staged.mkdir()
    library.rename(staged / LIBRARY)
    (staged / _RECORD).write_text(json.dumps({**facts, "checksum": checksum}))
    try:
        staged.rename(home)
    except OSError:
        if not any(build.library.parent == home for build in builds_in([folder], key)):
            for name in (LIBRARY, _RECORD):  # the one that is there is damaged
                (staged / name).replace(home / name)
    return Build(home / LIBRARY, facts)
