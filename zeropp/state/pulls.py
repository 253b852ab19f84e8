"""The weights of a bucket, for a rank that reads alone: see Note [Pulls].

Nothing here changes any rank's state. What a collective would have done first, such as publishing a
step's weights or taking edits into the masters, is worked out on the puller's copy.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zeropp.comm.collective import Action
from zeropp.comm.mesh import Mesh
from zeropp.comm.pulls import Answer
from zeropp.formats import QUANT_GROUP, message_bytes
from zeropp.ops import partition
from zeropp.plan.layout import Slot
from zeropp.plan.policy import EXACT, Encoding
from zeropp.state.bucket import Bucket, Weights
from zeropp.state.edits import Watch
from zeropp.torch_private import without_autograd


def pull_weights(bucket: Bucket) -> Tensor:
    """Return a new whole buffer with the bits that a publish and a gather would give now."""
    return without_autograd(lambda: _pull_weights(bucket))


def _pull_weights(bucket: Bucket) -> Tensor:
    plan, device = bucket.plan, bucket.shard_mesh.world.device
    if bucket.publishes_to_peers and bucket.state is Weights.CURRENT:
        mesh, kind = bucket.gathering, "working"  # this node's replica has it all
    else:
        mesh, kind = bucket.shard_mesh, "delta" if plan.publishing.delta else "shard"
    answers = _pull(bucket, mesh, kind, dict.fromkeys(range(mesh.shards), ()))
    whole = torch.empty(bucket.numel, dtype=bucket.dtype, device=device)
    for part, (is_published, tensors) in zip(whole.view(mesh.shards, -1), answers, strict=True):
        if plan.stored.bits is not None:
            messages = tensors[0].to(device).view(len(part) // bucket.shard_numel, -1)
            partition.decode(messages, part, plan.stored.bits)
        elif is_published or plan.publishing == EXACT:
            part.copy_(tensors[0])
        else:
            if plan.publishing.delta:
                part.copy_(tensors[1])
            _recode(tensors[0].to(device), part, plan.publishing)
    _lay_edits_over(bucket, whole, 0)
    if plan.stored == EXACT and plan.policy.gathering != EXACT:
        for part in whole.view(bucket.gathering.shards, -1):
            _recode(part, part, plan.policy.gathering)
    return whole


def _recode(values: Tensor, out: Tensor, encoding: Encoding) -> None:
    """Leave in `out` what the receiver of a message of `values` would have."""
    assert encoding.bits is not None
    message = out.new_empty(message_bytes(len(values), encoding.bits), dtype=torch.uint8)
    partition.encode(values, message, encoding.bits, base=out if encoding.delta else None)
    partition.decode(message[None], out, encoding.bits, add=encoding.delta)


def pull_masters(bucket: Bucket, part: range, dtype: torch.dtype) -> Tensor:
    """Return a `part` of the whole masters in `dtype`, with the edits that they have yet to absorb.

    `part` must cover whole quantization groups.
    """
    return without_autograd(lambda: _pull_masters(bucket, part, dtype))


def pull_master(bucket: Bucket, slot: Slot, dtype: torch.dtype) -> Tensor:
    """Return the flat master of one parameter, or its bytes if it is packed."""
    parts = []
    for stretch in slot.stretches:
        padded = range(stretch.start, stretch.stop + -len(stretch) % QUANT_GROUP)
        parts.append(pull_masters(bucket, padded, dtype)[: len(stretch)])
    return slot.split.joined(torch.cat(parts)) if slot.split else parts[0]


def _pull_masters(bucket: Bucket, part: range, dtype: torch.dtype) -> Tensor:
    plan, mesh, size = bucket.plan, bucket.shard_mesh, bucket.shard_numel
    values = torch.empty(len(part), dtype=dtype, device=mesh.world.device)
    ranges = {
        shard: (max(part.start - shard * size, 0), min(part.stop - shard * size, size))
        for shard in (range(part.start // size, -(-part.stop // size)) if part else ())
    }
    # Working weights that were published exactly are the rounded masters, in half the bytes.
    kind = "shard" if plan.publishing == EXACT and dtype == bucket.dtype else "master"
    # Below stage 3 this rank's parameters have the edits, which a slower peer may have yet to make.
    own = bucket.whole if plan.policy.resident and bucket.state is Weights.CURRENT else None
    if plan.stored.bits is None:
        answers = _pull(bucket, mesh, kind, ranges)
    else:  # a message can only be decoded whole
        answers = _pull(bucket, mesh, "shard", dict.fromkeys(ranges, ()))
    for (shard, (start, stop)), (_, tensors) in zip(ranges.items(), answers, strict=True):
        found = [tensor.to(values.device) for tensor in tensors]
        if plan.stored.bits is not None:
            decoded = values.new_empty(size, dtype=bucket.dtype)
            partition.decode(found[0][None], decoded, plan.stored.bits)
            found = [decoded[start:stop]]
        first = shard * size + start
        if own is not None:
            found[1:2] = [own[first:][: stop - start]]
        values[first - part.start :][: stop - start].copy_(_with_edits(*found))
    _lay_edits_over(bucket, values, part.start)
    return values


def _with_edits(
    master: Tensor, working: Tensor | None = None, hashes: Tensor | None = None
) -> Tensor:
    """Return what `Bucket.absorb_edits` would make of `master`."""
    if working is None:
        return master
    edited = master.to(working.dtype) != working
    if hashes is not None:
        changed = Watch(working).hashes != hashes
        edited &= changed.repeat_interleave(QUANT_GROUP)
    return torch.where(edited, working, master)


def _lay_edits_over(bucket: Bucket, values: Tensor, start: int) -> None:
    for edit in list(bucket.shelf.edits):
        edit.lay_over(values, start)


def _pull(
    bucket: Bucket, mesh: Mesh, kind: str, ranges: Mapping[int, Sequence[Any]]
) -> list[Answer]:
    # A rank publishes with its peers, or else by itself, and then whenever it likes.
    is_published = bucket.publishes_to_peers and bucket.state is Weights.CURRENT
    requests = [
        (shard, (kind, bucket.generation, is_published, *each)) for shard, each in ranges.items()
    ]
    return mesh.pull(Action.READ_BUCKET(bucket.name), bucket.offer, bucket.source, requests)
