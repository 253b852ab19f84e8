"""Stage 3: giving a script the values of a released parameter.

Inside a forward or backward, the schedule borrows the parameter's whole unit. Outside, only that
parameter is gathered, as a full parameter of `full_params.py`. This file chooses between the two.
"""

from torch import Tensor

from zeropp.torch_private import outside_transforms
from zeropp.training.model import Home
from zeropp.training.runtime import Runtime
from zeropp.training.unit import Unit


@outside_transforms
def summon(runtime: Runtime, home: Home) -> Tensor:
    """Return the tensor for an operation to use in place of a released parameter."""
    if not runtime.schedule.running:
        _set_aside(runtime, home.unit)
    elif not home.bucket.is_split:  # of which the unit has only this rank's part
        runtime.borrow(home.unit)
        return home.slot.param
    return runtime.full_params.summon(home)


def before_edit(runtime: Runtime, home: Home) -> None:
    """Outside forward and backward: summon a parameter for an edit. Collective."""
    _set_aside(runtime, home.unit)
    runtime.full_params.summon_to_edit(home)


def read(runtime: Runtime, home: Home) -> Tensor:
    """Outside forward and backward: a copy of one released parameter."""
    _set_aside(runtime, home.unit)
    return runtime.full_params.read(home)


def pin(runtime: Runtime, homes: list[Home], may_go_alone: bool) -> None:
    running = runtime.schedule.running
    for unit in dict.fromkeys(home.unit for home in homes):
        if running:
            runtime.borrow(unit)
        else:
            _set_aside(runtime, unit)
    if not running:
        runtime.full_params.pin(homes, may_go_alone)


def unpin(runtime: Runtime, homes: list[Home], modifier_rank: int | None) -> None:
    """End a `pin` that was made outside forward and backward."""
    for unit in dict.fromkeys(home.unit for home in homes):
        _set_aside(runtime, unit)
    runtime.full_params.unpin(homes, modifier_rank)


def _set_aside(runtime: Runtime, unit: Unit) -> None:
    """Release `unit` before the script gets its weights: a prefetched copy would miss edits."""
    runtime.restore_parked()
    runtime.schedule.mover.release(unit)
