"""The `Updater` interface, and the form in which updaters hand over an optimizer's state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from zeropp import torch_private
from zeropp.plan.layout import Piece, Slot
from zeropp.plan.splits import Split
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.sharded import own_piece, unsharded
from zeropp.state.shards import Layout
from zeropp.state.store import Store

State = dict[str, Any]  # under torch's names: a slice of each element-wise tensor, and scalars
Groups = dict[nn.Parameter, int]  # each trained parameter's index of its parameter group
# Ends the key of state that the optimizer itself keeps flat, so that it is not given the
# parameter's shape when it is written back.
ALREADY_FLAT = ".flat"
_WHOLE = "whole vector"


def is_elementwise(value: Any) -> bool:
    """Whether `value` may be element-wise state: a plain tensor, not a scalar, of any length."""
    return isinstance(value, Tensor) and value.dim() > 0 and not torch_private.is_wrapper(value)


def plain_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the plain tensors in an entry of a `State`, inside any containers and subclasses."""
    for leaf in torch_private.tree_flatten(value)[0]:
        if torch_private.is_wrapper(leaf):
            yield from plain_tensors([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif isinstance(leaf, Tensor):
            yield leaf


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Return the entry with `change` applied to each of its `plain_tensors`, in their order."""

    def visit(tensor: Tensor) -> Any:
        return (
            torch_private.map_inner(visit, tensor)
            if torch_private.is_wrapper(tensor)
            else change(tensor)
        )

    return torch_private.tree_map_only(Tensor, visit, value)


def as_whole(value: Any) -> Any:
    """Mark a vector that is not element-wise state, such as one with a value for each row.

    Unmarked, it would be taken for a slice whenever its length happens to be the piece's.
    """
    return (_WHOLE, value) if is_elementwise(value) and value.dim() == 1 else value


def from_whole(value: Any) -> Any:
    is_marked = type(value) is tuple and len(value) == 2 and isinstance(value[0], str)
    return value[1] if is_marked and value[0] == _WHOLE else value


def elementwise_key(slot: Slot, key: Any, value: Any) -> Any:
    """Return the key in a `State` for torch's entry, or None if that is not element-wise."""
    is_tensor = isinstance(value, Tensor) and not torch_private.is_wrapper(value)
    # The count of steps would pass for element-wise state of a scalar.
    if not is_tensor or key == "step" or value.shape not in (slot.shape, (slot.numel,)):
        return None
    return key if value.shape == slot.shape else f"{key}{ALREADY_FLAT}"


def unflattened(key: Any) -> Any:
    return key.removesuffix(ALREADY_FLAT) if isinstance(key, str) else key


class Updater(ABC):
    """Steps the masters, and owns the optimizer's state. A new kind of optimizer is a subclass."""

    pieces: list[Piece]  # the pieces whose state this rank has
    state_keys: tuple[str, ...] | None = None  # of element-wise state, if known before a step
    replicates = False  # whether every rank has all the state that is not element-wise

    def check_usage(self) -> None:  # noqa: B027
        """Raise if a step would ignore one of the optimizer's present settings."""

    def owner_of(self, slot: Slot) -> int | None:
        """Return the shard index of the rank with all of `slot`'s state, or None if sharded."""
        return None

    def split_of(self, slot: Slot) -> Split | None:
        """Return the parts in which `slot`'s state is kept. An owner has it in the plain order."""
        return slot.split if self.owner_of(slot) is None else None

    def has_state(self, piece: Piece) -> bool:
        """False until a step, a load or a script has given `piece` some state."""
        return True

    def check_saveable(self) -> None:  # noqa: B027
        """Raise if `read_state` leaves out something that a resumed run would need."""

    def master_stores(self) -> list[Store]:
        """Return the updater's own copies of masters, such as an owner's whole tensors."""
        return []

    def suspect_edits(self) -> Tensor | None:
        """Return a device flag that is set if the `master_stores` are out of date, or None."""
        return None

    def follow_edits(self, suspicious: bool) -> None:  # noqa: B027
        """Refresh stale `master_stores`. `suspicious` is any rank's flag. Collective."""

    @abstractmethod
    def update(
        self, sums: dict[Bucket, Gradients], active: set[Slot], grad_scale: float
    ) -> Iterator[Bucket]:
        """Step each bucket by `grad_scale` times its total gradient, and fill its `step_copy`.

        Like PyTorch, it skips the parameters that got no gradient, which are those not `active`.
        Each bucket is yielded once it is done, so that it can travel while the next is stepped.
        An overlapped step yields every bucket at once, and users of its stores wait for the step.
        """

    @abstractmethod
    def stores(self) -> list[Store]:
        """Return the stores of all the state except scalars, to be counted or moved."""

    @abstractmethod
    def read_state(self, piece: Piece) -> State:
        """Return the state of `piece`. Callers must not write to its tensors."""

    def outline_state(self, piece: Piece) -> State:
        """As `read_state`, but element-wise state may be blank: `read_elements` has its values."""
        return self.read_state(piece)

    def read_elements(self, piece: Piece, key: str, start: int, length: int) -> Tensor:
        values: Tensor = self.read_state(piece)[key][start : start + length]
        return values

    def cut_state(self, slot: Slot, layout: Layout, state: State) -> State:
        """Return this rank's `State`, cut from a parameter's entry in torch's `state`. Collective.

        As torch's `load_state_dict` does, this casts to the dtype of what is stepped.
        """
        cut: State = {}
        for key, value in state.items():
            is_tensor = isinstance(value, Tensor) and not torch_private.is_wrapper(value)
            if (name := elementwise_key(slot, key, value)) is None:
                value = map_tensors(unsharded, value)
            else:
                key, value = name, own_piece(value.detach(), layout)
            is_float = is_tensor and key != "step" and value.is_floating_point()
            cut[key] = value.float() if is_float else value
        return cut if layout.has_piece else {}

    @abstractmethod
    def write_state(self, piece: Piece, state: State) -> None:
        """Replace all the state of `piece`."""

    @abstractmethod
    def write_elements(self, piece: Piece, key: str, start: int, values: Tensor) -> None:
        """Replace part of an element-wise state that `piece` already has."""
