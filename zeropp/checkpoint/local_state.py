"""State that only the same ranks with the same settings can use: LoCo's errors and replicas."""

import hashlib
from collections.abc import Container, Iterable

from zeropp.comm.collective import Action
from zeropp.comm.transfer import alone
from zeropp.plan.layout import Slot
from zeropp.plan.packed import BYTES
from zeropp.state.bucket import Bucket
from zeropp.state.store import Store
from zeropp.training.model import ShardedModel


def local_state(buckets: Iterable[Bucket], *, errors: bool = True) -> dict[str, Store]:
    """This rank's, each under the name of its bucket's first parameter."""
    found = {}
    for bucket in buckets:
        left_out = bucket.gradients.reducer.local_state() if bucket.gradients and not errors else {}
        for key, store in bucket.local_state().items():
            if key not in left_out:
                found[f"{bucket.slots[0].name}/{key}"] = store
    return found


def intact_buckets(model: ShardedModel, slots: Container[Slot]) -> list[Bucket]:
    """Those made only of `slots` that are still where `initialize` found them.

    A replica or the 8-bit codes of any other would bring back the values of a replaced module.
    """
    live = dict(model.module.named_parameters(remove_duplicate=False))
    return [
        bucket
        for bucket in model.buckets
        if all(slot in slots and live.get(slot.name) is slot.param for slot in bucket.slots)
    ]


def local_signature(model: ShardedModel) -> str:
    """Two models can use each other's local state if this is equal.

    It is part of the checkpoint format: if the text that is hashed changed, saved errors and
    replicas would be taken for another layout's and dropped.
    """
    policy = model.policy
    hops = [(hop.size, hop.crosses_nodes) for hop in policy.sharding.hops]
    weights = (policy.sharding.working_depth, policy.publishing.bits, policy.publishing.delta)
    floats = [bucket for bucket in model.buckets if bucket.dtype is not BYTES]
    buckets = [(b.slots[0].name, b.numel, str(b.dtype), b.trainable) for b in floats]
    shapes = {key: store.shape for key, store in local_state(model.buckets).items()}
    splits = [slot.split for slot in model.slot_homes if slot.split]
    return hashlib.sha256(repr((hops, weights, buckets, shapes, *splits)).encode()).hexdigest()


def restore_replicas(model: ShardedModel) -> None:
    """Once every rank has loaded its own share of them. Collective."""

    def job() -> None:
        for bucket in model.buckets:
            alone(bucket.restore_replica_now())

    model.mesh.submit(Action.RESTORE_REPLICAS(), job)
    model.mesh.drain(host=True)
