"""The one object that knows which phase of training a sharded model is in, and changes it.

Note [Control runs one way]
The runtime is called by the engine, its optimizer and its checkpoints, for what a script asks; by
the hooks, for what torch does to the model; and by `params/` and `weight_access.py`, for what a
script does to a parameter. It calls the schedule, the reductions, the full parameters and the
publisher. None of those knows that it exists. A `param.grad` calls up to it when a script reads it.

Note [A backward ends late]
`engine.backward` marks both ends of a backward, but gradients may also come from a plain
`loss.backward()` or through another engine's loss, and any backward may be interrupted. So the
first sign of it opens the BACKWARD phase, and whatever comes next closes it, by
`finish_open_backward`. That reduces the same buckets on every rank, wherever each of them stopped.

Note [A backward starts early]
A rank helps to reduce the units that only its peers have used, perhaps before it has a gradient of
its own. Its sums must be ready for theirs by then: at the right loss scale, and rid of what the
script has dropped. So the phase opens as soon as a backward that will train comes to the model.
"""

import enum
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from zeropp import torch_private
from zeropp.comm.collective import Action
from zeropp.comm.world import LossScaling
from zeropp.config import Config
from zeropp.errors import UsageError
from zeropp.optim.local_steps import Exchanger
from zeropp.optim.scaler import LossScaler
from zeropp.optim.stepper import Stepper
from zeropp.state.bucket import Bucket
from zeropp.state.edits import CastWatch
from zeropp.state.store import Store
from zeropp.training.accumulation import Accumulation
from zeropp.training.full_params import FullParams
from zeropp.training.grad_views import GradViews
from zeropp.training.model import Home, ShardedModel
from zeropp.training.mover import Mover
from zeropp.training.publishers import make_publisher
from zeropp.training.reductions import Reductions
from zeropp.training.schedule import Call, Schedule, Trace
from zeropp.training.unit import Unit


class Phase(enum.Enum):
    IDLE = enum.auto()
    FORWARD = enum.auto()  # seen at stage 3 only: below it a forward needs nothing from us
    BACKWARD = enum.auto()  # recomputed forwards included
    STEP = enum.auto()
    CLOSED = enum.auto()  # a newer engine has taken the module over


_BACKWARD = Phase.BACKWARD  # every gradient asks, and looking up an enum's member is slow


