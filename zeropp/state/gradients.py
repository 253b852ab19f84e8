"""One bucket's gradients, on their way from autograd to the shard that the optimizer reads.

A gradient stops at up to three places. It has `arrived` when autograd has made it on this rank.
Before the step's last micro-batch it may wait in `partial`, summed over the first hops only. It
ends in `total`, averaged over all the ranks that step together.

A rank's gradient of its own experts arrives flat, and already summed over the expert group (Note
[Split buckets]). One of all the experts, as a penalty on the weights gives, waits in `unsplit`.
The ranks of a tensor group compute such a gradient alike, so each just keeps its part.
"""

import enum
import operator
from collections.abc import Container, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor, nn

from zeropp import torch_private
from zeropp.comm.collective import Action
from zeropp.comm.gradient_codecs import Terms, headroom
from zeropp.comm.job_queue import Ticket
from zeropp.comm.mesh import Mesh
from zeropp.comm.reducer import Reducer
from zeropp.comm.transfer import Transfer, alone, together
from zeropp.ops import partition, quant
from zeropp.plan.bucket import BucketPlan
from zeropp.plan.layout import Piece, Slot
from zeropp.plan.topology import own_range
from zeropp.state import file_store
from zeropp.state.store import Access, Store


class Sums(enum.Flag):
    """Which of `partial` and `total` hold a sum. A stale one is overwritten, not zeroed first."""

    EMPTY = 0
    PARTIAL = enum.auto()
    TOTAL = enum.auto()


class _Mark(NamedTuple):
    """A snapshot of the sums between two backwards, for `rewind`."""

    state: Sums
    active: set[Slot]
    agreed: bool
    copies: dict[Store, Store]  # filled and read by queued jobs


