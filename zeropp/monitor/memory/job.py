"""What a report knows of one engine: its settings, its model, and the batches that it has seen."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeropp.comm.mesh import Mesh
from zeropp.config import Config
from zeropp.config.review import review
from zeropp.estimate.configs import Settings
from zeropp.experts.starting import check_experts
from zeropp.optim.factory import check_optimizer
from zeropp.params.engine_manager import EngineManager
from zeropp.plan.grid import Grid


class Batch(NamedTuple):
    shape: tuple[int, ...]  # of a forward's main input
    trains: bool  # whether autograd was recording

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Job:
    """It holds no tensor, and the model, the optimizer and the manager only weakly."""

    def __init__(
        self, module: nn.Module, client: Optimizer | None, config: Config, hosts: Mesh, grid: Grid
    ) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)
        self.client: Callable[[], Optimizer | None] = weakref.ref(client) if client else _nothing
        self.manager: Callable[[], EngineManager | None] = _nothing  # until the model is sharded
        self.config, self.grid, self.device = config, grid, hosts.world.device
        node = config.zeropp.ranks_per_node or hosts.world.ranks_per_node
        self.ranks_per_node = grid.row_per_node(node)
        self.host_overhead = 0  # what the process had beside the engines' state, before training
        self.batch: Batch | None = None  # the latest
        self.fitted: Batch | None = None  # the largest that training has got through
        self._in_training: Batch | None = None  # the latest that autograd recorded

    @property
    def micro_batches(self) -> tuple[int, int]:
        """Their size and their number in a step, which a script may have changed on the engine."""
        engine: Any = manager.trainer() if (manager := self.manager()) else None
        if engine is not None:
            return engine.train_micro_batch_size_per_gpu(), engine.gradient_accumulation_steps()
        return self.config.train_micro_batch_size_per_gpu, self.config.gradient_accumulation_steps

    def note_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args, *kwargs.values()
        self.batch = Batch(_shape_in(inputs), torch.is_grad_enabled())
        if not self.batch.trains:
            return
        before, self._in_training = self._in_training, self.batch
        if before and before.numel > (self.fitted.numel if self.fitted else 0):
            # It has fitted for good only if a step has allocated all the state beside it.
            stepper = manager.stepper if (manager := self.manager()) else None
            if stepper and stepper.grad_norm is not None:
                self.fitted = before

    def note_failure(self, in_forward: bool) -> None:
        """A backward belongs to the last training batch, whatever was evaluated since."""
        self.batch = self.batch if in_forward else self._in_training or self.batch
        self._in_training = None

    def parse(self, settings: Settings) -> Config:
        """Raise whatever `initialize` would for these settings, with this job's optimizer."""
        ranks, rows = self.grid.data_size, self.grid.model_size
        settings = settings | {"train_batch_size": None}  # it follows from the other two
        config, _ = review(settings, ranks, allow_auto=True, model_size=rows)
        check_experts(self.module(), config, trains=True)
        if client := self.client():
            check_optimizer(config, client, from_client=self.config.optimizer is None)
        return config


def _nothing() -> None:
    return None


def _shape_in(values: Any, depth: int = 2) -> tuple[int, ...]:
    """Return the shape of the first plain tensor. A batch may come as a dict or a tuple."""
    for value in values:
        if type(value) is Tensor and value.dim() and not value.is_nested:
            return tuple(value.shape)
        if depth and isinstance(value, dict | tuple | list):
            inner = value.values() if isinstance(value, dict) else value[:4]
            if shape := _shape_in(inner, depth - 1):
                return shape
    return ()
