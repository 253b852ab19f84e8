"""What reading a config turns up, and how it is worded."""

import difflib
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_short = reprlib.Repr()
_short.maxstring = 60


class Stray(NamedTuple):
    """A key that its block does not have. `kinds` are the settings that the block does have."""

    prefix: str
    name: str
    value: Any
    kinds: dict[str, Any]


@dataclass
class Findings:
    """Each dict maps a dotted key to a sentence about it."""

    errors: dict[str, str] = field(default_factory=dict)
    ignored: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    auto: list[str] = field(default_factory=list)
    strays: list[Stray] = field(default_factory=list)

    def ignore(self, key: str, why: str, *, warn: bool = False) -> None:
        self.ignored[key] = why
        if warn:
            self.warnings.append(f"{key} has no effect: {why}.")

    def refuse(self, key: str, message: str, *, given: Iterable[str] = ()) -> None:
        """Record an error, unless it only follows from one about a `given` key."""
        if not any(f"{k}.".startswith(f"{bad}.") for k in given for bad in self.errors):
            self.errors.setdefault(key, message)


def show(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and value.bit_length() > 128:
        return "an enormous number"
    return _short.repr(value)


def printable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no terminal or file accepts."""
    return text.encode(errors="backslashreplace").decode()


def nearest(name: str, known: Iterable[str], cutoff: float) -> str | None:
    """The known name that `name` is likeliest to be a misspelling of."""
    spelt = {candidate.lower(): candidate for candidate in known}
    name = name[:100].strip().lower()
    swapped = [candidate for candidate in spelt if sorted(candidate) == sorted(name)]
    matches = swapped or difflib.get_close_matches(name, spelt, 1, cutoff)
    return spelt[matches[0]] if matches else None
