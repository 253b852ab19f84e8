"""Messages between the ranks that hold the same shard in each shard group. See Note [Local steps].

They go from host to host, outside the job queue and under a tag of their own, so that a slow link
holds up no collective inside a shard group.
"""

import hashlib
import pickle
from typing import Any

import torch
from torch import Tensor

from zeropp.comm.collective import Action, Collective
from zeropp.comm.control import FIRST_FREE_TAG, Control
from zeropp.comm.mesh import Mesh
from zeropp.errors import RankError


class Counterparts:
    """This rank and its counterpart in each other shard group. For one thread at a time."""

    def __init__(self, job: Mesh, group_size: int) -> None:
        """Collective over `job`. `group_size` is the number of ranks in a shard group."""
        world, self._job = job.world, job
        self._ranks = job.control.ranks()[job.rank % group_size :: group_size]
        self.size, self.position = len(self._ranks), self._ranks.index(world.rank)
        self._peers = [rank for rank in self._ranks if rank != world.rank]
        self._control = Control(world.host_group, world.size, job.control.timeout_seconds)
        job.run(Action.CONNECT_COUNTERPARTS(), lambda: job.control.connect(self._peers))

    def all_gather(self, what: Collective, own: Tensor) -> Tensor:
        """Return every shard group's host tensor `own`, as the rows of a matrix."""
        pinned = self._job.world.device.type == "cuda"
        with torch.inference_mode(False):
            rows = torch.empty(self.size, len(own), dtype=own.dtype, pin_memory=pinned)
        rows[self.position].copy_(own)
        label = bytearray(hashlib.blake2b(what.encode(), digest_size=8).digest())
        labels = {peer: bytearray(len(label)) for peer in self._peers}
        control, tag = self._control, FIRST_FREE_TAG + self._job.control.number
        control.timeout_seconds, control.doing = self._job.control.timeout_seconds, what
        # Labels first, since gloo aborts the process on a message that is larger than expected.
        control.exchange([(peer, label) for peer in self._peers], list(labels.items()), tag)
        if others := [peer for peer, theirs in labels.items() if theirs != label]:
            raise RankError(
                f"Rank {control.rank} was about to {what}, but rank {others[0]} was at another "
                "exchange. With local steps, every group must call step as often as the others, "
                "and save, export and synchronize at the same steps."
            )
        receives = [(peer, rows[self._ranks.index(peer)]) for peer in self._peers]
        control.exchange([(peer, rows[self.position]) for peer in self._peers], receives, tag)
        self._job.links[-1].bytes_sent += len(self._peers) * own.nbytes
        return rows

    def from_first(self, what: Collective, own: Any) -> Any:
        """Return the first shard group's `own`, a Python value whose tensors are on the host."""
        data = bytearray(b"\0" if self.position else pickle.dumps(own))
        size = int(self.all_gather(what, torch.tensor([len(data)], device="cpu"))[0])
        padded = torch.frombuffer(data.ljust(size, b"\0"), dtype=torch.uint8)
        return pickle.loads(self.all_gather(what, padded)[0].numpy().tobytes())
