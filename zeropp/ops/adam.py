"""Adam and AdamW under DeepSpeed's names. Both classes run on the CPU and on CUDA."""

from torch.optim.optimizer import ParamsT

from zeropp.ops.optimizer import FusedOptimizer
from zeropp.ops.step import ADAM, ADAMW, Rule

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]


class _Adam(FusedOptimizer):
    adam_w_mode: bool

    @property
    def _rule(self) -> Rule:
        return ADAMW if self.adam_w_mode else ADAM


class DeepSpeedCPUAdam(_Adam):
    """The optimizer for offload. Weight decay is decoupled unless `adamw_mode` is false."""

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"bias_correction": bias_correction, "amsgrad": amsgrad}
        super().__init__(model_params, defaults, fp32_state=fp32_optimizer_states)
        self.adam_w_mode = adamw_mode


class FusedAdam(_Adam):
    """Weight decay is decoupled unless `adam_w_mode` is false."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"bias_correction": bias_correction, "amsgrad": amsgrad}
        super().__init__(params, defaults, set_grad_none=set_grad_none)
        self.adam_w_mode = adam_w_mode
