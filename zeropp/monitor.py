"""What an engine reports of itself: bytes, waiting, memory and the time of each phase."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from zeropp import log
from zeropp.config import Config
from zeropp.optim.sharded import ShardedOptimizer
from zeropp.sharding.model import ShardedModel


def _nbytes(tensors: Iterable[Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


class Monitor:
    def __init__(
        self, model: ShardedModel, optimizer: ShardedOptimizer | None, config: Config
    ) -> None:
        self._model, self._optimizer, self._config = model, optimizer, config
        self._waited_before = model.world.lane.wait_seconds
        self._seconds: Counter[str] = Counter()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with torch.profiler.record_function(f"zeropp::{name}"):
            yield
        self._seconds[name] += time.perf_counter() - start

    def after_backward(self, loss: Tensor) -> None:
        """`loss` is one micro-batch's, before any scaling."""

    def after_update(self, step: int, samples: int) -> None:
        period, optimizer = self._config.steps_per_print, self._optimizer
        if period and optimizer and step % period == 0:
            rates = ", ".join(f"{float(group['lr']):.3g}" for group in optimizer.param_groups)
            log.info(f"step {step}: lr {rates}, gradient norm {optimizer.grad_norm:.4g}")

    def close(self) -> None:
        self._optimizer = None

    def stats(self) -> dict[str, Any]:
        model = self._model
        sums = model.flow.sums.values()
        return {
            "bytes_inside_node": model.network.bytes_inside_node,
            "bytes_across_nodes": model.network.bytes_across_nodes,
            "wait_seconds": model.world.lane.wait_seconds - self._waited_before,
            "memory": {
                "weights": _nbytes(bucket.kept for bucket in model.buckets),
                "masters": _nbytes(b.master for b in model.buckets if b.has_own_master),
                "gradients": _nbytes(t for each in sums for t in (each.total, each.held)),
                "optimizer": _nbytes(self._optimizer.state_tensors if self._optimizer else []),
                "errors": _nbytes(e for each in sums for e in each.reducer.errors.values()),
                "buffers": model.world.pool.nbytes,
            },
        }
