"""Putting a function of ours around one of another library's."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from zeropp import log


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Route calls through `wrapper`, which gets the original as its first argument."""
    if (original := getattr(owner, name, None)) is None:
        home = getattr(owner, "__module__", owner.__name__)
        library = home.partition(".")[0]
        log.warn_once(
            f"{library} {sys.modules[library].__version__} has no {owner.__name__}.{name}, which "
            "zeropp adapts, so that part of it runs as it would on DeepSpeed. docs/huggingface.md "
            "lists the changes, and the releases that are tested."
        )
        return
    setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))
