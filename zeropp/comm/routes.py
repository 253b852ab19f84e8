"""Carrying one tensor's pieces from the shards to its owner and back, or to all. See Note [Owners].

Pieces go hop by hop, first across nodes and then inside the owner's. So they use only connections
that exist already, and all the network cards of the owner's node.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zeropp.comm.mesh import Mesh
from zeropp.plan.owners import Span, positions
from zeropp.plan.topology import Hops, fan_out, own_range

_Messages = list[tuple[int, range]]  # a peer's position in the hop, and elements of the tensor


class Route(NamedTuple):
    """This rank's part in one tensor's way to its owner. Ranges count from the tensor's start."""

    piece: range  # the elements in this rank's shard
    reach: range  # the elements that pass through this rank: on the owner, all of them
    collects: dict[int, _Messages]  # received on the way to the owner, by the depth of the hop
    passes_on: dict[int, _Messages]  # sent towards the owner, likewise

    @property
    def travels(self) -> bool:
        return any(self.collects.values()) or any(self.passes_on.values())


def plan_route(span: Span, owner: int, hops: Hops) -> Route:
    index = 0  # of this rank's part of the bucket, at the current depth
    for hop in hops:
        index = index * hop.size + hop.position
    piece = reach = span.within(index, fan_out(hops))
    collects: dict[int, _Messages] = {}
    targets = positions(owner, hops)
    for depth, hop in reversed(list(enumerate(hops))):
        if hop.position != targets[depth]:
            passes_on = {depth: [(targets[depth], reach)]} if reach else {}
            return Route(piece, reach, collects, passes_on)
        index, parts = index // hop.size, fan_out(hops[: depth + 1])
        theirs = ((peer, span.within(index * hop.size + peer, parts)) for peer in hop.peers)
        collects[depth] = [(peer, part) for peer, part in theirs if part]
        reach = span.within(index, parts // hop.size)
    return Route(piece, reach, collects, {})


class Move(NamedTuple):
    """A route with its buffers, which have one dtype and are on the host if offloaded."""

    route: Route
    piece: Tensor
    whole: Tensor | None  # None except on the owner. It may be a strided part of a tensor


def to_owners(mesh: Mesh, moves: Sequence[Move]) -> None:
    """Inside a job: fill each `whole` from the ranks' pieces. Ranks list `moves` in one order."""
    buffers = [_buffer(mesh, move) for move in moves]
    for (route, piece, _), buffer in zip(moves, buffers, strict=True):
        if buffer is not piece:
            _cut(buffer, route, route.piece).copy_(piece, non_blocking=True)
    for depth in reversed(range(len(mesh.links))):
        collected, passed_on = _messages(moves, buffers, depth)
        mesh.links[depth].exchange(passed_on, collected)
    for (_, _, whole), buffer in zip(moves, buffers, strict=True):
        if whole is not None and whole is not buffer:
            whole.copy_(buffer.view_as(whole), non_blocking=True)


def to_shards(mesh: Mesh, moves: Sequence[Move]) -> None:
    """Inside a job: fill each `piece` from its owner's `whole`."""
    buffers = [_buffer(mesh, move) for move in moves]
    for (_, _, whole), buffer in zip(moves, buffers, strict=True):
        if whole is not None and whole is not buffer:
            buffer.view_as(whole).copy_(whole, non_blocking=True)
    for depth, link in enumerate(mesh.links):
        link.exchange(*_messages(moves, buffers, depth))
    for (route, piece, _), buffer in zip(moves, buffers, strict=True):
        if buffer is not piece:
            piece.copy_(_cut(buffer, route, route.piece), non_blocking=True)


def to_everyone(mesh: Mesh, wholes: Sequence[tuple[Span, Tensor]]) -> None:
    """Inside a job: all-gather flat tensors, in each of which this rank's piece is in place."""
    index = own_range(mesh.shards, mesh.hops).start  # of this rank's part, at the current depth
    for depth, link in reversed(list(enumerate(mesh.links))):
        hop, parts = link.hop, fan_out(mesh.hops[: depth + 1])
        first = index - hop.position
        sends: list[tuple[int, Tensor]] = []
        receives: list[tuple[int, Tensor]] = []
        for span, whole in wholes:
            holding = span.shards_holding(parts)
            for part in range(max(first, holding.start), min(first + hop.size, holding.stop)):
                elements = span.within(part, parts)
                place = whole[elements.start : elements.stop].view(torch.uint8)
                if part == index:
                    sends += [(peer, place) for peer in hop.peers]
                else:
                    receives.append((part - first, place))
        link.exchange(sends, receives)
        index //= hop.size


def _buffer(mesh: Mesh, move: Move) -> Tensor:
    """Return a device buffer for the route's `reach`: the move's own tensor, if that fits."""
    route, piece, whole = move
    at_hand = piece if whole is None else whole
    if at_hand.shape == (len(route.reach),) and at_hand.device == mesh.world.device:
        return at_hand
    return torch.empty(len(route.reach), dtype=piece.dtype, device=mesh.world.device)


def _cut(buffer: Tensor, route: Route, part: range) -> Tensor:
    start = part.start - route.reach.start
    return buffer[start : start + len(part)]


def _messages(
    moves: Sequence[Move], buffers: Sequence[Tensor], depth: int
) -> tuple[list[tuple[int, Tensor]], list[tuple[int, Tensor]]]:
    """Return the messages that this rank collects over one hop, and those that it passes on."""
    collected, passed_on = [], []
    for (route, _, _), buffer in zip(moves, buffers, strict=True):
        collected += [(at, _cut(buffer, route, part)) for at, part in route.collects.get(depth, ())]
        passed_on += [(at, buffer) for at, _ in route.passes_on.get(depth, ())]
    return collected, passed_on