class Runtime:
    def __init__(self, model: ShardedModel, config: Config) -> None:
        self.model, self.phase = model, Phase.IDLE
        self.accumulation, self.scaler = Accumulation(config), LossScaler(config)
        self._reductions = Reductions(model, self.accumulation)
        self.full_params = FullParams(model)
        self._mover = Mover(model, self._reductions, self.full_params.pins, config)
        self.schedule = Schedule(model.units, self._mover)
        self._publisher = make_publisher(model)
        self._parked: list[Store] = []
        self.casts = CastWatch()
        self.exchanger: Exchanger | None = None  # see Note [Local steps]
        self._engine_runs_backward = False  # if so, `backward` also ends the BACKWARD phase
        # In that backward: arguments for which `retrace` has nothing to do, so hooks may skip it.
        self.retraced: tuple[Trace, int] | None = None
        self._graph_to_end: int | None = None  # the last graph whose end autograd will report
        self._saw_unscaled_backward = False  # since the last step
        self._sums_settled = False  # whether all gradients are in the totals, none in flight
        self.grads = GradViews(model, self._settle_gradients, config.computes_in_fp16)

    # Forward

    @torch_private.outside_transforms
    def enter_module(self, module: nn.Module, unit: Unit) -> Call:
        if self.schedule.running:
            if not self.schedule.stack:  # a recompute
                self._notice_graph()
            return self.schedule.enter(module, unit)
        self._prepare_forward()
        self.phase = Phase.FORWARD
        call = self.schedule.enter(module, unit)
        if not self._mover.is_alone:  # a pull needs their edits, which a peer may not have made yet
            self.full_params.drop_summoned()
        return call

    def _prepare_forward(self) -> None:
        self.finish_open_backward()
        self.restore_parked()
        if self.schedule.is_retracing:  # an interrupt kept a graph from reporting its end
            self.schedule.finish_retracing()
        self.full_params.write_back()

    @torch_private.outside_transforms
    def leave_module(self, module: nn.Module) -> None:
        stack = self.schedule.stack
        if stack and stack[-1].module is module:  # not if an earlier hook kept it from entering
            ends_forward = self.phase is Phase.FORWARD and len(stack) == 1
            try:
                self.schedule.leave()
            finally:
                if ends_forward:
                    self.phase = Phase.IDLE

    def stand_in(self, module: nn.Module) -> bool:
        """Join the gathers of other ranks' forward of `module`, without running it.

        Return False if only running it will do, as when it has collectives or split experts.
        """
        unit = next((unit for unit, each in self.model.entries.items() if module in each), None)
        if unit is None or self.schedule.saw_collective or self.model.meshes.experts:
            return False
        try:
            self.enter_module(module, unit)
        finally:
            self.leave_module(module)
        return True

    @torch_private.outside_transforms
    def await_weights(self, unit: Unit | None = None) -> None:
        """Below stage 3: wait for the step's update of `unit`, or of all units. Collective."""
        self._publisher.catch_up(unit)

    # Backward

    def backward(self, loss: Tensor, retain_graph: bool, per_micro_batch: bool) -> None:
        """Run backward on `loss` times the loss scale, and reduce the gradients.

        `per_micro_batch` says that `loss` has been divided by the number of micro-batches.
        """
        self.finish_open_backward()
        self._begin_backward(scale=1.0, own=True)
        world, scale = self.model.mesh.world, self.scaler.cur_scale
        shares = self.accumulation.micro_batches if per_micro_batch else 1
        scaled = loss if scale == 1 else loss.float() * scale
        world.loss_scaling = LossScaling(scale / shares, per_micro_batch)
        self._engine_runs_backward = True
        try:
            scaled.backward(retain_graph=retain_graph)
        finally:
            world.loss_scaling, self._engine_runs_backward, self.retraced = None, False, None
        self._close_calls()
        self._finish_backward()

    def scale(self, loss: Tensor) -> Tensor:
        """`loss` times the loss scale, for a script that calls `backward` on it by itself."""
        world, scale = self.model.mesh.world, self.scaler.cur_scale

        def announce(_: Tensor) -> None:
            world.loss_scaling = LossScaling(scale, per_micro_batch=True)
            torch_private.call_when_graph_ends(lambda: setattr(world, "loss_scaling", None))

        scaled = loss.float() * scale
        scaled.register_hook(announce)
        return scaled

    def receive_gradient(self, home: Home, grad: Tensor) -> None:
        gradients = home.bucket.gradients
        if gradients is None:  # nothing trains this parameter
            self.grads.reached.add(home.slot.param)
            return
        if self.phase is not _BACKWARD:
            self._join_backward()
        if grad.requires_grad:
            self.grads.lost_graph = True
        if not self._engine_runs_backward:
            self._notice_graph()
        self._reductions.receive(gradients, home.slot, grad)

    def reach_exchange(self, units: Iterable[Unit]) -> None:
        """Backward has come to an exchange of sequence parallelism inside `units`."""
        if self.phase is Phase.BACKWARD:
            self._reductions.reach(bucket for unit in units for bucket in unit.buckets)

    def retrace(self, trace: Trace, index: int) -> None:
        self._notice_graph()
        self.retraced, self.schedule.backward_is_alone = None, trace.is_alone
        if not self.schedule.has_reached(trace, index):
            self.schedule.retrace(trace, index)
        elif self._engine_runs_backward:
            self.retraced = trace, index

    def _begin_backward(self, scale: float, own: bool) -> None:
        self.restore_parked()
        self.model.shards.secure_results()
        self.grads.begin_backward(1 / self.scaler.cur_scale)
        self.phase, self._sums_settled = Phase.BACKWARD, False
        self.accumulation.begin_backward(self.model.gradients, own)
        self._reductions.begin(scale)

    def _join_backward(self) -> None:
        """Open the BACKWARD phase for gradients from `loss.backward()` or another engine.

        They are rescaled to what this engine's own backward would have made of the same loss.
        """
        applied = self.model.mesh.world.loss_scaling
        self._saw_unscaled_backward |= applied is None
        factor, per_micro_batch = applied or (1.0, self.accumulation.divides_plain_backward)
        share = 1 / self.accumulation.micro_batches if per_micro_batch else 1.0
        self._begin_backward(self.scaler.cur_scale * share / factor, own=False)

    def _notice_graph(self) -> None:
        """At the first sign of a backward that is not the engine's own, begin to follow it."""
        graph = None if self._engine_runs_backward else torch_private.running_graph()
        if graph is not None and graph != self._graph_to_end:
            self._graph_to_end = graph
            torch_private.call_when_graph_ends(self._graph_ended)
            if self.phase is Phase.IDLE and self._expects_gradients():
                self._join_backward()

    def _expects_gradients(self) -> bool:
        """Whether the running backward trains this model: see Note [A backward starts early]."""
        model = self.model
        trained = (
            (slot.param, node)
            for slot, node in model.gradient_nodes
            if model.slot_homes[slot].bucket.gradients
        )
        if not torch_private.backward_reaches_all_leaves():
            return any(torch_private.backward_will_accumulate(node) for _, node in trained)
        with torch_private.plain_tensor_behaviour():  # a reentrant recompute has no graph to ask
            return any(param.requires_grad for param, _ in trained)

    def _graph_ended(self) -> None:
        # Reentrant recompute runs nested graphs. Only the end of the outermost ends the backward.
        if torch_private.inside_autograd_node():
            return
        if self.phase is Phase.BACKWARD:
            self._finish_backward()
        elif self.phase is Phase.IDLE and self.schedule.is_retracing:
            # No gradient arrived, as with `torch.autograd.grad`. A backward through the same
            # forward may follow, and must start retracing from the end again.
            self.schedule.finish_retracing()
            self.casts.check()

    def finish_open_backward(self) -> None:
        """End the BACKWARD phase, if it is open: see Note [A backward ends late].

        Call it before changing `accumulation`, which decides how far the gradients are reduced.
        """
        if self.phase is Phase.BACKWARD:
            self._close_calls()
            self._finish_backward()

    def _close_calls(self) -> None:
        """End the module calls that are still open, as an interrupt such as Ctrl-C skips hooks."""
        while self.schedule.stack:
            self.leave_module(self.schedule.stack[-1].module)

    def _finish_backward(self) -> None:
        in_backward, self.retraced = self.phase is Phase.BACKWARD, None
        if in_backward or self.schedule.is_retracing:
            self.schedule.finish_retracing(has_gradients=in_backward)
        if in_backward:
            self.phase = Phase.FORWARD if self.schedule.stack else Phase.IDLE
            self.grads.collect()
        boundary = self.accumulation.at_boundary or self.phase is Phase.STEP
        if in_backward or (boundary and self._reductions.left_partial):
            self._reductions.finish(boundary)
            self.grads.show()
        # A hook that reads a weight must not start another backward, which only its rank would run.
        for hook, param in self.grads.due_hooks() if in_backward else ():
            self.schedule.backward_is_over = True
            try:
                with torch.no_grad():
                    hook(param)
            finally:
                self.schedule.backward_is_over = False

    # Gradients between backwards: see Note [The grad attribute]

    def _settle_gradients(self, may_go_alone: bool = False) -> bool:
        """Bring all gradients into the totals. Collective if some are not fully reduced yet.

        A rank that `may_go_alone` leaves them as they are, and returns False, if no others come.
        """
        self.restore_parked()
        if self._sums_settled:
            return True
        if self.phase is Phase.BACKWARD and torch_private.autograd_is_running():
            raise UsageError(
                "A sharded gradient was used during a backward, while it is on its way between "
                "ranks. Use it afterwards, or in a hook from register_post_accumulate_grad_hook."
            )
        self.finish_open_backward()
        mesh = self.model.step_mesh
        stop_short = self.model.policy.sharding.partial_depth < len(mesh.links)
        if self._reductions.left_partial and stop_short:
            if may_go_alone and mesh.together(Action.SETTLE(), patient=True) is None:
                return False
            self._reductions.finish(boundary=True)
            self.grads.show()
        self.model.mesh.drain(host=self.model.policy.optimizer_place.offloaded)
        self._sums_settled = True
        return True

    def take_gradient_edits(self) -> None:
        self.finish_open_backward()
        self.restore_parked()
        self.accumulation.uncounted_backward |= self.grads.take_edits(1 / self.scaler.cur_scale)

    def has_new_gradients(self) -> bool:
        """Whether a backward or an assignment has given gradients since `engine.step` last ran."""
        if not self.accumulation.uncounted_backward:
            self.take_gradient_edits()
        return self.accumulation.uncounted_backward

    def set_gradient(self, home: Home, piece: Tensor) -> None:
        self.take_gradient_edits()
        self._settle_gradients()
        self.grads.set_piece(home, piece, 1 / self.scaler.cur_scale)
        self.accumulation.uncounted_backward = True

    def clip_gradients(self, stepper: Stepper, limit: float) -> float:
        """Clip the gradients to the norm `limit`, and return their norm before. Collective."""
        self.take_gradient_edits()
        self._settle_gradients()
        return stepper.clip(limit)

    def discard_gradients(self, set_to_none: bool = True) -> None:
        if self.phase is Phase.BACKWARD or self.schedule.running:
            self._close_calls()
            self._finish_backward()
        if not set_to_none:  # the ranks must agree on which parameters have a gradient
            self._settle_gradients()
        zeroed = [] if set_to_none else self.grads.shown_slots()
        if self.accumulation.counted:
            self.restore_parked()
        if self.accumulation.has_strays:
            self.grads.clear()
        if self.accumulation.drop_strays():
            self._reductions.left_partial, self._sums_settled = True, False
            self.grads.show()
        else:
            self._clear_gradients()
            self.accumulation.restart()
        if self._publisher.overdue:
            self.settled()
        if zeroed and not self.accumulation.counted:
            self.grads.show_zeros(zeroed, 1 / self.scaler.cur_scale)

    def _clear_gradients(self) -> None:
        self.grads.clear()
        self._empty_sums()

    def _empty_sums(self) -> None:
        self._reductions.clear()
        self._saw_unscaled_backward = False

    # The step

    def step(self, stepper: Stepper, number: int) -> None:
        """Apply the summed gradients as update `number`, or skip it if any is not finite.

        The script can still read them, until `grads.clear` or the next backward.
        """
        self._check_open()
        self.take_gradient_edits()
        self.model.shards.secure_results()
        self._close_calls()
        self.phase = Phase.STEP
        try:
            self._wind_up()
            if self.full_params.any_gathered:
                self.settled()
            self.model.mesh.drain()
            self._publisher.reclaim(self.model.buckets)
            self._check_usage(stepper)
            with self.model.step_mesh.writing():
                self._update(stepper, number)
                self.model.shards.next_epoch()
        finally:
            self.phase = Phase.IDLE
        self.accumulation.restart()

    def _update(self, stepper: Stepper, number: int) -> None:
        # Everything that the host must know from the device comes in one read.
        suspicions = [self._publisher.suspect_edits(), self.casts.fooled]
        if self.grads.spent:  # the previous step used them, and no backward has run since
            self.grads.clear()
        flags = [each for each in suspicions if each is not None]
        edits = self.grads.take_script_edits()
        survey = stepper.survey(flags, self._check_for_edits, edits)
        try:
            if stepper.may_change_weights:
                self._publisher.follow_step(stepper.update(survey), survey)
        finally:
            self.grads.spent = True
            self._empty_sums()
        stepper.finish(number)

    def _check_for_edits(self, suspicious: bool) -> None:
        """With the queue idle: check the casts, and carry edited weights back to the masters.

        `suspicious` says that some rank's flag on the device was set. Those flags do not cover
        offloaded weights, so these are always checked.
        """
        self.casts.check(known_clear=not suspicious)
        self.casts.end_step()
        buckets = self.model.buckets
        self._publisher.absorb_edits([b for b in buckets if suspicious or b.working.offloaded])

    def _check_usage(self, stepper: Stepper) -> None:
        if pinned := next(iter(self.full_params.pins), None):
            raise UsageError(
                f"The parameters of {pinned.name} are inside GatheredParameters, where an update "
                "would not reach them. Leave the `with` block first."
            )
        self.model.check_unchanged()
        if self._saw_unscaled_backward and self.scaler.cur_scale != 1:
            raise UsageError(
                "loss.backward() skips the loss scaling that fp16 needs. "
                "Call engine.backward(loss) instead."
            )
        stepper.check_usage()

    # Between the phases

    def settled(
        self, *, collective: bool = True, masters: list[Bucket] | None = None
    ) -> ShardedModel:
        """Return the model with nothing in flight, so that its stores may be read and written.

        Whatever works on the state from outside, such as a checkpoint, comes through here. If it
        is not `collective`, only this rank's shards and gradients are safe: a backward may still
        be open, and a replica out of date. Looking for edits takes a pass over the weights, so a
        caller that needs only some buckets' `masters` names them.
        """
        self.restore_parked()
        if collective:
            self._wind_up()
        self.model.mesh.drain(host=True)
        if collective:
            self.full_params.drop_summoned()
            self.full_params.confirm_edits()
        self.full_params.write_back()
        masters = self.model.buckets if masters is None else masters
        self._publisher.reclaim(masters)
        self._publisher.absorb_edits(masters)
        return self.model

    def _wind_up(self) -> None:
        """End any open forward or backward, release all units, and queue publishing. Collective."""
        self.restore_parked()
        self._check_open()
        self._close_calls()
        self._finish_backward()
        self.schedule.release_all()
        self._publisher.publish_rest()

    def average_groups(self) -> None:
        """With local steps: set every shard group's weights to their mean. Collective."""
        assert self.exchanger is not None
        self.settled()
        changed = self.exchanger.synchronize()
        self.full_params.refresh_pinned(changed)
        # Autograd must refuse a graph that has saved the weights from before.
        torch.autograd.graph.increment_version([s.param for b in changed for s in b.slots])

    def borrow(self, unit: Unit) -> None:
        self._notice_graph()  # which releases it, if this is in a backward
        self.schedule.borrow(unit)

    def park(self, stores: Iterable[Store], page_locked: bool) -> None:
        """Move `stores` to the host until anything next needs the engine's state."""
        for store in stores:
            self._parked.append(store)
            store.park(page_locked)

    def restore_parked(self) -> None:
        while self._parked:
            self._parked[-1].restore()
            self._parked.pop()

    # The end

    def stop_training(self) -> None:
        """Free the gradients, and ignore later ones. Not collective: other ranks may be dead."""
        self.restore_parked()
        self._sums_settled = True  # so that copying a `.grad` that the script holds sends nothing
        self._clear_gradients()
        self.accumulation.restart()
        self.model.mesh.world.queue.fence()
        for bucket in self.model.buckets:
            bucket.gradients = None
        self.grads = GradViews(self.model, self._settle_gradients, scales_loss=False)
        self._reductions = self._mover.reductions = Reductions(self.model, self.accumulation)
        self.model.mesh.world.pool.trim()
        if self.phase is Phase.BACKWARD:
            self.phase = Phase.IDLE

    def close(self) -> None:
        """Bring the weights up to date for the engine that takes them over. Collective."""
        if self.phase is not Phase.CLOSED:
            self.settled()
            self.stop_training()
            self.phase = Phase.CLOSED

    def _check_open(self) -> None:
        if self.phase is Phase.CLOSED:
            raise UsageError("This engine's model now belongs to a newer engine. Use that one.")
