"""What steps the masters, and keeps the optimizer's state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from zeropp import torch_private
from zeropp.plan.layout import Piece, Slot
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.sharded import own_piece, unsharded
from zeropp.state.shards import Layout
from zeropp.state.store import Store

State = dict[str, Any]  # under torch's names: a slice of each element-wise tensor, and scalars
Groups = dict[nn.Parameter, int]  # each trained parameter, with the index of its group
ALREADY_FLAT = ".flat"  # ends the key of a vector that would pass for flattened state
_WHOLE = "whole vector"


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


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """The same entry, with what `change` makes of each of its `plain_tensors`, in their order."""

    def visit(tensor: Tensor) -> Any:
        return (
            torch_private.map_inner(visit, tensor)
            if torch_private.is_wrapper(tensor)
            else change(tensor)
        )

    return torch_private.tree_map_only(Tensor, visit, value)


def as_whole(value: Any) -> Any:
    """Marks a vector that is no slice, such as one value for each row, whatever its length."""
    return (_WHOLE, value) if is_elementwise(value) and value.dim() == 1 else value


def from_whole(value: Any) -> Any:
    is_marked = type(value) is tuple and len(value) == 2 and isinstance(value[0], str)
    return value[1] if is_marked and value[0] == _WHOLE else value


def elementwise_key(slot: Slot, key: Any, value: Any) -> Any:
    """The key in a `State` for torch's entry, or None unless it has a value for each element."""
    is_tensor = isinstance(value, Tensor) and not torch_private.is_wrapper(value)
    # The count of steps would pass for element-wise state of a scalar.
    if not is_tensor or key == "step" or value.shape not in (slot.shape, (slot.numel,)):
        return None
    return key if value.shape == slot.shape else f"{key}{ALREADY_FLAT}"


def unflattened(key: Any) -> Any:
    return key.removesuffix(ALREADY_FLAT) if isinstance(key, str) else key


class Updater(ABC):
    """Steps the masters, and owns the optimizer's state. A new kind of optimizer is a subclass."""

    pieces: list[Piece]  # those whose state this rank has
    state_keys: tuple[str, ...] | None = None  # of element-wise state, if known before a step
    replicates = False  # whether every rank has all the state that is not element-wise

    def check_usage(self) -> None:  # noqa: B027
        """Raise if a step would ignore one of the optimizer's present settings."""

    def owner_of(self, slot: Slot) -> int | None:
        """The index of the shard whose rank has all of its state, unless that is cut too."""
        return None

    def has_state(self, piece: Piece) -> bool:
        """False until a step, a load or a script has given it some."""
        return True

    def check_saveable(self) -> None:  # noqa: B027
        """Raise if `read_state` leaves out something that a resumed run would need."""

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

    def cut_state(self, slot: Slot, layout: Layout, state: State) -> State:
        """This rank's `State`, from a parameter's entry in a torch optimizer. Collective.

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
        return cut if layout.own.stop else {}

    @abstractmethod
    def write_state(self, piece: Piece, state: State) -> None:
        """Replace all the state of `piece`."""

    @abstractmethod
    def write_elements(self, piece: Piece, key: str, start: int, values: Tensor) -> None:
        """Replace part of an element-wise state that `piece` already has."""
