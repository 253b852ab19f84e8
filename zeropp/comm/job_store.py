"""The job's key-value store, for ranks that cannot reach each other in any other way."""

import contextlib
from typing import Any

import torch.distributed as dist

from zeropp.comm.deadline import within

_PATIENCE_SECONDS = 2.0


class JobStore:
    """The store dies or freezes with the rank that hosts it, so each call gives up quietly."""

    def __init__(self, store: dist.Store, prefix: str) -> None:
        self._store: Any = dist.PrefixStore(prefix, store)

    def set(self, key: str, value: str) -> None:
        with contextlib.suppress(RuntimeError):
            within(_PATIENCE_SECONDS, lambda: self._store.set(key, value))

    def append(self, key: str, value: bytes) -> None:
        with contextlib.suppress(RuntimeError):
            within(_PATIENCE_SECONDS, lambda: self._store.append(key, value))

    def get(self, key: str) -> bytes:
        """Return the value of `key`, or b"" if it is not set or the store does not answer."""

        def read() -> bytes:
            return bytes(self._store.get(key)) if self._store.check([key]) else b""

        with contextlib.suppress(RuntimeError):
            return within(_PATIENCE_SECONDS, read)
        return b""
