"""With local steps: averaging the shard groups' weights whenever a script hands the model on.

Each shard group has its own weights (Note [Local steps]), and direct reads see those. A state dict,
a copy, an export and an engine's end first set them to the mean. That changes the weights
themselves, since writes through a state dict must reach the model, as they do in PyTorch.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from zeropp.comm.collective import Action
from zeropp.errors import RankError
from zeropp.params.gathered import average_in_block
from zeropp.plan.packed import is_plain
from zeropp.state import awaited
from zeropp.training.hooks import Hook, keep_out_of_copies, ours
from zeropp.training.runtime import Phase, Runtime

_only_listing = contextvars.ContextVar("only_listing", default=False)


@contextlib.contextmanager
def only_listing() -> Iterator[None]:
    """Let `state_dict` skip averaging the shard groups, for a caller that only lists entries."""
    token = _only_listing.set(True)
    try:
        yield
    finally:
        _only_listing.reset(token)


class OneModel:
    """Averages the shard groups' weights when one model is needed.

    Without local steps, its methods do nothing. Those that may average are collective.
    """

    def __init__(self, runtime: Runtime, manager: object) -> None:
        """The hooks keep `manager` alive: a script may drop all but the model, or a part of it."""
        self._runtime, self._manager = runtime, manager
        self._is_owed = False
        self._engine: weakref.ref[nn.Module] | None = None
        self._hooks: list[Hook] = []

    def watch(self, engine: nn.Module) -> None:
        """Hook the model to average before each state dict or copy, until `end`.

        If the script drops `engine` first, the next use of the weights averages them.
        """
        if self._runtime.exchanger is None:
            return
        self._engine = weakref.ref(engine, lambda _: self.defer_average())

        @ours
        def before_export(*_: Any) -> None:
            if self.can_average and not _only_listing.get():
                self.ensure()

        @ours
        @torch.compiler.disable
        def before_forward(*_: Any) -> None:
            self.catch_up()

        model = self._runtime.model
        entries = {module for modules in model.entries.values() for module in modules}
        for module in model.module.modules():
            # A ScriptModule's own `register_*` methods raise, but it calls hooks added this way.
            self._hooks.append(nn.Module.register_state_dict_pre_hook(module, before_export))
            if not isinstance(module, torch.jit.ScriptModule):
                self._hooks.append(keep_out_of_copies(module, first=before_export))
                if module in entries:
                    hook = module.register_forward_pre_hook(before_forward, prepend=True)
                    self._hooks.append(hook)

    @property
    def _is_between_passes(self) -> bool:
        return self._runtime.phase is Phase.IDLE and not self._runtime.schedule.running

    @property
    def _is_apart(self) -> bool:
        return self._runtime.exchanger is not None and not self._runtime.exchanger.in_step

    @property
    def can_average(self) -> bool:
        return self._is_apart and self._is_between_passes

    def _meet(self) -> None:
        mesh, what = self._runtime.model.mesh, Action.AVERAGE()
        if mesh.together(what, 1, patient=True) is None:
            raise RankError(
                f"Rank {mesh.control.rank} is waiting to {what}, but other ranks have gone on. "
                "With zeropp.local_steps each group has its own weights, so make this call on "
                "every rank, or call engine.synchronize() on every rank before it."
            )

    def synchronize(self) -> None:
        if self._runtime.exchanger is not None:
            self._meet()
            self._is_owed = False
            self._runtime.await_weights()
            awaited.let_go(self._runtime.model.homes)
            self._runtime.average_groups()

    def ensure(self) -> None:
        """Average the shard groups, if any has stepped since they were last equal."""
        if self._is_apart and not average_in_block(self):
            self.synchronize()

    def ensure_after_edits(self) -> None:
        """Like `ensure`, but also compare frozen weights, which edits can make differ with no step.

        That always communicates, so it is for calls that all ranks usually make.
        """
        exchanger = self._runtime.exchanger
        may_differ = exchanger is not None and exchanger.in_step and self._is_between_passes
        mesh = self._runtime.model.mesh
        if may_differ and mesh.together(Action.AVERAGE(), 1, patient=True) is not None:
            assert exchanger is not None
            self._runtime.settled()
            exchanger.in_step = not exchanger.differing_buckets()
        self.ensure()

    def defer_average(self) -> None:
        """Leave `ensure` to the next use of the weights, since a finalizer must not communicate."""
        self._is_owed = self._is_apart
        if self._is_owed and self._runtime.model.policy.resident:
            params = [param for param in self._runtime.model.homes if is_plain(param)]
            reference = weakref.ref(self)

            def wait() -> None:
                if living := reference():
                    living.synchronize()
                awaited.let_go(params)

            awaited.hold(params, wait)

    def catch_up(self) -> None:
        """Do the averaging that `defer_average` put off, unless a pass or a step is running."""
        if self._is_owed and self._is_between_passes:
            self.synchronize()

    def end(self) -> None:
        """Average for the last time, and remove the hooks.

        If that fails because other ranks are gone, so does any later use of the weights.
        """
        self.defer_average()
        self.ensure()
        self._runtime.exchanger = self._engine = None
        while self._hooks:
            self._hooks.pop().remove()
