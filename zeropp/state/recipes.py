"""How a script computed a sharded tensor, so that one rank can compute all of it again.

Note [Recipes]
`p.grad.abs().max()` on rank 0 alone runs `abs` on that rank's piece, and only at `max` finds that
no peer has done the same. So the result of element-wise work remembers the call that made it. A
lone read pulls the operands and repeats the call on the whole.

Before a backward or a step changes the operands, a rank that still holds such a result asks whether
all do, as with a running mean. If so, it can be pulled by its key from then on. If not, the rank
computes the whole now, and keeps that.
"""

import hashlib
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from zeropp import torch_private

_MOST_CALLS = 64  # in one recipe, or a sum over many steps would remember them all
# Recipes keep their plain operands alive: the latest few, and others up to so many bytes.
_LATEST_PLAIN, _PLAIN_BYTES = 4, 1 << 26


def key_of(*parts: Any) -> int:
    """A number for `parts` that is the same on every rank."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


class _Cell(Protocol):
    @property
    def is_offered(self) -> bool: ...

    @property
    def stamp(self) -> Hashable: ...

    def pull_pieces(self) -> Tensor: ...


class Sharded(NamedTuple):
    """A sharded operand, as it was at the call."""

    cell: "weakref.ref[Any]"
    stamp: Hashable
    key: int | None
    recipe: "Recipe | None"

    def unchanged(self) -> _Cell | None:
        cell: _Cell | None = self.cell()
        return cell if cell is not None and cell.stamp == self.stamp else None

    def is_at_hand(self, in_engine: bool) -> bool:
        if self.recipe and self.recipe.is_at_hand(in_engine):
            return True
        cell = self.unchanged()
        return cell is not None and (cell.is_offered or not in_engine)

    def whole(self) -> Tensor:
        if self.recipe and self.recipe.is_at_hand(in_engine=False):
            return self.recipe.whole()
        cell = self.unchanged()
        assert cell is not None
        return cell.pull_pieces()


class Plain:
    """A plain operand, for as long as it is unchanged and `Pantry` has room for it."""

    def __init__(self, tensor: Tensor, shape: torch.Size) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self._shape, self._version = shape, _version(tensor)

    def is_at_hand(self, in_engine: bool) -> bool:
        return self.tensor is not None and _version(self.tensor) == self._version

    def whole(self) -> Tensor:
        assert self.tensor is not None
        return self.tensor.expand(self._shape).reshape(-1) if self.tensor.dim() else self.tensor


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version(tensor)


class Pantry:
    """Bounds the memory of the plain operands that recipes keep alive."""

    def __init__(self) -> None:
        self._kept: deque[tuple[weakref.ref[Plain], int]] = deque()
        self._nbytes = 0

    def keep(self, tensor: Tensor, shape: torch.Size) -> Plain:
        plain = Plain(tensor, shape)
        if tensor.dim():
            self._kept.append((weakref.ref(plain), tensor.nbytes))
            self._nbytes += tensor.nbytes
        while self._kept:
            oldest = self._kept[0][0]()
            if oldest and (self._nbytes <= _PLAIN_BYTES or len(self._kept) <= _LATEST_PLAIN):
                break
            self._nbytes -= self._kept.popleft()[1]
            if oldest:
                oldest.tensor = None
        return plain


class Operand(NamedTuple):
    source: Sharded | Plain
    dtype: torch.dtype  # of the piece that the call was given


class Recipe(NamedTuple):
    """One element-wise call. See Note [Recipes]."""

    op: Any
    arguments: dict[str, Any]  # with an `Operand` for each tensor, in a list for a foreach call
    result: str | int  # the name of the argument that was written, or an index in the results
    device: torch.device
    calls: int

    @staticmethod
    def of(
        op: Any, arguments: dict[str, Any], result: str | int, device: torch.device
    ) -> tuple["Recipe | None", int]:
        """Return the recipe, unless it is too long, and the key of its result."""
        recipes = [getattr(each.source, "recipe", None) for each in _operands(arguments)]
        calls = 1 + sum(recipe.calls for recipe in recipes if recipe)
        key = key_of(str(op), result, _map(_identity, arguments))
        return Recipe(op, arguments, result, device, calls) if calls <= _MOST_CALLS else None, key

    @staticmethod
    def constant(whole: Tensor) -> "Recipe":
        """Return a recipe that keeps the flat `whole` on the host, and needs no other rank."""
        kept = {"self": Operand(Plain(whole.cpu(), whole.shape), whole.dtype)}
        return Recipe(torch.ops.aten.clone.default, kept, 0, whole.device, 1)

    def is_at_hand(self, in_engine: bool) -> bool:
        """Whether `whole` can be had; with `in_engine`, from the engine's own tensors alone."""
        return all(each.source.is_at_hand(in_engine) for each in _operands(self.arguments))

    def whole(self) -> Tensor:
        """Return all the result's elements, flat, and as precise as its pieces are."""

        def values(operand: Operand) -> Tensor:
            whole = operand.source.whole()
            stays = not whole.dim() and whole.is_cpu  # as a number, it goes with any device
            return whole.to(whole.device if stays else self.device, operand.dtype)

        arguments = _map(values, self.arguments)
        results = torch_private.call_by_names(self.op, arguments)
        found = arguments[self.result] if isinstance(self.result, str) else results
        index = 0 if isinstance(self.result, str) else self.result
        whole: Tensor = found if isinstance(found, Tensor) else found[index]
        return whole


def _identity(operand: Operand) -> tuple[int | None, torch.dtype]:
    return getattr(operand.source, "key", None), operand.dtype


def _operands(arguments: dict[str, Any]) -> list[Operand]:
    found: list[Operand] = []
    _map(found.append, arguments)
    return found


def _map(change: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    def visit(value: Any) -> Any:
        if isinstance(value, Operand):
            return change(value)
        return list(map(visit, value)) if isinstance(value, list) else value

    return {name: visit(value) for name, value in arguments.items()}
