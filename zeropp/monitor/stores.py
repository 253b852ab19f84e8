"""An engine's lasting buffers, as both `engine.stats` and an out-of-memory report count them."""

from zeropp.optim.stepper import Stepper
from zeropp.state.store import Store
from zeropp.training.model import ShardedModel


def stores_by_kind(model: ShardedModel, stepper: Stepper | None) -> dict[str, list[Store]]:
    kinds: dict[str, list[Store]] = {
        "weights": [bucket.working for bucket in model.buckets],
        "masters": [store for bucket in model.buckets for store in bucket.master_stores()],
        "gradients": [store for each in model.gradients for store in each.stores()],
        "optimizer": [],
    }
    if stepper:
        kinds["masters"] += stepper.exchanger.anchors.values() if stepper.exchanger else ()
        kinds["masters"] += stepper.master_stores()
        kinds["optimizer"] += stepper.state_stores()
    return kinds
