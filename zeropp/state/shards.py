"""Where the elements of a sharded tensor are, and how the ranks put them together."""

import contextlib
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor

from zeropp.comm import routes
from zeropp.comm.collective import Action, Collective
from zeropp.comm.mesh import Mesh
from zeropp.comm.pulls import Offer, mark_device
from zeropp.plan.layout import Slot, in_parts, joined
from zeropp.plan.owners import Span
from zeropp.plan.splits import Split
from zeropp.plan.topology import own_range
from zeropp.state.recipes import Pantry, Recipe, Sharded, key_of
from zeropp.state.served import Served

Value = TypeVar("Value")

_OVERWRITTEN_BYTES = 1 << 26  # that a rank keeps in one step: Note [Edits that overtake a read]


class ShardGroup:
    """The ranks among which one engine's masters, gradients and optimizer state are cut."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.index = own_range(mesh.shards, mesh.hops).start  # of this rank's shard
        self.bytes_gathered = 0
        self.edits = 0  # a checksum of which tensors the script has changed, for ranks to compare
        self.stepping = False  # whether an optimizer's own code is running on sharded tensors
        self.unsharded = weakref.WeakSet[Cell]()
        self.served, self.pantry = Served(mesh.world), Pantry()
        self.offer = mesh.offer("tensors")
        self.keyed_source = self.offer.add(self.served.by_key)
        self.epoch = 0  # counts the steps, and the edits for which the ranks have met
        self._overwritten_bytes = 0

    def layout(self, key: str, slot: Slot, bucket_numel: int, owner: int | None = None) -> "Layout":
        """Return the layout of a tensor that is sharded like the slot's master.

        If an `owner` is given, the tensor lies wholly on the rank with that shard instead.
        """
        name = Action.TENSOR_OF(key, slot.name)
        if owner is not None:
            return self.layout_on(owner, name, slot.numel)
        return Layout(name, spans_of(slot, bucket_numel), self, slot.split)

    def layout_on(self, index: int, name: Collective, numel: int) -> "Layout":
        """Return the layout of a tensor that lies wholly on the rank with the shard `index`."""
        return Layout(name, [Span(index * numel, numel, numel * self.mesh.shards)], self)

    def all_gather(self, what: Collective, numbers: Tensor) -> Tensor:
        """All-gather `numbers` into one row for each shard, on the device, with no host wait."""
        own = numbers.to(self.mesh.world.device)
        rows = self.mesh.join(what, own, counted=False) if self.mesh.links else own
        return rows.view(self.mesh.shards, -1)

    def read(
        self,
        what: Collective,
        cells: Sequence["Cell"],
        together: Callable[[], Value],
        alone: Callable[[], Value],
        details: Any = None,
    ) -> Value:
        """Call `together` if all ranks are about to do `what` to `cells`, and else call `alone`."""
        if self.stepping or not self.mesh.links:
            return together()
        what = Action.CHECKSUMMED(what, key_of(details, [cell.identity for cell in cells]))
        # Peers keep the engine's tensors for a slow rank, but not those that their scripts made.
        is_safe = all(c.is_offered or (c.recipe and c.recipe.is_at_hand(True)) for c in cells)
        return self.mesh.read(what, together, alone, patient=not is_safe)

    @contextlib.contextmanager
    def editing(self, cells: Sequence["Cell"]) -> Iterator[None]:
        """Around a script's edit of the engine's `cells`: see Note [Edits that overtake a read]."""
        if self.stepping or not cells or not self.mesh.links:
            yield
            return
        # Reckoned for an even share in fp32, so that all ranks decide alike.
        nbytes = sum(4 * cell.layout.numel // self.mesh.shards for cell in cells)
        if self._overwritten_bytes + nbytes > _OVERWRITTEN_BYTES:
            with self.meeting_to_edit(cells[0].layout.name):
                yield
            return
        served, device = self.served, self.mesh.world.device
        pieces = {str(cell.layout.name): cell.values.read().clone() for cell in cells}
        self._overwritten_bytes, is_done = self._overwritten_bytes + nbytes, mark_device(device)
        for name, piece in pieces.items():
            served.overwritten[name, served.edits_of(name)] = piece, is_done
        try:
            yield
        finally:
            is_done = mark_device(device)
            served.edits |= {name: (served.edits_of(name) + 1, is_done) for name in pieces}

    @contextlib.contextmanager
    def meeting_to_edit(self, name: Collective | str) -> Iterator[None]:
        """Around an edit that keeps nothing: first wait for any rank that is reading alone."""
        mesh = self.mesh.whole
        with mesh.writing():
            self.epoch += 1
            if self.mesh.links and mesh.together(Action.EDIT(name), 1, patient=True) is not None:
                self.next_epoch()
            yield

    def secure_results(self) -> None:
        """Before a backward or a step: complete the results that only this rank has computed.

        Their recipes are about to expire. See Note [Recipes].
        """
        cells = list(self.served.cells.values()) if self.served.cells else []
        cells = [c for c in cells if c.recipe and not c.is_secured and c.recipe.is_at_hand(True)]
        if not cells:
            return
        what = Action.KEEP(key_of(sorted(cell.key for cell in cells)))
        is_alone = self.mesh.together(what, patient=True) is None
        for cell in cells:
            cell.recipe = Recipe.constant(cell.pull()) if is_alone else None
            cell.is_secured = True

    def next_epoch(self) -> None:
        """The ranks have met to change the engine's tensors, so none needs their older values."""
        self.epoch, self._overwritten_bytes = self.epoch + 1, 0
        self.served.edits, self.served.overwritten = {}, {}

    def note_edit(self, name: Collective) -> None:
        self.edits += zlib.crc32(name.encode())

    def reshard(self) -> None:
        """Shard again the tensors that `Cell.unshard` made whole for code that needed memory."""
        for cell in list(self.unsharded) if self.unsharded else ():
            cell.reshard()


