"""`engine.compile`: a graph for each module that lies inside one unit.

Note [Regions]
A *region* is a largest module that has parameters and runs no other unit: a block, a child of a
block that was split, the embedding, or all of a model that has no blocks. Only its `forward` is
compiled, so the hooks that gather it run outside the graph, and its gradients arrive as soon as its
own backward is done. The code between regions stays eager: a graph across them would need all
their weights at once, and would hold every gradient back until its end.
"""

import contextlib
import functools
import itertools
import operator
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from zeropp import log, torch_private
from zeropp.errors import UsageError
from zeropp.plan.layout import full_shape
from zeropp.plan.units import has_forward
from zeropp.state.managers import manager_of
from zeropp.state.parameter import is_released
from zeropp.training import hooks, packed_hooks
from zeropp.training.model import ShardedModel
from zeropp.training.unit import Unit

_Forward = Callable[..., Any]
_kind_numbers = itertools.count()


def compile_regions(model: ShardedModel, options: dict[str, Any]) -> None:
    """Compile each region with `torch.compile`'s `options`, replacing any earlier compilation."""
    if model.policy.activations_place.offloaded and torch_private.uses_cuda_graphs(options):
        raise UsageError(
            "A CUDA graph keeps its activations at fixed addresses, so offload_activations cannot "
            'move them. Compile in the mode "default" or "max-autotune-no-cudagraphs".'
        )
    unit_of = {module: unit for unit, modules in model.entries.items() for module in modules}
    regions = dict.fromkeys(_find_regions(model.module, unit_of[model.module], unit_of))
    alike: dict[object, list[nn.Module]] = defaultdict(list)
    for region in regions:
        shapes = tuple((full_shape(param), param.dtype) for param in region.parameters())
        alike[type(region), shapes].append(region)
    # `torch.compile` may refuse the options, so call it before anything is changed.
    kinds = [_Kind(members, model, options) for members in alike.values()]

    for earlier in _compiled_forwards(model.module):
        earlier.remove()
    for kind, members in zip(kinds, alike.values(), strict=True):
        for region in members:
            _hide_inner_hooks(region)
            homes = filter(None, map(model.homes.get, region.parameters()))
            samples = {unit: slot.param for unit, bucket, slot in homes if not bucket.is_split}
            _CompiledForward(region, kind, list(samples.values()))
    _report(model, list(regions), options)


def keep_compiled(model: ShardedModel) -> None:
    """Compile the module again if an earlier engine did, since the units and hooks are new."""
    earlier = next(_compiled_forwards(model.module), None)
    if earlier is not None and earlier.kind.model() is not model:
        compile_regions(model, earlier.kind.options)


def uses_cuda_graphs(root: nn.Module) -> bool:
    compiled = next(_compiled_forwards(root), None)
    return compiled is not None and torch_private.uses_cuda_graphs(compiled.kind.options)


def _compiled_forwards(root: nn.Module) -> Iterator["_CompiledForward"]:
    for module in root.modules():
        if isinstance(forward := vars(module).get("forward"), _CompiledForward):
            yield forward


def _find_regions(
    module: nn.Module, unit: Unit, unit_of: dict[nn.Module, Unit]
) -> Iterator[nn.Module]:
    if next(module.parameters(), None) is None or isinstance(module, torch.jit.ScriptModule):
        return
    unit = unit_of.get(module, unit)
    # A block may share a module with a unit that encloses it, which is gathered by then.
    at_hand = {unit, *unit.ancestors}
    if has_forward(module) and all(unit_of.get(each, unit) in at_hand for each in module.modules()):
        yield module
    else:
        for child in module.children():
            yield from _find_regions(child, unit, unit_of)


def _report(model: ShardedModel, regions: list[nn.Module], options: dict[str, Any]) -> None:
    if not regions:
        log.warn(
            "compile found no module that lies inside one unit, so the model stays eager. "
            "Give its blocks a `forward`, or call torch.compile on the functions that do the work."
        )
    elif regions != [model.module]:
        log.info(
            f"Compiling {len(regions)} modules one by one. The code that calls them, such as the "
            "loss, stays eager unless you give it to torch.compile yourself."
        )
    if split := next((unit for unit in model.units if unit.is_outer and unit.ancestors), None):
        log.warn(
            f"{split.name} is too large for one unit, so each of its children is compiled apart. "
            "For one graph, name its class in zero_optimization.leaf_module.classes."
        )
    if not model.policy.resident and torch_private.uses_cuda_graphs(options):
        log.warn(
            "A CUDA graph holds the addresses of its weights, which stage 3 changes as it gathers "
            'them, so it may be recorded over and over. Use the mode "default" or '
            '"max-autotune-no-cudagraphs".'
        )


def _hide_inner_hooks(region: nn.Module) -> None:
    """Make dynamo skip our hooks on the submodules of `region`.

    Stage 3 hooks each module of the root unit, and every such hook would break the graph.
    """
    for module in itertools.islice(region.modules(), 1, None):
        for table in torch_private.forward_hooks(module):
            for key, hook in table.items():
                if getattr(hook, "__module__", None) in (hooks.__name__, packed_hooks.__name__):
                    table[key] = hooks.unless_traced(hook)


