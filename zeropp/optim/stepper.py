"""One update: the gradient's norm, the choice to clip or to skip, and the updater's work."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeropp import log, torch_private
from zeropp.comm.collective import Action, Collective
from zeropp.comm.counterparts import Counterparts
from zeropp.comm.meshes import Meshes
from zeropp.comm.world import World
from zeropp.config import Config
from zeropp.errors import UsageError
from zeropp.ops.step import add_squared_norm, rule_for
from zeropp.optim import nesting
from zeropp.optim.client_updater import SliceUpdater
from zeropp.optim.fused_updater import FusedUpdater
from zeropp.optim.local_steps import Exchanger
from zeropp.optim.owner_updater import OwnerUpdater
from zeropp.optim.scaler import LossScaler
from zeropp.optim.sharded_updater import ShardedUpdater
from zeropp.optim.state_edits import StateEditor
from zeropp.optim.stepping import Stepping
from zeropp.optim.updaters import Groups, Updater, map_tensors
from zeropp.plan.grid import Placement
from zeropp.plan.layout import Slot
from zeropp.plan.policy import Place, Policy
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients, Sums, flag_bits, flagged, unite
from zeropp.state.shards import ShardGroup
from zeropp.state.store import Store, reading_ahead


def group_indices(optimizer: Optimizer | None) -> Groups:
    groups = enumerate(optimizer.param_groups if optimizer else [])
    return {p: index for index, group in groups for p in group["params"] if p.requires_grad}


class ScriptEdits(NamedTuple):
    """What a script has done on one rank, since the last step, to gradients and optimizer state."""

    written: bool = False  # whether it wrote to a gradient
    targets: int = 0  # a checksum of the edits that every rank must make
    checksum: float = 0.0  # of the plain tensors that it assigned as gradients


class _Clipped(NamedTuple):
    """A script's own clipping, which holds while the gradient sums have these `versions`."""

    versions: list[int]
    norm: float
    limit: float


class Survey(NamedTuple):
    """What the ranks have found out together before a step. It is the same on all of them."""

    clipping: float  # what the config's limit multiplies the gradient by
    active: set[Slot]  # the slots that got a gradient on any rank
    edited: set[Bucket]  # the buckets whose weights any rank found edited since the last step


