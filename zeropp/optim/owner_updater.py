"""Running an optimizer that needs whole tensors, each on one rank. See Note [Owners].

The optimizer's `step` is called once an update, as in one process, since many count their calls.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeropp import torch_private
from zeropp.comm import routes
from zeropp.comm.collective import Action, Collective
from zeropp.comm.mesh import Mesh
from zeropp.comm.routes import Move, Route
from zeropp.optim.client_updater import ClientUpdater
from zeropp.optim.nesting import StateTable
from zeropp.plan.layout import Piece, Slot
from zeropp.plan.owners import Span, assign_owners
from zeropp.plan.policy import Policy
from zeropp.plan.topology import own_range
from zeropp.state.bucket import Bucket
from zeropp.state.edits import Watch, any_changed
from zeropp.state.gradients import Gradients
from zeropp.state.shards import spans_of
from zeropp.state.store import MemoryStore, Store


class _RoutedTensor(NamedTuple):
    """A tensor, or a part of a split one, that this rank sends, receives or passes on."""

    bucket: Bucket
    piece: Piece  # may be empty
    route: Route
    copy: Tensor | None  # of the whole master; None except on the owner
    part: int

    def move(self, shard: Tensor, whole: Tensor | None) -> Move:
        if whole is not None and (split := self.piece.slot.split):
            whole = split.part_of(whole, self.part)
            whole = whole.view(-1) if whole.is_contiguous() else whole
        return Move(self.route, self.piece.of_shard(shard), whole)


class OwnerUpdater(ClientUpdater):
    def __init__(
        self,
        nest: list[Optimizer],
        tables: list[StateTable],
        buckets: list[Bucket],
        mesh: Mesh,
        policy: Policy,
        threads: int | None,
    ) -> None:
        """Collective."""
        self._buckets, self._place = buckets, policy.optimizer_place
        self._mesh, _ = mesh.split(policy.sharding.shard_depth)
        self._weights_offloaded = policy.weights_place.offloaded
        self._name = type(nest[0]).__name__
        self._turns: dict[int, list[_RoutedTensor]] = defaultdict(list)
        self._owners: dict[Slot, int] = {}  # each owner's shard index; empty with one shard
        super().__init__(nest, tables, buckets, self._assign(), threads)
        all_routed = [each for turn in self._turns.values() for each in turn]
        self._copies: list[Store] = [
            MemoryStore(t.copy) for t in all_routed if t.copy is not None and not t.part
        ]
        self._shared = list({each.bucket: None for each in all_routed if each.piece.length})
        self._watches: list[Watch] | None = None  # None if the copies may be out of date
        if self._mesh.links:
            self._refresh_copies()

    def _assign(self) -> dict[Piece, Tensor]:
        """Plan the routes. Returns the whole masters that this rank is to step."""
        hops, masters = self._mesh.hops, {}
        homes = {slot: bucket for bucket in self._buckets for slot in bucket.slots if slot.numel}
        pieces = {piece.slot: piece for bucket in self._buckets for piece in bucket.pieces}
        spans = [Span(s.stretches[0].start, s.numel, bucket.numel) for s, bucket in homes.items()]
        own_shard = own_range(self._mesh.shards, hops).start
        for (slot, bucket), owner in zip(homes.items(), assign_owners(spans, hops)):
            ways = [routes.plan_route(s, owner.shard, hops) for s in spans_of(slot, bucket.numel)]
            nothing, copy = Piece(slot, 0, 0, 0), None
            piece, travels = pieces.get(slot, nothing), any(route.travels for route in ways)
            if hops:
                self._owners[slot] = owner.shard
            if owner.shard == own_shard:
                copy = self._allocate(slot.numel, torch.float32) if travels else None
                whole = piece.of_shard(bucket.master.resident()) if copy is None else copy
                masters[Piece(slot, 0, 0, slot.numel)] = whole.view(slot.shape)
            for part, route in enumerate(ways):
                if route.travels or copy is not None:
                    own = piece if route.piece else nothing
                    self._turns[owner.turn].append(_RoutedTensor(bucket, own, route, copy, part))
        return masters

    def _allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(numel, dtype=dtype, device=self._place.device)

    def owner_of(self, slot: Slot) -> int | None:
        return self._owners.get(slot)

    def master_stores(self) -> list[Store]:
        return self._copies

    def _seen_as(self, slot: Slot) -> Tensor:
        return slot.param

    # A script may load, set or edit the masters between steps, and the owners' copies must follow.

    def suspect_edits(self) -> Tensor | None:
        if not self._mesh.links or self._place.offloaded:
            return None
        return self._find_edits()

    def _find_edits(self) -> Tensor | None:
        if self._watches is None:
            return torch.ones((), dtype=torch.bool, device=self._place.device)
        masters = (bucket.master.read() for bucket in self._shared)
        return any_changed(list(zip(self._watches, masters, strict=True)))

    def follow_edits(self, suspicious: bool) -> None:
        # Offloaded masters and weights were left out of the check that set `suspicious`.
        if self._mesh.links and (suspicious or self._place.offloaded or self._weights_offloaded):
            what = Action.COMPARE_OWNERS(self._name)
            if self._mesh.any(what, bool(self._find_edits())):
                self._refresh_copies()

    def _refresh_copies(self) -> None:
        self._move_masters(Action.WEIGHTS_TO_OWNERS(self._name), routes.to_owners, routine=False)

    # The step

    def update(
        self, sums: dict[Bucket, Gradients], active: set[Slot], grad_scale: float
    ) -> Iterator[Bucket]:
        grads, scale = self._own_gradients(sums, active, grad_scale)
        if self._mesh.links:
            grads |= self._collect_gradients(sums, active)
        self._watches = None  # in case the step fails
        self._step(grads, scale)
        del grads
        # An optimizer may also move a tensor that got no gradient, as Lookahead does.
        if self._mesh.links:
            self._move_masters(
                Action.WEIGHTS_FROM_OWNERS(self._name), routes.to_shards, routine=True
            )
        yield from map(self._finish, self._buckets)

    def _collect_gradients(
        self, sums: dict[Bucket, Gradients], active: set[Slot]
    ) -> dict[Slot, Tensor]:
        """Send gradients to their owners. Return the whole ones that this rank has collected."""
        wholes: dict[Slot, Tensor] = {}

        def move(routed: _RoutedTensor) -> Move | None:
            bucket, slot = routed.bucket, routed.piece.slot
            if bucket not in sums or slot not in active:
                return None
            total = sums[bucket].total.read()
            if routed.copy is not None and slot not in wholes:
                wholes[slot] = self._allocate(slot.numel, total.dtype)
            return routed.move(total, wholes.get(slot))

        self._carry(Action.GRADIENTS_TO_OWNERS(self._name), routes.to_owners, move, routine=True)
        return wholes

    def _move_masters(
        self, what: Collective, carry: Callable[[Mesh, Sequence[Move]], None], routine: bool
    ) -> None:
        def move(routed: _RoutedTensor) -> Move:
            return routed.move(routed.bucket.master.resident(), routed.copy)

        self._carry(what, carry, move, routine)
        self._watches = [Watch(bucket.master.read()) for bucket in self._shared]

    def _carry(
        self,
        what: Collective,
        carry: Callable[[Mesh, Sequence[Move]], None],
        move: Callable[[_RoutedTensor], Move | None],
        routine: bool,
    ) -> None:
        # Allocate outside the job: the caching allocator would keep memory that was allocated on
        # the queue's stream for that stream, where activations cannot reuse it.
        turns = [list(filter(None, map(move, self._turns[turn]))) for turn in sorted(self._turns)]

        def job() -> None:
            with torch_private.span("zeropp::owners"):
                for moves in turns:
                    carry(self._mesh, moves)

        self._mesh.submit(what, job, routine=routine)
        self._mesh.drain(host=self._place.offloaded)