def spans_of(slot: Slot, bucket_numel: int) -> list[Span]:
    return [Span(stretch.start, len(stretch), bucket_numel) for stretch in slot.stretches]


class Layout:
    """Which elements of one tensor this rank has. There may be none."""

    def __init__(
        self,
        name: Collective,
        spans: Sequence[Span],
        shard_group: ShardGroup,
        split: Split | None = None,
    ) -> None:
        """A tensor has one span, or one for each part of its `split`."""
        self.name, self.spans, self.shard_group, self.split = name, spans, shard_group, split
        self.numel = sum(span.numel for span in spans)
        self._own, before = slice(0, 0), 0
        for span in spans:
            if own := span.within(shard_group.index, shard_group.mesh.shards):
                self._own = slice(before + own.start, before + own.stop)
            before += span.numel
        self.has_piece, self.is_sharded = self._own.stop > 0, bool(shard_group.mesh.links)

    def cut(self, whole: Tensor) -> Tensor:
        """Return this rank's piece of the `whole` tensor."""
        return in_parts(self.split, whole.reshape(-1))[self._own]

    def all_pieces(self, whole: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield the index of each shard that has a piece of the flat `whole`, and that piece."""
        shards = self.shard_group.mesh.shards
        for span, values in self._by_span(in_parts(self.split, whole)):
            for shard in span.shards_holding(shards):
                elements = span.within(shard, shards)
                yield shard, values[elements.start : elements.stop]

    def _by_span(self, parts: Tensor) -> list[tuple[Span, Tensor]]:
        return list(zip(self.spans, parts.split([span.numel for span in self.spans]), strict=True))

    def matches(self, other: "Layout") -> bool:
        """Whether both tensors are cut at the same elements on every rank. All ranks agree."""
        ours, theirs = self.shard_group.mesh, other.shard_group.mesh
        # A tensor from an earlier engine has another mesh, which may still cut in the same way.
        same_cuts = ours is theirs or (ours.grid, ours.hops) == (theirs.grid, theirs.hops)
        return same_cuts and (self.spans, self.split) == (other.spans, other.split)

    def spread_out(self, piece: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a full-size flat tensor on the device: this rank's `piece` among zeros."""
        return joined(self.split, self._among_zeros(piece, dtype))

    def _among_zeros(self, piece: Tensor, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # a queued job, which is outside that mode, fills it
            parts = torch.zeros(self.numel, dtype=dtype, device=self.shard_group.mesh.world.device)
        parts[self._own].copy_(piece)
        return parts

    def gather(self, piece: Tensor, dtype: torch.dtype) -> Tensor:
        """A flat tensor on the device with every rank's `piece`. Collective."""
        mesh, parts = self.shard_group.mesh, self._among_zeros(piece, dtype)
        if self.is_sharded:
            mesh.run(Action.READ(self.name), lambda: routes.to_everyone(mesh, self._by_span(parts)))
            self.shard_group.bytes_gathered += parts.nbytes
        return joined(self.split, parts)

    def pull(
        self,
        offer: Offer,
        source: int,
        arguments: Callable[[range], Sequence[Any]],
        decode: Callable[[Any, list[Tensor]], Tensor] = lambda _, tensors: tensors[0],
        mesh: Mesh | None = None,
    ) -> Tensor | None:
        """Return a flat tensor on the device with every rank's piece, or None if one has none.

        Each rank is sent the `arguments` for where its piece lies in its shard of `mesh`.
        """
        mesh, requests = mesh or self.shard_group.mesh, []
        for span in self.spans:
            size = span.bucket_numel // mesh.shards
            for shard in span.shards_holding(mesh.shards):
                elements, start = span.within(shard, mesh.shards), span.start - shard * size
                place = range(start + elements.start, start + elements.stop)
                requests.append((shard, arguments(place)))
        answers = mesh.pull(Action.READ(self.name), offer, source, requests)
        if not all(answer.tensors for answer in answers):
            return None
        device = mesh.world.device
        pieces = [decode(facts, [each.to(device) for each in found]) for facts, found in answers]
        return joined(self.split, torch.cat(pieces)) if pieces else torch.empty(0, device=device)

    def pull_as_edited(
        self,
        offer: Offer,
        source: int,
        arguments: Callable[[range], Sequence[Any]],
        decode: Callable[[Any, list[Tensor]], Tensor],
    ) -> Tensor | None:
        """The same, from a `source` that `Served.as_of_edit` has made."""
        edit = str(self.name), self.shard_group.served.edits_of(str(self.name))
        return self.pull(
            offer,
            source,
            lambda place: (*edit, *arguments(place)),
            lambda facts, found: found[0] if facts == "overwritten" else decode(facts, found),
        )


class Values(Protocol):
    """This rank's flat piece of a tensor. It may be more precise than the tensor's dtype."""

    def read(self) -> Tensor:
        """Return the piece, which may be a copy. A caller that changes it must `write` it."""

    def write(self, piece: Tensor) -> None: ...


class EngineValues(Values, Protocol):
    """A piece that the engine holds, and that its server offers to other ranks."""

    def comes_in_pieces(self) -> bool:
        """Whether `read` can be called. If not, this rank is alone, and must `pull`."""

    def stamp(self) -> Hashable:
        """Something that changes when the engine changes the values between steps."""

    def pull(self, layout: Layout) -> Tensor:
        """Return all ranks' pieces, flat and on the device."""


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
        # For the script's own tensors: see Note [Recipes]. Ranks that have computed one alike give
        # it the same key. An optimizer's step leaves none, and its state gets one when it is read.
        self.key: int | None = None
        self.recipe: Recipe | None = None
        self.is_secured = False  # see `ShardGroup.secure_results`
        self.is_written: Callable[[], bool] = lambda: True  # as far as the device goes
        self._is_being_written = False

    # Reading it alone

    @property
    def is_offered(self) -> bool:
        """Whether its values are `EngineValues`. Those of a step's stand-ins are not."""
        return self.in_engine and not isinstance(self.values, InMemory)

    def set_key(self, key: int | None, recipe: Recipe | None = None) -> None:
        """Call it with None before the values are written, and with their key afterwards."""
        if key is not None:
            self.is_written = mark_device(self.device)
            self.layout.shard_group.served.cells[id(self)] = self
        self.key, self.recipe, self.is_secured = key, recipe, False
        self._is_being_written = key is None and not self.layout.shard_group.stepping

    def take_place(self, key: int) -> None:
        """From any thread: be known by `key` if a step has left none, and be offered under it."""
        served = self.layout.shard_group.served
        if self.key is None and not self._is_being_written:
            self.key = key
        served.cells[id(self)] = self

    @property
    def identity(self) -> int | None:
        """A number for the present values, which is the same on all ranks that have them."""
        group = self.layout.shard_group
        if self.is_offered:
            name = str(self.layout.name)
            return key_of(name, group.mesh.position, group.served.edits_of(name))
        if self.key is None:
            group.served.give_keys_to_state()
        return self.key

    @property
    def stamp(self) -> Hashable:
        """Something that changes when the values do."""
        if not self.is_offered:
            return self.key
        group, own = self.layout.shard_group, cast(EngineValues, self.values).stamp()
        return group.epoch, group.served.edits_of(str(self.layout.name)), own

    def as_operand(self) -> Sharded:
        key = self.identity
        return Sharded(weakref.ref(self), self.stamp, key, self.recipe)

    def comes_in_pieces(self) -> bool:
        if not self.is_offered or self.layout.shard_group.stepping or self.whole is not None:
            return True
        return cast(EngineValues, self.values).comes_in_pieces()

    def pull(self) -> Tensor:
        """Return all the elements, flat and as precise as the pieces, by this rank alone."""
        return self.as_operand().whole()

    def pull_pieces(self) -> Tensor:
        if self.is_offered:
            return cast(EngineValues, self.values).pull(self.layout)
        group, arguments = self.layout.shard_group, (self.identity or 0, str(self.layout.name))
        whole = self.layout.pull(group.offer, group.keyed_source, lambda _: arguments)
        assert whole is not None
        return whole

    # Reading and writing it

    def write(self, piece: Tensor) -> None:
        self.values.write(piece)
        if self.in_engine and not self.layout.shard_group.stepping:
            self.layout.shard_group.note_edit(self.layout.name)

    def gather(self, own_only: bool = False) -> Tensor:
        """All the elements, flat. With `own_only` the other ranks' are zeros, and none is sent."""
        if self.whole is not None:
            return self.whole
        if own_only:
            return self.layout.spread_out(self.values.read(), self.dtype).to(self.device)
        if not self.comes_in_pieces():
            return self.pull().to(self.device, self.dtype)
        piece, what = self.values.read(), Action.READ(self.layout.name)
        whole = self.layout.shard_group.read(
            what, [self], lambda: self.layout.gather(piece, self.dtype), self.pull
        )
        return whole.to(self.device, self.dtype)

    def scatter(self, whole: Tensor) -> None:
        """Store this rank's piece of `whole`, a result of `gather` that may have been changed."""
        if whole is not self.whole:
            self.write(self._merged(whole))

    def _merged(self, whole: Tensor) -> Tensor:
        """Return this rank's piece of `whole`, with unchanged elements at their old precision.

        The stored piece may be more precise than `whole`, as an fp32 sum of bf16 gradients is.
        """
        old = self.values.read()
        new = self.layout.cut(whole).to(old.device)
        return new if new.dtype == old.dtype else torch.where(old.to(new.dtype) == new, old, new)

    def unshard(self) -> Tensor:
        """Keep the tensor whole until `reshard`, for code that works on its memory."""
        self.whole = self.gather()
        self.layout.shard_group.unsharded.add(self)
        return self.whole

    def reshard(self) -> None:
        whole, self.whole = self.whole, None
        self.layout.shard_group.unsharded.discard(self)
        if whole is not None and not torch.equal(piece := self._merged(whole), self.values.read()):
            self.values.write(piece)
            self.recipe = None

    @torch.no_grad()
    def leave_engine(self) -> None:
        """Switch to a private copy of the values, as the engine is about to reuse their memory."""
        key = None if self.layout.shard_group.stepping else self.identity
        self.values, self.in_engine = InMemory(self.values.read().clone()), False
        self.set_key(key)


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