class Stepper:
    """The optimizer's side of an engine. It lives as long as the script's optimizer does."""

    def __init__(
        self,
        client: Optimizer,
        parts: dict[Optimizer, Stepping],
        buckets: list[Bucket],
        meshes: Meshes,
        shards: ShardGroup,
        policy: Policy,
        scaler: LossScaler,
        config: Config,
    ) -> None:
        """Collective. `parts` are the optimizers in `client`, which is usually the only one."""
        self.client, self.parts, self.scaler = client, parts, scaler
        self._mesh, self._column = meshes.step, meshes.column
        self._policy, self._config = policy, config
        self._buckets, self.shards = buckets, shards
        self.exchanger: Exchanger | None = None  # see Note [Local steps]
        self._counterparts: Counterparts | None = None  # kept by `end`, for `follow_first_group`
        # Called before the state is used, to apply a script's edits of `optimizer.state`.
        self.take_script_state: Callable[[], None] = lambda: None
        # Called after an updater was replaced, to refresh `optimizer.state`.
        self.show_state: Callable[[], None] = lambda: None
        self.has_ended = False
        self.overflow = False  # whether the last step was skipped
        self.grad_norm: float | None = None
        unchecked = config.bf16.enabled and not config.bf16.check_grad_overflow
        self._skips_overflow = scaler.dynamic or not unchecked

        self.nest = nesting.nested_optimizers(client)
        nesting.complete(self.nest)
        self.tables = nesting.state_tables(self.nest)
        self._listed = _listing(client)
        listed = (param for group in client.param_groups for param in group["params"])
        self._frozen = [param for param in listed if not param.requires_grad]
        self.updaters: dict[Optimizer, Updater] = {}
        self._threads = _step_threads(policy.optimizer_place, self._mesh.world)
        self._make_updaters(parts)
        self._measured: tuple[list[int], Tensor] | None = None  # see `_own_squares`
        self._clipped: _Clipped | None = None
        # Take this rank's pieces of any state that the optimizer has, and free the whole copy.
        for table in self.tables:
            self.editor.put(table, dict(table.owner.state))
            dict.clear(table.owner.state)

    @property
    def _sums(self) -> dict[Bucket, Gradients]:
        """Each bucket's gradient sums. Not cached, so that they are freed when training stops."""
        return {bucket: bucket.gradients for bucket in self._buckets if bucket.gradients}

    def _make_updaters(self, parts: Iterable[Optimizer]) -> None:
        self.updaters |= {part: self._updater_for(part) for part in parts}
        self.updater_of = {  # no bucket mixes the parameters of two optimizers
            slot: updater
            for part, updater in self.updaters.items()
            for bucket in self._buckets_of(part)
            for slot in bucket.slots
        }
        self.pieces = [piece for updater in self.updaters.values() for piece in updater.pieces]
        self.editor = StateEditor(self.updater_of, self.pieces, list(self._sums), self.shards)

    def state_stores(self) -> list[Store]:
        return [store for updater in self.updaters.values() for store in updater.stores()]

    def master_stores(self) -> list[Store]:
        return [store for updater in self.updaters.values() for store in updater.master_stores()]

    def _buckets_of(self, part: Optimizer) -> list[Bucket]:
        listed = {id(param) for group in part.param_groups for param in group["params"]}
        return [bucket for bucket in self._sums if id(bucket.slots[0].param) in listed]

    def tables_of(self, part: Optimizer) -> list[nesting.StateTable]:
        nest = nesting.nested_optimizers(part)
        return [table for table in self.tables if table.owner in nest]

    def _updater_for(self, part: Optimizer) -> Updater:
        buckets, stepping, threads = self._buckets_of(part), self.parts[part], self._threads
        if stepping is Stepping.FUSED and (rule := rule_for(part)):
            return FusedUpdater(part, rule, buckets, group_indices(part), threads)
        nest, tables = nesting.nested_optimizers(part), self.tables_of(part)
        if stepping is Stepping.SLICES:
            return SliceUpdater(nest, tables, buckets, threads)
        if stepping is Stepping.WHOLE:
            return OwnerUpdater(nest, tables, buckets, self._mesh, self._policy, threads)
        return ShardedUpdater(nest, tables, buckets, self.shards, threads)

    def step_as_saved(self, saved: Collection[tuple[str, int, int]] | None) -> None:
        """Before a load, switch each `ShardedUpdater` to the stepping that made the saved state.

        State that was made on slices or on owners may fit no other updater. `saved` lists the
        pieces of that state on this rank, each a name, a start and a length. None stands for this
        rank's present pieces. Collective.
        """
        for part, stepping in list(self.parts.items()):
            if stepping is not Stepping.SHARDED or not self.shards.mesh.links:
                continue
            pieces = self.updaters[part].pieces
            sizes = {piece.slot.name: piece.slot.numel for piece in pieces}
            ours = {(p.slot.name, p.start, p.length) for p in pieces if p.length}
            theirs = ours if saved is None else {key for key in saved if key[0] in sizes}
            what = Action.COMPARE_STATE()
            on_owners = self._mesh.any(what, theirs != ours)
            if on_owners and self._mesh.any(what, any(n != sizes[name] for name, _, n in theirs)):
                continue  # saved with another number or order of ranks, so the load will refuse it
            self.parts[part] = Stepping.WHOLE if on_owners else Stepping.SLICES
            for table in self.tables_of(part):
                table.live, table.shared_keys = defaultdict(dict), []
            self._make_updaters([part])
            self.show_state()
            log.warn(
                f"This state of {type(part).__name__} fits only the way in which it was stepped, "
                "so the run carries on as with zeropp.optimizer_steps "
                f'"{"whole_tensors" if on_owners else "slices"}".'
            )

    def check_usage(self) -> None:
        """Refuse a step that would ignore something that the script has done."""
        if self._listed != _listing(self.client) or any(p.requires_grad for p in self._frozen):
            raise UsageError(
                "A parameter was unfrozen or added to the optimizer after zeropp.initialize, or "
                "its groups were rearranged, so the step would ignore it. Initialize while it is "
                "trainable (you may freeze it straight afterwards), or initialize again."
            )
        for updater in self.updaters.values():
            updater.check_usage()

    def _versions(self) -> list[int]:
        return [each.version for each in self._sums.values()]

    @property
    def _factor(self) -> float:
        """The factor that turns the sums into gradients. Until the update, all buckets share it."""
        return next((each.factor for each in self._sums.values()), 1.0)

    def _own_squares(self) -> Tensor:
        """Return the squared norm of this rank's sums, for each `Placement`.

        The sums are read once, however often this is called.
        """
        if self._measured is None or self._measured[0] != self._versions():
            device = self._policy.optimizer_place.device
            squares = torch.zeros(len(Placement), dtype=torch.float64, device=device)
            for own, placement in zip(squares, Placement, strict=True):
                totals = [
                    each.total
                    for bucket, each in self._sums.items()
                    if Sums.TOTAL in each.state and bucket.plan.contents.placement is placement
                ]
                # Read through windows, so that a prefetch cut short by an error dies with them.
                windows = reading_ahead((total.window(0, total.numel) for total in totals), 1)
                values, numels = (each.read() for each in windows), [each.numel for each in totals]
                if totals:
                    add_squared_norm(values, own, numels=numels, threads=self._threads)
            self._measured = self._versions(), squares
        return self._measured[1]

    def _norm(self, reports: list[list[float]]) -> float:
        """Return the whole gradient's norm, from each rank's `_own_squares`. Collective."""
        # Every rank adds in the same order, so that all of them clip by the same factor.
        copies, rows = self._policy.sharding.copies, self._column.size
        squares = sum((replicated / rows + split) / copies for replicated, split, *_ in reports)
        norm = math.sqrt(squares) * self._factor
        if rows == 1:
            return norm
        return math.hypot(*self._column.all_gather_object(Action.FIND_NORM(), norm))

    def clip(self, limit: float) -> float:
        """Clip the gradient to `limit` for a script. Return the norm before clipping. Collective.

        Only the factor of the sums changes, so this takes no pass over them.
        """
        reports = self._mesh.all_gather_numbers(Action.CLIP(), self._own_squares())
        norm = self._norm(reports)
        if limit < math.inf and math.isfinite(norm):
            for each in self._sums.values():
                each.factor *= _clipping(norm, limit)
            self._clipped = _Clipped(self._versions(), norm, limit)
        return norm

    def survey(
        self, suspicions: list[Tensor], look_into: Callable[[bool], None], edits: ScriptEdits
    ) -> Survey:
        """Share what the ranks know, with one wait for the device. Sets `grad_norm` and `overflow`.

        `suspicions` are flags on the device, each set if something needs a closer look, as edited
        weights do. After the wait, `look_into` is told whether any rank had one set. Only in that
        case may it find edits that other ranks need to hear of.
        """
        sums, mesh, what = self._sums, self._mesh, Action.STEP()
        device = mesh.world.device
        stale = (updater.suspect_edits() for updater in self.updaters.values())
        suspicions = [*suspicions, *(flag for flag in stale if flag is not None)]
        suspicious = torch.stack([torch.zeros((), dtype=torch.bool, device=device), *suspicions])
        suspicious = suspicious.any()
        # The hosts talk first, while the device still has backward to work on.
        active, edited, written = self._share_flags(what, edits)
        place = self._policy.optimizer_place.device
        # With offload this copy blocks, so the gradients queued before it have reached the host.
        suspicious = suspicious.to(place)

        own = self._own_squares()
        reports = mesh.all_gather_numbers(what, torch.cat([own, suspicious.to(own.dtype)[None]]))
        alarmed = any(flag for *_, flag in reports)
        look_into(alarmed)
        for updater in self.updaters.values():
            updater.follow_edits(alarmed)
        if alarmed:
            active, edited, _ = self._share_flags(what, ScriptEdits())
        if any(Sums.TOTAL in g.state and active.isdisjoint(b.slots) for b, g in sums.items()):
            # A bucket was reduced although no rank had a gradient for it, so stop guessing that.
            mesh.world.agreement.relearn(mesh.control.ranks())

        self.grad_norm = norm = self._norm(reports)
        self.overflow = self._skips_overflow and not math.isfinite(norm)
        limit, clipped, self._clipped = self._config.gradient_clipping, self._clipped, None
        if clipped and clipped.versions == self._versions():
            self.grad_norm = clipped.norm
            limit = 0 if clipped.limit <= limit else limit
        if (written or clipped) and "gradient_clipping" not in self._config.model_fields_set:
            limit = 0  # DeepSpeed's default is for scripts that leave the gradients to the engine
        return Survey(_clipping(norm, limit) if limit else 1.0, active, edited)

    def _share_flags(
        self, what: Collective, edits: ScriptEdits
    ) -> tuple[set[Slot], set[Bucket], bool]:
        """Return the slots with a gradient, the edited buckets, and whether a script wrote a grad.

        Each counts all ranks. In the usual step, they exchange only one bit to say so.
        """
        sums = self._sums
        usual = all(each.agreed and not bucket.edited for bucket, each in sums.items())
        active = set().union(*(each.active for each in sums.values()))
        if not self._mesh.any(what, not usual or any(edits)):
            return active, set(), False
        slots = [slot for bucket in sums for slot in bucket.slots]
        own = flag_bits(slots, active), {at for at, b in enumerate(sums) if b.edited}, {edits}
        bits, edited, all_edits = self._mesh.all_reduce_object(what, own, unite)
        _check_alike(all_edits)
        written = any(each.written for each in all_edits)
        return flagged(slots, bits), {b for at, b in enumerate(sums) if at in edited}, written

    @property
    def may_change_weights(self) -> bool:
        """With local steps, a shard group that skips a step still trades weights with the rest."""
        return not self.overflow or self.exchanger is not None

    def update(self, survey: Survey) -> Iterator[Bucket]:
        """Step the masters by the clipped gradient, and yield each bucket as it is done."""
        scale = survey.clipping * self._factor
        for each in self._sums.values():
            each.factor = scale
        stepped = iter(()) if self.overflow else self._run_updaters(survey.active, scale)
        if self.exchanger and survey.edited:
            log.warn_once(
                "Weights were changed by hand, and local steps will send that change in a few "
                "bits. After loading or setting weights, call engine.synchronize()."
            )
        return self.exchanger.follow_step(stepped) if self.exchanger else stepped

    def _run_updaters(self, active: set[Slot], scale: float) -> Iterator[Bucket]:
        sums = [(bucket, each) for bucket, each in self._sums.items() if Sums.TOTAL in each.state]
        for updater in self.updaters.values():
            own = {b: each for b, each in sums if self.updater_of[b.slots[0]] is updater}
            yield from updater.update(own, active, scale)

    def finish(self, number: int) -> None:
        """After update `number`, applied or skipped: adjust the loss scale, and tell the codecs."""
        for optimizer in (self.client, *self.parts):
            torch_private.mark_stepped(optimizer)
        old_scale = self.scaler.cur_scale
        try:
            self.scaler.update(self.overflow)
        finally:
            rescale, finite = self.scaler.cur_scale / old_scale, math.isfinite(self.grad_norm or 0)
            for gradients in self._sums.values():
                gradients.reducer.end_step(number, rescale, finite)
        if self.overflow:
            scale = self.scaler.cur_scale
            rescaled = f" The loss scale is now {scale:g}." if self.scaler.dynamic else ""
            log.warn(f"Step {number} was skipped: a gradient is Inf or NaN.{rescaled}")

    def end(self) -> None:
        """Stop stepping for good. Move the state to the host, to leave room for the next engine."""
        if self.exchanger is not None:
            self._counterparts, self.exchanger = self.exchanger.counterparts, None
        for store in () if self.has_ended else self.state_stores():
            store.move_to_host()
        self.has_ended = True

    def follow_first_group(self) -> None:
        """After the `end` of local steps, copy the first shard group's state to all. Collective."""
        if self._counterparts is None:
            return
        for piece in self.pieces:
            updater = self.updater_of[piece.slot]
            own = updater.read_state(piece) if updater.has_state(piece) else {}
            own = map_tensors(lambda tensor: tensor.to("cpu", copy=True), own)
            what = Action.SHARE_STATE(piece.slot.name)
            updater.write_state(piece, self._counterparts.from_first(what, own))
        self._counterparts = None


