"""`Accelerator.prepare` for what was prepared before, as for a second phase of training.

Without a plugin, prepared objects come back as they are, and a model takes a new optimizer. For
DeepSpeed, accelerate would wrap the wrappers, and keep calling the engine that was replaced.
"""

from typing import Any

from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import DistributedType
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper, DummyOptim
from torch.optim import Optimizer

from zeropp.engine import DeepSpeedEngine
from zeropp.integrations.updates import engines_of
from zeropp.integrations.wrapping import wrap
from zeropp.training.runtime import Phase


def apply() -> None:
    wrap(Accelerator, "prepare", _prepare)
    wrap(DeepSpeedOptimizerWrapper, "step", _step)


def _prepare(original: Any, accelerator: Any, *objects: Any, **options: Any) -> Any:
    if accelerator.distributed_type != DistributedType.DEEPSPEED:
        return original(accelerator, *objects, **options)
    in_use = (*engines_of(accelerator), *accelerator._optimizers, *accelerator._schedulers)
    ready = set(map(id, in_use))
    if any(isinstance(each, Optimizer | DummyOptim) and id(each) not in ready for each in objects):
        ready.clear()  # an engine has one optimizer for life, so the model gets a new engine
    wrappers = [*accelerator._optimizers, *objects]
    results = list(objects)
    if places := [at for at, each in enumerate(objects) if id(each) not in ready]:
        prepared = original(accelerator, *(_unwrapped(objects[at]) for at in places), **options)
        for at, result in zip(places, prepared if places[1:] else [prepared], strict=True):
            results[at] = result
        _follow_new_engines(accelerator, wrappers)
    return results[0] if len(results) == 1 else tuple(results)


def _unwrapped(given: Any) -> Any:
    if isinstance(given, DeepSpeedEngine):
        return given.module
    if isinstance(given, DeepSpeedOptimizerWrapper):
        return given.optimizer.optimizer
    return given.scheduler if isinstance(given, AcceleratedScheduler) else given


def is_replaced(engine: Any) -> bool:
    return isinstance(engine, DeepSpeedEngine) and engine._runtime.phase is Phase.CLOSED


def _follow_new_engines(accelerator: Any, earlier: list[Any]) -> None:
    """Each takes the place of the one that it replaced, by which `save_state` names its folder."""
    newest = {engine.module: engine for engine in engines_of(accelerator)}
    models = (newest[each.module] if is_replaced(each) else each for each in accelerator._models)
    accelerator._models = list(dict.fromkeys(models))
    if (first := accelerator.deepspeed_engine_wrapped) and is_replaced(first.engine):
        first.engine = newest.get(first.engine.module, first.engine)

    accelerator._optimizers = [
        each
        for each in accelerator._optimizers
        if not (isinstance(each, DeepSpeedOptimizerWrapper) and is_replaced(each.optimizer._engine))
    ]
    sharded = {e.optimizer.optimizer: e.optimizer for e in newest.values() if e.optimizer}
    for wrapper in earlier:  # the script or a scheduler may still hold it
        if isinstance(wrapper, DeepSpeedOptimizerWrapper):
            wrapper.optimizer = sharded.get(wrapper.optimizer.optimizer, wrapper.optimizer)


def _step(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    wrapper.optimizer._engine._require_stepper("step: prepare the optimizer with its model again")
    return original(wrapper, *args, **kwargs)
