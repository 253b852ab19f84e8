"""Taking in a user's model: checking it, and starting every rank from rank 0's values."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zeropp import log
from zeropp.comm.collective import Action
from zeropp.comm.mesh import Mesh
from zeropp.config import Config
from zeropp.config.keys import KEEP_IN_FP32
from zeropp.errors import RankError, UsageError
from zeropp.plan.bucket import BucketPlan
from zeropp.plan.grid import Ranks
from zeropp.plan.layout import Slot, full_shape
from zeropp.plan.packed import BYTES, is_plain
from zeropp.plan.precision import Precision, matching
from zeropp.plan.topology import own_range
from zeropp.state.managers import manager_of
from zeropp.state.parameter import is_released
from zeropp.training import promotion


def check_model(module: nn.Module, trained: set[nn.Parameter]) -> None:
    name_at_address: dict[int, str] = {}
    for name, param in module.named_parameters():
        if nn.parameter.is_lazy(param):
            raise UsageError(f"{name} is lazy and has no shape yet. Run one forward first.")
        if param.is_meta:
            raise UsageError(
                f"{name} is on the meta device and has no values. To build a model too large "
                "for one rank, build it under zeropp.zero.Init."
            )
        if param in trained and not is_plain(param):
            kind = param.dtype if type(param) is nn.Parameter else f"a {type(param).__name__}"
            raise UsageError(
                f"{name} is {kind}, and zeropp trains float32, bfloat16 and float16. "
                "Cast it, or freeze it."
            )
        if not is_released(param) and param.numel():
            other = name_at_address.setdefault(param.data_ptr(), name)
            if other != name and param in trained:
                raise UsageError(
                    f"{name} and {other} are two parameters over the same memory, which sharding "
                    "would pull apart. Tie them by assigning one Parameter to both names."
                )
    if strangers := len(trained - set(module.parameters())):
        raise UsageError(
            f"The optimizer has {strangers} parameters that are not in the model. Make them "
            "attributes of the model, and build the optimizer after the model's last change."
        )
    idle = [name for name, p in module.named_parameters() if p.requires_grad and p not in trained]
    if trained and idle:
        log.info(
            f"{len(idle)} parameters ({idle[0]}, ...) require gradients but are not in the "
            "optimizer. requires_grad_(False) would spare backward their gradients."
        )


def describe_model(module: nn.Module, groups: Mapping[Any, int]) -> list[str]:
    """Return a line for each parameter and buffer, for ranks to compare their models by."""

    def role(tensor: Tensor) -> str:
        return f"optimizer group {groups[tensor]}" if tensor in groups else "not trained"

    def shape(tensor: Tensor) -> object:
        return "lazy" if nn.parameter.is_lazy(tensor) else tuple(full_shape(tensor))

    return [
        f"{name}: {shape(tensor)} {tensor.dtype}, {role(tensor)}"
        for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers())
    ]


def digest(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def check_same(job: Mesh, subject: str, lines: list[str], rows: Sequence[Ranks]) -> None:
    """Raise on every rank, naming the first difference, unless each row has the same lines."""
    what = Action.COMPARE(subject)
    digests = job.all_gather_object(what, digest(lines))
    unlike = ((row[0], rank) for row in rows for rank in row if digests[rank] != digests[row[0]])
    if (ranks := next(unlike, None)) is None:
        return
    shared = job.all_gather_object(what, lines if job.rank in ranks else [])
    pairs = itertools.zip_longest(*(shared[rank] for rank in ranks), fillvalue="nothing more")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    raise RankError(
        f"Ranks were given different {subject}s. The first difference:\n  rank {ranks[0]}: {ours}\n"
        f"  rank {ranks[1]}: {theirs}\nPass the same {subject} to zeropp.initialize on every rank"
        + (" of a data-parallel group." if len(rows) > 1 else ".")
    )


def check_patterns(module: nn.Module, config: Config) -> None:
    patterns = config.data_types.keep_in_fp32_modules
    for pattern in () if patterns == "auto" else patterns:
        if next(matching(module, pattern), None) is None:
            log.warn(
                f"{KEEP_IN_FP32} has {pattern!r}, which is in the name of no floating-point "
                "parameter or buffer. Use a part of a name from model.state_dict()."
            )


def cast_buffers(
    model: nn.Module, buffers: Iterable[Tensor], precision: Precision, cast: torch.dtype | None
) -> None:
    """Cast `buffers` to their planned dtypes.

    If one is wider than the model's code expects, promote `model`: see Note [Mixed operands].
    """
    # A submodule that was built under `zero.Init` may be promoted already.
    mixed = any(map(promotion.is_promoted, model.modules()))
    for buffer in filter(torch.is_floating_point, buffers):
        dtype, expected = precision.plan_buffer(buffer, cast)
        mixed |= dtype.itemsize > expected.itemsize
        if dtype != buffer.dtype:
            buffer.data = buffer.data.to(dtype)
    if mixed:
        promotion.promote(model)


def replicate(name: str, tensor: Tensor, mesh: Mesh) -> None:
    """Move a tensor that is not sharded to the device, with rank 0's values."""
    if tensor.device != mesh.world.device:
        tensor.data = tensor.data.to(mesh.world.device)
    if not tensor.is_sparse:
        mesh.broadcast(Action.SHARE(name), tensor)


