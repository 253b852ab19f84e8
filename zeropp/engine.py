"""The engine: DeepSpeed's interface. It keeps counters, and leaves training to the runtime."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from zeropp import checkpoint, log, torch_private
from zeropp.checkpoint import sigterm
from zeropp.config import Config
from zeropp.data import build_loader
from zeropp.errors import RankError, UsageError
from zeropp.getters import SettingGetters
from zeropp.monitor.memory import explains
from zeropp.monitor.monitor import Monitor
from zeropp.monitor.steps import SAVING
from zeropp.optim.stepper import Stepper
from zeropp.optimizer import ShardedOptimizer
from zeropp.params.engine_manager import EngineManager
from zeropp.params.streaming import named_weights
from zeropp.training.accumulation import Accumulation
from zeropp.training.compiling import compile_regions, keep_compiled
from zeropp.training.progress import Progress
from zeropp.training.runtime import Phase

_Path = str | os.PathLike[str]
_COUNTERS = frozenset(vars(Progress()))
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _timed_as_checkpoint(method: _Method) -> _Method:
    """Keep a method's waits for other ranks' disks out of the time for communication."""

    @functools.wraps(method)
    def timed(engine: "DeepSpeedEngine", *args: Any, **kwargs: Any) -> Any:
        with engine._monitor.phase(SAVING):
            return method(engine, *args, **kwargs)

    return cast(_Method, timed)


class DeepSpeedEngine(SettingGetters, nn.Module):
    """What `zeropp.initialize` returns. Names that it lacks are looked up on `module`."""

    def __init__(
        self,
        manager: EngineManager,
        stepper: Stepper | None,
        lr_scheduler: Any,
        settings: Config,
        config: dict[str, Any],
        mpu: Any = None,
    ) -> None:
        super().__init__()
        runtime, world = manager.runtime, manager.mesh.world
        self._manager, self._runtime, self._stepper = manager, runtime, stepper
        self.module, self.lr_scheduler = runtime.model.module, lr_scheduler
        self.config, self._settings, self.training = config, settings, self.module.training
        self.device, self.local_rank = world.device, world.local_rank
        self._grid, self.mpu = manager.mesh.grid, mpu
        self.global_rank, self.world_size = self._grid.rank, self._grid.size
        self.training_dataloader: DataLoader[Any] | None = None
        self._micro_batch = settings.train_micro_batch_size_per_gpu
        # An engine for inference may share a training engine's runtime, and must not steer it.
        self._accumulation = runtime.accumulation if stepper else Accumulation(settings)
        self._progress = Progress()
        self._monitor = Monitor(runtime, stepper, settings)
        self._step_applied = self._destroyed = False
        self._pending_save: checkpoint.PendingSave | None = None
        self.optimizer = ShardedOptimizer(self._twin(), runtime, stepper) if stepper else None
        # An engine for inference keeps the one whose runtime it shares, but not as a child module.
        self._trained_by: list[Any] = [] if stepper else [*filter(None, [manager.trainer()])]
        if self.optimizer is None:
            manager.one_model.ensure()
        else:
            manager.trainer = weakref.ref(self.optimizer._engine)
            manager.one_model.watch(self)
        keep_compiled(runtime.model)

    def _twin(self) -> "DeepSpeedEngine":
        """The same engine as another object, for whatever must refer back to it.

        The script's own is then in no cycle, so all ranks drop it at the same line, and not
        whenever their garbage collectors happen to run.
        """
        twin = object.__new__(type(self))
        object.__setattr__(twin, "__dict__", vars(self))
        return twin

    def __getattr__(self, name: str) -> Any:
        if name in _COUNTERS:
            return getattr(self._progress, name)
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not torch_private.has_child(self, "module"):
                raise
        try:
            return getattr(self.module, name)
        except AttributeError as error:
            raise AttributeError(
                f"Neither zeropp's engine nor its model has {name!r} ({error}). docs/api.md lists "
                "what the engine has, and engine.config holds the settings. That of "
                "deepspeed.initialize has more, after zeropp.integrations.enable()."
            ) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _COUNTERS:
            setattr(self._progress, name, value)
        else:
            super().__setattr__(name, value)

    # Training

    @explains("forward")
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._settings.fp16.enabled and self._settings.fp16.auto_cast:
            args, kwargs = torch_private.tree_map_only(Tensor, _to_half, (args, kwargs))
        dtype = self._settings.autocast_dtype
        autocast = torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()
        self._monitor.note_batch(args, kwargs)
        with self._monitor.phase("forward"), autocast:
            return self.module(*args, **kwargs)

    @explains("backward")
    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Add the gradients of `loss` to this step's. Returns its share of the step's loss."""
        self._require_stepper("backward")
        shares = self._accumulation.micro_batches if scale_wrt_gas else 1
        loss = loss / shares if shares > 1 else loss
        self._monitor.note_loss(loss)
        with self._monitor.phase("backward"):
            self._runtime.backward(loss, retain_graph, per_micro_batch=scale_wrt_gas)
        return loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Count a micro-batch, and update the weights if it was the step's last."""
        self._step(lr_kwargs, keep_gradients=False)

    @explains("the step")
    def _step(self, lr_kwargs: dict[str, Any] | None = None, keep_gradients: bool = False) -> None:
        """With `keep_gradients`, they can be read until `zero_grad` or the next backward."""
        stepper = self._require_stepper("step")
        self._step_applied = False
        self._runtime.finish_open_backward()
        if not self._runtime.has_new_gradients():
            log.warn_once(
                "step was called with no backward since the last one, and counts as a micro-batch "
                "all the same. engine.step() is enough: optimizer.step() would be a second one."
            )
        accumulation = self._accumulation
        micro_batches = accumulation.uncounted_micro_batches
        samples = accumulation.samples + micro_batches * self._micro_batch
        if accumulation.update_is_due:
            try:
                self._update(stepper, samples * self._grid.batches, lr_kwargs or {})
            finally:
                if self._runtime.grads.spent and not keep_gradients:
                    self._runtime.grads.clear()
        else:
            accumulation.count(samples)
        self._progress.micro_steps += micro_batches

    def _update(self, stepper: Stepper, samples: int, lr_kwargs: dict[str, Any]) -> None:
        progress = self._progress
        assert self.optimizer is not None

        def update() -> None:
            with self._monitor.phase("step"):
                self._runtime.step(stepper, progress.global_steps + 1)
            self._step_applied = not stepper.overflow
            progress.global_steps += 1
            progress.global_samples += samples
            progress.skipped_steps += stepper.overflow

        self.optimizer.around_update(update)
        if self._step_applied and self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)
        self._monitor.after_update(progress.global_steps, samples, progress.global_samples)

    @explains("the step")
    def _clip_gradients(self, max_norm: float) -> Tensor:
        """Clip the 2-norm of all gradients, with no pass over them. Returns the norm before."""
        norm = self._runtime.clip_gradients(self._require_stepper("clip gradients"), max_norm)
        return torch.full((), norm, device=self.device)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of a backward that no `step` followed. See Note [Stray gradients]."""
        # An optimizer may call its own `zero_grad` in its step, which clears them anyway.
        if self._stepper is None or self._runtime.phase in (Phase.STEP, Phase.CLOSED):
            return
        if self._accumulation.counted and not self._accumulation.uncounted_backward:
            # Scripts call this every micro-batch, which under DeepSpeed loses nothing.
            log.warn_once("zero_grad keeps the micro-batches that engine.step has accumulated.")
            return
        self._runtime.discard_gradients(set_to_none is not False)
        if not self._accumulation.counted:
            self._monitor.forget_losses()

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._accumulation.at_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """From now on, say by hand whether the next `step` updates the weights."""
        self._set_boundary(is_boundary)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backwards in here send only what the stage must. The update is the same."""
        before = self._accumulation.manual_boundary
        self._set_boundary(False)
        try:
            yield
        finally:
            self._set_boundary(before)

    def _set_boundary(self, is_boundary: bool | None) -> None:
        self._runtime.finish_open_backward()
        self._accumulation.manual_boundary = is_boundary

    def synchronize(self) -> None:
        """With local steps, make all groups' weights their exact mean. Every rank must call it."""
        self._manager.one_model.synchronize()

    def _require_stepper(self, call: str) -> Stepper:
        if self._destroyed or self._runtime.phase is Phase.CLOSED:
            fate = "was destroyed" if self._destroyed else "gave its model to a newer engine"
            raise UsageError(f"This engine {fate}, so it cannot {call}.")
        if self._stepper is None:
            raise UsageError(
                f"This engine has no optimizer, so it cannot {call}. Pass one to "
                'zeropp.initialize, or add an "optimizer" block to the config.'
            )
        return self._stepper

    # Checkpoints

    @sigterm.deferred()
    @_timed_as_checkpoint
    def save_checkpoint(
        self,
        save_dir: _Path,
        tag: Any = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        async_save: bool = False,
    ) -> bool:
        """Save everything that resuming needs. Every rank must call it."""
        self.wait_for_save()
        self._pending_save = checkpoint.save(
            [*self._trained_by, self][0]._training_state(),  # all that resuming needs
            save_dir,
            tag,
            client_state or {},
            save_latest=save_latest,
            exclude_frozen=exclude_frozen_parameters,
            asynchronous=async_save,
        )
        if not async_save:
            self.wait_for_save()
        return True

    def wait_for_save(self) -> None:
        """Return once an `async_save` is on disk, or raise what stopped it."""
        pending, self._pending_save = self._pending_save, None
        if pending is not None:
            pending.wait()

    @_timed_as_checkpoint
    def load_checkpoint(
        self,
        load_dir: _Path,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Load a checkpoint of any stage and number of ranks. Returns its path and client state."""
        loaded = checkpoint.load(
            self._training_state(),
            load_dir,
            tag,
            strict=load_module_strict,
            load_optimizer=load_optimizer_states,
            load_scheduler=load_lr_scheduler_states,
            module_only=load_module_only,
            custom_load_fn=custom_load_fn,
        )
        if loaded[0] is not None:
            self._accumulation.restart()  # what was accumulated belongs to the old weights
            self.zero_grad()
        return loaded

    @sigterm.deferred()
    @_timed_as_checkpoint
    def save_16bit_model(
        self,
        save_dir: _Path,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the working weights as one plain state dict. Every rank must call it."""
        self._become_one_model()
        checkpoint.save_weights(
            self._training_state(),
            save_dir,
            save_filename,
            exclude_frozen=exclude_frozen_parameters,
        )
        return True

    save_fp16_model = save_16bit_model  # its name in older scripts

    def named_weights(
        self, dtype: torch.dtype | None = None, exclude_frozen_parameters: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        """The model's state dict as whole copies, one at a time."""
        self._become_one_model()
        return named_weights(self._runtime, dtype, exclude_frozen_parameters)

    @_timed_as_checkpoint
    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        self._become_one_model()
        state = self._training_state()
        return checkpoint.gather_state_dict(state, exclude_frozen=exclude_frozen_parameters)

    def _become_one_model(self) -> None:
        self._manager.one_model.ensure_after_edits()

    def _training_state(self) -> "checkpoint.TrainingState":
        self.wait_for_save()
        if self.optimizer is not None:
            self.optimizer.take_edits()
        stepper = self._manager.stepper if self.optimizer else None  # also after `destroy`
        return checkpoint.TrainingState(
            self._runtime, stepper, self.lr_scheduler, self._progress, self._settings
        )

    # Memory and lifetime

    def stats(self) -> dict[str, Any]:
        """This rank's bytes sent and seconds waited so far, its memory, and the latest speed."""
        return self._monitor.stats()

    def set_timeout(self, seconds: float) -> None:
        """How long this rank waits for the others, from now on, before it raises."""
        if not seconds > 0:
            raise UsageError(f"The timeout must be a positive number of seconds, not {seconds}.")
        if self.optimizer is None and self._runtime.model.gradients:
            log.warn_once("set_timeout also applies to the engine that trains this engine's model.")
        self._runtime.model.meshes.set_timeout(min(seconds, 10**8))

    def empty_partition_cache(self) -> None:
        """Free gathered weights and communication buffers. Every rank must call it."""
        self._runtime.settled().mesh.world.pool.trim()

    def offload_states(
        self,
        include: Any = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Move optimizer state, masters and gradients to the host until they are next needed."""
        if getattr(device, "value", device) != "cpu":
            raise UsageError(f'offload_states moves state to "cpu" only, not to {device!r}.')
        self.empty_partition_cache()
        stepper, model = self._require_stepper("offload state"), self._runtime.model
        masters = [bucket.master for bucket in model.buckets if bucket.has_own_master]
        kinds = {  # under DeepSpeed's names
            "optim_states": stepper.state_stores(),
            "hp_params": masters + stepper.master_stores(),
            "lp_grads": [store for each in model.gradients for store in each.stores()],
        }
        names = [getattr(kind, "name", kind) for kind in include or kinds]
        # The second is what `empty_partition_cache` has just freed.
        if staying := [name for name in names if name not in (*kinds, "contiguous_grad_buffer")]:
            log.warn_once(f"offload_states leaves {staying} in place; it moves {list(kinds)}.")
        self._runtime.park((store for name in names for store in kinds.get(name, [])), pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        self._runtime.restore_parked()

    def compile(self, backend: Any = "inductor", compile_kwargs: Any = None) -> None:
        """Run `torch.compile` on the model, unit by unit. See Note [Regions]."""
        compile_regions(self._runtime.model, {"backend": backend, **(compile_kwargs or {})})

    def destroy(self) -> None:
        """Stop training, and free the device of gradients and optimizer state. Collective.

        The module keeps its weights and can still run. The optimizer keeps its state, on the host.
        """
        if self._destroyed:
            return
        self._destroyed, self._stepper, self._trained_by = True, None, []
        self._monitor.close()
        if self.optimizer is not None or not self._runtime.model.gradients:  # or it only shares
            with contextlib.suppress(RankError):  # the other ranks may be dead by now
                self._become_one_model()
        if self.optimizer is not None:
            self._manager.stop_training()
        self.wait_for_save()

    # Batches and the last step

    def deepspeed_io(
        self,
        dataset: Dataset[Any],
        batch_size: int | None = None,
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader[Any]:
        loader = build_loader(
            dataset,
            batch_size or self._micro_batch,
            *self._grid.loaders,
            collate_fn,
            sampler=data_sampler,
            drop_last=self._settings.dataloader_drop_last,
            pin_memory=pin_memory and self.device.type == "cuda",
            num_workers=num_local_io_workers or 0,
        )
        return self.mpu.slices_of(loader) if self._grid.sequence_size > 1 else loader

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of micro-batches a step, keeping their size."""
        unit = self._micro_batch * self._grid.batches
        if train_batch_size <= 0 or train_batch_size % unit:
            raise UsageError(f"train_batch_size must be a multiple of micro-batch × ranks, {unit}.")
        self._runtime.finish_open_backward()
        self._accumulation.micro_batches = train_batch_size // unit

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Change the size of the micro-batches, keeping their number. Loaders stay as they are."""
        if micro_batch_size <= 0:
            raise UsageError(f"The micro-batch size must be positive, not {micro_batch_size}.")
        self._micro_batch = micro_batch_size

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_global_grad_norm(self) -> float | None:
        """The last step's norm, unscaled and before clipping."""
        return self.optimizer.grad_norm if self.optimizer else None

    def was_step_applied(self) -> bool:
        return self._step_applied


def _to_half(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
