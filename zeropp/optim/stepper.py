"""One update: the gradient's norm, the choice to clip or to skip, and the updater's work."""

import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeropp import log, torch_private
from zeropp.comm.mesh import Mesh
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
from zeropp.optim.side_by_side import SideBySide
from zeropp.optim.stepping import Stepping
from zeropp.optim.updaters import Groups, State, Updater, is_elementwise
from zeropp.plan.layout import Piece, Slot
from zeropp.plan.policy import Place, Policy
from zeropp.plan.topology import fan_out
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients, Sums
from zeropp.state.store import reading_ahead


def group_indices(optimizer: Optimizer | None) -> Groups:
    groups = enumerate(optimizer.param_groups if optimizer else [])
    return {p: index for index, group in groups for p in group["params"] if p.requires_grad}


class Survey(NamedTuple):
    """What all ranks know before a step."""

    norm: float  # of the gradient, without the loss scale
    active: set[Slot]  # those that got a gradient on any rank
    edited: set[Bucket]  # those whose weights any rank found edited since the last step


class Stepper:
    """The optimizer's side of an engine. Its state is freed with it, while the weights live on."""

    def __init__(
        self,
        client: Optimizer,
        parts: dict[Optimizer, Stepping],
        buckets: list[Bucket],
        mesh: Mesh,
        policy: Policy,
        scaler: LossScaler,
        config: Config,
    ) -> None:
        """Collective. `parts` are the optimizers in `client`, which is usually the only one."""
        self.client, self.parts, self.scaler = client, parts, scaler
        self._mesh, self._policy, self._config = mesh, policy, config
        self._buckets = buckets
        self.exchanger: Exchanger | None = None  # see Note [Local steps]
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
        self.updater = self._make_updater()
        self.pieces = self.updater.pieces
        self._piece_of = {piece.slot.param: piece for piece in self.pieces}
        for table in self.tables:  # carry on from the state that it has, and free the whole copy
            self.put_state(table, dict(dict.items(table.owner.state)), replace=False)
            dict.clear(table.owner.state)

    @property
    def _sums(self) -> dict[Bucket, Gradients]:
        """Not kept, so that gradients are freed when the runtime stops training."""
        return {bucket: bucket.gradients for bucket in self._buckets if bucket.gradients}

    def _make_updater(self) -> Updater:
        threads = _step_threads(self._policy.optimizer_place, self._mesh.world)
        updaters = {}
        for part in self.parts:
            groups = group_indices(part)
            buckets = [bucket for bucket in self._sums if bucket.slots[0].param in groups]
            updaters[self._updater_for(part, buckets, threads)] = buckets
        return SideBySide(updaters) if len(updaters) > 1 else next(iter(updaters))

    def _updater_for(self, part: Optimizer, buckets: list[Bucket], threads: int | None) -> Updater:
        if rule := rule_for(part):
            return FusedUpdater(part, rule, buckets, group_indices(part), threads)
        nest = nesting.nested_optimizers(part)
        tables = [table for table in self.tables if table.owner in nest]
        if self.parts[part] is Stepping.SLICES:
            return SliceUpdater(nest, tables, buckets, threads)
        return OwnerUpdater(nest, tables, buckets, self._mesh, self._policy, threads)

    def put_state(self, table: nesting.StateTable, entries: dict[Any, Any], replace: bool) -> None:
        """Take this rank's pieces of `entries`, which are laid out as an optimizer's `state`."""
        for param, state in entries.items():
            if param in self._piece_of:
                self._check_fits(self._piece_of[param].slot, state)
        if replace:
            self.drop_state(table, [*self._piece_of, *table.shared_keys])
        for key, state in entries.items():
            if isinstance(key, str):
                table.share(key, state)
            elif state and (piece := self._piece_of.get(key)):
                cut = _cut(piece, state)
                self.add_state(key, {table.label(name): value for name, value in cut.items()})

    def piece_of(self, slot: Slot) -> Piece:
        """The part of a parameter whose state this rank has, which may be empty."""
        return self._piece_of.get(slot.param, Piece(slot, 0, 0, 0))

    def own_state(self, table: nesting.StateTable, param: Any) -> State | None:
        """A copy of this rank's piece of what `table` has for `param`, if it has that one."""
        if param not in table.params:
            return None
        piece = self._piece_of.get(param)
        state = self.updater.read_state(piece) if piece else {}
        return {
            key: value.clone() if type(value) is Tensor else value
            for key, value in state.items()
            if table.owns(key)
        }

    def add_state(self, param: Any, state: State) -> None:
        if state and (piece := self._piece_of.get(param)):
            self.updater.write_state(piece, self.updater.read_state(piece) | state)

    def _check_fits(self, slot: Slot, state: State) -> None:
        for key in self.updater.keys_of(slot) or ():
            # State that was made for a released parameter is as empty as that.
            if is_elementwise(state.get(key)) and state[key].shape not in (slot.shape, (0,)):
                raise UsageError(
                    f"The optimizer was given an {key} of shape {tuple(state[key].shape)} for "
                    f"{slot.name}, which is {tuple(slot.shape)}. It takes whole tensors, as plain "
                    "PyTorch saves them."
                )

    def drop_state(self, table: nesting.StateTable, keys: Iterable[Any]) -> None:
        for key in keys:
            if isinstance(key, str):
                table.unshare(key)
            elif key in table.params and (piece := self._piece_of.get(key)):
                state = self.updater.read_state(piece)
                self.updater.write_state(piece, {k: state[k] for k in state if not table.owns(k)})

    def check_usage(self) -> None:
        """Refuse a step that would ignore something that the script has done."""
        for gradients in self._sums.values():
            if slot := gradients.find_foreign_grad():
                raise UsageError(
                    f"{slot.name} has a .grad that the step would ignore. Set gradients with "
                    "zeropp.utils.safe_set_full_grad. If the model was moved, cast or "
                    "parametrized since zeropp.initialize, even there and back, initialize again."
                )
            if gradients.has_hooked_params:
                log.warn_once(
                    "Hooks from register_post_accumulate_grad_hook do not see or change a "
                    "gradient, since the engine takes it before it is accumulated. Use "
                    "param.register_hook, or safe_set_full_grad before the step."
                )
        if self._listed != _listing(self.client) or any(p.requires_grad for p in self._frozen):
            raise UsageError(
                "A parameter was unfrozen or added to the optimizer after zeropp.initialize, or "
                "its groups were rearranged, so the step would ignore it. Initialize while it is "
                "trainable (you may freeze it straight afterwards), or initialize again."
            )
        self.updater.check_usage()

    def survey(self, suspicions: list[Tensor], look_into: Callable[[bool], None]) -> Survey:
        """Share what the ranks know, with one wait for the device. Sets `grad_norm` and `overflow`.

        `suspicions` are flags on the device. After the wait, `look_into` is told whether any rank
        had one set. Only then may it find edits that other ranks need to hear of.
        """
        sums, mesh, what = self._sums, self._mesh, "step the optimizer"
        device = mesh.world.device
        if (stale := self.updater.suspect_edits()) is not None:
            suspicions = [*suspicions, stale]
        suspicious = torch.stack([torch.zeros((), dtype=torch.bool, device=device), *suspicions])
        suspicious = suspicious.any()
        # The hosts talk first, while the device still has backward to work on.
        active, edited = self._share_flags(what)
        place = self._policy.optimizer_place.device
        suspicious = suspicious.to(place)  # an offloaded gradient has arrived once this has

        totals = [each.total for each in sums.values() if Sums.TOTAL in each.state]
        own = torch.zeros((), dtype=torch.float64, device=place)
        # Windows, since a prefetch that an error cut short must not outlive this.
        windows = reading_ahead((total.window(0, total.numel) for total in totals), 1)
        values, numels = (each.read() for each in windows), [total.numel for total in totals]
        add_squared_norm(values, own, numels=numels, threads=self.updater.threads)
        reports = mesh.all_gather_numbers(what, torch.stack([own, suspicious.to(own.dtype)]))
        alarmed = any(flag for _, flag in reports)
        look_into(alarmed)
        self.updater.follow_edits(alarmed)
        if alarmed:
            active, edited = self._share_flags(what)
        if any(Sums.TOTAL in g.state and active.isdisjoint(b.slots) for b, g in sums.items()):
            mesh.world.agreement.relearn()  # a bucket has travelled with nothing in it

        # Every rank adds in the same order, so that all of them clip by the same factor.
        copies = fan_out(mesh.hops[self._policy.shard_depth :])  # of each shard
        squares = sum(square / copies for square, _ in reports)
        self.grad_norm = math.sqrt(squares) / self.scaler.cur_scale
        self.overflow = self._skips_overflow and not math.isfinite(squares)
        return Survey(self.grad_norm, active, edited)

    def _share_flags(self, what: str) -> tuple[set[Slot], set[Bucket]]:
        """The slots that have a gradient on any rank, and the buckets that any found edited."""
        sums = self._sums
        usual = all(len(g.active) == len(b.slots) and not b.edited for b, g in sums.items())
        if not self._mesh.any(what, not usual):
            return set().union(*(each.active for each in sums.values())), set()
        slots = [slot for bucket in sums for slot in bucket.slots]
        flags = [slot in each.active for bucket, each in sums.items() for slot in bucket.slots]
        flags += [bucket.edited for bucket in sums]
        union = self._mesh.all_reduce_object(what, int.from_bytes(flags, "little"), operator.or_)
        raised = union.to_bytes(len(flags), "little")
        return set(compress(slots, raised)), set(compress(sums, raised[len(slots) :]))

    @property
    def may_change_weights(self) -> bool:
        """A group that skips a step still trades weights with the others."""
        return not self.overflow or self.exchanger is not None

    def update(self, survey: Survey) -> Iterator[Bucket]:
        """Step the masters by the clipped gradient, and yield each bucket as it is done."""
        limit = self._config.gradient_clipping
        clip = min(limit / (survey.norm + 1e-6), 1.0) if limit else 1.0
        sums = {bucket: each for bucket, each in self._sums.items() if Sums.TOTAL in each.state}
        scale = clip / self.scaler.cur_scale
        stepped = iter(()) if self.overflow else self.updater.update(sums, survey.active, scale)
        if self.exchanger and survey.edited:
            log.warn_once(
                "Weights were changed by hand, and local steps will send that change in a few "
                "bits. After loading or setting weights, call engine.synchronize()."
            )
        return self.exchanger.follow_step(stepped) if self.exchanger else stepped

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

    def close(self) -> None:
        """Free the optimizer's state."""
        del self.updater
        self.exchanger = None
        self._buckets, self.pieces, self.tables = [], [], []


def _listing(optimizer: Optimizer) -> dict[int, set[int]]:
    """Which parameters each group has."""
    groups = enumerate(optimizer.param_groups)
    return {index: set(map(id, group["params"])) for index, group in groups if group["params"]}


def _cut(piece: Piece, state: State) -> State:
    """As torch's `load_state_dict` does, this casts to the dtype of what is stepped."""

    def cut(key: str, value: Any) -> Any:
        # The count of steps would pass for element-wise state of a scalar.
        if not isinstance(value, Tensor) or torch_private.is_wrapper(value) or key == "step":
            return value
        value = piece.of_whole(value.detach()) if value.shape == piece.slot.shape else value
        return value.float() if value.is_floating_point() else value

    return {key: cut(key, value) for key, value in state.items()}


def _step_threads(place: Place, world: World) -> int | None:
    """torchrun leaves a rank one thread, which would starve the host's step of a GPU run."""
    if world.device.type == "cpu" or not place.offloaded:
        return None
    threads = max(1, len(os.sched_getaffinity(0)) // world.ranks_per_node)
    log.info(f"The offloaded optimizer step uses {threads} threads a rank.")
    return threads
