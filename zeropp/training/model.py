"""A model after sharding: its units and buckets, and where each parameter has gone.

This is a record, with no phase of its own. `Runtime` drives it.
"""

import itertools
import operator
import weakref
from typing import NamedTuple

from torch import nn
from torch.autograd.graph import Node

from zeropp import torch_private
from zeropp.comm.meshes import Meshes
from zeropp.errors import UsageError
from zeropp.plan.layout import Slot
from zeropp.plan.packed import BYTES, whole_bytes
from zeropp.plan.policy import Policy
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.shards import ShardGroup
from zeropp.training.unit import Unit


class Home(NamedTuple):
    """Where a parameter lies after sharding."""

    unit: Unit
    bucket: Bucket
    slot: Slot


class ShardedModel:
    def __init__(
        self,
        module: nn.Module,
        meshes: Meshes,
        policy: Policy,
        entries: dict[Unit, list[nn.Module]],
        gradient_nodes: list[tuple[Slot, Node]],
    ) -> None:
        self.module, self.meshes, self.policy = module, meshes, policy
        self.mesh, self.step_mesh = meshes.row, meshes.step
        self.shards = ShardGroup(self.step_mesh.split(policy.sharding.shard_depth)[0])
        self.entries = entries  # for each unit, the modules whose call needs its weights
        self.gradient_nodes = gradient_nodes  # where autograd delivers each parameter's gradient
        self.units = list(entries)
        self.buckets = [bucket for unit in self.units for bucket in unit.buckets]
        self.homes = {
            slot.param: Home(unit, bucket, slot)
            for unit in self.units
            for bucket in unit.buckets
            for slot in bucket.slots
        }
        self.slot_homes = {home.slot: home for home in self.homes.values()}  # quicker to hash
        dtypes = {bucket.dtype for bucket in self.buckets} - {BYTES}
        # If all weights share one dtype, a saved tensor of that dtype is not a cast of a weight.
        self.sole_dtype = dtypes.pop() if len(dtypes) == 1 else None
        self.whole_bytes = whole_bytes(module.parameters(), policy.resident)  # in no bucket
        # For `check_unchanged`: live views of each module's dicts of parameters and of children,
        # and a snapshot of their contents.
        tables = (table for each in module.modules() for table in torch_private.registries(each))
        self._tables = [table.values() for table in tables]
        self._members = list(itertools.chain.from_iterable(self._tables))
        weakref.finalize(self, self.mesh.world.queue.fence).atexit = False

    @property
    def gradients(self) -> list[Gradients]:
        """The `Gradients` of each bucket that is being trained."""
        return [bucket.gradients for bucket in self.buckets if bucket.gradients]

    def check_unchanged(self) -> None:
        """Refuse to train a model that is no longer the one that was sharded."""
        members = list(itertools.chain.from_iterable(self._tables))
        if len(members) == len(self._members) and all(map(operator.is_, members, self._members)):
            return
        for name, param in self.module.named_parameters():
            if param not in self.homes and param.requires_grad:
                raise UsageError(
                    f"{name} was added or replaced after zeropp.initialize, so it would never be "
                    "trained. Change the model first, or initialize it again with a new optimizer."
                )
