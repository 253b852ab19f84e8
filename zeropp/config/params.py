"""The optimizers and schedulers that a config may name, and the `params` of each."""

import functools
import inspect
import pkgutil
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator

from zeropp.config.values import (
    Choice,
    Count,
    Flag,
    Fraction,
    Positive,
    Real,
    Size,
    Truthy,
    number_if_written_as_one,
)


class Signature(NamedTuple):
    kinds: dict[str, Any]
    required: tuple[str, ...] = ()


class TorchSignature:
    """That of a class in torch, which is imported only for a config that names it."""

    def __init__(self, path: str) -> None:
        self._path = path

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(pkgutil.resolve_name(self._path)).parameters.values())[1:]

    @property
    def kinds(self) -> dict[str, Any]:
        loose = Annotated[Any, BeforeValidator(number_if_written_as_one)]
        return {p.name: Flag if isinstance(p.default, bool) else loose for p in self._parameters}

    @property
    def required(self) -> tuple[str, ...]:
        return tuple(p.name for p in self._parameters if p.default is p.empty)


def _of_torch(module: str, *names: str) -> dict[str, Signature | TorchSignature]:
    return {name: TorchSignature(f"{module}:{name}") for name in names}


_RATES = Real | list[Real]  # one for all optimizer groups, or one each
_MOMENTA = Fraction | list[Fraction]
_STEP = {"lr": Real, "weight_decay": Real}
_LION = {**_STEP, "betas": tuple[Fraction, Fraction]}
_ADAM = {
    **_LION,
    "eps": Real,
    **dict.fromkeys(("bias_correction", "amsgrad", "adam_w_mode"), Flag),
    "torch_adam": Truthy,
}
_RESUME = {"last_batch_iteration": int}
_WARMUP = {
    **_RESUME,
    "warmup_num_steps": Size,
    "warmup_type": Annotated[Literal["log", "linear"], Choice],
}
_WARMUP_RATES = {**_WARMUP, "warmup_min_lr": _RATES, "warmup_max_lr": _RATES}

_TORCH_SCHEDULERS = (
    "StepLR MultiStepLR ConstantLR LinearLR ExponentialLR PolynomialLR CosineAnnealingLR "
    "CosineAnnealingWarmRestarts CyclicLR OneCycleLR LambdaLR MultiplicativeLR"
)

# The argument with which a schedule sets its highest rate, if it does not use the optimizer's.
PEAK_RATES = {
    "WarmupLR": "warmup_max_lr",
    "WarmupDecayLR": "warmup_max_lr",
    "OneCycle": "cycle_max_lr",
    "OneCycleLR": "max_lr",
    "CyclicLR": "max_lr",
}
# Configs spell these out as boilerplate, so a value among them is no choice of the author's.
USUAL_PARAMS = {
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "weight_decay": 0,
    "adam_w_mode": True,
    "bias_correction": True,
    "amsgrad": False,
    "warmup_min_lr": 0,
    "warmup_num_steps": 1000,
    "warmup_type": "log",
}

ELEMENTWISE_IN_TORCH = ("SGD", "RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop")
OPTIMIZERS = {
    "Adam": Signature(_ADAM),
    "AdamW": Signature(_ADAM),
    "Lion": Signature(_LION),
    "Adagrad": Signature(
        {**_STEP, "eps": Real, "lr_decay": Real, "initial_accumulator_value": Real}
    ),
    "Muon": Signature(
        {
            **_ADAM,
            **dict.fromkeys(("muon_lr", "adam_lr"), Real),
            "momentum": Fraction,
            "ns_method": Annotated[Literal["standard", "gram"], Choice],
        }
    ),
    "Lamb": Signature(
        {
            **_LION,
            **dict.fromkeys(("eps", "max_coeff", "min_coeff"), Real),
            **dict.fromkeys(("bias_correction", "eps_inside_sqrt"), Flag),
        }
    ),
} | _of_torch("torch.optim", "Adafactor", *ELEMENTWISE_IN_TORCH)

SCHEDULERS = {
    "WarmupLR": Signature(_WARMUP_RATES),
    "WarmupDecayLR": Signature({**_WARMUP_RATES, "total_num_steps": Size}, ("total_num_steps",)),
    "WarmupCosineLR": Signature(
        {**_WARMUP, "total_num_steps": Size, "warmup_min_ratio": _RATES, "cos_min_ratio": Real},
        ("total_num_steps",),
    ),
    "OneCycle": Signature(
        {
            **_RESUME,
            "cycle_min_lr": _RATES,
            "cycle_max_lr": _RATES,
            "decay_lr_rate": Real,
            "cycle_first_step_size": Positive,
            "cycle_second_step_size": Count,
            "cycle_first_stair_count": Count,
            "cycle_second_stair_count": Count,
            "decay_step_size": Count,
            "cycle_momentum": Flag,
            "cycle_min_mom": _MOMENTA,
            "cycle_max_mom": _MOMENTA,
            "decay_mom_rate": Real,
        },
        ("cycle_min_lr", "cycle_max_lr"),
    ),
    "LRRangeTest": Signature(
        {
            **_RESUME,
            "lr_range_test_min_lr": _RATES,
            "lr_range_test_step_size": Positive,
            "lr_range_test_step_rate": Real,
            "lr_range_test_staircase": Flag,
        }
    ),
} | _of_torch("torch.optim.lr_scheduler", *_TORCH_SCHEDULERS.split())