def initial_experts(slot: Slot, plan: BucketPlan, mesh: Mesh) -> Tensor:
    """Return this rank's part of a bucket of experts. No rank needs memory for all of them."""
    sharding, manager, size = plan.policy.sharding, manager_of(slot.param), plan.used_numel
    starts = range(0, plan.numel, size)
    parts = [range(min(at, slot.numel), min(at + size, slot.numel)) for at in starts]
    if manager is not None:
        sources = manager.hand_over_parts(slot.param, parts)
    else:
        flat = slot.param.data.reshape(-1)
        sources = (flat[part.start : part.stop] for part in parts)
    dtype = slot.param.dtype if manager is None else torch.float32
    own = torch.zeros(size, dtype=dtype, device=mesh.world.device)
    own_start = own_range(plan.numel, sharding.hops[: sharding.split_depth]).start
    for source, start in zip(sources, starts, strict=True):
        values = own[: len(source)] if start == own_start else own.new_empty(len(source))
        if mesh.rank == 0:
            values.copy_(source)
        mesh.broadcast(Action.SHARE_INITIAL(slot.name), values)
    return own


def initial_parts(slots: list[Slot], numel: int, mesh: Mesh) -> Tensor:
    """Return this rank's section of a bucket of split weights. One is whole at a time."""
    section = torch.zeros(numel, dtype=torch.float32, device=mesh.world.device)
    for slot in slots:
        manager = manager_of(slot.param)
        source = slot.param.data if manager is None else manager.hand_over(slot.param)
        whole = source.to(section.device, copy=True)
        mesh.broadcast(Action.SHARE_INITIAL(slot.name), whole)
        slot.view(section).copy_(slot.own_part(whole))
    return section


def initial_values(name: str, slots: list[Slot], numel: int, mesh: Mesh) -> Tensor:
    """Return a bucket's whole flat buffer, with rank 0's values at their original precision."""
    dtypes = {slot.param.dtype for slot in slots}
    precise = len(dtypes) > 1 or any(manager_of(slot.param) for slot in slots)
    dtype = BYTES if slots[0].dtype else torch.float32 if precise else dtypes.pop()
    whole = torch.zeros(numel, dtype=dtype, device=mesh.world.device)
    for slot in slots:
        manager = manager_of(slot.param)
        if manager is not None:  # already sharded, so every rank must join the gather
            slot.view(whole).copy_(manager.hand_over(slot.param))
        elif mesh.rank == 0:  # the broadcast overwrites the others', so they skip the copy
            slot.view(whole).copy_(slot.param.data)
    mesh.broadcast(Action.SHARE_INITIAL(name), whole)
    return whole
