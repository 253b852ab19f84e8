"""What an engine reports of itself: bytes, waiting, memory and the time of each phase."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from zeropp import log
from zeropp.config import Config
from zeropp.monitor.writers import open_writers
from zeropp.optim.stepper import Stepper
from zeropp.state.store import Store
from zeropp.torch_private import span
from zeropp.training.model import ShardedModel

_PHASES = ("forward", "backward", "step")


class _HostEvent:
    """The part of `torch.Event` that times, for a device that queues no work."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None: ...

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._time - self._time)


def _mark(device: torch.device) -> Any:
    if device.type == "cpu":
        return _HostEvent()
    event = torch.Event(device, enable_timing=True)
    event.record()
    return event


class Monitor:
    def __init__(self, model: ShardedModel, stepper: Stepper | None, config: Config) -> None:
        self._model, self._stepper, self._config = model, stepper, config
        self._world = model.mesh.world
        self._waited_before = self._world.queue.wait_seconds
        self._pulled_before = self._pulled()
        self._writers = open_writers(config, model.meshes.job) if stepper else []
        self._watching = bool(stepper and (self._writers or config.wall_clock_breakdown))
        # Since the last update. Events and losses are read only then, to keep a GPU busy.
        self._spans: list[tuple[str, Any, Any]] = []
        self._losses: list[Tensor] = []
        self._counted = self._counters()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        timed = self._watching and (name != "forward" or torch.is_grad_enabled())
        start = _mark(self._world.device) if timed else None
        with span(f"zeropp::{name}"):
            yield
        if timed:
            self._spans.append((name, start, _mark(self._world.device)))

    def note_loss(self, loss: Tensor) -> None:
        """`loss` is one micro-batch's share of the step's."""
        if self._writers:
            self._losses.append(loss.detach().float())

    def forget_losses(self) -> None:
        self._losses.clear()

    def after_update(self, step: int, samples: int) -> None:
        period, stepper = self._config.steps_per_print, self._stepper
        assert stepper is not None
        if period and step % period == 0:
            rates = ", ".join(f"{float(group['lr']):.3g}" for group in stepper.client.param_groups)
            log.info(f"step {step}: lr {rates}, gradient norm {stepper.grad_norm:.4g}")
        if not self._watching:
            return
        metrics = self._measure_step(stepper)
        self.write({f"Train/Samples/{key}": value for key, value in metrics.items()}, samples)
        if self._config.wall_clock_breakdown and step % (period or 1) == 0:
            log.info(f"step {step}: {_breakdown(metrics)}")

    def write(self, metrics: dict[str, float], samples: int) -> None:
        for writer in self._writers:
            writer.write(metrics, samples)

    def _measure_step(self, stepper: Stepper) -> dict[str, float]:
        metrics = {f"elapsed_time_ms_{name}": 0.0 for name in _PHASES}
        for name, start, end in self._spans:
            end.synchronize()
            metrics[f"elapsed_time_ms_{name}"] += start.elapsed_time(end)
        if self._losses:  # a plain `loss.backward()` does not show us its loss
            metrics["train_loss"] = float(sum(self._losses))
        before, self._counted = self._counted, self._counters()
        self._spans, self._losses = [], []
        metrics |= {key: count - before[key] for key, count in self._counted.items()}
        metrics |= {f"memory_{kind}": size for kind, size in self._memory().items()}
        if experts := self._model.meshes.experts:
            metrics |= {f"expert_imbalance/{name}": x for name, x in experts.imbalance().items()}
        metrics["lr"] = float(stepper.client.param_groups[0]["lr"])
        metrics["grad_norm"] = stepper.grad_norm or 0.0
        if self._config.fp16.enabled:
            metrics["loss_scale"] = stepper.scaler.cur_scale
        return metrics

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
        self._stepper, self._writers, self._watching = None, [], False

    def stats(self) -> dict[str, Any]:
        stores = [store for each in self._stores().values() for store in each]
        on_disk = [store for store in stores if store.disk]
        disks = {store.disk for store in on_disk if store.disk}
        nvme = {
            "bytes_on_nvme": sum(store.nbytes for store in on_disk),
            "bytes_moved_on_nvme": sum(disk.bytes_moved for disk in disks),
        }
        pulled = {key: n - self._pulled_before[key] for key, n in self._pulled().items()}
        stats = {**self._counters(), **pulled, **(nvme if disks else {}), "memory": self._memory()}
        if experts := self._model.meshes.experts:
            stats |= {"expert_loads": dict(experts.loads), "expert_imbalance": experts.imbalance()}
        return stats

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

    def _stores(self) -> dict[str, list[Store]]:
        buckets, gradients = self._model.buckets, self._model.gradients
        kinds: dict[str, list[Store]] = {
            "weights": [bucket.working for bucket in buckets],
            "masters": [store for bucket in buckets for store in bucket.master_stores()],
            "gradients": [store for each in gradients for store in each.stores()],
            "optimizer": [],
        }
        if self._stepper and self._stepper.exchanger:
            kinds["masters"] += self._stepper.exchanger.anchors.values()
        if self._stepper:
            kinds["masters"] += self._stepper.master_stores()
            kinds["optimizer"] += self._stepper.state_stores()
        return kinds

    def _memory(self) -> dict[str, int]:
        kinds, gradients = self._stores(), self._model.gradients
        memory = {kind: sum(store.nbytes for store in stores) for kind, stores in kinds.items()}
        memory["weights"] += self._model.whole_bytes
        errors = sum(error.nbytes for each in gradients for error in each.reducer.errors.values())
        return memory | {"errors": errors, "buffers": self._world.pool.nbytes}


def _breakdown(metrics: dict[str, float]) -> str:
    times = ", ".join(f"{name} {metrics[f'elapsed_time_ms_{name}']:.1f} ms" for name in _PHASES)
    memory = ", ".join(
        f"{key.removeprefix('memory_')} {size / 1e6:.1f}"
        for key, size in metrics.items()
        if key.startswith("memory_") and size
    )
    return (
        f"{times}; waited {1000 * metrics['wait_seconds']:.1f} ms; "
        f"sent {metrics['bytes_inside_node'] / 1e6:.1f} MB inside the node, "
        f"{metrics['bytes_across_nodes'] / 1e6:.1f} MB across nodes; MB held: {memory}"
    )