class Gradients:
    def __init__(self, name: str, plan: BucketPlan, slots: list[Slot], mesh: Mesh) -> None:
        assert plan.training is not None
        self._name, self.numel, self.slots, self._mesh = name, plan.numel, slots, mesh
        self._plan = plan.training
        self.sharding, self._used_numel = plan.policy.sharding, plan.used_numel
        self._split_depth, self._holds_experts = (
            self.sharding.split_depth,
            plan.contents.holds_experts,
        )
        self.partial_mesh, _ = mesh.split(plan.policy.sharding.partial_depth)
        # A split bucket's sums skip the group's hops. Ranks with and without a `partial` meet at
        # the next hop, and must count alike, or they would disagree on fp16's `headroom`.
        self._ranks_in_partial = self.partial_mesh.split(self._split_depth)[1].shards
        _, self._among_copies = mesh.split(plan.policy.sharding.shard_depth)
        self.reducer = Reducer(mesh, plan.policy, plan.training)

        self.arrived: dict[Slot, Tensor] = {}
        self.unsplit: Tensor | None = None
        self.fresh: set[Slot] = set()  # the slots that got a gradient in the latest backward
        self.active: set[Slot] = set()  # the slots that have got one since the last step
        self.agreed = True  # whether `fresh` and `active` cover all ranks, not just this one
        self.factor = 1.0  # gradient = sum * factor, which undoes the loss scale and clips
        self.version = 0  # counts changes to the sums
        self.partial: Store | None = None
        self.total = file_store.zeros(plan.training.total)
        self.state = Sums.EMPTY  # queued jobs change it, so read it only after waiting for them
        self._mark: _Mark | None = None

    def add(self, slot: Slot, grad: Tensor) -> None:
        param = slot.param
        if not (param.requires_grad if type(param) is nn.Parameter else _requires_grad(param)):
            return  # frozen since the forward, which autograd honours too
        if grad.is_sparse:
            grad = grad.to_dense()
        if slot.split and grad.shape == slot.shape:
            grad = slot.own_part(grad).clone()  # a view would keep all of it alive
        grad = (grad.detach() if grad.requires_grad else grad).contiguous()
        if self._holds_experts and grad.dim() > 1:
            self.unsplit = grad if self.unsplit is None else self.unsplit + grad
        else:
            earlier = self.arrived.get(slot)
            self.arrived[slot] = grad if earlier is None else earlier + grad
        self.fresh.add(slot)

    def split(self) -> None:
        """Sum `unsplit` over the expert group, so that each rank's part has arrived. Collective."""
        (slot,), pool = self.slots, self._mesh.world.pool
        whole = _Arrived({} if self.unsplit is None else {slot: self.unsplit}, self.slots, 1.0)
        self.unsplit = None

        def job() -> Tensor:
            terms = Terms(whole.pack(pool.take(self.numel, self._plan.wire_element.dtype), False))
            summed = alone(self.reducer.reduce(terms, range(self._split_depth)))
            return summed.add_up(pool.take(self._used_numel, slot.param.dtype))

        self.add(slot, self._mesh.run(Action.SPLIT_GRADIENT(slot.name), job))

    @property
    def all_arrived(self) -> bool:
        return len(self.arrived) == len(self.slots)

    def stores(self) -> list[Store]:
        return [self.total, self.partial] if self.partial else [self.total]

    def clear(self) -> None:
        self.arrived, self.unsplit, self.state, self._mark = {}, None, Sums.EMPTY, None
        self.fresh, self.active, self.agreed = set(), set(), True
        self.version += 1

    # Between backwards

    def read(self, piece: Piece) -> Tensor:
        """Return this rank's `piece` of a parameter's gradient, from `total`."""
        summed = self.total.window(piece.offset, piece.offset + piece.length).read()
        return summed if self.factor == 1 else summed.float() * self.factor

    def start_total(self) -> None:
        """Zero `total` unless it holds a sum already, so that pieces can be written to it."""
        if Sums.TOTAL not in self.state:
            self._zero([(self.total, range(self.total.numel))])
            self.state |= Sums.TOTAL

    def write(self, piece: Piece, values: Tensor) -> None:
        self.version += 1
        window = self.total.window(piece.offset, piece.offset + piece.length)
        with window.open(Access.WRITE) as summed:
            if values.data_ptr() != summed.data_ptr() or self.factor != 1:
                summed.copy_(values if self.factor == 1 else values.float() / self.factor)

    def change_factor(self, factor: float) -> None:
        """Set `factor`, and rescale `total` so that it stands for the same gradients."""
        if factor != self.factor and Sums.TOTAL in self.state:
            with self.total.open(Access.UPDATE) as total:
                total.mul_(self.factor / factor)
            self.version += 1
        self.factor = factor

    def drop(self, slots: Sequence[Slot]) -> None:
        """Zero this rank's part of some parameters' gradients. Every rank must do the same."""
        self.fresh.difference_update(slots)
        self.active.difference_update(slots)
        self.version += 1
        stores = {
            self.partial: self.sharding.partial_depth,
            self.total: self.sharding.shard_depth,
        }
        self._zero(
            (store, range(stretch.start - first, stretch.stop - first))
            for store, depth in stores.items()
            if store is not None
            for first in [own_range(self.numel, self._mesh.hops[:depth]).start]
            for slot in slots
            for stretch in slot.stretches
        )

    def _zero(self, ranges: Iterable[tuple[Store, range]]) -> None:
        def job() -> None:
            for store, each in ranges:
                store.zero(each.start, each.stop, self._mesh.world.device)

        self._mesh.submit_local(job)
        self._mesh.drain(host=self.total.offloaded)

    def mark(self) -> None:
        """Between backwards: copy the sums, so that `rewind` can undo later backwards."""
        mark = self._mark = _Mark(self.state, set(self.active), self.agreed, {})
        held = {Sums.PARTIAL: self.partial, Sums.TOTAL: self.total}

        def job() -> None:
            for kind, store in held.items():
                if store is not None and kind in mark.state:
                    mark.copies[store] = store.empty_like()
                    mark.copies[store].copy_from(store, self._mesh.world.pool)

        self._mesh.submit_local(job)

    def rewind(self) -> None:
        assert self._mark is not None
        state, active, agreed, copies = self._mark
        self.clear()
        self.state, self.active, self.agreed = state, active, agreed

        def job() -> None:
            for store, copy in copies.items():
                store.copy_from(copy, self._mesh.world.pool)

        self._mesh.submit_local(job)

    def unmark(self) -> None:
        self._mark = None

    # Inside the job

    def _has_work(self, fresh: "_Arrived", to_total: bool) -> bool:
        return bool(fresh.grads) or (to_total and Sums.PARTIAL in self.state)

    def _reduce_now(self, fresh: "_Arrived", to_total: bool) -> Transfer[None]:
        to_total |= (
            self._plan.partial is None
        )  # a split bucket may have none where other buckets do
        if to_total and Sums.PARTIAL not in self.state:
            yield from self._add_to_total(fresh, self._split_depth)
            return
        yield from self._add_to_partial(fresh)
        if to_total:
            yield from self._move_partial_to_total()

    def _add_to_partial(self, fresh: "_Arrived") -> Transfer[None]:
        if self.partial is None:
            assert self._plan.partial is not None
            self.partial = file_store.zeros(self._plan.partial)
        depths = range(self._split_depth, self.sharding.partial_depth)
        add = Sums.PARTIAL in self.state
        scale = 1 / headroom(self.partial.dtype, self._ranks_in_partial)
        with self.partial.open(Access.UPDATE) as partial:
            yield from self._carry(fresh, depths, partial, scale, add)
        self.state |= Sums.PARTIAL

    def _move_partial_to_total(self) -> Transfer[None]:
        assert self.partial is not None
        ranks = self._ranks_in_partial
        terms = Terms(self.partial.read(), None, ranks, headroom(self.partial.dtype, ranks))
        yield from self._add_to_total(terms, self.sharding.partial_depth)
        self.state &= ~Sums.PARTIAL

    def _add_to_total(self, source: "_Arrived | Terms", depth: int) -> Transfer[None]:
        mesh, scale = self._mesh, self.sharding.scale_after_sum
        depths, add = range(depth, len(mesh.links)), Sums.TOTAL in self.state
        # An offloaded total is added to on the device, so that the host never waits in backward.
        access = Access.UPDATE if add else Access.WRITE
        with self.total.open_on_device(access, mesh.world.pool) as total:
            if self.sharding.shard_depth == len(mesh.links):
                yield from self._carry(source, depths, total, scale, add)
            else:  # several ranks step the same shard, so among them this is an all-reduce
                copies = self._among_copies
                summed = mesh.world.pool.take(len(total), self._plan.wire_element.dtype)
                yield from self._carry(source, depths, copies.own_part(summed), scale, add=False)
                yield from copies.all_gather(summed)
                quant.accumulate(summed, total, add=add)
        self.state |= Sums.TOTAL

    def _carry(
        self, source: "_Arrived | Terms", depths: range, out: Tensor, scale: float, add: bool
    ) -> Transfer[None]:
        """Sum `source` over the hops at `depths`; write `scale` times that to `out`, or add it."""
        if isinstance(source, _Arrived):
            if not depths:
                source.pack(out, add, scale)
                return
            packed = self._mesh.world.pool.take(self._used_numel, self._plan.wire_element.dtype)
            source = Terms(source.pack(packed, add=False))
        (yield from self.reducer.reduce(source, depths)).add_up(out, scale, add)


