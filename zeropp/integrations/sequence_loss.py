"""Trainer's loss under sequence parallelism, weighted as it is without.

Trainer divides a step's summed losses by the step's number of labels, so each label counts alike.
On slices it would instead average the micro-batches' means, and a label of a short sequence would
count for more than one of a long sequence. So we count the labels, and give the model that count.
"""

import inspect
import weakref
from typing import Any, NamedTuple

from torch import Tensor

from zeropp.comm.sequence_group import SequenceGroup, existing_group
from zeropp.comm.world import current_world
from zeropp.integrations.sequence_parallel import size_of
from zeropp.integrations.wrapping import wrap
from zeropp.sequence.forwards import whole_sum
from zeropp.sequence.slices import IGNORED

_AUX_WEIGHT = "router_aux_loss_coef"  # TRL passes it with the batch


class _Count(NamedTuple):
    """Of the step that a trainer is in, over the groups that share the count."""

    labels: Tensor
    micro_batches: int


_counts: "weakref.WeakKeyDictionary[Any, _Count]" = weakref.WeakKeyDictionary()


def apply(module: Any) -> None:
    wrap(module.Trainer, "get_batch_samples", _count_labels)
    wrap(module.Trainer, "compute_loss", _weigh_by_labels)


def _group_of(trainer: Any) -> SequenceGroup | None:
    size = size_of(trainer.accelerator)
    return existing_group(current_world(), size) if size > 1 else None


def _takes_a_count(model: Any) -> bool:
    """By Trainer's own rule, whose answer it overwrites under sequence parallelism."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # from PEFT's
    kinds = [each.kind for each in inspect.signature(model.forward).parameters.values()]
    return bool(getattr(model, "accepts_loss_kwargs", inspect.Parameter.VAR_KEYWORD in kinds))


def _count_labels(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The count is kept from Trainer, so a subclass with a loss of its own sees no change."""
    batches, theirs = original(trainer, *args, **kwargs)
    if not (group := _group_of(trainer)) or not batches or "shift_labels" not in batches[0]:
        return batches, theirs
    if _takes_a_count(trainer.model) and getattr(trainer, "loss_is_scaled_for_ga", None) is None:
        own: Any = sum((batch["shift_labels"] != IGNORED).sum() for batch in batches)
        counts = trainer.accelerator.gather(own.to(trainer.args.device)[None])
        if not trainer.args.average_tokens_across_devices:
            counts = counts.narrow(0, group.ranks[0], group.size)
        micro_batches = len(batches) * len(counts) // group.size
        _counts[trainer] = _Count(counts.sum().clamp(min=1), micro_batches)
    return batches, theirs


def _weigh_by_labels(
    original: Any,
    trainer: Any,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    *a: Any,
    **k: Any,
) -> Any:
    group = _group_of(trainer)
    count = _counts.get(trainer) if group else None
    if count is None or group is None or not trainer.model.training:
        return original(trainer, model, inputs, return_outputs, *a, **k)
    inputs = {"labels": inputs["shift_labels"], **inputs, "num_items_in_batch": count.labels}
    if _AUX_WEIGHT in inputs:  # TRL averages the auxiliary losses, where Trainer adds them up
        inputs[_AUX_WEIGHT] = inputs[_AUX_WEIGHT] / count.micro_batches
    outputs = model(**inputs)
    # Trainer and the engine will go on to average over the micro-batches and the groups.
    loss = whole_sum(group, outputs.loss.float()) * count.micro_batches
    return (loss, outputs) if return_outputs else loss
