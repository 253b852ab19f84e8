"""Where the elements of a sharded tensor are, and how the ranks put them together."""

import weakref
import zlib
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from zeropp.comm import routes
from zeropp.comm.collective import Action, Collective
from zeropp.comm.mesh import Mesh
from zeropp.plan.layout import Slot
from zeropp.plan.owners import Span
from zeropp.plan.topology import own_range


class ShardGroup:
    """The ranks among which one engine's masters, gradients and optimizer state are cut."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.index = own_range(mesh.shards, mesh.hops).start  # of this rank's shard
        self.bytes_gathered = 0
        self.edits = 0  # a checksum of which tensors the script has changed, for ranks to compare
        self.stepping = False  # whether an optimizer's own code is running on sharded tensors
        self.unsharded = weakref.WeakSet[Cell]()

    def layout(self, key: str, slot: Slot, bucket_numel: int, owner: int | None = None) -> "Layout":
        """Return the layout of a tensor that is sharded like the slot's master.

        If an `owner` is given, the tensor lies wholly on the rank with that shard instead.
        """
        name = Action.TENSOR_OF(key, slot.name)
        if owner is not None:
            return self.layout_on(owner, name, slot.numel)
        return Layout(name, Span(slot.offset, slot.numel, bucket_numel), self)

    def layout_on(self, index: int, name: Collective, numel: int) -> "Layout":
        """Return the layout of a tensor that lies wholly on the rank with the shard `index`."""
        return Layout(name, Span(index * numel, numel, numel * self.mesh.shards), self)

    def all_gather(self, what: Collective, numbers: Tensor) -> Tensor:
        """All-gather `numbers` into one row for each shard, on the device, with no host wait."""
        own = numbers.to(self.mesh.world.device)
        rows = self.mesh.join(what, own, counted=False) if self.mesh.links else own
        return rows.view(self.mesh.shards, -1)

    def note_edit(self, name: Collective) -> None:
        self.edits += zlib.crc32(name.encode())

    def reshard(self) -> None:
        """Shard again the tensors that `Cell.unshard` made whole for code that needed memory."""
        for cell in list(self.unsharded) if self.unsharded else ():
            cell.reshard()


class Layout:
    """Which elements of one tensor, in row-major order, this rank has. There may be none."""

    def __init__(self, name: Collective, span: Span, shard_group: ShardGroup) -> None:
        self.name, self.span, self.shard_group = name, span, shard_group
        own = span.within(shard_group.index, shard_group.mesh.shards)
        self.own = slice(own.start, own.stop) if own else slice(0, 0)
        self.is_sharded = bool(shard_group.mesh.links)

    def matches(self, other: "Layout") -> bool:
        """Whether both tensors are cut at the same elements on every rank. All ranks agree."""
        ours, theirs = self.shard_group.mesh, other.shard_group.mesh
        # A tensor from an earlier engine has another mesh, which may still cut in the same way.
        same_cuts = ours is theirs or (ours.grid, ours.hops) == (theirs.grid, theirs.hops)
        return same_cuts and self.span == other.span

    def spread_out(self, piece: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a full-size flat tensor on the device: this rank's `piece` among zeros."""
        with torch.inference_mode(False):  # a queued job, which is outside that mode, fills it
            whole = torch.zeros(
                self.span.numel, dtype=dtype, device=self.shard_group.mesh.world.device
            )
        whole[self.own].copy_(piece)
        return whole

    def gather(self, piece: Tensor, dtype: torch.dtype) -> Tensor:
        """A flat tensor on the device with every rank's `piece`. Collective."""
        mesh, whole = self.shard_group.mesh, self.spread_out(piece, dtype)
        if self.is_sharded:
            mesh.run(Action.READ(self.name), lambda: routes.to_everyone(mesh, [(self.span, whole)]))
            self.shard_group.bytes_gathered += whole.nbytes
        return whole


class Values(Protocol):
    """This rank's flat piece of a tensor. It may be more precise than the tensor's dtype."""

    def read(self) -> Tensor:
        """Return the piece, which may be a copy. A caller that changes it must `write` it."""

    def write(self, piece: Tensor) -> None: ...


class InMemory:
    def __init__(self, piece: Tensor) -> None:
        self._piece = piece

    def read(self) -> Tensor:
        return self._piece

    def write(self, piece: Tensor) -> None:
        if piece is not self._piece:
            self._piece.copy_(piece)


class Cell:
    """What a sharded tensor shares with its views, as plain tensors share a storage."""

    def __init__(
        self,
        layout: Layout,
        values: Values,
        dtype: torch.dtype,
        device: torch.device,
        in_engine: bool = False,
    ) -> None:
        """`dtype` and `device` are the tensor's. An offloaded piece is on the host all the same."""
        self.layout, self.values, self.dtype, self.device = layout, values, dtype, device
        self.in_engine = in_engine  # whether `values` are the engine's, or a result of the script's
        self.whole: Tensor | None = None  # while set, this holds the values: see `unshard`

    def write(self, piece: Tensor) -> None:
        self.values.write(piece)
        if self.in_engine and not self.layout.shard_group.stepping:
            self.layout.shard_group.note_edit(self.layout.name)

    def gather(self, own_only: bool = False) -> Tensor:
        """All the elements, flat. With `own_only` the other ranks' are zeros, and none is sent."""
        if self.whole is not None:
            return self.whole
        join = self.layout.spread_out if own_only else self.layout.gather
        return join(self.values.read(), self.dtype).to(self.device)

    def scatter(self, whole: Tensor) -> None:
        """Store this rank's piece of `whole`, a result of `gather` that may have been changed."""
        if whole is not self.whole:
            self.write(self._merged(whole))

    def _merged(self, whole: Tensor) -> Tensor:
        """Return this rank's piece of `whole`, with unchanged elements at their old precision.

        The stored piece may be more precise than `whole`, as an fp32 sum of bf16 gradients is.
        """
        old = self.values.read()
        new = whole[self.layout.own].to(old.device)
        return new if new.dtype == old.dtype else torch.where(old.to(new.dtype) == new, old, new)

    def unshard(self) -> Tensor:
        """Keep the tensor whole until `reshard`, for code that works on its memory. Collective."""
        self.whole = self.gather()
        self.layout.shard_group.unsharded.add(self)
        return self.whole

    def reshard(self) -> None:
        whole, self.whole = self.whole, None
        self.layout.shard_group.unsharded.discard(self)
        if whole is not None and not torch.equal(piece := self._merged(whole), self.values.read()):
            self.values.write(piece)

    @torch.no_grad()
    def leave_engine(self) -> None:
        """Switch to a private copy of the values, as the engine is about to reuse their memory."""
        self.values, self.in_engine = InMemory(self.values.read().clone()), False


def in_batches(sizes: Sequence[int], most: int = 1 << 25) -> list[range]:
    """Split the indices of `sizes` into consecutive batches of about `most` elements.

    Reading a piece may copy it, so working batch by batch bounds the memory.
    """
    batches, start, size = [], 0, 0
    for index, each in enumerate(sizes):
        size += each
        if size >= most or index == len(sizes) - 1:
            batches.append(range(start, index + 1))
            start, size = index + 1, 0
    return batches
