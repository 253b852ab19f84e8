"""The outline of a real model, which may be on the meta device."""

from functools import partial

from torch import nn

from zeropp.config import Config
from zeropp.estimate.experts import expert_layers
from zeropp.estimate.optimizers import OWNED_STATE
from zeropp.estimate.outline import ELEMENTWISE, OWNED, Outline
from zeropp.estimate.tensors import exchanged_values, splits_of
from zeropp.plan.contents import sort_into_buckets
from zeropp.plan.experts import split_weights
from zeropp.plan.matrices import hidden_matrices
from zeropp.plan.packed import whole_bytes
from zeropp.plan.precision import Precision
from zeropp.plan.tensors import tensor_plan
from zeropp.plan.units import plan_units


def outline_of_module(model: nn.Module, config: Config, optimizer: str = "Adam") -> Outline:
    """It trains the parameters that require gradients, and runs each unit once a forward."""
    owned = hidden_matrices(model) if optimizer == "Muon" else set(model.parameters())
    owned = owned if optimizer in OWNED_STATE else set()
    trained = {
        p: OWNED if p in owned else ELEMENTWISE for p in model.parameters() if p.requires_grad
    }
    units, precision = plan_units(model, config), Precision(model, config.dtype, config.data_types)
    experts, size = split_weights(model, config), config.tensor_size
    plan = tensor_plan(model, size, bool(config.zeropp.tile_tokens)) if size > 1 else {}
    sort = partial(sort_into_buckets, experts=experts, splits=splits_of(model, plan, size))
    return Outline(
        [sort(unit.params, trained.get, precision.keeps, config) for unit in units],
        gathered_once={units.index(unit) for unit in units[-1].lineage},
        unsharded_bytes=whole_bytes(model.parameters(), not config.releases_parameters),
        expert_layers=tuple(expert_layers(model)),
        exchanged=exchanged_values(model, plan),
    )
