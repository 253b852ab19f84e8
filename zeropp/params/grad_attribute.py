"""What `param.grad` means while the gradient is in an engine's buffers.

Note [The grad attribute]
An engine takes each gradient before it reaches `param.grad`, which so stays None. Setting it to
None would then change nothing, and code that edits gradients, as `clip_grad_norm_` does, would find
none. Neither leaves a trace to look for at the step. So `nn.Parameter.grad` becomes a property that
does what torch's own does, and also tells the engine that has the parameter. A placeholder in each
`.grad` would show the same things, but would cost work for each parameter in each step, and would
send scripts into the branch of `if param.grad is not None` that they skip under DeepSpeed.
"""

import sys
import weakref

from torch import Tensor, nn

from zeropp import log, torch_private
from zeropp.errors import UsageError
from zeropp.optim.owner_updater import is_being_stepped
from zeropp.plan.layout import Slot
from zeropp.state.gradients import Gradients
from zeropp.training.runtime import Phase, Runtime

_runtimes: list[weakref.ref[Runtime]] = []
_ONLY_LOOKING = ("torch._", "zeropp.")  # torch's compiler reads `.grad` of all that it traces


def watch_grad_attribute(runtime: Runtime) -> None:
    _runtimes[:] = [each for each in _runtimes if each() is not None] + [weakref.ref(runtime)]
    if "grad" not in vars(nn.Parameter):
        nn.Parameter.grad = property(_get, _set, _delete)  # type: ignore[assignment]


def _trainer_of(
    param: nn.Parameter, mid_step: bool = False
) -> tuple[Runtime, Gradients, Slot] | None:
    """With `mid_step`, only if it has had a backward that `engine.step` has yet to count."""
    for reference in _runtimes:
        runtime = reference()
        if runtime is None or (mid_step and not runtime.accumulation.uncounted_backward):
            continue
        if (home := runtime.model.homes.get(param)) and home.bucket.gradients:
            return runtime, home.bucket.gradients, home.slot
    return None


def _get(param: nn.Parameter) -> Tensor | None:
    grad = torch_private.get_grad(param)
    if grad is None and (trainer := _trainer_of(param, mid_step=True)):
        runtime, gradients, slot = trainer
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(_ONLY_LOOKING):
            gradients.read_as_none.add(slot)
            if slot in gradients.active:
                _report_hidden(runtime, gradients, slot)
    return grad


def _report_hidden(runtime: Runtime, gradients: Gradients, slot: Slot) -> None:
    if runtime.phase is not Phase.STEP:
        log.warn_once(
            "param.grad was read after backward, but is None, since the engine holds the "
            "gradients. So clip_grad_norm_, a submodule's zero_grad, and whatever else reads "
            'or edits them there, does nothing. Set "gradient_clipping" in the config, or use '
            "zeropp.utils.safe_get_full_grad and safe_set_full_grad."
        )
    elif not (gradients.shown or is_being_stepped(slot.param)):  # see Note [Stand-ins]
        raise UsageError(
            f"The optimizer's step looked for the gradient of {slot.name} on the model's own "
            "parameter, which has none, so it would train nothing. It must take the "
            "parameters from its param_groups, where the engine puts this rank's shards."
        )


def _set(param: nn.Parameter, grad: Tensor | None) -> None:
    trainer = _trainer_of(param)
    old = torch_private.get_grad(param) if trainer else None
    torch_private.set_grad(param, grad)
    if trainer is None:
        return
    runtime, gradients, slot = trainer
    if grad is not None:
        same = old is not None and not (grad.is_sparse or old.is_sparse) and grad.is_set_to(old)
        if not same and not gradients.put_back(slot, grad):
            gradients.assigned.add(slot)
    # As with `zero_grad`, micro-batches that `engine.step` has counted are out of reach.
    elif runtime.accumulation.uncounted_backward and runtime.phase is not Phase.STEP:
        runtime.restore_parked()
        _drop(gradients, slot, old)


def _drop(gradients: Gradients, slot: Slot, old: Tensor | None) -> None:
    if slot in gradients.read_as_none:
        log.warn_once(
            "param.grad was set to None after it had been read as None, as code that converts "
            "gradients does, so the engine keeps the gradient. To drop it, set it without reading."
        )
        return
    if old is not None and gradients.shown and slot not in gradients.assigned:
        gradients.take_shown(slot, old)
    gradients.drop(slot)


def _delete(param: nn.Parameter) -> None:
    _set(param, None)
