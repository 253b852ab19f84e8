"""A flat buffer of weights of one dtype, and this rank's lasting copies of it.

Note [Three copies], in `plan/bucket.py`, names the copies. Their values change in three ways
only: by a step, by `assigning`, or by an edit (Note [Edits], in `edits.py`).

A method whose name ends in `_now` runs inside a job on the queue, as a `Transfer` if it sends.
The others queue a job.
"""

import contextlib
import enum
import functools
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeropp.comm.collective import Action
from zeropp.comm.job_queue import Ticket
from zeropp.comm.mesh import Mesh
from zeropp.comm.pulls import mark_device
from zeropp.comm.transfer import Transfer, alone, together
from zeropp.comm.weight_codecs import EXACT_WEIGHTS, make_weight_codec
from zeropp.formats import QUANT_GROUP
from zeropp.plan.bucket import Alias, BucketPlan, Buffer
from zeropp.plan.layout import Piece, Slot, Slots, cut_pieces
from zeropp.plan.policy import EXACT
from zeropp.plan.topology import own_range
from zeropp.state import file_store, parameter
from zeropp.state.edits import Watch, replaced
from zeropp.state.gradients import Gradients
from zeropp.state.shelf import Shelf
from zeropp.state.store import Access, MemoryStore, Store
from zeropp.torch_private import (
    holders,
    leave_buffer,
    set_data,
    set_grad,
    span,
    with_own_storage,
    without_autograd,
)


class Weights(enum.Enum):
    CURRENT = enum.auto()  # the working weights match the masters, or will after a queued job
    UNPUBLISHED = enum.auto()  # a step has changed the masters, and nothing is queued yet


class Gathered(NamedTuple):
    whole: Tensor
    # For `write_back_now` to find the script's edits by: a copy of this rank's part as it was
    # gathered, or a `Watch` on it. None if the part can be written back without looking.
    as_received: Any = None


