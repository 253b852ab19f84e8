"""The `forward` of a module that tensor parallelism has split.

Note [Split layers]
torch and transformers split a layer by making its weights DTensors and converting its inputs and
outputs. We keep those conversions, but outside the layer's forward its weights are the plain
model's, released as at stage 3. For the length of a call, each is replaced by a DTensor over this
rank's part of the bucket (Note [Split buckets]). So code that reads a weight from outside, as a
fused loss reads the head's, gets all of it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zeropp import torch_private
from zeropp.errors import UsageError
from zeropp.plan.layout import Slot
from zeropp.plan.splits import Split
from zeropp.state.parameter import is_released
from zeropp.tensor_parallel.group import TensorGroup
from zeropp.training.replacement import Replacement


class Distribution(NamedTuple):
    """How one weight lies on the tensor group, as its DTensor said."""

    kind: Any  # the class DTensor, whose module is slow to import
    layout: dict[str, Any]  # the arguments of `from_local`
    split: Split | None  # None if each rank has all of it

    def wrap(self, local: Tensor) -> Any:
        return self.kind.from_local(local, **self.layout)


class SplitForward(Replacement):
    """See Note [Split layers]."""

    def __init__(
        self,
        module: nn.Module,
        plain: Callable[..., Any],
        weights: dict[str, Distribution],
        sums_gradients: bool,
        wrap_input: Callable[[Tensor], Tensor] | None,
    ) -> None:
        """`sums_gradients` is for whole weights that see only a rank's heads, such as `q_norm`.

        `wrap_input` is for a layer whose input is whole: it makes the DTensor that the layer would.
        """
        super().__init__(module)
        self.weights, self._sums_gradients, self._wrap_input = weights, sums_gradients, wrap_input
        self._split_forward, self.__wrapped__ = self.__wrapped__, plain
        # torch converts inputs and outputs in hooks, which we cannot leave out.
        self.can_run_whole = not weights or plain != self._split_forward
        self.is_removed = False
        self.arrived_split = True  # as the script gave it to us, and not by our reading of a plan
        self._group: TensorGroup | None = None
        self._slots: dict[str, Slot] = {}  # of the weights that are split
        self._params = torch_private.registries(module)[0]

    def start(self, group: TensorGroup) -> None:
        self._group, homes = group, group.runtime.model.homes
        split = (name for name, weight in self.weights.items() if weight.split)
        self._slots = {name: homes[self._params[name]].slot for name in split}

    def remove(self) -> None:
        """Leave the plain `forward`. If another wrapper holds this one, it passes calls on."""
        self._group, self.is_removed = None, True
        if vars(self.module)["forward"] is self:
            vars(self.module)["forward"] = self.__wrapped__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._group is None or not self._group.is_computing:
            return self._run_whole(args, kwargs)
        if self._wrap_input and args and _gets_gradient(args[0]):
            args = self._group.shared_input(args[0], self._wrap_input), *args[1:]
        params, kept = self._params, dict(self._params)
        is_compiled = torch.compiler.is_dynamo_compiling()
        try:
            for name, weight in self.weights.items():
                local = self._part(name, weight) if weight.split else kept[name]
                params[name] = weight.wrap(local)
            for name, param in kept.items() if self._sums_gradients else ():
                if param is not None:
                    params[name] = _SummedInGroup.apply(param, self._group, is_compiled)
            return self._split_forward(*args, **kwargs)
        finally:
            params.update(kept)

    @torch.compiler.disable
    def _run_whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.can_run_whole:
            raise UsageError(
                f"{type(self.module).__name__} was split by parallelize_module, so it runs only "
                "inside a forward. Call the model or one of its blocks, on the whole group."
            )
        return self.__wrapped__(*args, **kwargs)

    def _part(self, name: str, weight: Distribution) -> Tensor:
        slot = self._slots[name]
        if torch.compiler.is_dynamo_compiling():
            return slot.bound
        is_pinned = not is_released(slot.param)  # then the script may have edited it
        if not is_pinned and is_released(slot.bound):
            assert self._group is not None
            runtime = self._group.runtime
            runtime.borrow(runtime.model.slot_homes[slot].unit)
        with torch_private.plain_tensor_behaviour():
            part = slot.own_part(slot.param) if is_pinned else slot.bound
            if not (slot.param.requires_grad and torch.is_grad_enabled()):
                return part.detach()
            passed: Tensor = _PartOf.apply(slot.param, part, weight)
        return passed


def runs_split(module: nn.Module) -> bool:
    """Whether a call of `module` just now would make collectives with a tensor group."""
    forwards = filter(None, map(SplitForward.of, module.modules()))
    return any(each._group is not None and each._group.is_computing for each in forwards)


def _gets_gradient(tensor: object) -> bool:
    """A compiled graph keeps nothing between layers, so there each converts its own input."""
    is_recorded = torch.is_grad_enabled() and not torch.compiler.is_dynamo_compiling()
    return is_recorded and type(tensor) is Tensor and tensor.requires_grad


def _script_sees_gradient(param: Tensor) -> bool:
    """In a backward: whether it goes to a hook or to `torch.autograd.grad`, and not just to us."""
    trains = torch_private.backward_reaches_all_leaves()
    return not trains or torch_private.has_gradient_hooks(param)


class _PartOf(torch.autograd.Function):
    """Passes a part on. Its gradient is joined only if the script will see the parameter's."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, part: Tensor, weight: Distribution) -> Tensor:
        ctx.param, ctx.weight = param, weight
        return part.view_as(part)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if _script_sees_gradient(ctx.param):
            return ctx.weight.wrap(grad).full_tensor(), None, None
        return None, grad, None


class _SummedInGroup(torch.autograd.Function):
    """Passes on a whole weight, of whose gradient each rank of the group has one term."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, group: TensorGroup, is_compiled: bool) -> Tensor:
        ctx.param, ctx.group, ctx.size = None if is_compiled else param, group, group.size
        return param.view_as(param)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.param is not None and _script_sees_gradient(ctx.param):
            dist.all_reduce(grad := grad.clone(), group=ctx.group.process_group)
            return grad, None, None
        return grad * ctx.size, None, None  # the mean over all ranks then has the group's sum
