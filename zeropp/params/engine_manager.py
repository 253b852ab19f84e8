"""The manager of an engine's parameters: it answers for them when a script reaches for one.

It also ties a runtime to its module, by hooks, for as long as the engine keeps the parameters.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from zeropp.comm.collective import Action
from zeropp.errors import RankError
from zeropp.optim.stepper import Stepper
from zeropp.params.gathered import has_modifier, pin_for_modifier
from zeropp.params.one_model import OneModel
from zeropp.state import managers
from zeropp.state.bucket import Bucket
from zeropp.training import weight_access
from zeropp.training.activation_hooks import hook_activations
from zeropp.training.activations import Offloader
from zeropp.training.edit_sharing import remember, share_edit
from zeropp.training.hooks import Hook, hook_gradients, hook_late_weights, hook_units, keep_alive
from zeropp.training.packed_hooks import hook_packed_layers
from zeropp.training.runtime import Runtime


class EngineManager(managers.Manager):
    """The manager at stages 0 to 2, where parameters are always whole."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.mesh, self._homes = runtime, runtime.model.mesh, runtime.model.homes
        self._stepper: Callable[[], Stepper | None] = lambda: None
        self.one_model = OneModel(runtime, self)
        self.trainer: Callable[[], object] = lambda: None  # the engine, held weakly
        # For `share_edit`: a parameter's values at the start of each open block with a modifier.
        self._before: dict[nn.Parameter, list[Tensor | None]] = defaultdict(list)
        self._handing_over: tuple[Bucket, Tensor] | None = None
        self._hooks: list[Hook] = hook_gradients(runtime) + hook_packed_layers(runtime)
        self._hooks += self._hook_weights()
        place = runtime.model.policy.activations_place
        self.offloader = Offloader(self.mesh.world.device, place) if place.offloaded else None
        if self.offloader:
            self._hooks += hook_activations(runtime.model, self.offloader)
        for param in self._homes:
            managers.set_manager(param, self)

    def add_hooks(self, hooks: list[Hook]) -> None:
        """Remove these too, when the module goes to another engine."""
        self._hooks += hooks

    def _hook_weights(self) -> list[Hook]:
        return hook_late_weights(self.runtime) if self.runtime.model.policy.overlaps_step else []

    @property
    def stepper(self) -> Stepper | None:
        """Held weakly: a model may outlive its optimizer, and the optimizer's state should not."""
        return self._stepper()

    @stepper.setter
    def stepper(self, stepper: Stepper | None) -> None:
        self._stepper = (lambda: None) if stepper is None else weakref.ref(stepper)

    def stop_training(self) -> None:
        """End training. The model keeps its final weights, and the optimizer its state."""
        with contextlib.suppress(RankError):  # a later use of the weights raises it again
            self.one_model.end()
            self.runtime.await_weights()
        self.runtime.stop_training()
        self._end_steps()
        if self.runtime.model.policy.resident:  # gradients go to `param.grad` as in plain PyTorch
            self._unhook()

    def retire(self) -> None:
        """Stop serving the module, whose parameters a new engine is taking over. Collective."""
        self.one_model.ensure_after_edits()
        self.one_model.end()
        self.runtime.close()
        self._end_steps()
        self._unhook()

    def _end_steps(self) -> None:
        if stepper := self.stepper:
            stepper.take_script_state()
            stepper.end()

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.runtime.model.gradient_nodes.clear()
        self.offloader = None

    def in_use(self, param: nn.Parameter) -> bool:
        return True

    def summon(self, param: nn.Parameter, operands: list[Tensor]) -> Tensor:
        return param

    def pin(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:
        """The parameters are whole already, so only wait for their latest values."""
        self.one_model.catch_up()
        self.runtime.await_weights()
        for param in () if modifier_rank is None else params:
            self._before[param].append(remember(self.runtime.model, param))

    def unpin(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:
        if modifier_rank is None:
            return
        for slot in sorted((self._homes[param].slot for param in params), key=lambda s: s.name):
            before = self._before[slot.param].pop()
            share_edit(
                self.runtime.model, Action.SHARE(slot.name), slot.param, before, modifier_rank
            )

    def local_values(self, param: nn.Parameter) -> Tensor:
        _, bucket, slot = self._homes[param]
        self.runtime.settled(collective=False, masters=[bucket])
        return bucket.values_of(bucket.piece_of(slot))

    def hand_over(self, param: nn.Parameter) -> Tensor:
        _, bucket, slot = self._homes[param]
        # A bucket's parameters are mostly asked for in a row, so the last one joined is kept.
        if self._handing_over is None or self._handing_over[0] is not bucket:
            dtype = bucket.dtype if slot.dtype else torch.float32  # bytes stay bytes
            self._handing_over = bucket, bucket.unshard(bucket.shard(), dtype)
        return slot.values_in(self._handing_over[1])


class GatheringManager(EngineManager):
    """The manager at stage 3. The module keeps it alive, as it has the module's weights."""

    def _hook_weights(self) -> list[Hook]:
        return [*hook_units(self.runtime), keep_alive(self.runtime.model.module, self)]

    def in_use(self, param: nn.Parameter) -> bool:
        return self.runtime.schedule.running

    def read(self, param: nn.Parameter) -> Tensor:
        self.one_model.catch_up()
        if self.runtime.schedule.running or has_modifier():
            return super().read(param)
        return weight_access.read(self.runtime, self._homes[param])

    def summon(self, param: nn.Parameter, operands: list[Tensor]) -> Tensor:
        self.one_model.catch_up()
        if not self.runtime.schedule.running and pin_for_modifier(param):
            return param
        return weight_access.summon(self.runtime, self._homes[param])

    def before_edit(self, param: nn.Parameter) -> None:
        self.one_model.catch_up()
        if not (self.runtime.schedule.running or has_modifier()):
            weight_access.before_edit(self.runtime, self._homes[param])

    def after_use(self, param: nn.Parameter) -> None:
        self.runtime.full_params.after_use(self._homes[param].slot)

    def pin(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:
        self.one_model.catch_up()
        homes = [self._homes[param] for param in params]
        weight_access.pin(self.runtime, homes, may_go_alone=modifier_rank is None)
        if self.runtime.schedule.running:
            super().pin(params, modifier_rank)

    def unpin(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:
        if not self.runtime.schedule.running:
            homes = [self._homes[param] for param in params]
            weight_access.unpin(self.runtime, homes, modifier_rank)
        else:  # inside a forward the units were only borrowed, and the schedule will release them
            super().unpin(params, modifier_rank)


def make_manager(runtime: Runtime) -> EngineManager:
    return EngineManager(runtime) if runtime.model.policy.resident else GatheringManager(runtime)
