"""The ranks that compute one batch together, and what they settle before each forward."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zeropp import torch_private
from zeropp.comm.collective import Action
from zeropp.errors import UsageError
from zeropp.training import hooks
from zeropp.training.runtime import Phase, Runtime


class TensorGroup:
    def __init__(self, runtime: Runtime, may_go_alone: bool) -> None:
        """Collective. A rank `may_go_alone` if every split layer can also run whole."""
        step = runtime.model.step_mesh
        self.runtime, self._mesh = runtime, step.innermost(runtime.model.policy.tensor_depth)
        self.size, self._may_go_alone = self._mesh.size, may_go_alone
        self._is_alone = False  # in the open forward
        self._shared: tuple[Tensor, int, Tensor] | None = None  # see `shared_input`

    @property
    def is_computing(self) -> bool:
        """Whether layers run split. Otherwise this rank reads their weights whole, by itself."""
        is_running = torch.compiler.is_dynamo_compiling() or self.runtime.schedule.running
        return is_running and not self._is_alone

    def shared_input(self, tensor: Tensor, wrap: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `wrap(tensor)`, and the same result to consecutive layers with this input.

        Queries, keys and values each have a partial gradient for their input. With one DTensor
        between them, autograd adds those first, and one all-reduce does for the three.
        """
        version = torch_private.version(tensor)
        if self._shared is None or self._shared[0] is not tensor or self._shared[1] != version:
            self._shared = tensor, version, wrap(tensor)
        return self._shared[2]

    def hook(self) -> list[hooks.Hook]:
        """Watch each module at which a forward can start. Stage 3's own hooks run first."""
        found: list[hooks.Hook] = []
        for _, module in hooks.hookable_entries(self.runtime.model):
            found += self._hook(module)
        return found

    def _hook(self, module: nn.Module) -> list[hooks.Hook]:
        schedule = self.runtime.schedule

        @hooks.ours
        @torch.compiler.disable
        def begin(called: nn.Module, args: Any, kwargs: Any) -> None:
            if self.runtime.phase is Phase.FORWARD and len(schedule.stack) == 1:
                # A rank may evaluate or generate alone. Gradients need the whole group.
                may_go_alone = self._may_go_alone and not torch.is_grad_enabled()
                self._is_alone = may_go_alone and schedule.mover.is_alone
                if not self._is_alone:
                    self._settle(type(called).__name__, (args, kwargs))

        @hooks.ours
        @torch.compiler.disable
        def end(*_: Any) -> None:
            if not schedule.stack:
                self._is_alone, self._shared = False, None

        return [
            module.register_forward_pre_hook(begin, with_kwargs=True),
            module.register_forward_hook(end, always_call=True),
        ]

    def _settle(self, name: str, inputs: Any) -> None:
        """Check that the group has one batch, and give it the first rank's random numbers.

        Its ranks compute what lies between the split layers twice over, and dropout must agree.
        """
        mesh, device = self._mesh, self._mesh.world.device
        mesh.control.timeout_seconds = self.runtime.model.mesh.control.timeout_seconds
        generators = [torch.default_generator]
        generators += [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        tensors = [x for x in torch_private.tree_flatten(inputs)[0] if type(x) is Tensor]
        own = [*map(_describe, tensors)], [each.get_state().numpy() for each in generators]
        batches, states = zip(*mesh.all_gather_object(Action.COMPARE_BATCHES(name), own))
        if other := next((at for at, batch in enumerate(batches) if batch != batches[0]), None):
            first = self.runtime.model.mesh.rank - mesh.rank
            raise UsageError(
                f"Ranks {first} and {first + other} share split layers, but gave {name} different "
                f"batches:\n  rank {first}: {', '.join(batches[0])}\n  rank {first + other}: "
                f"{', '.join(batches[other])}\nEach {self.size} neighbouring ranks need the same "
                f"one. Choose the data by rank // {self.size}, as engine.deepspeed_io, Trainer and "
                "accelerate do."
            )
        for generator, state in zip(generators, states[0], strict=True):
            generator.set_state(torch.from_numpy(state))


def _describe(tensor: Tensor) -> str:
    values = tensor.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8)
    return f"{list(tensor.shape)} with checksum {zlib.crc32(values.numpy().data):08x}"
