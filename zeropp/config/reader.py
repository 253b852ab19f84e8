"""Turn a dict, a file, inline text or base64 into a plain dict of bounded size."""

import base64
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import hjson

from zeropp.errors import ConfigError

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

MAX_BYTES = 128 * 1024
MAX_VALUES = 10_000
MAX_DEPTH = 16
# hjson's time grows with the square of a line's length. Strict JSON has no such limit.
MAX_RELAXED_LINE = 4096

_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"


def read_config(source: ConfigSource) -> dict[str, Any]:
    """Return a private copy of the config, unvalidated and with "auto" left alone."""
    name = "The config"
    try:
        tree: Any = source
        if isinstance(source, str | os.PathLike):
            data = _inline(source)
            if data is None:
                name = f"The config file {os.fspath(source)[:200]!r}"
                with open(os.path.expanduser(source), "rb") as file:
                    data = file.read(MAX_BYTES + 1)
            tree = _parse(_decode(data))
        if not isinstance(tree, Mapping):
            raise ValueError(f"must hold keys and values, not a {type(tree).__name__}")
        return dict(_copy(tree, 1, itertools.count(1)))
    except OSError as error:
        raise ConfigError(f"{name} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"{name} {error}.") from None


def _inline(source: str | os.PathLike[str]) -> bytes | None:
    """The text that `source` holds itself, or None if it names a file."""
    if not isinstance(source, str) or os.path.exists(source):
        return None
    data = source[: 2 * MAX_BYTES].encode(errors="replace")
    if not data.lstrip().startswith(b"{"):
        try:
            data = base64.urlsafe_b64decode(data + b"==")
        except ValueError:
            return None
    return data if data.lstrip().startswith(b"{") else None


def _decode(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise ValueError(f"is larger than {MAX_BYTES // 1024} KiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if not text.strip():
        raise ValueError("is empty")
    # Pasted text brings code fences, and spaces that no parser takes for spaces.
    return re.sub(r"(?m)^```\w*", "", text).replace("\N{NO-BREAK SPACE}", " ")


def _parse(text: str) -> Any:
    try:
        try:
            return json.loads(text, object_pairs_hook=_without_duplicates)
        except json.JSONDecodeError as error:
            if max(map(len, text.splitlines()), default=0) > MAX_RELAXED_LINE:
                raise ValueError(
                    f"is not strict JSON ({error}), as it must be with lines of more "
                    f"than {MAX_RELAXED_LINE} characters"
                ) from None
        return hjson.loads(text, object_pairs_hook=_without_stray_commas)
    except hjson.HjsonDecodeError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except IndexError:
        raise ValueError("ends inside a comment or a string") from None
    except OverflowError:
        raise ValueError("holds a number that is too large") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    block: dict[str, Any] = {}
    for key, value in pairs:
        if key in block:
            raise ValueError(f"gives the key {key[:80]!r} twice in one block: keep one")
        block[key] = value
    return block


def _without_stray_commas(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """hjson runs an unquoted word to the end of its line: `True,` keeps its comma."""
    return _without_duplicates(
        [(k, v.removesuffix(",") if isinstance(v, str) else v) for k, v in pairs]
    )


def _copy(value: Any, depth: int, count: Iterator[int]) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if next(count) > MAX_VALUES:
        raise ValueError(f"holds more than {MAX_VALUES:,} values")
    if isinstance(value, Mapping):
        return {str(key): _copy(item, depth + 1, count) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_copy(item, depth + 1, count) for item in value]
    return value
