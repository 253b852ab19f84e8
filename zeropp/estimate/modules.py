"""The outline of a real model, which may be on the meta device."""

from collections.abc import Mapping
from functools import partial

from torch import nn

from zeropp.config import Config
from zeropp.estimate.experts import expert_layers
from zeropp.estimate.optimizers import OWNED_STATE
from zeropp.estimate.outline import ELEMENTWISE, OWNED, Outline
from zeropp.estimate.tensors import exchanged_values, planned_splits
from zeropp.plan.contents import sort_into_buckets
from zeropp.plan.experts import split_weights
from zeropp.plan.matrices import hidden_matrices
from zeropp.plan.packed import whole_bytes
from zeropp.plan.precision import Precision
from zeropp.plan.splits import Split
from zeropp.plan.tensors import tensor_plan
from zeropp.plan.units import plan_units


def outline_of_module(
    model: nn.Module,
    config: Config,
    optimizer: str = "Adam",
    splits: Mapping[nn.Parameter, Split] | None = None,
) -> Outline:
    """It trains the parameters that require gradients, and runs each unit once a forward.

    A running model may have been split with no plan. Its `splits` give its memory, but no traffic.
    """
    owned = hidden_matrices(model) if optimizer == "Muon" else set(model.parameters())
    owned = owned if optimizer in OWNED_STATE else set()
    trained = {
        p: OWNED if p in owned else ELEMENTWISE for p in model.parameters() if p.requires_grad
    }
    units, precision = plan_units(model, config), Precision(model, config.dtype, config.data_types)
    experts, size = split_weights(model, config), config.tensor_size
    plan = {}
    if splits is None and size > 1:
        plan = tensor_plan(model, size, bool(config.zeropp.tile_tokens))
        splits = planned_splits(model, plan, size)
    sort = partial(sort_into_buckets, experts=experts, splits=splits)
    return Outline(
        [sort(unit.params, trained.get, precision.keeps, config) for unit in units],
        gathered_once={units.index(unit) for unit in units[-1].lineage},
        unsharded_bytes=whole_bytes(model.parameters(), not config.releases_parameters),
        expert_layers=tuple(expert_layers(model)),
        exchanged=exchanged_values(model, plan, config.compile.enabled),
    )
