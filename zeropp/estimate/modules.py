"""The outline of a real model, which may be on the meta device."""

import torch
from torch import nn

from zeropp.config import Config
from zeropp.errors import UsageError
from zeropp.estimate.outline import ELEMENTWISE, OWNED, Outline
from zeropp.estimate.tally import OWNED_STATE
from zeropp.plan.contents import sort_into_buckets
from zeropp.plan.matrices import hidden_matrices
from zeropp.plan.packed import whole_bytes
from zeropp.plan.precision import Precision
from zeropp.plan.units import plan_units


def outline_of_module(model: nn.Module, config: Config, optimizer: str = "Adam") -> Outline:
    """It trains the parameters that require gradients, and runs each unit once a forward."""
    owned = hidden_matrices(model) if optimizer == "Muon" else set(model.parameters())
    owned = owned if optimizer in OWNED_STATE else set()
    trained = {
        p: OWNED if p in owned else ELEMENTWISE for p in model.parameters() if p.requires_grad
    }
    units, precision = plan_units(model, config), Precision(model, config.dtype, config.data_types)
    return Outline(
        [sort_into_buckets(unit.params, trained.get, precision.keeps, config) for unit in units],
        gathered_once={units.index(unit) for unit in units[-1].lineage},
        unsharded_bytes=whole_bytes(model.parameters(), config.zero_optimization.stage < 3),
    )


def build_without_weights(source: str) -> nn.Module:
    """From a Hugging Face config.json, or its folder."""
    try:
        import transformers
    except ImportError:
        raise UsageError(
            "Reading a model's config needs `pip install transformers`. Or give a parameter count."
        ) from None
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        # The named architecture has the head, which `AutoModel` leaves out.
        build = transformers.AutoModel.from_config
        if config.architectures:
            build = getattr(transformers, config.architectures[0])
        with torch.device("meta"):
            model: nn.Module = build(config)
    except Exception as error:
        raise UsageError(
            f"transformers cannot build a model from {source}: {error}\n"
            "Give its parameter count instead."
        ) from error
    return model
