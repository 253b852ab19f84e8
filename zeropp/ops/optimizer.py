"""A torch optimizer whose step is one of the fused rules."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from zeropp.errors import UsageError
from zeropp.ops.step import Buffers, Group, Rule, Segment, step_buffers, unsupported_options


class FusedOptimizer(torch.optim.Optimizer):
    """Steps parameters wherever they are, on the CPU or CUDA. State appears on the first step."""

    def __init__(
        self, params: ParamsT, defaults: Group, fp32_state: bool = True, set_grad_none: bool = True
    ) -> None:
        super().__init__(params, defaults)
        self.fp32_optimizer_states = fp32_state
        self.set_grad_none = set_grad_none

    @property
    def _rule(self) -> Rule:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """torch copies and pickles only an optimizer's groups and state. Ours has settings too."""
        settings = ("fp32_optimizer_states", "set_grad_none", "adam_w_mode")
        kept = {key: value for key, value in vars(self).items() if key in settings}
        return super().__getstate__() | kept

    def add_param_group(self, param_group: Group) -> None:
        self._check(self.defaults | param_group)
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["param_groups"]:
            self._check(self.defaults | group)
        super().load_state_dict(state_dict)
        if type(self.state) is not defaultdict:  # an engine has taken it, and has rounded nothing
            return
        # torch has cast the state to each parameter's dtype, which would round fp32 moments.
        for saved_group, group in zip(state_dict["param_groups"], self.param_groups):
            for index, param in zip(saved_group["params"], group["params"]):
                if saved := state_dict["state"].get(index):
                    self.state[param] = self._new_state(param, int(saved.get("step", 0)))
                    for key in self._rule.state_keys:
                        self.state[param][key].copy_(saved[key].view_as(param))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        by_device: dict[torch.device, list[tuple[Tensor, Buffers]]] = defaultdict(list)
        for group in self.param_groups:
            at_step = functools.cache(functools.partial(self._rule.coefficients, group))
            for param in group["params"]:
                if (grad := param.grad) is not None:
                    by_device[param.device].append((param, self._buffers(param, grad, at_step)))
        for work in by_device.values():
            step_buffers(self._rule, [buffers for _, buffers in work])
            for param, buffers in work:
                self.state[param]["step"] += 1
                if buffers.weights is not param and not hasattr(param, "piece_of"):
                    param.detach().copy_(buffers.weights)
            torch.autograd.graph.increment_version([param for param, _ in work])
        return loss

    def _buffers(self, param: Tensor, grad: Tensor, at_step: Callable[[int], Any]) -> Buffers:
        if grad.layout != torch.strided:
            raise UsageError(f"{type(self).__name__} needs dense gradients. Drop `sparse=True`.")
        if not self.state[param]:
            self.state[param] = self._new_state(param, step=0)
        state = self.state[param]
        keys = self._rule.state_keys
        if piece_of := getattr(param, "piece_of", None):  # an engine runs it on sharded tensors
            for key in [key for key in keys if type(state[key]) is Tensor]:
                state[key] = torch.empty_like(param).copy_(state[key])
            weights, grad, *moments = map(piece_of, (param, grad, *(state[key] for key in keys)))
        else:
            grad = grad if type(grad) is Tensor else grad.new_empty(grad.shape).copy_(grad)
            weights, grad, moments = (
                param.contiguous(),
                grad.contiguous(),
                [state[key] for key in keys],
            )
        segment = Segment(0, weights.numel(), at_step(int(state["step"]) + 1))
        return Buffers(weights, grad, moments, None, [segment])

    def _new_state(self, param: Tensor, step: int) -> dict[str, Any]:
        dtype = torch.float32 if self.fp32_optimizer_states else param.dtype
        zeros = {
            key: torch.zeros_like(param, dtype=dtype, memory_format=torch.contiguous_format)
            for key in self._rule.state_keys
        }
        return {"step": step, **zeros}

    def _check(self, group: Group) -> None:
        name = type(self).__name__
        if options := unsupported_options([group]):
            raise UsageError(
                f"{name} does not support {', '.join(options)}. Use an optimizer of torch.optim."
            )
        for key in ("lr", "eps", "weight_decay"):
            if not group.get(key, 0) >= 0:
                raise UsageError(f"{name}'s {key} is {group[key]}, and must not be negative.")
        betas = group.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise UsageError(f"{name}'s betas are {betas}, and must be two numbers in [0, 1).")