def reduce(buckets: Sequence[Gradients], scale: float, boundary: bool) -> Ticket:
    """Queue one job that reduces the buckets' `arrived` gradients, multiplied by `scale`.

    They go to `total` at a `boundary`, or if the plan has no `partial`. Otherwise they go to
    `partial`.
    """
    first, fresh = buckets[0], {}
    for each in buckets:
        fresh[each] = _Arrived(each.arrived, each.slots, scale * each.sharding.scale_before_sum)
        each.arrived, each.version = {}, each.version + 1
    to_total = boundary or all(each._plan.partial is None for each in buckets)
    mesh = first._mesh if to_total else first.partial_mesh

    def has_work(each: Gradients) -> bool:
        return each._has_work(fresh[each], to_total)

    def job(wanted: Iterable[Gradients]) -> None:
        with torch_private.span("zeropp::reduce"):
            together([each._reduce_now(fresh[each], to_total) for each in wanted])

    if not (to_total or mesh.links):
        # Nothing is sent, so ranks need not even run the same number of these micro-batches.
        return mesh.submit_local(lambda: job(filter(has_work, buckets)))
    what = Action.REDUCE(", ".join(each._name for each in buckets))
    return mesh.submit_parts(what if to_total else Action.INSIDE_NODE(what), buckets, has_work, job)


def _requires_grad(param: Tensor) -> bool:
    """For a subclass of `Parameter`. This costs more than all the rest of `Gradients.add`."""
    with torch_private.plain_tensor_behaviour():
        return param.requires_grad


def flag_bits(slots: Iterable[Slot], chosen: Container[Slot]) -> int:
    """Encode which `slots` are `chosen` as an int, a byte each, so ranks can merge sets by OR."""
    return int.from_bytes([slot in chosen for slot in slots], "little")


def flagged(slots: Sequence[Slot], bits: int) -> set[Slot]:
    """Decode `flag_bits` into the set of chosen slots."""
    return set(compress(slots, bits.to_bytes(len(slots), "little")))


def unite(ours: Any, theirs: Any) -> Any:
    """Merge two ranks' tuples of sets and of `flag_bits`, by the union of each pair of items."""
    return tuple(map(operator.or_, ours, theirs))


class _Arrived:
    """Gradients taken from `Gradients.arrived`, until a job packs them into a flat buffer."""

    def __init__(self, grads: dict[Slot, Tensor], slots: list[Slot], scale: float) -> None:
        self.grads, self._slots, self._scale = grads, slots, scale

    def pack(self, out: Tensor, add: bool, scale: float = 1.0) -> Tensor:
        slots = list(filter(self.grads.__contains__, self._slots))
        tensors, offsets = list(map(self.grads.__getitem__, slots)), [s.offset for s in slots]
        partition.pack(tensors, offsets, out, scale=self._scale * scale, add=add)
        # On CPU the gradients have been read by now, and can be freed before the slow exchange.
        # On a stream the kernel is only queued, so they must live as long as the job's ticket.
        if out.is_cpu:
            self.grads.clear()
        return out
