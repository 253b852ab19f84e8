"""Giving all ranks an edit that one of them has made to a whole parameter."""

import torch
from torch import Tensor

from zeropp.comm.collective import Collective
from zeropp.training.model import ShardedModel


def remember(model: ShardedModel, values: Tensor) -> Tensor | None:
    """What `share_edit` must know of the values before the edit."""
    return values.detach().to("cpu", copy=True) if model.policy.local_steps else None


def share_edit(
    model: ShardedModel, what: Collective, values: Tensor, before: Tensor | None, source: int
) -> None:
    """Make the edit of rank `source` to this rank's `values`, and undo any other. Collective.

    With local steps each group has other values, so only those that were changed are set.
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
