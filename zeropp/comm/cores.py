"""A rank's fair share of its host's cores."""

import os
import socket
from collections import Counter

from zeropp.comm.control import Control


def own_cores(control: Control) -> int:
    """Return how many threads this rank can run without crowding the others. Collective.

    Launchers may bind each rank to its own cores, or to a socket, or leave all ranks all cores. So
    each core that this rank may use is split among the ranks that may use it too.
    """
    host, allowed = socket.gethostname(), os.sched_getaffinity(0)
    masks = control.all_gather_object((host, sum(1 << core for core in allowed)))
    beside = [mask for other, mask in masks if other == host]
    cores_by_users = Counter(sum(mask >> core & 1 for mask in beside) for core in allowed)
    return max(1, int(sum(cores / users for users, cores in cores_by_users.items())))
