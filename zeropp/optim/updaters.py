"""Applying an optimizer's rule to shards: in one fused pass if we have the kernel, else its own."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeropp import log, torch_private
from zeropp.comm.world import World
from zeropp.ops.step import Rule, Segment, fused_step, rule_for
from zeropp.plan.layout import Piece, Slot
from zeropp.plan.policy import Place
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.store import Access, Store

State = dict[str, Any]  # under torch's names: a slice of each element-wise tensor, and scalars
Groups = dict[nn.Parameter, int]  # each trained parameter, with the index of its group


def is_elementwise(value: Any) -> bool:
    """Whether this entry of a `State` has a value for each element of the piece."""
    return isinstance(value, Tensor) and value.dim() > 0


class Updater(ABC):
    """Steps the masters, and owns the optimizer's state. A new kind of optimizer is a subclass."""

    state_keys: tuple[str, ...] | None = None  # of element-wise state, if known before a step
    threads: int | None = None  # for kernels on the host; None leaves it to torch

    @abstractmethod
    def update(
        self, sums: dict[Bucket, Gradients], active: set[Slot], grad_scale: float
    ) -> Iterator[Bucket]:
        """Step each bucket by `grad_scale` times its total gradient, and fill its `step_copy`.

        Like PyTorch, it skips the parameters that got no gradient, which are those not `active`.
        Each bucket is yielded once it is done, so that it can travel while the next is stepped.
        """

    @abstractmethod
    def stores(self) -> list[Store]:
        """All the element-wise state, to be counted or moved."""

    @abstractmethod
    def read_state(self, piece: Piece) -> State:
        """Callers must not write to the tensors."""

    @abstractmethod
    def write_state(self, piece: Piece, state: State) -> None:
        """Replace all the state of `piece`."""

    @abstractmethod
    def write_elements(self, piece: Piece, key: str, start: int, values: Tensor) -> None:
        """Replace part of an element-wise state that `piece` already has."""


class FusedUpdater(Updater):
    def __init__(
        self,
        client: Optimizer,
        rule: Rule,
        buckets: list[Bucket],
        groups: Groups,
        threads: int | None,
    ) -> None:
        self._client, self._rule, self._groups = client, rule, groups
        self.state_keys, self.threads = rule.state_keys, threads
        self._steps: dict[Slot, int] = defaultdict(int)
        self._stores: list[Store] = []
        self._state: dict[Slot, dict[str, Store]] = {}  # the slots of a bucket share their stores
        for bucket in buckets:
            assert bucket.plan.training is not None
            buffer = bucket.plan.training.optimizer_state
            state = {key: Store.zeros(buffer) for key in rule.state_keys}
            self._state |= dict.fromkeys(bucket.slots, state)
            self._stores += state.values()

    def update(
        self, sums: dict[Bucket, Gradients], active: set[Slot], grad_scale: float
    ) -> Iterator[Bucket]:
        for bucket, gradients in sums.items():
            self._step(bucket, gradients.total, self._count_step(bucket, active), grad_scale)
            yield bucket

    def _count_step(self, bucket: Bucket, active: set[Slot]) -> list[Segment]:
        segments = []
        for slot, _, offset, length in bucket.pieces:
            if slot in active:
                self._steps[slot] += 1
                group = self._groups[slot.param]
                segments.append(Segment(offset, length, group, self._steps[slot]))
        return segments

    def _step(self, bucket: Bucket, grad: Store, segments: list[Segment], scale: float) -> None:
        with contextlib.ExitStack() as stack:

            def opened(store: Store) -> Tensor:
                return stack.enter_context(store.open(Access.UPDATE))

            fused_step(
                self._rule,
                self._client.param_groups,
                segments,
                opened(bucket.master),
                grad.read(),
                [opened(store) for store in self._state[bucket.slots[0]].values()],
                grad_scale=scale,
                copy=opened(bucket.step_copy) if bucket.step_copy else None,
                threads=self.threads,
            )

    def stores(self) -> list[Store]:
        return self._stores

    def read_state(self, piece: Piece) -> State:
        stores = self._state[piece.slot]
        tensors = {key: piece.of_shard(store.read()) for key, store in stores.items()}
        return {"step": self._steps[piece.slot]} | tensors

    def write_state(self, piece: Piece, state: State) -> None:
        self._steps[piece.slot] = int(state.get("step", 0))
        zeros = torch.zeros(1, device="cpu").expand(piece.length)
        for key in self._state[piece.slot]:
            self.write_elements(piece, key, 0, state.get(key, zeros))

    def write_elements(self, piece: Piece, key: str, start: int, values: Tensor) -> None:
        with self._state[piece.slot][key].open(Access.UPDATE) as shard:
            piece.of_shard(shard)[start : start + len(values)].copy_(values)


