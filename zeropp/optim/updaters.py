"""What steps the masters, and the updater that does it in one pass of our own kernel."""

import contextlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeropp import torch_private
from zeropp.errors import UsageError
from zeropp.ops.step import Rule, Segment, fused_step, unsupported_options
from zeropp.plan.layout import Piece, Slot
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.store import Access, Store

State = dict[str, Any]  # under torch's names: a slice of each element-wise tensor, and scalars
Groups = dict[nn.Parameter, int]  # each trained parameter, with the index of its group


def is_elementwise(value: Any) -> bool:
    """Whether this entry of a `State` has a value for each element of the piece."""
    return isinstance(value, Tensor) and value.dim() > 0 and not torch_private.is_wrapper(value)


def plain_tensors(value: Any) -> Iterator[Tensor]:
    """Those that hold the memory of an entry of a `State`, inside any containers and subclasses."""
    for leaf in torch_private.tree_flatten(value)[0]:
        if torch_private.is_wrapper(leaf):
            yield from plain_tensors([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif isinstance(leaf, Tensor):
            yield leaf


class Updater(ABC):
    """Steps the masters, and owns the optimizer's state. A new kind of optimizer is a subclass."""

    pieces: list[Piece]  # those whose state this rank has
    state_keys: tuple[str, ...] | None = None  # of element-wise state, if known before a step
    threads: int | None = None  # for kernels on the host; None leaves it to torch
    calls_global_pre_hooks = False  # torch's; one that can show them the gradients does

    def check_usage(self) -> None:  # noqa: B027
        """Raise if a step would ignore one of the optimizer's present settings."""

    def keys_of(self, slot: Slot) -> tuple[str, ...] | None:
        """The `state_keys` of one parameter."""
        return self.state_keys

    def owner_of(self, slot: Slot) -> int | None:
        """The rank that has all of its state, unless that is laid out like the masters."""
        return None

    def master_stores(self) -> list[Store]:
        """Its own copies of masters."""
        return []

    def suspect_edits(self) -> Tensor | None:
        """Whether those copies are out of date, as a flag that stays on the device."""
        return None

    def follow_edits(self, suspicious: bool) -> None:  # noqa: B027
        """Update those copies, knowing whether any rank had any suspicion. Collective."""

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
        """All the state but single numbers, to be counted or moved."""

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
        self.pieces = [piece for bucket in buckets for piece in bucket.pieces]
        self._steps: dict[Slot, int] = defaultdict(int)
        self._stores: list[Store] = []
        self._state: dict[Slot, dict[str, Store]] = {}  # the slots of a bucket share their stores
        for bucket in buckets:
            assert bucket.plan.training is not None
            buffer = bucket.plan.training.optimizer_state
            state = {key: Store.zeros(buffer) for key in rule.state_keys}
            self._state |= dict.fromkeys(bucket.slots, state)
            self._stores += state.values()

    def check_usage(self) -> None:
        if options := unsupported_options(self._client.param_groups):
            raise UsageError(
                f"The optimizer's {', '.join(options)} was set after zeropp.initialize, which "
                "chose a fused step that does not have it. Set it before."
            )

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
