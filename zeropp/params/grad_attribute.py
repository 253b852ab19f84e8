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
from zeropp.training.runtime import Phase, Runtime

_runtimes: list[weakref.ref[Runtime]] = []
_ONLY_LOOKING = ("torch._", "zeropp.")  # torch's compiler reads `.grad` of all that it traces


def watch_grad_attribute(runtime: Runtime) -> None:
    _runtimes[:] = [each for each in _runtimes if each() is not None] + [weakref.ref(runtime)]
    if "grad" not in vars(nn.Parameter):
        nn.Parameter.grad = property(_get, _set, _delete)  # type: ignore[assignment]


def _runtime_with_gradient(param: nn.Parameter) -> Runtime | None:
    """As with `zero_grad`, micro-batches that `engine.step` has counted are out of reach."""
    for reference in _runtimes:
        runtime = reference()
        if runtime and runtime.accumulation.uncounted_backward:
            home = runtime.model.homes.get(param)
            if home and home.bucket.gradients:
                return runtime
    return None


def _get(param: nn.Parameter) -> Tensor | None:
    grad = torch_private.get_grad(param)
    if grad is None and (runtime := _runtime_with_gradient(param)):
        _, bucket, slot = runtime.model.homes[param]
        assert bucket.gradients is not None
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if slot not in bucket.gradients.active or caller.startswith(_ONLY_LOOKING):
            return None
        if runtime.phase is not Phase.STEP:
            log.warn_once(
                "param.grad was read after backward, but is None, since the engine holds the "
                "gradients. So clip_grad_norm_, a submodule's zero_grad, and whatever else reads "
                'or edits them there, does nothing. Set "gradient_clipping" in the config, or use '
                "zeropp.utils.safe_get_full_grad and safe_set_full_grad."
            )
        elif not bucket.gradients.shown:  # see Note [Stand-ins]
            raise UsageError(
                f"The optimizer's step looked for the gradient of {slot.name} on the model's own "
                "parameter, which has none, so it would train nothing. It must take the "
                "parameters from its param_groups, where the engine puts this rank's shards."
            )
    return grad


def _set(param: nn.Parameter, grad: Tensor | None) -> None:
    torch_private.set_grad(param, grad)
    runtime = _runtime_with_gradient(param) if grad is None else None
    if runtime and runtime.phase is not Phase.STEP:
        _, bucket, slot = runtime.model.homes[param]
        assert bucket.gradients is not None
        runtime.restore_parked()
        bucket.gradients.drop(slot)


def _delete(param: nn.Parameter) -> None:
    _set(param, None)
