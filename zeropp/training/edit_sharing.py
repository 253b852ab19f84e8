"""Giving all ranks an edit that one of them has made to a whole parameter."""

import torch
from torch import Tensor

from zeropp.comm.collective import Collective
from zeropp.training.model import ShardedModel


def remember(model: ShardedModel, values: Tensor) -> Tensor | None:
    """Return the `before` that `share_edit` needs: a copy of `values`, with local steps only."""
    return values.detach().to("cpu", copy=True) if model.policy.local_steps else None


def share_edit(
    model: ShardedModel, what: Collective, values: Tensor, before: Tensor | None, source: int
) -> None:
    """Apply rank `source`'s edit of `values` on every rank, and undo other ranks'. Collective.

    With local steps each shard group has different values, so only the changed elements are set.
    """
    if before is None:
        model.mesh.broadcast(what, values, source)
        return
    edited, before = values.detach().clone(), before.to(values.device)
    changed = edited != before
    if model.mesh.any(what, model.mesh.rank == source and bool(changed.any())):
        model.mesh.broadcast(what, edited, source)
        model.mesh.broadcast(what, changed, source)
        before = torch.where(changed, edited, before)
    values.data.copy_(before)
