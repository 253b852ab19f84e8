"""The stage-3 memory estimates, at DeepSpeed's import path."""

from functools import partial

from torch import nn

from zeropp.estimate.modules import outline_of_module
from zeropp.estimate.offload_table import print_offload_choices
from zeropp.estimate.outline import outline_of_count

__all__ = [
    "estimate_zero3_model_states_mem_needs_all_cold",
    "estimate_zero3_model_states_mem_needs_all_live",
]


def estimate_zero3_model_states_mem_needs_all_live(
    model: nn.Module,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    outline = partial(outline_of_module, model)
    print_offload_choices(outline, 3, num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    outline = partial(outline_of_count, total_params, largest_layer=largest_layer_params)
    print_offload_choices(outline, 3, num_gpus_per_node, num_nodes, additional_buffer_factor)
