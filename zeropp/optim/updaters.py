"""Applying an optimizer's rule to shards: in one fused pass if we have the kernel, else its own."""

import os
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeropp import log
from zeropp.ops.step import Rule, Segment, fused_step, rule_for
from zeropp.sharding.bucket import Bucket
from zeropp.sharding.layout import Piece, Slot
from zeropp.sharding.model import ShardedModel

State = dict[str, Any]  # under torch's names: a slice of each element-wise tensor, and scalars


class Work(NamedTuple):
    bucket: Bucket
    grad: Tensor
    active: set[Slot]  # PyTorch skips a parameter that got no gradient, and so do we


def step_threads(model: ShardedModel) -> int | None:
    """torchrun leaves a rank one thread, which would starve the host's step of a GPU run."""
    if model.world.device.type == "cpu" or not model.policy.optimizer_place.remote:
        return None
    threads = max(1, len(os.sched_getaffinity(0)) // model.world.ranks_per_node)
    log.info(f"The offloaded optimizer step uses {threads} threads a rank.")
    return threads


class FusedUpdater:
    def __init__(
        self, client: Optimizer, rule: Rule, model: ShardedModel, groups: dict[nn.Parameter, int]
    ) -> None:
        self._client, self._rule, self._groups = client, rule, groups
        self.threads, self.state_keys = step_threads(model), rule.state_keys
        self._steps: dict[Slot, int] = defaultdict(int)
        self._state: dict[Slot, list[Tensor]] = {}
        self.tensors: list[Tensor] = []
        for bucket in model.flow.sums:
            master = bucket.shard()
            state = [
                torch.zeros(len(master), dtype=master.dtype, device=master.device)
                for _ in rule.state_keys
            ]
            self._state |= dict.fromkeys(bucket.slots, state)
            self.tensors += state

    def update(self, works: list[Work], grad_scale: float) -> Iterator[Bucket]:
        """Yields each bucket once it is stepped, so that it can travel during the next one's."""
        for bucket, grad, active in works:
            segments = []
            for slot, _, offset, length in bucket.pieces:
                if slot in active:
                    self._steps[slot] += 1
                    group = self._groups[slot.param]
                    segments.append(Segment(offset, length, group, self._steps[slot]))
            fused_step(
                self._rule,
                self._client.param_groups,
                segments,
                bucket.shard(),
                grad,
                self._state[bucket.slots[0]],
                grad_scale=grad_scale,
                copy=bucket.step_copy,
                threads=self.threads,
            )
            yield bucket

    def export_state(self, piece: Piece) -> State:
        tensors = zip(self._rule.state_keys, self._state[piece.slot], strict=True)
        return {"step": self._steps[piece.slot]} | {key: piece.of_shard(t) for key, t in tensors}

    def import_state(self, piece: Piece, state: State) -> None:
        self._steps[piece.slot] = int(state.get("step", 0))
        for key, tensor in zip(self._rule.state_keys, self._state[piece.slot], strict=True):
            if key in state:
                piece.of_shard(tensor).copy_(state[key])
            else:
                piece.of_shard(tensor).zero_()


class ClientUpdater:
    """Runs a twin of the client's optimizer, whose parameters are this rank's pieces."""

    threads = state_keys = None

    def __init__(
        self, client: Optimizer, model: ShardedModel, groups: dict[nn.Parameter, int]
    ) -> None:
        self._client = client
        self._twin = object.__new__(type(client))
        # Methods patched on the instance, as schedulers do, would act on the client.
        vars(self._twin).update(
            {
                k: v
                for k, v in vars(client).items()
                if not callable(v) or not hasattr(type(client), k)
            }
        )
        self._twin._optimizer_step_pre_hooks = OrderedDict()
        self._twin.state = defaultdict(dict)
        self._twin.param_groups = [{"params": []} for _ in client.param_groups]
        self._views: dict[Slot, Tensor] = {}
        for bucket in model.flow.sums:
            for piece in bucket.pieces:
                view = self._views[piece.slot] = piece.of_shard(bucket.shard())
                self._twin.param_groups[groups[piece.slot.param]]["params"].append(view)

    @property
    def tensors(self) -> list[Tensor]:
        values = (value for state in self._twin.state.values() for value in state.values())
        return [value for value in values if isinstance(value, Tensor) and value.dim()]

    def update(self, works: list[Work], grad_scale: float) -> Iterator[Bucket]:
        for bucket, grad, active in works:
            scaled = grad.float().mul_(grad_scale)
            for piece in bucket.pieces:
                if piece.slot in active:
                    self._views[piece.slot].grad = piece.of_shard(scaled)
        _copy_settings(self._client, self._twin)
        self._twin.step()
        _copy_settings(self._twin, self._client)  # some optimizers count steps in their groups
        self._twin.zero_grad(set_to_none=True)
        for bucket, _, _ in works:
            if bucket.step_copy is not None:
                bucket.step_copy.copy_(bucket.shard())
            yield bucket

    def export_state(self, piece: Piece) -> State:
        return dict(self._twin.state.get(self._views[piece.slot], {}))

    def import_state(self, piece: Piece, state: State) -> None:
        view = self._views[piece.slot]
        on_device = self._twin.defaults.get("fused") or self._twin.defaults.get("capturable")

        def adopt(key: str, value: Any) -> Any:
            if isinstance(value, Tensor) and value.dim():
                return value.to(view, copy=True)
            if key == "step" and type(self._twin).__module__.startswith("torch."):
                return torch.tensor(float(value), device=view.device if on_device else "cpu")
            return value.clone() if isinstance(value, Tensor) else value

        self._twin.state[view] = {key: adopt(key, value) for key, value in state.items()}


def _copy_settings(source: Optimizer, target: Optimizer) -> None:
    for ours, theirs in zip(target.param_groups, source.param_groups, strict=True):
        ours.update({k: v for k, v in theirs.items() if k not in ("params", "param_names")})


def make_updater(
    client: Optimizer, model: ShardedModel, groups: dict[nn.Parameter, int]
) -> FusedUpdater | ClientUpdater:
    rule = rule_for(client)
    if rule is not None:
        return FusedUpdater(client, rule, model, groups)
    log.info(
        f"{type(client).__name__} as configured has no fused kernel, so its own step runs on the "
        "shards. Plain Adam, AdamW, Lion and Adagrad take one pass over memory."
    )
    return ClientUpdater(client, model, groups)
