"""Which `Manager` has each parameter's shards, and what a released parameter may ask of it."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zeropp.comm.mesh import Mesh
from zeropp.errors import UsageError


class Manager(ABC):
    """Holds the shards of parameters: for `zero.Init` before `initialize`, for an engine after.

    The default methods suit a manager that leaves a parameter whole once it has been summoned.
    """

    mesh: Mesh  # the ranks among which the parameters are sharded

    def in_use(self, param: nn.Parameter) -> bool:
        """Whether the model's own code may be running, whose kernels need real memory."""
        return False

    @abstractmethod
    def summon(self, param: nn.Parameter, operands: list[Tensor]) -> Tensor:
        """Gather `param`, and return the tensor to use for it in an operation on `operands`."""

    def read(self, param: nn.Parameter) -> Tensor:
        """Return a copy of a released `param`'s values.

        A manager may override this to gather only that parameter, and leave it released.
        """
        return self.summon(param, []).detach().clone()

    def overwrite(self, param: nn.Parameter, fill: Callable[[Tensor], object]) -> None:
        """Run `fill` on `param`'s values. It sets them all, so the old ones are not needed."""
        fill(self.summon(param, [param]))
        self.after_use(param)

    def before_edit(self, param: nn.Parameter) -> None:  # noqa: B027
        """An operation is about to change the released `param` in place."""

    def after_use(self, param: nn.Parameter) -> None:  # noqa: B027
        """An operation has run on what `summon` returned, and may have changed it."""

    def pin(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:
        """Gather `params`, and keep them so until `unpin`."""
        for param in params:
            self.summon(param, [])

    def unpin(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:  # noqa: B027
        """Give every rank the edits made meanwhile, and release `params`."""

    @abstractmethod
    def local_values(self, param: nn.Parameter) -> Tensor:
        """This rank's piece of `param`."""

    @abstractmethod
    def hand_over(self, param: nn.Parameter) -> Tensor:
        """Return the whole of `param` at full precision, for the engine that manages it next."""

    def hand_over_parts(self, param: nn.Parameter, parts: Sequence[range]) -> Iterator[Tensor]:
        """Yield those ranges of what `hand_over` returns, flattened. Every rank must take all."""
        flat = self.hand_over(param).reshape(-1)
        yield from (flat[part.start : part.stop] for part in parts)


_managers = WeakIdKeyDictionary()


def set_manager(param: nn.Parameter, manager: Manager, keep_alive: bool = False) -> None:
    """Record `param`'s manager, by a weak reference unless `keep_alive` is set.

    With `keep_alive` the manager must not refer to `param`, or neither would ever be freed.
    """
    _managers[param] = (lambda: manager) if keep_alive else weakref.ref(manager)


def drop_manager(param: nn.Parameter) -> None:
    del _managers[param]


def manager_of(param: Tensor) -> Manager | None:
    reference = _managers.get(param)
    return reference() if reference else None


def living_manager(param: nn.Parameter) -> Manager:
    manager = manager_of(param)
    if manager is None:
        raise UsageError(
            "This stage-3 parameter has outlived its model, which held its values. "
            "Copy it under GatheredParameters while the model exists."
        )
    return manager


def in_use(param: nn.Parameter) -> bool:
    manager = manager_of(param)
    return manager is not None and manager.in_use(param)
