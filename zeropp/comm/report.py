"""Finding out what every rank was waiting for, once an exchange between them has failed.

The process group may be broken by then, so the ranks compare notes through the job's store. They
all append to one key, so a poll costs the store one request for each rank, not one for each pair.
"""

import time
from collections import defaultdict
from typing import Any

from zeropp.comm.collective import Collective
from zeropp.comm.job_store import JobStore
from zeropp.plan.grid import Ranks

_PATIENCE_SECONDS = 2.0
_PAUSE_SECONDS = 0.1
_LINGER_SECONDS = 0.3  # lets the others read before the rank that hosts the store exits


def report_ranks(group: Any, doing: Collective, involved: Ranks) -> str:
    """Post what this rank is `doing`. Return a line for each activity of the `involved` ranks."""
    store, notes = JobStore(group.get_group_store(), "zeropp"), {group.rank(): doing}
    deadline = time.monotonic() + _PATIENCE_SECONDS
    store.append("doing", b"%d %s\n" % (group.rank(), doing.encode()))
    while notes.keys() & involved != set(involved) and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
        for rank, note in (line.split(b" ", 1) for line in store.get("doing").splitlines()):
            notes[int(rank)] = Collective.decode(note)
    time.sleep(_LINGER_SECONDS)

    ranks_by_state = defaultdict(list)
    for each in involved:
        state = f"waiting to {notes[each]}" if each in notes else "gone, or not in a zeropp call"
        ranks_by_state[state].append(each)
    return "\n".join(f"  {_name(ranks)}: {state}" for state, ranks in ranks_by_state.items())


def _name(ranks: list[int], most: int = 8) -> str:
    rest = f" and {len(ranks) - most} more" if len(ranks) > most else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:most]))}{rest}"
