"""Choosing how an optimizer is run: by our kernel, on slices, or on whole tensors."""

import enum

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeropp import log
from zeropp.comm.mesh import Mesh
from zeropp.config import Config, optimizer_names
from zeropp.config.params import ELEMENTWISE_IN_TORCH
from zeropp.errors import UsageError
from zeropp.ops.step import rule_for
from zeropp.optim import nesting
from zeropp.optim.combined import parts_of
from zeropp.optim.lamb import Lamb
from zeropp.optim.muon import Muon
from zeropp.optim.probe import Communicates, Inconclusive, probe

TENSORWISE = (torch.optim.Muon, torch.optim.Adafactor, Muon, Lamb)
_ELEMENTWISE = [
    getattr(torch.optim, name) for name in ("Adam", "AdamW", "Adagrad", *ELEMENTWISE_IN_TORCH)
]


class Stepping(enum.Enum):
    FUSED = enum.auto()
    SLICES = enum.auto()  # Note [Stand-ins]
    WHOLE = enum.auto()  # Note [Owners]


def choose_stepping(client: Optimizer, config: Config, hosts: Mesh) -> dict[Optimizer, Stepping]:
    """For each optimizer in `client`. Collective, and it refuses on every rank or on none."""
    chosen = {part: _choose(part, config, hosts) for part in parts_of(client)}
    for part, stepping in chosen.items():
        name = type(part).__name__
        if stepping is Stepping.FUSED:
            continue
        if not config.zero_optimization.stage:
            log.info(f"{name} as configured has no fused kernel, so every rank runs its own step.")
        elif stepping is Stepping.WHOLE:
            log.info(
                f"{name} needs whole tensors, so each is stepped by one rank. A tensor that lies "
                "in several shards travels to that rank and back in every step, unquantized."
            )
        else:
            log.info(
                f"{name} as configured has no fused kernel, so its own step runs on the shards. "
                "Plain Adam, AdamW, Lion and Adagrad take one pass over memory."
            )
            _warn_of_held_parameters(part)
    return chosen


def _choose(optimizer: Optimizer, config: Config, hosts: Mesh) -> Stepping:
    if rule_for(optimizer):
        return Stepping.FUSED
    _check_copies_of_weights(optimizer, hosts)
    if not config.zero_optimization.stage or type(optimizer) in TENSORWISE:
        return Stepping.WHOLE
    if type(optimizer) in _ELEMENTWISE:
        return Stepping.SLICES
    if config.zeropp.optimizer_steps != "auto":
        return Stepping.SLICES if config.zeropp.optimizer_steps == "slices" else Stepping.WHOLE
    offloaded = config.zero_optimization.offload_optimizer.device == "cpu"
    device = torch.device("cpu") if offloaded else hosts.world.device
    # One rank decides, since rounding or random numbers could sway the others another way.
    own = _examine(optimizer, device, hosts.world.size) if hosts.world.rank == 0 else None
    verdict = hosts.all_gather_object("examine the optimizer in initialize", own)[0]
    if not isinstance(verdict, Stepping):
        raise UsageError(verdict)
    return verdict


def _check_copies_of_weights(optimizer: Optimizer, hosts: Mesh) -> None:
    """Lookahead makes them in its constructor, before every rank is given rank 0's weights."""
    checksums = [
        int(value.flatten().view(torch.uint8).sum())
        for table in nesting.state_tables(nesting.nested_optimizers(optimizer))
        for param, state in dict.items(table.owner.state)
        if isinstance(param, Tensor) and isinstance(state, dict)
        for value in state.values()
        if type(value) is Tensor and _is_copy(value, param)
    ]
    if len(set(hosts.all_gather_object("compare the optimizers", sum(checksums)))) > 1:
        raise UsageError(
            f"{type(optimizer).__name__} holds copies of the weights, which differ between ranks. "
            "Build the model from the same seed on every rank."
        )


def _is_copy(value: Tensor, param: Tensor) -> bool:
    alike = (value.shape, value.dtype, value.device) == (param.shape, param.dtype, param.device)
    return alike and value.numel() > 0 and torch.equal(value, param)


def _examine(optimizer: Optimizer, device: torch.device, ranks: int) -> Stepping | str:
    """The choice, or why there is none."""
    name, nest = type(optimizer).__name__, nesting.nested_optimizers(optimizer)
    # What these do with whole tensors may show only in larger ones, or after more steps.
    famous = any(optimizer_names.needs_whole_tensors(n) for e in nest for n in nesting.names_of(e))
    usual = Stepping.WHOLE if famous else Stepping.SLICES
    try:
        finding = probe(optimizer, device, thorough=not famous)
    except Inconclusive as error:
        if famous and isinstance(error, Communicates) and ranks > 1:
            return (
                f"{name} {error}, but zeropp already shares the tensors out among them. Use its "
                'variant for one device, such as torch.optim.Muon, or "type": "Muon" in the config.'
            )
        assumed = "needs whole tensors, one at a time" if famous else "updates each element alone"
        log.warn(
            f"Tried on small tensors, {name} {error}. So zeropp could not check it, and assumes "
            f"that it {assumed}. Otherwise set zeropp.optimizer_steps in the config."
        )
        return usual
    if usual is Stepping.SLICES and not finding.slicing_matters:
        return Stepping.SLICES
    if finding.splitting_matters and ranks > 1:
        return (
            f"{name} updates a tensor by what it finds in others, such as their joint norm, so "
            "sharing them out among ranks would change its result. If it clips, turn that off "
            'and set "gradient_clipping" in the config. Otherwise use stage 0, or accept the '
            'change with "zeropp": {"optimizer_steps": "whole_tensors"}.'
        )
    return Stepping.WHOLE


def _warn_of_held_parameters(optimizer: Optimizer) -> None:
    for each in nesting.nested_optimizers(optimizer):
        params = {param for group in each.param_groups for param in group["params"]}
        for where, tensors in nesting.held_tensors(each).items():
            if not params.isdisjoint(tensors):
                log.warn_once(
                    f"{where} holds parameters of the model or their ids, but the step works on "
                    "shards. What it looks up or changes through that attribute misses those."
                )
