"""What an engine reports of itself: bytes, waiting, memory and time."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zeropp import log
from zeropp.comm.stopwatch import COMMUNICATION
from zeropp.config import Config
from zeropp.monitor.speed import SpeedReport
from zeropp.monitor.steps import PARTS, PHASES, StepTimer
from zeropp.monitor.stores import stores_by_kind
from zeropp.monitor.tokens import count_tokens
from zeropp.monitor.writers import open_writers
from zeropp.optim.stepper import Stepper
from zeropp.torch_private import span
from zeropp.training.runtime import Runtime


class Monitor:
    def __init__(self, runtime: Runtime, stepper: Stepper | None, config: Config) -> None:
        model = runtime.model
        self._model, self._stepper, self._config = model, stepper, config
        self._world = model.mesh.world
        self._waited_before = self._world.queue.wait_seconds
        self._pulled_before = self._pulled()
        self._writers = open_writers(config, model.meshes.job) if stepper else []
        self._speed: SpeedReport | None = None
        self._timer: StepTimer | None = None
        if stepper and config.wall_clock_breakdown:
            self._speed = SpeedReport(runtime, stepper, config)
        if self._speed or self._writers:
            self._timer = StepTimer(self._world.device, detailed=bool(self._speed))
        # Since the last update. They are read only then, to keep a GPU busy.
        self._losses: list[Tensor] = []
        self._counted = self._counters()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        timer = self._timer if name != "forward" or torch.is_grad_enabled() else None
        with (
            span(f"zeropp::{name}"),
            timer.watch.phase(name) if timer else contextlib.nullcontext(),
        ):
            yield

    def note_batch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self._speed and self._timer and torch.is_grad_enabled():
            self._timer.note_batch(count_tokens(args, kwargs), self._model.module.training)

    def note_loss(self, loss: Tensor) -> None:
        """`loss` is one micro-batch's share of the step's."""
        if self._writers:
            self._losses.append(loss.detach().float())

    def forget_losses(self) -> None:
        self._losses.clear()

    def after_update(self, step: int, samples: int, samples_so_far: int) -> None:
        """Collective with `wall_clock_breakdown`."""
        period, stepper = self._config.steps_per_print, self._stepper
        assert stepper is not None
        if period and step % period == 0:
            rates = ", ".join(f"{float(group['lr']):.3g}" for group in stepper.client.param_groups)
            log.info(f"step {step}: lr {rates}, gradient norm {stepper.grad_norm:.4g}")
        if self._timer is None:
            return
        before, self._counted = self._counted, self._counters()
        counts = {key: count - before[key] for key, count in self._counted.items()}
        timed = self._timer.end_step(counts | {"samples": samples})
        metrics = counts | self._measure_step(stepper) if self._writers else {}
        if timed:
            parts = [*PARTS, COMMUNICATION] if self._speed else PHASES
            metrics |= {f"elapsed_time_ms_{part}": 1000 * timed.seconds[part] for part in parts}
        if timed and self._speed:
            self._speed.add(timed)
            if self._speed.is_due(step):
                metrics |= self._speed.report(step, self._memory())
        self.write({f"Train/Samples/{key}": x for key, x in metrics.items()}, samples_so_far)

    def write(self, metrics: dict[str, float], samples: int) -> None:
        for writer in self._writers:
            writer.write(metrics, samples)

    def _measure_step(self, stepper: Stepper) -> dict[str, float]:
        metrics: dict[str, float] = {f"memory_{kind}": n for kind, n in self._memory().items()}
        if self._losses:  # a plain `loss.backward()` does not show us its loss
            metrics["train_loss"] = float(sum(self._losses))
        self._losses = []
        if experts := self._model.meshes.experts:
            metrics |= {f"expert_imbalance/{name}": x for name, x in experts.imbalance().items()}
        metrics["lr"] = float(stepper.client.param_groups[0]["lr"])
        metrics["grad_norm"] = stepper.grad_norm or 0.0
        if self._config.fp16.enabled:
            metrics["loss_scale"] = stepper.scaler.cur_scale
        return metrics

    def close(self) -> None:
        if self._timer:
            self._timer.stop()
        for writer in self._writers:
            writer.close()
        self._stepper, self._writers, self._timer = None, [], None

    def stats(self) -> dict[str, Any]:
        kinds = stores_by_kind(self._model, self._stepper)
        on_disk = [store for stores in kinds.values() for store in stores if store.disk]
        disks = {store.disk for store in on_disk if store.disk}
        nvme = {
            "bytes_on_nvme": sum(store.nbytes for store in on_disk),
            "bytes_moved_on_nvme": sum(disk.bytes_moved for disk in disks),
        }
        pulled = {key: n - self._pulled_before[key] for key, n in self._pulled().items()}
        stats = {**self._counters(), **pulled, **(nvme if disks else {}), "memory": self._memory()}
        if experts := self._model.meshes.experts:
            stats |= {"expert_loads": dict(experts.loads), "expert_imbalance": experts.imbalance()}
        return stats | ({"speed": self._speed.stats()} if self._speed else {})

    def _pulled(self) -> dict[str, float]:
        pulls = self._world.pulls
        return {
            "bytes_pulled": pulls.bytes if pulls else 0,
            "pull_seconds": pulls.seconds if pulls else 0.0,
        }

    def _counters(self) -> dict[str, float]:
        mesh, group = self._model.mesh, self._model.step_mesh
        counters = {
            "bytes_inside_node": mesh.bytes_sent(False, group),
            "bytes_across_nodes": mesh.bytes_sent(True, group),
            "wait_seconds": self._world.queue.wait_seconds - self._waited_before,
        }
        if experts := self._model.meshes.experts:
            for key, across in ("bytes_inside_node", False), ("bytes_across_nodes", True):
                counters[f"token_{key}"] = sent = experts.mesh.bytes_sent(across)
                counters[key] += sent
        return counters

    def _memory(self) -> dict[str, int]:
        kinds, gradients = stores_by_kind(self._model, self._stepper), self._model.gradients
        memory = {kind: sum(store.nbytes for store in stores) for kind, stores in kinds.items()}
        memory["weights"] += self._model.whole_bytes
        errors = sum(error.nbytes for each in gradients for error in each.reducer.errors.values())
        return memory | {"errors": errors, "buffers": self._world.pool.nbytes}
