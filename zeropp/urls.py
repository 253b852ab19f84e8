"""Tells a URL from a path, and keeps its credentials out of messages."""

import os
import re
from urllib.parse import quote, unquote

HIDDEN = "***"
# People paste passwords unescaped, so one may hold "/" and "@": it runs to the last "@" before the
# next link of a chain such as "zip://a::ftp://b".
_USER = re.compile(r"(?<=:/)/?([^/:@\s]*:(?!:\w+:/)(?:(?!::\w+:/).)*|[^/\s]*)@")
_QUERY = re.compile(r"\?((?:(?!::\w+:/)[^\s'\"])+)")
_COLLAPSED = re.compile(r"(?:\w+::)*(\w+):/")


def is_url(place: str | os.PathLike[str]) -> bool:
    """Also if `pathlib.Path` has made "s3:/bucket" of it."""
    text = os.fspath(place)
    if "://" not in text and (collapsed := _COLLAPSED.match(text)):
        import fsspec

        return collapsed[1] in fsspec.available_protocols()
    return "://" in text


def shown(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    # The two may overlap: a password can hold "?", and a query "@".
    spans = [found.span(1) for pattern in (_USER, _QUERY) for found in pattern.finditer(text)]
    letters = list(text)
    for start, stop in spans:
        letters[start:stop] = "\0" * (stop - start)
    return re.sub("\0+", HIDDEN, "".join(letters))


def credentials(url: str) -> list[str]:
    """What may be secret in it, longest first, in each spelling that a library might print."""
    found = []
    for user in _USER.findall(url):
        name, _, password = user.partition(":")
        # A parser that stops at one of these characters prints only a part of the password.
        parts = [part for part in re.split(r"[/@?#:]", password) if len(part) > 3]
        found += [user, password or name, *parts]
    for query in _QUERY.findall(url):
        values = [pair.partition("=")[2] for pair in query.split("&")]
        found += [query, *(value for value in values if len(value) > 3)]
    spellings = {form for each in found for form in (each, unquote(each), quote(each, safe=""))}
    return sorted(spellings - {""}, key=len, reverse=True)


def describe(error: BaseException, url: str) -> str:
    """A library's error about `url`, fit for a log."""
    text = f"{type(error).__name__}: {error}"
    for secret in credentials(url):
        text = text.replace(secret, HIDDEN)
    return shown(" ".join(text.split())).removesuffix(".")