def _clipping(norm: float, limit: float) -> float:
    return min(limit / (norm + 1e-6), 1.0)


def _check_alike(edits: set[ScriptEdits]) -> None:
    """Raise unless all ranks made the same edits, since each applies them to its piece only."""
    checksums = [each.checksum for each in edits]
    if len({each.targets for each in edits}) > 1:
        raise UsageError(
            "Only some ranks changed a gradient or the optimizer's state, of which each rank has "
            "only a piece. Make the same change on every rank."
        )
    if max(checksums) - min(checksums) > 1e-5 * max(checksums):
        raise UsageError(
            "Ranks assigned different tensors to param.grad, which is the gradient of all their "
            "batches. Average them with torch.distributed.all_reduce first, or use backward."
        )


def _listing(optimizer: Optimizer) -> dict[int, set[int]]:
    """Return the ids of each parameter group's parameters, to detect later changes."""
    groups = enumerate(optimizer.param_groups)
    return {index: set(map(id, group["params"])) for index, group in groups if group["params"]}


def _step_threads(place: Place, world: World) -> int | None:
    """Return the threads for a GPU run's offloaded step, or None to keep torch's setting.

    torchrun leaves a rank one thread, which would starve a step on the host.
    """
    if world.device.type == "cpu" or not place.offloaded:
        return None
    log.info(f"The offloaded optimizer step uses {world.cores} threads a rank.")
    return world.cores
