"""`initialize`: from a model, an optimizer and a config to an engine."""

import argparse
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from zeropp import log, torch_private
from zeropp.comm import meshes, timeouts
from zeropp.comm.bootstrap import init_distributed
from zeropp.comm.collective import Action
from zeropp.comm.latest_groups import latest
from zeropp.comm.mesh import Mesh
from zeropp.comm.world import current_world
from zeropp.config import Config, ConfigSource, load_config, read_config
from zeropp.engine import DeepSpeedEngine
from zeropp.errors import ConfigError, UsageError
from zeropp.experts.starting import check_experts, start_experts
from zeropp.monitor.memory import Job, explains, watch_memory
from zeropp.ops.step import rule_for
from zeropp.optim.combined import CombinedOptimizer, CombinedScheduler, parts_of
from zeropp.optim.factory import build_optimizer, check_optimizer
from zeropp.optim.local_steps import Exchanger
from zeropp.optim.schedules import build_scheduler
from zeropp.optim.stepper import Stepper, group_indices
from zeropp.optim.stepping import choose_stepping
from zeropp.optimizer import ShardedOptimizer
from zeropp.params.client_optimizer import owner_of
from zeropp.params.engine_manager import EngineManager, make_manager
from zeropp.plan.grid import Grid
from zeropp.plan.packed import is_plain, with_parts
from zeropp.sequence import starting
from zeropp.sequence.tiles.models import set_tile_tokens
from zeropp.state import awaited
from zeropp.state.managers import Manager, drop_manager, manager_of
from zeropp.tensor_parallel import starting as tensors
from zeropp.training import adoption, replicated
from zeropp.training.builder import planned_buffers, shard_module
from zeropp.training.preflight import check_activations_disk, check_disks, load_kernels
from zeropp.training.runtime import Runtime

_MAY_DIFFER_BY_RANK = {"tensorboard", "csv_monitor", "wandb"}


@explains("initialize")
def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | Callable[..., Any] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset[Any] | None = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
) -> tuple[DeepSpeedEngine, ShardedOptimizer | None, DataLoader[Any] | None, Any]:
    """Shard `model` in place. Returns the engine, its optimizer, a loader and the scheduler.

    Every rank must call it, and all start from rank 0's weights. `optimizer` and `lr_scheduler`
    may be lists of several, or callables that build them, and take the place of the config's.
    With an `mpu`, all this holds within each of its data-parallel groups.
    """
    if isinstance(model, DeepSpeedEngine):
        model = model.module
    if not isinstance(model, nn.Module):
        raise UsageError("initialize needs a torch.nn.Module: zeropp.initialize(model=...).")
    source = _config_source(args, config, config_params)
    with contextlib.suppress(ConfigError):  # raised below, once the other ranks can be told
        source = read_config(source)
    init_distributed(
        distributed_port=distributed_port, dist_init_required=dist_init_required, config=source
    )
    timeout_seconds = timeouts.configured(source)
    world = current_world(timeout_seconds)
    hosts = Mesh.of_hosts(world, timeout_seconds)
    passed = {"optimizer": optimizer, "scheduler": lr_scheduler}
    grid = meshes.find_grid(hosts, mpu)
    raw, settings = _agreed_settings(source, hosts, grid, model, passed, mpu, mesh_param)

    client = _client_optimizer(model, optimizer, model_parameters, settings)
    for part in parts_of(client) if client else ():
        _drop_empty_groups(part, lr_scheduler)
    size, trains = settings.sequence_parallel_size, client is not None
    mpu, grid = starting.prepare(model, mpu, size, hosts, grid, trains)
    grid = dataclasses.replace(grid, tensor_size=settings.tensor_size)
    splitting = tensors.Splitting(model, client, settings, hosts)
    mpu = latest.mpu = splitting.mpu or mpu
    groups = group_indices(client)
    adoption.check_same(hosts, "model", adoption.describe_model(model, groups), grid.rows)
    earlier = _earlier_managers(model, hosts.among(grid.row))
    adoption.check_model(model, set(groups))
    check_experts(model, settings, trains)
    parts = choose_stepping(client, settings, hosts) if client else {}
    trainers = {param: number for number, part in enumerate(parts) for param in group_indices(part)}
    states = max((len(rule.state_keys) for rule in map(rule_for, parts) if rule), default=0)
    manager = None if client else _manager_in_training(model, timeout_seconds)
    shares_model = manager is not None
    watch = watch_memory(Job(model, client, settings, hosts, grid))
    manager = manager or _shard(model, earlier, trainers, states, settings, hosts, grid, splitting)
    stepper = None
    if client is not None:
        sharded, scaler = manager.runtime.model, manager.runtime.scaler
        for owner in dict.fromkeys(filter(None, map(owner_of, parts))):
            owner.prepare_for_engine(sharded.step_mesh.shards, scaler)
        stepper = Stepper(
            client,
            parts,
            sharded.buckets,
            sharded.meshes,
            sharded.shards,
            sharded.policy,
            scaler,
            settings,
        )
        stepper.exchanger, manager.stepper = manager.runtime.exchanger, stepper
    if not shares_model:
        watch.follow(manager)
    scheduler = _scheduler(lr_scheduler, client, settings)

    engine = DeepSpeedEngine(manager, stepper, scheduler, settings, raw, mpu)
    if not shares_model:
        start_experts(manager, settings)
        tensors.start(manager, mpu)
    if settings.zeropp.tile_tokens or not shares_model:
        set_tile_tokens(model, settings.zeropp.tile_tokens)
    if settings.compile.enabled:
        engine.compile(settings.compile.backend, settings.compile.kwargs)
    if settings.dump_state:
        log.info("Settings in effect:\n" + "\n".join(_lines(settings.model_dump())))
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data, collate_fn=collate_fn)
    if getattr(args, "local_rank", 0) in (None, -1):  # torchrun sets only the environment
        args.local_rank = world.local_rank
    return engine, engine.optimizer, engine.training_dataloader, scheduler