class ClientUpdater(Updater):
    """Runs a twin of the client's optimizer, whose parameters are this rank's pieces."""

    def __init__(self, client: Optimizer, buckets: list[Bucket], groups: Groups) -> None:
        self._client = client
        self._twin = object.__new__(type(client))
        # A method that was patched on the instance, as schedulers patch `step`, is left out:
        # it would act on the client.
        vars(self._twin).update(
            {
                name: value
                for name, value in vars(client).items()
                if not callable(value) or not hasattr(type(client), name)
            }
        )
        torch_private.drop_step_pre_hooks(self._twin)
        self._twin.state = defaultdict(dict)
        self._twin.param_groups = [{"params": []} for _ in client.param_groups]
        self._views: dict[Slot, Tensor] = {}
        for bucket in buckets:
            for piece in bucket.pieces:
                view = self._views[piece.slot] = piece.of_shard(bucket.master.resident())
                self._twin.param_groups[groups[piece.slot.param]]["params"].append(view)

    def update(
        self, sums: dict[Bucket, Gradients], active: set[Slot], grad_scale: float
    ) -> Iterator[Bucket]:
        for bucket, gradients in sums.items():
            with gradients.total.open(Access.UPDATE) as total:
                scaled = total.float().mul_(grad_scale)
            for piece in bucket.pieces:
                if piece.slot in active:
                    self._views[piece.slot].grad = piece.of_shard(scaled)
        _copy_settings(self._client, self._twin)
        self._twin.step()
        _copy_settings(self._twin, self._client)  # some optimizers count steps in their groups
        self._twin.zero_grad(set_to_none=True)
        for bucket in sums:
            if bucket.step_copy is not None:
                bucket.step_copy.write(bucket.master.read())
            yield bucket

    def stores(self) -> list[Store]:
        values = (value for state in self._twin.state.values() for value in state.values())
        return [Store(value) for value in values if is_elementwise(value)]

    def read_state(self, piece: Piece) -> State:
        return dict(self._twin.state.get(self._views[piece.slot], {}))

    def write_state(self, piece: Piece, state: State) -> None:
        view = self._views[piece.slot]
        on_device = self._twin.defaults.get("fused") or self._twin.defaults.get("capturable")

        def adopt(key: str, value: Any) -> Any:
            if is_elementwise(value):
                return value.to(view, copy=True)
            if key == "step" and type(self._twin).__module__.startswith("torch."):
                return torch.tensor(float(value), device=view.device if on_device else "cpu")
            return value.clone() if isinstance(value, Tensor) else value

        self._twin.state[view] = {key: adopt(key, value) for key, value in state.items()}

    def write_elements(self, piece: Piece, key: str, start: int, values: Tensor) -> None:
        self._twin.state[self._views[piece.slot]][key][start : start + len(values)].copy_(values)


def _copy_settings(source: Optimizer, target: Optimizer) -> None:
    for ours, theirs in zip(target.param_groups, source.param_groups, strict=True):
        ours.update({k: v for k, v in theirs.items() if k not in ("params", "param_names")})


def make_updater(
    client: Optimizer, buckets: list[Bucket], groups: Groups, place: Place, world: World
) -> Updater:
    rule = rule_for(client)
    if rule is not None:
        return FusedUpdater(client, rule, buckets, groups, _step_threads(place, world))
    log.info(
        f"{type(client).__name__} as configured has no fused kernel, so its own step runs on the "
        "shards. Plain Adam, AdamW, Lion and Adagrad take one pass over memory."
    )
    return ClientUpdater(client, buckets, groups)


def _step_threads(place: Place, world: World) -> int | None:
    """torchrun leaves a rank one thread, which would starve the host's step of a GPU run."""
    if world.device.type == "cpu" or not place.offloaded:
        return None
    threads = max(1, len(os.sched_getaffinity(0)) // world.ranks_per_node)
    log.info(f"The offloaded optimizer step uses {threads} threads a rank.")
    return threads
