"""The engine: a conductor of forward, backward, step, save and load."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, Dataset

from zeropp import checkpoint, log
from zeropp.comm.world import LossScaling
from zeropp.config import Config
from zeropp.data import build_loader
from zeropp.errors import UsageError
from zeropp.getters import SettingGetters
from zeropp.monitor import Monitor
from zeropp.optim.progress import Progress
from zeropp.optim.sharded import ShardedOptimizer
from zeropp.sharding.model import ShardedModel

_Path = str | os.PathLike[str]
_COUNTERS = frozenset(vars(Progress()))


class DeepSpeedEngine(SettingGetters, nn.Module):
    """What `zeropp.initialize` returns. Names that it lacks are looked up on `module`."""

    def __init__(
        self,
        model: ShardedModel,
        optimizer: ShardedOptimizer | None,
        lr_scheduler: Any,
        settings: Config,
        config: dict[str, Any],
    ) -> None:
        super().__init__()
        self.module, self.optimizer, self.lr_scheduler = model.module, optimizer, lr_scheduler
        self.config, self.training = config, model.module.training
        self.device, self.local_rank = model.world.device, model.world.local_rank
        self.global_rank, self.world_size = model.world.rank, model.world.size
        self.training_dataloader: DataLoader[Any] | None = None
        self._model, self._settings = model, settings
        self._progress = Progress()
        self._monitor = Monitor(model, optimizer, settings)
        self._accumulation_steps = settings.gradient_accumulation_steps
        self._micro_batch = settings.train_micro_batch_size_per_gpu
        self._banked = 0  # micro-batches that `step` has counted towards the next update
        self._backwards_counted = 0  # how many had run at the last `step` or `zero_grad`
        self._step_applied = self._destroyed = False
        self._boundary: bool | None = None
        self._pending_save: checkpoint.PendingSave | None = None
        if optimizer is not None:
            optimizer.on_step, optimizer.on_zero_grad = self.step, self.zero_grad
            self._announce_boundary()

    def __getattr__(self, name: str) -> Any:
        if name in _COUNTERS:
            return getattr(self._progress, name)
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "module" not in vars(self).get("_modules", {}):
                raise
        try:
            return getattr(self.module, name)
        except AttributeError as error:
            raise AttributeError(
                f"Neither zeropp's engine nor its model has {name!r} ({error}). docs/api.md lists "
                "what the engine has, and engine.config holds the settings."
            ) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _COUNTERS:
            setattr(self._progress, name, value)
        else:
            super().__setattr__(name, value)

    # Training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._settings.fp16.enabled and self._settings.fp16.auto_cast:
            args, kwargs = pytree.tree_map_only(Tensor, _to_half, (args, kwargs))
        dtype = self._settings.autocast_dtype
        autocast = torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()
        with self._monitor.phase("forward"), autocast:
            return self.module(*args, **kwargs)

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Add the gradients of `loss` to this step's. Returns its share of the step's loss."""
        optimizer, flow, world = self._trainer("backward"), self._model.flow, self._model.world
        shares = self._accumulation_steps if scale_wrt_gas else 1
        loss = loss / shares if shares > 1 else loss
        self._monitor.after_backward(loss)
        with self._monitor.phase("backward"):
            if flow.in_backward:
                self._model.end_backward()
            flow.begin_backward()
            scaled = loss if optimizer.loss_scale == 1 else loss.float() * optimizer.loss_scale
            world.loss_scaling = LossScaling(optimizer.loss_scale / shares, scale_wrt_gas)
            try:
                scaled.backward(retain_graph=retain_graph)
            finally:
                world.loss_scaling = None
            self._model.end_backward()
        return loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Count a micro-batch, and update the weights if it was the step's last."""
        optimizer, progress = self._trainer("step"), self._progress
        managed = self._settings.managed_gradient_accumulation
        self._step_applied = False
        if self._model.flow.in_backward:
            self._model.end_backward()
        elif self._model.flow.backwards == self._backwards_counted:
            log.warn_once(
                "step was called with no backward since the last one, and counts as a micro-batch "
                "all the same. engine.step() is enough: optimizer.step() would be a second one."
            )
        if self.is_gradient_accumulation_boundary() or not managed:
            self._model.flow.boundary = True
            with self._monitor.phase("step"):
                optimizer.update(progress.global_steps + 1)
            self._step_applied, self._banked = not optimizer.overflow, 0
            progress.global_steps += 1
            progress.global_samples += self.train_batch_size()
            progress.skipped_steps += optimizer.overflow
            if self._step_applied and self.lr_scheduler is not None:
                self.lr_scheduler.step(**(lr_kwargs or {}))
            self._monitor.after_update(progress.global_steps, progress.global_samples)
        else:
            self._banked += 1
        progress.micro_steps += 1
        self._backwards_counted = self._model.flow.backwards
        self._announce_boundary()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of a backward that no `step` followed, and those added to them."""
        flow = self._model.flow
        if self.optimizer is None or self._destroyed or self._model.retired:
            return
        if self._banked and flow.backwards == self._backwards_counted:
            # Scripts call this every micro-batch, which under DeepSpeed loses nothing.
            log.warn_once("zero_grad keeps the micro-batches that engine.step has accumulated.")
            return
        self._model.discard_gradients()
        self._monitor.forget_losses()
        self._banked, self._backwards_counted = 0, flow.backwards
        self._announce_boundary()

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._boundary is not None:
            return self._boundary
        managed = self._settings.managed_gradient_accumulation
        return managed and self._banked + 1 >= self._accumulation_steps

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """From now on, say by hand whether the next `step` updates the weights."""
        self._boundary = is_boundary
        self._announce_boundary()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backwards in here send only what the stage must. The update is the same."""
        before, self._boundary = self._boundary, False
        self._announce_boundary()
        try:
            yield
        finally:
            self._boundary = before
            self._announce_boundary()

    def _announce_boundary(self) -> None:
        flow = self._model.flow
        if flow.in_backward:
            self._model.end_backward()
        flow.boundary = self.is_gradient_accumulation_boundary()
        flow.micro_batch_share = 1 / self._accumulation_steps
        flow.loss_scale = self.optimizer.loss_scale if self.optimizer else 1.0

    def _trainer(self, call: str) -> ShardedOptimizer:
        if self._destroyed or self._model.retired:
            fate = "was destroyed" if self._destroyed else "gave its model to a newer engine"
            raise UsageError(f"This engine {fate}, so it cannot {call}.")
        if self.optimizer is None:
            raise UsageError(
                f"This engine has no optimizer, so it cannot {call}. Pass one to "
                'zeropp.initialize, or add an "optimizer" block to the config.'
            )
        return self.optimizer

    # Checkpoints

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
        self._pending_save = checkpoint.save(
            self._training_state(),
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
            self._banked = 0  # what was accumulated belongs to the old weights
            self.zero_grad()
        return loaded

    def save_16bit_model(
        self,
        save_dir: _Path,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the working weights as one plain state dict. Every rank must call it."""
        if self._model.policy.releases and not self.zero_gather_16bit_weights_on_model_save():
            log.warn(
                "save_16bit_model saved nothing: at stage 3 it needs "
                '"stage3_gather_16bit_weights_on_model_save": true in zero_optimization.'
            )
            return False
        path = Path(save_dir, save_filename)
        checkpoint.save_weights(
            self._training_state(), path, exclude_frozen=exclude_frozen_parameters
        )
        return True

    save_fp16_model = save_16bit_model  # its name in older scripts

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        state = self._training_state()
        return checkpoint.gather_state_dict(state, exclude_frozen=exclude_frozen_parameters)

    def _training_state(self) -> "checkpoint.TrainingState":
        self.wait_for_save()
        optimizer = None if self._destroyed else self.optimizer
        return checkpoint.TrainingState(
            self._model, optimizer, self.lr_scheduler, self._progress, self._settings
        )

    # Memory and lifetime

    def stats(self) -> dict[str, Any]:
        """This rank's bytes sent and seconds waited so far, and its memory by kind."""
        return self._monitor.stats()

    def set_timeout(self, seconds: float) -> None:
        """How long this rank waits for the others, from now on, before it raises."""
        if not seconds > 0:
            raise UsageError(f"The timeout must be a positive number of seconds, not {seconds}.")
        self._model.world.control.timeout_seconds = min(seconds, 10**8)

    def empty_partition_cache(self) -> None:
        """Free gathered weights and communication buffers. Every rank must call it."""
        self._model.settle()
        self._model.world.pool.trim()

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
        self._trainer("offload state").park(include, pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        self._model.parking.restore()

    def compile(self, backend: Any = "inductor", compile_kwargs: Any = None) -> None:
        self.module.compile(**{"backend": backend, **(compile_kwargs or {})})

    def destroy(self) -> None:
        """Free gradients and optimizer state. The module keeps its weights and can still run."""
        if self._destroyed:
            return
        self._destroyed = True
        self.wait_for_save()
        self._monitor.close()
        if self.optimizer is not None:
            self.optimizer.close()
            self._model.stop_training()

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
        return build_loader(
            dataset,
            batch_size or self._micro_batch,
            self.global_rank,
            self.world_size,
            collate_fn,
            sampler=data_sampler,
            drop_last=self._settings.dataloader_drop_last,
            pin_memory=pin_memory and self.device.type == "cuda",
            num_workers=num_local_io_workers or 0,
        )

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of micro-batches a step, keeping their size."""
        unit = self._micro_batch * self.world_size
        if train_batch_size <= 0 or train_batch_size % unit:
            raise UsageError(f"train_batch_size must be a multiple of micro-batch × ranks, {unit}.")
        self._accumulation_steps = train_batch_size // unit
        self._announce_boundary()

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
