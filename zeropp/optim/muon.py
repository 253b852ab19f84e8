"""Muon: momentum whose matrix is orthogonalized. It is what the config's "Muon" builds."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

# Five rounds of X ← (a + b·XXᵀ + c·(XXᵀ)²)·X bring every singular value near to 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_ROUNDS = 5
_GRAM_ROUNDS = (2, 3)  # starting afresh in between keeps rounding errors from growing


class Muon(torch.optim.Optimizer):
    """On matrices, with `ns_method="standard"`, it computes what `torch.optim.Muon` does.

    A tensor of three dimensions is treated as a stack of matrices, such as experts. A tensor of
    more is treated as a convolution's filters, and flattened to a row for each.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        ns_method: str = "gram",
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"ns_method": ns_method})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._step(param, param.grad, group)

    def _step(self, param: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state, rate = self.state[param], float(group["lr"])
        if not state:
            state["momentum_buffer"] = torch.zeros_like(grad)
        momentum = state["momentum_buffer"].lerp_(grad, 1 - group["momentum"])
        ahead = grad.lerp(momentum, group["momentum"])  # Nesterov's
        matrices = ahead.flatten(1) if ahead.dim() > 3 else ahead
        rows, columns = matrices.shape[-2:]
        wide = matrices.mT if rows > columns else matrices
        wide = _orthogonalize(wide, group["ns_method"])
        update = (wide.mT if rows > columns else wide).reshape(param.shape)
        if group["weight_decay"]:
            param.mul_(1 - rate * group["weight_decay"])
        param.add_(update, alpha=-rate * math.sqrt(max(1, rows / columns)))


def _normalized(x: Tensor) -> Tensor:
    return x.div_(torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=1e-7))


def _multiply_add(base: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    product = torch.addmm if base.dim() == 2 else torch.baddbmm
    return product(base, left, right, beta=beta, alpha=alpha)


def _orthogonalize(x: Tensor, method: str) -> Tensor:
    if method == "standard":
        return _iterate(_normalized(x.bfloat16()))
    # The Gram method needs more bits than bf16 has, and most CPUs are slow in any 16 bits.
    x = _normalized(x).to(torch.float32 if x.is_cpu else torch.float16)
    return _iterate(x) if x.shape[-2] == x.shape[-1] else _iterate_on_gram(x)


def _iterate(x: Tensor) -> Tensor:
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = _multiply_add(x, _multiply_add(gram, gram, gram, _B, _C), x, _A, 1)
    return x


def _iterate_on_gram(x: Tensor) -> Tensor:
    """Run the rounds of `_iterate` on the small square XXᵀ, which takes fewer large products."""
    for rounds in _GRAM_ROUNDS:
        gram, factor = x @ x.mT, None
        for left in reversed(range(rounds)):
            rest = _multiply_add(gram, gram, gram, _B, _C)  # the polynomial without its `a`
            if factor is None:
                factor = rest.clone()
                factor.diagonal(dim1=-2, dim2=-1).add_(_A)
            else:
                factor = _multiply_add(factor, rest, factor, _A, 1)
            if left:
                gram = _multiply_add(gram, gram, rest, _A, 1)
                gram = _multiply_add(gram, rest, gram, _A, 1)
        assert factor is not None
        x = factor @ x
    return x
