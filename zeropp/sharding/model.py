"""A model under ZeRO: its units, their gradients and, at stage 3, their schedule."""

import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from zeropp.comm.network import Network
from zeropp.comm.world import World
from zeropp.config import Config
from zeropp.errors import UsageError
from zeropp.sharding import adoption, parameter
from zeropp.sharding.bucket import Bucket, QuantizedBucket, publish_all
from zeropp.sharding.gathered import gather_for_modifier
from zeropp.sharding.gradient_flow import GradientFlow
from zeropp.sharding.gradient_sum import GradientSum
from zeropp.sharding.layout import Slot, plan_layout
from zeropp.sharding.loans import Loans
from zeropp.sharding.parking import Parking
from zeropp.sharding.planner import UnitPlan, plan_units
from zeropp.sharding.policy import choose_policy
from zeropp.sharding.schedule import Schedule
from zeropp.sharding.unit import Unit


class ShardedModel:
    """Shards `module` in place. It is the keeper of the module's parameters from then on."""

    def __init__(
        self, module: nn.Module, trained: set[nn.Parameter], config: Config, world: World
    ) -> None:
        self.module, self.world, self._config = module, world, config
        zero = config.zero_optimization
        hpz_size = zero.zero_hpz_partition_size if zero.stage == 3 else 1
        self.network = Network(world, config.zeropp.ranks_per_node, hpz_size)
        self.policy = choose_policy(
            config, self.network.hops, self.network.ranks_per_node, world.device
        )
        self.parking = Parking()
        self.flow = GradientFlow(world, self.policy, self.parking.restore, self._finish_backward)
        self.homes: dict[nn.Parameter, tuple[Unit, Bucket, Slot]] = {}
        self.retired = False
        self._loans = Loans(world)
        self._loading = False
        self._handing_over: tuple[Bucket, Tensor] | None = None
        self._hooks: list[Any] = []

        previous = {parameter.keeper_of(param): None for param in module.parameters()}
        for keeper in previous:
            if isinstance(keeper, ShardedModel):
                keeper.retire()
        if config.dtype is not None:
            adoption.cast_buffers(module.modules(), module.parameters(), config.dtype)
        adoption.replicate_unsharded(module, world)

        plans = plan_units(module, config)
        names = {param: name for name, param in module.named_parameters()}
        units: dict[UnitPlan, Unit] = {}
        for plan in plans:
            ancestors = [units[ancestor] for ancestor in plan.lineage[1:]]
            units[plan] = self._make_unit(plan, ancestors, names, trained)
        self.units = list(units.values())
        self.buckets = [bucket for unit in self.units for bucket in unit.buckets]
        self.flow.start()
        self._schedule = Schedule(self.units, self.flow, zero.prefetch_bucket_size, self._idle)
        if self.policy.releases:
            self._attach(units)
        self._registered = [(m._parameters, dict(m._parameters)) for m in module.modules()]
        self._children = [(m._modules, dict(m._modules)) for m in module.modules()]

    def _make_unit(
        self,
        plan: UnitPlan,
        ancestors: list[Unit],
        names: dict[nn.Parameter, str],
        trained: set[nn.Parameter],
    ) -> Unit:
        kinds = defaultdict(list)
        for param in filter(adoption.is_shardable, plan.params):
            kinds[self._config.dtype or param.dtype, param in trained].append(param)
        buckets = []
        for (dtype, trainable), params in kinds.items():
            shapes = [parameter.full_shape(param) for param in params]
            layout = plan_layout([shape.numel() for shape in shapes], self.world.size)
            slots = [
                Slot(names[param], param, shape, offset)
                for param, shape, offset in zip(params, shapes, layout.offsets, strict=True)
            ]
            initial = adoption.initial_values(plan.name, slots, layout.numel, self.world)
            kind = QuantizedBucket if self.policy.quantize_frozen and not trainable else Bucket
            bucket = kind(plan.name, slots, initial, dtype, trainable, self.network, self.policy)
            bucket.bind(initial.to(dtype) if self.policy.releases else bucket.kept)
            self._adopt(bucket, encloses_others=plan.split or not ancestors)
            buckets.append(bucket)
        unit = Unit(plan.name, buckets, self.world, ancestors)
        self.homes |= {s.param: (unit, bucket, s) for bucket in buckets for s in bucket.slots}
        return unit

    def _adopt(self, bucket: Bucket, encloses_others: bool) -> None:
        if bucket.trainable:
            gradients = GradientSum(bucket, self.network, self.policy, self._config)
            self.flow.track(gradients, encloses_others)
        for slot in bucket.slots:
            slot.param.grad = None
            parameter.set_keeper(slot.param, self)
            if not self.policy.releases:
                parameter.unmark(slot.param)
                continue
            parameter.mark_sharded(slot.param, slot.shape)
            if slot.param.requires_grad and not bucket.trainable:
                self.flow.discard(slot)
        if self.policy.releases:
            bucket.release()

    def _attach(self, units: dict[UnitPlan, Unit]) -> None:
        for plan, unit in units.items():
            for entry in plan.entries:
                self._schedule.attach(entry, unit)

        def before_load(*_: Any) -> None:
            self._loading = True

        def after_load(*_: Any) -> None:
            self._loading = False

        self._hooks = [
            self.module.register_load_state_dict_pre_hook(before_load),
            self.module.register_load_state_dict_post_hook(after_load),
        ]

    # Between the phases of training

    def end_backward(self) -> None:
        self._schedule.unwind()
        self._finish_backward()

    def _finish_backward(self) -> None:
        self._schedule.end_backward()
        self.flow.end_backward()

    def discard_gradients(self) -> None:
        # An interrupted backward is finished first: it may have stopped elsewhere on each rank.
        if self.flow.in_backward or self._schedule.running:
            self.end_backward()
        self.flow.clear()
        if not self.policy.releases and any(bucket.stale for bucket in self.buckets):
            self.settle()

    def _idle(self) -> None:
        if self.flow.in_backward:  # it was interrupted, or made all its gradients in recompute
            self.end_backward()
        self.parking.restore()
        self._schedule.end_backward()
        self._loans.take_back()

    def settle(self) -> None:
        """Bring every copy of the weights up to date, and leave the lane idle. Collective."""
        if self.retired:
            raise UsageError("This engine's model now belongs to a newer engine. Use that one.")
        self.parking.restore()
        self.end_backward()
        self._loans.take_back()
        self._schedule.release_all()
        for bucket in self.buckets:
            if bucket.stale:
                bucket.stale = False
                self._publish(bucket, exact=False)
        self.quiesce()
        if not self.policy.releases:
            self._absorb_edits()

    def quiesce(self) -> None:
        """Make this rank's shards and gradients safe to touch, from the host too."""
        self.parking.restore()
        self.world.lane.drain(host=True)
        self._loans.absorb_edits()

    def _absorb_edits(self) -> None:
        found = [(b, changed) for b in self.buckets if (changed := b.find_edits()) is not None]
        flags = torch.stack([changed.any() for _, changed in found]).tolist() if found else []
        for bucket, changed in itertools.compress(found, flags):  # one host wait for them all
            bucket.absorb_own_edits(changed)

    def check_unchanged(self) -> None:
        """Refuse to train a model that is no longer the one that was sharded."""
        if pinned := next((unit for unit in self.units if unit.pins), None):
            raise UsageError(
                f"The parameters of {pinned.name} are inside GatheredParameters, where an update "
                "would not reach them. Leave the `with` block first."
            )
        tables: list[tuple[dict[str, Any], dict[str, Any]]] = [*self._registered, *self._children]
        if all(
            len(now) == len(then) and all(now.get(key) is value for key, value in then.items())
            for now, then in tables
        ):
            return
        for name, param in self.module.named_parameters():
            if param not in self.homes and param.requires_grad:
                raise UsageError(
                    f"{name} was added or replaced after zeropp.initialize, so it would never be "
                    "trained. Change the model first, or initialize it again with a new optimizer."
                )

    def updated(self, bucket: Bucket, exact: bool) -> None:
        """A step has changed the masters of `bucket`."""
        bucket.updates += 1
        bucket.edited = False
        if self.policy.releases and bucket.publishes_to_peers:
            bucket.stale = True  # published by its next gather, beside the forward
        else:
            self._publish(bucket, exact)

    def _publish(self, bucket: Bucket, exact: bool) -> None:
        def job() -> None:
            with torch.profiler.record_function("zeropp::publish"):
                if bucket.publishes_to_peers:
                    self.world.control.agree(f"share the updated weights of {bucket.name}")
                publish_all([bucket], exact)

        self.world.lane.submit(job)

    def stop_training(self) -> None:
        """Free the gradients. No other rank is needed, since this may run as a job fails."""
        self.parking.restore()
        self.flow.stop()
        if not self.policy.releases:  # a released parameter still could not take a gradient
            self.flow.detach()
        self.world.pool.trim()

    def retire(self) -> None:
        """Stop serving the module, whose parameters another `ShardedModel` is taking over."""
        if not self.retired:
            self.settle()
        self.retired = True
        self.flow.stop()
        self.flow.detach()
        self._schedule.detach()
        for hook in self._hooks:
            hook.remove()

    # State that only the same ranks and settings can use

    def local_state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for bucket in self.buckets:
            tensors = bucket.local_state()
            if bucket in self.flow.sums and (reducer := self.flow.sums[bucket].reducer).errors:
                tensors |= {f"error{depth}": error for depth, error in reducer.errors.items()}
                tensors["error_gains"] = reducer.gains
            state |= {f"{bucket.slots[0].name}/{key}": value for key, value in tensors.items()}
        return state

    def local_state_restored(self) -> None:
        """Call after copying into the tensors of `local_state`. Collective."""

        def job() -> None:
            self.world.control.agree("restore the replicas of the weights")
            for bucket in self.buckets:
                if bucket.local_state():
                    bucket.spread_kept()

        self.world.lane.submit(job)
        self.quiesce()

    @property
    def local_signature(self) -> str:
        policy = self.policy
        hops = [(hop.size, hop.crosses_nodes) for hop in self.network.hops]
        buckets = [(b.slots[0].name, b.numel, str(b.dtype), b.trainable) for b in self.buckets]
        shapes = {key: tuple(tensor.shape) for key, tensor in self.local_state().items()}
        weights = (policy.kept_depth, policy.publish_bits, policy.publish_deltas)
        return adoption.digest([repr((hops, weights, buckets, shapes))])

    # The keeper of the parameters: see `parameter.Keeper`

    @property
    def computing(self) -> bool:
        return self._schedule.running or self._loading

    def lend(self, param: nn.Parameter, others: list[Tensor]) -> Tensor:
        unit, bucket, slot = self.homes[param]
        if self._schedule.running:
            self._schedule.borrow(unit)
        elif not gather_for_modifier(param):
            self.parking.restore()
            self._schedule.release(unit)  # a prefetched copy would miss the edits
            return self._loans.lend(bucket, slot)
        return param

    def hold(self, params: list[nn.Parameter]) -> None:
        for unit in self._units_of(params) if self.policy.releases else ():
            if self._schedule.running:
                self._schedule.borrow(unit)
            else:
                self.parking.restore()
                self._schedule.release(unit)
                self._loans.pin(unit)

    def let_go(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:
        if self.policy.releases and not self._schedule.running:
            for unit in self._units_of(params):
                self._schedule.release(unit)
                self._loans.unpin(unit, modifier_rank)
        elif modifier_rank is not None:
            for slot in sorted((self.homes[param][2] for param in params), key=lambda s: s.name):
                self.world.broadcast(f"share {slot.name}", slot.param, modifier_rank)
                if self.policy.releases:  # so that the unit takes it in when it is released
                    torch.autograd.graph.increment_version(slot.param)

    def _units_of(self, params: list[nn.Parameter]) -> list[Unit]:
        return list({self.homes[param][0]: None for param in params})

    def local_values(self, param: nn.Parameter) -> Tensor:
        _, bucket, slot = self.homes[param]
        pieces = [piece.of_shard(bucket.shard()) for piece in bucket.pieces if piece.slot is slot]
        return pieces[0] if pieces else bucket.shard()[:0]

    def hand_over(self, param: nn.Parameter) -> Tensor:
        _, bucket, slot = self.homes[param]
        if self._handing_over is None or self._handing_over[0] is not bucket:
            self._handing_over = bucket, bucket.collect(bucket.shard(), torch.float32)
        return slot.view(self._handing_over[1])
