"""What one rank asked of its card and of its peers, in order. Ranks are numbered as in the job."""

from typing import NamedTuple


class Kernel(NamedTuple):
    stream: int
    name: str
    flops: float
    nbytes: float  # read and written
    launches: int = 1  # an operator may take several


class Copy(NamedTuple):
    stream: int
    to_host: bool  # or else from it
    nbytes: int


class Call(NamedTuple):
    """One call of NCCL's."""

    kind: str  # AllGather, AllReduce, AlltoAll, Broadcast, Recv, Reduce, ReduceScatter or Send
    nbytes: int  # of the larger of its two buffers
    communicator: str
    ranks: tuple[int, ...]  # all members; for Send and Recv, the source and the destination


class Collective(NamedTuple):
    """A group of calls, which NCCL launches as one kernel."""

    stream: int
    calls: tuple[Call, ...]


class RecordEvent(NamedTuple):
    stream: int
    event: int


class WaitEvent(NamedTuple):
    stream: int
    event: int


class HostWait(NamedTuple):
    """The host waits for a stream, or an event, or with neither for the whole card."""

    stream: int | None = None
    event: int | None = None


class HostMessages(NamedTuple):
    """The host sends a short message to some ranks, and waits for one from each of some others."""

    to: tuple[int, ...]
    sources: tuple[int, ...]


class HostMeeting(NamedTuple):
    """The hosts of `ranks` wait for each other, and then for so many messages in a row."""

    ranks: tuple[int, ...]
    messages: int


class StepEnd(NamedTuple):
    stream: int  # the one that the script computes on


class Record(NamedTuple):
    entries: list
    rank: int = 0
    ranks_per_node: int = 1
    # NCCL_LAUNCH_ORDER_IMPLICIT: no collective starts before those that were launched earlier.
    ordered_launches: bool = False
    peak_bytes: int = 0  # of the tensors on the card
