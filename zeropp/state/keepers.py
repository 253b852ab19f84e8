"""Who has the shards of each parameter, and what a released parameter may ask of them."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zeropp.comm.mesh import Mesh
from zeropp.errors import UsageError


class Keeper(ABC):
    """Whoever has the shards of a parameter: `Init` before `initialize`, an engine after.

    The defaults suit a keeper that leaves a parameter whole once it has lent it.
    """

    mesh: Mesh  # the ranks among which it is sharded

    def in_use(self, param: nn.Parameter) -> bool:
        """Whether the model's own code may be running, whose kernels need real memory."""
        return False

    @abstractmethod
    def lend(self, param: nn.Parameter, operands: list[Tensor]) -> Tensor:
        """The tensor to use for `param` in an operation on `operands`."""

    def read(self, param: nn.Parameter) -> Tensor:
        """A copy of the values of a released `param`. A keeper that can gathers nothing else."""
        return self.lend(param, []).detach().clone()

    def overwrite(self, param: nn.Parameter, fill: Callable[[Tensor], object]) -> None:
        """Run `fill` on the values of `param`. It sets them all, so the old ones are not needed."""
        fill(self.lend(param, [param]))

    def pin(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:
        """Gather `params`, and keep them so until `unpin`."""
        for param in params:
            self.lend(param, [])

    def unpin(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:  # noqa: B027
        """Give every rank the edits made meanwhile, and release `params`."""

    @abstractmethod
    def local_values(self, param: nn.Parameter) -> Tensor:
        """This rank's piece of `param`."""

    @abstractmethod
    def hand_over(self, param: nn.Parameter) -> Tensor:
        """The whole of `param` at full precision, for the engine that keeps it from now on."""


_keepers = WeakIdKeyDictionary()


def set_keeper(param: nn.Parameter, keeper: Keeper, keep_alive: bool = False) -> None:
    """With `keep_alive` it lasts as long as it keeps `param`, to which it must then not refer."""
    _keepers[param] = (lambda: keeper) if keep_alive else weakref.ref(keeper)


def drop_keeper(param: nn.Parameter) -> None:
    del _keepers[param]


def keeper_of(param: Tensor) -> Keeper | None:
    reference = _keepers.get(param)
    return reference() if reference else None


def living_keeper(param: nn.Parameter) -> Keeper:
    keeper = keeper_of(param)
    if keeper is None:
        raise UsageError(
            "This stage-3 parameter has outlived its model, which held its values. "
            "Copy it under GatheredParameters while the model exists."
        )
    return keeper


def in_use(param: nn.Parameter) -> bool:
    keeper = keeper_of(param)
    return keeper is not None and keeper.in_use(param)
