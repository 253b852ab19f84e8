"""The shards that `zero.Init` holds, for a rank that copies or saves a weight alone."""

import weakref
from typing import Protocol

import torch
from torch import Tensor

from zeropp.comm.collective import Collective
from zeropp.comm.mesh import Mesh
from zeropp.comm.pulls import Answer
from zeropp.errors import UsageError
from zeropp.state.store import Store


class _Record(Protocol):
    name: str
    module: int
    shard: Store | None


class BuiltOffer:
    """See Note [Pulls]."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._offer = mesh, mesh.offer("built weights")
        self._records = records = weakref.WeakValueDictionary[tuple[int, str], _Record]()

        async def answer(module: int, name: str) -> Answer:
            def find() -> Store | None:
                return getattr(records.get((module, name)), "shard", None)

            assert mesh.world.pulls is not None
            await mesh.world.pulls.unless_stuck(lambda: find() is not None)
            if (shard := find()) is None:
                raise UsageError(
                    f"{name} has been dropped. Until initialize, read it on all ranks."
                )
            return Answer(None, [shard.peek(0, shard.numel)])

        self._source = self._offer.add(answer)

    def add(self, record: _Record) -> None:
        self._records[record.module, record.name] = record

    def pull(self, what: Collective, record: _Record, shape: torch.Size) -> Tensor:
        assert record.shard is not None
        requests = [(shard, (record.module, record.name)) for shard in range(self._mesh.shards)]
        answers = self._mesh.pull(what, self._offer, self._source, requests)
        # A slower rank may have yet to cast its shard, which needs no message.
        whole = torch.cat([answer.tensors[0].to(record.shard.dtype) for answer in answers])
        return whole[: shape.numel()].view(shape).to(self._mesh.world.device)
