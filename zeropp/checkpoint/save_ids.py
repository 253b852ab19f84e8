"""The ID in the name of each file that a save makes.

An ID is 32 hex digits: 16 of time, 8 random ones, and 8 of a checksum of the tag. So a listing
shows which of two saves began later, and whether a file lies where it was written or is a copy.
Formats 1 and 2 had 16 random digits, and those count as older than all others.
"""

import re
import secrets
import time
import zlib
from collections.abc import Iterable
from pathlib import PurePosixPath

DATA_FILE = r"rank\d+-(?:[0-9a-f]{16}){1,2}\.safetensors"
_ID = "([0-9a-f]{32})"
_COMMIT = re.compile(rf"commit-{_ID}\.json")
_NEXT_LATEST = re.compile(rf"\.latest\.{_ID}\.\d+")
_OF_A_SAVE = re.compile(
    rf"rank\d+-{_ID}\.safetensors|{_COMMIT.pattern}|{_NEXT_LATEST.pattern}"
    # Formats 1 and 2, and what their killed writers left.
    r"|\.?rank\d+-[0-9a-f]{16}\.safetensors(?:\.\w+\.partial)?"
    r"|\.(?:manifest\.json|latest)\.\w+\.partial"
)
OLD = "0"  # stands for every ID of formats 1 and 2


def new(tag: str, after: Iterable[str]) -> str:
    """One that is above those of `after`, even if this machine's clock is behind."""
    moment = max([time.time_ns(), *(int(earlier[:16], 16) + 1 for earlier in after)])
    return f"{moment:016x}{secrets.token_hex(4)}{_checksum(tag)}"


def is_for(save_id: str, tag: str) -> bool:
    """Whether that save was made under this tag. An old ID does not say, but a default tag does."""
    if save_id == OLD:
        return bool(re.fullmatch(r"global_step\d+", tag))
    return save_id.endswith(_checksum(tag))


def _checksum(tag: str) -> str:
    return f"{zlib.crc32(bytes(PurePosixPath(tag))):08x}"


def data_name(save_id: str, rank: int) -> str:
    return f"rank{rank}-{save_id}.safetensors"


def commit_name(save_id: str) -> str:
    return f"commit-{save_id}.json"


def next_latest_name(save_id: str, rank: int) -> str:
    return f".latest.{save_id}.{rank}"


def owners(names: Iterable[str]) -> dict[str, str]:
    """Those of `names` that saves have made, each with its save's ID."""
    matches = filter(None, map(_OF_A_SAVE.fullmatch, names))
    return {match[0]: match[1] or match[2] or match[3] or OLD for match in matches}


def commits(names: Iterable[str]) -> list[str]:
    """The IDs that have a commit file among `names`, newest first."""
    return sorted((m[1] for m in map(_COMMIT.fullmatch, names) if m), reverse=True)


def next_latests(names: Iterable[str]) -> list[str]:
    """Newest first."""
    return sorted(filter(_NEXT_LATEST.fullmatch, names), reverse=True)
