"""Messages between the ranks of one host, through rings in memory that they all map.

The memory is a memfd, so it has no name to leave behind and needs no room in /dev/shm. Messages
are copied in and out, so no rank ever depends on the lifetime of another's buffer.
"""

import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from zeropp import log
from zeropp.op_builder import SharedMemoryBuilder
from zeropp.ops.native import export

_SWITCH = "ZEROPP_SHARED_MEMORY"
_OUTGOING_BYTES, _SMALLEST_RING = 1 << 20, 64 << 10

_BUILD_FIX = "Run `zeropp build shared_memory` there to see more"
_MAKE_FIX = "Allow memfd_create, and raise the limits in `ulimit -a`"
_OPEN_FIX = "Run a node's ranks as one user in one container"


class SharedMemory:
    """The rings between this rank and the other `ranks` of its host. Made by `connect_host`."""

    def __init__(self, fd: int, rank: int, ranks: range) -> None:
        self.ranks = ranks
        native = SharedMemoryBuilder().load()
        self._rings = native.Rings(fd, ranks.start, len(ranks), rank, ring_bytes(len(ranks)))

    def transfer(
        self,
        sends: Sequence[tuple[int, Tensor | bytes | bytearray]],
        receives: Sequence[tuple[int, Tensor | bytearray]],
        tag: int,
        seconds: float,
    ) -> None:
        """Send and receive contiguous host buffers, each paired with a global rank, all at once.

        Messages between two ranks arrive in the order sent: the tag is checked, not searched for.
        Raises RuntimeError on another tag or size, a dead peer, or `seconds` without progress.
        An error, or Ctrl-C, also closes this end. One thread at a time may call it.
        """
        self._rings.transfer(
            [(to, export(data) if isinstance(data, Tensor) else data) for to, data in sends],
            [(of, export(data) if isinstance(data, Tensor) else data) for of, data in receives],
            tag,
            seconds,
        )

    def close(self) -> None:
        """Unmap the rings. Any transfer that waits in this rank, or for it, raises."""
        self._rings.close()


def ring_bytes(ranks: int) -> int:
    """Return the size of a ring on a host of `ranks`: how far a writer can run ahead."""
    return max(_OUTGOING_BYTES // (ranks - 1), _SMALLEST_RING)


class _Offer(NamedTuple):
    """What a rank tells the others of its node. Only the node's first rank offers a file."""

    willing: bool
    failure: str | None = None
    path: str = ""
    name: str = ""


def connect_host(
    rank: int, node: range, all_gather: Callable[[Any], list[Any]]
) -> SharedMemory | None:
    """Join the ranks of `node`, or return None on all of them. Collective over the whole job."""
    offer, memory = _offer(rank, node)
    try:
        offers = all_gather(offer)[node.start : node.stop]
        willing = all(theirs.willing for theirs in offers)
        failure = offer.failure if willing else None
        if willing and rank != node.start and not any(theirs.failure for theirs in offers):
            try:
                memory = SharedMemory(_open(offers[0]), rank, node)
            except OSError as error:
                failure = _explain(rank, f"open rank {node.start}'s memory", error, _OPEN_FIX)
        failures = all_gather(failure)
        if any(failures):  # only rank 0 logs, so it speaks for every node
            log.warn_once(next(filter(None, failures)))
        if not willing or any(failures[node.start : node.stop]):
            return None
        joined, memory = memory, None
        return joined
    finally:
        if memory is not None:
            memory.close()


def _offer(rank: int, node: range) -> tuple[_Offer, SharedMemory | None]:
    if len(node) == 1 or os.environ.get(_SWITCH) == "0":
        return _Offer(willing=False), None
    try:
        native = SharedMemoryBuilder().load()
    except Exception as error:  # catch everything: the other ranks wait for this rank's offer
        return _Offer(True, _explain(rank, "load the shared_memory op", error, _BUILD_FIX)), None
    if rank != node.start:
        return _Offer(True), None
    name = f"zeropp-{secrets.token_hex(16)}"
    try:
        fd = native.create_file(name)
        memory = SharedMemory(fd, rank, node)
    except OSError as error:
        return _Offer(True, _explain(rank, "make shared memory", error, _MAKE_FIX)), None
    return _Offer(True, path=f"/proc/{os.getpid()}/fd/{fd}", name=name), memory


def _open(offer: _Offer) -> int:
    # On another host the path may lead to any file or device, so look before opening it.
    if offer.name not in os.readlink(offer.path):
        raise OSError(f"{offer.path} is another file here")
    return os.open(offer.path, os.O_RDWR)


def _explain(rank: int, action: str, error: Exception, fix: str) -> str:
    cause = str(error).partition("\n")[0].rstrip(".:")
    return (
        f"Rank {rank} cannot {action} ({cause}), so its node's ranks talk through gloo, which is "
        f"slower. {fix}, or set {_SWITCH}=0 to choose gloo."
    )