def _config_source(args: Any, *given: ConfigSource | None) -> ConfigSource:
    flags = [getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config")]
    sources = [source for source in (*given, *flags) if source is not None]
    if len(sources) != 1:
        raise ConfigError(
            f"initialize got {len(sources)} configs. Give exactly one, as config=, "
            "config_params= or args.deepspeed_config."
        )
    return sources[0]


def _agreed_settings(
    source: ConfigSource,
    hosts: Mesh,
    grid: Grid,
    model: nn.Module,
    passed: dict[str, Any],
    mpu: Any,
    mesh_param: Any,
) -> tuple[dict[str, Any], Config]:
    """The config as given and as parsed."""
    what = Action.READ_CONFIG()
    try:
        raw = read_config(source)
        in_use = starting.with_size(_blocks_in_use(raw, passed), mpu, mesh_param, grid.size)
        in_use = tensors.with_size(in_use, model)
        settings = load_config(in_use, grid.data_size, model_size=grid.model_size)
    except ConfigError as error:
        hosts.all_gather_object(what, str(error))
        raise
    for rank, refusal in enumerate(hosts.all_gather_object(what, "")):
        if refusal:
            raise ConfigError(f"Rank {rank} refused its config: {refusal}")
    shared = settings.model_dump(exclude=_MAY_DIFFER_BY_RANK)
    adoption.check_same(hosts, "config", list(_lines(shared)), hosts.grid.rows)
    return raw, settings


def _blocks_in_use(raw: dict[str, Any], passed: dict[str, Any]) -> dict[str, Any]:
    """Leave out the optimizer and scheduler that nothing will build, whatever they hold."""
    unused = [block for block, own in passed.items() if own is not None and raw.get(block)]
    if unused:
        log.warn(
            f"What was passed to initialize takes the place of the config's {' and '.join(unused)}."
        )
    if passed["optimizer"] is None and not raw.get("optimizer"):
        unused.append("scheduler")
    return {key: value for key, value in raw.items() if key not in unused}


def _lines(block: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in sorted(block.items()):
        if isinstance(value, dict):
            yield from _lines(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key} = {value!r}"


def _client_optimizer(
    model: nn.Module, given: Any, parameters: Iterable[Any] | None, settings: Config
) -> Optimizer | None:
    optimizer = given.optimizer if isinstance(given, ShardedOptimizer) else given
    if not isinstance(optimizer, Optimizer | list | tuple):
        parameters = list(model.parameters() if parameters is None else parameters)
        if callable(optimizer):
            optimizer = optimizer(parameters)
        elif optimizer is not None:
            raise UsageError(f"optimizer is a {type(given).__name__}, not a torch optimizer.")
        elif settings.optimizer is not None:
            optimizer = build_optimizer(settings, parameters, model)
        else:
            return None
    if isinstance(optimizer, list | tuple):
        optimizer = CombinedOptimizer(optimizer)
    check_optimizer(settings, optimizer, from_client=given is not None)
    return optimizer


def _drop_empty_groups(optimizer: Optimizer, scheduler: Any) -> None:
    """As DeepSpeed does, so that the schedulers in its checkpoints fit, with a rate for each group.

    They stay if a scheduler has already counted them.
    """
    groups = optimizer.param_groups
    if not _is_built(scheduler) and "initial_lr" not in groups[0]:
        groups[:] = [group for group in groups if group["params"]] or groups


def _is_built(scheduler: Any) -> bool:
    return hasattr(scheduler, "step") and not isinstance(scheduler, type)


def _earlier_managers(model: nn.Module, hosts: Mesh) -> list[Manager]:
    """Holding them keeps them alive until they have handed their values over. Collective."""
    params: list[Any] = with_parts([*model.parameters()])
    managers = list(map(manager_of, params))
    awaited.wait_for(params)
    # Below stage 3 a dropped engine lasts until a garbage collection, which is each rank's own.
    lost = {index for index, manager in enumerate(managers) if manager is None}
    what = Action.FIND_ENGINES()
    if hosts.any(what, len(lost) < len(managers)):
        for index in hosts.all_reduce_object(what, lost, set.union) - lost:
            if isinstance(manager := managers[index], EngineManager):
                manager.stop_training()
                drop_manager(params[index])
    return list(dict.fromkeys(filter(None, map(manager_of, params))))


def _shard(
    model: nn.Module,
    earlier: list[Manager],
    trained: dict[nn.Parameter, int],
    states: int,
    settings: Config,
    hosts: Mesh,
    grid: Grid,
    splitting: tensors.Splitting,
) -> EngineManager:
    # Whatever can fail for want of a compiler, a network or memory comes before the model changes.
    torch_private.self_check()
    if any(manager.mesh.grid.row != grid.row for manager in earlier):
        raise UsageError(
            "This model was sharded over other ranks than the data-parallel group that it has "
            "now. Give the same mpu to zero.Init and to every zeropp.initialize."
        )
    connected, policy = meshes.connect(hosts, grid, settings)
    meshes.connect_pairs(connected.step, policy, {settings.dtype or p.dtype for p in trained})
    replicated.check_layouts(model, settings, connected, policy)
    load_kernels(hosts, policy, trains=bool(trained), tiles=bool(settings.zeropp.tile_tokens))
    check_activations_disk(hosts, policy)
    if policy.weights_place.disk or policy.optimizer_place.disk:
        buffers = planned_buffers(model, trained, states, settings, policy)
        check_disks(hosts, buffers, takes_over=bool(earlier))

    for manager in earlier:
        manager.mesh.control.timeout_seconds = hosts.control.timeout_seconds  # for the handover
        if isinstance(manager, EngineManager):
            manager.retire()
    sharded = shard_module(model, trained, settings, connected, policy, splitting.carry_out())
    runtime = Runtime(sharded, settings)
    if local := policy.local_steps:  # also with nothing to train: edits can part a teacher's groups
        runtime.exchanger = Exchanger(sharded.buckets, local, sharded.mesh, sharded.step_mesh)
    replicated.compare_values(sharded)
    return make_manager(runtime)


def _manager_in_training(model: nn.Module, timeout_seconds: float | None) -> EngineManager | None:
    """A second engine for inference shares the first one's shards, which may still be training."""
    managers = {manager_of(param) for param in model.parameters() if is_plain(param)}
    manager = managers.pop() if len(managers) == 1 else None
    if not isinstance(manager, EngineManager):
        return None
    if manager.runtime.model.module is not model or not manager.runtime.model.gradients:
        return None
    log.info("This model is being trained by another engine, whose sharding stays in effect.")
    if timeout_seconds not in (None, shared := manager.mesh.control.timeout_seconds):
        log.warn(
            f"zeropp.timeout_seconds is {timeout_seconds:g}, but engines that share a model share "
            f"the training engine's, which is {shared:g}. Change it with set_timeout on that one."
        )
    return manager


def _scheduler(given: Any, optimizer: Optimizer | None, settings: Config) -> Any:
    if given is not None:
        built = given if _is_built(given) or isinstance(given, list | tuple) else given(optimizer)
        return CombinedScheduler(built) if isinstance(built, list | tuple) else built
    if settings.scheduler is None or optimizer is None:
        return None
    return build_scheduler(settings.scheduler.type, settings.scheduler.params, optimizer)


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add DeepSpeed's `--deepspeed` and `--deepspeed_config`, which `initialize(args)` reads."""
    group = parser.add_argument_group("zeropp")
    group.add_argument("--deepspeed", action="store_true", help="for the script to test")
    group.add_argument("--deepspeed_config", help="path of the ds config")
    group.add_argument("--deepscale", action="store_true", help="old name of --deepspeed")
    group.add_argument("--deepscale_config", help="old name of --deepspeed_config")
    return parser
