"""What an engine reports of itself: bytes, waiting, memory and the time of each phase."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from zeropp import log
from zeropp.config import Config
from zeropp.monitor_writers import open_writers
from zeropp.optim.sharded import ShardedOptimizer
from zeropp.sharding.model import ShardedModel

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
    def __init__(
        self, model: ShardedModel, optimizer: ShardedOptimizer | None, config: Config
    ) -> None:
        self._model, self._optimizer, self._config = model, optimizer, config
        self._waited_before = model.world.lane.wait_seconds
        self._writers = open_writers(config, model.world) if optimizer else []
        self._watching = bool(optimizer and (self._writers or config.wall_clock_breakdown))
        # Since the last update. Events and losses are read only then, to keep a GPU busy.
        self._spans: list[tuple[str, Any, Any]] = []
        self._losses: list[Tensor] = []
        self._counted = self._counters()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        timed = self._watching and (name != "forward" or torch.is_grad_enabled())
        start = _mark(self._model.world.device) if timed else None
        with torch.profiler.record_function(f"zeropp::{name}"):
            yield
        if timed:
            self._spans.append((name, start, _mark(self._model.world.device)))

    def after_backward(self, loss: Tensor) -> None:
        """`loss` is one micro-batch's share of the step's."""
        if self._writers:
            self._losses.append(loss.detach().float())

    def forget_losses(self) -> None:
        self._losses.clear()

    def after_update(self, step: int, samples: int) -> None:
        period, optimizer = self._config.steps_per_print, self._optimizer
        assert optimizer is not None
        if period and step % period == 0:
            rates = ", ".join(f"{float(group['lr']):.3g}" for group in optimizer.param_groups)
            log.info(f"step {step}: lr {rates}, gradient norm {optimizer.grad_norm:.4g}")
        if not self._watching:
            return
        metrics = self._measure_step(optimizer)
        for writer in self._writers:
            writer.write({f"Train/Samples/{key}": value for key, value in metrics.items()}, samples)
        if self._config.wall_clock_breakdown and step % (period or 1) == 0:
            log.info(f"step {step}: {_breakdown(metrics)}")

    def _measure_step(self, optimizer: ShardedOptimizer) -> dict[str, float]:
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
        metrics["lr"] = float(optimizer.param_groups[0]["lr"])
        metrics["grad_norm"] = optimizer.grad_norm or 0.0
        if self._config.fp16.enabled:
            metrics["loss_scale"] = optimizer.loss_scale
        return metrics

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
        self._optimizer, self._writers, self._watching = None, [], False

    def stats(self) -> dict[str, Any]:
        return {**self._counters(), "memory": self._memory()}

    def _counters(self) -> dict[str, float]:
        return {
            "bytes_inside_node": self._model.network.bytes_inside_node,
            "bytes_across_nodes": self._model.network.bytes_across_nodes,
            "wait_seconds": self._model.world.lane.wait_seconds - self._waited_before,
        }

    def _memory(self) -> dict[str, int]:
        buckets, sums = self._model.buckets, self._model.flow.sums.values()
        counted: set[int] = set()

        def size(tensors: Iterable[Tensor | None]) -> int:
            """Copies that would be equal share memory, which counts under its first kind."""
            storages = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
            new = {s.data_ptr(): s.nbytes() for s in storages if s.data_ptr() not in counted}
            counted.update(new)
            return sum(new.values())

        return {
            "weights": size(bucket.kept for bucket in buckets),
            "masters": size(t for bucket in buckets for t in (bucket.master, bucket.step_copy)),
            "gradients": size(t for each in sums for t in (each.total, each.held)),
            "optimizer": size(self._optimizer.state_tensors if self._optimizer else []),
            "errors": size(error for each in sums for error in each.reducer.errors.values()),
            "buffers": self._model.world.pool.nbytes,
        }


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
