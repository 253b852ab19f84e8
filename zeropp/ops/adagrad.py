"""Adagrad under DeepSpeed's name. It runs on the CPU and on CUDA."""

from torch.optim.optimizer import ParamsT

from zeropp.ops.optimizer import FusedOptimizer
from zeropp.ops.step import ADAGRAD

__all__ = ["DeepSpeedCPUAdagrad"]


class DeepSpeedCPUAdagrad(FusedOptimizer):
    _rule = ADAGRAD

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(model_params, defaults, fp32_state=fp32_optimizer_states)