class Bucket:
    def __init__(
        self, name: str, plan: BucketPlan, slots: list[Slot], initial: Tensor, mesh: Mesh
    ) -> None:
        """`initial` is the plan's `used_numel`, at the precision that the parameters came in."""
        self.name, self.plan, self.slots, self._mesh = name, plan, slots, mesh
        self.numel, self.trainable = plan.numel, plan.training is not None
        self.dtype = plan.contents.element.dtype
        # Three meshes. The masters are sharded over `shard_mesh`. Publishing all-gathers over its
        # outer hops once a step, and gathering all-gathers over its inner hops at each use.
        self.shard_mesh, _ = mesh.split(plan.policy.sharding.shard_depth)
        self.gathering, self.publishing = self.shard_mesh.split(plan.policy.sharding.working_depth)
        # A gather of a split bucket leaves out its group's hops: see Note [Split buckets].
        self.holds_experts, self.holds_parts = (
            plan.contents.holds_experts,
            plan.contents.holds_parts,
        )
        self.is_split = self.holds_experts or self.holds_parts
        self._group, among_holders = self.gathering.split(plan.policy.sharding.split_depth)
        self._fetching = among_holders if self.is_split else self.gathering
        self.experts: Tensor | None = None  # for a bucket of experts, in place of `whole`
        self._gather_codec = make_weight_codec(plan.policy.gathering)
        self._publish_codec = make_weight_codec(plan.publishing)
        self.shard_numel = self.numel // self.shard_mesh.shards
        self.pieces = cut_pieces(slots, own_range(self.numel, self.shard_mesh.hops))

        self.state = Weights.CURRENT
        self.generation = 0  # counts steps and assignments, so that backward can notice one
        self.edited = False  # whether this rank took an edit into its master since the last step
        self.whole: Tensor | None = None  # the buffer that the parameters view; None if released
        # The full, flat values of each pinned parameter: see Note [Pinned parameters].
        self.pinned: dict[Slot, Tensor] = {}
        self._storages: dict[Slot, torch.UntypedStorage] = {}  # see `bind_for_good`
        self._empty = {
            dtype: torch.empty(0, dtype=dtype or self.dtype, device=mesh.world.device)
            for dtype in {slot.dtype for slot in slots}
        }
        self._all_slots, self._empties = Slots(slots), [self._empty[s.dtype] for s in slots]
        own = own_range(plan.used_numel, self._fetching.hops)
        self._own = slice(own.start, own.stop)  # this rank's part of a gathered buffer

        self.working = file_store.zeros(plan.working)
        self._working_shard = self.working.part(self.publishing.hops)
        self._write_working(self._fetching.own_part(initial))
        self.shelf = Shelf(self.working, own_range(self.working.numel, self.publishing.hops))
        self.offer = mesh.offer("weights")  # see Note [Pulls]
        self.source = self.offer.add(self.shelf.answer)
        # Whether the working weights are whole, and can be used as they are.
        self.gathers_in_place = (
            not self._fetching.links and not self.working.offloaded and plan.stored == EXACT
        )

        # A frozen bucket has no master apart from its working weights.
        self.master, self.step_copy = self._working_shard, None
        self.gradients: Gradients | None = None
        # Finds edits of the working shard. None if that shard is the master itself.
        self._watch: Watch | None = None
        if training := plan.training:
            shard = self.publishing.own_part(self._fetching.own_part(initial))
            self.master = self._make_copy(training.master, shard)
            if training.step_copy is not None:
                self.step_copy = self._make_copy(training.step_copy, shard)
            stores = self.master, self.step_copy or self.master
            apart = (None if store is self._working_shard else store for store in stores)
            self.shelf.master, self.shelf.source = apart
            self.gradients = Gradients(name, plan, slots, mesh.for_gradients)
            self._restart_watch()
        # Whether the step itself writes all the working weights, so that publishing moves nothing.
        self.steps_in_place = (
            self.trainable
            and (self.step_copy or self.master) is self._working_shard
            and self._publish_codec is EXACT_WEIGHTS
            and not (self.publishing.links or self.working.offloaded)
        )

    def _make_copy(self, planned: Buffer | Alias, shard: Tensor) -> Store:
        if planned is Alias.WORKING_SHARD:
            return self._working_shard
        store = file_store.zeros(planned)
        store.write(shard)
        return store

    def _write_working(self, values: Tensor) -> None:
        self.working.write(values)

    @property
    def has_own_master(self) -> bool:
        return self.master is not self._working_shard

    def master_stores(self) -> list[Store]:
        """Return the master and the step's copy, except where they alias the working weights."""
        stores = filter(None, (self.master, self.step_copy))
        return [store for store in stores if store is not self._working_shard]

    @property
    def publishes_to_peers(self) -> bool:
        return bool(self.publishing.links)

    def shard(self, part: range | None = None) -> Tensor:
        """Return this rank's master shard, or a `part` of it. To change it, use `assigning`."""
        return _read(self.master, part)

    def values_of(self, piece: Piece) -> Tensor:
        """Return the master values of one parameter's `piece`."""
        part = range(piece.offset, piece.offset + piece.length * piece.slot.width)
        return piece._replace(offset=0).of_shard(self.shard(part))

    def give_masters_to_step(self, until: Future[None]) -> tuple[Store, Store | None]:
        """Return the stores of the master and the step's copy, for a step on another thread.

        Other users of their memory wait `until` that step is done: see Note [An overlapped step].
        """
        if self._working_shard in (self.master, self.step_copy):
            self.working.give_to_step(until)
        master = self.master.give_to_step(until)
        return master, self.step_copy and self.step_copy.give_to_step(until)

    def piece_of(self, slot: Slot) -> Piece:
        """This rank's part of a parameter, which may be empty."""
        return next((piece for piece in self.pieces if piece.slot is slot), Piece(slot, 0, 0, 0))

    # Binding and releasing the parameters

    @property
    def unpinned_slots(self) -> Slots:
        if not self.pinned or self.holds_parts:  # a part is bound beside its pinned parameter
            return self._all_slots
        return Slots(slot for slot in self.slots if slot not in self.pinned)

    def unpin(self, slot: Slot) -> None:
        del self.pinned[slot]
        parameter.release(slot.param, self._empty[slot.dtype])

    def bind(self, whole: Tensor) -> None:
        if self.holds_experts:
            self.experts = whole
            return
        if self.holds_parts and len(whole) == self.numel:  # a pull brings every section
            whole = self._group.own_part(whole).clone()
        self.whole, slots = whole, self.unpinned_slots
        parameter.bind_all(slots.params, slots.views(whole))

    def bind_for_good(self) -> None:
        """Below stage 3: make the parameters permanent views of the working weights.

        Each parameter gets a storage object that covers only its own bytes. So `torch.save` writes
        it without the rest of the bucket, and a backup of its `.data` can be told from other views.
        """
        self.whole = self.working.resident()
        for slot in self.slots:
            self._bind_with_own_storage(slot)

    def _bind_with_own_storage(self, slot: Slot) -> None:
        parameter.bind(slot.param, with_own_storage(slot.view(self.working.resident())))
        self._storages[slot] = slot.param.untyped_storage()

    @property
    def has_aliases(self) -> bool:
        """Below stage 3: whether the script holds a view of a parameter, such as its `.data`."""
        return any(holders(slot.param) > 1 for slot in self.slots)

    def reclaim(self) -> None:
        """Below stage 3: copy each `param.data = values` into the working weights, and rebind.

        The assignment then counts as an in-place edit: see Note [Edits].
        """
        whole = self.working.resident()
        if not (moved := replaced(self.slots, whole)):
            return
        for slot in moved:
            parameter.check_replacement(slot.name, slot.view(whole), slot.param)
        leave_buffer([self._storages[slot] for slot in moved])  # a backup keeps the old values
        for slot in moved:
            slot.view(whole).copy_(slot.param.data)
            self._bind_with_own_storage(slot)

    def release(self) -> None:
        self.whole, self.experts, slots = None, None, self.unpinned_slots
        empties = [self._empty[slot.dtype] for slot in slots] if self.pinned else self._empties
        parameter.release_all(slots.params, empties)

    def set_grads(self, grads: Iterable[Tensor | None]) -> None:
        """Set each parameter's `.grad`, as `parameter.set_grad` does but quicker. None skips one.

        Call it inside `torch_private.plain_tensor_behaviour()`.
        """
        released = self.whole is None or self.is_split
        for slot, grad, blank, empty in zip(self.slots, grads, self._blanks, self._empties):
            param = slot.param
            if grad is None:
                continue
            if released and slot not in self.pinned:
                set_data(param, blank)
                set_grad(param, grad)
                set_data(param, empty)
            else:
                set_grad(param, grad)

    @functools.cached_property
    def _blanks(self) -> list[Tensor]:
        """For each slot, a tensor of its full shape with memory for only one element."""
        with torch.inference_mode(False):
            one = self._empty[None].new_empty(())
            return [one.expand(slot.shape) for slot in self.slots]

    # From the masters to the parameters

    def publish_now(self, exact: bool) -> Transfer[None]:
        """Carry the masters into the working weights. With `exact`, no codec quantizes them."""
        codec = EXACT_WEIGHTS if exact else self._publish_codec
        own = (self.step_copy or self.master).read()
        access = Access.UPDATE if codec.reads_output else Access.WRITE
        if self.publishes_to_peers or own.device != self.working.device:
            opened = self.working.open_on_device(access, self._mesh.world.pool)
        else:  # offloaded weights with an offloaded master need not visit the device
            opened = self.working.open(access)
        with opened as working:
            yield from codec.all_gather(self.publishing, own, working)
            self._restart_watch(working)

    def publish_in_place(self) -> None:
        """Publish a bucket that `steps_in_place`. It needs no job."""
        if self._watch:
            without_autograd(self._restart_watch)
        self.state = Weights.CURRENT

    def gather_now(self) -> Transfer[Gathered]:
        """All-gather the ranks' working weights into the whole buffer."""
        if self.gathers_in_place:
            return Gathered(self.working.resident())
        take = self._mesh.world.pool.take
        whole = take(self.plan.used_numel, self.dtype)
        yield from self._gather_codec.all_gather(self._fetching, self.working.read(), whole)
        if self._gather_codec is EXACT_WEIGHTS or self.is_split:
            return Gathered(whole)
        own = whole[self._own]
        return Gathered(whole, take(own.numel(), self.dtype).copy_(own))

    def write_back_now(self, gathered: Gathered) -> None:
        """Copy this rank's part of a gathered buffer into the working weights, to keep any edits.

        Copying the part is cheaper than looking for edits, and the host need not wait for it. If
        the gather was quantized, only the edited elements are copied, so that the others keep their
        precision. Only offloaded weights need this to be inside a job.
        """
        own, before = gathered.whole[self._own], gathered.as_received
        if before is None and not self.working.offloaded:
            self.working.write(own)
            return
        access = Access.WRITE if before is None else Access.UPDATE
        with self.working.open_on_device(access, self._mesh.world.pool) as working:
            if before is None:
                working.copy_(own)
            else:
                torch.where(own != before, own, working, out=working)
                before.copy_(own)  # the same buffer may be bound and written back again

    # Reading and changing weights from outside the training loop

    def read(self) -> Tensor:
        """Gather the masters into a whole buffer in the model's dtype, with no codec. Collective.

        The result includes the edits that the masters have not absorbed yet, and leaves the masters
        as they are.
        """
        # Publish now, since a later publish would overwrite edits made to the result.
        if self.state is Weights.UNPUBLISHED:
            publish([self])
        self._mesh.drain(host=True)
        if self.plan.policy.resident:
            self.reclaim()
        return self.unshard(self.edited_shard(), self.dtype)

    def edited_shard(self, part: range | None = None) -> Tensor:
        """Return `shard(part)` with the edits that it has not absorbed yet laid over it.

        The job queue must be idle, and `part` must cover whole quantization groups.
        """
        shard = self.shard(part)
        if (changed := self.find_edits(part)) is None or not changed.any():
            return shard
        edits = _read(self._working_shard, part).view(-1, QUANT_GROUP)
        return torch.where(changed[:, None], edits, shard.to(edits).view(-1, QUANT_GROUP)).view(-1)

    def unshard(self, shard: Tensor, dtype: torch.dtype) -> Tensor:
        """Join every rank's `shard` of anything that is laid out like the weights. Collective."""
        whole = self.shard_mesh.join(Action.READ_BUCKET(self.name), shard, dtype)
        self._mesh.world.queue.confirm_results()
        return whole

    @contextlib.contextmanager
    def assigning(self) -> Iterator[Tensor]:
        """Yield this rank's master shard to write to, and then publish it exactly. Collective."""
        what = Action.SET_BUCKET(self.name)
        with self._mesh.writing():
            self._mesh.barrier(what)  # a rank may still be reading the old values alone
            with self._open_shard() as shard:
                yield shard
            self.state = Weights.CURRENT
            self.generation += 1
            self._mesh.submit(what, lambda: alone(self.publish_now(exact=True)))
            self._mesh.drain(host=True)
            self.shelf.note_published(self.generation, lambda: True)

    @contextlib.contextmanager
    def _open_shard(self) -> Iterator[Tensor]:
        with self.master.open(Access.UPDATE) as master:
            yield master
            if self.step_copy is not None:
                self.step_copy.write(master)

    def write_edits(self, start: int, values: Tensor, changed: Tensor) -> None:
        """Copy edits, which every rank made alike, into this rank's working weights.

        `values` begin at element `start` of the whole buffer. `changed` has a flag for each of
        their quantization groups.
        """
        own = own_range(self.numel, self.gathering.hops)
        first, last = max(own.start - start, 0), min(own.stop - start, len(values))
        if first < last:
            flags = changed[first // QUANT_GROUP : last // QUANT_GROUP]
            self._write_groups(start + first - own.start, values[first:last], flags)

    def _write_groups(self, start: int, values: Tensor, changed: Tensor) -> None:
        """Write the `changed` quantization groups into the working weights, from `start` on."""
        edits = values.view(-1, QUANT_GROUP)[changed]
        with self.working.window(start, start + len(values)).open(Access.UPDATE) as working:
            working.view(-1, QUANT_GROUP)[changed.to(working.device)] = edits.to(working.device)

    @property
    def watched(self) -> tuple[Watch, Tensor] | None:
        """The watch and the working shard that it checks, or None if the bucket has no watch."""
        return (self._watch, self._working_shard.read()) if self._watch else None

    def find_edits(self, part: range | None = None) -> Tensor | None:
        """Flag each quantization group of the shard that has an edit which its master lacks.

        None means that there can be no such edit.
        """
        if self._watch is None:
            return None
        start = 0 if part is None else part.start
        return self._watch.changed_groups(_read(self._working_shard, part), start)

    def absorb_edits(self, changed: Tensor) -> None:
        """Copy the `changed` quantization groups of the working shard into the master.

        A master value keeps its extra precision if it still rounds to the working value.
        """
        with self._open_shard() as shard:
            old = shard.view(-1, QUANT_GROUP)
            new = self._working_shard.read().to(old.device).view(-1, QUANT_GROUP)
            edited = changed.to(old.device)[:, None] & (old.to(self.dtype) != new)
            old.copy_(torch.where(edited, new, old))
        self.edited = True
        self._restart_watch()

    def _restart_watch(self, working: Tensor | None = None) -> None:
        """Take the working weights as matching the masters, so only later changes are edits."""
        if self.has_own_master:
            working = self.working.read() if working is None else working
            self._watch = Watch(self.publishing.own_part(working), self.working.device)
            self.shelf.hashes = None if self.plan.publishing == EXACT else self._watch.hashes

    # Checkpoints

    def local_state(self) -> dict[str, Store]:
        """Return this rank's state that the masters cannot rebuild, by its name in a checkpoint.

        That is quantized working weights, and LoCo's errors.
        """
        state = self._local_weights()
        if self.gradients is not None:
            errors = self.gradients.reducer.local_state()
            state |= {key: MemoryStore(error) for key, error in errors.items()}
        return state

    def _local_weights(self) -> dict[str, Store]:
        return {} if self.plan.publishing == EXACT else {"replica": self._working_shard}

    def restore_replica_now(self) -> Transfer[None]:
        """All-gather the working weights, once each rank has loaded its shard in `local_state`."""
        if self._local_weights():
            yield from self._complete_working()

    def _complete_working(self) -> Transfer[None]:
        """Fill the rest of the working weights with the shards of this rank's peers."""
        with self.working.open_on_device(Access.UPDATE, self._mesh.world.pool) as working:
            yield from self.publishing.all_gather(working)
            self._restart_watch(working)


def _read(store: Store, part: range | None) -> Tensor:
    return (store if part is None else store.window(part.start, part.stop)).read()


def publish(buckets: list[Bucket], exact: Container[Bucket] = ()) -> Ticket | None:
    """Bring these buckets' working weights up to date with their masters. Collective.

    The buckets in `exact` skip their codec. Returns the ticket of the one job that does it, or None
    if nothing had to travel and it is done already.
    """

    def job() -> None:
        with span("zeropp::publish"):
            publish_now(buckets, exact)

    for bucket in buckets:
        bucket.state = Weights.CURRENT
    mesh = buckets[0].publishing
    if mesh.links:
        what = Action.PUBLISH(", ".join(bucket.name for bucket in buckets))
        # Exact messages differ from coded ones, so the ranks must agree on which they send.
        if any(bucket in exact for bucket in buckets):
            what = Action.AFTER_EDIT(what)
        return mesh.submit(what, job, routine=True, uses=buckets)
    if any(bucket.master.offloaded or bucket.working.offloaded for bucket in buckets):
        return mesh.submit_local(job)
    without_autograd(job)  # nothing travels, so a job would cost more than it hides
    return None


def publish_now(buckets: list[Bucket], exact: Container[Bucket] = ()) -> None:
    """Inside a job: publish the buckets. After an error, mark them as unpublished again."""
    try:
        together([bucket.publish_now(bucket in exact) for bucket in buckets])
    except BaseException:
        for bucket in buckets:
            bucket.state = Weights.UNPUBLISHED
        raise
    is_done = mark_device(buckets[0].shard_mesh.world.device)
    for bucket in buckets:
        bucket.shelf.note_published(bucket.generation, is_done)
