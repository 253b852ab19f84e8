"""Lion under DeepSpeed's names. Both classes run on the CPU and on CUDA."""

from torch.optim.optimizer import ParamsT

from zeropp.ops.optimizer import FusedOptimizer
from zeropp.ops.step import LION

__all__ = ["DeepSpeedCPULion", "FusedLion"]


class DeepSpeedCPULion(FusedOptimizer):
    _rule = LION

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        fp32_optimizer_states: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(model_params, defaults, fp32_state=fp32_optimizer_states)


class FusedLion(FusedOptimizer):
    _rule = LION

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(params, defaults, set_grad_none=set_grad_none)
