"""The sum of some ranks' votes in one ballot, and what a caller concludes from that of all.

See Note [Together or alone], in `ballots.py`.
"""

import enum
from collections import Counter
from typing import Any, NamedTuple


class Party(NamedTuple):
    """The ranks that have come to the same call, at the same position."""

    position: int  # how many collectives they have begun with all the ballot's ranks
    order: int
    size: int
    first: int  # the lowest rank
    flags: int
    waited: float  # seconds, by the one that came first
    patience: float  # seconds that each member adds to the party's wait
    circle: str  # the name of the set of ranks that it waits for

    def merge(self, other: "Party") -> "Party":
        return self._replace(
            size=self.size + other.size,
            first=min(self.first, other.first),
            flags=self.flags | other.flags,
            waited=max(self.waited, other.waited),
            patience=max(self.patience, other.patience),
        )

    @property
    def precedence(self) -> tuple[int, ...]:
        """Only the highest party waits. Among equals rank 0 gives way, as it often reads alone."""
        return self.position, self.order, self.size, self.first


class Tally(NamedTuple):
    parties: dict[str, Party]  # by a digest of their call
    # For each set of ranks: the fewest and the most collectives that a member has begun with it.
    positions: dict[str, tuple[int, int]]
    dropped: list[str]  # what all these ranks have dropped: see Note [Dropped too early]
    # The rest is about the absent ranks. This says how many are pulling for each call, alone.
    busy: dict[str, int]
    # The counts are of their scripts' own collectives.
    surely_made: int = -1
    perhaps_made: int = -1  # gloo counts sends too, so only a rank that is blocked is sure
    blocked: bool = False  # whether any is in a call of torch.distributed
    left: bool = False  # whether any is destroying the default process group, or has done so

    def merge(self, other: "Tally") -> "Tally":
        parties, positions = dict(self.parties), dict(self.positions)
        for digest, party in other.parties.items():
            parties[digest] = party.merge(parties[digest]) if digest in parties else party
        for name, (low, high) in other.positions.items():
            ours = positions.get(name, (low, high))
            positions[name] = min(low, ours[0]), max(high, ours[1])
        dropped = [name for name in self.dropped if name in other.dropped]
        busy = dict(Counter(self.busy) + Counter(other.busy)) if other.busy else self.busy
        absent: Any = map(max, self[4:], other[4:])
        return Tally(parties, positions, dropped, busy, *absent)

    @staticmethod
    def from_json(fields: list[Any]) -> "Tally":
        return Tally({digest: Party(*each) for digest, each in fields[0].items()}, *fields[1:])


class Verdict(enum.Enum):
    TOGETHER = enum.auto()
    ALONE = enum.auto()  # some rank has gone past this call, or is waiting at a later one
    DOUBTFUL = enum.auto()  # some rank may be waiting in a collective of the script's
    UNDECIDED = enum.auto()  # the others may only be slow


def is_passed(tally: Tally, positions: dict[str, int], collectives: int) -> bool:
    """Whether some rank has begun a collective, of ours or of the script's, that this has not."""
    ahead = (tally.positions.get(name, (0, 0))[1] > count for name, count in positions.items())
    return any(ahead) or tally.surely_made > collectives


def judge(
    tally: Tally, digest: str, size: int, positions: dict[str, int], collectives: int
) -> Verdict:
    """Judge the ballot of `size` ranks for a caller with these `positions` and `collectives`."""
    own = tally.parties[digest]
    if own.size == size and all(low == high for low, high in tally.positions.values()):
        return Verdict.TOGETHER
    # A party that does not wait for this rank, such as another shard group's, may only be slow.
    rivals = (party for party in tally.parties.values() if party.circle in positions)
    gives_way = any(party.precedence > own.precedence for party in rivals)
    if gives_way or is_passed(tally, positions, collectives):
        return Verdict.ALONE
    doubtful = tally.blocked or tally.perhaps_made > collectives
    return Verdict.DOUBTFUL if doubtful else Verdict.UNDECIDED
