"""Telling a stage-3 job, once, that it would send far less with expert parallelism."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from zeropp import log
from zeropp.config import Config
from zeropp.config.schema import ExpertParallel
from zeropp.estimate import expert_sizes, tally
from zeropp.estimate.experts import expert_layers
from zeropp.estimate.modules import outline_of_module
from zeropp.training.hooks import ours
from zeropp.training.runtime import Phase, Runtime


def suggest_at_first_forward(runtime: Runtime, config: Config) -> None:
    """The gain depends on how many tokens a micro-batch has, which only a forward shows."""
    model, runtime_ref = runtime.model, weakref.ref(runtime)
    is_plain_stage_3 = config.zero_optimization.stage == 3 and model.mesh.grid.model_size == 1
    if not (is_plain_stage_3 and model.gradients and any(expert_layers(model.module))):
        return

    @torch.compiler.disable
    def look(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled():
            return
        hook.remove()
        given = kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args
        inputs, living = next((x for x in given if isinstance(x, Tensor)), None), runtime_ref()
        if inputs is not None and living and living.phase is not Phase.CLOSED:
            shape = inputs.shape[:-1] if inputs.is_floating_point() else inputs.shape
            _suggest(living, config, shape.numel())

    hook = model.module.register_forward_pre_hook(ours(look), with_kwargs=True)


def _suggest(runtime: Runtime, config: Config, tokens: int) -> None:
    module, mesh = runtime.model.module, runtime.model.mesh
    cluster = mesh.size // mesh.ranks_per_node, mesh.ranks_per_node
    whole = tokens * config.sequence_parallel_size

    def estimate(size: int) -> tally.Estimate:
        block = ExpertParallel(enabled=True, autoep_size=size)
        changed = config.model_copy(update={"expert_parallel": block})
        return tally.estimate(outline_of_module(module, changed), changed, *cluster, tokens=whole)

    best = expert_sizes.best(expert_sizes.compare([*expert_layers(module)], mesh.size, estimate))
    if best and best.gain >= expert_sizes.MUCH:
        log.warn_once(
            f"Stage 3 gathers every expert for a micro-batch of {tokens:,} tokens. {best.advice} "
            "See docs/experts.md."
        )
