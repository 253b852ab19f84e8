"""The features of torch that cannot see stage 3's weights, and what to tell whoever tries one."""

from typing import NoReturn

import torch
from torch.utils.checkpoint import CheckpointError

from zeropp import torch_private
from zeropp.errors import UsageError
from zeropp.training.unit import Unit, UnitState

_REVERSE_TRANSFORM = (
    "torch.func's grad, vjp, jacrev and hessian cannot run in or around a stage-3 forward, which "
    "needs the hooks on saved tensors that they forbid. Use torch.autograd.grad or "
    "torch.autograd.functional, with create_graph=True to train through it, or use stage 2."
)
_CAPTURE = (
    "{} would capture a stage-3 model without its weights, which are gathered around each call. "
    "Do that before zeropp.initialize, or load a consolidated checkpoint into a plain model."
)
_KEPT_VIEW = (
    "At stage 3 this also happens if the recomputed function is given a view of a weight, such as "
    "`weight.t()`, that was kept from forward: by a closure, or by a selective policy that saves "
    "views. Take the view inside the function, and let the policy recompute it."
)
_REPLACED_DATA = (
    "A stage-3 weight's .data was replaced in a forward but not in its recompute, so the two saved "
    "different tensors. Write `param.data.copy_(values)` in place of `param.data = values`."
)


def check_call(unit: Unit) -> None:
    """Refuse a call of one of the unit's modules that could not be given its weights."""
    if torch.is_grad_enabled() and not torch_private.saved_tensor_hooks_allowed():
        raise UsageError(_REVERSE_TRANSFORM)
    if unit.buckets and unit.state not in (UnitState.BOUND, UnitState.PINNED):
        if torch.jit.is_tracing():
            raise UsageError(_CAPTURE.format("torch.jit.trace"))
        if torch.compiler.is_exporting():
            raise UsageError(_CAPTURE.format("torch.export"))


def refuse_scripting() -> NoReturn:
    raise UsageError(_CAPTURE.format("torch.jit.script"))


def explain(error: BaseException | None, saved_replaced_data: bool = False) -> None:
    """Reword an error of torch's that is on its way out, if stage 3 may be its real cause."""
    if isinstance(error, CheckpointError) and saved_replaced_data:
        raise UsageError(_REPLACED_DATA) from error
    if isinstance(error, RuntimeError) and "support saved tensor hooks" in str(error):
        error.args = (_REVERSE_TRANSFORM,)
    elif isinstance(error, CheckpointError) and _KEPT_VIEW not in str(error):
        error.args = (f"{error}\n{_KEPT_VIEW}",)
