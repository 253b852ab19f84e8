"""`Accelerator.prepare`, for any models, optimizers and schedulers that it takes without a plugin.

For DeepSpeed, accelerate expects one of each in a call. It refuses a second model, returns the last
optimizer or scheduler in place of all, and leaves one that comes without a model unprepared.
"""

from collections.abc import Sequence
from typing import Any

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DistributedType
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper, DummyOptim
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zeropp.errors import UsageError
from zeropp.integrations import accelerate_settings, updates
from zeropp.integrations.wrapping import wrap
from zeropp.params.engine_manager import EngineManager
from zeropp.state.managers import manager_of


def apply() -> None:
    wrap(Accelerator, "prepare", _prepare)


def _prepare(original: Any, accelerator: Any, *objects: Any, **options: Any) -> Any:
    if accelerator.distributed_type != DistributedType.DEEPSPEED:
        return original(accelerator, *objects, **options)
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    if config.get("gradient_clipping") == "auto":
        # accelerate would fill in 1.0. As a default, that limit yields to the script's clipping.
        del config["gradient_clipping"]
    prepared = {}
    with accelerate_settings.settling_batch(accelerator, objects):
        for call in _calls(objects):
            accelerate_settings.settle_blocks(accelerator, call)
            results = original(accelerator, *call, **options)
            for given, result in zip(call, results if len(call) > 1 else [results], strict=True):
                prepared[id(given)] = result
                updates.leave_to_script(accelerator, result)
    for given in objects:
        if id(given) not in prepared:
            prepared[id(given)] = _prepare_alone(accelerator, given)
    _check_other_optimizers(accelerator)
    results = tuple(prepared[id(given)] for given in objects)
    return results if len(results) > 1 else results[0]


def _calls(objects: Sequence[Any]) -> list[list[Any]]:
    """Each model with its optimizer and scheduler. Those that belong to no model are in no call."""
    models = [each for each in objects if isinstance(each, nn.Module)]
    optimizers = [each for each in objects if isinstance(each, Optimizer | DummyOptim)]
    schedulers = [each for each in objects if accelerate_settings.is_scheduler(each)]
    if len(models) == 1 and len(optimizers) <= 1 and len(schedulers) <= 1:
        return [list(objects)]
    calls = []
    for model in models:
        params = set(model.parameters())
        own = [each for each in optimizers if not params.isdisjoint(_parameters_of(each))]
        if len(own) > 1:
            raise UsageError(
                f"accelerator.prepare got {len(own)} optimizers for one {type(model).__name__}, "
                "and an engine steps one. Join them with zeropp.CombinedOptimizer([...]), or "
                "prepare the parts of the model as models of their own."
            )
        calls.append([model, *own, *[each for each in schedulers if each.optimizer in own][:1]])
    sorted_out = {id(each) for each in (*models, *optimizers, *schedulers)}
    # Data loaders go with the first model, since "auto" batch sizes are taken from them.
    others = [each for each in objects if id(each) not in sorted_out]
    calls[:1] = [[*calls[0], *others]] if calls else [others]
    return [call for call in calls if call]


def _parameters_of(optimizer: Any) -> list[Tensor]:
    if isinstance(optimizer, Optimizer):
        return [param for group in optimizer.param_groups for param in group["params"]]
    listed = optimizer.params = list(optimizer.params)  # a dummy may hold generators
    groups = [each for each in listed if isinstance(each, dict)]
    for group in groups:
        params = group["params"]
        group["params"] = [params] if isinstance(params, Tensor) else list(params)
    return [param for group in groups for param in group["params"]] if groups else listed


def _prepare_alone(accelerator: Any, given: Any) -> Any:
    """An optimizer or scheduler that no engine has, as without the plugin."""
    if isinstance(given, LRScheduler):
        return accelerator.prepare_scheduler(given)
    if isinstance(given, Optimizer) and not isinstance(given, AcceleratedOptimizer):
        given = accelerator.prepare_optimizer(given, device_placement=False)
        accelerator.register_for_checkpointing(given)  # `save_state` leaves optimizers to engines
    return given


def _check_other_optimizers(accelerator: Any) -> None:
    for optimizer in accelerator._optimizers:
        if isinstance(optimizer, DeepSpeedOptimizerWrapper):
            continue
        if any(isinstance(manager_of(param), EngineManager) for param in _parameters_of(optimizer)):
            raise UsageError(
                "A model and its optimizer were prepared apart, and are sharded only together. "
                "Pass both to one call of accelerator.prepare."
            )
        if accelerator.mixed_precision == "fp16":
            raise UsageError(
                "An optimizer was prepared without a model, so in fp16 its gradients would keep "
                "the loss scale. Put its parameters into a module, and prepare that with it."
            )
