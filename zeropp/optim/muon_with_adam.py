"""The config's "Muon": Muon for a model's hidden matrices, and Adam for the rest."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from zeropp import log
from zeropp.config.params import PEAK_RATES
from zeropp.config.schema import Named
from zeropp.ops.step import Group
from zeropp.optim.combined import CombinedOptimizer
from zeropp.optim.muon import Muon
from zeropp.plan.layout import full_shape
from zeropp.plan.matrices import hidden_matrices

_RATES = {True: "muon_lr", False: "adam_lr"}  # by `use_muon`
_FOR_MUON_ONLY = ("momentum", "ns_method")
_FOR_BOTH = ("lr", "weight_decay")
_ADAM_DEFAULTS = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10}  # DeepSpeed's, beside Muon


def build_muon(
    given: list[Any],
    model: nn.Module,
    params: dict[str, Any],
    build_adam: Callable[[list[Group], dict[str, Any]], Optimizer],
    scheduler: Named | None,
) -> Optimizer:
    """Split each `given` parameter group between Muon and Adam. Muon's groups come first."""
    peak = scheduler.params.get(PEAK_RATES.get(scheduler.type, "")) if scheduler else None
    if isinstance(peak, int | float):  # as with any optimizer, a schedule's peak replaces `lr`
        params = params | {"lr": peak}
    groups = given if given and isinstance(given[0], dict) else [{"params": given}]
    names = {param: name for name, param in model.named_parameters()}
    hidden = hidden_matrices(model)
    halves = [half for group in groups for half in _divide(group, hidden, names) if half["params"]]
    muon, adam = ([half for half in halves if half["use_muon"] is use] for use in _RATES)

    for_muon = {key: value for key, value in params.items() if key in _FOR_MUON_ONLY + _FOR_BOTH}
    for_adam = {k: v for k, v in params.items() if k not in (*_FOR_MUON_ONLY, *_RATES.values())}
    built: list[Optimizer] = [Muon(muon, **for_muon | _rate(params, True))] if muon else []
    if adam or not muon:
        built.append(build_adam(adam, _ADAM_DEFAULTS | for_adam | _rate(params, False)))
    combined = CombinedOptimizer(built)
    _report_division(muon, adam, names)
    return combined


def _rate(settings: dict[str, Any], use_muon: bool) -> dict[str, Any]:
    return {"lr": settings[_RATES[use_muon]]} if _RATES[use_muon] in settings else {}


def _divide(group: Group, hidden: set[Tensor], names: dict[Any, str]) -> list[Group]:
    shared = {key: value for key, value in group.items() if key not in _RATES.values()}
    halves: dict[bool, Group] = {
        use: shared | _rate(group, use) | {"params": [], "use_muon": use} for use in _RATES
    }
    for item in [group["params"]] if isinstance(group["params"], Tensor) else group["params"]:
        param = item[1] if isinstance(item, tuple) else item  # as `named_parameters` gives it
        use_muon = bool(getattr(param, "use_muon", group.get("use_muon", param in hidden)))
        if use_muon and len(full_shape(param)) < 2:
            raise ValueError(f"use_muon is set for {names.get(param)}, which is no matrix")
        halves[use_muon]["params"].append(item)
    return list(halves.values())


def _report_division(muon: list[Group], adam: list[Group], names: dict[Any, str]) -> None:
    matrices, others = (
        [p for g in groups for p in g["params"] if p.requires_grad and len(full_shape(p)) > 1]
        for groups in (muon, adam)
    )
    shown = ", ".join(names.get(param, "?") for param in others[:8])
    shown += f" and {len(others) - 8} more" * (len(others) > 8)
    (log.info if matrices else log.warn)(
        f"Muon steps {len(matrices)} hidden matrices. Adam steps the vectors, and these embeddings "
        f"and heads: {shown or 'none'}. To choose for a parameter, set its use_muon."
    )
