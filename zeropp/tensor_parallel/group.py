"""The ranks that compute one batch together, and what they settle before each forward."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zeropp import torch_private
from zeropp.comm.collective import Action
from zeropp.errors import UsageError
from zeropp.training import hooks
from zeropp.training.randomness import generators_of
from zeropp.training.runtime import Phase, Runtime

_CACHE = "past_key_values"  # transformers' name for it, in a model's arguments and its output
_MOST_COMPARED = 1 << 16  # values of one input. Of a larger one, such as images, a sample is taken


class TensorGroup:
    def __init__(self, runtime: Runtime, process_group: Any, may_go_alone: bool) -> None:
        """Collective. A rank `may_go_alone` if every split layer can also run whole."""
        step = runtime.model.step_mesh
        self.runtime, self._mesh = runtime, step.innermost(runtime.model.policy.tensor_depth)
        self.process_group, self.size = process_group, self._mesh.size
        self._may_go_alone = may_go_alone
        self._is_alone = False  # in the open forward
        # A cache has all the heads if this rank filled it alone, and otherwise only its own.
        self._filled_alone = WeakIdKeyDictionary()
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
                self._begin(type(called).__name__, args, kwargs)

        @hooks.ours
        @torch.compiler.disable
        def end(called: nn.Module, args: Any, output: Any) -> None:
            if not schedule.stack:
                self._note_cache(getattr(output, _CACHE, None))
                self._is_alone, self._shared = False, None

        return [
            module.register_forward_pre_hook(begin, with_kwargs=True),
            module.register_forward_hook(end, always_call=True),
        ]

    def _begin(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        self._mesh.control.timeout_seconds = self.runtime.model.mesh.control.timeout_seconds
        cache = kwargs.get(_CACHE)
        if torch.is_grad_enabled() or not self._may_go_alone:
            self._is_alone = False
        elif cache in self._filled_alone:
            self._is_alone = self._filled_alone[cache]
        else:  # a rank may evaluate or generate with all ranks, with its group, or alone
            what, without_all = Action.JOIN_FORWARD(name), self.runtime.schedule.is_alone
            self._is_alone = without_all and self._mesh.together(what) is None
        self._note_cache(cache)
        if self._is_alone:
            return
        if kwargs.get("output_attentions"):
            raise UsageError(
                "With tensor_parallel, output_attentions would give only this rank's heads. Ask a "
                "copy.deepcopy of the model for them, which is not split."
            )
        self._settle(name, (args, kwargs))

    def _note_cache(self, cache: object) -> None:
        if hasattr(cache, "__weakref__"):
            self._filled_alone[cache] = self._is_alone

    def _settle(self, name: str, inputs: Any) -> None:
        """Check that the group has one batch, and give it the first rank's random numbers.

        Its ranks compute what lies between the split layers twice over, and dropout must agree.
        """
        mesh, generators = self._mesh, generators_of(self._mesh.world.device)
        tensors = _tensors_in(inputs)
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


def _tensors_in(value: Any) -> Iterator[Tensor]:
    """A batch may also be a tokenizer's mapping or a dataclass, which torch takes for leaves."""
    for leaf in torch_private.tree_flatten(value)[0]:
        if isinstance(leaf, Mapping):
            yield from _tensors_in(list(leaf.values()))
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _tensors_in([getattr(leaf, each.name) for each in dataclasses.fields(leaf)])
        elif isinstance(leaf, nn.Parameter) or torch_private.is_wrapper(leaf):
            continue  # a weight is no batch, and a DTensor says itself how it lies
        elif isinstance(leaf, Tensor):
            yield leaf


def _describe(tensor: Tensor) -> str:
    flat = tensor.detach().to_dense().flatten()
    sample = flat[:: len(flat) // _MOST_COMPARED + 1].cpu().contiguous().view(torch.uint8)
    return f"{list(tensor.shape)} with checksum {zlib.crc32(sample.numpy().data):08x}"
