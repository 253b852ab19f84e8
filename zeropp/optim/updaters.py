"""What steps the masters, and keeps the optimizer's state."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from zeropp import torch_private
from zeropp.plan.layout import Piece, Slot
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.store import Store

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
        With an overlapped step that is at once, and its stores wait for the rest.
        """

    @abstractmethod
    def stores(self) -> list[Store]:
        """All the state but single numbers, to be counted or moved."""

    @abstractmethod
    def read_state(self, piece: Piece) -> State:
        """Callers must not write to the tensors."""

    def outline_state(self, piece: Piece) -> State:
        """As `read_state`, but element-wise state may be blank: `read_elements` has its values."""
        return self.read_state(piece)

    def read_elements(self, piece: Piece, key: str, start: int, length: int) -> Tensor:
        values: Tensor = self.read_state(piece)[key][start : start + length]
        return values

    @abstractmethod
    def write_state(self, piece: Piece, state: State) -> None:
        """Replace all the state of `piece`."""

    @abstractmethod
    def write_elements(self, piece: Piece, key: str, start: int, values: Tensor) -> None:
        """Replace part of an element-wise state that `piece` already has."""