def _call(forward: _Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class _Kind:
    """Regions of one class and the same shapes, which share their graphs."""

    def __init__(
        self, members: list[nn.Module], model: ShardedModel, options: dict[str, Any]
    ) -> None:
        self.name, self._size = type(members[0]).__name__, len(members)
        self.model, self.options = weakref.ref(model), options
        # Stage 3 frees a saved weight, but cannot tell what a graph's cast was made from. Under
        # autocast, every rank would hold a 16-bit copy of the whole model until backward.
        shapes = set(map(full_shape, members[0].parameters()))
        self._saving: Callable[[], contextlib.AbstractContextManager[None]] = (
            contextlib.nullcontext
            if model.policy.resident
            else functools.partial(torch_private.weights_cast_again_in_backward, shapes)
        )
        self._expects_one_graph = "fullgraph" not in options
        self._start_afresh()

    def _start_afresh(self) -> None:
        # Dynamo keeps graphs by code object, and the sizes that it has seen by that object's name.
        # With a copy each, kinds do not use up each other's recompiles or make their sizes dynamic.
        name = f"{self.name}_{next(_kind_numbers)}"
        self._entry = types.FunctionType(_call.__code__.replace(co_name=name), globals())
        self._compiled: _Forward = torch.compile(self._entry, **self.options)

    def run(self, forward: _Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch_private.graphs_shared_by(self._size), self._saving():
            if self._expects_one_graph:
                try:
                    with torch_private.graph_breaks_raise():
                        return self._compiled(forward, *args, **kwargs)
                except torch_private.tracing_errors() as error:  # raised before anything has run
                    self._allow_breaks(error)
            return self._compiled(forward, *args, **kwargs)

    def _allow_breaks(self, error: Exception) -> None:
        self._expects_one_graph = False
        if torch_private.is_recompile_limit(error):
            log.warn_once(
                f"{self.name} has been compiled too often, so it runs eagerly for any further kind "
                "of input. TORCH_LOGS=recompiles shows what varies. Change that, or raise "
                "torch._dynamo.config.recompile_limit."
            )
            # The old wrapper would go on raising. A new one on the same code reuses its graphs.
            self._compiled = torch.compile(self._entry, **self.options)
            return
        reason = str(error).strip().partition("\n")[0]
        log.warn_once(
            f"{self.name} does not compile as one graph, so some or all of it runs eagerly: "
            f'{reason}. To find the line to change, compile with {{"fullgraph": True}}.'
        )
        self._start_afresh()


class _CompiledForward:
    """Replaces a region's `forward`. A copy or a pickle of the model gets the eager one."""

    def __init__(self, region: nn.Module, kind: _Kind, samples: list[nn.Parameter]) -> None:
        self._attributes, self.kind = vars(region), kind
        self._samples = samples  # a parameter from each unit that the region has any in
        self.__wrapped__: _Forward = region.forward  # transformers reads its signature
        self._override = hooks.Attribute(region, "forward", self)
        self._scripting = hooks.Attribute(region, hooks.BEFORE_SCRIPTING, _BeforeScripting(region))

    def remove(self) -> None:
        self._override.remove()
        # Stage 3 sets this attribute too, and removes it when a new engine takes the model over.
        if isinstance(self._attributes.get(hooks.BEFORE_SCRIPTING), _BeforeScripting):
            self._scripting.remove()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as part of a larger graph
            return self.__wrapped__(*args, **kwargs)
        if torch_private.dispatch_mode_stops_compiling():  # dynamo would skip this code for ever
            occasion = "under a TorchDispatchMode. Leave the mode to run it compiled"
        elif not self._gather():
            occasion = "when its forward is called directly at stage 3. Call the module instead"
        else:
            return self.kind.run(self.__wrapped__, args, kwargs)
        log.warn_once(f"{self.kind.name} runs eagerly {occasion}.")
        return self.__wrapped__(*args, **kwargs)

    def _gather(self) -> bool:
        """Gather weights that no hook has, such as a tied one, since a graph cannot ask for them.

        Return False if that is impossible, because no forward or backward of the model is running.
        """
        for param in filter(is_released, self._samples):
            manager = manager_of(param)
            if manager is None or not manager.in_use(param):
                return False
            manager.summon(param, [])
        return True

    def __getattr__(self, name: str) -> Any:
        """Pass on the attributes that libraries read from a `forward` function.

        `__func__` is left out, since they would use it to call the eager method directly.
        """
        if name not in ("__name__", "__qualname__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)  # it loads without zeropp


class _BeforeScripting:
    """Restores the eager `forward` before `torch.jit.script`, which reads its source."""

    def __init__(self, region: nn.Module) -> None:
        self._region, self._prepare = region, hooks.preparation_of(region)

    def __call__(self) -> Any:
        log.warn_once(
            "torch.jit.script has undone engine.compile. To go on training compiled, call that "
            "again, or script a copy.deepcopy of the model."
        )
        vars(self._region)["forward"].remove()
        return self._prepare()

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._prepare,), 0)
