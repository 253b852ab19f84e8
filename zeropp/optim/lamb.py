"""LAMB: Adam's update, scaled to the size of each tensor. It is what the config's "Lamb" builds."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT


class Lamb(torch.optim.Optimizer):
    """With DeepSpeed's settings, where the bias correction scales the rate, not the moments."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        if min_coeff > max_coeff:
            raise ValueError(f"min_coeff is {min_coeff}, above max_coeff, {max_coeff}")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"bias_correction": bias_correction, "eps_inside_sqrt": eps_inside_sqrt}
        super().__init__(params, defaults | {"max_coeff": max_coeff, "min_coeff": min_coeff})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._step(param, param.grad, group)

    def _step(self, param: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2), eps = self.state[param], group["betas"], group["eps"]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(grad), exp_avg_sq=torch.zeros_like(grad))
        state["step"] += 1
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        root = (square + eps).sqrt_() if group["eps_inside_sqrt"] else square.sqrt().add_(eps)
        update = torch.div(mean, root, out=root).add_(param, alpha=group["weight_decay"])

        # The ratio stays on the device, so that the host never waits.
        size, length = param.norm(), update.norm()
        trust = (size / length).clamp_(group["min_coeff"], group["max_coeff"])
        trust = torch.where((size > 0) & (length > 0), trust, 1.0)
        rate, step = float(group["lr"]), int(state["step"])
        if group["bias_correction"]:
            rate *= math.sqrt(1 - beta2**step) / (1 - beta1**step)
        param.addcmul_(update, trust, value=-rate)
